//! Remedies for what can go wrong when a model is fitted into memory and placed on devices.

use crate::error::BudgetCause;

pub fn remedy(cause: &BudgetCause) -> String {
    match *cause {}
}
