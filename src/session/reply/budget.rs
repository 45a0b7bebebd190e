//! The reasoning budget: after a number of tokens of reasoning, the tokens that end it are forced on the model.

use super::Transcript;

pub struct ReasoningBudget {
    tokens_left: usize,
    /// The user's message and the marker that closes the reasoning. It is never empty.
    ending: Vec<u32>,
    /// How many tokens of the ending have been forced. It is 0 unless the ending is under way.
    forced: usize,
}

impl ReasoningBudget {
    pub fn new(tokens: usize, ending: Vec<u32>) -> Self {
        Self { tokens_left: tokens, ending, forced: 0 }
    }

    pub fn heap_bytes(&self) -> usize {
        self.ending.capacity() * size_of::<u32>()
    }

    /// Counts the reply's next token. If the budget is spent, it returns the token that the model must write.
    pub fn forced_token(&mut self, transcript: &Transcript) -> Option<u32> {
        if self.forced == 0 {
            if !transcript.is_reasoning() {
                return None;
            }
            // The ending must not begin in the middle of a character or of a marker.
            if self.tokens_left > 0 || transcript.is_undecided() {
                self.tokens_left = self.tokens_left.saturating_sub(1);
                return None;
            }
        }
        let token = *self.ending.get(self.forced)?;
        self.forced = (self.forced + 1) % self.ending.len();
        Some(token)
    }
}
