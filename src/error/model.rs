//! What a model can lack for the way in which it is asked to run.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ModelCause {
    #[error("this file has no MTP head that preheat runs")]
    NoMtpHead,
}

impl ModelCause {
    pub fn kind(&self) -> Kind {
        match self {
            Self::NoMtpHead => Kind::Input,
        }
    }
}
