//! Remedies for what can go wrong with a GPU, its driver, or what is placed on it.

use crate::error::GpuCause;

pub fn remedy(cause: &GpuCause) -> String {
    match *cause {}
}
