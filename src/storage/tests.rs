//! The reader, with transfers that take several pieces: on the simulated disk, and on the real queues.

use std::sync::Arc;

use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::simulated::{Disk, Faults, TestFile};
use super::{Finished, Outcome, Priority, Reader, Target, Transfer, open_queue, window_of};
use crate::gguf::{Extent, Metadata, TensorSpec};
use crate::ledger::{Block, Item, Ledger};
use crate::settings::Io;
use crate::size::MIB;
use preheat_quant::TensorType;

/// Separate memory for each of some extents of a file that ends within a page.
struct Windows {
    file: TestFile,
    memory: Block<u8>,
    /// Each extent, with the start of its window in `memory`.
    places: Vec<(Extent, usize)>,
}

impl Windows {
    /// The extents have these sizes, and end with the file.
    fn new(sizes: &[u64]) -> Self {
        let mut bytes = vec![0; sizes.iter().sum::<u64>().next_multiple_of(32) as usize];
        ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut bytes);
        let spec = TensorSpec { name: "bytes".into(), kind: TensorType::I8, shape: vec![bytes.len() as u64] };
        let file = TestFile::new(&Metadata::default(), vec![(spec, bytes)]);
        assert!(!file.files.total_bytes().is_multiple_of(4096));
        let (mut offset, mut start) = (file.files.total_bytes() - sizes.iter().sum::<u64>(), 0);
        let place = |&bytes: &u64| {
            let place = (Extent { shard: 0, offset, bytes }, start);
            (offset, start) = (offset + bytes, start + window_of(place.0).bytes as usize);
            place
        };
        let places = sizes.iter().map(place).collect();
        Self { file, places, memory: Ledger::real(false).allocate(Item::Scratch, start).unwrap() }
    }

    /// Wipes the memory, and says how to fill it again.
    fn transfers(&mut self, adopt: bool) -> Vec<Transfer> {
        self.memory.fill(0);
        let memory = self.memory.as_mut_ptr();
        let transfer = |&(extent, start): &(Extent, usize)| Transfer {
            extent,
            target: Target::Memory { window: memory.wrapping_add(start), adopt },
        };
        self.places.iter().map(transfer).collect()
    }

    fn reader(&self, nodes: usize, faults: Faults, seed: u64) -> (Disk, Reader) {
        Disk::with_reader(&self.file, self.memory.as_ptr_range(), (0..nodes).collect(), faults, seed)
    }

    fn is_filled(&self) -> bool {
        self.places.iter().all(|&(extent, start)| {
            let skip = (extent.offset - window_of(extent).offset) as usize;
            self.memory[start + skip..].starts_with(self.file.bytes(extent))
        })
    }
}

/// More than the queue holds, from one byte to several pieces.
fn mixed_sizes() -> Vec<u64> {
    [[1, 4095, 4096, 4097, 20_001].repeat(20), vec![2 * MIB, 4 * MIB + 77, 5]].concat()
}

#[test]
fn a_load_is_whole_or_an_error_whatever_the_disk_does() {
    let (mut windows, mut errors) = (Windows::new(&mixed_sizes()), 0);
    for seed in 0..60 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let faults = Faults { failed: if seed % 3 == 0 { 0.01 } else { 0.0 }, ..Faults::harmless(random) };
        let transfers = windows.transfers(random.random_ratio(1, 4));
        let (disk, mut reader) = windows.reader(random.random_range(0..4), faults, seed);
        // SAFETY: each transfer has its own window, which nothing else uses.
        let result = unsafe { reader.load(&transfers) };
        assert!(disk.is_idle() && reader.jobs() == 0, "seed {seed}");
        assert_eq!(result.is_err(), disk.state().failures > 0, "seed {seed}");
        assert!(result.is_err() || windows.is_filled(), "seed {seed}");
        errors += usize::from(result.is_err());
    }
    assert!(errors > 0);
}

#[test]
fn the_real_queues_read_the_files_bytes() {
    let mut windows = Windows::new(&mixed_sizes());
    // Where io_uring is not allowed, the first falls back to the second.
    for (io, adopt) in [(Io::Auto, false), (Io::Auto, true), (Io::Pread, false), (Io::Pread, true)] {
        let (transfers, files) = (windows.transfers(adopt), &windows.file.files);
        let mut reader =
            Reader::new(open_queue(files, None, io, false).unwrap(), files, vec![], Arc::default());
        // SAFETY: each transfer has its own window, which nothing else uses.
        unsafe { reader.load(&transfers) }.unwrap();
        assert!(windows.is_filled(), "{}, adopt: {adopt}", reader.method());
    }
}

#[test]
fn a_guess_yields_to_a_miss_and_can_be_cancelled_or_hurried() {
    let mut windows = Windows::new(&[4 * MIB, 4 * MIB + 64]);
    for is_hurried in [false, true] {
        let transfers = windows.transfers(false);
        let (disk, mut reader) = windows.reader(0, Faults { slow: 1.0, ..Faults::default() }, 0);
        // SAFETY: each transfer has its own window, and both jobs end below.
        unsafe {
            reader.start(0, &transfers[..1], Priority::Guessed);
            reader.start(1, &transfers[1..], Priority::Needed);
        }
        assert!(reader.poll(false).is_none());
        let bytes_in_flight: u64 = disk.state().submitted.iter().map(|extent| extent.bytes).sum();
        assert_eq!(bytes_in_flight, window_of(transfers[1].extent).bytes);
        assert_eq!(reader.cancel(0), 0);
        if is_hurried {
            reader.hurry(0);
        }
        let finished: Vec<_> = std::iter::from_fn(|| reader.poll(true)).collect();
        assert_eq!(finished.len(), 2);
        for Finished { id, outcome } in finished {
            match id == 0 && !is_hurried {
                true => assert!(matches!(outcome, Outcome::Cancelled)),
                false => assert!(matches!(outcome, Outcome::Done)),
            }
        }
        assert_eq!(windows.is_filled(), is_hurried);
    }
}

#[test]
fn a_reader_that_is_dropped_leaves_nothing_in_flight() {
    let mut windows = Windows::new(&[5 * MIB]);
    let transfers = windows.transfers(false);
    let (disk, mut reader) = windows.reader(0, Faults { slow: 1.0, ..Faults::default() }, 0);
    // SAFETY: the window outlives the reader.
    unsafe { reader.start(0, &transfers, Priority::Needed) };
    assert!(reader.poll(false).is_none() && !disk.is_idle());
    drop(reader);
    assert!(disk.is_idle());
}
