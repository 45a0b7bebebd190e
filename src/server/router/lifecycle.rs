//! The thread of one load of a model: it waits for its turn, loads, serves, and unloads.
//!
//! Each load has a new thread, because a load may pin its thread to one NUMA node. Whatever goes wrong on it, a panic
//! included, fails only that model's requests, and the next request loads the model anew.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread::Builder;

use super::room::Holdings;
use super::{Entry, Kept, Reason, Router, Stage, State, Waiter};
use crate::engine::Source;
use crate::error::{Error, Result};
use crate::os;
use crate::server::failure::Failure;
use crate::server::model::Model;
use crate::server::worker::{Ending, Worker};
use crate::server::{ModelConfig, STACK_BYTES};

/// The right to load. Dropping it passes it on.
struct Turn<'a>(&'a Router);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.state().turns.pop_front();
        self.0.changed.notify_all();
    }
}

impl Entry {
    fn fail(&mut self, message: String) {
        tracing::warn!("{message}");
        // Those who came for a model that was loaded get a new load.
        if self.stage == Stage::Loading {
            for waiter in self.waiters.drain(..) {
                _ = waiter.lease.send(Err(Failure::internal(&message)));
            }
        }
        self.stage = Stage::Unloaded;
        self.failure = Some(message);
    }
}

impl Router {
    pub(super) fn start_load(self: &Arc<Self>, entry: &mut Entry) {
        entry.stage = Stage::Loading;
        let router = Arc::clone(self);
        let name = entry.offer.name.clone();
        let builder = Builder::new().name("inference".into()).stack_size(STACK_BYTES);
        if let Err(cause) = builder.spawn(move || router.run(&name)) {
            entry.fail(format!("cannot start a thread for {}: {cause}", entry.offer.name));
        }
    }

