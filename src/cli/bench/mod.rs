//! `preheat bench`: prefill, decode and a cold start, with llama-bench's flags and method.

mod measure;

use std::path::{Path, PathBuf};
use std::time::Instant;

use measure::{Bench, Limits, Measurement, Test};

use super::flags::{EngineFlags, from_one_to};
use super::{load, terminal};
use crate::engine::{self, Source};
use crate::error::{Result, fail};
use crate::residency::Slots;
use crate::settings::{MAX_THREADS, Settings};
use crate::size::Size;
use crate::storage;
use crate::text::{Special, Tokenizer};

const MAX_REPETITIONS: u64 = 1 << 20;
/// The prompt of a cold start.
const COLD_TOKENS: usize = 16;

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
    /// Feed this text, and not random tokens. Routing, and so hit rates, are then those of real use
    #[arg(short, long, alias = "text", value_name = "PATH")]
    file: Option<PathBuf>,
    /// First drop the model from the page cache, and time the warmup and the first token
    #[arg(long)]
    cold: bool,
    /// Repeat the tests with room for these percentages of the experts
    #[arg(long, value_name = "PERCENT,…", value_delimiter = ',', value_parser = from_one_to(100))]
    #[arg(num_args = 0..=1, default_missing_value = "100,75,50,25,12", conflicts_with = "expert_ram")]
    sweep: Vec<usize>,
    /// A Markdown table, or JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Output,
    /// The same as -o json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineFlags,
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

    let source = Source::open(&path)?;
    let text =
        arguments.file.as_deref().map(|file| read_tokens(file, &source)).transpose()?.unwrap_or_default();
    let budget = |&percent: &usize| {
        (source.table.total_bytes() * percent as u64 / 100).max(Slots::smallest_budget(&source.table))
    };
    let mut budgets: Vec<_> = arguments.sweep.iter().map(budget).map(Some).collect();
    budgets.resize(budgets.len().max(1), None);

    let (mut measurements, mut disk_bytes_per_second) = (Vec::new(), None);
    for threads in thread_counts {
        let settings = arguments.engine.settings(threads);
        let settings =
            Settings { context: settings.context.or(Some(context)), reuses_prompts: true, ..settings };
        let peaks = engine::measure_peaks(&settings)?;
        for budget in &budgets {
            let settings =
                Settings { expert_ram_bytes: budget.or(settings.expert_ram_bytes), ..settings.clone() };
            let plan = source.plan(&settings, false)?;
            if disk_bytes_per_second.is_none() && (arguments.cold || !plan.layout.slots.holds_all()) {
                disk_bytes_per_second = Some(storage::measure_disk_speed(&source.files)?.0 as f64);
            }
            if arguments.cold {
                source.files.release_all();
            }
            let (start, read_before) = (Instant::now(), storage::bytes_read_from_disk());
            let warmup = (!arguments.engine.no_warmup).then_some(engine::Reach::Budget);
            let mut engine = load::planned_engine(source.clone(), &settings, plan, warmup)?;
            let mut bench = Bench::new(&mut engine, Limits { peaks, disk_bytes_per_second }, &text);
            let steps = [("warmup", 0), ("cold start", COLD_TOKENS.min(settings.context.unwrap_or(context)))];
            for (name, n_prompt) in steps.into_iter().filter(|_| arguments.cold) {
                if n_prompt > 0 {
                    bench.feed(n_prompt)?;
                }
                let (seconds, bytes) =
                    (start.elapsed().as_secs_f64(), storage::bytes_read_from_disk() - read_before);
                measurements.push(bench.once(name, Test { n_prompt, ..Test::default() }, seconds, bytes));
            }
            for &test in &tests {
                measurements.push(bench.measure(test, arguments.repetitions)?);
            }
        }
    }
    match arguments.json || arguments.output == Output::Json {
        true => terminal::line(format_args!("{:#}", serde_json::json!(measurements))),
        false => print(&measurements),
    }
}

fn read_tokens(path: &Path, source: &Source) -> Result<Vec<u32>> {
    let tokens = Tokenizer::from_metadata(&source.files.gguf.metadata)?
        .encode(&load::read_prompt(path)?, Special::AsText)?;
    if tokens.is_empty() {
        fail!(Input, "{} is empty; give a file with some text", path.display());
    }
    Ok(tokens)
}

fn print(measurements: &[Measurement]) -> Result<()> {
    let titles =
        ["test", "threads", "experts", "tokens/s", "p50 ms", "p99 ms", "max ms", "hit rate", "of the limit"];
    let cells = |each: &Measurement| {
        let [p50, p99, max] =
            [each.p50_ms, each.p99_ms, each.max_ms].map(|milliseconds| format!("{milliseconds:.2}"));
        let speed = if each.avg_ts > 0.0 {
            format!("{:.2} ± {:.2}", each.avg_ts, each.stddev_ts)
        } else {
            String::new()
        };
        let limit =
            each.limit.zip(each.limit_per_second).zip(each.share_of_limit).map(|((name, speed), share)| {
                format!(
                    "{} of {name} at {:.1} {}/s",
                    terminal::percent(share),
                    speed / 1e9,
                    if name == "int8" { "GMAC" } else { "GB" }
                )
            });
        let (experts, hit_rate) =
            (Size(each.expert_bytes).to_string(), each.hit_rate.map(terminal::percent).unwrap_or_default());
        [
            each.test.clone(),
            each.n_threads.to_string(),
            experts,
            speed,
            p50,
            p99,
            max,
            hit_rate,
            limit.unwrap_or_default(),
        ]
    };
    let mut rows: Vec<_> =
        [titles.map(String::from)].into_iter().chain(measurements.iter().map(cells)).collect();
    let widths: [usize; 9] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    rows.iter().try_for_each(|row| {
        let rest: String =
            row.iter().zip(widths).skip(1).map(|(cell, width)| format!(" {cell:>width$} |")).collect();
        terminal::line(format_args!("| {:<1$} |{rest}", row[0], widths[0]))
    })
}
