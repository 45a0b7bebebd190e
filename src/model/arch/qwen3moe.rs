//! Qwen3 MoE: each head of Q and K is normalized before it turns.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, Rotary, RotaryStyle};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let turning = blueprint.add_rotary(Rotary::load(loader, RotaryStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Each, ..AttentionConfig::new(turning) };
    for block in loader.blocks()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
