//! Remedies for what a model can lack for the way in which it is asked to run.

use crate::error::ModelCause;

pub fn remedy(cause: &ModelCause) -> String {
    match cause {
        ModelCause::NoMtpHead => {
            "give the model's mtp-*.gguf with -md or -hfd if it has one, or use --spec-type ngram-mod".into()
        }
        ModelCause::OnlyEmbeds { is_by_design: true } => {
            "use a chat model, or serve this one and ask /v1/embeddings or /v1/rerank".into()
        }
        ModelCause::OnlyEmbeds { is_by_design: false } => "leave out --embeddings and --rerank".into(),
        ModelCause::OnlyGenerates => "use an embedding model, or start this one with --embeddings".into(),
    }
}
