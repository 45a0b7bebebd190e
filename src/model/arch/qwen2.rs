//! Qwen2 and 2.5: Llama's layers, with biases in Q, K and V.

use crate::error::Result;
use crate::model::layers::{RopeStyle, RopeTable};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let table = RopeTable::load(loader, RopeStyle::HALVES)?;
    super::llama::build_with(loader, table)
}
