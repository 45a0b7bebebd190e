//! The library's error type. It is released, so its variants stay as they are.

use std::io;
use std::sync::Arc;

use crate::error::{self, BudgetCause, Cause, FileCause, GpuCause, HostCause, Kind, RequestCause};
use crate::size::MIB;

/// Why something could not be done, sorted by who can mend it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model file is damaged, or needs something that preheat does not implement.
    #[error("{0}")]
    Model(String),
    /// A prompt, a setting or another input from the user cannot be used.
    #[error("{0}")]
    Input(String),
    /// What was asked for does not fit in memory.
    #[error("{0}")]
    Memory(String),
    /// A GPU, its driver or its compiler failed.
    #[error("{0}")]
    Gpu(String),
    /// The model hub could not be reached, or refused.
    #[error("{0}")]
    Hub(String),
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done, as in "read /models/a.gguf".
        action: String,
        /// The system's answer.
        cause: io::Error,
    },
}

/// A result with preheat's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<error::Error> for Error {
    fn from(error: error::Error) -> Self {
        let kind = error.kind();
        let message = match error {
            error::Error::Io { action, cause } => return Self::Io { action, cause },
            error::Error::Caused(Cause::Host(HostCause::CannotMap { path, cause })) => {
                let cause = Arc::try_unwrap(cause).unwrap_or_else(|shared| shared.kind().into());
                return Self::Io { action: format!("map {}", path.display()), cause };
            }
            error::Error::Caused(cause) => match remedy(&cause) {
                Some(remedy) => format!("{cause}; {remedy}"),
                None => cause.to_string(),
            },
            other => other.to_string(),
        };
        match kind {
            Kind::Model => Self::Model(message),
            Kind::Input | Kind::System => Self::Input(message),
            Kind::Memory => Self::Memory(message),
            Kind::Gpu => Self::Gpu(message),
            Kind::Hub => Self::Hub(message),
        }
    }
}

/// What an embedder can do about a cause, in the library's terms. Some causes come only from the command's flags, and
/// some say all that there is to say.
fn remedy(cause: &Cause) -> Option<String> {
    match cause {
        Cause::Budget(cause) => budget_remedy(cause),
        Cause::File(cause) => file_remedy(cause).map(String::from),
        Cause::Gpu(GpuCause::DriverCall { is_out_of_memory: true, .. }) => {
            Some("free some of its memory, or set Options::cpu_only".into())
        }
        Cause::Gpu(_) => Some("set Options::cpu_only to do without the GPUs".into()),
        Cause::Host(HostCause::CannotStartThreads { .. }) => Some("lower Options::threads".into()),
        Cause::Request(RequestCause::PromptTooLong { .. }) => {
            Some("shorten it, or raise Options::context".into())
        }
        Cause::Host(_) | Cause::Model(_) | Cause::Request(_) => None,
    }
}

fn budget_remedy(cause: &BudgetCause) -> Option<String> {
    Some(match cause {
        BudgetCause::AllocationRefused { .. } => "lower Options::ram_bytes or Options::context".into(),
        BudgetCause::DoesNotFit { needed_bytes, fitting_context, .. } => {
            let more_ram = format!(
                "Options::ram_bytes of {} on a machine that has it",
                needed_bytes.next_multiple_of(MIB)
            );
            match fitting_context {
                Some(context) => {
                    format!("it would fit with Options::context of {context}, or with {more_ram}")
                }
                None => format!("it would fit with {more_ram}"),
            }
        }
        BudgetCause::TakenByOtherModels { .. } => "load it again, or drop another Model first".into(),
        BudgetCause::RamCapTooHigh { .. } => "lower Options::ram_bytes, or leave it unset".into(),
        BudgetCause::ExpertCapTooLow { smallest_bytes, .. } => {
            format!("raise Options::expert_ram_bytes to at least {smallest_bytes}")
        }
        BudgetCause::ContextOutOfRange { .. } => "set Options::context".into(),
        BudgetCause::ExpertsGiveNan { .. } => "download the model again".into(),
        _ => return None,
    })
}

fn file_remedy(cause: &FileCause) -> Option<&'static str> {
    Some(match cause {
        FileCause::NotFound(_) => "check the path",
        FileCause::GitLfsPointer(_) => "run `git lfs pull`",
        FileCause::Safetensors(_) => "convert it to GGUF",
        FileCause::HtmlPage(_) => "download from the file's /resolve/ link",
        FileCause::TemplateRuntime(_) => "check them and the tools, or set Options::chat_template",
        FileCause::TemplateTooManySteps { .. } | FileCause::TemplateOutputTooLarge { .. } => {
            "shorten the chat, or set Options::chat_template"
        }
        FileCause::UnknownTemplateName { .. }
        | FileCause::TemplateTooLarge { .. }
        | FileCause::TemplateSyntax(_)
        | FileCause::TemplateTimedOut { .. }
        | FileCause::TemplateCrashed { .. } => "set Options::chat_template to another",
        _ => return None,
    })
}
