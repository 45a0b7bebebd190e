//! Remedies for what can go wrong with a model's file, its chat template or its download.

use crate::error::FileCause;

pub fn remedy(cause: &FileCause) -> String {
    match *cause {}
}
