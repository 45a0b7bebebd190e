//! Nemotron 3 and Nemotron-H. A block has one layer: Mamba-2, attention without RoPE, or ungated experts.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, Mamba, Rope};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    // The converter copies these from a configuration in which they have no effect.
    for unused in ["rope.dimension_count", "rope.freq_base"] {
        loader.keys.optional::<f32>(unused)?;
    }
    let attention = AttentionConfig::new(Rope::none(loader));
    let ffn = FfnConfig {
        activation: Activation::SQUARED_RELU.ungated(),
        is_gated: false,
        normalize: false,
        ..FfnConfig::SIGMOID
    };
    let draft_block = loader.blocks()?.end;
    for block in loader.blocks_with_draft()? {
        let has = |part: &str| loader.has(&format!("blk.{block}.{part}.weight"));
        if block == draft_block {
            blueprint.push_attention(loader, block, attention)?;
            blueprint.push_ffn(loader, block, "post_attention_norm", ffn)?;
        } else if has("ssm_in") {
            blueprint.push(loader, block, "attn_norm", |loader, _| Mamba::load(loader, block))?;
        } else if has("attn_output") {
            blueprint.push_attention(loader, block, attention)?;
        } else {
            blueprint.push_ffn(loader, block, "attn_norm", ffn)?;
        }
    }
    Ok(blueprint)
}
