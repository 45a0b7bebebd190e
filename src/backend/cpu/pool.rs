//! The threads that share each operation. They stay in rayon's pool for as long as the model is loaded,
//! spinning briefly between operations and then parking.
//!
//! Each thread starts on its own contiguous share of the tasks, which keeps its reads sequential, and then
//! takes from the others'. The leader never waits for a thread that has not started, so more threads than
//! cores cost little.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use crate::error::{HostCause, Result};
use crate::os;

/// Longer than sampling takes between two tokens, and shorter than a read from disk.
const SPIN_TIME: Duration = Duration::from_micros(300);
const SPINS_BETWEEN_YIELDS: usize = 256;
/// A thread claims one part in so many of what is left of a share: a claim stalls it, and the last should be small.
const CLAIM_PARTS: usize = 8;

const IDLE: u8 = 0;
const POSTED: u8 = 1;
const WORKING: u8 = 2;
const DISMISSED: u8 = 3;

type Job<'a> = &'a (dyn Fn(Range<usize>, usize) + Sync);

#[derive(Default)]
struct Worker {
    state: AtomicU8,
    parked: AtomicBool,
    thread: OnceLock<Thread>,
}

#[derive(Default)]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Shared {
    /// Points to a [`Job`] on the leader's stack, for as long as a worker is posted or working.
    job: AtomicPtr<()>,
    panicked: AtomicBool,
    /// The first is the leader's, and is not used.
    workers: Vec<CachePadded<Worker>>,
    shares: Vec<CachePadded<Share>>,
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    _pool: Option<rayon::ThreadPool>,
}

impl ThreadPool {
    /// A team of the caller and `threads - 1` others. Thread `i` is kept on `cpus[i]` where that is given.
    pub fn new(threads: usize, cpus: &[Vec<usize>]) -> Result<Self> {
        let shared = Arc::new(Shared {
            job: AtomicPtr::default(),
            panicked: AtomicBool::new(false),
            workers: (0..threads).map(|_| CachePadded::default()).collect(),
            shares: (0..threads).map(|_| CachePadded::default()).collect(),
        });
        if threads == 1 {
            return Ok(Self { shared, _pool: None });
        }
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1);
        let pool = match builder.thread_name(|index| format!("compute-{}", index + 1)).build() {
            Ok(pool) => pool,
            Err(cause) => {
                return Err(HostCause::CannotStartThreads { threads, cause: cause.to_string() }.into());
            }
        };
        let (members, cpus) = (Arc::clone(&shared), cpus.to_vec());
        pool.spawn_broadcast(move |context| {
            let member = context.index() + 1;
            if let Some(Err(cause)) = cpus.get(member).map(|cpus| os::pin_current_thread(cpus)) {
                tracing::debug!("thread {member} stays unpinned: {cause}");
            }
            members.serve(member);
        });
        Ok(Self { shared, _pool: Some(pool) })
    }

    /// Calls `job(task, member)` once for each task, and returns when all are done. No two calls at one time
    /// have the same `member`, which is below the number of threads.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, usize) + Sync) {
        self.share_out(tasks, |run, member| run.for_each(|task| job(task, member)));
    }

    /// The same for runs of tasks, each of which may be empty.
    pub fn share_out(&mut self, tasks: usize, job: impl Fn(Range<usize>, usize) + Sync) {
        let shared = &*self.shared;
        let threads = shared.workers.len().min(tasks);
        if threads <= 1 {
            return job(0..tasks, 0);
        }
        for (member, share) in shared.shares.iter().enumerate() {
            share.next.store(tasks * member.min(threads) / threads, Relaxed);
            share.end.store(tasks * (member + 1).min(threads) / threads, Relaxed);
        }
        let job: Job = &job;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        let workers = &shared.workers[1..threads];
        workers.iter().for_each(|worker| worker.state.store(POSTED, Release));
        std::sync::atomic::fence(SeqCst);
        workers.iter().for_each(|worker| worker.wake());

        let outcome = catch_unwind(AssertUnwindSafe(|| shared.work(job, 0)));
        for worker in workers {
            if worker.state.compare_exchange(POSTED, IDLE, Acquire, Acquire) == Err(WORKING) {
                while !spin(|| worker.state.load(Acquire) == IDLE) {
                    std::thread::yield_now();
                }
            }
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!shared.panicked.load(Relaxed), "a compute thread panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        for worker in &self.shared.workers {
            worker.state.store(DISMISSED, SeqCst);
            worker.wake();
        }
    }
}

