//! Qwen3.8 and Qwen4: Qwen3.5's layers between hyper-connections, with an n-gram layer, and with an indexer that
//! selects blocks of positions.

use crate::backend::{Binary, Buffer};
use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, AttentionSpan, CompressorConfig, FfnConfig, GatedDeltaNet, HeadNorms, IndexerConfig,
    Mixing, Ngrams, RopeStyle, RopeTable, Streams,
};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let streams = Streams::read(loader, Mixing::Gated)?;
    blueprint.streams = Some(streams);
    let ratios: Vec<usize> = loader.keys.optional("attention.compress_ratios")?.unwrap_or_default();
    let ratio = ratios.iter().copied().max().unwrap_or(0).max(1);
    if ratios.iter().any(|&other| other != 0 && other != ratio) {
        return loader.keys.refuse("attention.compress_ratios", "must have one ratio beside 0");
    }
    let pattern = IndexerConfig::read_pattern(loader, ratio)?;
    let table = RopeTable::load(loader, RopeStyle::HALVES)?;
    let blocks = blueprint.add_rope(table.for_blocks(loader, Buffer::SmallBlockAngles, ratio));
    let rope = blueprint.add_rope(table);
    let keys = CompressorConfig {
        norm: Some("indexer.k_norm"),
        ..CompressorConfig::new(ratio, "indexer.k_proj", blocks)
    };
    let shape = GatedDeltaNet::read_shape(loader)?;
    let ngram_blocks: Vec<usize> = loader.keys.optional("ple.layers")?.unwrap_or_default();

    for block in loader.blocks_with_draft()? {
        if ngram_blocks.contains(&block) {
            blueprint.push_in_place(loader, block, |loader| Ngrams::load(loader, block, streams.count))?;
        }
        if loader.has(&format!("blk.{block}.ssm_out.weight")) {
            blueprint.push(loader, block, "attn_norm", |loader, _| {
                GatedDeltaNet::load(loader, block, shape, Binary::Sigmoid)
            })?;
        } else {
            let mut attention =
                AttentionConfig { norms: HeadNorms::Each, gated: true, ..AttentionConfig::new(rope) };
            match ratios.get(block) {
                Some(1..) => attention.span = AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope }),
                // A block without a ratio attends to every position, so an indexer would have nothing to select.
                _ => loader.ignore(&format!("blk.{block}.indexer.")),
            }
            blueprint.push_attention(loader, block, attention)?;
        }
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
