// TRANSITIONAL: the whole file.
#![allow(dead_code, unused_imports, non_upper_case_globals)]

use super::{Destination, Outcome, Priority, ReadRequest, Reader, window_of};
use crate::error::Result;
use crate::gguf::Extent;
use crate::os::{self, IoBuffer};
pub use crate::os::{bytes_read_from_disk, is_in_memory, path_variable, try_async_reads as try_io_uring};

pub fn lock_when_touched(regions: &[&[u8]]) {
    os::lock_in_memory(&regions.iter().map(|&region| std::ptr::from_ref(region)).collect::<Vec<_>>());
}

impl Priority {
    pub const Guessed: Self = Self::Predicted;
}

impl super::DenseWeights {
    pub fn add_made(&mut self, bytes: Vec<u8>) -> usize {
        self.add_rearranged(bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    PageCache,
    Memory { window: *mut u8, adopt: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub extent: Extent,
    pub target: Target,
}

pub struct Finished {
    pub id: u32,
    pub outcome: Outcome,
}

fn request(transfers: &[Transfer]) -> ReadRequest {
    let extents: [Extent; 3] = std::array::from_fn(|index| transfers[index % transfers.len()].extent);
    let extents = &extents[..transfers.len()];
    let bytes = extents.iter().map(|&extent| window_of(extent).bytes as usize).sum();
    let destination = match transfers[0].target {
        Target::PageCache => Destination::PageCache,
        Target::Memory { window, adopt } => {
            // SAFETY: the callers of `start` and `load` keep the memory.
            Destination::Buffer { buffer: unsafe { IoBuffer::from_raw(window, bytes) }, adopt }
        }
    };
    ReadRequest::new(extents, destination)
}

impl Reader {
    /// # Safety
    /// The targets must follow each other, and stay valid and unused until the job has finished.
    pub unsafe fn start(&mut self, id: u32, transfers: &[Transfer], priority: Priority) {
        self.submit(id, request(transfers), priority);
    }

    pub fn jobs(&self) -> usize {
        self.pending_requests()
    }

    pub fn poll(&mut self, wait: bool) -> Option<Finished> {
        self.complete(wait).map(|completion| Finished { id: completion.id, outcome: completion.outcome })
    }

    /// # Safety
    /// The targets must stay valid and unused during the call.
    pub unsafe fn load(&mut self, transfers: &[Transfer]) -> Result<()> {
        self.read_all(&mut transfers.chunks(1).map(request).collect::<Vec<_>>())
    }
}

#[cfg(test)]
impl super::simulated::Disk {
    pub fn with_reader(
        file: &super::simulated::TestFile,
        _memory: std::ops::Range<*const u8>,
        nodes: Vec<usize>,
        faults: super::simulated::Faults,
        seed: u64,
    ) -> (Self, Reader) {
        Self::open(file, nodes, faults, seed)
    }
}
