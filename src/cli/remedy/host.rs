//! Remedies for what can go wrong with the host's memory, threads or disk.

use crate::error::HostCause;

pub fn remedy(cause: &HostCause) -> String {
    match *cause {}
}
