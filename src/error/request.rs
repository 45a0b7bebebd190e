//! What can go wrong with a prompt, its options, or the run that answers it.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestCause {
    #[error("the text has {tokens} tokens, and the context holds {context}")]
    PromptTooLong { tokens: usize, context: usize },
    /// `parameter` is the name of a field of `Sampling`.
    #[error("{parameter} is {value} but must be {expected}")]
    InvalidSampling { parameter: &'static str, value: String, expected: String },
    /// `schema` says whose schema it is, and `place` is a JSON pointer into it.
    #[error("{schema} is strict, but its `{keyword}` at {place} cannot be enforced")]
    UnenforceableKeyword { schema: String, keyword: String, place: String },
}

impl RequestCause {
    pub fn kind(&self) -> Kind {
        match self {
            Self::PromptTooLong { .. } | Self::InvalidSampling { .. } | Self::UnenforceableKeyword { .. } => {
                Kind::Input
            }
        }
    }
}
