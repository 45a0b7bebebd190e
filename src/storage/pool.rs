//! A [`Queue`] whose workers make blocking reads and populate mappings. One thread cannot keep a fast disk busy.

use std::io;
use std::sync::{Arc, Once};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::queue::{Action, DEPTH, FinishedOperation, Operation, Queue};
use super::{Files, Mapping};
use crate::os;

const WORKERS: usize = 16;
const STACK_BYTES: usize = 128 * 1024;

pub struct ThreadPoolQueue {
    submitted: Sender<Operation>,
    finished: Receiver<FinishedOperation>,
    has_mapping: bool,
}

struct Worker {
    files: Arc<Files>,
    mapping: Option<Arc<Mapping>>,
    submitted: Receiver<Operation>,
    finished: Sender<FinishedOperation>,
}

impl ThreadPoolQueue {
    pub fn new(files: &Arc<Files>, mapping: Option<&Arc<Mapping>>) -> io::Result<Self> {
        let (submitted_sender, submitted_receiver) = bounded(DEPTH);
        let (finished_sender, finished_receiver) = bounded(DEPTH);
        for index in 0..WORKERS {
            let worker = Worker {
                files: Arc::clone(files),
                mapping: mapping.cloned(),
                submitted: submitted_receiver.clone(),
                finished: finished_sender.clone(),
            };
            let thread = std::thread::Builder::new().name(format!("read-{index}")).stack_size(STACK_BYTES);
            thread.spawn(move || worker.run())?;
        }
        Ok(Self { submitted: submitted_sender, finished: finished_receiver, has_mapping: mapping.is_some() })
    }
}

impl Queue for ThreadPoolQueue {
    fn name(&self) -> &'static str {
        if self.has_mapping { "mmap" } else { "pread" }
    }

    fn submit(&mut self, operation: Operation) {
        self.submitted.send(operation).expect("the workers live as long as the queue");
    }

    fn complete(&mut self, wait: bool) -> Option<FinishedOperation> {
        if wait { self.finished.recv().ok() } else { self.finished.try_recv().ok() }
    }
}

impl Worker {
    /// Carries out operations until the queue is dropped.
    fn run(self) {
        for mut operation in &self.submitted {
            let result = self.carry_out(&mut operation);
            if self.finished.send(FinishedOperation { operation, result }).is_err() {
                return;
            }
        }
    }

    fn carry_out(&self, operation: &mut Operation) -> io::Result<usize> {
        let extent = operation.extent;
        let node = operation.node.filter(|&node| check_numa_call(os::prefer_node(node)));
        let filled = match &mut operation.action {
            Action::Read { buffer, direct } => {
                let bytes = self.files.read_once(extent, *direct, buffer)?;
                &buffer[..bytes]
            }
            Action::Populate => {
                let mapping = self.mapping.as_ref().expect("only a mapped model is populated");
                mapping.populate(extent)?;
                mapping.bytes(extent)
            }
        };
        // The preference places only new pages. Those that were cached or touched before have to be moved.
        if let Some(node) = node {
            check_numa_call(os::move_to_node(filled, node));
        }
        Ok(filled.len())
    }
}

/// Whether a call that places pages succeeded. The first one that fails gives a warning.
fn check_numa_call(result: io::Result<()>) -> bool {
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
