//! A request on the inference thread. It never waits for its reader: one that falls too far behind is cut off.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Server;
use super::failure::{Failure, Outcome};
use super::limits::MAX_UNSENT;
use super::question::Prepared;
use crate::engine::batching::{Client, Ending, Request};
use crate::engine::reply::{Event, Finish, Next, Reply};
use crate::engine::speculation::Drafts;
use crate::error::Error;

/// What an event takes in the channel, apart from its text.
const EVENT_BYTES: usize = 128;

pub enum Update {
    /// With its share of what may be unsent.
    Event(Event, Option<OwnedSemaphorePermit>),
    End(Outcome<(Finish, Usage)>),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of them that were not computed again.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    drafts: Drafts,
    prefill: Duration,
    decode: Duration,
}

impl Usage {
    /// llama-server's `timings`. The first token is the prefill's work, so decode's speed is that of the others.
    pub fn timings(&self) -> Value {
        let mut timings = json!({ "cache_n": self.cached_tokens });
        let computed = self.prompt_tokens - self.cached_tokens;
        for (name, count, timed, time) in [
            ("prompt", computed, computed, self.prefill),
            ("predicted", self.generated_tokens, self.generated_tokens.saturating_sub(1), self.decode),
        ] {
            let seconds = time.as_secs_f64();
            timings[format!("{name}_n")] = count.into();
            timings[format!("{name}_ms")] = (1e3 * seconds).into();
            timings[format!("{name}_per_token_ms")] = (1e3 * seconds / timed.max(1) as f64).into();
            timings[format!("{name}_per_second")] = (timed as f64 / seconds.max(1e-9)).into();
        }
        if self.drafts.drafted > 0 {
            timings["draft_n"] = self.drafts.drafted.into();
            timings["draft_n_accepted"] = self.drafts.accepted.into();
        }
        timings
    }
}

pub struct Job {
    server: Arc<Server>,
    reply: Reply,
    events: Vec<Event>,
    updates: UnboundedSender<Update>,
    unsent: Arc<Semaphore>,
    verdict: Option<Outcome<Finish>>,
    usage: Usage,
    arrived: Instant,
    started: Instant,
    last_token: Option<Instant>,
}

/// A job that the scheduler does not have yet.
pub struct Order {
    tokens: Vec<u32>,
    marks: Vec<usize>,
    job: Box<Job>,
}

impl Order {
    pub fn new(
        server: &Arc<Server>,
        prepared: Prepared,
        arrived: Instant,
    ) -> (Self, UnboundedReceiver<Update>) {
        let (Prepared { tokens, marks, reply, is_streamed }, (updates, receiver)) =
            (prepared, unbounded_channel());
        // An answer that is not streamed is read at once, into a pool of its own.
        let unsent_bytes = if is_streamed { MAX_UNSENT.0 as usize } else { Semaphore::MAX_PERMITS };
        let job = Job {
            server: Arc::clone(server),
            reply,
            events: Vec::new(),
            updates,
            unsent: Arc::new(Semaphore::new(unsent_bytes)),
            verdict: None,
            usage: Usage { prompt_tokens: tokens.len(), ..Usage::default() },
            arrived,
            started: arrived,
            last_token: None,
        };
        (Self { tokens, marks, job: Box::new(job) }, receiver)
    }

    /// `None` if it is too long after all: a plan made on waking may have a shorter context.
    pub fn into_request(self, context: usize) -> Option<Request> {
        if let Err(failure) = Failure::check_length(self.tokens.len(), context) {
            self.refuse(failure);
            return None;
        }
        let (Self { tokens, marks, job }, most_reused) = (self, usize::MAX);
        Some(Request { prompt: tokens, marks, most_reused, is_seeded: job.reply.is_seeded(), client: job })
    }

    pub fn refuse(self, failure: Failure) {
        _ = self.job.updates.send(Update::End(Err(failure)));
    }
}

/// The bytes that an event keeps on the heap.
pub fn event_bytes(event: &Event) -> usize {
    match event {
        Event::Reasoning(text) | Event::Content(text) => text.len(),
        Event::ToolCall { name, arguments } => name.len() + arguments.len(),
        Event::Logprobs { best, .. } => size_of_val(&**best),
    }
}

impl Job {
    fn send_events(&mut self) {
        for event in self.events.drain(..) {
            // A tool call comes whole, and a large one is not the reader's fault.
            let bytes = (EVENT_BYTES + event_bytes(&event)).min(MAX_UNSENT.0 as usize / 4);
            let share = Arc::clone(&self.unsent).try_acquire_many_owned(bytes as u32).ok();
            if share.is_none() {
                let message =
                    format!("the client fell more than {MAX_UNSENT} behind the answer; read faster");
                self.verdict.get_or_insert(Err(Failure::busy(message)));
            }
            _ = self.updates.send(Update::Event(event, share));
        }
    }

    fn note_token(&mut self) {
        let (now, metrics) = (Instant::now(), &self.server.metrics);
        metrics.generated_tokens.inc();
        match self.last_token.replace(now) {
            Some(before) => {
                self.usage.decode += now - before;
                metrics.token_seconds.observe((now - before).as_secs_f64());
            }
            None => {
                self.usage.prefill = now - self.started;
                metrics.first_token_seconds.observe((now - self.arrived).as_secs_f64());
            }
        }
    }
}

impl Client for Job {
    fn is_present(&self) -> bool {
        !self.updates.is_closed()
    }

    fn start(&mut self, reused_tokens: usize) {
        (self.started, self.usage.cached_tokens) = (Instant::now(), reused_tokens);
        self.server.metrics.queue_seconds.observe(self.arrived.elapsed().as_secs_f64());
    }

    fn tokens_left(&self) -> usize {
        self.reply.tokens_left()
    }

    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        let mut token = None;
        match self.reply.advance(logits, &mut self.events) {
            Ok(Next::Token(next)) => token = Some(next),
            Ok(Next::End(finish)) => self.verdict = Some(Ok(finish)),
            Err(Error::Input(why)) => self.verdict = Some(Err(Failure::bad_request(why))),
            Err(error) => self.verdict = Some(Err(Failure::internal(error))),
        }
        self.note_token();
        self.send_events();
        token.filter(|_| self.verdict.is_none())
    }

    fn verified(&mut self, drafts: Drafts) {
        self.usage.drafts += drafts;
    }

    fn end(mut self: Box<Self>, ending: Ending) {
        match ending {
            Ending::Left => {
                self.server.metrics.abandoned_requests.inc();
                return;
            }
            Ending::Done => {}
            Ending::Failed(error) => self.verdict = Some(Err(Failure::internal(error))),
            Ending::ContextFull => {
                self.verdict = Some(Ok(Finish::Length));
                self.reply.cut_short(&mut self.events);
                self.send_events();
            }
        }
        let usage = Usage { generated_tokens: self.reply.tokens(), ..self.usage };
        let verdict = self.verdict.expect("a job that wants no more tokens knows why");
        tracing::debug!("answered with {verdict:?}: {usage:?}");
        self.server.metrics.request_seconds.observe(self.arrived.elapsed().as_secs_f64());
        self.server.status().last_usage = Some(usage);
        _ = self.updates.send(Update::End(verdict.map(|finish| (finish, usage))));
    }
}
