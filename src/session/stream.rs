//! Answers one request on the caller's thread, which computes a batch whenever it asks for an event and none is ready.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{End, Event, FinishReason, Listener, ParsedReply, PreparedRequest, Session, Usage};
use crate::error::{Result, fail};
use crate::residency::PagerStats;

/// All that there is to say about an answered request.
pub struct Generation {
    pub reply: ParsedReply,
    /// The ids of the reply's tokens, without an end token.
    pub tokens: Vec<u32>,
    pub finish: FinishReason,
    pub usage: Usage,
    pub experts: ExpertUsage,
}

/// Where one request found its experts.
pub struct ExpertUsage {
    /// The share of decode's uses that found the expert in RAM or VRAM. It is 1 if there were none.
    pub decode_hit_rate: f64,
    /// The share of decode's uses that found the expert in VRAM.
    pub decode_vram_hit_rate: f64,
    pub disk_bytes: u64,
    /// For each GPU, how many experts were promoted to it.
    pub promotions: Vec<u64>,
    /// For each GPU, how many uses it served, those of the prefill included.
    pub gpu_uses: Vec<u64>,
}

impl ExpertUsage {
    /// Works it out from the pager's totals at the request's start, after its prefill, and at its end.
    fn new(start: PagerStats, after_prefill: PagerStats, end: PagerStats, gpus: usize) -> Self {
        let per_gpu = |from: &[u64], to: &[u64]| -> Vec<u64> {
            from.iter().zip(to).take(gpus).map(|(from, to)| to - from).collect()
        };
        let uses = end.uses - after_prefill.uses;
        let hits = end.hits - after_prefill.hits;
        let vram_hits: u64 = per_gpu(&after_prefill.vram.uses, &end.vram.uses).iter().sum();
        Self {
            decode_hit_rate: if uses == 0 { 1.0 } else { hits as f64 / uses as f64 },
            decode_vram_hit_rate: vram_hits as f64 / uses.max(1) as f64,
            disk_bytes: end.disk_bytes - start.disk_bytes,
            promotions: per_gpu(&start.vram.promotions, &end.vram.promotions),
            gpu_uses: per_gpu(&start.vram.uses, &end.vram.uses),
        }
    }
}

/// What the request's listener has received, and the stream has yet to take.
#[derive(Default)]
struct Inbox {
    events: VecDeque<Event>,
    tokens: Vec<u32>,
    has_first_token: bool,
    end: Option<Result<(FinishReason, Usage)>>,
}

fn lock(inbox: &Mutex<Inbox>) -> MutexGuard<'_, Inbox> {
    inbox.lock().unwrap_or_else(PoisonError::into_inner)
}

struct StreamListener {
    inbox: Arc<Mutex<Inbox>>,
    cancelled: Arc<AtomicBool>,
}

impl Listener for StreamListener {
    fn is_cancelled(&self) -> bool {
        let is_stream_dropped = Arc::strong_count(&self.inbox) == 1;
        is_stream_dropped || self.cancelled.load(Ordering::Relaxed)
    }

    fn token(&mut self, token: Option<u32>) {
        let mut inbox = lock(&self.inbox);
        inbox.tokens.extend(token);
        inbox.has_first_token = true;
    }

    fn event(&mut self, event: Event) {
        lock(&self.inbox).events.push_back(event);
    }

    fn end(self: Box<Self>, end: End) {
        lock(&self.inbox).end = match end {
            End::Finished(finish, usage) => Some(Ok((finish, usage))),
            End::Refused(error) | End::Failed(error) => Some(Err(error)),
            // The stream gets this error from `Session::step`.
            End::BatchFailed(_) => None,
        };
    }
}

/// The events of one request. Dropping the stream cancels the request.
pub struct Stream<'a> {
    session: &'a mut Session,
    inbox: Arc<Mutex<Inbox>>,
    reply: ParsedReply,
    /// The prompt's tokens, if the engine records a trace.
    traced_prompt: Option<Vec<u32>>,
    at_start: PagerStats,
    after_prefill: Option<PagerStats>,
}

impl Session {
    /// Starts a request whose events the caller takes one by one. Any thread may set `cancelled`, which ends the
    /// request before its next batch.
    pub fn stream(&mut self, prepared: PreparedRequest, cancelled: Arc<AtomicBool>) -> Stream<'_> {
        let inbox = Arc::default();
        let traced_prompt = self.engine.trace().map(|_| prepared.tokens.clone());
        self.submit(prepared, Box::new(StreamListener { inbox: Arc::clone(&inbox), cancelled }));
        let at_start = self.engine.pager_stats();
        Stream {
            session: self,
            inbox,
            reply: ParsedReply::default(),
            traced_prompt,
            at_start,
            after_prefill: None,
        }
    }
}

impl Stream<'_> {
    pub fn session(&self) -> &Session {
        self.session
    }

    /// Computes until there is an event, and returns it. It returns `None` once the request has ended.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        loop {
            let mut inbox = lock(&self.inbox);
            if inbox.has_first_token && self.after_prefill.is_none() {
                self.after_prefill = Some(self.session.engine.pager_stats());
            }
            if let Some(event) = inbox.events.pop_front() {
                self.reply.add(event.clone());
                return Ok(Some(event));
            }
            drop(inbox);
            if self.session.is_idle() {
                return Ok(None);
            }
            self.session.step()?;
        }
    }

    /// Computes the rest of the reply, and returns all of it, or the error that ended it.
    pub fn finish(mut self) -> Result<Generation> {
        while self.next_event()?.is_some() {}
        let Inbox { tokens, end, .. } = std::mem::take(&mut *lock(&self.inbox));
        let Some(end) = end else { fail!(Model, "the request was lost when an earlier batch failed") };
        let (finish, usage) = end?;
        if let Some(prompt) = self.traced_prompt {
            self.session.traced_tokens = [prompt.as_slice(), &tokens].concat();
        }
        let engine = &self.session.engine;
        let at_end = engine.pager_stats();
        let gpus = engine.plan().price.gpus.len();
        let experts = ExpertUsage::new(self.at_start, self.after_prefill.unwrap_or(at_end), at_end, gpus);
        Ok(Generation { reply: self.reply, tokens, finish, usage, experts })
    }
}
