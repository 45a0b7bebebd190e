//! One model as the routes see it: what prepares its requests, how it is doing, and the way to its inference thread.

use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use serde_json::Value;

use super::ModelConfig;
use super::failure::{Failure, Outcome};
use super::limits::Pools;
use super::metrics::Metrics;
use super::worker::Command;
use crate::engine::batching::SchedulerStats;
use crate::engine::{ExpertMap, Meter};
use crate::residency::PagerStats;
use crate::session::{Preprocessor, Usage};
use crate::storage::Files;
use crate::timeline::TimeSplit;

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The model is being loaded for the first time.
    #[default]
    Loading,
    Ready,
    Sleeping,
    Waking,
}

/// What the inference thread publishes for the routes, so that none of them has to wait for a batch.
#[derive(Clone, Default)]
pub struct Status {
    pub phase: Phase,
    /// The progress of the latest load.
    pub meter: Arc<Meter>,
    /// It differs for each load, in any process, so that a client knows when to ask for the plan again.
    pub load_id: Option<Arc<str>>,
    pub context: usize,
    pub plan: Arc<Value>,
    pub experts: Arc<ExpertMap>,
    pub scheduler: SchedulerStats,
    pub pager: PagerStats,
    pub last_usage: Option<Usage>,
    /// The time of the batches that run now, or else of the last ones, since the model was idle before them.
    pub last_work: Option<TimeSplit>,
}

/// When a model goes to sleep.
#[derive(Clone, Copy)]
pub struct IdleTimer {
    /// When a request last had the model.
    pub last_used: Instant,
    pub sleep_after: Duration,
    /// Whether the model is to be unloaded as soon as no request has it.
    pub is_cut_short: bool,
}

impl IdleTimer {
    /// How much longer the model stays loaded if no request comes.
    pub fn time_left(self) -> Duration {
        if self.is_cut_short {
            Duration::ZERO
        } else {
            self.sleep_after.saturating_sub(self.last_used.elapsed())
        }
    }
}

pub struct Model {
    pub(super) config: ModelConfig,
    pub(super) preprocessor: Preprocessor,
    pub(super) files: Arc<Files>,
    /// All of the server's models share these.
    pub(super) pools: Arc<Pools>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) commands: Sender<Command>,
    status: Mutex<Status>,
    idle_timer: Mutex<IdleTimer>,
    leases: AtomicUsize,
    finished_answers: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

impl Model {
    /// Returns the model with the receiver of its commands, which is for its inference thread.
    pub(super) fn new(
        config: ModelConfig,
        preprocessor: Preprocessor,
        files: Arc<Files>,
        pools: Arc<Pools>,
        metrics: Arc<Metrics>,
    ) -> (Arc<Self>, Receiver<Command>) {
        let (commands, inbox) = crossbeam_channel::unbounded();
        let idle_timer =
            IdleTimer { last_used: Instant::now(), sleep_after: config.sleep_after, is_cut_short: false };
        let model = Self {
            config,
            preprocessor,
            files,
            pools,
            metrics,
            commands,
            status: Mutex::default(),
            idle_timer: Mutex::new(idle_timer),
            leases: AtomicUsize::new(0),
            finished_answers: Mutex::default(),
        };
        (Arc::new(model), inbox)
    }

    pub(super) fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A copy of the status, with the requests that came during the present batch counted as waiting.
    pub(super) fn current_status(&self) -> Status {
        let mut status = self.status().clone();
        status.scheduler.waiting += self.commands.len();
        status
    }

    /// Puts off sending the end of an answer until its last batch has been counted. A client that has the answer then
    /// finds all its work in the metrics.
    pub(super) fn after_batch(&self, send: impl FnOnce() + Send + 'static) {
        self.finished_answers.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(send));
    }

    pub(super) fn send_finished_answers(&self) {
        for send in self.finished_answers.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            send();
        }
    }

    pub(super) fn idle_timer(&self) -> MutexGuard<'_, IdleTimer> {
        self.idle_timer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses with a 503 once the model's file has changed in place.
    pub(super) fn check_files(&self) -> Outcome<()> {
        self.files.check_unchanged().map_err(|error| Failure::unavailable(self.explain(&error)))
    }

    pub(super) fn is_leased(&self) -> bool {
        self.leases.load(SeqCst) > 0
    }

    /// Once the lease has ended, the model stays loaded for `keep_alive`, or else for its usual time.
    pub(super) fn lease(self: &Arc<Self>, keep_alive: Option<Duration>) -> Lease {
        self.leases.fetch_add(1, SeqCst);
        self.idle_timer().sleep_after = keep_alive.unwrap_or(self.config.sleep_after);
        Lease(Arc::clone(self))
    }
}

/// A request's hold on a model. While there is one, the model neither sleeps nor yields to another.
pub struct Lease(Arc<Model>);

impl Deref for Lease {
    type Target = Arc<Model>;

    fn deref(&self) -> &Arc<Model> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.idle_timer().last_used = Instant::now();
        if self.0.leases.fetch_sub(1, SeqCst) == 1 {
            _ = self.0.commands.send(Command::Released);
        }
    }
}
