//! `preheat replay`: what more memory would buy, from the trace that `run --trace` saves.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{load, npy, terminal};
use crate::engine::{self, Engine, Source, TokenCosts};
use crate::error::{Error, IoContext, Result, fail};
use crate::residency::{Grid, Trace};
use crate::settings::Settings;
use crate::size::Size;
use crate::storage::{self, write_atomically};

/// The shares of the experts that are tried, in sixteenths.
const SIXTEENTHS: [usize; 10] = [1, 2, 3, 4, 6, 8, 10, 12, 14, 16];
const NOTE_FORMAT: &str = "preheat-trace";
const NOTE_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file that `preheat run --trace` wrote
    trace: PathBuf,
    /// The model, for its sizes and the speed of its disk [default: the one that the trace was made with]
    #[arg(short, long, value_name = "PATH")]
    model: Option<PathBuf>,
    /// What the disk reads in a second, as in 7G [default: measured]
    #[arg(long, value_name = "SIZE")]
    disk_speed: Option<Size>,
    /// What the memory reads in a second [default: measured]
    #[arg(long, value_name = "SIZE")]
    memory_speed: Option<Size>,
    /// Print the table as JSON
    #[arg(long)]
    json: bool,
}

/// Kept beside a trace, whose format has no room for it.
#[derive(Serialize, Deserialize)]
struct Note {
    format: String,
    version: u32,
    model: String,
    /// The path's bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model_bytes: Option<Vec<u8>>,
}

fn note_path(trace: &Path) -> PathBuf {
    trace.with_added_extension("json")
}

/// Refuses a trace that could not be saved, before the run that would make it.
pub fn check_trace_path(path: &Path, source: &Source) -> Result<()> {
    if source.table.grid.count() == 0 {
        fail!(Input, "a dense model has no routing to trace; drop --trace");
    } else if path.is_dir()
        || path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir())
    {
        fail!(Input, "cannot write the trace to {}; give a file in a folder that exists", path.display());
    }
    [path, &note_path(path)].into_iter().try_for_each(|path| load::check_output(path, source))
}

pub fn save_trace(path: &Path, engine: &Engine) -> Result<()> {
    let (Source { files, table }, choices) = (engine.source(), engine.trace().unwrap_or_default());
    let Grid { layers, top_k, .. } = table.grid;
    let save = |path: &Path, parts: &[&[u8]]| {
        write_atomically(path, |out| {
            parts
                .iter()
                .try_for_each(|part| out.write_all(part))
                .doing(|| format!("write {}", path.display()))
        })
    };
    let header = npy::header(npy::UINT16, &[choices.len() / (layers * top_k), layers, top_k]);
    save(path, &[&header, bytemuck::cast_slice(choices)])?;
    if !path.is_file() {
        return Ok(());
    }
    let model = std::path::absolute(files.gguf.path()).unwrap_or_default();
    let model_bytes = model.to_str().is_none().then(|| model.as_os_str().as_bytes().to_vec());
    let model = model.to_string_lossy().into_owned();
    let note = json!(Note { format: NOTE_FORMAT.into(), version: NOTE_VERSION, model, model_bytes });
    save(&note_path(path), &[note.to_string().as_bytes()])
}

/// The model that the trace's note names, if there is one and the model is still there.
fn noted_model(trace: &Path) -> Option<PathBuf> {
    let note: Note = serde_json::from_slice(&load::read_bytes(&note_path(trace)).ok()?).ok()?;
    let model = OsString::from_vec(note.model_bytes.unwrap_or(note.model.into()));
    Some(PathBuf::from(model)).filter(|model| note.version == NOTE_VERSION && model.is_file())
}

/// What a token costs, taking it to be bound by memory for what is resident and by the disk for the rest.
struct Costs {
    all_expert_bytes: f64,
    token: TokenCosts,
    disk_speed: Size,
    memory_speed: Size,
}

