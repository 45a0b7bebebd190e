//! What can go wrong with a model's file, its chat template or its download.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum FileCause {}

impl FileCause {
    pub fn kind(&self) -> Kind {
        match *self {}
    }
}
