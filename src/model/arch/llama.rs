//! Llama and Mistral, and Mixtral, which has the same name and routed experts.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, Rotary, RotaryStyle};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    // The converter permutes the rows of Q and K, which puts the values that turn together side by side.
    let rotary = Rotary::load(loader, RotaryStyle::ADJACENT)?;
    build_with(loader, rotary)
}

pub fn build_with(loader: &mut Loader, rotary: Rotary) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let attention = AttentionConfig::new(blueprint.add_rotary(rotary));
    for block in loader.blocks()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
