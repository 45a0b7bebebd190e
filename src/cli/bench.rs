//! `preheat bench`: prefill and decode on random tokens, with llama-bench's flags and method.

use std::time::Instant;

use hdrhistogram::Histogram;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::flags::{EngineFlags, MAX_THREADS, from_one_to};
use super::{load, terminal};
use crate::engine::{Engine, Source};
use crate::error::{Result, fail};
use crate::settings::Settings;

const MAX_REPETITIONS: u64 = 1 << 20;
const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Md,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Tokens of prefill; 0 is none. This and the next three take lists, as in 128,512
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Tokens of decode; 0 is none
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the context
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Threads [default: the fast physical cores]
    #[arg(short, long, value_name = "N", value_delimiter = ',', value_parser = from_one_to(MAX_THREADS))]
    threads: Vec<usize>,
    /// Times to repeat each test
    #[arg(short, long, value_name = "N", default_value = "5", value_parser = from_one_to(MAX_REPETITIONS))]
    repetitions: usize,
    /// A Markdown table, or JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Output,
    /// The same as -o json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(Clone, Copy, Serialize)]
struct Test {
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
}

#[derive(Serialize)]
struct Measurement {
    #[serde(flatten)]
    test: Test,
    n_threads: usize,
    instruction_set: &'static str,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
    /// Of a token in decode, and of the whole prompt in prefill.
    p50_ms: f64,
    p90_ms: f64,
    p99_ms: f64,
    max_ms: f64,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let path = arguments.engine.model.path()?;
    let sizes = arguments
        .n_prompt
        .iter()
        .map(|&prompt| (prompt, 0))
        .chain(arguments.n_gen.iter().map(|&tokens| (0, tokens)));
    let at_depth = |&depth: &u32| {
        let test = move |(prompt, tokens): (u32, u32)| Test {
            n_prompt: prompt as _,
            n_gen: tokens as _,
            n_depth: depth as _,
        };
        sizes.clone().filter(|&sizes| sizes != (0, 0)).map(test)
    };
    let tests: Vec<_> = arguments.n_depth.iter().flat_map(at_depth).collect();
    let Some(context) = tests.iter().map(|test| test.n_depth + test.n_prompt + test.n_gen).max() else {
        fail!(Input, "there is nothing to measure; give -p or -n a number above 0");
    };
    let mut thread_counts: Vec<_> = arguments.threads.iter().copied().map(Some).collect();
    thread_counts.resize(thread_counts.len().max(1), None);

    let mut measurements = Vec::new();
    for threads in thread_counts {
        let settings = arguments.engine.settings(threads);
        let settings = Settings { context: settings.context.or(Some(context)), ..settings };
        let mut engine = load::engine(Source::open(&path)?, &settings, arguments.engine.no_warmup)?;
        let mut bench = Bench { engine: &mut engine, random: ChaCha8Rng::seed_from_u64(0), depth: 0 };
        for &test in &tests {
            measurements.push(bench.measure(test, arguments.repetitions)?);
        }
    }
    if arguments.json || arguments.output == Output::Json {
        return terminal::line(format_args!("{:#}", serde_json::json!(measurements)));
    }
    terminal::line("| test            | threads |          tokens/s |   p50 ms |   p99 ms |   max ms |")?;
    terminal::line("|-----------------|--------:|------------------:|---------:|---------:|---------:|")?;
    for Measurement { test, n_threads, avg_ts, stddev_ts, p50_ms, p99_ms, max_ms, .. } in measurements {
        let name = if test.n_gen == 0 { format!("pp{}", test.n_prompt) } else { format!("tg{}", test.n_gen) };
        let name = if test.n_depth == 0 { name } else { format!("{name} @ d{}", test.n_depth) };
        let speed = format!("{avg_ts:.2} ± {stddev_ts:.2}");
        terminal::line(format_args!(
            "| {name:<15} | {n_threads:>7} | {speed:>17} | {p50_ms:>8.2} | {p99_ms:>8.2} | {max_ms:>8.2} |"
        ))?;
    }
    Ok(())
}

struct Bench<'a> {
    engine: &'a mut Engine,
    random: ChaCha8Rng,
    /// The tokens in the context that earlier tests left as their depth.
    depth: usize,
}

impl Bench<'_> {
    /// Feeds so many random tokens, and returns the seconds that it took.
    fn feed(&mut self, count: usize) -> Result<f64> {
        let vocabulary = self.engine.vocabulary() as u32;
        let tokens: Vec<_> = (0..count).map(|_| self.random.random_range(0..vocabulary)).collect();
        let start = Instant::now();
        self.engine.feed(&tokens).map(|_| start.elapsed().as_secs_f64())
    }

    fn measure(&mut self, test: Test, repetitions: usize) -> Result<Measurement> {
        if test.n_depth > self.depth {
            self.engine.rewind(self.depth);
            self.feed(test.n_depth - self.depth)?;
        }
        self.depth = test.n_depth;
        let (steps, step_tokens) = if test.n_gen == 0 { (1, test.n_prompt) } else { (test.n_gen, 1) };
        // One step goes untimed, as in llama-bench.
        self.engine.rewind(self.depth);
        self.feed(step_tokens)?;

        let mut microseconds = Histogram::<u64>::new(SIGNIFICANT_DIGITS).expect("the precision is in range");
        let mut samples_ts = Vec::new();
        for _ in 0..repetitions {
            self.engine.rewind(self.depth);
            let mut total_seconds = 0.0;
            for _ in 0..steps {
                let seconds = self.feed(step_tokens)?;
                microseconds += (seconds * 1e6) as u64;
                total_seconds += seconds;
            }
            samples_ts.push((steps * step_tokens) as f64 / total_seconds);
        }

        let avg_ts = samples_ts.iter().sum::<f64>() / repetitions as f64;
        let squares: f64 = samples_ts.iter().map(|sample| (sample - avg_ts).powi(2)).sum();
        let [p50_ms, p90_ms, p99_ms, max_ms] =
            [0.5, 0.9, 0.99, 1.0].map(|quantile| microseconds.value_at_quantile(quantile) as f64 / 1e3);
        Ok(Measurement {
            test,
            n_threads: self.engine.plan().resources.threads,
            instruction_set: self.engine.instruction_set(),
            avg_ts,
            stddev_ts: (squares / (repetitions - 1).max(1) as f64).sqrt(),
            samples_ts,
            p50_ms,
            p90_ms,
            p99_ms,
            max_ms,
        })
    }
}
