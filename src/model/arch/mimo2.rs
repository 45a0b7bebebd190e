//! MiMo-V2: windowed attention with sinks, and global attention with fewer keys. Values are narrower than keys.

use crate::error::Result;
use crate::model::layers::{AttentionConfig, FfnConfig, RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let global = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES)?);
    let local = blueprint.add_rope(RopeTable::load(loader, RopeStyle::HALVES.for_windows())?);
    for block in loader.blocks_with_draft()? {
        let window = loader.window(block, None)?;
        let attention = AttentionConfig {
            sinks: loader.has(&format!("blk.{block}.attn_sinks.weight")),
            ..AttentionConfig::windowed(window, local, global)
        };
        blueprint.push_attention(loader, block, attention)?;
        blueprint.push_ffn(loader, block, "ffn_norm", FfnConfig::SIGMOID)?;
    }
    Ok(blueprint)
}
