//! `preheat warmup`: fills the page cache for the processes that come after, and can fill the prompt cache on disk.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;

use super::flags::LoadFlags;
use super::speculation_flags::SpeculationFlags;
use super::warmup_prompts::{self, PromptFlags};
use super::{input, load, plan, terminal};
use crate::engine::sampling::Sampling;
use crate::engine::{Engine, Meter, Reach, Source};
use crate::error::{Result, fail};
use crate::session::{Preprocessor, Prompt, Request, RequestOptions, Session};
use crate::settings::{GpuSettings, Settings, Tier};
use crate::size::Size;

const HOLD_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLE_SEED: u64 = 0;

#[derive(clap::Args)]
pub struct Arguments {
    /// Run every expert even if they do not all fit, and name any that gives NaN
    #[arg(long)]
    verify: bool,
    /// Stay, and warm again whatever the kernel evicts
    #[arg(long)]
    hold: bool,
    /// Learn which experts are hot from these prompts, one a line, before warming
    #[arg(short, long, alias = "prompts", value_name = "PATH")]
    file: Option<PathBuf>,
    /// Tokens to generate for each of those prompts
    #[arg(short = 'n', long, alias = "n-predict", value_name = "N", default_value_t = 32)]
    predict: usize,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    prompts: PromptFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let start = Instant::now();
    let mut settings = arguments.load.settings();
    let source = arguments.speculation.open(&arguments.load.engine.model, &mut settings)?;
    let samples = arguments.file.as_deref().map(|path| read_samples(path, &source)).transpose()?;
    let prompts = arguments.prompts.prepare(&arguments.load.engine.model, &source, &settings)?;
    if settings.tier == Some(Tier::Pinned) {
        tracing::warn!(
            "an arena would end with this command, so warmup fills the page cache; a later run adopts it"
        );
    }
    // What is in VRAM would be lost when this command ends, so no GPU is used. Each run fills the cards itself.
    let gpus = GpuSettings { cards: Some(Vec::new()), ..GpuSettings::default() };
    let mut settings = Settings { tier: Some(Tier::PageCache), gpus, ..settings };
    match prompts.iter().map(|prompt| prompt.tokens()).max() {
        Some(tokens) => settings.smallest_context = settings.smallest_context.max(Some(tokens)),
        None => settings.disk_cache_bytes = None,
    }
    let plan = source.plan(&settings, false)?;
    let budget = format!("{} ({})", Size(plan.resources.budget_bytes), plan::budget_origin(&plan.resources));

    let meter = &Meter::default();
    let mut engine = load::with_progress(meter, || load::load(source, &settings, plan, meter))?;
    let mut saved_prompts = Vec::new();
    if !prompts.is_empty() {
        // A model that fits is then hashed and run from the page cache, and so is read from disk only once.
        load::with_progress(meter, || engine.warm(Reach::AtHand, meter))?;
        let mut session = Session::new(engine);
        saved_prompts = warmup_prompts::save(&mut session, prompts)?;
        engine = session.into_engine();
    }
    if let Some((preprocessor, prompts)) = samples {
        engine = learn(engine, &preprocessor, &prompts, arguments.predict)?;
        engine.save_profile();
    }
    meter.restart();
    let report = load::with_progress(meter, || {
        engine.warm(if arguments.verify { Reach::All } else { Reach::Budget }, meter)
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let bytes_read = engine.pager_stats().disk_bytes;

    if arguments.json {
        terminal::line(json!({
            "experts_total": report.experts_total,
            "experts_run": report.experts_run,
            "experts_resident": report.experts_resident,
            "bytes_read": bytes_read,
            "seconds": seconds,
            "prompts": saved_prompts,
        }))?;
    } else {
        let coverage = load::coverage(&report);
        let rate = Size((bytes_read as f64 / seconds) as u64);
        terminal::line(format_args!("{coverage}; read {} in {seconds:.1} s ({rate}/s)", Size(bytes_read)))?;
    }
    let slots = &engine.plan().layout.slots;
    if !slots.holds_all() {
        let limit = settings.expert_ram_bytes.map_or(budget, |bytes| format!("--expert-ram {}", Size(bytes)));
        let rest = match report.experts_resident.unwrap_or(0).saturating_sub(slots.count()) {
            0 => "the rest stay on disk".into(),
            count => format!("{count} more were in the page cache already"),
        };
        terminal::note(format_args!("only {} experts fit in {limit}; {rest}", slots.count()));
    }
    if engine.evicted_experts() > 0 {
        tracing::warn!(
            "the kernel has already evicted some warmed experts; free some memory, or lower --ram"
        );
    }
    if arguments.hold { hold(&mut engine) } else { Ok(()) }
}

fn read_samples(path: &Path, source: &Source) -> Result<(Preprocessor, Vec<String>)> {
    let text = input::read_text(path)?;
    let lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    let prompts: Vec<_> = lines.map(String::from).collect();
    if prompts.is_empty() {
        fail!(Input, "{} has no prompts; write one on each line", path.display());
    }
    Ok((Preprocessor::new(source, None)?, prompts))
}

/// Answers each prompt with up to `max_tokens`, so that the engine counts which experts they use.
fn learn(
    engine: Engine,
    preprocessor: &Preprocessor,
    prompts: &[String],
    max_tokens: usize,
) -> Result<Engine> {
    let mut session = Session::new(engine);
    let context = session.context();
    // The samples are not prompts that the user has asked to keep.
    let has_disk_cache = session.has_disk_cache();
    let prepare = |text: &String| {
        let prompt = Prompt::Chat(vec![json!({"role": "user", "content": text})]);
        let sampling = Sampling { seed: Some(SAMPLE_SEED), ..Sampling::default() };
        let options = RequestOptions {
            sampling,
            max_tokens,
            cache_prompt: !has_disk_cache,
            ..RequestOptions::default()
        };
        preprocessor.prepare(Request { prompt, options }, context)
    };
    // A prompt that cannot be answered is refused before time is spent on the others.
    for text in prompts {
        prepare(text)?;
    }
    for (index, text) in prompts.iter().enumerate() {
        terminal::note(format_args!("learning from prompt {} of {}", index + 1, prompts.len()));
        session.stream(prepare(text)?, Default::default()).finish()?;
    }
    Ok(session.into_engine())
}

/// Reads back the experts that the kernel evicts, until another process moves the model into its own memory.
fn hold(engine: &mut Engine) -> Result<()> {
    terminal::note("holding the experts warm; stop with Ctrl-C");
    for round in 0.. {
        std::thread::sleep(HOLD_INTERVAL);
        if engine.source().files.is_in_another_arena() {
            terminal::note("another preheat is moving the model into its own memory; standing down");
            break;
        }
        match engine.keep_warm(round)? {
            0 => {}
            count => terminal::note(format_args!("warmed {count} evicted experts again")),
        }
    }
    Ok(())
}