impl Costs {
    fn new(source: &Source, arguments: &Arguments) -> Result<Self> {
        let memory_speed =
            || engine::measure_peaks(&Settings::default()).map(|peaks| Size(peaks.bytes_per_second as u64));
        Ok(Self {
            all_expert_bytes: source.table.total_bytes() as f64,
            token: source.token_costs(),
            disk_speed: arguments
                .disk_speed
                .map_or_else(|| storage::measure_disk_speed(&source.files), Ok)?,
            memory_speed: arguments.memory_speed.map_or_else(memory_speed, Ok)?,
        })
    }

    fn tokens_per_second(&self, hit_rate: f64) -> f64 {
        let disk_seconds = (1.0 - hit_rate) * self.token.expert_bytes / self.disk_speed.0.max(1) as f64;
        (self.token.bytes / self.memory_speed.0.max(1) as f64 + disk_seconds).recip()
    }
}

pub fn main(arguments: Arguments) -> Result<()> {
    let flawed = |why| {
        Error::Input(format!("{} {why}; make a trace with `preheat run --trace`", arguments.trace.display()))
    };
    let (shape, choices) = npy::read_uint16(&load::read_bytes(&arguments.trace)?).map_err(flawed)?;
    let model = arguments.model.clone().or_else(|| noted_model(&arguments.trace));
    let source = model.map(|path| Source::open(&path)).transpose()?;
    let trace =
        Trace::new(&shape, choices, source.as_ref().map(|source| source.table.grid)).map_err(flawed)?;
    let costs = source.map(|source| Costs::new(&source, &arguments)).transpose()?;

    let total = trace.grid().count();
    let mut slot_counts = SIXTEENTHS.map(|sixteenths| (total * sixteenths / 16).max(2).min(total)).to_vec();
    slot_counts.dedup();
    let rows = slot_counts.into_iter().map(|slots| {
        let share = slots as f64 / total as f64;
        let bytes = costs.as_ref().map(|costs| (costs.all_expert_bytes * share) as u64);
        let hit_rates = [trace.hit_rate(slots), trace.lru_hit_rate(slots), trace.optimal_hit_rate(slots)];
        (
            share,
            bytes,
            hit_rates.map(|rate| (rate, costs.as_ref().map(|costs| costs.tokens_per_second(rate)))),
            trace.in_vram(&[slots]),
        )
    });

    if arguments.json {
        let rows = rows.map(|(share, bytes, results, vram)| {
            let [ours, lru, belady] =
                results.map(|(rate, speed)| json!({ "hit_rate": rate, "tokens_per_second": speed }));
            let vram = json!({ "hit_rate": vram.hit_rate(), "promoted_share": vram.moved_share });
            json!({ "share": share, "expert_bytes": bytes, "preheat": ours, "lru": lru, "belady": belady, "vram": vram })
        });
        return terminal::line(serde_json::Value::from_iter(rows));
    }
    terminal::line(format_args!(
        "Hit rate and expected tokens per second over {} tokens, from an empty cache",
        trace.tokens()
    ))?;
    terminal::line(format_args!(
        "{:>7}{:>12}{:>19}{:>19}{:>19}{:>10}{:>10}",
        "experts", "memory", "preheat", "LRU", "Belady", "as VRAM", "promoted"
    ))?;
    for (share, bytes, results, vram) in rows {
        let cells = results.map(|(rate, speed)| {
            format!(
                "{:>9}{:>10}",
                terminal::percent(rate),
                speed.map_or("-".into(), |speed| format!("{speed:.2}/s"))
            )
        });
        let bytes = bytes.map_or("-".into(), |bytes| Size(bytes).to_string());
        let [share, hit_rate, moved] = [share, vram.hit_rate(), vram.moved_share].map(terminal::percent);
        terminal::line(format_args!("{share:>7}{bytes:>12}{}{hit_rate:>10}{moved:>10}", cells.concat()))?;
    }
    terminal::line(match costs {
        Some(Costs { disk_speed, memory_speed, .. }) => {
            format!("With the disk at {disk_speed}/s and memory at {memory_speed}/s.")
        }
        None => "Give the model with -m to see memory and speeds.".into(),
    })
}
