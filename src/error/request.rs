//! What can go wrong with a prompt, its options, or the run that answers it.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestCause {}

impl RequestCause {
    pub fn kind(&self) -> Kind {
        match *self {}
    }
}
