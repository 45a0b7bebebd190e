//! A seeded disk for tests, whose reads are slow, short, out of order, interrupted, refused or failed.
//!
//! It panics on what a kernel would let pass in silence: two reads into the same memory, a read outside the
//! memory that it was told of, and a wait for nothing. It fills a destination with rubbish when the read is
//! submitted, so that bytes which are used too early are wrong.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::NamedTempFile;

use super::queue::{Action, Completion, DEPTH, Operation, Queue};
use super::{Files, Reader};
use crate::gguf::{Extent, Metadata, TensorSpec, Writer};
use crate::ledger::PAGE_BYTES;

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
        data.iter().for_each(|bytes| writer.write(bytes).unwrap());
        let (contents, file) = (writer.finish().unwrap(), NamedTempFile::new().unwrap());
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

/// The numbers are chances, from 0 to 1. By default, reads only finish out of order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// That nothing has finished when the reader looks without waiting.
    pub slow: f64,
    pub short: f64,
    /// Of EINTR or EAGAIN.
    pub interrupted: f64,
    /// Of EIO, or of an end of the file where there was none.
    pub failed: f64,
    /// Whether direct reads give EINVAL, although the file could be opened for them.
    pub refuses_direct: bool,
}

impl Faults {
    /// Some mix of those that a reader must see through.
    pub fn harmless(random: &mut impl Rng) -> Self {
        let mut pick = |chances: [f64; 3]| chances[random.random_range(0..3)];
        let (slow, short, interrupted) =
            (pick([0.0, 0.7, 1.0]), pick([0.0, 0.1, 0.6]), pick([0.0, 0.1, 0.5]));
        Self { slow, short, interrupted, failed: 0.0, refuses_direct: random.random_ratio(1, 4) }
    }
}

pub struct State {
    pub faults: Faults,
    /// The extent of every operation, in the order of submission.
    pub submitted: Vec<Extent>,
    pub failures: usize,
    pub refusals: usize,
    flying: Vec<Operation>,
    memory: Range<usize>,
    contents: Arc<Vec<u8>>,
    random: ChaCha8Rng,
}

/// A handle to the disk: a reader has one, and the test another.
#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

impl Disk {
    /// A disk that holds `file` and may write to `memory`, and a reader on it.
    pub fn with_reader(
        file: &TestFile,
        memory: Range<*const u8>,
        nodes: Vec<usize>,
        faults: Faults,
        seed: u64,
    ) -> (Self, Reader) {
        let disk = Self(Arc::new(Mutex::new(State {
            faults,
            submitted: Vec::new(),
            failures: 0,
            refusals: 0,
            flying: Vec::new(),
            memory: memory.start.addr()..memory.end.addr(),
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
        self.state().flying.is_empty()
    }
}

fn addresses_of(operation: &Operation) -> Range<usize> {
    match operation.action {
        Action::Read { into, .. } => into.0.addr()..into.0.addr() + operation.extent.bytes as usize,
        Action::Populate => 0..0,
    }
}

impl Queue for Disk {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn submit(&mut self, operation: Operation) {
        let (mut state, addresses) = (self.state(), addresses_of(&operation));
        let Operation { tag, extent, action, .. } = operation;
        assert!(tag < DEPTH && extent.bytes > 0, "{operation:?}");
        for other in &state.flying {
            let taken = addresses_of(other);
            assert_ne!(tag, other.tag, "a tag is used twice");
            assert!(taken.end <= addresses.start || addresses.end <= taken.start, "two reads share memory");
        }
        if let Action::Read { into, direct } = action {
            let is_inside = state.memory.start <= addresses.start && addresses.end <= state.memory.end;
            assert!(is_inside, "a read leaves its memory");
            let is_aligned =
                (extent.offset | extent.bytes | addresses.start as u64).is_multiple_of(PAGE_BYTES);
            assert!(is_aligned || !direct, "a direct read is not aligned");
            // SAFETY: the reader keeps the destination until the read has finished.
            unsafe { into.0.write_bytes(0xa5, addresses.len()) };
        }
        state.submitted.push(extent);
        state.flying.push(operation);
    }

    fn complete(&mut self, wait: bool) -> Option<Completion> {
        let state = &mut *self.state();
        assert!(!(wait && state.flying.is_empty()) || std::thread::panicking(), "this wait would never end");
        if state.flying.is_empty() || !wait && state.random.random_bool(state.faults.slow) {
            return None;
        }
        let operation = state.flying.swap_remove(state.random.random_range(0..state.flying.len()));
        Some((operation.tag, state.carry_out(operation)))
    }
}

impl State {
    fn carry_out(&mut self, Operation { extent, action, .. }: Operation) -> io::Result<usize> {
        let (faults, random) = (self.faults, &mut self.random);
        let error = |number| Err(io::Error::from_raw_os_error(number));
        if faults.refuses_direct && matches!(action, Action::Read { direct: true, .. }) {
            self.refusals += 1;
            return error(libc::EINVAL);
        }
        if random.random_bool(faults.interrupted) {
            return error(if random.random() { libc::EINTR } else { libc::EAGAIN });
        }
        if random.random_bool(faults.failed) {
            self.failures += 1;
            return if random.random() { error(libc::EIO) } else { Ok(0) };
        }
        let Action::Read { into, .. } = action else { return Ok(extent.bytes as usize) };
        let rest = self.contents.get(extent.offset as usize..).unwrap_or_default();
        let mut bytes = rest.len().min(extent.bytes as usize);
        if bytes > 0 && random.random_bool(faults.short) {
            let unit = [1, 512, PAGE_BYTES as usize][random.random_range(0..3)];
            bytes = random.random_range(1..=bytes).next_multiple_of(unit).min(bytes);
        }
        // SAFETY: the reader keeps the destination, which has room for the extent, until the read has finished.
        unsafe { into.0.copy_from_nonoverlapping(rest.as_ptr(), bytes) };
        Ok(bytes)
    }
}
