//! A thread that moves experts into a card's slots and out of them, so that decode never waits for that.

use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::driver::{Address, Event, Slab};
use super::uploader::Uploader;
use crate::error::{IoContext, Result};
use crate::timeline::{self, Resource};

/// The most jobs that a card has under way.
pub const MAX_UPLOAD_JOBS: usize = 16;
const STACK_BYTES: usize = 1024 * 1024;

/// One expert to copy between the host and a card.
pub struct UploadJob {
    /// Comes back in the job's report.
    pub tag: u32,
    /// Each matrix's place on the host and on the card.
    pub matrices: [(*mut [u8], Address); 3],
    pub to_card: bool,
}

/// A job on its way to the thread, with what keeps its host memory allocated.
struct Submission {
    job: UploadJob,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the job's pointers are to the owner's memory, and whoever submits it rules out other access.
unsafe impl Send for Submission {}

/// Dropping it waits for the jobs that were submitted.
pub struct UploadWorker {
    /// `None` only while the worker is dropped: closing the channel is what ends the thread.
    jobs: Option<Sender<Submission>>,
    reports: Receiver<(u32, Result<()>)>,
    thread: Option<JoinHandle<()>>,
    /// The slots lie in it, and a job may outlast everything else that uses the card.
    _slab: Arc<Slab>,
}

impl UploadWorker {
    /// Each job first waits for `vacated`, which the compute stream passes when no kernel uses the slot any more.
    pub fn spawn(mut uploader: Uploader, slab: Arc<Slab>, vacated: Arc<Event>) -> Result<Self> {
        let (jobs, submitted) = bounded::<Submission>(MAX_UPLOAD_JOBS);
        let (finished, reports) = bounded(MAX_UPLOAD_JOBS);
        let work = move || {
            for submission in submitted {
                let result = submission.run(&mut uploader, &vacated);
                _ = finished.send((submission.job.tag, result));
            }
        };
        let builder = std::thread::Builder::new().name("upload worker".into()).stack_size(STACK_BYTES);
        let thread = builder.spawn(work).doing(|| "start a thread".into())?;
        Ok(Self { jobs: Some(jobs), reports, thread: Some(thread), _slab: slab })
    }

    /// Starts a job, and holds `owner` until it has ended. At most [`MAX_UPLOAD_JOBS`] may be unreported.
    ///
    /// # Safety
    /// The job's host memory must stay valid for as long as `owner` lives. Until the job is reported or the worker is
    /// dropped, nothing else may write to that memory, nor read it if it is the destination.
    pub unsafe fn submit(&self, job: UploadJob, owner: Arc<dyn Send + Sync>) {
        if let Some(jobs) = &self.jobs {
            _ = jobs.send(Submission { job, _owner: owner });
        }
    }

    /// The tag and the result of a job whose copies have all ended. With `waits`, a job must be under way.
    pub fn report(&self, waits: bool) -> Option<(u32, Result<()>)> {
        let _wait = waits.then(|| timeline::wait_for(Resource::Link));
        if waits { self.reports.recv().ok() } else { self.reports.try_recv().ok() }
    }
}

impl Drop for UploadWorker {
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Submission {
    /// When this returns, no copy is under way, even after a failure.
    fn run(&self, uploader: &mut Uploader, vacated: &Event) -> Result<()> {
        uploader.stream.follow(vacated)?;
        let started = self.job.matrices.iter().try_for_each(|&(host, card)| {
            // SAFETY: the owner keeps the memory, the submitter rules out other access until the job is reported,
            // and the stream is drained before that.
            unsafe {
                if self.job.to_card {
                    uploader.upload(&*host, card)
                } else {
                    uploader.download(card, &mut *host)
                }
            }
        });
        let drained = uploader.stream.drain();
        started.and(drained)
    }
}
