//! Laguna: attention with a softplus gate, in most models with a sliding window in three blocks of four.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, OutputGate, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let mut local_style = RopeStyle::HALVES.for_windows();
    if loader.keys.optional::<f32>(local_style.base_key)?.is_none() {
        local_style.base_key = global.style.base_key;
    }
    let local = blueprint.add_rope(RopeTable::load(loader, local_style)?);
    const WINDOW: &str = "attention.sliding_window";
    let has_window = loader.keys.optional::<usize>(WINDOW)?.is_some_and(|window| window > 0);
    let window = has_window.then(|| loader.keys.size(WINDOW, None)).transpose()?;
    for block in loader.blocks()? {
        // The global block is the first of each period.
        let slides = loader.slides(block, Some(4), |_| 0)?;
        let window = window.filter(|_| slides);
        let attention = AttentionConfig {
            norms: HeadNorms::Each,
            output_gate: Some(OutputGate::Softplus),
            ..AttentionConfig::windowed(window, local, global)
        };
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::RAW_SIGMOID)?;
    }
    Ok(blueprint)
}
