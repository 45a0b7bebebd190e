//! BERT and XLM-RoBERTa, and Nomic's BERT, which has RoPE in place of learned positions and may have experts. Attention
//! is bidirectional, and a layer norm follows each layer.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{
    Attention, AttentionConfig, AttentionSpan, DenseFfn, FfnConfig, LayerNorm, Rope, RopeStyle, RopeTable,
    RoutedFfn,
};
use crate::model::{Blueprint, Loader};

const GELU: Activation = Activation::GELU.ungated();

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.embedding.load_positions(loader)?;
    let rope = Rope::none(loader);
    build_with(loader, blueprint, rope)
}

pub fn build_nomic(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    build_with(loader, blueprint, rope)
}

fn build_with(loader: &mut Loader, mut blueprint: Blueprint, rope: Rope) -> Result<Blueprint> {
    blueprint.embedding.load_token_types(loader)?;
    blueprint.push_in_place(loader, 0, |loader| LayerNorm::load(loader, "token_embd_norm"))?;
    let attention = AttentionConfig { span: AttentionSpan::Bidirectional, ..AttentionConfig::new(rope) };
    let ungated = FfnConfig { activation: GELU, is_gated: false, normalize: false, ..FfnConfig::USUAL };
    for block in loader.blocks()? {
        blueprint.push_post_norm(loader, block, "attn_output_norm", |loader| {
            Attention::load(loader, block, attention)
        })?;
        let norm = "layer_output_norm";
        if loader.is_routed(block) {
            blueprint.push_post_norm(loader, block, norm, |loader| {
                RoutedFfn::load(loader, block, None, ungated)
            })?;
        } else {
            let is_gated = loader.has(&format!("blk.{block}.ffn_gate.weight"));
            let config = if is_gated { FfnConfig::USUAL } else { ungated };
            blueprint
                .push_post_norm(loader, block, norm, |loader| DenseFfn::load(loader, block, "", config))?;
        }
    }
    Ok(blueprint)
}
