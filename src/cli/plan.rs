//! `preheat plan`: what would go where, and why.

use serde_json::json;

use super::flags::LoadFlags;
use super::terminal;
use crate::engine::Source;
use crate::error::Result;
use crate::ledger::Item;
use crate::placement::{Layout, Plan};
use crate::settings::{Settings, Tier};
use crate::size::Size;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let (source, settings) = (Source::open(&arguments.load.engine.model.path()?)?, arguments.load.settings());
    let plan = source.plan(&settings, true)?;
    let Plan { layout, resources, ledger } = &plan;
    let (total_bytes, expert_bytes) = (ledger.total_bytes(), ledger.bytes(Item::Experts));
    let disk_bytes = source.table.total_bytes().saturating_sub(expert_bytes);
    let node_bytes = total_bytes.div_ceil(resources.nodes.len().max(1) as u64);

    if arguments.json {
        let item = |(item, bytes): (Item, u64)| json!({ "name": item.name(), "bytes": bytes, "why": why(item, layout, &settings) });
        let nodes = resources.nodes.iter().map(|node| json!({ "id": node.id, "total_bytes": node_bytes }));
        return terminal::line(json!({
            "context": layout.context,
            "batch": layout.batch,
            "threads": resources.threads,
            "host": {
                "total_bytes": total_bytes,
                "expert_bytes": expert_bytes,
                "budget_bytes": resources.budget_bytes,
                "tier": layout.tier.name(),
                "experts": layout.slots.count(),
                "items": ledger.lines().map(item).collect::<Vec<_>>(),
                "nodes": nodes.collect::<Vec<_>>(),
            },
            "gpus": [],
        }));
    }

    let row =
        |name: &str, bytes, why: &str| terminal::line(format_args!("  {name:<14}{:>11}  {why}", Size(bytes)));
    terminal::line(format_args!("Host memory, with {} threads", resources.threads))?;
    ledger.lines().try_for_each(|(item, bytes)| row(item.name(), bytes, &why(item, layout, &settings)))?;
    row("total", total_bytes, &format!("of {} ({})", Size(resources.budget_bytes), resources.budget_reason))?;
    for node in &resources.nodes {
        let why = format!("of {}: an equal share of each matrix's rows", Size(node.available_bytes));
        row(&format!("NUMA node {}", node.id), node_bytes, &why)?;
    }
    terminal::line("Disk")?;
    if !layout.slots.holds_all() {
        let count = layout.slots.grid.count() - layout.slots.count();
        row("experts", disk_bytes, &format!("{count}, read when they are routed to"))?;
    }
    let embedding = source.files.gguf.tensor("token_embd.weight").map_or(0, |tensor| tensor.extent.bytes);
    row("embedding", embedding, "read a row at a time")
}

fn why(item: Item, Layout { context, batch, tier, slots }: &Layout, settings: &Settings) -> String {
    let origin = |given: bool, flag: &str| {
        if given { format!("from {flag}") } else { format!("set {flag} to change") }
    };
    let tier_reason = match tier {
        _ if settings.tier.is_some() => "as asked",
        Tier::PageCache => "since the model fits",
        Tier::Pinned if settings.expert_ram_bytes.is_some() => "under --expert-ram",
        Tier::Pinned => "since the model does not fit",
    };
    match item {
        Item::DenseWeights => format!("always resident, in the {}, {tier_reason}", tier.name()),
        Item::Experts if slots.holds_all() => format!("all {}, in the {}", slots.count(), tier.name()),
        Item::Experts => {
            let (count, total) = (slots.count(), slots.grid.count());
            format!(
                "the hottest {count} of {total} ({}), in the {}",
                terminal::percent(count as f64 / total as f64),
                tier.name()
            )
        }
        Item::Padding => "alignment for direct reads and pages".into(),
        Item::KvCache => {
            format!("f16, for a context of {context} ({})", origin(settings.context.is_some(), "-c"))
        }
        Item::Scratch => format!("for batches of {batch} ({})", origin(settings.batch.is_some(), "-ub")),
        Item::Bookkeeping => "the tables of tensors, experts and tokens".into(),
        Item::Program => "code, threads, the vocabulary and the sampler".into(),
        Item::PageTables => "8 bytes for each 4 KiB of the above".into(),
    }
}
