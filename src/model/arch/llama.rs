//! Llama and Mistral, and Mixtral, which has the same name and routed experts. ERNIE 4.5 has these layers too.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    // The converter permutes the rows of Q and K, which puts the values that RoPE pairs side by side.
    let table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    build_with(loader, table)
}

pub fn build_with(loader: &mut Loader, table: RopeTable) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let attention = AttentionConfig::new(blueprint.add_rope(table));
    for block in loader.blocks()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
