//! The inference thread: it loads and warms, runs batches, keeps the experts warm while idle, and sleeps.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde_json::Value;
use tokio::sync::oneshot;

use super::failure::{Failure, Outcome};
use super::updates::UpdateSender;
use super::{Loader, STACK_BYTES, Server, listen};
use crate::engine::batching::SchedulerStats;
use crate::engine::{ExpertMap, Meter, Source};
use crate::error::{Error, IoContext, Result};
use crate::os::{self, Machine};
use crate::residency::PagerStats;
use crate::session::{PreparedRequest, Session, Usage};

/// How often an idle server checks for experts that the kernel has evicted.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often the map of the experts is refreshed while batches run.
const MAP_INTERVAL: Duration = Duration::from_millis(250);
/// How often an idle server saves the profile, so that little is lost if the process is killed.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// After the model's file has changed, the server exits once nothing has written to it for this long.
const SETTLING_TIME: Duration = Duration::from_secs(30);

pub enum Command {
    Run(Box<PreparedRequest>, UpdateSender),
    Wake(oneshot::Sender<Outcome<()>>),
    Stop,
}

impl Command {
    /// Answers with a failure. It breaks if the command is the one to stop.
    fn refuse(self, failure: &Failure) -> ControlFlow<()> {
        match self {
            Self::Run(_, updates) => updates.fail(failure.clone()),
            Self::Wake(waiter) => _ = waiter.send(Err(failure.clone())),
            Self::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }
}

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
    pub context: usize,
    pub plan: Arc<Value>,
    pub experts: Arc<ExpertMap>,
    pub scheduler: SchedulerStats,
    pub pager: PagerStats,
    pub last_usage: Option<Usage>,
}

/// Starts the worker. The receiver gets its result when it ends, or is closed if it panics.
pub fn start(
    server: Arc<Server>,
    inbox: Receiver<Command>,
    loader: Loader,
) -> Result<oneshot::Receiver<Result<()>>> {
    let (sender, ended) = oneshot::channel();
    let work = move || _ = sender.send(Worker { server: &server, inbox: &inbox, loader }.run());
    Builder::new().name("worker".into()).spawn(work).doing(|| "start a thread".into())?;
    Ok(ended)
}

struct Worker<'a> {
    server: &'a Server,
    inbox: &'a Receiver<Command>,
    loader: Loader,
}

/// Why the model is no longer loaded.
enum Unloaded {
    Idle(Source),
    FailedToWake,
    Stopped,
}

