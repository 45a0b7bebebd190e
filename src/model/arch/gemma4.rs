//! Gemma 4, dense or routed: a norm on both sides of each layer, and windowed and global attention of different shapes.

use crate::backend::{Activation, Buffer, Norm};
use crate::error::Result;
use crate::model::layers::{
    AttentionConfig, AttentionSpan, Branches, DenseFfn, FfnConfig, HeadNorms, RopeStyle, RopeTable, RoutedFfn,
};
use crate::model::{Blueprint, Loader};

const FFN: FfnConfig = FfnConfig { activation: Activation::GELU, ..FfnConfig::USUAL };

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.embedding.scale = (loader.width as f32).sqrt();
    blueprint.logit_cap = loader.keys.factor("final_logit_softcapping")?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let local = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES.for_windows())?);
    for block in loader.blocks()? {
        let window = loader.window(block, None)?;
        let plain = AttentionConfig::new(if window.is_some() { local } else { global });
        let attention = AttentionConfig {
            scale: Some(1.0),
            norms: HeadNorms::Each,
            normalizes_values: true,
            span: AttentionSpan::Dense { window },
            ..plain
        };
        let layer = blueprint.push_attention(loader, block, attention)?;
        layer.output_norm = Some(loader.block_norm(block, "post_attention_norm")?);

        let layer = match loader.is_routed(block) {
            true => {
                blueprint.push(loader, block, "ffn_norm", |loader, norm| branches(loader, block, norm))?
            }
            false => blueprint.push_ffn(loader, block, "ffn_norm", FFN)?,
        };
        layer.output_norm = Some(loader.block_norm(block, "post_ffw_norm")?);
        let scale = format!("blk.{block}.layer_output_scale.weight");
        if loader.has(&scale) {
            layer.stream_scale = Some(loader.floats(&scale, &[1])?.pop().unwrap_or(1.0));
        }
    }
    Ok(blueprint)
}

/// The dense network beside the experts.
fn branches(loader: &mut Loader, block: usize, norm: Option<Norm>) -> Result<Branches<DenseFfn, RoutedFfn>> {
    let width = loader.width;
    let mut weights = loader.floats(&format!("blk.{block}.ffn_gate_inp.scale"), &[width])?;
    weights.iter_mut().for_each(|weight| *weight /= (width as f32).sqrt());
    let config = FfnConfig { router_norm: Some(loader.norm_with(width, weights)?), ..FFN };
    Ok(Branches {
        first: DenseFfn::load(loader, block, "", FFN.activation)?,
        second: RoutedFfn::load(loader, block, norm, config)?,
        second_input_norm: loader.block_norm(block, "pre_ffw_norm_2")?,
        output_norms: [
            loader.block_norm(block, "post_ffw_norm_1")?,
            loader.block_norm(block, "post_ffw_norm_2")?,
        ],
        first_output: loader.scratch(Buffer::Context, width),
    })
}
