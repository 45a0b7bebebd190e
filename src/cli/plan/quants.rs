//! `plan` for a whole repository: the plan and the speed of each quant, and which to take.

use serde_json::{Value, json};

use super::Arguments;
use super::speed::{SpeedReport, Subject, limit_name, range, with_estimate};
use crate::backend::gpu::KernelTypes;
use crate::cli::{remedy, terminal};
use crate::engine::Source;
use crate::engine::estimate::{Contender, Disk, Gauge, PROMPT_TOKENS, Speed, recommend};
use crate::error::{Error, Result};
use crate::hub::{Hub, Quant, Reference};
use crate::ledger::SharedLedger;
use crate::os::Machine;
use crate::placement::{Cards, Plan, Resources, quietly};
use crate::settings::{Settings, Speculation};
use crate::size::Size;
use crate::storage::Files;

/// Shows the comparison if the flags name a whole repository of GGUF files, and returns whether it did.
pub fn show(
    arguments: &Arguments,
    machine: &Machine,
    settings: &Settings,
    gauge: &mut Option<Gauge>,
) -> Result<bool> {
    let model = &arguments.load.engine.model;
    let Some(reference) = model.whole_repository() else { return Ok(false) };
    let mut speculation = quietly(|| arguments.speculation.settings(None))?;
    let has_draft_file = arguments.speculation.uses_a_file();
    if has_draft_file {
        speculation = Speculation { head: None, model: None, ..speculation };
    }
    let settings = &Settings { speculation, ..settings.clone() };
    let planner = Planner { hub: &Hub::new(model.hub_settings()?)?, machine, settings, gauge };
    let Some(comparison) = planner.compare(reference)? else { return Ok(false) };
    if has_draft_file {
        tracing::warn!("these plans leave out the file that drafts; name a quant to have it counted");
    }
    if arguments.json { terminal::line(comparison.json()) } else { comparison.print() }?;
    Ok(true)
}

struct Row {
    name: String,
    bytes: u64,
    is_downloaded: bool,
    has_room: bool,
    outcome: Result<Planned>,
}

struct Planned {
    bits_per_weight: f64,
    plan: Plan,
    speed: Option<SpeedReport>,
}

struct Comparison<'a> {
    reference: &'a Reference,
    settings: &'a Settings,
    /// From the smallest to the largest.
    rows: Vec<Row>,
    /// The index of the row to take, which has a plan.
    recommended: usize,
}

/// Plans quant after quant for one machine.
struct Planner<'a> {
    hub: &'a Hub,
    /// It is read once, so that what the headers take of its memory does not count.
    machine: &'a Machine,
    settings: &'a Settings,
    gauge: &'a mut Option<Gauge>,
}

