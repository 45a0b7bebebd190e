//! The steps that subcommands share: finding a model, loading it with progress, and reading users' files.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use super::flags::ModelFlags;
use super::terminal::{self, Progress};
use crate::engine::{Engine, Meter, Reach, Source, WarmupReport};
use crate::error::{Error, IoContext, Result, fail};
use crate::hub::{Freshness, Hub, Reference};
use crate::placement::Plan;
use crate::settings::{ProfilePath, Settings};
use crate::size::{MIB, Size};
use crate::text;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// The largest prompt, text or trace that is read.
const MAX_INPUT_BYTES: u64 = 1024 * MIB;

impl ModelFlags {
    /// The model's path, downloading it first if need be.
    pub fn path(&self) -> Result<PathBuf> {
        self.resolve(|reference| download(reference, Freshness::Cached))
    }

    /// The model's path, for a command that changes nothing.
    pub fn existing_path(&self) -> Result<PathBuf> {
        self.resolve(|reference| match Hub::from_environment()?.cached(reference)? {
            Some(path) => Ok(path),
            None => {
                fail!(Input, "{reference} has not been downloaded; get it with `preheat pull {reference}`")
            }
        })
    }

    fn resolve(&self, from_hub: impl FnOnce(&Reference) -> Result<PathBuf>) -> Result<PathBuf> {
        match &self.hf_repo {
            Some(reference) => from_hub(reference),
            None => Ok(self.model.clone().unwrap_or_default()),
        }
    }
}

pub fn download(reference: &Reference, freshness: Freshness) -> Result<PathBuf> {
    let mut current: Option<Progress> = None;
    Hub::from_environment()?.obtain(reference, freshness, &mut |step| {
        current.take_if(|progress| progress.activity() != step.activity);
        let progress = current.get_or_insert_with(|| Progress::new(step.activity, step.done_bytes));
        progress.show(step.done_bytes, step.total_bytes, "");
    })
}

/// Plans and loads, warms unless `no_warmup`, and says on standard error how it went.
pub fn engine(source: Source, settings: &Settings, no_warmup: bool) -> Result<Engine> {
    let plan = source.plan(settings, false)?;
    planned_engine(source, settings, plan, (!no_warmup).then_some(Reach::Budget))
}

/// Loads by a plan that the caller has made, warms as far as `warmup` says, and says on standard error how it went.
pub fn planned_engine(
    source: Source,
    settings: &Settings,
    plan: Plan,
    warmup: Option<Reach>,
) -> Result<Engine> {
    metered_engine(source, settings, plan, warmup, &Meter::default())
}

/// Like [`planned_engine`], with a meter that the caller can also show elsewhere.
pub fn metered_engine(
    source: Source,
    settings: &Settings,
    plan: Plan,
    warmup: Option<Reach>,
    meter: &Meter,
) -> Result<Engine> {
    let start = Instant::now();
    let (engine, report) = with_progress(meter, || {
        let mut engine = load(source, settings, plan, meter)?;
        let report = warmup.map(|reach| engine.warm(reach, meter)).transpose()?;
        Ok((engine, report))
    })?;
    let mut coverage = report.map_or("experts not warmed".into(), |report| coverage(&report));
    if warmup == Some(Reach::AtHand) && report.is_some_and(|report| report.experts_run < report.experts_total)
    {
        coverage += ", and since they do not all fit, the prompt's own come next";
    }
    terminal::note(format_args!(
        "loaded in {:.1} s: {coverage}; {}",
        start.elapsed().as_secs_f64(),
        summary(&engine)
    ));
    Ok(engine)
}

pub fn load(source: Source, settings: &Settings, plan: Plan, meter: &Meter) -> Result<Engine> {
    if let ProfilePath::At(path) = &settings.profile {
        check_output(path, &source)?;
    }
    let context = plan.layout.context;
    let trained = source.trained_context()?;
    if context > trained {
        tracing::warn!(
            "the context of {context} is longer than the {trained} tokens that the model was trained for"
        );
    }
    Engine::load(source, settings, plan, meter)
}

fn summary(engine: &Engine) -> String {
    let Plan { layout, resources, price } = engine.plan();
    let gpu = |card: usize| {
        let name = resources.cards.budgets[card].device_name();
        let bytes = Size(price.gpus[card].total_bytes());
        format!("; {name} holds {bytes}, with {} experts", layout.gpus.slots.count_on(card))
    };
    let gpus: String = (0..price.gpus.len()).filter(|&card| layout.gpus.has_work(card)).map(gpu).collect();
    format!(
        "{} ({}), {} planned, context {}, batch {}, {} x {}{gpus}",
        layout.tier.name(),
        engine.read_method(),
        Size(price.host.total_bytes()),
        layout.context,
        layout.batch,
        resources.threads,
        engine.instruction_set()
    )
}

pub fn coverage(
    &WarmupReport { experts_total: total, experts_run: run, experts_resident }: &WarmupReport,
) -> String {
    match experts_resident {
        _ if total == 0 => "a dense model, with no experts".into(),
        Some(resident) => {
            let share = terminal::percent(resident as f64 / total as f64);
            format!("{run} of {total} experts run, {resident} resident ({share})")
        }
        None => format!("{run} of {total} experts run, and the kernel will not say how many are resident"),
    }
}

/// Shows the meter while `work` runs.
pub fn with_progress<T>(meter: &Meter, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (running, ended) = channel::<()>();
    let draw = move || {
        let mut progress = Progress::new("warming", 0);
        while ended.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let detail = match meter.total_experts.load(Relaxed) {
                0 => String::new(),
                total => format!(", {} of {total} experts", meter.experts.load(Relaxed)),
            };
            progress.show(meter.bytes.load(Relaxed), meter.total_bytes.load(Relaxed), &detail);
        }
    };
    std::thread::scope(|scope| {
        // If the thread cannot be started, the work goes on without a progress bar.
        _ = std::thread::Builder::new().name("progress".into()).spawn_scoped(scope, draw);
        let _running = running;
        work()
    })
}

/// Refuses an output that would replace the model.
pub fn check_output(path: &Path, source: &Source) -> Result<()> {
    if source.files.includes(path) {
        fail!(Input, "{} is the model itself; choose another file to write", path.display());
    }
    Ok(())
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes));
    if read.doing(|| format!("read {}", path.display()))? as u64 > MAX_INPUT_BYTES {
        fail!(
            Input,
            "{} is larger than the limit of {}; use a part of it",
            path.display(),
            Size(MAX_INPUT_BYTES)
        );
    }
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    text::decode_file(&read_bytes(path)?).map_err(|why| Error::Input(format!("{} {why}", path.display())))
}

/// Reads a file as a prompt. Line ends become `\n`, and the last one is dropped, as in llama.cpp.
pub fn read_prompt(path: &Path) -> Result<String> {
    let text = read_text(path)?.replace("\r\n", "\n").replace('\r', "\n");
    if text.trim().is_empty() {
        fail!(Input, "{} is empty; write the prompt in it", path.display());
    }
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
