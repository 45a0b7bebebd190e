//! A thread that moves experts into a card's slots and out of them, so that decode never waits for that.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::driver::{Address, Event, Slab};
use super::uploader::Uploader;
use crate::error::{IoContext, Result};

/// The most errands that a card has under way.
pub const MAX_UPLOAD_JOBS: usize = 16;
const STACK_BYTES: usize = 1024 * 1024;

/// One expert's matrices to copy, each with its place on the card.
pub struct UploadJob {
    pub tag: u32,
    pub matrices: [(*mut [u8], Address); 3],
    pub to_card: bool,
}

// SAFETY: `UploadWorker::send` has its caller keep the memory for the errand.
unsafe impl Send for UploadJob {}

pub struct UploadWorker {
    errands: Option<Sender<UploadJob>>,
    reports: Receiver<(u32, Result<()>)>,
    thread: Option<JoinHandle<()>>,
    /// UploadJobs may outlast the card's other work.
    _slab: Arc<Slab>,
}

impl UploadWorker {
    /// No errand starts before `vacated`, which the compute stream passes when it is done with the slot.
    pub fn start(
        mut uploader: Uploader,
        slab: Arc<Slab>,
        locked: Range<usize>,
        vacated: Arc<Event>,
    ) -> Result<Self> {
        let ((errands, inbox), (outbox, reports)) =
            (bounded::<UploadJob>(MAX_UPLOAD_JOBS), bounded(MAX_UPLOAD_JOBS));
        uploader.locked = locked;
        let mut run = move |errand: &UploadJob| {
            uploader.stream.follow(&vacated)?;
            // SAFETY: the sender keeps the memory until the report, which comes after the stream is drained.
            let copied = errand.matrices.iter().try_for_each(|&(host, card)| unsafe {
                if errand.to_card {
                    uploader.upload(&*host, card)
                } else {
                    uploader.download(card, &mut *host)
                }
            });
            copied.and(uploader.stream.drain())
        };
        let work = move || inbox.iter().for_each(|errand| _ = outbox.send((errand.tag, run(&errand))));
        let thread = std::thread::Builder::new().name("courier".into()).stack_size(STACK_BYTES).spawn(work);
        Ok(Self {
            errands: Some(errands),
            reports,
            thread: Some(thread.doing(|| "start a thread".into())?),
            _slab: slab,
        })
    }

    /// At most [`MAX_UPLOAD_JOBS`] may be unreported.
    ///
    /// # Safety
    /// The host memory must stay valid until the errand is reported or the courier is dropped, and until then
    /// nothing may write to it, nor read it if it is the destination.
    pub unsafe fn send(&self, errand: UploadJob) {
        _ = self.errands.as_ref().map(|errands| errands.send(errand));
    }

    /// The tag and the result of an errand whose copies have all ended.
    pub fn report(&self) -> Option<(u32, Result<()>)> {
        self.reports.try_recv().ok()
    }
}

impl Drop for UploadWorker {
    fn drop(&mut self) {
        self.errands = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}
