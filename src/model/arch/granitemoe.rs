//! IBM's Granite, dense or routed: Llama's layers with scales from the metadata, and perhaps a shared expert.

use crate::error::Result;
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let blueprint = super::llama::build(loader)?;
    with_scales(loader, blueprint)
}

/// Adds the scales of the embedding, of each layer's output and of the logits.
pub fn with_scales(loader: &Loader, mut blueprint: Blueprint) -> Result<Blueprint> {
    blueprint.embedding.scale = loader.keys.factor("embedding_scale")?.unwrap_or(1.0);
    blueprint.residual_scale = loader.keys.factor("residual_scale")?.unwrap_or(1.0);
    blueprint.logit_scale = loader.keys.factor("logit_scale")?.map_or(1.0, f32::recip);
    Ok(blueprint)
}
