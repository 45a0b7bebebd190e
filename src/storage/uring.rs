//! Reads through io_uring. Buffers are not registered, so they need no locked memory however large they are.

use std::io;
use std::sync::Arc;

use io_uring::{IoUring, Probe, opcode, squeue, types};

use super::Files;
use super::pool::read_now;
use super::queue::{Action, Completion, DEPTH, Operation, Queue};

pub struct Uring {
    ring: IoUring,
    files: Arc<Files>,
    /// By tag.
    reads: [Option<Operation>; DEPTH],
}

fn open_ring() -> io::Result<IoUring> {
    let (ring, mut probe) = (IoUring::new(DEPTH as u32)?, Probe::new());
    ring.submitter().register_probe(&mut probe)?;
    if !probe.is_supported(opcode::Read::CODE) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A sandbox may allow the set-up and still refuse the call that submits.
    ring.submit().map(|_| ring)
}

/// Whether this process may read through io_uring.
pub fn try_io_uring() -> io::Result<()> {
    open_ring().map(drop)
}

impl Uring {
    pub fn new(files: &Arc<Files>) -> io::Result<Self> {
        Ok(Self { ring: open_ring()?, files: Arc::clone(files), reads: [None; DEPTH] })
    }
}

impl Queue for Uring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn submit(&mut self, operation: Operation) {
        let Operation { tag, extent, action, .. } = operation;
        self.reads[tag] = Some(operation);
        let Action::Read { into, direct } = action else { unreachable!("a mapping is populated by threads") };
        let file = types::Fd(self.files.descriptor(extent.shard, direct));
        let read = opcode::Read::new(file, into.0, extent.bytes as u32).offset(extent.offset).build();
        // Otherwise the one thread that submits would fault in the destination's pages, and copy a cached read.
        let read = read.user_data(tag as u64).flags(squeue::Flags::ASYNC);
        // SAFETY: the reader keeps the destination, and `self` the file, until the read has finished.
        unsafe { self.ring.submission().push(&read) }.expect("the ring has an entry for each tag");
    }

    fn complete(&mut self, wait: bool) -> Option<Completion> {
        loop {
            let must_wait = wait && self.ring.completion().is_empty();
            // After a successful set-up, only a signal or a passing lack of memory can make this fail. The
            // entries then stay in the ring for the next try.
            if (must_wait || !self.ring.submission().is_empty())
                && self.ring.submit_and_wait(must_wait.into()).is_err()
            {
                std::thread::yield_now();
            }
            if let Some(entry) = self.ring.completion().next() {
                let (tag, result) = (entry.user_data() as usize, entry.result());
                let bytes = match self.reads[tag].take() {
                    // The kernel cancels a read if it may start no thread for it, as under a limit on processes,
                    // or if the thread that submitted it has ended.
                    Some(Operation { extent, action: Action::Read { into, direct }, .. })
                        if result == -libc::ECANCELED =>
                    {
                        read_now(&self.files, extent, into, direct)
                    }
                    _ => usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)),
                };
                return Some((tag, bytes));
            }
            if !wait {
                return None;
            }
        }
    }
}
