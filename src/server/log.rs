//! The log's line for each request, and the progress of a long prefill. Neither holds any of a request's text.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use super::failure::Failure;
use super::routes::page;
use crate::session::{FinishReason, Progress, Usage};

/// A prefill reports its progress after this many tokens or this much time, whichever comes first.
const PROGRESS_TOKENS: usize = 8192;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// The most characters of a path that are logged.
const MAX_PATH_CHARACTERS: usize = 80;
/// Probes, scrapers and the page ask for these all the time, so they are only logged when verbose.
const POLLED_PATHS: [&str; 4] = ["/health", "/metrics", "/residency", "/props"];

tokio::task_local! {
    static CURRENT: Arc<RequestLog>;
}

/// What is known of one request. Its line is written when both the connection and the inference thread have let go.
pub struct RequestLog {
    number: u64,
    method: Method,
    path: String,
    arrived: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` if the client left before the response began.
    status: Option<StatusCode>,
    /// Why it failed, or how each of its answers ended.
    notes: Vec<String>,
    /// When progress was last reported, with the number of tokens that were done.
    last_progress: (Duration, usize),
}

impl RequestLog {
    /// The log of the request that the calling task is handling.
    pub fn current() -> Arc<Self> {
        CURRENT.get()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn progress(&self, progress: &Progress) {
        let Progress { prompt_tokens, cached_tokens, done_tokens, elapsed } = *progress;
        let computed_tokens = done_tokens - cached_tokens;
        let mut state = self.state();
        let (last_time, last_tokens) = state.last_progress;
        let is_due =
            computed_tokens >= last_tokens + PROGRESS_TOKENS || elapsed >= last_time + PROGRESS_INTERVAL;
        if is_due && done_tokens < prompt_tokens {
            state.last_progress = (elapsed, computed_tokens);
            tracing::info!(
                "request {}: prefill at {done_tokens} of {prompt_tokens} tokens ({}%), {:.1} tokens/s",
                self.number,
                100 * done_tokens / prompt_tokens,
                computed_tokens as f64 / elapsed.as_secs_f64()
            );
        }
    }

    pub fn finished(&self, finish: &FinishReason, usage: &Usage) {
        let mut note = format!(
            "prompt {} tokens ({} cached) at {:.1} tokens/s, generated {} at {:.1} tokens/s",
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.prefill_per_second(),
            usage.generated_tokens,
            usage.decode_per_second()
        );
        if usage.drafts.drafted > 0 {
            _ = write!(note, ", {} of {} drafted accepted", usage.drafts.accepted, usage.drafts.drafted);
        }
        let ending = match finish {
            FinishReason::End => "the end of the turn",
            FinishReason::ToolCalls => "a tool call",
            FinishReason::Stop(_) => "a stop string",
            FinishReason::Length => "the limit on tokens",
            FinishReason::ContextFull => "a full context",
            FinishReason::Cancelled => "cancelling",
        };
        self.state().notes.push(format!("{note}, ended by {ending}"));
    }

    pub fn embedded(&self, inputs: usize, tokens: usize) {
        self.state().notes.push(format!("{inputs} inputs with {tokens} tokens"));
    }

    pub fn failed(&self, failure: &Failure) {
        // The message of a bad request may quote it. All others are the server's own words.
        let note = match failure.lengths() {
            Some((tokens, context)) => {
                format!("the prompt has {tokens} tokens, and the context holds {context}")
            }
            None if failure.status == StatusCode::BAD_REQUEST => "refused; the client was told why".into(),
            None => failure.message.clone(),
        };
        let mut state = self.state();
        if !state.notes.contains(&note) {
            state.notes.push(note);
        }
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let state = self.state();
        let status = state.status.as_ref().map_or("abandoned", StatusCode::as_str);
        let seconds = self.arrived.elapsed().as_secs_f64();
        let mut line =
            format!("request {}: {} {} {status} in {seconds:.2} s", self.number, self.method, self.path);
        for note in &state.notes {
            _ = write!(line, "; {note}");
        }
        let is_routine = POLLED_PATHS.iter().any(|path| self.path.ends_with(path))
            || self.path.contains(page::FOLDER)
            || self.method == Method::OPTIONS;
        if is_routine && !state.status.is_some_and(|status| status.is_client_error()) {
            tracing::debug!("{line}");
        } else {
            tracing::info!("{line}");
        }
    }
}

/// The middleware that gives each request its log.
pub async fn around(request: Request, next: Next) -> Response {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let log = Arc::new(RequestLog {
        number: COUNT.fetch_add(1, Relaxed) + 1,
        method: request.method().clone(),
        // The query is left out, since it may hold a key.
        path: request.uri().path().escape_default().take(MAX_PATH_CHARACTERS).collect(),
        arrived: Instant::now(),
        state: Mutex::default(),
    });
    let response = CURRENT.scope(Arc::clone(&log), next.run(request)).await;
    log.state().status = Some(response.status());
    if let Some(failure) = response.extensions().get::<Failure>() {
        log.failed(failure);
    }
    response
}