impl Worker<'_> {
    fn run(&self) -> Result<()> {
        let Err(error) = self.serve_and_sleep() else { return Ok(()) };
        // A file that changed is the cause of whatever else went wrong.
        let Err(change) = self.server.files.check_unchanged() else { return Err(error) };
        tracing::warn!("{}", self.server.explain(&change));
        self.wait_until_file_settles(&change)?;
        Err(change)
    }

    /// Refuses requests for as long as the file is being written. A service manager restarts a server that exits, and
    /// the new one should find a whole file.
    fn wait_until_file_settles(&self, change: &Error) -> Result<()> {
        let failure = Failure::unavailable(self.server.explain(change));
        let mut stamps = self.server.files.stamps()?;
        let mut last_write = Instant::now();
        while last_write.elapsed() < SETTLING_TIME {
            if let Ok(command) = self.inbox.recv_timeout(IDLE_INTERVAL)
                && command.refuse(&failure).is_break()
            {
                break;
            }
            let latest = self.server.files.stamps()?;
            if latest != stamps {
                stamps = latest;
                last_write = Instant::now();
            }
        }
        Ok(())
    }

    fn serve_and_sleep(&self) -> Result<()> {
        let mut wake_command = None;
        loop {
            // Each load gets a new thread, because a load may pin its thread to one NUMA node and the next plan has
            // to see them all.
            let unloaded = std::thread::scope(|scope| {
                let builder = Builder::new().name("inference".into()).stack_size(STACK_BYTES);
                let thread = builder.spawn_scoped(scope, || self.load_and_serve(wake_command.take()));
                let thread = thread.doing(|| "start a thread".into())?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
            os::return_freed_memory();
            match unloaded {
                Unloaded::Stopped => return Ok(()),
                Unloaded::FailedToWake => {}
                Unloaded::Idle(source) => {
                    tracing::info!("sleeping, until the next request");
                    self.read_into_page_cache(&source);
                }
            }
            while wake_command.is_none() {
                self.server.files.check_unchanged()?;
                match self.inbox.recv_timeout(IDLE_INTERVAL) {
                    Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    received => wake_command = received.ok(),
                }
            }
        }
    }

    /// `wake_command` is the command that ended a sleep. The first load has none.
    fn load_and_serve(&self, wake_command: Option<Command>) -> Result<Unloaded> {
        let meter = Arc::new(Meter::default());
        {
            let mut status = self.server.status();
            status.phase = if wake_command.is_some() { Phase::Waking } else { Phase::Loading };
            status.meter = Arc::clone(&meter);
        }
        let (engine, plan) = match (self.loader)(&meter) {
            Ok(loaded) => loaded,
            Err(error) => match wake_command {
                Some(command) => return Ok(self.fail_to_wake(command, &error)),
                None => return Err(error),
            },
        };
        self.fit_pools(engine.plan().resources.budget_bytes)?;
        let mut session = Session::new(engine);
        self.publish(&session, true);
        {
            let mut status = self.server.status();
            status.phase = Phase::Ready;
            status.context = session.context();
            status.plan = plan.into();
        }
        tracing::info!("ready");

        let unloaded = self.serve(&mut session, wake_command);
        session.engine().save_profile();
        let mut status = self.server.status();
        status.phase = Phase::Sleeping;
        status.experts = Arc::new(status.experts.on_disk());
        // The next session's totals start from zero.
        status.scheduler = SchedulerStats::default();
        status.pager = PagerStats::default();
        unloaded
    }

    fn fit_pools(&self, budget_bytes: u64) -> Result<()> {
        let connections = listen::connections_within_file_limit(self.server)?;
        if connections <= self.server.config.capacity.requests() {
            tracing::warn!("only {connections} clients can be connected at once; {}", os::FILE_LIMIT_HINT);
        }
        self.server.pools.fit(budget_bytes, connections);
        Ok(())
    }

    /// Refuses the command that should have woken the model. Those that arrived meanwhile get the same error, so that
    /// each does not wait for a plan of its own to fail.
    fn fail_to_wake(&self, wake_command: Command, error: &Error) -> Unloaded {
        let message = format!("the model cannot wake: {}", self.server.explain(error));
        tracing::warn!("{message}");
        self.server.status().phase = Phase::Sleeping;
        let failure = Failure::unavailable(message);
        for command in std::iter::once(wake_command).chain(self.inbox.try_iter()) {
            if command.refuse(&failure).is_break() {
                return Unloaded::Stopped;
            }
        }
        Unloaded::FailedToWake
    }

    /// Runs requests until the server is told to stop or has been idle for long enough to sleep. A failed batch ends
    /// the server, because its causes, such as a lost GPU or a changed file, do not go away.
    fn serve(&self, session: &mut Session, mut next_command: Option<Command>) -> Result<Unloaded> {
        let sleep_after = self.server.config.sleep_after;
        let mut last_work = Instant::now();
        let mut last_map = Instant::now();
        let mut last_save = Instant::now();
        let mut has_unsaved_heat = false;
        let mut idle_round = 0;
        loop {
            for command in next_command.take().into_iter().chain(self.inbox.try_iter()) {
                last_work = Instant::now();
                match command {
                    Command::Run(request, updates) => session.submit(*request, Box::new(updates)),
                    Command::Wake(waiter) => _ = waiter.send(Ok(())),
                    Command::Stop => return Ok(Unloaded::Stopped),
                }
            }
            if !session.is_idle() {
                self.publish(session, false);
                session.step()?;
                last_work = Instant::now();
                has_unsaved_heat = true;
                let is_map_due = session.is_idle() || last_map.elapsed() >= MAP_INTERVAL;
                if is_map_due {
                    last_map = last_work;
                }
                self.publish(session, is_map_due);
                continue;
            }

            next_command = self.inbox.recv_timeout(IDLE_INTERVAL.min(sleep_after)).ok();
            if next_command.is_some() {
                continue;
            }
            self.server.files.check_unchanged()?;
            if last_work.elapsed() >= sleep_after {
                return Ok(Unloaded::Idle(session.engine().source().clone()));
            }
            if has_unsaved_heat && last_save.elapsed() >= SAVE_INTERVAL {
                session.engine().save_profile();
                last_save = Instant::now();
                has_unsaved_heat = false;
            }
            idle_round += 1;
            let rewarmed = session.keep_warm(idle_round)?;
            if rewarmed > 0 {
                tracing::info!("warmed {rewarmed} evicted experts again");
                self.server.metrics.rewarmed_experts.inc_by(rewarmed as u64);
                self.publish(session, true);
            }
        }
    }

    /// Updates the status and the metrics. The map of the experts takes longer to make, so it is optional.
    fn publish(&self, session: &Session, with_map: bool) {
        let scheduler = session.stats();
        let pager = session.engine().pager_stats();
        let map = with_map.then(|| session.engine().expert_map());
        let mut status = self.server.status();
        if let Some(map) = map {
            status.experts = Arc::new(map);
        }
        self.server.metrics.advance(&status, &scheduler, &pager);
        status.scheduler = scheduler;
        status.pager = pager;
    }

    /// Reads the model into the page cache if it fits, until a command arrives. Weights that were in an arena or on a
    /// GPU are then not read from disk while a request waits.
    fn read_into_page_cache(&self, Source { files, .. }: &Source) {
        if files.total_bytes() > Machine::detect().memory.available_bytes {
            return;
        }
        for tensor in files.gguf.tensors() {
            if !self.inbox.is_empty() {
                return;
            }
            files.read_ahead(tensor.extent);
        }
    }
}
