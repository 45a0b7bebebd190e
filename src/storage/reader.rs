//! Turns jobs of a few byte ranges each into a deep queue of large, aligned reads, in order of priority, and
//! sees each through short reads, interruptions and file systems that refuse direct I/O.
//!
//! It has no thread of its own: reads advance whenever its owner polls.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Files;
use super::queue::{Action, DEPTH, Destination, Operation, Queue};
use crate::error::{Error, Result};
use crate::gguf::Extent;
use crate::ledger::PAGE_BYTES;
use crate::size::MIB;

/// The largest single read.
const PIECE_BYTES: u64 = 2 * MIB;
/// No guess starts while this much is in flight, which bounds how long a real miss waits behind guesses.
const GUESS_BYTES: u64 = 3 * MIB;
/// The three matrices of an expert.
const MAX_TRANSFERS: usize = 3;
/// Jobs that can be under way without allocating.
const USUAL_JOBS: usize = 256;

/// The aligned run of a file that a direct read of `extent` must cover.
pub fn window_of(extent: Extent) -> Extent {
    let offset = extent.offset / PAGE_BYTES * PAGE_BYTES;
    Extent { offset, bytes: extent.end().next_multiple_of(PAGE_BYTES) - offset, ..extent }
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The mapping.
    PageCache,
    /// Page-aligned memory for the extent's [window](window_of). With `adopt` it is copied from the page
    /// cache, which then gives the pages up.
    Memory { window: *mut u8, adopt: bool },
}

// SAFETY: `Reader::start` has its caller leave the memory alone until the job has finished.
unsafe impl Send for Target {}

/// One matrix to bring in.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub extent: Extent,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Compute is waiting for it.
    Needed,
    /// It will be needed, or very probably: it may fill the queue behind what is.
    Expected,
    /// It is read only while the disk is otherwise idle.
    Guessed,
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    Cancelled,
    Failed(Error),
}

/// A job of which nothing is in flight any more.
#[derive(Debug)]
pub struct Finished {
    pub id: u32,
    pub outcome: Outcome,
}

struct Job {
    id: u32,
    priority: Priority,
    transfers: [Option<Transfer>; MAX_TRANSFERS],
    /// The transfer that the next piece comes from, and how far into its window.
    next: (usize, u64),
    flying_bytes: u64,
    landed_bytes: u64,
    /// Why no more pieces are to be started.
    stopped: Option<Outcome>,
}

impl Job {
    fn has_more(&self) -> bool {
        self.stopped.is_none() && self.transfers.get(self.next.0).is_some_and(Option::is_some)
    }
}

struct Piece {
    job: u32,
    /// What is left of it.
    operation: Operation,
    whole: Extent,
    /// Where the wanted bytes end. An aligned read may go on past that, and past the end of the file.
    wanted_end: u64,
    uncached: bool,
}

pub struct Reader {
    queue: Box<dyn Queue>,
    files: Arc<Files>,
    /// The NUMA nodes over which the rows of each matrix are split.
    nodes: Vec<usize>,
    direct_refused: bool,
    jobs: VecDeque<Job>,
    /// By tag.
    pieces: [Option<Piece>; DEPTH],
    flying_bytes: u64,
    uncached_bytes: u64,
    /// Shared, so that another thread can show progress while this one waits.
    landed_bytes: Arc<AtomicU64>,
}

impl Reader {
    pub fn new(
        queue: Box<dyn Queue>,
        files: &Arc<Files>,
        nodes: Vec<usize>,
        landed_bytes: Arc<AtomicU64>,
    ) -> Self {
        Self {
            queue,
            files: Arc::clone(files),
            nodes,
            direct_refused: false,
            jobs: VecDeque::with_capacity(USUAL_JOBS),
            pieces: [const { None }; DEPTH],
            flying_bytes: 0,
            uncached_bytes: 0,
            landed_bytes,
        }
    }

