//! `preheat plan`: what would go where, and why.

mod quants;
mod speed;

use serde_json::{Value, json};
use speed::{EstimateFlags, SpeedReport, Subject};

use super::flags::LoadFlags;
use super::serve::CapacityFlags;
use super::speculation_flags::SpeculationFlags;
use super::{remedy, terminal};
use crate::backend::Device;
use crate::engine::Source;
use crate::engine::estimate::Disk;
use crate::error::Result;
use crate::ledger::{Item, Ledger, PAGE_TABLE_ENTRY_BYTES};
use crate::os::{self, Machine};
use crate::placement::{BudgetOrigin, Layout, Plan, Resources};
use crate::settings::{CacheType, CacheTypes, Settings, Tier};
use crate::size::{KIB, Size};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    estimate: EstimateFlags,
    #[command(flatten)]
    load: LoadFlags,
    // With any of these, the plan is that of `serve`.
    #[command(flatten)]
    capacity: CapacityFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let serving = arguments.capacity.are_given().then(|| arguments.capacity.capacity().serving());
    let mut settings = Settings { serving, ..arguments.load.settings() };
    let machine = Machine::detect();
    let mut gauge = arguments.estimate.gauge(&machine, &settings);
    if quants::show(&arguments, &machine, &settings, &mut gauge)? {
        return Ok(());
    }
    let source = arguments.speculation.open(&arguments.load.engine.model, &mut settings)?;
    let plan = source.plan(&settings, true)?;
    let report = Report { plan: &plan, settings: &settings };
    let subject = Subject { source: &source, settings: &settings, plan: &plan, disk: Disk::OfModel };
    let speed = SpeedReport::new(&mut gauge, subject, true);
    if arguments.json {
        terminal::line(speed::with_estimate(report.json(), speed.as_ref()))
    } else {
        report.print(&source, speed.as_ref())
    }
}

pub fn json(plan: &Plan, settings: &Settings) -> Value {
    Report { plan, settings }.json()
}

/// Where the host's budget comes from, in terms of the flags.
pub fn budget_origin(resources: &Resources) -> &str {
    match &resources.budget_origin {
        BudgetOrigin::Asked => "--ram",
        BudgetOrigin::Available(explanation) => explanation,
    }
}

struct Report<'a> {
    plan: &'a Plan,
    settings: &'a Settings,
}

fn row(name: &str, bytes: u64, why: &str) -> Result<()> {
    terminal::line(format_args!("  {name:<16}{:>11}  {why}", Size(bytes)))
}

fn describe_cache(types: CacheTypes) -> String {
    let [keys, values] = [types.keys, types.values].map(CacheType::name);
    if keys == values { keys.into() } else { format!("{keys} keys and {values} values") }
}

