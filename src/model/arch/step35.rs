//! Step 3.5: windowed and global attention with different numbers of heads, a gate for each head, and a clamped SwiGLU.

use crate::backend::Activation;
use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, OutputGate, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let global =
        blueprint.add_rope(RopeTable::load(loader, RopeStyle { is_halved: true, ..RopeStyle::HALVES })?);
    let local = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES.for_windows())?);
    let ffn = FfnConfig::RAW_SIGMOID;
    for block in loader.blocks_with_draft()? {
        let has = |part: &str| loader.has(&format!("blk.{block}.attn_{part}.weight"));
        let window = loader.window(block, None)?;
        let attention = AttentionConfig {
            norms: if has("q_norm") { HeadNorms::Each } else { HeadNorms::None },
            output_gate: has("gate").then_some(OutputGate::Sigmoid),
            ..AttentionConfig::windowed(window, local, global)
        };
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.with_limits(loader, block, clamped_after_silu)?)?;
    }
    Ok(blueprint)
}

/// The model clamps the SiLU of the gate. That is the same as clamping the gate where its SiLU reaches the limit.
fn clamped_after_silu(limit: f32) -> Activation {
    // That point solves `gate = limit * (1 + exp(-gate))`. Each of Newton's steps doubles the correct digits.
    let step = |gate: f32, _| gate - (gate - limit * (1.0 + (-gate).exp())) / (1.0 + limit * (-gate).exp());
    let gate_limit = if limit.is_finite() { (0..8).fold(limit, step) } else { limit };
    Activation { gate_limit, up_limit: limit, ..Activation::SILU }
}
