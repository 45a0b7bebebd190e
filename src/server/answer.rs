//! From a request's body to its answer, streamed or whole, in any [`Api`].

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Server;
use super::failure::{Failure, Outcome};
use super::fields::Fields;
use super::job::{Order, Update, Usage, event_bytes};
use super::limits::Held;
use super::question::Question;
use super::worker::{Command, Phase};
use crate::engine::reply::{Event, Finish};

/// What a whole answer takes, while it is written, for a byte of text and for a token with its probability.
const BYTES_PER_BYTE: usize = 4;
const BYTES_PER_LOGPROB: usize = 384;

/// A wire format. A value of it writes one answer.
pub trait Api: Sized + Send + 'static {
    fn read(server: &Arc<Server>, fields: Fields) -> Outcome<(Self, Question)>;
    fn whole(self, answer: Whole, finish: Finish, usage: Usage) -> Response;

    /// A stream's first events, those for a part of the answer, and its last.
    fn open(&mut self, prompt_tokens: usize) -> Vec<sse::Event>;
    fn part(&mut self, event: Event) -> Vec<sse::Event>;
    fn close(&mut self, end: Outcome<(Finish, Usage)>) -> Vec<sse::Event>;
}

/// A token's id and log probability.
pub type Logprob = (u32, f32);

#[derive(Default)]
pub struct Whole {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    /// The chosen token, and the likeliest.
    pub logprobs: Vec<(Logprob, Vec<Logprob>)>,
}

impl Whole {
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Reasoning(text) => self.reasoning += &text,
            Event::Content(text) => self.content += &text,
            Event::ToolCall { name, arguments } => self.calls.push((name, arguments)),
            Event::Logprobs { chosen, best } => self.logprobs.push((chosen, best)),
        }
    }
}

/// Nine letters and digits, which is the only kind of a tool call's id that Mistral's templates take back.
pub fn new_id() -> String {
    const ALPHABET: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let random = RandomState::new().hash_one(());
    (0..9).map(|place| ALPHABET[(random / 62u64.pow(place) % 62) as usize] as char).collect()
}

/// A request that the worker has. Dropping this, as a closed connection does, ends the work on it.
struct Pending {
    updates: UnboundedReceiver<Update>,
    held: Held,
    _place: OwnedSemaphorePermit,
}

impl Pending {
    async fn next(&mut self) -> Result<Event, Outcome<(Finish, Usage)>> {
        match self.updates.recv().await {
            Some(Update::Event(event, _share)) => Ok(event),
            Some(Update::End(end)) => Err(end),
            None => Err(Err(Failure::stopping())),
        }
    }
}

pub async fn answer<A: Api>(State(server): State<Arc<Server>>, body: Body) -> Outcome {
    let (body, held) = server.pools.receive(body).await?;
    let (arrived, place) = (Instant::now(), server.pools.place()?);
    wake(&server).await?;
    let shared = Arc::clone(&server);
    let prepare = move |fields| {
        let (api, question) = A::read(&shared, fields)?;
        Ok((api, question.prepare(&shared)?))
    };
    let (mut api, prepared) = server.pools.prepare(body, prepare).await?;
    let (prompt_tokens, is_streamed) = (prepared.tokens.len(), prepared.is_streamed);
    let (order, updates) = Order::new(&server, prepared, arrived);
    server.commands.send(Command::Run(order)).map_err(|_| Failure::stopping())?;
    let pending = Pending { updates, held, _place: place };
    if !is_streamed {
        return collect(api, pending).await;
    }

    let opening = stream::iter([api.open(prompt_tokens)]);
    let rest = stream::unfold(Some((api, pending)), |state| async {
        let (mut api, mut pending) = state?;
        Some(match pending.next().await {
            Ok(event) => (api.part(event), Some((api, pending))),
            Err(end) => (api.close(end), None),
        })
    });
    let events = opening.chain(rest).flat_map(stream::iter).map(Ok::<_, std::convert::Infallible>);
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(server.config.ping_interval));
    // Without this header, nginx holds the events back.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

async fn collect(api: impl Api, mut pending: Pending) -> Outcome {
    let mut whole = Whole::default();
    loop {
        match pending.next().await {
            Ok(event) => {
                pending.held.grow(match &event {
                    Event::Logprobs { best, .. } => (1 + best.len()) * BYTES_PER_LOGPROB,
                    text => event_bytes(text) * BYTES_PER_BYTE,
                })?;
                whole.add(event);
            }
            Err(end) => return end.map(|(finish, usage)| api.whole(whole, finish, usage)),
        }
    }
}

/// Returns when the model is loaded. During the first load it refuses, so that a balancer tries another server.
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
