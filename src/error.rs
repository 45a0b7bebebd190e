//! The one error type. Every message names its cause and, where there is one, the remedy.

use std::io;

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
