//! Remedies for what a model can lack for the way in which it is asked to run.

use crate::error::ModelCause;

pub fn remedy(cause: &ModelCause) -> String {
    match cause {
        ModelCause::NoMtpHead => {
            "use a qwen35, qwen35moe or glm4moe file with its nextn block, or --spec-type ngram-mod".into()
        }
    }
}