impl Report<'_> {
    fn ledger(&self, device: Device) -> &Ledger {
        device.card().map_or(&self.plan.price.host, |card| &self.plan.price.gpus[card])
    }

    /// What each NUMA node holds.
    fn node_bytes(&self) -> u64 {
        self.plan.price.host.total_bytes().div_ceil(self.plan.resources.nodes.len().max(1) as u64)
    }

    /// The blocks that have a stage on `device`, and whether the head is there.
    fn blocks_on(&self, device: Device) -> (Vec<usize>, bool) {
        let stages = self.plan.price.stages.iter().filter(|stage| stage.device == device && !stage.is_draft);
        let mut blocks: Vec<_> = stages.clone().filter_map(|stage| stage.block).collect();
        blocks.dedup();
        (blocks, stages.into_iter().any(|stage| stage.block.is_none()))
    }

    /// The fields that the host and the cards have in common.
    fn device_json(&self, device: Device, budget_bytes: u64, experts: usize) -> Value {
        let ledger = self.ledger(device);
        let (layers, head) = self.blocks_on(device);
        let items = ledger.lines().map(
            |(item, bytes)| json!({ "name": item.name(), "bytes": bytes, "why": self.why(item, device) }),
        );
        let balance = ledger.balance();
        let reclaimable =
            balance.reclaimable().map(|(kind, bytes)| json!({ "name": kind.name(), "bytes": bytes }));
        let balance_with = |unused_bytes: u64| {
            json!({
                "reserved_bytes": balance.reserved_bytes(),
                "unused_bytes": unused_bytes,
                "reclaimable_bytes": balance.reclaimable_bytes(),
            })
        };
        json!({
            "total_bytes": ledger.total_bytes(),
            "expert_bytes": ledger.bytes(Item::Experts),
            "budget_bytes": budget_bytes,
            "experts": experts,
            "layers": layers,
            "head": head,
            "items": Value::from_iter(items),
            "empty_context": balance_with(ledger.context_bytes()),
            "full_context": balance_with(0),
            "reclaimable": Value::from_iter(reclaimable),
        })
    }

    fn json(&self) -> Value {
        let Plan { layout, resources, .. } = self.plan;
        let mut host = self.device_json(Device::Cpu, resources.budget_bytes, layout.slots.count());
        host["tier"] = layout.tier.name().into();
        host["nodes"] = resources
            .nodes
            .iter()
            .map(|node| json!({ "id": node.id, "total_bytes": self.node_bytes() }))
            .collect();
        let gpus = resources.cards.budgets.iter().enumerate().map(|(index, card)| {
            let mut gpu =
                self.device_json(Device::Gpu(index), card.budget_bytes, layout.gpus.slots.count_on(index));
            gpu["experts_with_empty_context"] =
                (layout.gpus.slots.count_on(index) + layout.gpus.slots.lent_on(index)).into();
            gpu["experts_in_place"] = layout.gpus.slots.is_in_place(index).into();
            gpu["device"] = card.device_name().into();
            gpu["name"] = card.name().into();
            gpu
        });
        json!({
            "context": layout.context,
            "long_batch": layout.long_batch,
            "batch": layout.batch,
            "threads": resources.threads,
            "batch_threads": resources.batch_threads,
            "host": host,
            "gpus": Value::from_iter(gpus),
            "advice": self.advice(),
        })
    }

    /// What leaves few experts in RAM, with the flags that would give more.
    fn advice(&self) -> Option<String> {
        self.plan.shortage(self.settings).map(|cause| remedy::explain_cause(&cause.into()))
    }

    fn print_device(&self, device: Device, budget_bytes: u64, budget_origin: &str) -> Result<()> {
        let ledger = self.ledger(device);
        let slots = &self.plan.layout.gpus.slots;
        if device.card().is_some_and(|card| slots.is_in_place(card) && slots.count_on(card) > 0) {
            row(Item::Experts.name(), 0, &self.why(Item::Experts, device))?;
        }
        for (item, bytes) in ledger.lines() {
            row(item.name(), bytes, &self.why(item, device))?;
        }
        row("total", ledger.total_bytes(), &format!("of {} ({budget_origin})", Size(budget_bytes)))?;
        if ledger.total_bytes() == 0 {
            return Ok(());
        }
        let balance = ledger.balance();
        let in_use = match ledger.context_bytes() {
            0 => "at any context".into(),
            bytes => format!(
                "with a full context, and {} with an empty one",
                Size(balance.reserved_bytes().saturating_sub(bytes))
            ),
        };
        let why = format!("in use {in_use}; the other {} is reclaimable", Size(balance.reclaimable_bytes()));
        row("reserved", balance.reserved_bytes(), &why)
    }

    fn print(&self, source: &Source, speed: Option<&SpeedReport>) -> Result<()> {
        let resources = &self.plan.resources;
        for (index, card) in resources.cards.budgets.iter().enumerate() {
            terminal::line(format_args!("{} ({})", card.device_name(), card.name()))?;
            self.print_device(Device::Gpu(index), card.budget_bytes, &card.budget_reason)?;
        }
        terminal::line(format_args!("Host memory, with {} threads", resources.threads))?;
        self.print_device(Device::Cpu, resources.budget_bytes, budget_origin(resources))?;
        for node in &resources.nodes {
            let why = format!("of {}: an equal share of each matrix's rows", Size(node.available_bytes));
            row(&format!("NUMA node {}", node.id), self.node_bytes(), &why)?;
        }
        self.print_disk(source)?;
        speed.map_or(Ok(()), SpeedReport::print)?;
        self.advice().map_or(Ok(()), terminal::line)
    }

    fn print_disk(&self, source: &Source) -> Result<()> {
        let Plan { layout, price, .. } = self.plan;
        terminal::line("Disk")?;
        let count = layout
            .slots
            .grid
            .count()
            .saturating_sub(layout.slots.count() + layout.gpus.slots.count_beyond_host());
        if count > 0 {
            let held_bytes: u64 =
                price.gpus.iter().chain([&price.host]).map(|ledger| ledger.bytes(Item::Experts)).sum();
            let bytes = source.table.total_bytes().saturating_sub(held_bytes);
            let verb = if self.plan.resources.is_stored_in_memory { "mapped" } else { "read" };
            row("experts", bytes, &format!("{count}, {verb} when they are routed to"))?;
        }
        for (name, tensor) in
            [("embedding", "token_embd.weight"), ("n-gram table", "per_layer_token_embd.weight")]
        {
            if let Some(tensor) = source.files.gguf.tensor(tensor) {
                row(name, tensor.extent.bytes, "read a row at a time")?;
            }
        }
        if let Some(bytes) = self.settings.disk_cache_bytes {
            row("prompt cache", bytes, "at most, for all models together (from --cache-disk)")?;
        }
        Ok(())
    }

    /// Names the dense layers on `device`, as in "layers 0-11, 14 and the head".
    fn describe_layers(&self, device: Device) -> String {
        let (blocks, head) = self.blocks_on(device);
        let run = |run: &[usize]| {
            if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() }
        };
        let runs: Vec<_> = blocks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
        let mut parts = Vec::new();
        if !runs.is_empty() {
            parts.push(format!("layers {}", runs.join(", ")));
        }
        if head {
            parts.push("the head".into());
        }
        parts.join(" and ")
    }

    /// The explanation beside one line of the plan.
    fn why(&self, item: Item, device: Device) -> String {
        let Layout { context, batch, long_batch, tier, slots, gpus } = &self.plan.layout;
        let settings = self.settings;
        let origin = |given: bool, flag: &str| {
            if given { format!("from {flag}") } else { format!("set {flag} to change") }
        };
        let share = |count: usize| {
            format!(
                "{count} of {} ({})",
                slots.grid.count(),
                terminal::percent(count as f64 / slots.grid.count() as f64)
            )
        };
        let tier_reason = match tier {
            _ if settings.tier.is_some() => "as asked",
            Tier::PageCache if self.plan.resources.is_stored_in_memory => {
                "since the files are in RAM already"
            }
            Tier::PageCache => "since the model fits",
            Tier::Pinned if settings.expert_ram_bytes.is_some() => "under --expert-ram",
            Tier::Pinned => "since the model does not fit",
        };
        let tier = tier.name();
        let has_gpus = !self.plan.price.gpus.is_empty();
        match (item, device) {
            (Item::DenseWeights, Device::Gpu(_)) => self.describe_layers(device),
            (Item::DenseWeights, _) if has_gpus => format!("{}, in the {tier}", self.describe_layers(device)),
            (Item::DenseWeights, _) => format!("always resident, in the {tier}, {tier_reason}"),
            (Item::Experts, Device::Gpu(card)) if gpus.slots.is_in_place(card) => {
                format!("{}, read in place from the host's memory", share(gpus.slots.count_on(card)))
            }
            (Item::Experts | Item::KvCache, Device::Gpu(card))
                if gpus.slots.lent_on(card) > 0
                    && (item == Item::Experts || gpus.slots.count_on(card) == 0) =>
            {
                let count = gpus.slots.count_on(card);
                format!(
                    "the hottest {} with an empty context, and {count} with a full one",
                    share(count + gpus.slots.lent_on(card))
                )
            }
            (Item::Experts, Device::Gpu(card)) => {
                format!("{}, the hottest as decode goes", share(gpus.slots.count_on(card)))
            }
            (Item::Experts, _) if slots.holds_all() => format!("all {}, in the {tier}", slots.count()),
            (Item::Experts, _) if gpus.slots.count_beyond_host() > 0 => {
                format!("the hottest {} that no GPU has, in the {tier}", share(slots.count()))
            }
            (Item::Experts, _) => format!("the hottest {}, in the {tier}", share(slots.count())),
            (Item::Padding, Device::Gpu(_)) => "alignment for wide loads".into(),
            (Item::Padding, _) => "alignment for direct reads and pages".into(),
            (Item::LookupTables, _) => "those last used, and those on their way from disk".into(),
            (Item::RecurrentState, _) => "of a fixed size for each sequence".into(),
            (Item::PromptCache, _) => match settings.serving {
                Some(serving) => format!(
                    "saved pages and states, taken only as it fills ({})",
                    origin(serving.cache_bytes.is_some(), "--cache-ram")
                ),
                None if settings.disk_cache_bytes.is_some() => "saved states, taken only as it fills".into(),
                None => "a saved state, taken only as it fills".into(),
            },
            (Item::DiskBuffers, _) => {
                "pages and a state on their way to or from the disk (--cache-disk)".into()
            }
            (Item::Requests, _) => "the server's bodies, answers and work on prompts, at their limits".into(),
            (Item::Samplers, _) => {
                let sequences = settings.serving.map_or(1, |serving| serving.sequences);
                format!("the grammars' vocabulary, and a sampler for each of {sequences} requests (-np)")
            }
            (Item::KvCache, _) => {
                let origin = origin(settings.context.is_some(), "-c");
                format!("{}, for a context of {context} ({origin})", describe_cache(settings.cache_types))
            }
            (Item::DraftWeights, _) if settings.speculation.model.is_some() => {
                "the draft model, with its experts".into()
            }
            (Item::DraftWeights, _) => "the MTP block, without any routed experts".into(),
            (Item::DraftCache, _) => match settings.speculation.network() {
                Some(network) => {
                    let owner =
                        if settings.speculation.model.is_some() { "draft model" } else { "MTP block" };
                    format!(
                        "the {owner}'s, {}, for a context of {context}",
                        describe_cache(network.cache_types)
                    )
                }
                None => "for taking back a wrong draft".into(),
            },
            (Item::DraftScratch, _) => {
                format!(
                    "for making and taking back drafts of up to {} tokens",
                    settings.speculation.most_tokens()
                )
            }
            (Item::Scratch, _) if *long_batch > 0 => format!(
                "for batches of {batch} ({}), and {long_batch} tokens that go layer by layer ({})",
                origin(settings.batch.is_some(), "-ub"),
                origin(settings.long_batch.is_some(), "--long-batch")
            ),
            (Item::Scratch, _) => {
                format!("for batches of {batch} ({})", origin(settings.batch.is_some(), "-ub"))
            }
            (Item::Staging, Device::Gpu(_)) => "two buffers that prefill streams experts through".into(),
            (Item::Staging, _) if !has_gpus => "a page of the KV cache, while it is copied".into(),
            (Item::Staging, _) => "page-locked buffers to and from the GPUs".into(),
            (Item::Bookkeeping, Device::Gpu(_)) => "the slot table".into(),
            (Item::Bookkeeping, _) => "the tables of tensors, experts and tokens".into(),
            (Item::Program, _) if has_gpus => {
                "code, threads, the vocabulary, the sampler and the GPU driver".into()
            }
            (Item::Program, _) => "code, threads, the vocabulary and the sampler".into(),
            (Item::PageTables, _) => {
                format!(
                    "{PAGE_TABLE_ENTRY_BYTES} bytes for each {} KiB that is mapped",
                    os::page_bytes() / KIB
                )
            }
        }
    }
}
