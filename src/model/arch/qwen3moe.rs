//! Qwen3, dense or with experts: each head of Q and K is normalized before RoPE. The text of Qwen3-VL is the same,
//! since it has one position in all sections of the multimodal RoPE.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Each, ..AttentionConfig::new(rope) };
    for block in loader.blocks()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
