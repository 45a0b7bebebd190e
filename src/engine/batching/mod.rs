//! Continuous batching: which tokens of which requests make each batch. It is only bookkeeping, over a [`Runner`].
//!
//! The requests share one pool of pages. One is started when its prompt fits, and if the pool runs out as they grow,
//! the youngest goes back to the queue. The pool holds a whole context, so the oldest can always finish.

mod pass;
mod prompts;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub use prompts::cost as saving_cost;
use prompts::{Path, Prompts};

use super::speculation::{Controller, Drafts, Estimate, Guesser};
use crate::backend::{Exchange, PAGE};
use crate::error::{Error, Result};
use crate::model::{Part, Run};
use crate::settings::{MAX_SEQUENCES, Speculation};

/// While others decode, prompts get one part in so many of a batch, so that no token waits long.
const PREFILL_PARTS: usize = 4;
const LEAST_PREFILL_TOKENS: usize = 64;
/// Templates rewrite the start of the assistant's turn once it is history, so a state is saved this far before it.
const REWRITTEN_TOKENS: usize = 8;
/// A shared prefix of this length that had to be computed again gets a checkpoint at its end.
const FORK_TOKENS: usize = 16;
const LEAST_CHECKPOINT_INTERVAL: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one sequence, and in one batch.
    pub context: usize,
    pub batch: usize,
    pub sequences: usize,
    pub pages: usize,
    pub page_bytes: usize,
    /// Of a sequence's state. It is 0 if the model has none.
    pub state_bytes: usize,
    /// For saved pages and states.
    pub cache_bytes: u64,
    /// The length of a row of logits, and the most rows from one batch.
    pub vocabulary: usize,
    pub logit_rows: usize,
    pub speculation: Speculation,
    pub estimate: Estimate,
}

/// A model, as the scheduler needs it.
pub trait Runner {
    fn limits(&self) -> Limits;
    /// Runs a batch, and returns a row of logits for each index into `tokens` in `wanted`.
    fn run(&mut self, runs: &[Run], tokens: &[u32], wanted: &[usize]) -> Result<&[f32]>;
    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()>;
    /// Runs one token of each run through the MTP block, and shows `visit` a row of logits for each.
    fn draft(&mut self, runs: &[Run], tokens: &[u32], visit: impl FnOnce(&[f32]) -> Result<()>)
    -> Result<()>;
    /// Before a batch in which the end of this sequence's run may be taken back.
    fn hold(&mut self, sequence: usize);
    /// After it: only so many of the run's tokens stay.
    fn keep(&mut self, sequence: usize, tokens: usize) -> Result<()>;
}

pub enum Ending<'a> {
    /// The client wanted no more.
    Done,
    Left,
    ContextFull,
    Failed(&'a Error),
}

/// Whoever a request is for. It is called between batches, so it must not block.
pub trait Client: Send {
    /// Asked before each batch.
    fn is_present(&self) -> bool;
    /// Work begins, and so many tokens of the prompt need not be computed.
    fn start(&mut self, reused_tokens: usize);
    /// The most tokens that it may still choose.
    fn tokens_left(&self) -> usize;
    /// From the logits after the last token, chooses the next to feed, or ends the request.
    fn next_token(&mut self, logits: &[f32]) -> Option<u32>;
    /// After a batch that had a draft for it.
    fn verified(&mut self, drafts: Drafts);
    fn end(self: Box<Self>, ending: Ending);
}

pub struct Request {
    /// From one token to a whole context, all of the vocabulary.
    pub prompt: Vec<u32>,
    /// Lengths of the prompt that later ones are likely to share, such as the ends of messages.
    pub marks: Vec<usize>,
    /// The most tokens of the prompt that may come from the cache.
    pub most_reused: usize,
    /// Whether it must give the same answer each time.
    pub is_seeded: bool,
    pub client: Box<dyn Client>,
}

struct Task {
    /// The prompt, and what has been generated.
    tokens: Vec<u32>,
    marks: Vec<usize>,
    most_reused: usize,
    is_seeded: bool,
    has_started: bool,
    client: Box<dyn Client>,
}

