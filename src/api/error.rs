//! The library's error type. It is released, so its variants stay as they are.

use std::io;

use crate::error::{self, Kind};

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
        if let error::Error::Io { action, cause } = error {
            return Self::Io { action, cause };
        }
        let message = error.to_string();
        match kind {
            Kind::Model => Self::Model(message),
            Kind::Input | Kind::System => Self::Input(message),
            Kind::Memory => Self::Memory(message),
            Kind::Gpu => Self::Gpu(message),
            Kind::Hub => Self::Hub(message),
        }
    }
}
