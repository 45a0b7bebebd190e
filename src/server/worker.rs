//! What a loaded model's inference thread does: it runs batches, and keeps the experts warm while idle.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde_json::Value;
use tokio::sync::oneshot;

use super::embedding::EmbeddingWaiter;
use super::failure::{Failure, Outcome};
use super::model::{Model, Phase};
use super::updates::UpdateSender;
use crate::engine::batching::SchedulerStats;
use crate::engine::{EmbeddingInput, Engine};
use crate::error::Result;
use crate::residency::PagerStats;
use crate::session::{PreparedRequest, Session, random_id};
use crate::timeline::Stopwatch;

/// How often an idle server checks for experts that the kernel has evicted.
pub const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often the map of the experts is refreshed while batches run.
const MAP_INTERVAL: Duration = Duration::from_millis(250);
/// How often an idle server saves the profile, so that little is lost if the process is killed.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

pub enum Command {
    Run(Box<PreparedRequest>, UpdateSender),
    Embed(Vec<EmbeddingInput>, Box<EmbeddingWaiter>),
    Wake(oneshot::Sender<Outcome<()>>),
    /// The last lease has ended, so it may be time to sleep.
    Released,
    Stop,
}

impl Command {
    /// Answers with a failure. It breaks if the command is the one to stop.
    pub fn refuse(self, failure: &Failure) -> ControlFlow<()> {
        match self {
            Self::Run(_, updates) => updates.fail(failure.clone()),
            Self::Embed(_, waiter) => waiter.fail(failure.clone()),
            Self::Wake(waiter) => _ = waiter.send(Err(failure.clone())),
            Self::Released => {}
            Self::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }
}

/// Why a worker has stopped serving.
pub enum Ending {
    /// No request has had the model for long enough that it should sleep.
    Idle,
    Stopped,
}

pub struct Worker<'a> {
    model: &'a Model,
    inbox: &'a Receiver<Command>,
    session: Session,
}

impl<'a> Worker<'a> {
    /// Makes the model ready. `plan` is the engine's plan as JSON.
    pub fn new(model: &'a Model, inbox: &'a Receiver<Command>, engine: Engine, plan: Value) -> Self {
        let worker = Self { model, inbox, session: Session::new(engine) };
        worker.publish(true);
        model.idle_timer().last_used = Instant::now();
        let mut status = model.status();
        status.phase = Phase::Ready;
        status.load_id = Some(random_id().into());
        status.context = worker.session.context();
        status.plan = plan.into();
        worker
    }

    /// Runs `next_command` and those that follow. A failed batch is an error, because its causes, such as a lost GPU or
    /// a changed file, do not go away.
    pub fn serve(&mut self, mut next_command: Option<Command>) -> Result<Ending> {
        let model = self.model;
        let mut last_map = Instant::now();
        let mut last_save = Instant::now();
        let mut has_unsaved_heat = false;
        let mut idle_round = 0;
        let mut busy_time = None;
        loop {
            for command in next_command.take().into_iter().chain(self.inbox.try_iter()) {
                match command {
                    Command::Run(request, updates) => self.session.submit(*request, Box::new(updates)),
                    Command::Embed(inputs, waiter) => self.session.submit_embedding(inputs, waiter),
                    Command::Wake(waiter) => _ = waiter.send(Ok(())),
                    Command::Released => {}
                    Command::Stop => return Ok(Ending::Stopped),
                }
            }
            if !self.session.is_idle() {
                self.publish(false);
                let stopwatch = busy_time.get_or_insert_with(Stopwatch::start);
                let stepped = self.session.step();
                model.status().last_work = Some(stopwatch.read());
                self.publish(false);
                model.send_finished_answers();
                stepped?;
                has_unsaved_heat = true;
                if self.session.is_idle() || last_map.elapsed() >= MAP_INTERVAL {
                    last_map = Instant::now();
                    self.publish(true);
                }
                continue;
            }

            busy_time = None;
            let time_left = || if model.is_leased() { Duration::MAX } else { model.idle_timer().time_left() };
            next_command = self.inbox.recv_timeout(IDLE_INTERVAL.min(time_left())).ok();
            if next_command.is_some() {
                continue;
            }
            model.files.check_unchanged()?;
            if time_left().is_zero() {
                return Ok(Ending::Idle);
            }
            if has_unsaved_heat && last_save.elapsed() >= SAVE_INTERVAL {
                self.session.engine().save_profile();
                last_save = Instant::now();
                has_unsaved_heat = false;
            }
            idle_round += 1;
            let rewarmed = self.session.keep_warm(idle_round)?;
            if rewarmed > 0 {
                tracing::info!("warmed {rewarmed} evicted experts again");
                model.metrics.rewarmed_experts.inc_by(rewarmed as u64);
                self.publish(true);
            }
        }
    }

    /// Ends the session and saves the profile. The model counts as sleeping from now on.
    pub fn finish(self) -> Engine {
        self.session.engine().save_profile();
        {
            let mut status = self.model.status();
            status.phase = Phase::Sleeping;
            status.experts = Arc::new(status.experts.on_disk());
            // The next session's totals start from zero.
            status.scheduler = SchedulerStats::default();
            status.pager = PagerStats::default();
        }
        self.session.into_engine()
    }

    /// Updates the status and the metrics. The map of the experts takes longer to make, so it is optional.
    fn publish(&self, with_map: bool) {
        let scheduler = self.session.stats();
        let pager = self.session.engine().pager_stats();
        let map = with_map.then(|| self.session.engine().expert_map());
        let mut status = self.model.status();
        if let Some(map) = map {
            status.experts = Arc::new(map);
        }
        self.model.metrics.advance(&status, &scheduler, &pager);
        status.scheduler = scheduler;
        status.pager = pager;
    }
}
