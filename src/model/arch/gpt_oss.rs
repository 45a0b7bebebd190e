//! OpenAI's gpt-oss: attention with sinks, in a window in every other block, and experts with biases and clamps.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, AttentionSpan, FfnConfig, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope =
        blueprint.add_rope(RopeTable::load(loader, RopeStyle { rounds_ramp: false, ..RopeStyle::HALVES })?);
    for block in loader.blocks()? {
        let window = loader.window(block, Some(2))?;
        blueprint.push_attention(
            loader,
            block,
            AttentionConfig {
                sinks: true,
                span: AttentionSpan::Dense { window },
                ..AttentionConfig::new(rope)
            },
        )?;
        blueprint.push_ffn(
            loader,
            block,
            "post_attention_norm",
            FfnConfig { activation: Activation::SWIGLU_OAI, ..FfnConfig::USUAL },
        )?;
    }
    Ok(blueprint)
}
