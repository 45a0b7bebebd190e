//! Streams and events, from timeline semaphores.
//!
//! A stream collects commands and submits them together. Each submission waits for the stream's last one, and signals
//! the next number on its semaphore. An event is such a number. It stands only for work that has been submitted, so no
//! queue ever waits for work that comes later.

use std::collections::VecDeque;
use std::sync::Arc;

use ash::vk;

use super::commands::{Bindings, CommandList, Recording};
use super::device::{Device, Engine};
use crate::error::Result;

/// After so many commands the card is given them, so that it need not wait for the host to finish a pass.
const COMMANDS_PER_SUBMISSION: usize = 32;

struct Timeline {
    device: Arc<Device>,
    semaphore: vk::Semaphore,
}

impl Timeline {
    fn reached(&self) -> Result<u64> {
        // SAFETY: the semaphore is ours.
        self.device.check("vkGetSemaphoreCounterValue", unsafe {
            self.device.raw.get_semaphore_counter_value(self.semaphore)
        })
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: the semaphore is ours. A submission that uses it keeps it until it has ended.
        unsafe { self.device.raw.destroy_semaphore(self.semaphore, None) };
    }
}

/// The end of a submission.
#[derive(Clone)]
pub struct Point {
    timeline: Arc<Timeline>,
    number: u64,
}

impl Point {
    pub fn has_passed(&self) -> Result<bool> {
        Ok(self.timeline.reached()? >= self.number)
    }

    pub fn wait(&self) -> Result<()> {
        let Timeline { device, semaphore } = &*self.timeline;
        let target = vk::SemaphoreWaitInfo::default()
            .semaphores(std::slice::from_ref(semaphore))
            .values(std::slice::from_ref(&self.number));
        // SAFETY: the semaphore is live, and the submission that signals this number has been made.
        device.check("vkWaitSemaphores", unsafe { device.raw.wait_semaphores(&target, u64::MAX) })
    }

    fn in_submission(&self) -> vk::SemaphoreSubmitInfo<'static> {
        vk::SemaphoreSubmitInfo::default()
            .semaphore(self.timeline.semaphore)
            .value(self.number)
            .stage_mask(vk::PipelineStageFlags2::ALL_COMMANDS)
    }
}

/// What a submission needs until it has ended.
struct Submission {
    number: u64,
    recording: Option<Arc<Recording>>,
    _awaited: Vec<Point>,
}

pub struct Stream {
    bindings: Arc<Bindings>,
    /// The end of its last submission.
    end: Point,
    /// It is the copy engine until the stream launches its first kernel.
    engine: Engine,
    list: CommandList,
    /// What its next submission has to wait for.
    awaited: Vec<Point>,
    pending: VecDeque<Submission>,
    idle_recordings: Vec<Recording>,
}

impl Stream {
    pub fn new(device: &Arc<Device>, bindings: &Arc<Bindings>) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the description is valid.
        let semaphore = unsafe {
            device.raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None)
        };
        let timeline = Arc::new(Timeline {
            device: Arc::clone(device),
            semaphore: device.check("vkCreateSemaphore", semaphore)?,
        });
        Ok(Self {
            bindings: Arc::clone(bindings),
            end: Point { timeline, number: 0 },
            engine: Engine::Copy,
            list: CommandList::default(),
            awaited: Vec::new(),
            pending: VecDeque::new(),
            idle_recordings: Vec::new(),
        })
    }

    /// Lets `add` add commands that need this engine.
    ///
    /// # Safety
    /// All that the commands name must live until the stream has passed them.
    pub unsafe fn add(&mut self, engine: Engine, add: impl FnOnce(&mut CommandList)) -> Result<()> {
        if engine == Engine::Compute {
            self.engine = engine;
        }
        add(&mut self.list);
        if self.list.commands.len() >= COMMANDS_PER_SUBMISSION { self.flush() } else { Ok(()) }
    }

    pub fn follow(&mut self, point: Point) -> Result<()> {
        self.flush()?;
        self.awaited.push(point);
        Ok(())
    }

    pub fn replay(&mut self, recording: Arc<Recording>) -> Result<()> {
        self.flush()?;
        self.engine = Engine::Compute;
        self.submit(Some(recording))
    }

    /// Submits the commands so far.
    pub fn flush(&mut self) -> Result<()> {
        if self.list.commands.is_empty() {
            return Ok(());
        }
        self.idle_recordings.retain(|recording| recording.engine == self.engine);
        let recording = self
            .idle_recordings
            .pop()
            .map_or_else(|| Recording::new(&self.end.timeline.device, self.engine), Ok);
        let recording = recording.and_then(|mut recording| {
            // SAFETY: the recording is idle, and whoever added the commands has vouched for them.
            unsafe {
                recording.record(&self.list, &self.bindings, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT)
            }
            .map(|()| recording)
        });
        self.list.clear();
        self.submit(Some(Arc::new(recording?)))
    }

    /// The point after all its work and waits so far.
    pub fn end(&mut self) -> Result<Point> {
        self.flush()?;
        if !self.awaited.is_empty() {
            self.submit(None)?;
        }
        Ok(self.end.clone())
    }

    fn submit(&mut self, recording: Option<Arc<Recording>>) -> Result<()> {
        self.retire()?;
        let next = Point { number: self.end.number + 1, ..self.end.clone() };
        let waits: Vec<_> = self.awaited.iter().chain([&self.end]).map(Point::in_submission).collect();
        let buffer = recording
            .as_ref()
            .map(|recording| vk::CommandBufferSubmitInfo::default().command_buffer(recording.buffer));
        let signals = [next.in_submission()];
        let submission = vk::SubmitInfo2::default()
            .wait_semaphore_infos(&waits)
            .command_buffer_infos(buffer.as_slice())
            .signal_semaphore_infos(&signals);
        // SAFETY: the stream keeps what the submission uses until it has ended.
        unsafe { self.end.timeline.device.submit(self.engine, submission) }?;
        self.pending.push_back(Submission {
            number: next.number,
            recording,
            _awaited: std::mem::take(&mut self.awaited),
        });
        self.end = next;
        Ok(())
    }

    /// Lets go of the submissions that have ended. It fails if the device is lost.
    pub fn retire(&mut self) -> Result<()> {
        let reached = self.end.timeline.reached()?;
        while let Some(ended) = self.pending.pop_front_if(|submission| submission.number <= reached) {
            self.idle_recordings.extend(ended.recording.and_then(Arc::into_inner));
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        _ = self.end.wait();
    }
}
