//! Timed requests for benchmarks. They pass through the scheduler and the sampler like any other request, but the
//! tokens that they feed are given, so that every run routes to the same experts. They need no tokenizer.

use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use super::Session;
use crate::backend::{Detail, Logits};
use crate::engine::batching::{Client, Ending, Request};
use crate::engine::sampling::{Sampler, Sampling};
use crate::engine::speculation::DraftStats;
use crate::engine::{check_prompt_length, check_token_ids};
use crate::error::Result;

struct TimedRequest {
    sampler: Sampler,
    /// The tokens that have yet to be fed after the prompt.
    continuation: std::vec::IntoIter<u32>,
    step_start: Instant,
    steps: Vec<Duration>,
    results: Sender<Vec<Duration>>,
}

impl Client for TimedRequest {
    fn is_cancelled(&self) -> bool {
        false
    }

    fn start(&mut self, _: usize) {
        self.step_start = Instant::now();
    }

    fn tokens_left(&self) -> usize {
        self.continuation.len() + 1
    }

    fn detail(&self) -> Detail {
        self.sampler.detail()
    }

    fn next_token(&mut self, logits: Logits) -> Option<u32> {
        // Only the time matters. A model with random weights is worth timing even if its logits are not finite.
        _ = self.sampler.choose(logits);
        let now = Instant::now();
        self.steps.push(now - self.step_start);
        self.step_start = now;
        self.continuation.next()
    }

    fn verified(&mut self, _: DraftStats) {}

    fn end(self: Box<Self>, _: Ending) {
        _ = self.results.send(self.steps);
    }
}

impl Session {
    /// Computes `prompt` after `prefix`, and then the tokens of `continuation` one at a time. Returns the time that the
    /// prompt took, followed by that of each of those tokens.
    ///
    /// The prefix is not timed. If the engine reuses prompts, it is computed only when it is not in the prompt cache.
    pub fn time(&mut self, prefix: &[u32], prompt: &[u32], continuation: &[u32]) -> Result<Vec<Duration>> {
        check_prompt_length(prefix.len() + prompt.len() + continuation.len(), self.context())?;
        for tokens in [prefix, prompt, continuation] {
            check_token_ids(tokens, self.engine.vocabulary())?;
        }
        if self.scheduler.cached_tokens(prefix) < prefix.len() {
            self.run_timed(prefix.to_vec(), prefix.len(), &[])?;
        }
        self.run_timed([prefix, prompt].concat(), prefix.len(), continuation)
    }

    /// Runs one request to its end. Only its first `prefix_length` tokens may come from the cache, and they are kept
    /// there for the next.
    fn run_timed(
        &mut self,
        prompt: Vec<u32>,
        prefix_length: usize,
        continuation: &[u32],
    ) -> Result<Vec<Duration>> {
        let (results, receiver) = channel();
        let sampling = Sampling { seed: Some(0), ..Sampling::default() };
        let client = TimedRequest {
            sampler: Sampler::new(sampling, self.engine.vocabulary(), &[])?,
            continuation: Vec::from(continuation).into_iter(),
            step_start: Instant::now(),
            steps: Vec::with_capacity(continuation.len() + 1),
            results,
        };
        let mut request = Request::new(prompt, Box::new(client));
        request.checkpoints.push(prefix_length);
        request.max_cached_tokens = prefix_length;
        self.schedule(request);
        while !self.is_idle() {
            self.step()?;
        }
        Ok(receiver.try_recv().expect("the scheduler has ended the request"))
    }
}
