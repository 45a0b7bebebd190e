//! Mistral Large 4: latent attention with an indexer and a scalable softmax. Some blocks have no RoPE, some share an
//! earlier block's selection, and some share its KV cache.

use crate::error::Result;
use crate::model::layers::{
    AttentionSpan, CompressorConfig, FfnConfig, IndexerConfig, LatentAttention, LatentConfig, Rope,
    RopeStyle, RopeTable,
};
use crate::model::{Blueprint, Loader};

const SOURCES_KEY: &str = "attention.kv_source_map";

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.logit_cap = loader.keys.factor("final_logit_softcapping")?;
    blueprint.use_scalable_softmax(loader);
    let mut table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    table.weaken_correction(loader)?;
    let rotating = blueprint.add_rope(table);
    let pattern = IndexerConfig::read_pattern(loader, 1)?;
    for block in loader.blocks()? {
        let rope = if has_rope(loader, block)? { rotating } else { Rope::none(loader) };
        let keys = CompressorConfig {
            layer_norm: Some("indexer.k_norm"),
            ..CompressorConfig::new(1, "indexer.attn_k", rope)
        };
        let span = match loader.keys.flag(block, "attention.indexer.types")? {
            Some(false) => AttentionSpan::SharedIndex(pattern),
            _ => AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope }),
        };
        let latent = LatentConfig { rope, rope_width: rope.angles.width, score_factor: 1.0 };
        let source = kv_source(loader, block)?;
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            LatentAttention::load_sharing(loader, block, latent, span, source)
        })?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig { normalize: false, ..FfnConfig::USUAL })?;
    }
    Ok(blueprint)
}

fn has_rope(loader: &Loader, block: usize) -> Result<bool> {
    Ok(loader.keys.flag(block, "attention.rope_pattern")?.unwrap_or(true))
}

/// The first of the blocks that have one KV cache together with this one, if there are others.
fn kv_source(loader: &Loader, block: usize) -> Result<Option<usize>> {
    let Some(sources) = loader.keys.optional::<Vec<usize>>(SOURCES_KEY)? else { return Ok(None) };
    match sources.get(block) {
        Some(&source)
            if source <= block
                && sources[source] == source
                && has_rope(loader, source)? == has_rope(loader, block)? =>
        {
            Ok(sources[source + 1..].contains(&source).then_some(source))
        }
        _ => {
            let why = format_args!(
                "must give block {block} itself, or an earlier block with its own keys and the same RoPE"
            );
            loader.keys.refuse(SOURCES_KEY, why)
        }
    }
}
