//! MiniMax-M2: Q and K are normalized over all their heads at once, and experts are chosen by a biased sigmoid.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, HeadNorms, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let rope = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let attention = AttentionConfig { norms: HeadNorms::Together, ..AttentionConfig::new(rope) };
    for block in loader.blocks()? {
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::SIGMOID)?;
    }
    Ok(blueprint)
}