struct Running {
    task: Task,
    path: Path,
    /// The length at its last checkpoint.
    saved: usize,
    /// Its tokens in the present batch. Those of a draft count once they are accepted.
    share: usize,
    guesser: Option<Guesser>,
    /// The tokens that the head has yet to draft for that batch.
    from_head: usize,
    ending: Option<Ending<'static>>,
}

impl Running {
    fn pending(&self) -> usize {
        self.task.tokens.len() - self.path.length
    }
}

/// The present state, and running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub pages_in_use: usize,
    pub saved_bytes: u64,
    pub batches: u64,
    pub computed_tokens: u64,
    pub reused_tokens: u64,
    pub preemptions: u64,
    pub drafts: Drafts,
}

pub struct Scheduler {
    limits: Limits,
    prompts: Prompts,
    waiting: VecDeque<Task>,
    /// The oldest first.
    running: Vec<Running>,
    controller: Controller,
    /// Room for a batch, and for the indices in it whose logits are wanted.
    tokens: Vec<u32>,
    wanted: Vec<usize>,
    totals: Load,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        assert!(limits.sequences <= MAX_SEQUENCES);
        Self {
            limits,
            prompts: Prompts::new(limits),
            waiting: VecDeque::new(),
            running: Vec::new(),
            controller: Controller::new(limits.speculation, limits.estimate),
            tokens: Vec::with_capacity(limits.batch),
            wanted: Vec::with_capacity(limits.logit_rows),
            totals: Load::default(),
        }
    }

    pub fn submit(&mut self, Request { prompt, mut marks, most_reused, is_seeded, client }: Request) {
        assert!((1..=self.limits.context).contains(&prompt.len()));
        marks.push(prompt.len().saturating_sub(REWRITTEN_TOKENS));
        self.waiting.push_back(Task {
            tokens: prompt,
            marks,
            most_reused,
            is_seeded,
            has_started: false,
            client,
        });
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.running.len(),
            pages_in_use: self.limits.pages - self.prompts.available_pages(),
            saved_bytes: self.prompts.saved_bytes(),
            ..self.totals
        }
    }

    /// Runs one batch, if there is any work. After a failure, every request has been told of it and is gone.
    pub fn step(&mut self, runner: &mut impl Runner) -> Result<()> {
        let result = self.try_step(runner);
        if let Err(error) = &result {
            let tasks = self.running.drain(..).map(|running| running.task).chain(self.waiting.drain(..));
            tasks.for_each(|task| task.client.end(Ending::Failed(error)));
            self.prompts = Prompts::new(self.limits);
        }
        result
    }

    fn try_step(&mut self, runner: &mut impl Runner) -> Result<()> {
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(task) if !task.client.is_present() => task.client.end(Ending::Left),
                task => self.waiting.extend(task),
            }
        }
        while let Some(index) = self.running.iter().position(|running| !running.task.client.is_present()) {
            self.finish(runner, index, Ending::Left)?;
        }
        self.grow(runner)?;
        self.admit(runner)?;
        if self.running.is_empty() { Ok(()) } else { self.run_batch(runner) }
    }

    /// Leaves what a request has computed to the cache, and returns its task.
    fn stop(&mut self, runner: &mut impl Runner, index: usize) -> Result<Task> {
        // A lone sequence keeps this state anyway, so it is not worth the only checkpoint.
        if self.limits.sequences > 1 || self.prompts.saves_states(2) {
            self.prompts.checkpoint(runner, &self.running[index].path)?;
        }
        let Running { task, path, .. } = self.running.remove(index);
        self.prompts.release(path);
        Ok(task)
    }

    fn finish(&mut self, runner: &mut impl Runner, index: usize, ending: Ending) -> Result<()> {
        self.stop(runner, index).map(|task| task.client.end(ending))
    }

    /// Gives each running request the pages for its tokens.
    fn grow(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut index = 0;
        while let Some(Running { task, path, .. }) = self.running.get_mut(index) {
            if self.prompts.extend(runner, path, task.tokens.len())? {
                index += 1;
            } else {
                let youngest = self.stop(runner, self.running.len() - 1)?;
                self.waiting.push_front(youngest);
                self.totals.preemptions += 1;
            }
        }
        Ok(())
    }

    fn admit(&mut self, runner: &mut impl Runner) -> Result<()> {
        let mut index = 0;
        while self.running.len() < self.limits.sequences
            && let Some(task) = self.waiting.get_mut(index)
        {
            let found = self.prompts.find(&task.tokens[..task.most_reused.min(task.tokens.len() - 1)]);
            // Another request is about to compute a page of this one's prompt.
            let will_help = |other: &Running| {
                let shared = shared_length(&other.task.tokens, &task.tokens);
                other.pending() > 1 && shared >= other.path.length.max(found.shared) + PAGE
            };
            if self.running.iter().any(will_help) {
                index += 1;
                continue;
            }
            // Each of the others keeps a page to grow into, so that this one is not sent back at once.
            if self.prompts.pages_needed(&found, task.tokens.len()) + self.running.len()
                > self.prompts.available_pages()
            {
                break;
            }
            if found.shared >= found.usable + FORK_TOKENS {
                task.marks.push(found.shared);
            }
            let path = self.prompts.adopt(runner, found, task.tokens.len())?;
            let mut task = self.waiting.remove(index).expect("it was just looked at");
            if !std::mem::replace(&mut task.has_started, true) {
                task.client.start(path.length);
                self.totals.reused_tokens += path.length as u64;
            }
            let Limits { context, speculation, .. } = &self.limits;
            let length = task.tokens.len().saturating_add(task.client.tokens_left()).min(*context);
            task.tokens.reserve_exact(length - task.tokens.len());
            let guesser =
                (speculation.most_tokens() > 0).then(|| Guesser::new(speculation, &task.tokens, length));
            let saved = path.length;
            self.running.push(Running { task, path, saved, share: 0, guesser, from_head: 0, ending: None });
        }
        Ok(())
    }

    /// Gives each running request its share of the next batch.
    fn share_out(&mut self) {
        let mut room = self.limits.batch;
        for running in &mut self.running {
            running.share = usize::from(running.pending() == 1 && room > 0);
            room -= running.share;
        }
        if room < self.limits.batch {
            room = room.min((self.limits.batch / PREFILL_PARTS).max(LEAST_PREFILL_TOKENS));
        }
        let wish = |running: &Running| {
            let marks = running.task.marks.iter().filter(|_| self.prompts.saves_states(1));
            let to_marks =
                marks.filter_map(|mark| mark.checked_sub(running.path.length)).filter(|&tokens| tokens > 0);
            to_marks.fold(running.pending(), usize::min)
        };
        // The shortest first, so that what it leaves of an equal share goes to the others.
        let prompts = self.running.iter().enumerate().filter(|(_, running)| running.pending() > 1);
        let mut wishes: Vec<_> = prompts.map(|(index, running)| (wish(running), index)).collect();
        wishes.sort_unstable();
        for (rank, &(wish, index)) in wishes.iter().enumerate() {
            self.running[index].share = wish.min(room.div_ceil(wishes.len() - rank));
            room -= self.running[index].share;
        }
    }

    fn run_batch(&mut self, runner: &mut impl Runner) -> Result<()> {
        self.share_out();
        self.run_pass(runner)?;

        // Checkpoints at this interval, over a whole context, take half of the cache.
        let Limits { context, state_bytes, cache_bytes, .. } = self.limits;
        let interval = (2 * context as u64 * state_bytes as u64 / cache_bytes.max(1)) as usize;
        for Running { task, path, saved, .. } in &mut self.running {
            let is_due = task.tokens.len() > path.length + 1
                && path.length >= *saved + interval.max(LEAST_CHECKPOINT_INTERVAL);
            if path.length > *saved && (is_due || task.marks.contains(&path.length)) {
                self.prompts.checkpoint(runner, path)?;
                *saved = path.length;
            }
        }
        for index in (0..self.running.len()).rev() {
            if let Some(ending) = self.running[index].ending.take() {
                self.finish(runner, index, ending)?;
            }
        }
        Ok(())
    }
}

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
