//! Llama and Mistral, and Mixtral, which has the same name and routed experts.

use crate::backend::Pairing;
use crate::error::Result;
use crate::model::layers::{Attention, AttentionConfig, DenseFfn, RoutedFfn};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let width = loader.size("embedding_length", None)?;
    // The converter permutes the rows of Q and K, which puts the values that turn together side by side.
    let (attention, rotary) = AttentionConfig::read(loader, width, Pairing::Adjacent)?;
    let routed = loader.optional::<usize>("expert_count")?.is_some_and(|experts| experts > 0);

    let mut blueprint = Blueprint::new(loader, width, rotary)?;
    for block in 0..loader.size("block_count", None)? {
        blueprint.push(loader, block, "attn_norm", |loader, _| Attention::load(loader, block, attention))?;
        match routed {
            true => blueprint.push(loader, block, "ffn_norm", |loader, norm| {
                RoutedFfn::load(loader, block, width, norm)
            })?,
            false => blueprint
                .push(loader, block, "ffn_norm", |loader, _| DenseFfn::load(loader, block, "", width))?,
        }
    }
    Ok(blueprint)
}
