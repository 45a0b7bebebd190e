//! Continuous batching: the scheduler decides which tokens of which requests make up each batch. It only keeps the
//! books and leaves the computing to a [`Runner`], so it can be tested without a model.
//!
//! All requests share one pool of KV cache pages. A request gets a slot when its prompt fits in the pool. If the pool
//! runs out as the requests grow, the youngest is preempted and goes back to the queue. The pool holds a whole
//! context, so the oldest can always finish.

mod disk;
mod disk_steps;
mod draft_model;
mod long_batch;
mod pass;
mod prompt_cache;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use disk::{DiskCache, DiskPlan, DiskStats};
use disk::{DiskMatch, DiskProgress};
pub use draft_model::{DraftLimits, DraftModel};
use long_batch::LongBatch;
pub use prompt_cache::saving_cost;
use prompt_cache::{CachedSequence, PromptCache};

use super::speculation::{Controller, DraftStats, Drafter, Estimate};
use crate::backend::cpu::ThreadPool;
use crate::backend::{Detail, Exchange, Logits, PAGE};
use crate::error::{Error, Result};
use crate::model::{Head, Part, Run};
use crate::settings::{MAX_SEQUENCES, Speculation};

/// While any request decodes, prefill gets the batch size divided by this, so that decoding does not stall.
const PREFILL_DIVISOR: usize = 4;
const MIN_PREFILL_TOKENS: usize = 64;
/// If at least this many tokens of a shared prefix had to be computed again because no checkpoint was near, the end
/// of that prefix gets a checkpoint.
const FORK_TOKENS: usize = 16;
/// A batch with so many tokens of a prompt says enough of its routing to be worth waiting for the promotions.
const SEEDING_TOKENS: usize = 32;
const MIN_CHECKPOINT_INTERVAL: usize = 512;

/// The sizes that a loaded model was set up for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one sequence.
    pub context: usize,
    /// The most tokens in one batch.
    pub batch: usize,
    /// The fewest and the most tokens in a long batch. The second is 0 if the model has none.
    pub shortest_long_batch: usize,
    pub long_batch: usize,
    /// The number of slots, which is the most requests that run at once.
    pub sequences: usize,
    /// The number of pages in the KV cache's pool.
    pub pages: usize,
    pub page_bytes: usize,
    /// The size of one sequence's recurrent and sliding-window state, or 0 if the model has none.
    pub state_bytes: usize,
    /// The host memory for saved pages and checkpoints.
    pub cache_bytes: u64,
    /// The length of a row of logits.
    pub vocabulary: usize,
    /// The most rows of logits that can be had at once.
    pub logit_rows: usize,
    pub speculation: Speculation,
    pub draft_model: Option<DraftLimits>,
    pub estimate: Estimate,
}

impl Limits {
    fn new_draft_model(&self) -> Option<DraftModel> {
        let (limits, settings) = self.draft_model.zip(self.speculation.model)?;
        Some(DraftModel::new(limits, self.sequences, settings.lengths.most))
    }

    /// How many of the next `tokens` of a prompt make a long batch, if any do.
    pub fn long_batch_of(&self, tokens: usize) -> Option<usize> {
        Some(tokens.min(self.long_batch))
            .filter(|&tokens| tokens > self.batch && tokens >= self.shortest_long_batch)
    }
}