impl Worker {
    fn wake(&self) {
        if self.parked.load(SeqCst)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    fn wait_for_news(&self) {
        let has_news = || self.state.load(SeqCst) != IDLE;
        let mut since = None;
        while !spin(has_news) {
            if since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME {
                std::thread::yield_now();
                continue;
            }
            self.parked.store(true, SeqCst);
            if !has_news() {
                std::thread::park();
            }
            self.parked.store(false, Relaxed);
            // Whoever woke us has more to come, even if it did this job alone.
            since = None;
        }
    }
}

/// Whether `condition` came true within a few microseconds.
fn spin(condition: impl Fn() -> bool) -> bool {
    (0..SPINS_BETWEEN_YIELDS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}

impl Shared {
    fn serve(&self, member: usize) {
        let worker = &self.workers[member];
        worker.thread.get_or_init(std::thread::current);
        loop {
            worker.wait_for_news();
            match worker.state.compare_exchange(POSTED, WORKING, Acquire, Relaxed) {
                Ok(_) => {
                    // SAFETY: the leader stays in `share_out`, which owns the job, until this worker is idle again.
                    let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                    if catch_unwind(AssertUnwindSafe(|| self.work(job, member))).is_err() {
                        self.panicked.store(true, Relaxed);
                    }
                    worker.state.store(IDLE, Release);
                }
                Err(DISMISSED) => return,
                Err(_) => {}
            }
        }
    }

    fn work(&self, job: Job, member: usize) {
        let (before, from_own) = self.shares.split_at(member);
        for share in from_own.iter().chain(before.iter().rev()) {
            let end = share.end.load(Relaxed);
            while let left @ 1.. = end.saturating_sub(share.next.load(Relaxed)) {
                let count = left.div_ceil(CLAIM_PARTS);
                let first = share.next.fetch_add(count, Relaxed);
                job(first..end.min(first + count), member);
            }
        }
    }
}

/// A slice that tasks write to at once, each in its own part.
#[derive(Clone, Copy)]
pub struct SharedSlice<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it gives access only through unsafe methods, whose callers keep their parts apart.
unsafe impl<T: Send + Sync> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// The address of a range, which is checked to lie within the slice.
    pub fn address(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.length);
        self.start.wrapping_add(range.start)
    }

    /// # Safety
    /// Nothing may write to the range while the result lives.
    pub unsafe fn get(&self, range: Range<usize>) -> &'a [T] {
        // SAFETY: the range is checked, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.address(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else may use the range while the result lives.
    pub unsafe fn get_mut(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the range is checked, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.address(&range), range.len()) }
    }
}

/// The `index`th run of `length` values.
pub fn nth(index: usize, length: usize) -> Range<usize> {
    index * length..(index + 1) * length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_any_number_of_threads() {
        for threads in [1, 2, 3, 16] {
            let mut team = ThreadPool::new(threads, &[]).unwrap();
            for tasks in (0..40).cycle().take(2000) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                team.run(tasks, |task, _| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn parked_threads_wake_and_take_part() {
        let mut team = ThreadPool::new(3, &[]).unwrap();
        let meeting = std::sync::Barrier::new(3);
        for _ in 0..3 {
            std::thread::sleep(SPIN_TIME * 20);
            let members = AtomicUsize::new(0);
            team.run(3, |_, member| {
                members.fetch_or(1 << member, Relaxed);
                meeting.wait();
            });
            assert_eq!(members.load(Relaxed), 0b111);
        }
    }

    #[test]
    #[should_panic(expected = "a compute thread panicked")]
    fn a_member_that_panics_does_not_hang_the_leader() {
        let meeting = std::sync::Barrier::new(2);
        ThreadPool::new(2, &[]).unwrap().run(2, |_, member| {
            meeting.wait();
            assert_eq!(member, 0);
        });
    }
}
