//! GLM-4.5 to 4.7: attention with RoPE on half of each head, and DeepSeek-V3's experts.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    // The Air models have none.
    let norms = if loader.has("blk.0.attn_q_norm.weight") { HeadNorms::Each } else { HeadNorms::None };
    let ffn = FfnConfig::RAW_SIGMOID;
    for block in loader.blocks_with_draft()? {
        blueprint.push_attention(loader, block, AttentionConfig { norms, ..AttentionConfig::new(rope) })?;
        blueprint.push_ffn(loader, block, "post_attention_norm", ffn)?;
    }
    Ok(blueprint)
}
