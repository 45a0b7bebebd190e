//! Laguna: attention with a softplus gate, in most models with a sliding window in three blocks of four.

use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, AttentionSpan, FfnConfig, HeadNorms, OutputGate, RopeStyle, RopeTable,
};
use crate::model::{Blueprint, Loader};

const PATTERN: &str = "attention.sliding_window_pattern";

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let mut local_style = RopeStyle::HALVES.for_windows();
    if loader.keys.optional::<f32>(local_style.base_key)?.is_none() {
        local_style.base_key = global.style.base_key;
    }
    let local = blueprint.add_rope(RopeTable::load(loader, local_style)?);
    for block in loader.blocks()? {
        // The global block is the first of each period.
        let slides = match loader.keys.flag(block, PATTERN)? {
            Some(slides) => slides,
            None => !block.is_multiple_of(loader.keys.size(PATTERN, Some(4))?),
        };
        let window = loader.keys.optional("attention.sliding_window")?.filter(|&window| slides && window > 0);
        let attention = AttentionConfig {
            norms: HeadNorms::Each,
            output_gate: Some(OutputGate::Softplus),
            span: AttentionSpan::Dense { window },
            ..AttentionConfig::new(if window.is_some() { local } else { global })
        };
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(
            loader,
            block,
            "ffn_norm",
            FfnConfig { normalize: false, ..FfnConfig::SIGMOID },
        )?;
    }
    Ok(blueprint)
}
