//! The reader and the ownership of its buffers: on the simulated disk, and on the real queues.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use preheat_quant::TensorType;
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::queue::{Action, DEPTH, Operation, Queue};
use super::simulated::{Disk, Faults, TestFile};
use super::{
    DIRECT_READ_ALIGNMENT, Destination, Outcome, Priority, ReadRequest, Reader, open_queue, window_of,
};
use crate::gguf::{Extent, Metadata, TensorSpec};
use crate::needs::Need;
use crate::os::{self, AnonymousMemory, IoBuffer};
use crate::settings::Io;
use crate::size::MIB;

/// Memory that sends a copy of its contents at the moment it is freed.
struct WatchedMemory {
    memory: AnonymousMemory,
    freed: Sender<Vec<u8>>,
}

impl Deref for WatchedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory
    }
}

impl DerefMut for WatchedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }
}

impl Drop for WatchedMemory {
    fn drop(&mut self) {
        _ = self.freed.send(self.memory.to_vec());
    }
}

/// A buffer, and the channel on which its contents arrive when its memory is freed.
fn watched_buffer(bytes: u64) -> (IoBuffer, Receiver<Vec<u8>>) {
    let (freed, receiver) = bounded(1);
    let memory = AnonymousMemory::new(bytes as usize, false).unwrap();
    (IoBuffer::new(WatchedMemory { memory, freed }), receiver)
}

/// A file of noise whose size is not aligned, and some extents that follow each other up to its end.
struct Sample {
    file: TestFile,
    extents: Vec<Extent>,
}

impl Sample {
    fn new(sizes: &[u64]) -> Self {
        let total_bytes: u64 = sizes.iter().sum();
        let mut bytes = vec![0; total_bytes.next_multiple_of(32) as usize];
        ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut bytes);
        let spec = TensorSpec { name: "bytes".into(), kind: TensorType::I8, shape: vec![bytes.len() as u64] };
        let file = TestFile::new(&Metadata::default(), vec![(spec, bytes)]);
        assert!(!file.files.total_bytes().is_multiple_of(DIRECT_READ_ALIGNMENT));
        let mut offset = file.files.total_bytes() - total_bytes;
        let mut extents = Vec::new();
        for &bytes in sizes {
            extents.push(Extent { shard: 0, offset, bytes });
            offset += bytes;
        }
        Self { file, extents }
    }

    /// More extents than the queue holds, from one byte to several chunks.
    fn mixed() -> Self {
        Self::new(&[[1, 4095, 4096, 4097, 20_001].repeat(20), vec![2 * MIB, 4 * MIB + 77, 5]].concat())
    }

    /// One request for each `group` extents. Their buffers are the parts of one allocation, as an arena's slots are.
    fn requests(&self, group: usize, adopt: bool) -> Vec<ReadRequest> {
        let mut memory = IoBuffer::new(AnonymousMemory::new(window_bytes(&self.extents), false).unwrap());
        let request = |extents| {
            let buffer = memory.split_to(window_bytes(extents));
            ReadRequest::new(extents, Destination::Buffer { buffer, adopt })
        };
        self.extents.chunks(group).map(request).collect()
    }

    /// Whether `memory` holds the file's bytes for `extents`, in windows that follow each other.
    fn is_in(&self, extents: &[Extent], memory: &[u8]) -> bool {
        extents.iter().enumerate().all(|(index, &extent)| {
            let start = window_bytes(&extents[..index]) + (extent.offset - window_of(extent).offset) as usize;
            memory[start..].starts_with(self.file.bytes(extent))
        })
    }

    /// Whether all that [`requests`](Self::requests) asked for has arrived. Each must have its whole buffer back.
    fn is_read(&self, group: usize, requests: Vec<ReadRequest>) -> bool {
        assert_eq!(requests.len(), self.extents.chunks(group).len());
        let mut offset = 0;
        let mut is_read = true;
        for (extents, request) in self.extents.chunks(group).zip(requests) {
            let buffer = request.into_buffer().expect("the buffer has come back");
            assert_eq!(buffer.offset(), offset);
            assert_eq!(buffer.len(), window_bytes(extents));
            offset += buffer.len();
            is_read &= self.is_in(extents, &buffer);
        }
        is_read
    }

    /// A disk on which no read finishes until the reader waits for it.
    fn slow_disk(&self) -> (Disk, Reader) {
        Disk::open(&self.file, Vec::new(), Faults { slow: 1.0, ..Faults::default() }, 0)
    }

    /// The real queue for `io`, or `None` after saying that the test is skipped.
    fn real_queue(&self, io: Io) -> Option<Box<dyn Queue>> {
        if io == Io::Uring && os::try_async_reads().is_err() {
            Need::IoUring.skip();
            return None;
        }
        Some(open_queue(&self.file.files, None, io, false).unwrap())
    }
}

fn window_bytes(extents: &[Extent]) -> usize {
    extents.iter().map(|&extent| window_of(extent).bytes as usize).sum()
}

#[test]
fn reads_are_whole_or_an_error_and_return_their_buffers_whatever_the_disk_does() {
    let sample = Sample::mixed();
    let mut errors = 0;
    for seed in 0..60 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let faults = Faults { failed: if seed % 3 == 0 { 0.01 } else { 0.0 }, ..Faults::harmless(random) };
        let group = random.random_range(1..=3);
        let mut requests = sample.requests(group, random.random_ratio(1, 4));
        let nodes = (0..random.random_range(0..4)).collect();
        let (disk, mut reader) = Disk::open(&sample.file, nodes, faults, seed);
        let result = reader.read_all(&mut requests);
        assert!(disk.is_idle() && reader.pending_requests() == 0, "seed {seed}");
        assert_eq!(result.is_err(), disk.state().failures > 0, "seed {seed}");
        let is_read = sample.is_read(group, requests);
        assert!(is_read || result.is_err(), "seed {seed}");
        errors += usize::from(result.is_err());
    }
    assert!((1..=20).contains(&errors), "{errors} errors");
}

