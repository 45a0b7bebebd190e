//! The measurements of `bench`, each beside the least time that the machine allows for it.

use std::time::Instant;

use hdrhistogram::Histogram;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::backend::Exchange;
use crate::backend::cpu::Peaks;
use crate::engine::Engine;
use crate::engine::batching::Runner;
use crate::error::Result;
use crate::ledger::Item;
use crate::model::Part;

const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Test {
    pub n_prompt: usize,
    pub n_gen: usize,
    pub n_depth: usize,
}

impl Test {
    fn name(self) -> String {
        let name = if self.n_gen == 0 { format!("pp{}", self.n_prompt) } else { format!("tg{}", self.n_gen) };
        if self.n_depth == 0 { name } else { format!("{name} @ d{}", self.n_depth) }
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub peaks: Peaks,
    /// Measured only if the disk will be read.
    pub disk_bytes_per_second: Option<f64>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub test: String,
    #[serde(flatten)]
    sizes: Test,
    pub n_threads: usize,
    instruction_set: &'static str,
    /// The experts that the host has room for.
    pub expert_bytes: u64,
    pub avg_ts: f64,
    pub stddev_ts: f64,
    samples_ts: Vec<f64>,
    /// Of a token in decode, and otherwise of the whole test.
    pub p50_ms: f64,
    p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
    pub hit_rate: Option<f64>,
    /// What bounds the test, that limit's speed, and the least time that it allows over the time taken. With GPUs
    /// there is none.
    pub limit: Option<&'static str>,
    pub limit_per_second: Option<f64>,
    pub share_of_limit: Option<f64>,
}

/// What some work cannot do without.
#[derive(Default)]
struct Work {
    memory_bytes: f64,
    disk_bytes: f64,
    products: f64,
}

pub struct Bench<'a> {
    pub engine: &'a mut Engine,
    pub limits: Limits,
    /// Tokens to feed, again and again. If there are none, they are random.
    pub text: &'a [u32],
    random: ChaCha8Rng,
    fed: usize,
    /// The tokens in the context that earlier tests left as their depth.
    depth: usize,
    /// The sequence's state after them, if the model has one.
    state: Vec<u8>,
}

impl<'a> Bench<'a> {
    pub fn new(engine: &'a mut Engine, limits: Limits, text: &'a [u32]) -> Self {
        let state = vec![0; engine.limits().state_bytes];
        Self { engine, limits, text, random: ChaCha8Rng::seed_from_u64(0), fed: 0, depth: 0, state }
    }

    fn return_to_depth(&mut self) -> Result<()> {
        self.engine.seek(self.depth);
        if self.depth == 0 {
            Ok(())
        } else {
            self.engine.exchange(Part::State(0), Exchange::Restore(&self.state))
        }
    }

    /// Feeds so many tokens, and returns the seconds that it took.
    pub fn feed(&mut self, count: usize) -> Result<f64> {
        let vocabulary = self.engine.vocabulary() as u32;
        let token = |at: usize| {
            at.checked_rem(self.text.len())
                .map_or_else(|| self.random.random_range(0..vocabulary), |at| self.text[at])
        };
        let tokens: Vec<_> = (self.fed..self.fed + count).map(token).collect();
        self.fed += count;
        let start = Instant::now();
        self.engine.feed(&tokens).map(|_| start.elapsed().as_secs_f64())
    }

