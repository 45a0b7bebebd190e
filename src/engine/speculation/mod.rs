//! Speculative decoding: draft the next tokens, and have the model verify them all in one pass.
//!
//! Each token is chosen from the model's own logits, by the same sampler as without a draft. The draft only decides
//! whether the pass's next row of logits can be used, which it can if the chosen token is the drafted one. So the
//! distribution does not change, and the code that consumes the tokens need not know about drafts.

mod controller;
mod cost_model;
mod drafter;
mod lookup;
#[cfg(test)]
mod tests;

pub use controller::{Controller, PlannedPass};
pub use cost_model::{DraftSeconds, Estimate};
pub use drafter::{DraftSource, Drafter, confident_token};
pub use lookup::Lookup;

/// How many tokens were drafted, and how many of those were accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStats {
    pub drafted: u64,
    pub accepted: u64,
}

impl std::ops::AddAssign for DraftStats {
    fn add_assign(&mut self, more: Self) {
        self.drafted += more.drafted;
        self.accepted += more.accepted;
    }
}