/// What the scheduler needs from a model.
pub trait Runner {
    fn limits(&self) -> Limits;
    /// The threads that are idle between batches.
    fn thread_pool(&self) -> ThreadPool;
    /// Runs a batch. Logits can afterwards be had for its last `outputs` tokens.
    fn run(&mut self, runs: &[Run], tokens: &[u32], outputs: usize) -> Result<()>;
    /// Runs a batch, and returns the logits of its last tokens. A card does both without a pause.
    fn run_to_logits(&mut self, runs: &[Run], tokens: &[u32], head: Head) -> Result<Logits<'_>>;
    /// Does step `step` of a long batch, and returns whether that was the last. The same run must then be the whole of
    /// the next batch, in which only its last token has an output. Before that, other batches may come between steps.
    fn advance_long_batch(&mut self, run: Run, tokens: &[u32], step: usize) -> Result<bool>;
    /// Gives the long batch up. Its sequence's recurrent and sliding-window state is then of no use.
    fn abandon_long_batch(&mut self);
    /// Waits until the experts that the last batches have earned a place in VRAM are there.
    fn finish_promotions(&mut self) -> Result<()>;
    /// Returns a row of logits for each of these indices into the last batch, of which there may be
    /// [`Limits::logit_rows`].
    fn logits_at(&mut self, indices: &[usize], detail: Detail) -> Result<Logits<'_>>;
    /// Saves a page of the KV cache or a sequence's state to host memory, or restores it from there.
    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()>;
    /// Runs one token of each run through the MTP block, and gives `visit` a row of logits for each.
    fn draft(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        detail: Detail,
        visit: impl FnOnce(Logits) -> Result<()>,
    ) -> Result<()>;
    /// Announces that this sequence's run in the next batch ends in a draft, which may have to be rolled back.
    fn hold(&mut self, sequence: usize);
    /// After that batch, keeps the first `tokens` of the sequence's run and rolls back the rest.
    fn keep(&mut self, sequence: usize, tokens: usize) -> Result<()>;
    /// The draft model, which is asked for only if the limits have one.
    fn draft_model(&mut self) -> &mut Self;
    /// Takes a sequence's recurrent state back to the end of `kept`, which is the start of its last run that was held.
    fn rewind(&mut self, kept: Run) -> Result<()>;
}

/// Why the scheduler has let go of a request.
pub enum Ending<'a> {
    /// The client wanted no more tokens.
    Done,
    Cancelled,
    ContextFull,
    /// A batch failed, which ends every request.
    Failed(&'a Error),
}

/// Chooses a request's tokens and is told of its progress. It is called between batches, so it must not block.
pub trait Client: Send {
    /// The scheduler asks this before each batch.
    fn is_cancelled(&self) -> bool;
    /// The request waits while a prefix of its prompt is read from disk.
    fn restoring(&mut self) {}
    /// The request has got a slot for the first time, and `cached_tokens` of its prompt need not be computed.
    fn start(&mut self, cached_tokens: usize);
    /// A batch has computed the request's tokens up to this many.
    fn prefilled(&mut self, _tokens: usize) {}
    /// A token of a prompt that is scored, with the logits that came before it. See [`Request::score_prompt`].
    fn scored(&mut self, _token: u32, _logits: &[f32]) {}
    /// The most tokens that the client may still choose.
    fn tokens_left(&self) -> usize;
    /// How much of the logits it needs in order to choose its next token.
    fn detail(&self) -> Detail {
        Detail::All
    }
    /// Whether choosing a token may take more stack than a compute thread has.
    fn needs_deep_stack(&self) -> bool {
        false
    }
    /// Chooses the next token from the logits that follow the last one. `None` ends the request.
    ///
    /// Unless it needs a deep stack, this may be called on a compute thread, while other clients choose too.
    fn next_token(&mut self, logits: Logits) -> Option<u32>;
    /// A batch has verified a draft for this request.
    fn verified(&mut self, drafts: DraftStats);
    fn end(self: Box<Self>, ending: Ending);
}

