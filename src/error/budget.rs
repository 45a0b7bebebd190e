//! What can go wrong when a model is fitted into memory and placed on devices.

use super::Kind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BudgetCause {}

impl BudgetCause {
    pub fn kind(&self) -> Kind {
        match *self {}
    }
}