    /// How it reads, for people.
    pub fn method(&self) -> &'static str {
        self.queue.name()
    }

    pub fn jobs(&self) -> usize {
        self.jobs.len()
    }

    /// What has come from storage so far. The kernel's count covers the page cache's reads, and ours the
    /// file systems that keep none.
    pub fn disk_bytes(&self) -> u64 {
        self.uncached_bytes.max(super::pages::bytes_read_from_disk())
    }

    /// Queues a job, whose `id` no unfinished job has. Its reads begin at the next [`poll`](Self::poll).
    ///
    /// # Safety
    /// Each target's memory must stay valid, and unused by anything else, until the job has finished or the
    /// reader is dropped.
    pub unsafe fn start(&mut self, id: u32, transfers: &[Transfer], priority: Priority) {
        assert!(
            transfers.len() <= MAX_TRANSFERS && transfers.iter().all(|transfer| transfer.extent.bytes > 0)
        );
        let transfers = std::array::from_fn(|index| transfers.get(index).copied());
        self.jobs.push_back(Job {
            id,
            priority,
            transfers,
            next: (0, 0),
            flying_bytes: 0,
            landed_bytes: 0,
            stopped: None,
        });
    }

    fn job(&mut self, id: u32) -> &mut Job {
        self.jobs.iter_mut().find(|job| job.id == id).expect("the job has not finished")
    }

    /// Makes a job needed, even one that was cancelled, and returns the bytes of it that had already landed.
    pub fn hurry(&mut self, id: u32) -> u64 {
        let job = self.job(id);
        job.priority = Priority::Needed;
        job.stopped.take_if(|outcome| matches!(outcome, Outcome::Cancelled));
        job.landed_bytes
    }

    /// Starts no more of a job, and returns the bytes of it that are still in flight.
    pub fn cancel(&mut self, id: u32) -> u64 {
        let job = self.job(id);
        if job.has_more() {
            job.stopped = Some(Outcome::Cancelled);
        }
        job.flying_bytes
    }

    /// Advances the reads and returns a finished job. With `wait`, it is `None` only if there are no jobs.
    pub fn poll(&mut self, wait: bool) -> Option<Finished> {
        loop {
            self.fill_queue();
            if let Some(at) = self.jobs.iter().position(|job| job.flying_bytes == 0 && !job.has_more()) {
                let Job { id, stopped, .. } = self.jobs.remove(at)?;
                return Some(Finished { id, outcome: stopped.unwrap_or(Outcome::Done) });
            }
            if self.jobs.is_empty() {
                return None;
            }
            let (tag, result) = self.queue.complete(wait)?;
            self.land(tag, result);
        }
    }

    /// Brings in all of `transfers`, with no other jobs under way.
    ///
    /// # Safety
    /// Each target's memory must be valid, and unused by anything else, during the call.
    pub unsafe fn load(&mut self, transfers: &[Transfer]) -> Result<()> {
        let (mut waiting, mut result) = ((0..).zip(transfers), Ok(()));
        loop {
            let room = if result.is_ok() { DEPTH - self.jobs.len() } else { 0 };
            for (id, &transfer) in waiting.by_ref().take(room) {
                // SAFETY: the loop ends only when no job is left.
                unsafe { self.start(id, &[transfer], Priority::Needed) };
            }
            match self.poll(true) {
                Some(Finished { outcome: Outcome::Failed(error), .. }) => result = result.and(Err(error)),
                Some(_) => {}
                None => return result,
            }
        }
    }

    fn fill_queue(&mut self) {
        while let Some(tag) = self.pieces.iter().position(Option::is_none) {
            let Some(job) = self.jobs.iter().filter(|job| job.has_more()).min_by_key(|job| job.priority)
            else {
                return;
            };
            if job.priority == Priority::Guessed && self.flying_bytes >= GUESS_BYTES {
                return;
            }
            let piece = self.cut_piece(job.id, tag);
            self.flying_bytes += piece.whole.bytes;
            self.queue.submit(piece.operation);
            self.pieces[tag] = Some(piece);
        }
    }

    /// Takes the next piece off a job.
    fn cut_piece(&mut self, id: u32, tag: usize) -> Piece {
        let job = self.job(id);
        let (index, done) = job.next;
        let Transfer { extent, target } = job.transfers[index].expect("the job has more");
        let window = window_of(extent);
        // Each node has an equal run of whole pages, as the back end gives each an equal run of rows.
        let share_bytes = window.bytes.div_ceil(self.nodes.len().max(1) as u64).next_multiple_of(PAGE_BYTES);
        let share = done / share_bytes;
        let bytes = PIECE_BYTES.min(window.bytes.min((share + 1) * share_bytes) - done);
        let mut whole = window.part(done, bytes);
        let action = match target {
            Target::PageCache => {
                whole.bytes = whole.end().min(extent.end()) - whole.offset;
                Action::Populate
            }
            Target::Memory { window, adopt } => Action::Read {
                into: Destination(window.wrapping_add(done as usize)),
                direct: !adopt && !self.direct_refused && self.files.has_direct(extent.shard),
            },
        };
        let operation =
            Operation { tag, extent: whole, action, node: self.nodes.get(share as usize).copied() };
        let job = self.job(id);
        job.next = if done + bytes == window.bytes { (index + 1, 0) } else { (index, done + bytes) };
        job.flying_bytes += whole.bytes;
        let uncached = matches!(target, Target::Memory { adopt: false, .. });
        Piece { job: id, operation, whole, wanted_end: whole.end().min(extent.end()), uncached }
    }

    fn land(&mut self, tag: usize, result: io::Result<usize>) {
        let mut piece = self.pieces[tag].take().expect("only what was submitted completes");
        let result = self.advance(&mut piece, result);
        if let Ok(false) = result {
            self.queue.submit(piece.operation);
            self.pieces[tag] = Some(piece);
            return;
        }
        if let Action::Read { direct: false, .. } = piece.operation.action {
            self.release_inner_pages(&piece);
        }
        self.uncached_bytes += if piece.uncached { piece.whole.bytes } else { 0 };
        self.landed_bytes.fetch_add(piece.whole.bytes, Ordering::Relaxed);
        self.flying_bytes -= piece.whole.bytes;
        let job = self.job(piece.job);
        job.flying_bytes -= piece.whole.bytes;
        job.landed_bytes += piece.whole.bytes;
        if let Err(error) = result {
            job.stopped = Some(Outcome::Failed(error));
        }
    }

    /// Frees the cached copy of what is now in our own memory, but not a page that a neighbour has bytes in.
    fn release_inner_pages(&self, Piece { whole, wanted_end, .. }: &Piece) {
        let inner_bytes = (wanted_end - whole.offset).saturating_sub(PAGE_BYTES);
        self.files.release(whole.part(PAGE_BYTES, inner_bytes));
    }

    /// Applies a result to a piece, and says whether it is complete. If not, its operation is what to try next.
    fn advance(
        &mut self,
        Piece { operation, wanted_end, .. }: &mut Piece,
        result: io::Result<usize>,
    ) -> Result<bool> {
        let Operation { extent, action, .. } = operation;
        let shard = &self.files.gguf.shards()[extent.shard];
        match (result, action) {
            (Ok(0), _) => Err(shard.shrank()),
            (Ok(_), Action::Populate) => Ok(true),
            (Ok(bytes), Action::Read { into, direct }) => {
                *extent = extent.part(bytes as u64, extent.bytes - bytes as u64);
                into.0 = into.0.wrapping_add(bytes);
                // A direct read cannot go on from within a block.
                *direct &= extent.offset.is_multiple_of(PAGE_BYTES);
                Ok(extent.offset >= *wanted_end)
            }
            (Err(cause), _) if matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)) => Ok(false),
            (Err(cause), Action::Read { direct: direct @ true, .. })
                if cause.raw_os_error() == Some(libc::EINVAL) =>
            {
                if !std::mem::replace(&mut self.direct_refused, true) {
                    tracing::info!("the file system refuses direct reads; reading through the page cache");
                }
                *direct = false;
                Ok(false)
            }
            (Err(cause), _) => {
                self.files.check_sizes()?;
                let action =
                    format!("read {} at byte {} (check the disk)", shard.path.display(), extent.offset);
                Err(Error::Io { action, cause })
            }
        }
    }
}

impl Drop for Reader {
    /// The kernel may still be writing into the targets, so their owner must outlive this.
    fn drop(&mut self) {
        for _ in self.pieces.iter().flatten() {
            self.queue.complete(true);
        }
    }
}
