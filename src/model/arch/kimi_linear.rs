//! Kimi Linear: delta attention, with latent attention in every few blocks. It has no RoPE.

use crate::backend::Scoring;
use crate::error::Result;
use crate::model::layers::{AttentionSpan, DeltaAttention, FfnConfig, LatentAttention, LatentConfig};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let latent = LatentConfig::without_rope(loader)?;
    for block in loader.blocks()? {
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) => blueprint
                .push(loader, block, "attn_norm", |loader, _| DeltaAttention::load(loader, block, None))?,
            _ => blueprint.push(loader, block, "attn_norm", |loader, _| {
                LatentAttention::load(loader, block, latent, AttentionSpan::Dense { window: None })
            })?,
        };
        blueprint.push_ffn(
            loader,
            block,
            "ffn_norm",
            FfnConfig { scoring: Scoring::Sigmoid, ..FfnConfig::USUAL },
        )?;
    }
    Ok(blueprint)
}
