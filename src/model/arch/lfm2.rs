//! Liquid AI's LFM2, dense or routed: short convolutions, with attention in every few blocks.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable, ShortConvolution};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Each, ..AttentionConfig::new(rope) };
    for block in loader.blocks()? {
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) => blueprint
                .push(loader, block, "attn_norm", |loader, _| ShortConvolution::load(loader, block))?,
            _ => blueprint.push_attention(loader, block, attention)?,
        };
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::SIGMOID)?;
    }
    Ok(blueprint)
}
