//! Devstral 2 and Ministral 3: Llama's layers, with an attention temperature and a weaker YaRN correction.

use crate::error::Result;
use crate::model::layers::{RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut table = RopeTable::load(loader, RopeStyle::ADJACENT)?;
    table.add_temperature(loader)?;
    table.weaken_correction(loader)?;
    super::llama::build_with(loader, table)
}
