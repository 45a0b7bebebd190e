//! DeepSeek-V2, V3 and R1, Kimi K2 and Mistral Small 4: latent attention, and routed experts beside shared ones.

use crate::backend::Scoring;
use crate::error::Result;
use crate::model::layers::{FfnConfig, LatentAttention, LatentConfig, Reach, Rotary, RotaryStyle};
use crate::model::{Blueprint, Loader};

pub(super) fn add_rotary(blueprint: &mut Blueprint, loader: &mut Loader) -> Result<LatentConfig> {
    let mut rotary = Rotary::load(loader, RotaryStyle::ADJACENT)?;
    rotary.add_temperature(loader)?;
    // With this key, which is a tenth of its strength, YaRN's correction goes to all of a score, and not only to
    // the part that turns.
    let mut sharpening = 1.0;
    if let Some(tenth) = loader.keys.factor("rope.scaling.yarn_log_multiplier")? {
        rotary.magnitude /= rotary.yarn_scale(1.0);
        sharpening = rotary.yarn_scale(10.0 * tenth).powi(2) as f32;
    }
    let turning = blueprint.add_rotary(rotary);
    Ok(LatentConfig { turning, shared_width: turning.angles.width, sharpening })
}

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let latent = add_rotary(&mut blueprint, loader)?;
    for block in loader.blocks()? {
        // Early files of GLM-4.7-Flash do not name their sigmoid, but only such routers have this bias.
        let is_biased = loader.has(&format!("blk.{block}.exp_probs_b.bias"));
        let scoring = if is_biased { Scoring::Sigmoid } else { Scoring::Softmax };
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            LatentAttention::load(loader, block, latent, Reach::Dense(None))
        })?;
        blueprint.push_ffn(
            loader,
            block,
            "ffn_norm",
            FfnConfig { scoring, normalize: false, ..FfnConfig::USUAL },
        )?;
    }
    Ok(blueprint)
}
