//! Remedies for what can go wrong with the host's memory, threads or disk.

use crate::error::HostCause;

pub fn remedy(cause: &HostCause) -> String {
    let remedy = match cause {
        HostCause::AsyncReadsUnavailable { .. } => "allow it in the container, or use --io pread",
        HostCause::CannotMap { .. } => "try --no-mmap",
        HostCause::CannotStartThreads { .. } => "lower -t",
        HostCause::FreeMemoryUnknown { .. } => "--ram sets the amount",
    };
    remedy.into()
}
