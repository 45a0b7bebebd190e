//! The inference thread: it loads and warms, runs batches, keeps the experts warm while idle, and sleeps.

use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde_json::Value;
use tokio::sync::oneshot;

use super::failure::{Failure, Outcome};
use super::job::{Order, Usage};
use super::{Loader, Server};
use crate::engine::batching::{Load, Runner, Scheduler};
use crate::engine::reply::Replier;
use crate::engine::{Engine, ExpertMap, Meter, Source};
use crate::error::{IoContext, Result};
use crate::os::{self, Machine};
use crate::residency::Tally;

/// Between two looks for evicted experts.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Between two maps of the experts, while batches run.
const MAP_INTERVAL: Duration = Duration::from_millis(250);
/// So that little heat is lost if the process is killed.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

pub enum Command {
    Run(Order),
    Wake(oneshot::Sender<Outcome<()>>),
    Stop,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// For the first time.
    #[default]
    Loading,
    Ready,
    Sleeping,
    Waking,
}

/// What the routes know of the model. None of them waits for a batch.
#[derive(Clone, Default)]
pub struct Status {
    pub phase: Phase,
    /// Of the latest load.
    pub meter: Arc<Meter>,
    pub context: usize,
    pub plan: Arc<Value>,
    pub experts: Arc<ExpertMap>,
    pub load: Load,
    pub tally: Tally,
    pub last_usage: Option<Usage>,
}

/// The receiver gets the worker's result, or is closed if it panics.
pub fn start(
    server: Arc<Server>,
    inbox: Receiver<Command>,
    loader: Loader,
) -> Result<oneshot::Receiver<Result<()>>> {
    let (sender, ended) = oneshot::channel();
    let work = move || _ = sender.send(Worker { server: &server, inbox: &inbox, loader }.run());
    Builder::new().name("worker".into()).spawn(work).doing(|| "start a thread".into()).map(|_| ended)
}

struct Worker<'a> {
    server: &'a Server,
    inbox: &'a Receiver<Command>,
    loader: Loader,
}

enum Rest {
    Sleep(Source),
    /// The model could not be woken.
    SleepOn,
    Stop,
}

