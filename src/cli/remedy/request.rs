//! Remedies for what can go wrong with a prompt, its options, or the run that answers it.

use crate::error::RequestCause;

pub fn remedy(cause: &RequestCause) -> String {
    match cause {
        RequestCause::PromptTooLong { .. } => "shorten it, or raise -c".into(),
        RequestCause::UnenforceableKeyword { .. } => "remove that, or drop `strict`".into(),
        RequestCause::InvalidSampling { parameter: "temperature", .. } => "change --temp".into(),
        RequestCause::InvalidSampling { parameter: "dry_sequence_breakers", .. } => {
            "give --dry-sequence-breaker less often".into()
        }
        RequestCause::InvalidSampling { parameter, .. } => {
            format!("change --{}", parameter.replace('_', "-"))
        }
    }
}
