//! The steps that subcommands share: loading a model with progress, and saying how it went.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use super::terminal::{self, Progress};
use crate::engine::{Engine, Meter, Reach, Source, WarmupReport};
use crate::error::{Result, fail};
use crate::placement::Plan;
use crate::residency::KeptExperts;
use crate::settings::{ProfilePath, Settings};
use crate::size::Size;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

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
    metered_engine(source, settings, plan, None, warmup, &Meter::default())
}

/// Like [`planned_engine`], with a meter that the caller can also show elsewhere, and with any experts that an earlier
/// load has kept.
pub fn metered_engine(
    source: Source,
    settings: &Settings,
    plan: Plan,
    kept: Option<KeptExperts>,
    warmup: Option<Reach>,
    meter: &Meter,
) -> Result<Engine> {
    let start = Instant::now();
    let (engine, report) = with_progress(meter, || {
        check(&source, settings, &plan)?;
        let mut engine = Engine::resume(source, settings, plan, kept, meter)?;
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
    check(&source, settings, &plan)?;
    Engine::load(source, settings, plan, meter)
}

fn check(source: &Source, settings: &Settings, plan: &Plan) -> Result<()> {
    if let ProfilePath::At(path) = &settings.profile {
        check_output(path, source)?;
    }
    let context = plan.layout.context;
    let trained = settings.rope.stretched_context(source.trained_context()?);
    if context > trained {
        tracing::warn!(
            "the context of {context} is longer than the {trained} tokens that the model was trained for"
        );
    }
    Ok(())
}

fn summary(engine: &Engine) -> String {
    let Plan { layout, resources, price, .. } = engine.plan();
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
    if source.all_files().any(|files| files.includes(path)) {
        fail!(Input, "{} is the model itself; choose another file to write", path.display());
    }
    Ok(())
}
