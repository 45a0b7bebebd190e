//! What the reader needs of the operating system: a queue of single reads that finish in any order.

use std::io;
use std::sync::Arc;

use super::pool::Pool;
use super::uring::Uring;
use super::{Files, Mapping};
use crate::error::{IoContext, Result, fail};
use crate::gguf::Extent;
use crate::settings::Io;

/// The most operations in flight.
pub const DEPTH: usize = 64;

/// Memory that a read will fill.
#[derive(Clone, Copy, Debug)]
pub struct Destination(pub *mut u8);

// SAFETY: whoever starts a read leaves its memory alone until the read has finished.
unsafe impl Send for Destination {}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Read {
        into: Destination,
        direct: bool,
    },
    /// Bring the extent into the page cache and the mapping.
    Populate,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// Below [`DEPTH`], and not that of another operation in flight.
    pub tag: usize,
    pub extent: Extent,
    pub action: Action,
    /// The NUMA node on which the pages should end up.
    pub node: Option<usize>,
}

/// An operation's tag, and how many of its bytes arrived.
pub type Completion = (usize, io::Result<usize>);

pub trait Queue: Send {
    fn name(&self) -> &'static str;
    /// The operation may wait for the next call of [`Queue::complete`].
    fn submit(&mut self, operation: Operation);
    /// A finished operation. With `wait`, one must be in flight, and there always is an answer.
    fn complete(&mut self, wait: bool) -> Option<Completion>;
}

/// io_uring where it is allowed and can do the work, and otherwise threads.
///
/// Only a thread can populate a mapping or choose the node of the pages that it touches.
pub fn open_queue(
    files: &Arc<Files>,
    mapping: Option<&Arc<Mapping>>,
    io: Io,
    numa: bool,
) -> Result<Box<dyn Queue>> {
    if io != Io::Pread && mapping.is_none() && !numa {
        match Uring::new(files) {
            Ok(ring) => return Ok(Box::new(ring)),
            Err(cause) if io == Io::Uring => {
                fail!(
                    Input,
                    "io_uring is not available ({cause}); allow it in the container, or use --io pread"
                )
            }
            Err(cause) => tracing::warn!("io_uring is not available ({cause}); reading with pread instead"),
        }
    }
    Ok(Box::new(Pool::new(files, mapping).doing(|| "start the reading threads".into())?))
}