    pub fn measure(&mut self, test: Test, repetitions: usize) -> Result<Measurement> {
        if test.n_depth < self.depth {
            // A state cannot be wound back.
            self.depth = if self.state.is_empty() { test.n_depth } else { 0 };
        }
        self.return_to_depth()?;
        if test.n_depth > self.depth {
            self.feed(test.n_depth - self.depth)?;
            self.engine.exchange(Part::State(0), Exchange::Save(&mut self.state))?;
        }
        self.depth = test.n_depth;
        let (steps, step_tokens) = if test.n_gen == 0 { (1, test.n_prompt) } else { (test.n_gen, 1) };
        // One step goes untimed, as in llama-bench.
        self.feed(step_tokens)?;

        let (mut seconds, before) = (Vec::new(), self.engine.tally());
        for _ in 0..repetitions {
            self.return_to_depth()?;
            seconds.push((0..steps).map(|_| self.feed(step_tokens)).collect::<Result<Vec<_>>>()?);
        }

        let (after, plan, costs) =
            (self.engine.tally(), self.engine.plan(), self.engine.source().token_costs());
        let position_bytes = plan.price.host.bytes(Item::KvCache) as f64 / plan.layout.context as f64;
        let step_bytes = costs.bytes + position_bytes * (test.n_depth + steps / 2) as f64;
        let work = Work {
            memory_bytes: (repetitions * steps) as f64 * step_bytes,
            disk_bytes: (after.disk_bytes - before.disk_bytes) as f64,
            products: (repetitions * steps * step_tokens) as f64 * costs.products,
        };
        let hit_rate = (after.uses > before.uses)
            .then(|| (after.hits - before.hits) as f64 / (after.uses - before.uses) as f64);
        Ok(Measurement { hit_rate, ..self.summary(test.name(), test, &seconds, work) })
    }

    /// For a step of a cold start, which read `disk_bytes`.
    pub fn once(&self, name: &str, test: Test, seconds: f64, disk_bytes: u64) -> Measurement {
        self.summary(
            name.into(),
            test,
            &[vec![seconds]],
            Work { disk_bytes: disk_bytes as f64, ..Work::default() },
        )
    }

    /// `seconds` has each step of each repetition.
    fn summary(&self, name: String, test: Test, seconds: &[Vec<f64>], work: Work) -> Measurement {
        let mut microseconds = Histogram::<u64>::new(SIGNIFICANT_DIGITS).expect("the precision is in range");
        seconds.iter().flatten().for_each(|seconds| microseconds += (seconds * 1e6) as u64);
        let [p50_ms, p90_ms, p99_ms, max_ms] =
            [0.5, 0.9, 0.99, 1.0].map(|quantile| microseconds.value_at_quantile(quantile) as f64 / 1e3);
        let samples_ts: Vec<_> = seconds
            .iter()
            .map(|steps| (test.n_prompt + test.n_gen) as f64 / steps.iter().sum::<f64>())
            .collect();
        let avg_ts = samples_ts.iter().sum::<f64>() / seconds.len() as f64;
        let squares: f64 = samples_ts.iter().map(|sample| (sample - avg_ts).powi(2)).sum();

        let (Limits { peaks, disk_bytes_per_second }, plan) = (self.limits, self.engine.plan());
        let limits = [
            Some(("memory", peaks.bytes_per_second, work.memory_bytes)),
            Some(("int8", peaks.products_per_second, work.products)),
            disk_bytes_per_second.map(|speed| ("disk", speed, work.disk_bytes)),
        ];
        let tightest = limits
            .into_iter()
            .flatten()
            .map(|(name, speed, amount)| (name, speed, amount / speed))
            .max_by(|a, b| a.2.total_cmp(&b.2));
        let tightest = tightest.filter(|limit| limit.2 > 0.0 && plan.price.gpus.is_empty());
        Measurement {
            test: name,
            sizes: test,
            n_threads: plan.resources.threads,
            instruction_set: self.engine.instruction_set(),
            expert_bytes: plan.layout.slots.expert_bytes(),
            avg_ts,
            stddev_ts: (squares / (seconds.len() - 1).max(1) as f64).sqrt(),
            samples_ts,
            p50_ms,
            p90_ms,
            p99_ms,
            max_ms,
            hit_rate: None,
            limit: tightest.map(|limit| limit.0),
            limit_per_second: tightest.map(|limit| limit.1),
            share_of_limit: tightest.map(|limit| limit.2 / seconds.iter().flatten().sum::<f64>()),
        }
    }
}
