//! Qwen3 MoE: each head of Q and K is normalized before it turns.

use crate::backend::Pairing;
use crate::error::Result;
use crate::model::layers::{Attention, AttentionConfig, RoutedFfn};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let width = loader.size("embedding_length", None)?;
    let (attention, rotary) = AttentionConfig::read(loader, width, Pairing::Halves)?;
    let attention = AttentionConfig { head_norms: true, ..attention };

    let mut blueprint = Blueprint::new(loader, width, rotary)?;
    for block in 0..loader.size("block_count", None)? {
        blueprint.push(loader, block, "attn_norm", |loader, _| Attention::load(loader, block, attention))?;
        blueprint
            .push(loader, block, "ffn_norm", |loader, norm| RoutedFfn::load(loader, block, width, norm))?;
    }
    Ok(blueprint)
}
