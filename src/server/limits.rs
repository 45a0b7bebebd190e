//! What requests may take of the server's memory. Each use draws on a pool, and the plan counts the pools.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::failure::{Failure, Outcome, refuse};
use super::fields::Fields;
use crate::os;
use crate::size::{KIB, MIB, Size};

pub const MAX_BODY: Size = Size(8 * MIB);
pub const MAX_CONNECTIONS: usize = 512;
/// A connection's buffer in each direction, and so the limit on a request's headers.
pub const BUFFER_BYTES: usize = 32 * KIB as usize;
/// How far a reader may fall behind its answer, beyond what its connection buffers.
pub const MAX_UNSENT: Size = Size(256 * KIB);
pub const PREPARING_THREADS: usize = 2;
/// For a client to send its headers, to send its body, or to take any of its answer.
pub const PATIENCE: Duration = Duration::from_secs(60);

const MAX_DEPTH: usize = 64;
/// For the bodies of all requests, which stand for their prompts later, and the answers that are not streamed.
const HELD: Size = Size(32 * MIB);
/// For parsing, templates and tokenizing.
const WORK: Size = Size(64 * MIB);
/// What that work takes for a byte of text, a JSON value and an object, with the template's copies of each.
const BYTES_PER_BYTE: usize = 6;
const BYTES_PER_VALUE: usize = 160;
const BYTES_PER_OBJECT: usize = 640;
/// The tokenizer's lists for a byte, if a whole text is one word.
const MERGING_BYTES_PER_BYTE: usize = 48;

pub fn own_bytes(requests: usize) -> u64 {
    HELD.0 + WORK.0 + (MAX_CONNECTIONS * 2 * BUFFER_BYTES) as u64 + requests as u64 * MAX_UNSENT.0
}

pub struct Pools {
    requests: usize,
    places: Arc<Semaphore>,
    held: Arc<Semaphore>,
    work: Arc<Semaphore>,
}

/// A share of [`HELD`].
pub struct Held(OwnedSemaphorePermit);

impl Held {
    pub fn grow(&mut self, bytes: usize) -> Outcome<()> {
        let pool = Arc::clone(self.0.semaphore());
        match pool.try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX)) {
            Ok(more) => {
                self.0.merge(more);
                Ok(())
            }
            Err(_) => Err(Failure::busy(format!(
                "the requests under way and their unstreamed answers fill the limit of {HELD}; try again, or stream"
            ))),
        }
    }
}

impl Pools {
    pub fn new(requests: usize) -> Self {
        let pool = |permits| Arc::new(Semaphore::new(permits));
        Self { requests, places: pool(requests), held: pool(HELD.0 as usize), work: pool(WORK.0 as usize) }
    }

    /// A place among the requests that run or wait.
    pub fn place(&self) -> Outcome<OwnedSemaphorePermit> {
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            let count = self.requests;
            Failure::busy(format!("{count} requests are running or waiting; try again, or raise --queue"))
        })
    }

    pub async fn receive(&self, body: Body) -> Outcome<(Vec<u8>, Held)> {
        let mut chunks = body.into_data_stream();
        let Ok(result) = timeout(PATIENCE, self.collect(&mut chunks)).await else {
            let message = format!("the body did not arrive within {} s", PATIENCE.as_secs());
            return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, message));
        };
        if result.is_err() {
            discard(chunks).await;
        }
        result
    }

    async fn collect(&self, chunks: &mut BodyDataStream) -> Outcome<(Vec<u8>, Held)> {
        let nothing = Arc::clone(&self.held).try_acquire_many_owned(0).map_err(Failure::internal)?;
        let (mut bytes, mut held) = (Vec::new(), Held(nothing));
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|cause| Failure::bad_request(format!("cannot read the body: {cause}")))?;
            if (bytes.len() + chunk.len()) as u64 > MAX_BODY.0 {
                return Err(too_large(format!("the body is larger than the limit of {MAX_BODY}; send less")));
            }
            held.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, held))
    }

    /// Parses a body and works on it, away from the connections and once there is memory for that.
    pub async fn prepare<T: Send + 'static>(
        &self,
        body: Vec<u8>,
        work: impl FnOnce(Fields) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let bytes = work_bytes([&*body])?.max(body.len() * MERGING_BYTES_PER_BYTE).min(WORK.0 as usize);
        let share = Arc::clone(&self.work).acquire_many_owned(bytes as u32).await;
        let task = tokio::task::spawn_blocking(move || {
            let fields = Fields::parse(&body);
            drop(body);
            let result = fields.and_then(work);
            if bytes as u64 > WORK.0 / 8 {
                os::return_freed_memory();
            }
            drop(share);
            result
        });
        task.await.map_err(Failure::internal)?
    }
}

/// A client that is still sending would see its connection reset, and not the refusal.
pub async fn discard(mut chunks: BodyDataStream) {
    _ = timeout(PATIENCE, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
}

pub fn too_large(message: String) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Estimates what JSON takes once it is parsed, without parsing it, and refuses what is too deep or too much.
pub fn work_bytes<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> Outcome<usize> {
    let bytes = texts.into_iter().map(parsed_bytes).sum::<Outcome<usize>>()?;
    if bytes as u64 > WORK.0 {
        return Err(too_large(format!(
            "the JSON has so many values that it would take {} to work on, and the limit is {WORK}; send fewer",
            Size(bytes as u64)
        )));
    }
    Ok(bytes)
}

fn parsed_bytes(json: &[u8]) -> Outcome<usize> {
    let (mut bytes, mut depth, mut in_string) = (json.len() * BYTES_PER_BYTE, 0usize, false);
    let mut rest = json.iter();
    while let Some(byte) = rest.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = rest.next(),
            (b',', false) => bytes += BYTES_PER_VALUE,
            (b'[' | b'{', false) => (bytes, depth) = (bytes + BYTES_PER_OBJECT, depth + 1),
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            refuse!("the JSON nests deeper than the limit of {MAX_DEPTH} levels; flatten it");
        }
    }
    Ok(bytes)
}
