//! Qwen3-Next, 3.5 and 3.6, dense or routed: gated delta nets, with gated attention in every few blocks.

use crate::backend::Binary;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, GatedDeltaNet, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    // The sections of its multimodal RoPE differ only for images: text has the same position in all of them.
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Each, gated: true, ..AttentionConfig::new(rope) };
    let shape = GatedDeltaNet::read_shape(loader)?;
    for block in loader.blocks_with_draft()? {
        match loader.has(&format!("blk.{block}.ssm_out.weight")) {
            true => blueprint.push(loader, block, "attn_norm", |loader, _| {
                GatedDeltaNet::load(loader, block, shape, Binary::Silu)
            })?,
            false => blueprint.push_attention(loader, block, attention)?,
        };
        blueprint.push_ffn(loader, block, "post_attention_norm", FfnConfig::USUAL)?;
    }
    Ok(blueprint)
}
