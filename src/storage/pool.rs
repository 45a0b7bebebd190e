//! A [`Queue`] whose workers make blocking reads and populate mappings. One thread cannot keep a fast disk busy.
//!
//! Once the pool has been made, it allocates nothing on any thread. That is why it uses a mutex and not channels,
//! which allocate when a thread first waits.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};

use super::queue::{Action, DEPTH, FinishedOperation, Operation, Queue};
use super::{Files, Mapping};
use crate::os;

const WORKERS: usize = 16;
const STACK_BYTES: usize = 128 * 1024;

pub struct ThreadPoolQueue(Arc<Pool>);

/// What the queue and its workers share.
struct Pool {
    files: Arc<Files>,
    mapping: Option<Arc<Mapping>>,
    state: Mutex<State>,
    /// Signalled when an operation is submitted, and when the queue is dropped.
    wake_worker: Condvar,
    /// Signalled when a worker has started, and when it has finished an operation.
    wake_owner: Condvar,
}

struct State {
    submitted: VecDeque<Operation>,
    finished: VecDeque<FinishedOperation>,
    started_workers: usize,
    is_closed: bool,
}

impl ThreadPoolQueue {
    pub fn new(files: &Arc<Files>, mapping: Option<&Arc<Mapping>>) -> io::Result<Self> {
        let state = State {
            submitted: VecDeque::with_capacity(DEPTH),
            finished: VecDeque::with_capacity(DEPTH),
            started_workers: 0,
            is_closed: false,
        };
        let queue = Self(Arc::new(Pool {
            files: Arc::clone(files),
            mapping: mapping.cloned(),
            state: Mutex::new(state),
            wake_worker: Condvar::new(),
            wake_owner: Condvar::new(),
        }));
        for index in 0..WORKERS {
            let pool = Arc::clone(&queue.0);
            let thread = std::thread::Builder::new().name(format!("read-{index}")).stack_size(STACK_BYTES);
            thread.spawn(move || pool.work())?;
        }
        // A thread allocates as it starts, which must not happen as late as the first forward pass.
        drop(queue.0.lock_when(&queue.0.wake_owner, |state| state.started_workers == WORKERS));
        Ok(queue)
    }
}

impl Queue for ThreadPoolQueue {
    fn name(&self) -> &'static str {
        if self.0.mapping.is_some() { "mmap" } else { "pread" }
    }

    fn submit(&mut self, operation: Operation) {
        self.0.lock().submitted.push_back(operation);
        self.0.wake_worker.notify_one();
    }

    fn complete(&mut self, wait: bool) -> Option<FinishedOperation> {
        let mut state = self.0.lock_when(&self.0.wake_owner, |state| !wait || !state.finished.is_empty());
        state.finished.pop_front()
    }
}

impl Drop for ThreadPoolQueue {
    /// Each worker ends after its present operation. Those that no worker has begun are dropped with the pool.
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.wake_worker.notify_all();
    }
}

impl Pool {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits on `signal` until `is_ready` holds, and returns the locked state.
    fn lock_when(&self, signal: &Condvar, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        signal.wait_while(self.lock(), |state| !is_ready(state)).unwrap_or_else(PoisonError::into_inner)
    }

    /// The life of a worker, which carries out operations until the queue is dropped.
    fn work(&self) {
        self.lock().started_workers += 1;
        self.wake_owner.notify_one();
        while let Some(mut operation) = self.next_operation() {
            let result = self.carry_out(&mut operation);
            self.lock().finished.push_back(FinishedOperation { operation, result });
            self.wake_owner.notify_one();
        }
    }

    /// Waits for an operation. It is `None` once the queue has been dropped.
    fn next_operation(&self) -> Option<Operation> {
        let mut state =
            self.lock_when(&self.wake_worker, |state| state.is_closed || !state.submitted.is_empty());
        if state.is_closed { None } else { state.submitted.pop_front() }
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
