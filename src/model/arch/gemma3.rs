//! Gemma 3: a norm on both sides of each layer, and five blocks with a sliding window for each global one.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

/// The 27B model has so many blocks. It scales its scores by the stream's width for each head, and not by a head's own.
const BLOCKS_OF_27B: usize = 62;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.embedding.scale = (loader.width as f32).sqrt();
    blueprint.logit_cap = loader.keys.factor("final_logit_softcapping")?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let local = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES.for_windows())?);
    let width_per_head = loader.width / loader.keys.size("attention.head_count", None)?;
    let scale = (loader.blocks()?.len() == BLOCKS_OF_27B).then(|| (width_per_head as f32).sqrt().recip());
    let ffn = FfnConfig { activation: Activation::GELU, ..FfnConfig::USUAL };
    for block in loader.blocks()? {
        let window = if loader.has_windows()? { loader.window(block, Some(6))? } else { None };
        let plain = AttentionConfig::windowed(window, local, global);
        let attention = AttentionConfig { scale, norms: HeadNorms::Each, ..plain };
        let layer = blueprint.push_attention(loader, block, attention)?;
        layer.output_norm = Some(loader.block_norm(block, "post_attention_norm")?);
        let layer = blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
        layer.output_norm = Some(loader.block_norm(block, "post_ffw_norm")?);
    }
    Ok(blueprint)
}