/// A request as the scheduler sees it: tokens, and a client that chooses the next one.
pub struct Request {
    /// The prompt, followed by what has been generated. The caller checks that the prompt is not empty, fits the
    /// context, and has only tokens of the vocabulary.
    tokens: Vec<u32>,
    /// The positions in the prompt at which a recurrent or sliding-window state is worth saving, because later prompts
    /// are likely to share everything before them.
    pub checkpoints: Vec<usize>,
    /// The most tokens of the prompt that may come from the prompt cache.
    pub max_cached_tokens: usize,
    /// Whether it may read and write the prompt cache on disk.
    pub uses_disk: bool,
    disk: DiskProgress,
    /// Whether it must give the same answer each time, so that the clock must not influence its drafts.
    pub is_seeded: bool,
    /// The positions of the prompt whose logits the client has yet to be given.
    unscored: Range<usize>,
    has_started: bool,
    client: Box<dyn Client>,
}

impl Request {
    pub fn new(prompt: Vec<u32>, client: Box<dyn Client>) -> Self {
        Self {
            tokens: prompt,
            checkpoints: Vec::new(),
            max_cached_tokens: usize::MAX,
            uses_disk: true,
            disk: DiskProgress::default(),
            is_seeded: false,
            unscored: 0..0,
            has_started: false,
            client,
        }
    }

    /// Has the client be given each token of the prompt but the first, with its logits. The prompt cache keeps no
    /// logits, so nothing is taken from it.
    pub fn score_prompt(&mut self) {
        self.unscored = 0..self.tokens.len() - 1;
        self.max_cached_tokens = 0;
    }
}

/// A request that is running, with its sequence.
struct Slot {
    request: Request,
    sequence: CachedSequence,
    /// The sequence's length when it was admitted or last got a checkpoint.
    last_checkpoint: usize,
    /// How many of its tokens are in the present batch. Drafted tokens count once they are accepted.
    batch_tokens: usize,
    drafter: Option<Drafter>,
    /// How many tokens the MTP head or the draft model has yet to draft for the present batch.
    tokens_to_draft: usize,
    ending: Option<Ending<'static>>,
}

impl Slot {
    /// How many tokens have yet to be computed. It is 1 during decode.
    fn pending_tokens(&self) -> usize {
        self.request.tokens.len() - self.sequence.length
    }
}

/// The scheduler's present state, and its totals since it was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct SchedulerStats {
    pub waiting: usize,
    pub running: usize,
    pub pages_in_use: usize,
    pub saved_bytes: u64,
    pub batches: u64,
    pub computed_tokens: u64,
    pub cached_tokens: u64,
    pub preemptions: u64,
    pub drafts: DraftStats,
    pub disk: DiskStats,
}

