//! MiniMax-M3: grouped-query attention in which each KV head selects blocks of positions, and experts with clamps
//! beside a shared one.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, AttentionSpan, CompressorConfig, FfnConfig, HeadNorms, IndexerConfig, RopeStyle,
    RopeTable,
};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let pattern = IndexerConfig::read_pattern_by_head(loader)?;
    let keys =
        CompressorConfig { norm: Some("indexer.k_norm"), ..CompressorConfig::new(1, "indexer.k_proj", rope) };
    // The activation is that of the published model. The metadata does not name it.
    let ffn = FfnConfig { activation: Activation::SWIGLU_OAI, ..FfnConfig::RAW_SIGMOID };
    for block in loader.blocks()? {
        let mut attention = AttentionConfig { norms: HeadNorms::Each, ..AttentionConfig::new(rope) };
        // Early files have no list of their indexers.
        if loader.keys.flag(block, "attention.indexer.types")?.unwrap_or(loader.is_routed(block)) {
            attention.span = AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope });
        }
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
    }
    Ok(blueprint)
}
