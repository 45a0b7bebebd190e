//! DeepSeek-V4: compressed attention, hyper-connections, and hash routing in the first blocks.

use crate::backend::{Scoring, Sight};
use crate::error::Result;
use crate::model::layers::{
    CompressedAttention, CompressedConfig, FfnConfig, IndexerConfig, Mixing, Reach, Rotary, RotaryStyle,
    Streams, SummaryConfig,
};
use crate::model::{Blueprint, Loader};

/// Of the layers whose indexer picks blocks, and of those that see them all.
const RATIOS: [usize; 2] = [4, 128];

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.streams = Some(Streams::read(loader, Mixing::Balanced { head_is_mean: false })?);
    let style = RotaryStyle { turns_end: true, ..RotaryStyle::ADJACENT };
    let plain = Rotary::load(loader, RotaryStyle { is_scaled: false, ..style })?;
    let mut far =
        Rotary::load(loader, RotaryStyle { base_key: "attention.compress_rope_freq_base", ..style })?;
    far.magnitude = 1.0;
    let [fine, coarse] = [("fine angles", RATIOS[0]), ("coarse angles", RATIOS[1])]
        .map(|(name, ratio)| blueprint.add_rotary(far.for_blocks(loader, name, ratio)));
    let [plain, far] = [(plain, "angles back"), (far, "far angles back")].map(|(rotary, name)| {
        let back = rotary.backwards(loader, name);
        [rotary, back].map(|rotary| blueprint.add_rotary(rotary))
    });

    let window = Some(loader.keys.size("attention.sliding_window", None)?);
    let sight = |ratio, most| Sight { window, ratio, most, spread: 1 };
    let summary = |ratio, turning, [values, gates, norm]: [&'static str; 3]| SummaryConfig {
        gates: Some(gates),
        overlaps: ratio == RATIOS[0],
        norm: Some(norm),
        ..SummaryConfig::new(ratio, values, turning)
    };
    let own = ["attn_compressor_kv", "attn_compressor", "attn_compressor_norm"];
    let indexer = IndexerConfig {
        sight: sight(RATIOS[0], loader.keys.size("attention.indexer.top_k", None)?),
        keys: summary(
            RATIOS[0],
            fine,
            ["indexer_compressor_kv", "indexer_compressor", "indexer_compressor_norm"],
        ),
        turning: far[0],
    };
    let hashed_blocks: usize = loader.keys.required("hash_layer_count")?;
    for block in loader.blocks()? {
        let (reach, summary, turnings) = match loader.keys.entry(block, "attention.compress_ratios")? {
            Some(0) => (Reach::Unpicked(sight(usize::MAX, 0)), None, plain),
            Some(4) => (Reach::Indexed(indexer), Some(summary(RATIOS[0], fine, own)), far),
            Some(128usize) => {
                (Reach::Unpicked(sight(RATIOS[1], usize::MAX)), Some(summary(RATIOS[1], coarse, own)), far)
            }
            _ => return loader.keys.refuse("attention.compress_ratios", "must be a list of 0, 4 and 128"),
        };
        let config = CompressedConfig { reach, summary, turnings };
        blueprint
            .push(loader, block, "attn_norm", |loader, _| CompressedAttention::load(loader, block, config))?;
        // It is for the tokens of images.
        loader.ignore(&format!("blk.{block}.exp_probs_b_vl."));
        let ffn = FfnConfig {
            scoring: Scoring::RootSoftplus,
            is_hashed: block < hashed_blocks,
            ..FfnConfig::USUAL
        };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.clamped(loader, block)?)?;
    }
    Ok(blueprint)
}
