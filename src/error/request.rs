//! What can go wrong with a prompt, its options, or the run that answers it.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestCause {
    #[error("the text has {tokens} tokens, and the context holds {context}")]
    PromptTooLong { tokens: usize, context: usize },
    /// `parameter` is the name of a field of `Sampling`.
    #[error("{parameter} is {value} but must be {expected}")]
    InvalidSampling { parameter: &'static str, value: String, expected: String },
}

impl RequestCause {
    pub fn kind(&self) -> Kind {
        match self {
            Self::PromptTooLong { .. } | Self::InvalidSampling { .. } => Kind::Input,
        }
    }
}
