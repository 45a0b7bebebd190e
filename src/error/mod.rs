//! The error type that all modules share.
//!
//! A failure whose remedy is the same for every user, such as downloading a file again, is a message. One whose
//! remedy is a flag, a request's field or a library option is a typed [`Cause`], which says only what went wrong.
//! Each front end adds the remedy in its own terms.

mod budget;
mod file;
mod gpu;
mod host;
mod model;
mod request;

use std::io;

pub use budget::{BudgetCause, Lever};
pub use file::FileCause;
pub use gpu::GpuCause;
pub use host::HostCause;
pub use model::ModelCause;
pub use request::RequestCause;

/// Why something could not be done, sorted by who can mend it.
#[derive(Debug, thiserror::Error)]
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
    /// A failure to which a front end adds the remedy.
    #[error(transparent)]
    Caused(Cause),
}

/// What went wrong, without a remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Budget(#[from] BudgetCause),
    #[error(transparent)]
    File(#[from] FileCause),
    #[error(transparent)]
    Gpu(#[from] GpuCause),
    #[error(transparent)]
    Host(#[from] HostCause),
    #[error(transparent)]
    Model(#[from] ModelCause),
    #[error(transparent)]
    Request(#[from] RequestCause),
}

/// What an error is about. It chooses the library's variant and the server's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    Input,
    Memory,
    Gpu,
    Hub,
    System,
}

impl Error {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Model(_) => Kind::Model,
            Self::Input(_) => Kind::Input,
            Self::Memory(_) => Kind::Memory,
            Self::Gpu(_) => Kind::Gpu,
            Self::Hub(_) => Kind::Hub,
            Self::Io { .. } => Kind::System,
            Self::Caused(Cause::Budget(cause)) => cause.kind(),
            Self::Caused(Cause::File(cause)) => cause.kind(),
            Self::Caused(Cause::Gpu(cause)) => cause.kind(),
            Self::Caused(Cause::Host(cause)) => cause.kind(),
            Self::Caused(Cause::Model(cause)) => cause.kind(),
            Self::Caused(Cause::Request(cause)) => cause.kind(),
        }
    }
}

impl<C: Into<Cause>> From<C> for Error {
    fn from(cause: C) -> Self {
        Self::Caused(cause.into())
    }
}

/// Warns of a cause that does not stop the work. A subscriber can downcast the message to [`Cause`].
pub fn notice(cause: impl Into<Cause>) {
    let cause: Cause = cause.into();
    tracing::warn!(message = &cause as &dyn std::error::Error);
}

/// A result with preheat's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Says what was being done when an I/O call failed.
pub trait IoContext<T> {
    /// `action` completes the sentence "cannot …".
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action(), cause })
    }
}

/// Returns early with an [`Error`] of the given variant and a formatted message.
macro_rules! fail {
    ($variant:ident, $($message:tt)+) => {
        return Err($crate::error::Error::$variant(format!($($message)+)))
    };
}
pub(crate) use fail;