    pub(super) fn wait_until(&self, mut is_met: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.state(), |state| !is_met(state)).unwrap_or_else(PoisonError::into_inner)
    }

    fn run(self: &Arc<Self>, name: &str) {
        let result = catch_unwind(AssertUnwindSafe(|| self.load_and_serve(name))).unwrap_or_else(|_| {
            Err(Error::Model("inference crashed; please report what the server has printed".into()))
        });
        let model = self.state().entry(name).model.take();
        drop(model);
        os::return_freed_memory();

        let mut state = self.state();
        let is_stopping = state.is_stopping;
        let entry = state.entry(name);
        let mut timer = None;
        match result {
            Ok(kept) => {
                let is_idle = entry.stage == Stage::Leaving(Reason::Idle) && entry.unloaders.is_empty();
                entry.stage = if is_idle { Stage::Sleeping } else { Stage::Unloaded };
                if let Some(kept) = kept.filter(|_| entry.unloaders.is_empty()) {
                    timer = Some(kept.timer);
                    entry.kept = Some(kept);
                }
            }
            Err(error) => {
                let what = if entry.stage == Stage::Loading { "cannot be loaded" } else { "has failed" };
                entry.fail(format!("the model {name:?} {what}: {}", (self.config.explain)(&error)));
            }
        }
        entry.unloaders.clear();
        entry.waiters.retain(Waiter::is_waiting);
        if !entry.waiters.is_empty() && !is_stopping {
            self.start_load(entry);
        }
        if is_stopping
            && !state.entries.values().any(Entry::is_loaded)
            && let Some(stopped) = state.stopped.take()
        {
            _ = stopped.send(Ok(()));
        }
        self.changed.notify_all();

        // What the model has kept is freed when the model would have gone to sleep.
        let Some(timer) = timer else { return };
        let is_ours = |kept: &Kept| kept.timer.last_used == timer.last_used;
        let is_kept = |state: &mut State| {
            state.entries.get(name).and_then(|entry| entry.kept.as_ref()).is_some_and(is_ours)
        };
        let waited = self.changed.wait_timeout_while(state, timer.time_left(), is_kept);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let expired = state.entries.get_mut(name).and_then(|entry| entry.kept.take_if(|kept| is_ours(kept)));
        drop(state);
        drop(expired);
    }

    fn take_turn(&self, name: &str) -> Turn<'_> {
        self.state().turns.push_back(name.into());
        drop(self.wait_until(|state| state.turns.front().is_some_and(|first| first == name)));
        Turn(self)
    }

    /// Returns what the model keeps, if it has yielded.
    fn load_and_serve(&self, name: &str) -> Result<Option<Kept>> {
        let offer = self.state().entry(name).offer.clone();
        let recipe = (offer.recipe)()?;
        let path = recipe.path()?;
        let draft = recipe.draft_path()?;
        let turn = self.take_turn(name);
        if !self.state().entry(name).waiters.iter().any(Waiter::is_waiting) {
            return Ok(None);
        }

        tracing::info!("loading {name}");
        let mut settings = recipe.settings(draft.as_deref())?;
        let source = Source::open_with_draft(&path, draft.as_deref(), &settings)?;
        let (plan, kept) = self.make_room(name, &source, &mut settings)?;
        let held = Holdings::of(&plan);
        let (config, preprocessor) = recipe.prepare(&path, &source)?;
        let config = ModelConfig { name: offer.name, aliases: offer.aliases, ..config };
        let metrics = Arc::clone(&self.state().entry(name).metrics);
        let (model, inbox) =
            Model::new(config, preprocessor, Arc::clone(&source.files), Arc::clone(&self.pools), metrics);
        self.state().entry(name).model = Some(Arc::clone(&model));
        let meter = Arc::clone(&model.status().meter);
        let (engine, description) = recipe.load(source, &settings, plan, kept, &meter)?;
        let mut worker = Worker::new(&model, &inbox, engine, description);
        tracing::info!("{name} is ready");
        self.admit_waiters(name, &model, held);
        drop(turn);

        let reason = self.serve(name, &model, &mut worker);
        let engine = worker.finish();
        let failure = match &reason {
            Ok(_) => Failure::stopping(),
            Err(error) => Failure::internal(model.explain(error)),
        };
        inbox.try_iter().for_each(|command| _ = command.refuse(&failure));
        match reason? {
            Reason::Idle => tracing::info!("{name} is sleeping, until its next request"),
            Reason::Dismissed => tracing::info!("{name} is unloaded"),
            Reason::Yielding => {
                tracing::info!("{name} has yielded");
                let mut timer = *model.idle_timer();
                timer.is_cut_short = false;
                return Ok(Some(Kept { experts: engine.into_kept_experts()?, timer }));
            }
        }
        Ok(None)
    }

    fn admit_waiters(&self, name: &str, model: &Arc<Model>, held: Holdings) {
        let mut state = self.state();
        let entry = state.entry(name);
        entry.stage = Stage::Ready;
        entry.failure = None;
        entry.held = held;
        for waiter in entry.waiters.drain(..) {
            _ = waiter.lease.send(Ok(model.lease(waiter.keep_alive)));
        }
        if !entry.unloaders.is_empty() {
            entry.leave(Reason::Dismissed);
        }
        if state.is_stopping {
            state.entry(name).leave(Reason::Dismissed);
        }
    }

    /// Serves until the model is to be unloaded, and says why.
    fn serve(&self, name: &str, model: &Model, worker: &mut Worker) -> Result<Reason> {
        loop {
            let ending = worker.serve(None);
            let mut state = self.state();
            let entry = state.entry(name);
            match (ending, entry.stage) {
                // Leases are given under the same lock, so none can begin after this test.
                (Ok(Ending::Idle), _) if model.is_leased() => {}
                (Ok(Ending::Idle), Stage::Leaving(reason)) => return Ok(reason),
                (ending, _) => {
                    let reason =
                        if matches!(ending, Ok(Ending::Idle)) { Reason::Idle } else { Reason::Dismissed };
                    entry.stage = Stage::Leaving(reason);
                    return ending.map(|_| reason);
                }
            }
        }
    }
}