impl Worker<'_> {
    fn run(&self) -> Result<()> {
        let mut first = None;
        loop {
            // A load may pin its thread to one NUMA node, and the next plan has to see them all.
            let rest = std::thread::scope(|scope| {
                let thread = Builder::new().name("inference".into()).stack_size(STACK_BYTES);
                let thread = thread.spawn_scoped(scope, || self.stay_awake(first.take()));
                thread
                    .doing(|| "start a thread".into())?
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
            os::return_freed_memory();
            match rest {
                Rest::Stop => return Ok(()),
                Rest::SleepOn => {}
                Rest::Sleep(source) => {
                    tracing::info!("sleeping, until the next request");
                    self.leave_in_page_cache(&source);
                }
            }
            match self.inbox.recv() {
                Ok(Command::Stop) | Err(_) => return Ok(()),
                Ok(command) => first = Some(command),
            }
        }
    }

    /// `first` is what woke the model, unless this is its first load.
    fn stay_awake(&self, first: Option<Command>) -> Result<Rest> {
        let (server, meter) = (self.server, Arc::new(Meter::default()));
        {
            let mut status = server.status();
            status.phase = if first.is_some() { Phase::Waking } else { Phase::Loading };
            status.meter = Arc::clone(&meter);
        }
        let (mut engine, plan) = match (self.loader)(&meter) {
            Ok(loaded) => loaded,
            Err(error) if first.is_none() => return Err(error),
            Err(error) => return Ok(self.fail_to_wake(first, format!("the model cannot wake: {error}"))),
        };
        if server.replier.get().is_none() {
            let replier =
                Replier::new(Arc::clone(&server.tokenizer), server.template.source(), engine.vocabulary())?;
            _ = server.replier.set(replier);
        }
        let scheduler = Scheduler::new(engine.limits());
        self.publish(&engine, &scheduler, true);
        {
            let mut status = server.status();
            (status.phase, status.context, status.plan) =
                (Phase::Ready, engine.limits().context, plan.into());
        }
        tracing::info!("ready");

        let rest = self.serve(&mut engine, scheduler, first);
        engine.save_profile();
        let mut status = server.status();
        status.experts = Arc::new(status.experts.on_disk());
        // The totals of the next engine start from nothing.
        (status.phase, status.load, status.tally) = (Phase::Sleeping, Load::default(), Tally::default());
        rest
    }

    /// Those who came meanwhile get the same answer, so that each does not wait for a plan of its own.
    fn fail_to_wake(&self, first: Option<Command>, message: String) -> Rest {
        tracing::warn!("{message}");
        self.server.status().phase = Phase::Sleeping;
        let failure = Failure::unavailable(message);
        for command in first.into_iter().chain(self.inbox.try_iter()) {
            match command {
                Command::Run(order) => order.refuse(failure.clone()),
                Command::Wake(waiter) => _ = waiter.send(Err(failure.clone())),
                Command::Stop => return Rest::Stop,
            }
        }
        Rest::SleepOn
    }

    /// A batch that fails ends the server: a card that is lost, or a file that has changed, does not mend itself.
    fn serve(
        &self,
        engine: &mut Engine,
        mut scheduler: Scheduler,
        mut next: Option<Command>,
    ) -> Result<Rest> {
        let [mut last_work, mut last_map, mut last_save] = [Instant::now(); 3];
        let (mut round, mut has_new_heat, sleep_after) = (0, false, self.server.config.sleep_after);
        loop {
            for command in next.take().into_iter().chain(self.inbox.try_iter()) {
                last_work = Instant::now();
                match command {
                    Command::Run(order) => {
                        order
                            .into_request(engine.limits().context)
                            .into_iter()
                            .for_each(|it| scheduler.submit(it));
                    }
                    Command::Wake(waiter) => _ = waiter.send(Ok(())),
                    Command::Stop => return Ok(Rest::Stop),
                }
            }
            if !scheduler.is_idle() {
                self.publish(engine, &scheduler, false);
                scheduler.step(engine)?;
                (last_work, has_new_heat) = (Instant::now(), true);
                let wants_map = scheduler.is_idle() || last_map.elapsed() >= MAP_INTERVAL;
                last_map = if wants_map { last_work } else { last_map };
                self.publish(engine, &scheduler, wants_map);
                continue;
            }

            next = self.inbox.recv_timeout(IDLE_INTERVAL.min(sleep_after)).ok();
            if next.is_some() {
                continue;
            } else if last_work.elapsed() >= sleep_after {
                return Ok(Rest::Sleep(engine.source().clone()));
            }
            if has_new_heat && last_save.elapsed() >= SAVE_INTERVAL {
                engine.save_profile();
                (last_save, has_new_heat) = (Instant::now(), false);
            }
            round += 1;
            if let count @ 1.. = engine.keep_warm(round)? {
                tracing::info!("warmed {count} evicted experts again");
                self.server.metrics.rewarmed_experts.inc_by(count as u64);
                self.publish(engine, &scheduler, true);
            }
        }
    }

    fn publish(&self, engine: &Engine, scheduler: &Scheduler, with_map: bool) {
        let (load, tally, map) = (scheduler.load(), engine.tally(), with_map.then(|| engine.expert_map()));
        let mut status = self.server.status();
        map.into_iter().for_each(|map| status.experts = Arc::new(map));
        self.server.metrics.advance(&status, &load, &tally);
        (status.load, status.tally) = (load, tally);
    }

    /// What was in an arena or on a card is read again now, if it fits, and not when a request is waiting.
    fn leave_in_page_cache(&self, Source { files, .. }: &Source) {
        if files.total_bytes() <= Machine::detect().memory.available_bytes {
            let tensors = files.gguf.tensors().iter().take_while(|_| self.inbox.is_empty());
            tensors.for_each(|tensor| files.read_ahead(tensor.extent));
        }
    }
}
