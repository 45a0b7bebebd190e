//! Devstral 2 and Ministral 3: Llama's layers, with an attention temperature and a weaker YaRN correction.

use crate::error::Result;
use crate::model::layers::{Rotary, RotaryStyle};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut rotary = Rotary::load(loader, RotaryStyle::ADJACENT)?;
    rotary.add_temperature(loader)?;
    rotary.magnitude /=
        rotary.yarn_scale(loader.keys.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
    super::llama::build_with(loader, rotary)
}
