//! Receives the pieces of one file over several connections, each on a thread of its own.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::client::Failure;
use super::partial::Partial;
use super::remote::{ATTEMPTS, RemoteFile, Stream};
use crate::error::{Error, IoContext, Result};

const BUFFER_BYTES: usize = 128 << 10;
/// How often the caller's work is done while it has none waiting.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A killed download loses what arrived in at most this time.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

struct State {
    /// The pieces that no connection is working on. They are taken in order, so that the file fills from its start.
    waiting: BTreeSet<usize>,
    /// How many connections will still look into `waiting`.
    connections: usize,
    /// What ended the transfer early.
    error: Option<Error>,
}

struct Transfer<'a> {
    partial: &'a Partial,
    state: Mutex<State>,
    /// Signals that a connection has ended.
    changed: Condvar,
    /// Whether a connection is receiving the whole file, from a server that ignores ranges.
    is_receiving_whole: AtomicBool,
}

/// Fills `partial` from `remote`. Meanwhile this thread calls `work`, which returns whether it has more to do at once.
pub fn receive(
    remote: &RemoteFile,
    partial: &Partial,
    connections: usize,
    mut work: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let connections = connections.min(partial.piece_count());
    let state = State { waiting: (0..partial.piece_count()).collect(), connections, error: None };
    let transfer =
        Transfer { partial, state: state.into(), changed: Condvar::new(), is_receiving_whole: false.into() };
    thread::scope(|scope| {
        for _ in 0..connections {
            let spawned = thread::Builder::new().spawn_scoped(scope, || transfer.connection(remote.clone()));
            if let Err(error) = spawned.doing(|| "start a thread for the download".to_owned()) {
                transfer.retire(transfer.state(), Some(error));
            }
        }
        if let Err(error) = transfer.watch(&mut work) {
            transfer.fail(error);
        }
    });
    let checkpoint = partial.checkpoint();
    transfer.state().error.take().map_or(checkpoint, Err)
}

impl Transfer<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for `duration`, and returns false early if the transfer is over.
    fn wait(&self, duration: Duration) -> bool {
        let is_running = |state: &mut State| state.connections > 0 && state.error.is_none();
        let result = self.changed.wait_timeout_while(self.state(), duration, is_running);
        is_running(&mut result.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Does the caller's work, and takes checkpoints, until the transfer is over.
    fn watch(&self, work: &mut impl FnMut() -> Result<bool>) -> Result<()> {
        let mut last_checkpoint = Instant::now();
        while self.wait(if work()? { Duration::ZERO } else { POLL_INTERVAL }) {
            if last_checkpoint.elapsed() >= CHECKPOINT_INTERVAL {
                self.partial.checkpoint()?;
                last_checkpoint = Instant::now();
            }
        }
        Ok(())
    }

    /// Ends all connections.
    fn fail(&self, error: Error) {
        self.state().error.get_or_insert(error);
        self.changed.notify_all();
    }

    /// Ends one connection. Its `error` is the transfer's only if it is the last, since a server may allow fewer
    /// connections than were opened.
    fn retire(&self, mut state: MutexGuard<State>, error: Option<Error>) {
        state.connections -= 1;
        if state.connections == 0 && state.error.is_none() {
            state.error = error;
        }
        self.changed.notify_all();
    }

    /// Receives one piece after another, until none is left or this connection gives one back.
    fn connection(&self, mut remote: RemoteFile) {
        loop {
            let mut state = self.state();
            let Some(piece) = state.waiting.pop_first().filter(|_| state.error.is_none()) else {
                return self.retire(state, None);
            };
            drop(state);
            let error = match self.receive_piece(&mut remote, piece) {
                Ok(()) => None,
                Err(Failure::Transient { why, .. }) => {
                    Some(Error::Hub(format!("{why}; the download of {} will then resume", remote.subject)))
                }
                Err(Failure::Permanent(error)) => return self.fail(error),
            };
            if !self.partial.missing_in(piece).is_empty() {
                let mut state = self.state();
                state.waiting.insert(piece);
                // The connection to which the piece was left may have ended since.
                if error.is_some() || state.connections > 1 {
                    return self.retire(state, error);
                }
            }
        }
    }

    /// Requests the rest of a piece until it is complete, or [`ATTEMPTS`] tries in a row have received nothing. It
    /// leaves the piece unfinished if the transfer has failed, or if another connection is bringing the whole file.
    fn receive_piece(&self, remote: &mut RemoteFile, piece: usize) -> Result<(), Failure> {
        let mut failures = 0;
        loop {
            let wanted = self.partial.missing_in(piece);
            if wanted.is_empty() || self.state().error.is_some() {
                return Ok(());
            }
            let mut has_gained = false;
            let result = match remote.open(wanted) {
                Ok(stream) if !stream.is_whole_file => self.store(stream, &mut has_gained),
                Ok(_) if self.is_receiving_whole.swap(true, Relaxed) => return Ok(()),
                Ok(stream) => {
                    let result = self.store(stream, &mut has_gained);
                    self.is_receiving_whole.store(false, Relaxed);
                    result
                }
                Err(failure) => Err(failure),
            };
            if let Err(failure) = result {
                failures = if has_gained { 1 } else { failures + 1 };
                self.wait(remote.client.pause_after(failure, failures, ATTEMPTS)?);
            }
        }
    }

    /// Stores what `stream` brings, and sets `has_gained` if any of it is new.
    fn store(&self, mut stream: Stream, has_gained: &mut bool) -> Result<(), Failure> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while !stream.range.is_empty() && self.state().error.is_none() {
            let offset = stream.range.start;
            let count = stream.read(&mut buffer)?;
            *has_gained |= self.partial.store(offset, &buffer[..count])?;
        }
        Ok(())
    }
}
