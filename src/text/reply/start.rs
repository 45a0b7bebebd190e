//! Finds the channel in which a prompt ends, and in which the reply therefore begins.

use super::formats::{Format, channel};

/// The state of the assistant's turn where the prompt ends and the reply begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The prompt has not opened a reasoning block, and the model may.
    Possible,
    /// The prompt ends with the opening marker, so the reply begins with reasoning.
    Open,
    /// The prompt ends in the middle of reasoning.
    Reasoning,
    /// The prompt ends with the closing marker, as it does when a template turns thinking off.
    Over,
    /// The prompt ends in the middle of content.
    Answering,
}

impl Format {
    /// Whether a chat template has this format's markers for reasoning.
    pub fn is_reasoning_in(&self, template_source: &str) -> bool {
        self.always_has_reasoning || self.thinking.iter().any(|marker| template_source.contains(marker))
    }

    /// The state in which a prompt without a prefill leaves the turn.
    pub fn thinking_after(&self, prompt: &str) -> Thinking {
        let [open, close] = self.thinking;
        let prompt = prompt.trim_end();
        if prompt.ends_with(open) {
            Thinking::Open
        } else if prompt.ends_with(self.after_reasoning.unwrap_or(close)) {
            Thinking::Over
        } else if self.has_channels && prompt.ends_with(channel::FINAL) {
            Thinking::Answering
        } else {
            Thinking::Possible
        }
    }

    /// The state of the turn after a prompt and a prefill that follows it, and the content that the prefill has.
    pub fn after_prefill<'a>(&self, prompt: &str, prefill: &'a str) -> (Thinking, &'a str) {
        let [open, close] = self.thinking;
        let mut state = self.thinking_after(prompt);
        let mut rest = prefill.trim_start();
        while !rest.is_empty() {
            let after = |marker: &str| rest.strip_prefix(marker).map(str::trim_start);
            (state, rest) = if let Some(rest) = after(open) {
                (Thinking::Open, rest)
            } else if let Some(rest) = after(close) {
                (Thinking::Over, rest)
            } else if state == Thinking::Open {
                let Some(at) = rest.find(close) else { return (Thinking::Reasoning, "") };
                (state, &rest[at..])
            } else if let Some(rest) = after(channel::START).filter(|_| self.has_channels) {
                (Thinking::Possible, rest)
            } else {
                let mut starts = self.content_wrappers.iter().chain([&channel::FINAL]);
                return (Thinking::Answering, starts.find_map(|start| after(start)).unwrap_or(rest));
            };
        }
        (state, "")
    }

    /// The text that ends the reasoning, to be forced on a model that has used up its reasoning budget.
    pub fn end_of_thinking(&self, may_call: bool) -> String {
        let [_, close] = self.thinking;
        let mut text = [close, self.after_reasoning.unwrap_or_default()].concat();
        if self.has_channels {
            text += channel::START;
            // If there are tools, the model must be free to choose the channel of its next message.
            if !may_call {
                text += channel::FINAL;
            }
        }
        text
    }
}
