//! OpenAI's gpt-oss: attention with sinks, in a window in every other block, and experts with biases and clamps.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, Reach, Rotary, RotaryStyle};
use crate::model::{Blueprint, Loader};

/// From the published model. The metadata has none of it.
const ACTIVATION: Activation = Activation { slope: 1.702, cubic: 0.0, limit: 7.0, up_offset: 1.0 };

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let turning = blueprint
        .add_rotary(Rotary::load(loader, RotaryStyle { rounds_ramp: false, ..RotaryStyle::HALVES })?);
    for block in loader.blocks()? {
        let window = loader.window(block, Some(2))?;
        blueprint.push_attention(
            loader,
            block,
            AttentionConfig { sinks: true, reach: Reach::Dense(window), ..AttentionConfig::new(turning) },
        )?;
        blueprint.push_ffn(
            loader,
            block,
            "post_attention_norm",
            FfnConfig { activation: ACTIVATION, ..FfnConfig::USUAL },
        )?;
    }
    Ok(blueprint)
}
