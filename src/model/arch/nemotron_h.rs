//! This architecture is not written yet.

use crate::error::{Result, fail};
use crate::model::{Blueprint, Loader};

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    fail!(Model, "the architecture {:?} is not supported", loader.keys.architecture)
}
