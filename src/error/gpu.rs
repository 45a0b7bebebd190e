//! What can go wrong with a GPU, its driver, or what is placed on it.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum GpuCause {}

impl GpuCause {
    pub fn kind(&self) -> Kind {
        match *self {}
    }
}
