//! Reads with `pread`, and populates mappings, on threads: one cannot keep a fast disk busy.

use std::io;
use std::sync::{Arc, Once};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::queue::{Action, Completion, DEPTH, Destination, Operation, Queue};
use super::{Files, Mapping, pages};
use crate::gguf::Extent;

const THREADS: usize = 16;
const STACK_BYTES: usize = 128 * 1024;

pub struct Pool {
    operations: Sender<Operation>,
    completions: Receiver<Completion>,
    populates: bool,
}

#[derive(Clone)]
struct Worker {
    files: Arc<Files>,
    mapping: Option<Arc<Mapping>>,
}

impl Pool {
    pub fn new(files: &Arc<Files>, mapping: Option<&Arc<Mapping>>) -> io::Result<Self> {
        let ((operations, inbox), (outbox, completions)) = (bounded::<Operation>(DEPTH), bounded(DEPTH));
        let worker = Worker { files: Arc::clone(files), mapping: mapping.cloned() };
        for index in 0..THREADS {
            let (worker, inbox, outbox) = (worker.clone(), inbox.clone(), outbox.clone());
            let thread = std::thread::Builder::new().name(format!("read-{index}")).stack_size(STACK_BYTES);
            // It ends when the pool is dropped.
            thread.spawn(move || {
                inbox.iter().all(|operation| outbox.send((operation.tag, worker.run(operation))).is_ok())
            })?;
        }
        Ok(Self { operations, completions, populates: mapping.is_some() })
    }
}

impl Queue for Pool {
    fn name(&self) -> &'static str {
        if self.populates { "mmap" } else { "pread" }
    }

    fn submit(&mut self, operation: Operation) {
        self.operations.send(operation).expect("the threads live as long as the pool");
    }

    fn complete(&mut self, wait: bool) -> Option<Completion> {
        if wait { self.completions.recv().ok() } else { self.completions.try_recv().ok() }
    }
}

impl Worker {
    fn run(&self, Operation { extent, action, node, .. }: Operation) -> io::Result<usize> {
        let node = node.filter(|&node| numa_allowed(pages::prefer_node(node)));
        let (start, length) = match action {
            Action::Read { into, direct } => {
                (into.0.cast_const(), read_now(&self.files, extent, into, direct)?)
            }
            Action::Populate => {
                let mapping = self.mapping.as_ref().expect("only a mapped model is populated");
                mapping.populate(extent)?;
                (mapping.bytes(extent).as_ptr(), extent.bytes as usize)
            }
        };
        // The preference places only new pages, not those that were cached or touched before.
        if let Some(node) = node {
            numa_allowed(pages::move_to_node(pages::pages_of(start, length), node));
        }
        Ok(length)
    }
}

/// Does one [`Action::Read`] on the calling thread.
pub(super) fn read_now(files: &Files, extent: Extent, into: Destination, direct: bool) -> io::Result<usize> {
    let file = files.descriptor(extent.shard, direct);
    // SAFETY: the reader keeps the destination until the read has finished.
    let bytes = unsafe { libc::pread(file, into.0.cast(), extent.bytes as usize, extent.offset as i64) };
    pages::check(bytes as i64).map(|()| bytes as usize)
}

fn numa_allowed(result: io::Result<()>) -> bool {
    static WARNING: Once = Once::new();
    if let Err(cause) = &result {
        WARNING.call_once(|| {
            tracing::warn!(
                "cannot place pages on NUMA nodes ({cause}); they stay where the kernel puts them"
            );
        });
    }
    result.is_ok()
}
