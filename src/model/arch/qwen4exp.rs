//! Qwen3.8 and Qwen4: Qwen3.5's layers between hyper-connections, with an n-gram layer, and with an indexer that
//! picks blocks of positions.

use crate::backend::Binary;
use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, FfnConfig, GatedDeltaNet, HeadNorms, IndexerConfig, Mixing, Ngrams, Reach, Rotary,
    RotaryStyle, Streams, SummaryConfig,
};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let (mut blueprint, streams) = (Blueprint::new(loader)?, Streams::read(loader, Mixing::Gated)?);
    blueprint.streams = Some(streams);
    let ratios: Vec<usize> = loader.keys.optional("attention.compress_ratios")?.unwrap_or_default();
    let ratio = ratios.iter().copied().max().unwrap_or(0).max(1);
    if ratios.iter().any(|&other| other != 0 && other != ratio) {
        return loader.keys.refuse("attention.compress_ratios", "must have one ratio beside 0");
    }
    let (sight, rotary) = (IndexerConfig::sight(loader, ratio)?, Rotary::load(loader, RotaryStyle::HALVES)?);
    let blocks = blueprint.add_rotary(rotary.for_blocks(loader, "fine angles", ratio));
    let turning = blueprint.add_rotary(rotary);
    let keys =
        SummaryConfig { norm: Some("indexer.k_norm"), ..SummaryConfig::new(ratio, "indexer.k_proj", blocks) };
    let (shape, ngram_blocks) =
        (GatedDeltaNet::read_shape(loader)?, loader.keys.optional::<Vec<usize>>("ple.layers")?);

    for block in loader.blocks()? {
        if ngram_blocks.iter().flatten().any(|&listed| listed == block) {
            blueprint.push_direct(loader, block, |loader| Ngrams::load(loader, block, streams.count))?;
        }
        if loader.has(&format!("blk.{block}.ssm_out.weight")) {
            blueprint.push(loader, block, "attn_norm", |loader, _| {
                GatedDeltaNet::load(loader, block, shape, Binary::Sigmoid)
            })?;
        } else {
            let mut attention =
                AttentionConfig { norms: HeadNorms::Each, gated: true, ..AttentionConfig::new(turning) };
            match ratios.get(block) {
                Some(1..) => attention.reach = Reach::Indexed(IndexerConfig { sight, keys, turning }),
                _ => loader.ignore(&format!("blk.{block}.indexer.")),
            }
            blueprint.push_attention(loader, block, attention)?;
        }
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
