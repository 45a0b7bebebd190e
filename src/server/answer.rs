//! Takes a request from its body to its answer, streamed or whole, in any [`Api`].

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::Server;
use super::api::{Api, Fields};
use super::failure::{Failure, Outcome};
use super::limits::Reservation;
use super::pool::Share;
use super::updates::{self, Update, event_bytes};
use super::worker::{Command, Phase};
use crate::session::{Event, FinishReason, ParsedReply, Usage};

/// The memory that writing a whole answer as JSON takes: for each byte of text, and for each log probability.
const BYTES_PER_TEXT_BYTE: usize = 4;
const BYTES_PER_LOGPROB: usize = 384;

/// The connection's end of a request that the inference thread has. Dropping it, as a closed connection does, cancels
/// the request.
struct UpdateReceiver {
    channel: UnboundedReceiver<Update>,
    memory: Reservation,
    _queue_place: Share,
}

impl UpdateReceiver {
    /// Waits for the next event, or for the request's end.
    async fn next(&mut self) -> ControlFlow<Outcome<(FinishReason, Usage)>, Event> {
        match self.channel.recv().await {
            Some(Update::Event(event, _permit)) => ControlFlow::Continue(event),
            Some(Update::End(end)) => ControlFlow::Break(end),
            None => ControlFlow::Break(Err(Failure::stopping())),
        }
    }
}

pub async fn answer<A: Api>(State(server): State<Arc<Server>>, body: Body) -> Outcome {
    let (body, mut memory) = server.pools.receive(body).await?;
    let arrived = Instant::now();
    let queue_place = server.pools.queue_place()?;
    server.check_files()?;
    wake(&server).await?;

    let prepare = {
        let server = Arc::clone(&server);
        move |mut fields: Fields| {
            let is_streamed = fields.take("stream")?.unwrap_or(false);
            let (api, request) = A::read(&server, fields)?;
            let context = server.status().context;
            let prepared =
                server.preprocessor.prepare(request, context).map_err(|error| server.refusal(error))?;
            Ok((api, prepared, is_streamed))
        }
    };
    let (api, prepared, is_streamed) = server.pools.prepare(body, prepare).await?;
    memory.grow(prepared.heap_bytes())?;
    let prompt_tokens = prepared.prompt_tokens();
    let (sender, channel) = updates::channel(&server, is_streamed, arrived);
    server.commands.send(Command::Run(Box::new(prepared), sender)).map_err(|_| Failure::stopping())?;

    let receiver = UpdateReceiver { channel, memory, _queue_place: queue_place };
    if is_streamed { Ok(stream(&server, api, receiver, prompt_tokens)) } else { collect(api, receiver).await }
}

fn stream(server: &Server, mut api: impl Api, receiver: UpdateReceiver, prompt_tokens: usize) -> Response {
    let start = stream::iter([api.stream_start(prompt_tokens)]);
    let rest = stream::unfold(Some((api, receiver)), |state| async {
        let (mut api, mut receiver) = state?;
        Some(match receiver.next().await {
            ControlFlow::Continue(event) => (api.stream_event(event), Some((api, receiver))),
            ControlFlow::Break(end) => (api.stream_end(end), None),
        })
    });
    let events = start.chain(rest).flat_map(stream::iter).map(Ok::<_, Infallible>);
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(server.config.ping_interval));
    // Without this header, nginx buffers the events.
    ([("x-accel-buffering", "no")], events).into_response()
}

async fn collect(api: impl Api, mut receiver: UpdateReceiver) -> Outcome {
    let mut reply = ParsedReply::default();
    loop {
        match receiver.next().await {
            ControlFlow::Continue(event) => {
                receiver.memory.grow(match &event {
                    Event::Logprobs { best, .. } => (1 + best.len()) * BYTES_PER_LOGPROB,
                    text => event_bytes(text) * BYTES_PER_TEXT_BYTE,
                })?;
                reply.add(event);
            }
            ControlFlow::Break(end) => {
                let (finish, usage) = end?;
                return Ok(api.response(reply, finish, usage));
            }
        }
    }
}

/// Returns once the model is loaded. During the first load it refuses, so that a load balancer tries another server.
async fn wake(server: &Server) -> Outcome<()> {
    match server.status().phase {
        Phase::Ready => return Ok(()),
        Phase::Loading => {
            return Err(Failure::unavailable("the model is loading; wait until /health gives 200"));
        }
        Phase::Sleeping | Phase::Waking => {}
    }
    let (sender, woken) = oneshot::channel();
    _ = server.commands.send(Command::Wake(sender));
    woken.await.unwrap_or_else(|_| Err(Failure::stopping()))
}