#[test]
fn the_real_queues_read_the_files_bytes() {
    let sample = Sample::mixed();
    for io in [Io::Pread, Io::Uring] {
        for adopt in [false, true] {
            let Some(queue) = sample.real_queue(io) else { return };
            let mut reader = Reader::new(queue, &sample.file.files, Vec::new(), Arc::default());
            let mut requests = sample.requests(1, adopt);
            reader.read_all(&mut requests).unwrap();
            assert!(sample.is_read(1, requests), "{}, adopt: {adopt}", reader.method());
        }
    }
}

#[test]
fn a_prefetch_yields_to_a_miss_and_can_be_cancelled_or_hurried() {
    let sample = Sample::new(&[4 * MIB, 4 * MIB + 64]);
    for is_hurried in [false, true] {
        let [prefetch, miss] = sample.requests(1, false).try_into().unwrap();
        let (disk, mut reader) = sample.slow_disk();
        reader.submit(0, prefetch, Priority::Predicted);
        reader.submit(1, miss, Priority::Needed);
        assert!(reader.complete(false).is_none());
        let in_flight_bytes: u64 = disk.state().submitted.iter().map(|extent| extent.bytes).sum();
        assert_eq!(in_flight_bytes, window_of(sample.extents[1]).bytes);
        assert_eq!(reader.cancel(0), 0);
        if is_hurried {
            reader.hurry(0);
        }
        let completions: Vec<_> = std::iter::from_fn(|| reader.complete(true)).collect();
        assert_eq!(completions.len(), 2);
        for completion in completions {
            let extent = sample.extents[completion.id as usize];
            let is_read = sample.is_in(&[extent], &completion.buffer.unwrap());
            if completion.id == 0 && !is_hurried {
                assert!(matches!(completion.outcome, Outcome::Cancelled) && !is_read);
            } else {
                assert!(matches!(completion.outcome, Outcome::Done) && is_read);
            }
        }
    }
}

#[test]
fn a_cancelled_request_keeps_its_buffer_until_its_chunks_have_finished() {
    let sample = Sample::new(&[9 * MIB]);
    let (disk, mut reader) = sample.slow_disk();
    reader.submit(0, sample.requests(1, false).remove(0), Priority::Predicted);
    assert!(reader.complete(false).is_none());
    assert_eq!(reader.cancel(0), 4 * MIB);
    assert!(reader.complete(false).is_none());
    let completion = reader.complete(true).unwrap();
    assert!(disk.is_idle() && matches!(completion.outcome, Outcome::Cancelled));
    assert_eq!(completion.buffer.unwrap().len(), window_bytes(&sample.extents));
}

#[test]
fn a_panic_frees_a_buffer_only_after_its_reads_have_finished() {
    let sample = Sample::new(&[5 * MIB]);
    let (buffer, freed) = watched_buffer(window_of(sample.extents[0]).bytes);
    let (disk, mut reader) = sample.slow_disk();
    let request = ReadRequest::new(&sample.extents, Destination::Buffer { buffer, adopt: false });
    reader.submit(0, request, Priority::Needed);
    assert!(reader.complete(false).is_none());
    assert!(!disk.is_idle() && freed.is_empty());
    let unwound = catch_unwind(AssertUnwindSafe(move || {
        let _reader = reader;
        panic!("the reader's owner fails");
    }));
    assert!(unwound.is_err() && disk.is_idle());
    assert!(sample.is_in(&sample.extents, &freed.try_recv().unwrap()));
}

/// Without a reader, nothing drains the queue before it is dropped.
#[test]
fn a_real_queue_that_is_dropped_frees_no_buffer_in_the_middle_of_a_read() {
    const READ_BYTES: u64 = MIB / 4;
    let sample = Sample::new(&[DEPTH as u64 * READ_BYTES]);
    let extent_of = |tag: usize| sample.extents[0].part(tag as u64 * READ_BYTES, READ_BYTES);
    for io in [Io::Pread, Io::Uring] {
        let Some(mut queue) = sample.real_queue(io) else { return };
        let mut receivers = Vec::new();
        for tag in 0..DEPTH {
            let (buffer, freed) = watched_buffer(READ_BYTES);
            let action = Action::Read { buffer, direct: false };
            queue.submit(Operation { tag, extent: extent_of(tag), action, node: None });
            receivers.push(freed);
        }
        drop(queue);
        for (tag, freed) in receivers.iter().enumerate() {
            let contents = freed.recv_timeout(Duration::from_secs(60)).expect("the buffer is freed");
            // The thread pool discards the reads that no worker has begun.
            let was_discarded = io == Io::Pread && contents == vec![0; READ_BYTES as usize];
            assert!(was_discarded || contents == sample.file.bytes(extent_of(tag)), "{io:?}, read {tag}");
        }
    }
}

#[test]
#[should_panic(expected = "has no room")]
fn a_request_refuses_a_buffer_that_is_smaller_than_its_windows() {
    let extent = Extent { shard: 0, offset: 4095, bytes: 2 };
    ReadRequest::new(&[extent], Destination::Buffer { buffer: IoBuffer::new(vec![0; 4096]), adopt: false });
}
