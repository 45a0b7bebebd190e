//! Llama 4: attention within chunks, and in every fourth block over the whole context without RoPE. The router's
//! weights multiply the experts' inputs.

use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, AttentionSpan, FfnConfig, HeadNorms, RopeStyle, RopeTable, Temperature,
};
use crate::model::{Blueprint, Loader};

/// These are from the published models. Most files state none of them.
const CHUNK_TOKENS: usize = 8192;
const TEMPERATURE: Temperature = Temperature { scale: 0.1, length: 8192, offset: 1 };
const GLOBAL_PERIOD: usize = 4;
/// Maverick, which has so many experts, does not normalize its queries and keys.
const MAVERICK_EXPERTS: usize = 128;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let mut table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    table.set_temperature(loader, TEMPERATURE);
    let rope = blueprint.add_rope(table);
    let global = AttentionConfig::new(rope.without_rotation());

    // The model normalizes after RoPE. Without weights, that is the same as before it.
    let norms =
        if loader.table.grid.per_layer == MAVERICK_EXPERTS { HeadNorms::None } else { HeadNorms::Plain };
    let has_chunks = loader.keys.optional::<usize>("attention.sliding_window")? != Some(0);
    let span = match has_chunks {
        true => {
            AttentionSpan::Chunked { length: loader.keys.size("attention.chunk_size", Some(CHUNK_TOKENS))? }
        }
        false => AttentionSpan::Dense { window: None },
    };
    let local = AttentionConfig { norms, span, ..AttentionConfig::new(rope.without_temperature()) };
    let ffn = FfnConfig { weighs_input: true, ..FfnConfig::RAW_SIGMOID };
    for block in loader.blocks()? {
        let has_rope = loader.keys.flag(block, "attention.rope_pattern")?;
        let is_global = !has_rope.unwrap_or(!has_chunks || !(block + 1).is_multiple_of(GLOBAL_PERIOD));
        blueprint.push_attention(loader, block, if is_global { global } else { local })?;
        blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
    }
    Ok(blueprint)
}
