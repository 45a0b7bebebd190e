//! Gemma 4, dense or routed: a norm on both sides of each layer, and windowed and global attention of different shapes.
//! E2B and E4B have per-layer inputs too, and their last blocks share the KV caches of earlier ones.

use crate::backend::{Activation, Buffer, Norm};
use crate::error::Result;
use crate::model::layers::{
    Attention, AttentionConfig, AttentionSpan, Branches, DenseFfn, FfnConfig, HeadNorms, PerLayerInputs,
    RopeStyle, RopeTable, RoutedFfn, SharedKv,
};
use crate::model::{Blueprint, Loader};

const FFN: FfnConfig = FfnConfig { activation: Activation::GELU, ..FfnConfig::USUAL };

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.embedding.scale = (loader.width as f32).sqrt();
    blueprint.logit_cap = loader.keys.factor("final_logit_softcapping")?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let local = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES.for_windows())?);
    let per_layer_inputs = PerLayerInputs::push_source(&mut blueprint, loader)?;
    // The KV caches that are shared: that of global attention, and that of windowed attention.
    let mut sources = [None; 2];
    for block in loader.blocks()? {
        let window = loader.window(block, None)?;
        let source = &mut sources[usize::from(window.is_some())];
        let plain = AttentionConfig::windowed(window, local, global);
        let attention = AttentionConfig {
            scale: Some(1.0),
            norms: HeadNorms::Each,
            normalizes_values: true,
            span: span_of(loader, block, window, *source)?,
            ..plain
        };
        let layer = blueprint.push(loader, block, "attn_norm", |loader, _| {
            let attention = Attention::load(loader, block, attention)?;
            *source = source.or(attention.shared_kv(loader));
            Ok(attention)
        })?;
        layer.output_norm = Some(loader.block_norm(block, "post_attention_norm")?);

        let mut layer = match loader.is_routed(block) {
            true => {
                blueprint.push(loader, block, "ffn_norm", |loader, norm| branches(loader, block, norm))?
            }
            false => blueprint.push_ffn(loader, block, "ffn_norm", FFN)?,
        };
        layer.output_norm = Some(loader.block_norm(block, "post_ffw_norm")?);
        if let Some(inputs) = &per_layer_inputs {
            layer = inputs.push_block(&mut blueprint, loader, block)?;
        }
        let scale = format!("blk.{block}.layer_output_scale.weight");
        if loader.has(&scale) {
            layer.stream_scale = Some(loader.floats(&scale, &[1])?.pop().unwrap_or(1.0));
        }
    }
    Ok(blueprint)
}

/// The last blocks have no keys of their own, and use those of the last earlier block with the same kind of attention.
fn span_of(
    loader: &Loader,
    block: usize,
    window: Option<usize>,
    source: Option<SharedKv>,
) -> Result<AttentionSpan> {
    const KEY: &str = "attention.shared_kv_layers";
    let blocks = loader.blocks()?.end;
    let first_sharing = blocks.saturating_sub(loader.keys.optional(KEY)?.unwrap_or(0));
    if block >= first_sharing {
        let lacks = || loader.keys.refuse(KEY, format_args!("leaves block {block} no keys to share"));
        return source.map_or_else(lacks, |source| Ok(AttentionSpan::SharedKv(source)));
    }
    let next_alike =
        (block + 1..blocks).find(|&later| loader.window(later, None).is_ok_and(|other| other == window));
    Ok(match next_alike.is_some_and(|later| later >= first_sharing) {
        true => AttentionSpan::KvSource { window },
        false => AttentionSpan::Dense { window },
    })
}

/// The dense network beside the experts.
fn branches(loader: &mut Loader, block: usize, norm: Option<Norm>) -> Result<Branches<DenseFfn, RoutedFfn>> {
    let width = loader.width;
    let mut weights = loader.floats(&format!("blk.{block}.ffn_gate_inp.scale"), &[width])?;
    weights.iter_mut().for_each(|weight| *weight /= (width as f32).sqrt());
    let config = FfnConfig { router_norm: Some(loader.norm_with(width, weights)?), ..FFN };
    Ok(Branches {
        first: DenseFfn::load(loader, block, "", FFN)?,
        second: RoutedFfn::load(loader, block, norm, config)?,
        second_input_norm: loader.block_norm(block, "pre_ffw_norm_2")?,
        output_norms: [
            loader.block_norm(block, "post_ffw_norm_1")?,
            loader.block_norm(block, "post_ffw_norm_2")?,
        ],
        first_output: loader.scratch(Buffer::Context, width),
    })
}
