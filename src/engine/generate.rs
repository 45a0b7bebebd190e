//! One reply at a time, for a caller that waits for it. The scheduler does the work, as it does for the server.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Engine;
use super::batching::{Client, Ending, Request, Runner, Scheduler, shared_length};
use super::reply::{Event, Finish, Next, Reply};
use super::speculation::Drafts;
use crate::error::{Error, Result};
use crate::residency::Tally;

#[derive(Debug, Default)]
pub struct Generation {
    /// Without the token that ended the turn.
    pub tokens: Vec<u32>,
    /// `None` if the context ran out.
    pub finish: Option<Finish>,
    /// The prompt's tokens that were computed, which are those that the model had not seen.
    pub prefill_tokens: usize,
    pub prefill_time: Duration,
    /// One fewer than the tokens sampled, since the first is the prefill's work.
    pub decode_tokens: usize,
    pub decode_time: Duration,
    pub drafts: Drafts,
    /// Of the experts that decode used, the share that was in memory. 1 if it used none.
    pub decode_hit_rate: f64,
    pub disk_bytes: u64,
    /// The share that was in VRAM.
    pub decode_vram_hit_rate: f64,
    /// By card: experts promoted to it, and choices of an expert that it held.
    pub promotions: Vec<u64>,
    pub gpu_uses: Vec<u64>,
}

impl Generation {
    /// From the totals at its start, after its prefill and at its end.
    fn count_experts(&mut self, [before, between, after]: [Tally; 3], cards: usize) {
        let by_card = |after: &[u64], before: &[u64]| -> Vec<u64> {
            after.iter().zip(before).map(|(after, before)| after - before).take(cards).collect()
        };
        let (uses, in_vram) = (after.uses - between.uses, by_card(&after.vram.uses, &between.vram.uses));
        self.decode_hit_rate = if uses == 0 { 1.0 } else { (after.hits - between.hits) as f64 / uses as f64 };
        self.decode_vram_hit_rate = in_vram.iter().sum::<u64>() as f64 / uses.max(1) as f64;
        self.disk_bytes = after.disk_bytes - before.disk_bytes;
        self.promotions = by_card(&after.vram.promotions, &before.vram.promotions);
        self.gpu_uses = by_card(&after.vram.uses, &before.vram.uses);
    }
}

struct Progress {
    reply: Reply,
    events: Vec<Event>,
    generation: Generation,
    first_token: Option<Instant>,
    error: Option<Error>,
}

/// The scheduler has one end of it, and the caller the other.
#[derive(Clone)]
struct Shared(Arc<Mutex<Progress>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Client for Shared {
    fn is_present(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    fn start(&mut self, reused_tokens: usize) {
        self.lock().generation.prefill_tokens -= reused_tokens;
    }

    fn tokens_left(&self) -> usize {
        self.lock().reply.tokens_left()
    }

    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        let Progress { reply, events, generation, first_token, error } = &mut *self.lock();
        let next = reply.advance(logits, events);
        first_token.get_or_insert_with(Instant::now);
        generation.tokens.extend(reply.written());
        match next {
            Ok(Next::Token(token)) => return Some(token),
            Ok(Next::End(finish)) => generation.finish = Some(finish),
            Err(cause) => *error = Some(cause),
        }
        None
    }

    fn verified(&mut self, drafts: Drafts) {
        self.lock().generation.drafts += drafts;
    }

    fn end(self: Box<Self>, ending: Ending) {
        if let (Ending::ContextFull, Progress { reply, events, .. }) = (ending, &mut *self.lock()) {
            reply.cut_short(events);
        }
    }
}

/// What an engine has computed of the replies so far. Anything else that feeds the engine, warmup too, voids it.
#[derive(Default)]
pub struct Generator {
    scheduler: Option<Scheduler>,
    /// The last prompt and its reply.
    last: Vec<u32>,
}

impl Generator {
    /// Answers `prompt`, reusing what it shares with the last one if the settings made room for that. Events go to
    /// `emit` after each pass.
    pub fn generate(
        &mut self,
        engine: &mut Engine,
        prompt: &[u32],
        reply: Reply,
        mut emit: impl FnMut(Event) -> Result<()>,
    ) -> Result<Generation> {
        engine.check_tokens(0, prompt)?;
        self.scheduler.take_if(|_| !engine.caches.capacity.lists_pages);
        let scheduler = self.scheduler.get_or_insert_with(|| Scheduler::new(engine.limits()));
        let (is_seeded, most_tokens) =
            (reply.is_seeded(), reply.tokens_left().min(engine.plan.layout.context));
        let tokens = Vec::with_capacity(most_tokens);
        let generation = Generation { tokens, prefill_tokens: prompt.len(), ..Generation::default() };
        let progress = Progress { reply, events: Vec::new(), generation, first_token: None, error: None };
        let shared = Shared(Arc::new(Mutex::new(progress)));
        // A trace has the routing of the last sequence only.
        let most_reused = shared_length(&std::mem::take(&mut self.last), prompt);
        let client = Box::new(shared.clone());
        scheduler.submit(Request {
            prompt: prompt.to_vec(),
            marks: Vec::new(),
            most_reused,
            is_seeded,
            client,
        });

        let (start, before, mut between) = (Instant::now(), engine.tally(), None);
        while !scheduler.is_idle() {
            scheduler.step(engine)?;
            let mut progress = shared.lock();
            between = between.or(progress.first_token.map(|_| engine.tally()));
            progress.events.drain(..).try_for_each(&mut emit)?;
        }

        let Progress { reply, generation, first_token, error, .. } = &mut *shared.lock();
        error.take().map_or(Ok(()), Err)?;
        let first_token = first_token.unwrap_or(start);
        (generation.prefill_time, generation.decode_time) = (first_token - start, first_token.elapsed());
        generation.decode_tokens = reply.tokens().saturating_sub(1);
        generation
            .count_experts([before, between.unwrap_or(before), engine.tally()], engine.devices.gpus.len());
        self.last = [prompt, &generation.tokens].concat();
        Ok(std::mem::take(generation))
    }
}
