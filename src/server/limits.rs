//! What requests may take of the server's memory. Each use draws on a pool, and the plan counts the pools.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::api::Fields;
use super::failure::{Failure, Outcome, refuse};
use crate::os;
use crate::size::{KIB, MIB, Size};

pub const MAX_BODY: Size = Size(8 * MIB);
pub const MAX_CONNECTIONS: usize = 512;
/// A connection's buffer in each direction, and so the limit on a request's headers.
pub const BUFFER_BYTES: usize = 32 * KIB as usize;
/// How far a reader may fall behind its answer, beyond what its connection buffers.
pub const MAX_UNSENT: Size = Size(256 * KIB);
pub const PREPARING_THREADS: usize = 2;
/// How long a client may take to send its headers, to send its body, or to read any more of its answer.
pub const PATIENCE: Duration = Duration::from_secs(60);

const MAX_DEPTH: usize = 64;
/// The memory for the bodies of all requests, and for the answers that are not streamed. A request keeps its body's
/// share until it ends, to account for its prompt.
const BODY_POOL: Size = Size(32 * MIB);
/// The memory for parsing JSON, rendering templates and tokenizing.
const WORK_POOL: Size = Size(64 * MIB);
/// What that work takes for each byte of text, each JSON value and each object, including the template's copies.
const BYTES_PER_TEXT_BYTE: usize = 6;
const BYTES_PER_VALUE: usize = 160;
const BYTES_PER_OBJECT: usize = 640;
/// What the tokenizer takes for each byte in the worst case, which is a text that is all one word.
const MERGING_BYTES_PER_BYTE: usize = 48;

/// The most memory that the server takes.
pub fn own_bytes(_budget_bytes: u64) -> u64 {
    BODY_POOL.0 + WORK_POOL.0 + (MAX_CONNECTIONS * 2 * BUFFER_BYTES) as u64 + 68 * MAX_UNSENT.0
}

pub struct Pools {
    requests: usize,
    queue_places: Arc<Semaphore>,
    bodies: Arc<Semaphore>,
    work: Arc<Semaphore>,
}

/// A share of [`BODY_POOL`].
pub struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    pub fn grow(&mut self, bytes: usize) -> Outcome<()> {
        let pool = Arc::clone(self.0.semaphore());
        match pool.try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX)) {
            Ok(more) => {
                self.0.merge(more);
                Ok(())
            }
            Err(_) => Err(Failure::busy(format!(
                "the requests under way and their unstreamed answers fill the limit of {BODY_POOL}; try again, or stream"
            ))),
        }
    }
}

impl Pools {
    pub fn new(requests: usize) -> Self {
        let pool = |permits| Arc::new(Semaphore::new(permits));
        Self {
            requests,
            queue_places: pool(requests),
            bodies: pool(BODY_POOL.0 as usize),
            work: pool(WORK_POOL.0 as usize),
        }
    }

    /// Takes one of the places for requests that run or wait, or refuses if all are taken.
    pub fn queue_place(&self) -> Outcome<OwnedSemaphorePermit> {
        Arc::clone(&self.queue_places).try_acquire_owned().map_err(|_| {
            let count = self.requests;
            Failure::busy(format!("{count} requests are running or waiting; try again, or raise --queue"))
        })
    }

    pub async fn receive(&self, body: Body) -> Outcome<(Vec<u8>, Reservation)> {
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

    async fn collect(&self, chunks: &mut BodyDataStream) -> Outcome<(Vec<u8>, Reservation)> {
        let nothing = Arc::clone(&self.bodies).try_acquire_many_owned(0).map_err(Failure::internal)?;
        let mut reservation = Reservation(nothing);
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|cause| Failure::bad_request(format!("cannot read the body: {cause}")))?;
            if (bytes.len() + chunk.len()) as u64 > MAX_BODY.0 {
                return Err(too_large(format!("the body is larger than the limit of {MAX_BODY}; send less")));
            }
            reservation.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, reservation))
    }

    /// Waits until the work pool has room, and then parses a body and calls `work` on one of the preparing threads.
    pub async fn prepare<T: Send + 'static>(
        &self,
        body: Vec<u8>,
        work: impl FnOnce(Fields) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let bytes = work_bytes([&*body])?.max(body.len() * MERGING_BYTES_PER_BYTE).min(WORK_POOL.0 as usize);
        let share = Arc::clone(&self.work).acquire_many_owned(bytes as u32).await;
        let task = tokio::task::spawn_blocking(move || {
            let fields = Fields::parse(&body);
            drop(body);
            let result = fields.and_then(work);
            if bytes as u64 > WORK_POOL.0 / 8 {
                os::return_freed_memory();
            }
            drop(share);
            result
        });
        task.await.map_err(Failure::internal)?
    }
}

/// Reads and drops the rest of a body. A client that is still sending would otherwise see a reset connection in place
/// of the error.
pub async fn discard(mut chunks: BodyDataStream) {
    _ = timeout(PATIENCE, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
}

pub fn too_large(message: String) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Estimates what JSON takes once it is parsed, without parsing it, and refuses what is too deep or too much.
pub fn work_bytes<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> Outcome<usize> {
    let bytes = texts.into_iter().map(parsed_bytes).sum::<Outcome<usize>>()?;
    if bytes as u64 > WORK_POOL.0 {
        return Err(too_large(format!(
            "the JSON has so many values that it would take {} to work on, and the limit is {WORK_POOL}; send fewer",
            Size(bytes as u64)
        )));
    }
    Ok(bytes)
}

fn parsed_bytes(json: &[u8]) -> Outcome<usize> {
    let mut bytes = json.len() * BYTES_PER_TEXT_BYTE;
    let mut depth = 0usize;
    let mut in_string = false;
    let mut rest = json.iter();
    while let Some(byte) = rest.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = rest.next(),
            (b',', false) => bytes += BYTES_PER_VALUE,
            (b'[' | b'{', false) => {
                bytes += BYTES_PER_OBJECT;
                depth += 1;
            }
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            refuse!("the JSON nests deeper than the limit of {MAX_DEPTH} levels; flatten it");
        }
    }
    Ok(bytes)
}
