//! The interface between the reader and the ways of reading: a queue of single reads that finish in any order.

use std::io;
use std::sync::Arc;

use super::async_queue::AsyncQueue;
use super::pool::ThreadPoolQueue;
use super::{Files, Mapping};
use crate::error::{HostCause, IoContext, Result};
use crate::gguf::Extent;
use crate::os::{ASYNC_READS_NAME, IoBuffer};
use crate::settings::Io;

/// The most operations in flight.
pub const DEPTH: usize = 64;

#[derive(Debug)]
pub enum Action {
    /// Read the extent into a buffer of the same size. A `direct` read bypasses the page cache.
    Read { buffer: IoBuffer, direct: bool },
    /// Bring the extent into the page cache and the mapping.
    Populate,
}

/// One read. It owns its buffer, so whoever holds the operation is the only one who can touch that memory.
#[derive(Debug)]
pub struct Operation {
    /// A number below [`DEPTH`] that no other operation in flight has.
    pub tag: usize,
    pub extent: Extent,
    pub action: Action,
    /// The NUMA node on which the pages should end up.
    pub node: Option<usize>,
}

/// An operation that the queue is done with.
pub struct FinishedOperation {
    pub operation: Operation,
    /// How many of its bytes arrived, which may be fewer than it asked for.
    pub result: io::Result<usize>,
}

/// A queue that is dropped frees each operation's buffer only when nothing can write to it any more.
pub trait Queue: Send {
    /// What users call this way of reading.
    fn name(&self) -> &'static str;
    /// The operation may not start before the next call of [`Queue::complete`].
    fn submit(&mut self, operation: Operation);
    /// Hands back an operation that has finished. With `wait`, one must be in flight, and the call blocks for it.
    fn complete(&mut self, wait: bool) -> Option<FinishedOperation>;
}

/// The system's asynchronous reads where they are allowed and can do the work, and otherwise a thread pool.
///
/// Only a thread can populate a mapping, or choose the NUMA node of the pages that it touches.
pub fn open_queue(
    files: &Arc<Files>,
    mapping: Option<&Arc<Mapping>>,
    io: Io,
    numa: bool,
) -> Result<Box<dyn Queue>> {
    if io != Io::Pread && mapping.is_none() && !numa {
        match AsyncQueue::new(files) {
            Ok(queue) => return Ok(Box::new(queue)),
            Err(cause) if io == Io::Uring => {
                let name = ASYNC_READS_NAME;
                return Err(HostCause::AsyncReadsUnavailable { name, cause: cause.to_string() }.into());
            }
            Err(cause) => {
                tracing::warn!("{ASYNC_READS_NAME} is not available ({cause}); reading with pread instead");
            }
        }
    }
    Ok(Box::new(ThreadPoolQueue::new(files, mapping).doing(|| "start the reading threads".into())?))
}
