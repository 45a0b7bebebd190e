//! Tencent's Hy3: Qwen3's attention, and DeepSeek-V3's experts.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Each, ..AttentionConfig::new(rope) };
    for block in loader.blocks_with_draft()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::RAW_SIGMOID)?;
    }
    Ok(blueprint)
}
