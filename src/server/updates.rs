//! Carries a request's events from the inference thread to its connection, and records its metrics on the way.
//!
//! The inference thread never waits for a connection. If a client falls too far behind, its request is ended.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Server;
use super::failure::{Failure, Outcome};
use super::limits::MAX_UNSENT;
use crate::session::{End, Event, FinishReason, Listener, Usage};

/// The memory that an event takes in the channel, apart from its text.
const EVENT_BYTES: usize = 128;

pub enum Update {
    /// The permit is the event's share of [`MAX_UNSENT`], which is returned when the connection takes the event.
    Event(Event, Option<OwnedSemaphorePermit>),
    End(Outcome<(FinishReason, Usage)>),
}

/// The inference thread's end of the channel.
pub struct UpdateSender {
    server: Arc<Server>,
    channel: UnboundedSender<Update>,
    unsent_bytes: Arc<Semaphore>,
    has_fallen_behind: bool,
    arrived: Instant,
    last_token: Option<Instant>,
}

/// Makes the channel for a request that `arrived` at that time. Dropping the receiver cancels the request.
pub fn channel(
    server: &Arc<Server>,
    is_streamed: bool,
    arrived: Instant,
) -> (UpdateSender, UnboundedReceiver<Update>) {
    let (channel, receiver) = unbounded_channel();
    // The events of an answer that is not streamed are collected at once, and count against another limit.
    let limit = if is_streamed { MAX_UNSENT.0 as usize } else { Semaphore::MAX_PERMITS };
    let sender = UpdateSender {
        server: Arc::clone(server),
        channel,
        unsent_bytes: Arc::new(Semaphore::new(limit)),
        has_fallen_behind: false,
        arrived,
        last_token: None,
    };
    (sender, receiver)
}

/// The bytes that an event keeps on the heap.
pub fn event_bytes(event: &Event) -> usize {
    match event {
        Event::Reasoning(text) | Event::Content(text) | Event::ToolCallArguments(text) => text.len(),
        Event::ToolCallStart { id, name } => id.len() + name.len(),
        Event::Progress(_) => 0,
        Event::ToolCall(call) => call.id.len() + call.name.len() + call.arguments.len(),
        Event::Logprobs { best, .. } => size_of_val(&**best),
    }
}

impl UpdateSender {
    pub fn fail(self, failure: Failure) {
        _ = self.channel.send(Update::End(Err(failure)));
    }
}

impl Listener for UpdateSender {
    fn is_cancelled(&self) -> bool {
        self.has_fallen_behind || self.channel.is_closed()
    }

    fn start(&mut self) {
        self.server.metrics.queue_seconds.observe(self.arrived.elapsed().as_secs_f64());
    }

    fn token(&mut self, _: Option<u32>) {
        let now = Instant::now();
        let metrics = &self.server.metrics;
        metrics.generated_tokens.inc();
        match self.last_token.replace(now) {
            Some(before) => metrics.token_seconds.observe((now - before).as_secs_f64()),
            None => metrics.first_token_seconds.observe((now - self.arrived).as_secs_f64()),
        }
    }

    fn event(&mut self, event: Event) {
        // A tool call arrives whole, so its size is capped here: a large one does not show that the client is slow.
        let bytes = (EVENT_BYTES + event_bytes(&event)).min(MAX_UNSENT.0 as usize / 4);
        let permit = Arc::clone(&self.unsent_bytes).try_acquire_many_owned(bytes as u32).ok();
        self.has_fallen_behind |= permit.is_none();
        _ = self.channel.send(Update::Event(event, permit));
    }

    fn end(self: Box<Self>, end: End) {
        let server = &self.server;
        if let End::Finished(FinishReason::Cancelled, _) = end
            && !self.has_fallen_behind
        {
            server.metrics.abandoned_requests.inc();
            return;
        }
        if let End::Finished(_, usage) = end {
            server.status().last_usage = Some(usage);
        }
        let outcome = match end {
            End::Finished(FinishReason::Cancelled, _) => Err(Failure::busy(format!(
                "the client fell more than {MAX_UNSENT} behind the answer; read faster"
            ))),
            End::Finished(finish, usage) => Ok((finish, usage)),
            End::Refused(error) => Err(server.refusal(error)),
            End::Failed(error) => Err(Failure::internal(server.explain(&error))),
            End::BatchFailed(error) => Err(Failure::internal(server.explain(error))),
        };
        tracing::debug!("answered with {outcome:?}");
        server.metrics.request_seconds.observe(self.arrived.elapsed().as_secs_f64());
        _ = self.channel.send(Update::End(outcome));
    }
}