pub struct Scheduler {
    limits: Limits,
    cache: PromptCache,
    disk: Option<DiskCache>,
    waiting: VecDeque<Request>,
    /// The running requests, from the oldest to the youngest.
    slots: Vec<Slot>,
    long_batch: Option<LongBatch>,
    /// Whether a prompt has been computed since the last batch in which all requests decoded.
    has_prefilled: bool,
    last_batch_time: Duration,
    controller: Controller,
    draft_model: Option<DraftModel>,
    /// The tokens of the present batch. This and `wanted` are kept so that a batch allocates nothing.
    tokens: Vec<u32>,
    /// The indices into `tokens` whose logits are wanted.
    wanted: Vec<usize>,
    totals: SchedulerStats,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        assert!(limits.sequences <= MAX_SEQUENCES);
        Self {
            limits,
            cache: PromptCache::new(limits),
            disk: None,
            waiting: VecDeque::new(),
            slots: Vec::new(),
            long_batch: None,
            has_prefilled: false,
            last_batch_time: Duration::ZERO,
            controller: Controller::new(limits.speculation, limits.estimate),
            draft_model: limits.new_draft_model(),
            tokens: Vec::with_capacity(limits.batch.max(limits.long_batch)),
            wanted: Vec::with_capacity(limits.logit_rows),
            totals: SchedulerStats::default(),
        }
    }

    pub fn submit(&mut self, request: Request) {
        assert!((1..=self.limits.context).contains(&request.tokens.len()));
        self.waiting.push_back(request);
    }

    /// Drops all requests, and all that the prompt cache has in memory.
    pub fn reset(&mut self) {
        if let Some(disk) = &mut self.disk {
            disk.forget_memory();
        }
        let totals = SchedulerStats { disk: self.totals.disk, ..SchedulerStats::default() };
        *self = Self { disk: self.disk.take(), totals, ..Self::new(self.limits) };
    }

    /// Whether there is neither a request nor anything left to write to disk.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.is_empty() && self.disk.as_ref().is_none_or(DiskCache::is_idle)
    }

    /// Whether the model has a state to save, and the prompt cache has room for `count` checkpoints of it.
    pub fn holds_checkpoints(&self, count: u64) -> bool {
        self.cache.holds_checkpoints(count)
    }

    /// How many of these tokens a prompt that begins with them could take from the prompt cache.
    pub fn cached_tokens(&self, prefix: &[u32]) -> usize {
        self.cache.find(prefix).usable
    }

    pub fn stats(&self) -> SchedulerStats {
        SchedulerStats {
            waiting: self.waiting.len(),
            running: self.slots.len(),
            pages_in_use: self.limits.pages - self.cache.available_pages(),
            saved_bytes: self.cache.saved_bytes(),
            disk: self.disk.as_ref().map_or(self.totals.disk, DiskCache::stats),
            ..self.totals
        }
    }

    /// Runs one batch, if there is any work. If that fails, every request is ended and the prompt cache is emptied.
    pub fn step(&mut self, runner: &mut impl Runner) -> Result<()> {
        let result = self.try_step(runner);
        self.end_all_on_error(runner, result)
    }

    fn end_all_on_error(&mut self, runner: &mut impl Runner, result: Result<()>) -> Result<()> {
        if let Err(error) = &result {
            let running = self.slots.drain(..).map(|slot| slot.request);
            for request in running.chain(self.waiting.drain(..)) {
                request.client.end(Ending::Failed(error));
            }
            if let Some(disk) = &mut self.disk {
                disk.forget_memory();
            }
            self.cache = PromptCache::new(self.limits);
            self.draft_model = self.limits.new_draft_model();
            self.abandon_long_batch(runner);
        }
        result
    }

    fn try_step(&mut self, runner: &mut impl Runner) -> Result<()> {
        self.remove_cancelled(runner)?;
        self.grow(runner)?;
        self.restore_from_disk(runner)?;
        self.admit(runner)?;
        let has_work = !self.slots.is_empty();
        if has_work {
            let start = Instant::now();
            self.run_batch(runner)?;
            self.last_batch_time = start.elapsed();
        }
        self.save_to_disk(runner, !has_work)
    }

    fn run_batch(&mut self, runner: &mut impl Runner) -> Result<()> {
        if !self.advance_long_batch(runner)? {
            self.divide_batch();
        }
        if self.slots.iter().all(|slot| slot.batch_tokens == 0) {
            return Ok(());
        }
        self.seed_vram(runner)?;
        self.run_pass(runner)?;
        self.save_checkpoints(runner)?;
        for index in (0..self.slots.len()).rev() {
            if let Some(ending) = self.slots[index].ending.take() {
                self.release(runner, index)?.client.end(ending);
            }
        }
        Ok(())
    }

    /// Lets a prompt's experts reach VRAM before its first decoded token, unless that would hold up another request.
    fn seed_vram(&mut self, runner: &mut impl Runner) -> Result<()> {
        if self.slots.iter().any(|slot| slot.pending_tokens() > 1) {
            self.has_prefilled |= self.slots.iter().any(|slot| slot.batch_tokens >= SEEDING_TOKENS);
        } else if std::mem::take(&mut self.has_prefilled) && self.slots.len() == 1 {
            runner.finish_promotions()?;
        }
        Ok(())
    }

    fn remove_cancelled(&mut self, runner: &mut impl Runner) -> Result<()> {
        for _ in 0..self.waiting.len() {
            let Some(request) = self.waiting.pop_front() else { break };
            if request.client.is_cancelled() {
                request.client.end(Ending::Cancelled);
            } else {
                self.waiting.push_back(request);
            }
        }
        while let Some(index) = self.slots.iter().position(|slot| slot.request.client.is_cancelled()) {
            self.release(runner, index)?.client.end(Ending::Cancelled);
        }
        Ok(())
    }

    /// Frees a slot and returns its request. What the request has computed stays in the prompt cache.
    fn release(&mut self, runner: &mut impl Runner, index: usize) -> Result<Request> {
        let has_state = !self.is_in_long_batch(&self.slots[index]);
        if !has_state {
            self.abandon_long_batch(runner);
        }
        // With a single slot, the idle sequence keeps this state anyway, so it should not take the only checkpoint.
        if has_state && (self.limits.sequences > 1 || self.cache.holds_checkpoints(2)) {
            self.checkpoint(runner, index, false)?;
        }
        self.queue_saves(index, has_state);
        let slot = self.slots.remove(index);
        self.cache.release(slot.sequence, has_state);
        Ok(slot.request)
    }

    /// Gives each running request the pages for its tokens, preempting the youngest until there are enough.
    fn grow(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut index = 0;
        while let Some(slot) = self.slots.get_mut(index) {
            if self.cache.extend(runner, &mut slot.sequence, slot.request.tokens.len())? {
                index += 1;
            } else {
                let youngest = self.release(runner, self.slots.len() - 1)?;
                self.waiting.push_front(youngest);
                self.totals.preemptions += 1;
            }
        }
        Ok(())
    }

    /// Moves waiting requests into free slots, in order, for as long as their prompts fit in the pool.
    fn admit(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut index = 0;
        // A slot is kept free for the request whose prefix is being read from disk.
        let kept_slots =
            |disk: &Option<DiskCache>| usize::from(disk.as_ref().is_some_and(DiskCache::is_restoring));
        while self.slots.len() + kept_slots(&self.disk) < self.limits.sequences
            && let Some(request) = self.waiting.get_mut(index)
        {
            if self.disk.as_ref().is_some_and(|disk| disk.holds_back(request)) {
                index += 1;
                continue;
            }
            // The last token is always computed, because its logits are needed.
            let reusable = request.max_cached_tokens.min(request.tokens.len() - 1);
            let mut prefix = self.cache.find(&request.tokens[..reusable]);
            // If a running request is about to compute another page of this prompt, waiting for it saves the work.
            let computes_shared_page = |slot: &Slot| {
                let shared =
                    shared_length(&slot.request.tokens, &request.tokens).min(request.max_cached_tokens);
                slot.pending_tokens() > 1 && shared >= slot.sequence.length.max(prefix.shared) + PAGE
            };
            if self.slots.iter().any(computes_shared_page) {
                index += 1;
                continue;
            }
            // Each running request keeps a page to grow into, so that this one is not preempted at once.
            let pages_needed = self.cache.pages_needed(&prefix, request.tokens.len()) + self.slots.len();
            if pages_needed > self.cache.available_pages() {
                break;
            }
            let mut on_disk = DiskMatch::default();
            if let Some(disk) = &mut self.disk {
                if self.slots.is_empty() {
                    disk.protect_queue(&self.cache, runner, pages_needed, 1)?;
                }
                on_disk = disk.find(request, reusable);
                if disk.wait_for_restore(&mut self.cache, runner, request, on_disk, prefix.usable)? {
                    request.client.restoring();
                    index += 1;
                    continue;
                }
                prefix.shared = prefix.shared.max(on_disk.pages * PAGE);
            }
            if prefix.shared >= prefix.usable + FORK_TOKENS {
                request.checkpoints.push(prefix.shared);
            }
            if let Some(disk) = &self.disk {
                disk.begin_saving(request, on_disk, prefix.usable);
            }
            let sequence = self.cache.resume(runner, prefix, request.tokens.len())?;
            let request = self.waiting.remove(index).expect("the loop's condition found it");
            self.fill_slot(request, sequence);
            self.queue_saves(self.slots.len() - 1, false);
        }
        Ok(())
    }

    fn fill_slot(&mut self, mut request: Request, sequence: CachedSequence) {
        if !request.has_started {
            request.has_started = true;
            request.client.start(sequence.length);
            self.totals.cached_tokens += sequence.length as u64;
        }
        let Limits { context, speculation, .. } = &self.limits;
        let max_length = request.tokens.len().saturating_add(request.client.tokens_left()).min(*context);
        request.tokens.reserve_exact(max_length - request.tokens.len());
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.begin(sequence.id, max_length);
        }
        let is_drafting = speculation.most_tokens() > 0;
        self.slots.push(Slot {
            drafter: is_drafting.then(|| Drafter::new(speculation, &request.tokens, max_length)),
            last_checkpoint: sequence.length,
            request,
            sequence,
            batch_tokens: 0,
            tokens_to_draft: 0,
            ending: None,
        });
    }

    /// Divides the next batch among the slots: one token for each that decodes, and the rest for prefill.
    fn divide_batch(&mut self) {
        let mut room = self.limits.batch;
        for slot in &mut self.slots {
            slot.batch_tokens = usize::from(slot.pending_tokens() == 1 && room > 0);
            room -= slot.batch_tokens;
        }
        if room < self.limits.batch {
            room = room.min((self.limits.batch / PREFILL_DIVISOR).max(MIN_PREFILL_TOKENS));
        }

        let mut prefills = Vec::new();
        for (index, slot) in self.slots.iter().enumerate() {
            // A prompt that can have a long batch waits for its turn.
            if slot.pending_tokens() > 1 && self.long_batch_of(slot).is_none() {
                prefills.push((self.prefill_limit(slot), index));
            }
        }
        // The shortest goes first, so that the others get what it leaves of an equal share.
        prefills.sort_unstable();
        for (rank, &(limit, index)) in prefills.iter().enumerate() {
            let tokens = limit.min(room.div_ceil(prefills.len() - rank));
            self.slots[index].batch_tokens = tokens;
            room -= tokens;
        }
    }

    /// The most tokens of this slot's prompt that the next batch can take. A state can only be saved between batches,
    /// so a batch ends at the next checkpoint.
    fn prefill_limit(&self, slot: &Slot) -> usize {
        let mut end = slot.request.tokens.len();
        if self.cache.holds_checkpoints(1) {
            for &position in &slot.request.checkpoints {
                if position > slot.sequence.length {
                    end = end.min(position);
                }
            }
        }
        end - slot.sequence.length
    }

    /// Saves the state of each sequence that has reached one of its request's checkpoints, or is far into a prefill.
    fn save_checkpoints(&mut self, runner: &mut impl Runner) -> Result<()> {
        // At this interval, the checkpoints of a whole context take half of the cache.
        let Limits { context, state_bytes, cache_bytes, .. } = self.limits;
        let interval = (2 * context as u64 * state_bytes as u64 / cache_bytes.max(1)) as usize;
        let interval = interval.max(MIN_CHECKPOINT_INTERVAL);
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let length = slot.sequence.length;
            let is_prefill = slot.pending_tokens() > 1;
            let is_due_on_disk = is_prefill
                && self.disk.as_ref().is_some_and(|disk| disk.is_checkpoint_due(&slot.request, length));
            let is_due = is_due_on_disk || is_prefill && length >= slot.last_checkpoint + interval;
            if length > slot.last_checkpoint && (is_due || slot.request.checkpoints.contains(&length)) {
                slot.last_checkpoint = length;
                self.checkpoint(runner, index, is_due_on_disk)?;
            } else {
                self.queue_saves(index, false);
            }
        }
        Ok(())
    }
}

/// The length of the longest common prefix.
pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
