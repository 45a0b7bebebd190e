//! What can go wrong with the host's memory, threads or disk.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum HostCause {}

impl HostCause {
    pub fn kind(&self) -> Kind {
        match *self {}
    }
}
