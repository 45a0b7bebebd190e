//! The wire protocols, one in each file. Each translates its requests into the session's, and the events back.

pub mod anthropic;
mod fields;
pub mod llama_server;
pub mod openai;
mod options;

use std::sync::Arc;

use axum::response::{Response, sse};
pub use fields::Fields;

use super::Server;
use super::failure::Outcome;
use super::limits::too_large;
use crate::session::{Event, FinishReason, ParsedReply, Request, Usage};
use crate::size::{MIB, Size};

/// The limit on a text that is tokenized only to be counted or shown, and so is not bounded by the context.
const MAX_TEXT: Size = Size(2 * MIB);

/// A protocol that generates text. A value of it writes the answer to one request.
pub trait Api: Sized + Send + 'static {
    fn read(server: &Arc<Server>, fields: Fields) -> Outcome<(Self, Request)>;
    /// The answer to a request that is not streamed.
    fn response(self, reply: ParsedReply, finish: FinishReason, usage: Usage) -> Response;

    /// What a stream sends before the model has written anything.
    fn stream_start(&mut self, prompt_tokens: usize) -> Vec<sse::Event>;
    fn stream_event(&mut self, event: Event) -> Vec<sse::Event>;
    fn stream_end(&mut self, end: Outcome<(FinishReason, Usage)>) -> Vec<sse::Event>;
}

fn check_text_size(text: &str) -> Outcome<()> {
    if text.len() as u64 > MAX_TEXT.0 {
        return Err(too_large(format!("the text is larger than this route's limit of {MAX_TEXT}; split it")));
    }
    Ok(())
}
