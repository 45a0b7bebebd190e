//! `preheat inspect`: describes any GGUF file, whether or not it can be run.

use std::collections::BTreeMap;

use serde_json::json;

use super::flags::ModelFlags;
use super::{remedy, terminal};
use crate::engine::Source;
use crate::error::Result;
use crate::gguf::{Number, Tensor, Value};
use crate::settings::Settings;
use crate::size::Size;

#[derive(clap::Args)]
pub struct Arguments {
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Print everything as JSON, with the length of each list in place of its contents
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let source = Source::open(&arguments.model.path()?)?;
    let (gguf, grid) = (&source.files.gguf, source.table.grid);
    let unlimited = Settings { ram_bytes: Some(u64::MAX), context: Some(1), ..Settings::default() };
    let obstacle = source.plan(&unlimited, true).err().map(|error| remedy::explain(&error));

    if arguments.json {
        let tensor = |Tensor { name, kind, shape, extent }: &Tensor| json!({ "name": name, "type": kind.to_string(), "shape": shape, "bytes": extent.bytes, "file": extent.shard, "offset": extent.offset });
        return terminal::line(json!({
            "version": gguf.version,
            "files": gguf.shards().iter().map(|shard| shard.path.to_string_lossy()).collect::<Vec<_>>(),
            "bytes": source.files.total_bytes(),
            "experts_total": grid.count(),
            "expert_bytes": source.table.total_bytes(),
            "cannot_run": obstacle,
            "metadata": gguf.metadata.iter().map(|(key, value)| (key, to_json(value))).collect::<BTreeMap<_, _>>(),
            "tensors": gguf.tensors().iter().map(tensor).collect::<Vec<_>>(),
        }));
    }

    for shard in gguf.shards() {
        terminal::line(format_args!(
            "{}: GGUF version {}, {}",
            shard.path.display(),
            gguf.version,
            Size(shard.bytes)
        ))?;
    }
    if grid.count() > 0 {
        let (count, bytes) = (grid.count(), Size(source.table.total_bytes()));
        let (layers, per_layer, top_k) = (grid.layers, grid.per_layer, grid.top_k);
        terminal::line(format_args!(
            "{count} experts in {bytes}: {layers} routed layers use {top_k} of {per_layer} each"
        ))?;
    }
    terminal::line(
        obstacle.map_or("preheat can run it".into(), |why| format!("preheat cannot run it: {why}")),
    )?;

    terminal::line("\nTypes")?;
    let mut types = BTreeMap::new();
    for tensor in gguf.tensors() {
        let (count, bytes) = types.entry(tensor.kind).or_insert((0, 0));
        (*count, *bytes) = (*count + 1, *bytes + tensor.extent.bytes);
    }
    for (kind, (count, bytes)) in types {
        terminal::line(format_args!("  {kind:<8}{count:>6} tensors{:>12}", Size(bytes)))?;
    }
    terminal::line("\nMetadata")?;
    for (key, value) in gguf.metadata.iter() {
        terminal::line(format_args!("  {} = {value}", key.escape_debug()))?;
    }
    if arguments.tensors {
        terminal::line("\nTensors")?;
        for Tensor { name, kind, shape, extent } in gguf.tensors() {
            let name = name.escape_debug().to_string();
            terminal::line(format_args!("  {name:<40}{kind:<8}{:>11}  {shape:?}", Size(extent.bytes)))?;
        }
    }
    Ok(())
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::String(text) => json!(text),
        Value::Array(array) => json!({ "length": array.len() }),
        Value::Number(Number::Bool(byte)) => json!(*byte != 0),
        Value::Number(number) => number.to_string().parse().unwrap_or_default(),
    }
}
