//! What can go wrong with a model's file or its chat template.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Kind;
use crate::size::Size;

/// It is serializable because a chat template may run, and fail, in another process.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum FileCause {
    #[error("there is no file {}", .0.display())]
    NotFound(PathBuf),
    #[error("{} is a Git LFS pointer, not the model", .0.display())]
    GitLfsPointer(PathBuf),
    #[error("{} is a safetensors file, not a GGUF", .0.display())]
    Safetensors(PathBuf),
    #[error("{} is an HTML page, not a model", .0.display())]
    HtmlPage(PathBuf),

    /// This is only ever a warning.
    #[error("the model has no chat template, so ChatML is used")]
    NoTemplate,
    /// This is only ever a warning.
    #[error("the chat template does not show tools to the model")]
    TemplateIgnoresTools,
    #[error("the chat template {name:?} is not Jinja, nor one of the built-in names: {}", .known.join(", "))]
    UnknownTemplateName { name: String, known: Vec<String> },
    #[error("the chat template is larger than the limit of {}", Size(*.limit_bytes))]
    TemplateTooLarge { limit_bytes: u64 },
    /// The template does not compile. The text is the Jinja engine's message.
    #[error("the chat template is not valid: {0}")]
    TemplateSyntax(String),
    /// The template failed while it rendered a chat. The text is the Jinja engine's message.
    #[error("the chat template failed on these messages: {0}")]
    TemplateRuntime(String),
    #[error("the chat template did not finish within {limit_steps} steps")]
    TemplateTooManySteps { limit_steps: u64 },
    #[error("the chat template wrote more than the limit of {}", Size(*.limit_bytes))]
    TemplateOutputTooLarge { limit_bytes: u64 },
    /// The template's process used up its processor time.
    #[error("the chat template did not finish within {limit_seconds} s")]
    TemplateTimedOut { limit_seconds: u64, while_loading: bool },
    /// The template's process died without an answer.
    #[error("the chat template ran out of memory or stack ({exit_status})")]
    TemplateCrashed { exit_status: String, while_loading: bool },
}

impl FileCause {
    /// A template that fails while it is loaded is the model's fault. One that loaded and then fails on a chat
    /// may well render another chat, so that counts as bad input.
    pub fn kind(&self) -> Kind {
        match self {
            Self::GitLfsPointer(_)
            | Self::Safetensors(_)
            | Self::HtmlPage(_)
            | Self::NoTemplate
            | Self::TemplateIgnoresTools
            | Self::TemplateTooLarge { .. }
            | Self::TemplateSyntax(_)
            | Self::TemplateTimedOut { while_loading: true, .. }
            | Self::TemplateCrashed { while_loading: true, .. } => Kind::Model,
            Self::NotFound(_)
            | Self::UnknownTemplateName { .. }
            | Self::TemplateRuntime(_)
            | Self::TemplateTooManySteps { .. }
            | Self::TemplateOutputTooLarge { .. }
            | Self::TemplateTimedOut { while_loading: false, .. }
            | Self::TemplateCrashed { while_loading: false, .. } => Kind::Input,
        }
    }
}
