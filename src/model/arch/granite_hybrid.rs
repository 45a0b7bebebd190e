//! IBM's Granite 4.0-H, dense or routed, and Bamba: Mamba-2, with attention in every few blocks.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, Mamba, Rope, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    // Every file has RoPE's keys, and this one says whether they apply.
    let table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    let has_rope = loader.keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let attention =
        AttentionConfig::new(if has_rope { blueprint.add_rope(table) } else { Rope::none(loader) });
    for block in loader.blocks()? {
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) => {
                blueprint.push(loader, block, "attn_norm", |loader, _| Mamba::load(loader, block))?
            }
            _ => blueprint.push_attention(loader, block, attention)?,
        };
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::USUAL)?;
    }
    super::granitemoe::with_scales(loader, blueprint)
}
