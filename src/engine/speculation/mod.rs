//! Speculative decoding: guess the next tokens, and have the model check them all in one pass.
//!
//! Each token is chosen from the model's own logits, by the same sampler as without a draft. The draft only decides
//! whether the pass's next row of logits is of use: it is if the token chosen is the one that was guessed. So no
//! distribution changes, and whatever follows the tokens needs to know nothing of drafts.

mod controller;
mod guesser;
mod lookup;
mod prices;
#[cfg(test)]
mod tests;

pub use controller::{Controller, Outlook};
pub use guesser::{Guesser, Origin, likeliest};
pub use lookup::Lookup;
pub use prices::Estimate;

/// Tokens that were drafted, and those of them that were right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafts {
    pub drafted: u64,
    pub accepted: u64,
}

impl std::ops::AddAssign for Drafts {
    fn add_assign(&mut self, more: Self) {
        self.drafted += more.drafted;
        self.accepted += more.accepted;
    }
}