impl<'a> Planner<'a> {
    /// It is `None` if the hub lists no quants of the repository. If none of them can run, the smallest says why.
    fn compare(mut self, reference: &'a Reference) -> Result<Option<Comparison<'a>>> {
        let Self { hub, settings, .. } = self;
        // The cards are opened once for all types, since compiling each quant's own kernels would take minutes.
        let mut cards = None;
        let mut rows = Vec::new();
        hub.each_quant(reference, |Quant { name, bytes, is_downloaded, has_room, files }| {
            if cards.is_none() {
                cards = Some(Cards::open(&settings.gpus, &KernelTypes::supported(), true)?);
            }
            let outcome =
                files.and_then(|files| self.plan(files, cards.clone().unwrap_or_default(), is_downloaded));
            rows.push(Row { name, bytes, is_downloaded, has_room, outcome });
            Ok(())
        })?;

        let planned = || rows.iter().filter_map(|row| Some((&row.name, row.outcome.as_ref().ok()?)));
        let contender = |(_, planned): (_, &Planned)| {
            let decode_per_second = planned.speed.as_ref()?.estimate.decode.expected;
            Some(Contender { bits_per_weight: planned.bits_per_weight, decode_per_second })
        };
        // Without estimates, it is the one that a download takes by default.
        let best = planned().map(contender).collect::<Option<Vec<_>>>().and_then(|all| recommend(&all));
        let best = planned().nth(best.unwrap_or(0)).map(|(name, _)| name.clone());
        rows.sort_by_key(|row| row.bytes);
        match rows.iter().position(|row| Some(&row.name) == best.as_ref()) {
            Some(recommended) => Ok(Some(Comparison { reference, settings, rows, recommended })),
            None => rows.into_iter().find_map(|row| row.outcome.err()).map_or(Ok(None), Err),
        }
    }

    fn plan(&mut self, files: Files, cards: Cards, is_downloaded: bool) -> Result<Planned> {
        let Self { hub, machine, settings, .. } = *self;
        // Each quant would repeat the same notices.
        let source = quietly(|| Source::of_files(files, settings))?;
        let gguf = &source.files.gguf;
        let resources = Resources::new(machine, gguf, cards, &SharedLedger::default(), settings, true);
        let plan = quietly(|| source.plan_for(settings, &resources))?;
        let disk = if is_downloaded { Disk::OfModel } else { Disk::Folder(hub.download_folder()) };
        let speed =
            SpeedReport::new(self.gauge, Subject { source: &source, settings, plan: &plan, disk }, false);

        let tensors = gguf.tensors().iter();
        let bytes: f64 = tensors.clone().map(|tensor| tensor.extent.bytes as f64).sum();
        let weights: f64 =
            tensors.map(|tensor| tensor.shape.iter().map(|&size| size as f64).product::<f64>()).sum();
        Ok(Planned { bits_per_weight: 8.0 * bytes / weights, plan, speed })
    }
}

/// The number of experts in VRAM, in RAM alone, and on the disk alone.
fn experts_by_place(Plan { layout, .. }: &Plan) -> [usize; 3] {
    let all = layout.slots.grid.count();
    let on_disk = all.saturating_sub(layout.slots.count() + layout.gpus.slots.count_beyond_host());
    let in_vram = layout.gpus.slots.count();
    [in_vram, (all - on_disk).saturating_sub(in_vram), on_disk]
}

fn describe_places(plan: &Plan) -> String {
    let counts = experts_by_place(plan);
    let all: usize = counts.iter().sum();
    let describe = |(count, place): (usize, &str)| match count == all {
        true => format!("all {place}"),
        false => format!("{:.0}% {place}", (100.0 * count as f64 / all as f64).clamp(1.0, 99.0)),
    };
    let places = counts.into_iter().zip(["VRAM", "RAM", "disk"]).filter(|&(count, _)| count > 0);
    if all == 0 { "none".into() } else { Vec::from_iter(places.map(describe)).join(", ") }
}

impl Comparison<'_> {
    fn best(&self) -> &Planned {
        self.rows[self.recommended].outcome.as_ref().expect("only a quant that has a plan is recommended")
    }

    fn command(&self, row: &Row) -> String {
        let model = self.reference.clone().with_file(&row.name).to_string();
        let is_plain = model.chars().all(|letter| letter.is_alphanumeric() || "-_./:@".contains(letter));
        let model = if is_plain { model } else { format!("'{}'", model.replace('\'', r"'\''")) };
        format!("preheat run -hf {model}")
    }

