//! The messages of a chat, and which of them are dropped when the context is full.

use serde_json::{Value, json};

use crate::error::{Cause, Error, RequestCause, Result};
use crate::session::{PreparedRequest, Preprocessor, Prompt, Request, RequestOptions};

/// One part in so many of the context is kept free for the answer.
const ANSWER_SHARE: usize = 4;
/// The messages of one turn: the user's, and its answer.
const TURN: usize = 2;

/// What turns messages into a prompt, and how long that may be.
pub struct Window<'a> {
    pub preprocessor: &'a Preprocessor,
    pub options: &'a RequestOptions,
    pub context: usize,
}

#[derive(Clone)]
pub struct Conversation {
    system: Option<Value>,
    /// The user's messages and their answers, by turns. The last may have no answer yet.
    messages: Vec<Value>,
}

impl Conversation {
    pub fn new(mut messages: Vec<Value>) -> Self {
        let has_system = messages.first().is_some_and(|first| first["role"] == "system");
        Self { system: has_system.then(|| messages.remove(0)), messages }
    }

    pub fn system(&self) -> Option<&str> {
        self.system.as_ref()?["content"].as_str()
    }

    /// An empty text removes the system message.
    pub fn set_system(&mut self, text: &str) {
        self.system = (!text.is_empty()).then(|| json!({"role": "system", "content": text}));
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.messages.clear();
    }

    pub fn with_message(&self, text: &str) -> Self {
        let mut next = self.clone();
        // A first prompt whose answer was stopped before it began is still here.
        next.messages.truncate(self.messages.len() / TURN * TURN);
        next.messages.push(json!({"role": "user", "content": text}));
        next
    }

    /// The conversation up to the user's last message, if there is one.
    pub fn before_last_answer(&self) -> Option<Self> {
        let last = self.messages.iter().rposition(|message| message["role"] == "user")?;
        Some(Self { system: self.system.clone(), messages: self.messages[..=last].to_vec() })
    }

    pub fn add_answer(&mut self, message: Value) {
        self.messages.push(message);
    }

    /// Drops the oldest turns if the answer would lack room. Returns the request, and how many turns were dropped.
    pub fn fit(&mut self, window: &Window) -> Result<(PreparedRequest, usize)> {
        let limit = window.context - window.options.max_tokens.min(window.context / ANSWER_SHARE);
        let answered = self.messages.len() / TURN;
        if let Ok(request) = self.prepare(window, 0)
            && request.prompt_tokens() <= limit
        {
            return Ok((request, 0));
        }
        // Another error is not mended by dropping turns, and shows when the request is prepared below.
        let exceeds = |dropped: usize, limit: usize| match self.prepare(window, dropped) {
            Ok(request) => request.prompt_tokens() > limit,
            Err(error) => matches!(error, Error::Caused(Cause::Request(RequestCause::PromptTooLong { .. }))),
        };
        // All that remains must be computed again. Going down to half of the context makes that rare, but the last
        // turn stays if there is any room for it.
        let limit_after = |dropped| if dropped + 1 == answered { limit } else { window.context / 2 };
        let dropped =
            Vec::from_iter(0..answered).partition_point(|&dropped| exceeds(dropped, limit_after(dropped)));
        let request = self.prepare(window, dropped)?;
        self.messages.drain(..dropped * TURN);
        Ok((request, dropped))
    }

    fn prepare(&self, window: &Window, dropped_turns: usize) -> Result<PreparedRequest> {
        let messages = self.system.iter().chain(&self.messages[dropped_turns * TURN..]).cloned().collect();
        let request = Request { prompt: Prompt::Chat(messages), options: window.options.clone() };
        window.preprocessor.prepare(request, window.context)
    }
}
