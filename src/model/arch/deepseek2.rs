//! DeepSeek-V2, V3 and R1, Kimi K2 and Mistral Small 4: latent attention, and routed experts beside shared ones.

use crate::backend::Scoring;
use crate::error::Result;
use crate::model::layers::{AttentionSpan, FfnConfig, LatentAttention, LatentConfig, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub(super) fn add_rope(blueprint: &mut Blueprint, loader: &mut Loader) -> Result<LatentConfig> {
    let mut table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    table.add_temperature(loader)?;
    let strength = loader.keys.factor("rope.scaling.yarn_log_multiplier")?.map(|tenth| 10.0 * tenth);
    let score_factor = table.move_correction_to_scores(loader, strength);
    let rope = blueprint.add_rope(table);
    Ok(LatentConfig { rope, rope_width: rope.angles.width, score_factor })
}

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let latent = add_rope(&mut blueprint, loader)?;
    for block in loader.blocks_with_draft()? {
        // Early files of GLM-4.7-Flash do not name their sigmoid, but only such routers have this bias.
        let is_biased = loader.has(&format!("blk.{block}.exp_probs_b.bias"));
        let scoring = if is_biased { Scoring::Sigmoid } else { Scoring::Softmax };
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            LatentAttention::load(loader, block, latent, AttentionSpan::Dense { window: None })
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