    /// The plan of the recommended quant, and the list of all.
    fn json(&self) -> Value {
        let quants = self.rows.iter().enumerate().map(|(index, row)| {
            let planned = row.outcome.as_ref().ok();
            let experts = planned.map(|planned| {
                let [vram, ram, disk] = experts_by_place(&planned.plan);
                json!({ "vram": vram, "ram": ram, "disk": disk })
            });
            json!({
                "name": row.name,
                "bytes": row.bytes,
                "estimate": planned.and_then(|planned| planned.speed.as_ref()).map(SpeedReport::json),
                "recommended": index == self.recommended,
                "bits_per_weight": planned.map(|planned| planned.bits_per_weight),
                "context": planned.map(|planned| planned.plan.layout.context),
                "experts": experts,
                "downloaded": row.is_downloaded,
                "fits_disk": row.has_room,
                "command": self.command(row),
                "error": row.outcome.as_ref().err().map(remedy::explain),
            })
        });
        let Planned { plan, speed, .. } = self.best();
        let mut report = with_estimate(super::json(plan, self.settings), speed.as_ref());
        report["quants"] = Value::from_iter(quants);
        report
    }

    fn print(&self) -> Result<()> {
        let Planned { plan, speed, .. } = self.best();
        let cards = plan.resources.cards.budgets.iter();
        let cards = cards.map(|card| format!(", {} on {}", Size(card.budget_bytes), card.device_name()));
        terminal::line(format_args!(
            "{}, with {} of RAM{} and {} threads",
            self.reference,
            Size(plan.resources.budget_bytes),
            String::from_iter(cards),
            plan.resources.threads
        ))?;
        self.print_table()?;
        for Row { name, outcome, .. } in &self.rows {
            if let Err(error) = outcome {
                terminal::line(format_args!("{name}: {}", remedy::explain(error)))?;
            }
        }
        if let Some(speed) = speed {
            terminal::line(format_args!(
                "Speeds are estimates in tokens a second, for one request with a short context and a prompt of {PROMPT_TOKENS}."
            ))?;
            let speeds = self.rows.iter().filter_map(|row| row.outcome.as_ref().ok()?.speed.as_ref());
            // The largest quant that depends on the routing is the likeliest to have needed the disk's speed.
            let routed = speeds.rev().find(|speed| speed.estimate.depends_on_routing());
            if let Some(routed) = routed {
                terminal::line(format_args!(
                    "Where experts are split between places, the ranges hold {}.",
                    routed.routing()
                ))?;
            }
            terminal::line(format_args!("They are based on {}.", routed.unwrap_or(speed).basis()))?;
        }
        let row = &self.rows[self.recommended];
        terminal::line(format_args!(
            "Take {}, with the same flags as here:\n  {}",
            row.name,
            self.command(row)
        ))
    }

    fn print_table(&self) -> Result<()> {
        let heading =
            ["", "quant", "size", "bits", "experts", "context", "decode", "limit", "prefill", "limit", ""];
        let mut table = vec![heading.map(String::from).to_vec()];
        for (index, row) in self.rows.iter().enumerate() {
            let mark = if index == self.recommended { "*" } else { "" };
            let mut cells = vec![mark.into(), row.name.clone(), Size(row.bytes).to_string()];
            if let Ok(Planned { bits_per_weight, plan, speed }) = &row.outcome {
                cells.extend([
                    format!("{bits_per_weight:.1}"),
                    describe_places(plan),
                    plan.layout.context.to_string(),
                ]);
                let speeds = speed.iter().flat_map(|speed| [speed.estimate.decode, speed.estimate.prefill]);
                cells.extend(speeds.flat_map(|speed: Speed| [range(speed), limit_name(speed.limit).into()]));
            }
            cells.resize(heading.len() - 1, "-".into());
            cells.push(remark(row).into());
            table.push(cells);
        }
        let width =
            |column: usize| table.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        for cells in &table {
            let cells = cells.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
            terminal::line(Vec::from_iter(cells).join("  ").trim_end())?;
        }
        Ok(())
    }
}

fn remark(row: &Row) -> &'static str {
    match row {
        Row { outcome: Err(Error::Hub(_)), .. } => "cannot be read",
        Row { outcome: Err(_), .. } => "cannot run",
        Row { is_downloaded: true, .. } => "downloaded",
        Row { has_room: false, .. } => "needs more disk space",
        _ => "",
    }
}
