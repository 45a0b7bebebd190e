//! GLM-5.3-Flash: Kimi Linear's layers between hyper-connections, with an indexer that selects blocks of positions.

use crate::error::Result;
use crate::model::layers::{
    AttentionSpan, CompressorConfig, DeltaAttention, FfnConfig, IndexerConfig, LatentAttention, LatentConfig,
    Mixing, Streams,
};
use crate::model::{Blueprint, Loader};

/// The epsilon of the L2 norm in delta attention. The metadata does not give it.
const KEY_EPSILON: f32 = 1e-6;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let streams = Streams::read(loader, Mixing::Sinkhorn { head_is_mean: true })?;
    let latent = LatentConfig::without_rope(loader)?;
    let ratio = loader.keys.size("attention.indexer.kpool", None)?;
    if ratio == 1 || loader.keys.optional("attention.indexer.kpool_select_tail")? == Some(false) {
        return loader.keys.refuse("attention.indexer.kpool", "must be above 1, and kpool_select_tail true");
    }
    let rope = latent.rope;
    let pattern = IndexerConfig::read_pattern(loader, ratio)?;
    let keys = CompressorConfig {
        layer_norm: Some("indexer.k_norm"),
        gates: Some("indexer_compressor"),
        ..CompressorConfig::new(ratio, "indexer.attn_k", rope)
    };
    let own_blocks = loader.blocks()?;
    for block in loader.blocks_with_draft()? {
        // The MTP block has one residual stream, and latent attention with an indexer of its own.
        let is_own = own_blocks.contains(&block);
        blueprint.streams = is_own.then_some(streams);
        let span = match loader.keys.entry(block, "attention.indexer.types")? {
            Some(false) if is_own => AttentionSpan::SharedIndex(pattern),
            _ => AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope }),
        };
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) if is_own => blueprint.push(loader, block, "attn_norm", |loader, _| {
                DeltaAttention::load(loader, block, Some(KEY_EPSILON))
            })?,
            _ => blueprint.push(loader, block, "attn_norm", |loader, _| {
                LatentAttention::load(loader, block, latent, span)
            })?,
        };
        let ffn = FfnConfig::RAW_SIGMOID;
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.clamped(loader, block)?)?;
    }
    Ok(Blueprint { streams: Some(streams), ..blueprint })
}
