//! DeepSeek-V4.1: DeepSeek-V4's layers, in which runs of blocks share one compressor and one selection. It has n-gram
//! layers, and its hyper-connections lag by a layer.

use crate::backend::{Scoring, SparsePattern};
use crate::error::Result;
use crate::model::layers::{
    AttentionSpan, CompressedAttention, CompressedConfig, CompressorConfig, FfnConfig, IndexerConfig, Mixing,
    Ngrams, Streams,
};
use crate::model::{Blueprint, Loader};

const RATIOS_KEY: &str = "attention.compress_ratios";

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let streams = Streams::read(loader, Mixing::Lagged)?;
    blueprint.streams = Some(streams);
    let ([window_only, compressed], block_ropes) =
        CompressedConfig::add_ropes(&mut blueprint, loader, [1, 2])?;
    let window = Some(loader.keys.size("attention.sliding_window", None)?);
    let top_k = loader.keys.size("attention.indexer.top_k", None)?;
    let compressing: Vec<usize> = loader.keys.required("attention.kv_source_layers")?;
    let indexing: Vec<usize> = loader.keys.required("attention.indexer.source_layers")?;
    let ngram_blocks: Vec<usize> = loader.keys.optional("ple.layers")?.unwrap_or_default();

    for block in loader.blocks()? {
        if let Some(index) = ngram_blocks.iter().position(|&other| other == block) {
            blueprint.push_in_place(loader, block, |loader| {
                Ngrams::load_engram(loader, block, streams.count, index)
            })?;
        }
        // A block uses the last compressor and the last selection so far.
        let latest = |blocks: &[usize]| blocks.iter().copied().filter(|&other| other <= block).max();
        let ratio_of = |block| loader.keys.entry::<usize>(block, RATIOS_KEY);
        let config = match (ratio_of(block)?, latest(&compressing), latest(&indexing)) {
            (Some(0), ..) => window_only,
            (Some(ratio @ 1..=2), Some(source), Some(indexer))
                if source <= indexer && [ratio_of(source)?, ratio_of(indexer)?] == [Some(ratio); 2] =>
            {
                let keys = CompressorConfig {
                    gates: (ratio > 1).then_some("attn_compressor"),
                    norm: Some("attn_compressor_norm"),
                    source: Some(source),
                    ..CompressorConfig::new(ratio, "attn_compressor_kv", block_ropes[ratio - 1])
                };
                let pattern = SparsePattern::compressed(window, ratio, top_k);
                let span = match indexer == block {
                    true => AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope: compressed.rope }),
                    false => AttentionSpan::SharedIndex(pattern),
                };
                CompressedConfig { span, compressor: Some(keys), ..compressed }
            }
            _ => {
                let why = format_args!(
                    "must give block {block} 0, or the 1 or 2 of its compressor and its indexer"
                );
                return loader.keys.refuse(RATIOS_KEY, why);
            }
        };
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            CompressedAttention::without_query_norm(loader, block, config)
        })?;
        // This bias is only for the tokens of images.
        loader.ignore(&format!("blk.{block}.exp_probs_b_vl."));
        let ffn = FfnConfig { scoring: Scoring::RootSoftplus, ..FfnConfig::USUAL };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.clamped(loader, block)?)?;
    }
    Ok(blueprint)
}
