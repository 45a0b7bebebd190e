//! What a model writes, as a stream of events and as a whole.

use std::iter::FusedIterator;

use super::Result;
use crate::session::{self, FinishReason, Generation, ToolCall};

/// What the model wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Answer {
    /// The answer itself, without reasoning and tool calls.
    pub content: String,
    /// The reasoning before it, if the model wrote any.
    pub reasoning: String,
    /// The tools that the model called, in order.
    pub tool_calls: Vec<ToolCall>,
    /// The ids of all generated tokens, without the one that ended the turn.
    pub tokens: Vec<u32>,
    /// Why the answer ended.
    pub finish_reason: FinishReason,
    /// Whether the model ended it, and not a limit or a cancellation.
    pub is_complete: bool,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens had been computed for an earlier request.
    pub cached_tokens: usize,
}

/// One step of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A piece of the reasoning.
    Reasoning(String),
    /// A piece of the content.
    Content(String),
    /// A whole tool call.
    ToolCall(ToolCall),
    /// The last event, with all of the answer.
    Done(Answer),
}

/// The events of one answer. The last item is [`Event::Done`] or an error. Dropping the stream cancels the request.
#[must_use = "the model only computes while the stream is iterated"]
pub struct Stream<'a> {
    /// It is `None` once the last item has been returned.
    events: Option<session::Stream<'a>>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(events: session::Stream<'a>) -> Self {
        Self { events: Some(events) }
    }

    /// Runs a new stream to its end, and shows `on_event` each event but the last.
    pub(super) fn finish(self, mut on_event: impl FnMut(Event)) -> Result<Answer> {
        for event in self {
            match event? {
                Event::Done(answer) => return Ok(answer),
                other => on_event(other),
            }
        }
        unreachable!("the last item of a stream is its answer or an error")
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut events = self.events.take()?;
        let event = loop {
            match events.next_event() {
                Ok(Some(session::Event::Reasoning(text))) => break Event::Reasoning(text),
                Ok(Some(session::Event::Content(text))) => break Event::Content(text),
                Ok(Some(session::Event::ToolCall(call))) => break Event::ToolCall(call),
                // The library reports a call only when it is complete, and has no use for the other events.
                Ok(Some(_)) => {}
                Ok(None) => return Some(collect(events).map(Event::Done)),
                Err(error) => return Some(Err(error.into())),
            }
        };
        self.events = Some(events);
        Some(Ok(event))
    }
}

impl FusedIterator for Stream<'_> {}

/// Makes the answer of a request that has ended.
fn collect(events: session::Stream) -> Result<Answer> {
    events.session().engine().save_profile();
    let Generation { reply, tokens, finish, usage, .. } = events.finish()?;
    Ok(Answer {
        content: reply.content,
        reasoning: reply.reasoning,
        tool_calls: reply.tool_calls,
        tokens,
        is_complete: matches!(finish, FinishReason::End | FinishReason::ToolCalls | FinishReason::Stop(_)),
        finish_reason: finish,
        prompt_tokens: usage.prompt_tokens,
        cached_tokens: usage.cached_tokens,
    })
}
