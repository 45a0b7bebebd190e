//! DeepSeek-V4: compressed attention, hyper-connections, and hash routing in the first blocks.

use crate::backend::{Scoring, SparsePattern};
use crate::error::Result;
use crate::model::layers::{
    AttentionSpan, CompressedAttention, CompressedConfig, CompressorConfig, FfnConfig, IndexerConfig, Mixing,
    Streams,
};
use crate::model::{Blueprint, Loader};

/// The block size of the layers whose indexer selects blocks.
const SMALL_BLOCK: usize = 4;
/// The block size of the layers that attend to all blocks.
const LARGE_BLOCK: usize = 128;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.streams = Some(Streams::read(loader, Mixing::Sinkhorn { head_is_mean: false })?);

    let ([window_only, compressed], [small_rope, large_rope]) =
        CompressedConfig::add_ropes(&mut blueprint, loader, [SMALL_BLOCK, LARGE_BLOCK])?;
    let window = Some(loader.keys.size("attention.sliding_window", None)?);
    let pattern = |block_size, top_k| SparsePattern::compressed(window, block_size, top_k);
    let compressor = |block_size, rope, [values, gates, norm]: [&'static str; 3]| CompressorConfig {
        gates: Some(gates),
        overlaps: block_size == SMALL_BLOCK,
        norm: Some(norm),
        ..CompressorConfig::new(block_size, values, rope)
    };
    let attention_names = ["attn_compressor_kv", "attn_compressor", "attn_compressor_norm"];
    let indexer_names = ["indexer_compressor_kv", "indexer_compressor", "indexer_compressor_norm"];
    let indexer = IndexerConfig {
        pattern: pattern(SMALL_BLOCK, loader.keys.size("attention.indexer.top_k", None)?),
        keys: compressor(SMALL_BLOCK, small_rope, indexer_names),
        rope: compressed.rope,
    };
    let small_blocks = CompressedConfig {
        span: AttentionSpan::Indexed(indexer),
        compressor: Some(compressor(SMALL_BLOCK, small_rope, attention_names)),
        ..compressed
    };
    let large_blocks = CompressedConfig {
        span: AttentionSpan::AllBlocks(pattern(LARGE_BLOCK, usize::MAX)),
        compressor: Some(compressor(LARGE_BLOCK, large_rope, attention_names)),
        ..compressed
    };

    let hashed_blocks: usize = loader.keys.required("hash_layer_count")?;
    let mtp_block = loader.blocks()?.end;
    for block in loader.blocks_with_draft()? {
        let config = match loader.keys.entry(block, "attention.compress_ratios")? {
            _ if block == mtp_block => window_only,
            Some(0) => window_only,
            Some(SMALL_BLOCK) => small_blocks,
            Some(LARGE_BLOCK) => large_blocks,
            _ => return loader.keys.refuse("attention.compress_ratios", "must be a list of 0, 4 and 128"),
        };
        blueprint
            .push(loader, block, "attn_norm", |loader, _| CompressedAttention::load(loader, block, config))?;
        // This bias is only for the tokens of images.
        loader.ignore(&format!("blk.{block}.exp_probs_b_vl."));
        let ffn = FfnConfig {
            scoring: Scoring::RootSoftplus,
            is_hashed: block < hashed_blocks.min(mtp_block),
            ..FfnConfig::USUAL
        };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.clamped(loader, block)?)?;
    }
    Ok(blueprint)
}
