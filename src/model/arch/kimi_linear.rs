//! Kimi Linear: delta attention, with latent attention in every few blocks. It has no RoPE. Kimi K3 adds attention
//! residuals, latent experts, and soft caps in the activation.

use crate::backend::{Activation, ActivationKind};
use crate::error::Result;
use crate::model::layers::{
    AttentionSpan, DeltaAttention, FfnConfig, LatentAttention, LatentConfig, Streams,
};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    build_with(loader, None, FfnConfig::SIGMOID)
}

pub fn build_k3(loader: &mut Loader) -> Result<Blueprint> {
    let cap =
        |key: &str| loader.keys.required(key).map(|cap: f32| if cap > 0.0 { cap } else { f32::INFINITY });
    let activation = Activation {
        kind: ActivationKind::SoftCapped,
        gate_limit: cap("activation.situ_beta")?,
        up_limit: cap("activation.situ_linear_beta")?,
        ..Activation::SILU
    };
    let has_streams = loader.keys.required::<usize>("attn_res.block_size")? > 0;
    let streams = has_streams.then(|| Streams::read_attention_residuals(loader)).transpose()?;
    build_with(loader, streams, FfnConfig { activation, ..FfnConfig::RAW_SIGMOID })
}

fn build_with(loader: &mut Loader, streams: Option<Streams>, ffn: FfnConfig) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.streams = streams;
    let latent = LatentConfig::without_rope(loader)?;
    for block in loader.blocks()? {
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) => blueprint
                .push(loader, block, "attn_norm", |loader, _| DeltaAttention::load(loader, block, None))?,
            _ => blueprint.push(loader, block, "attn_norm", |loader, _| {
                LatentAttention::load(loader, block, latent, AttentionSpan::Dense { window: None })
            })?,
        };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
    }
    Ok(blueprint)
}
