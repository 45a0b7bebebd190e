//! A seeded disk for tests, whose reads are slow, short, out of order, interrupted, refused or failed.
//!
//! It panics on mistakes that a kernel would let pass in silence: a tag that is used twice, two reads into the same
//! memory, a misaligned direct read, and a wait for nothing. It fills a buffer with rubbish when the read is
//! submitted, so that bytes which are used too early are wrong.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::NamedTempFile;

use super::queue::{Action, DEPTH, FinishedOperation, Operation, Queue};
use super::{DIRECT_READ_ALIGNMENT, Files, Reader};
use crate::gguf::{Extent, Metadata, TensorSpec, Writer};

/// A temporary GGUF file, and a copy of its bytes to compare with.
pub struct TestFile {
    pub files: Arc<Files>,
    contents: Arc<Vec<u8>>,
    _file: NamedTempFile,
}

impl TestFile {
    pub fn new(metadata: &Metadata, tensors: Vec<(TensorSpec, Vec<u8>)>) -> Self {
        let (specs, data): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let mut writer = Writer::new(Vec::new(), metadata, &specs).unwrap();
        for bytes in &data {
            writer.write(bytes).unwrap();
        }
        let contents = writer.finish().unwrap();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, &contents).unwrap();
        Self { files: Arc::new(Files::open(file.path()).unwrap()), contents: Arc::new(contents), _file: file }
    }

    /// Whether its file system has direct reads.
    pub fn has_direct(&self) -> bool {
        self.files.has_direct(0)
    }

    pub fn bytes(&self, extent: Extent) -> &[u8] {
        &self.contents[extent.offset as usize..extent.end() as usize]
    }
}

/// What the disk does wrong. By default, reads only finish out of order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The probability that nothing has finished when the reader looks without waiting.
    pub slow: f64,
    /// The probability that a read brings fewer bytes than it could.
    pub short: f64,
    /// The probability that a read is interrupted, or is told to try again.
    pub interrupted: f64,
    /// The probability of an I/O error, or of an end of the file where there was none.
    pub failed: f64,
    /// Whether direct reads are refused, although the file could be opened for them.
    pub refuses_direct: bool,
}

impl Faults {
    /// A random mix of the faults from which the reader must recover.
    pub fn harmless(random: &mut impl Rng) -> Self {
        let mut pick = |chances: [f64; 3]| chances[random.random_range(0..3)];
        let slow = pick([0.0, 0.7, 1.0]);
        let short = pick([0.0, 0.1, 0.6]);
        let interrupted = pick([0.0, 0.1, 0.5]);
        Self { slow, short, interrupted, failed: 0.0, refuses_direct: random.random_ratio(1, 4) }
    }
}

pub struct State {
    pub faults: Faults,
    /// The extent of every operation, in the order of submission.
    pub submitted: Vec<Extent>,
    pub failures: usize,
    pub refusals: usize,
    in_flight: Vec<Operation>,
    contents: Arc<Vec<u8>>,
    random: ChaCha8Rng,
}

/// A handle to the disk: a reader has one, and the test another.
#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

impl Disk {
    /// A disk that holds `file`, and a reader on it.
    pub fn open(file: &TestFile, nodes: Vec<usize>, faults: Faults, seed: u64) -> (Self, Reader) {
        let disk = Self(Arc::new(Mutex::new(State {
            faults,
            submitted: Vec::new(),
            failures: 0,
            refusals: 0,
            in_flight: Vec::new(),
            contents: Arc::clone(&file.contents),
            random: ChaCha8Rng::seed_from_u64(seed),
        })));
        (disk.clone(), Reader::new(Box::new(disk), &file.files, nodes, Arc::default()))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        // A reader that is dropped after a failed assertion still drains its queue.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_idle(&self) -> bool {
        self.state().in_flight.is_empty()
    }
}

fn addresses_of(operation: &Operation) -> Range<usize> {
    let Action::Read { buffer, .. } = &operation.action else { return 0..0 };
    buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len()
}

impl Queue for Disk {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn submit(&mut self, mut operation: Operation) {
        let mut state = self.state();
        let addresses = addresses_of(&operation);
        let extent = operation.extent;
        assert!(operation.tag < DEPTH && extent.bytes > 0, "{operation:?}");
        for other in &state.in_flight {
            let taken = addresses_of(other);
            assert_ne!(operation.tag, other.tag, "a tag is used twice");
            assert!(taken.end <= addresses.start || addresses.end <= taken.start, "two reads share memory");
        }
        if let Action::Read { buffer, direct } = &mut operation.action {
            assert_eq!(buffer.len() as u64, extent.bytes, "a read and its buffer differ in size");
            let is_aligned =
                (extent.offset | extent.bytes | addresses.start as u64).is_multiple_of(DIRECT_READ_ALIGNMENT);
            assert!(is_aligned || !*direct, "a direct read is not aligned");
            buffer.fill(0xa5);
        }
        state.submitted.push(extent);
        state.in_flight.push(operation);
    }

    fn complete(&mut self, wait: bool) -> Option<FinishedOperation> {
        let state = &mut *self.state();
        if state.in_flight.is_empty() {
            assert!(!wait || std::thread::panicking(), "this wait would never end");
            return None;
        }
        if !wait && state.random.random_bool(state.faults.slow) {
            return None;
        }
        let mut operation = state.in_flight.swap_remove(state.random.random_range(0..state.in_flight.len()));
        let result = state.carry_out(&mut operation);
        Some(FinishedOperation { operation, result })
    }
}

impl State {
    fn carry_out(&mut self, Operation { extent, action, .. }: &mut Operation) -> io::Result<usize> {
        let random = &mut self.random;
        if self.faults.refuses_direct && matches!(action, Action::Read { direct: true, .. }) {
            self.refusals += 1;
            return Err(ErrorKind::InvalidInput.into());
        }
        if random.random_bool(self.faults.interrupted) {
            let kind = if random.random() { ErrorKind::Interrupted } else { ErrorKind::WouldBlock };
            return Err(kind.into());
        }
        if random.random_bool(self.faults.failed) {
            self.failures += 1;
            return if random.random() { Err(io::Error::other("Input/output error")) } else { Ok(0) };
        }
        let Action::Read { buffer, .. } = action else { return Ok(extent.bytes as usize) };
        let rest = self.contents.get(extent.offset as usize..).unwrap_or_default();
        let mut bytes = rest.len().min(buffer.len());
        if bytes > 0 && random.random_bool(self.faults.short) {
            let unit = [1, 512, DIRECT_READ_ALIGNMENT as usize][random.random_range(0..3)];
            bytes = random.random_range(1..=bytes).next_multiple_of(unit).min(bytes);
        }
        buffer[..bytes].copy_from_slice(&rest[..bytes]);
        Ok(bytes)
    }
}
