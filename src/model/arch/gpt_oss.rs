//! OpenAI's gpt-oss: attention with sinks, in a window in every other block, and experts with biases and clamps.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, AttentionSpan, FfnConfig, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let style = RopeStyle { rounds_ramp: false, ..RopeStyle::HALVES };
    let rope = blueprint.add_rope(RopeTable::load(loader, style)?);
    let local = RopeTable::load_for_windows_if_changed(loader, style)?
        .map_or(rope, |table| blueprint.add_rope(table));
    for block in loader.blocks()? {
        let window = loader.window(block, Some(2))?;
        blueprint.push_attention(
            loader,
            block,
            AttentionConfig {
                sinks: true,
                span: AttentionSpan::Dense { window },
                ..AttentionConfig::new(if window.is_some() { local } else { rope })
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
