//! The page-locked host memory through which activations reach a card and leave it. They pass from card to card
//! this way too, so no peer access is needed.

use std::ops::Range;
use std::sync::Once;

use super::card::Card;
use super::driver::{Address, Event, PageLock, Stream};
use crate::error::Result;
use crate::ledger::Block;

/// Page-locks `memory` for all cards. If that is refused, copies still work but block, and it warns once.
///
/// # Safety
/// The memory must outlive the lock, and no copy may span two locks.
pub unsafe fn page_lock(card: &Card, memory: *mut [u8]) -> Option<PageLock> {
    static WARNING: Once = Once::new();
    // SAFETY: the caller's promise is the same.
    let lock = unsafe { PageLock::new(&card.context, memory) };
    if lock.is_err() {
        WARNING.call_once(|| {
            tracing::warn!("the driver will not page-lock more host memory, so copies to the GPUs are slower; lower --ram to leave it room");
        });
    }
    lock.ok()
}

/// Host memory that a stream may be using, and that is therefore reached only through pointers.
pub struct HostBuffer {
    _lock: Option<PageLock>,
    _memory: Block<u8>,
    all: *mut [u8],
}

// SAFETY: the pointer is to memory that the buffer owns.
unsafe impl Send for HostBuffer {}

impl HostBuffer {
    pub fn new(card: &Card, mut memory: Block<u8>) -> Self {
        let all = std::ptr::from_mut::<[u8]>(&mut memory);
        // SAFETY: the lock is dropped first.
        Self { _lock: unsafe { page_lock(card, all) }, _memory: memory, all }
    }

    pub fn bytes(&self) -> usize {
        self.all.len()
    }

    pub fn part(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.bytes(), "a transfer is larger than was reserved");
        std::ptr::slice_from_raw_parts_mut(self.all.cast::<u8>().wrapping_add(range.start), range.len())
    }
}

/// What the host sends to a card. Parts are handed out one after another until the card has caught up.
pub struct Inbox {
    buffer: HostBuffer,
    used_bytes: usize,
    posted: Event,
}

impl Inbox {
    pub fn new(card: &Card, memory: Block<u8>) -> Result<Self> {
        Ok(Self { buffer: HostBuffer::new(card, memory), used_bytes: 0, posted: Event::new(&card.context)? })
    }

    /// Lets `fill` write `count` values, and has the stream copy them to `to`.
    pub fn post<T: bytemuck::Pod>(
        &mut self,
        stream: &Stream,
        to: Address,
        count: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        let bytes = count * size_of::<T>();
        if bytes == 0 {
            return Ok(());
        } else if self.used_bytes + bytes > self.buffer.bytes() {
            self.posted.wait()?;
        }
        let start = if self.posted.has_passed()? { 0 } else { self.used_bytes };
        let part = self.buffer.part(start..start + bytes);
        self.used_bytes = (start + bytes).next_multiple_of(64);
        // SAFETY: no copy is reading this part, and none but this will until the event has passed.
        unsafe {
            fill(bytemuck::cast_slice_mut(&mut *part))?;
            stream.upload(part, to)?;
        }
        stream.record(&self.posted)
    }
}

/// What a card last sent, for the host or for another card.
pub struct Outbox {
    buffer: HostBuffer,
    bytes: usize,
    pub sent: Event,
}

impl Outbox {
    pub fn new(card: &Card, memory: Block<u8>) -> Result<Self> {
        Ok(Self { buffer: HostBuffer::new(card, memory), bytes: 0, sent: Event::new(&card.context)? })
    }

    /// Has the stream replace the contents by these runs of bytes, one after another.
    pub fn send(&mut self, stream: &Stream, runs: impl Iterator<Item = (Address, usize)>) -> Result<()> {
        self.bytes = 0;
        for (from, bytes) in runs.filter(|run| run.1 > 0) {
            // SAFETY: the host reads only after the event, and the stream waits for any card that still does.
            unsafe { stream.download(from, self.buffer.part(self.bytes..self.bytes + bytes)) }?;
            self.bytes += bytes;
        }
        stream.record(&self.sent)
    }

    /// Waits for the contents.
    pub fn receive(&mut self) -> Result<&[f32]> {
        self.sent.wait()?;
        // SAFETY: the copies have ended, and no other starts while `self` is borrowed.
        Ok(bytemuck::cast_slice(unsafe { &*self.buffer.part(0..self.bytes) }))
    }

    /// Has another card's stream fetch the contents, and holds `own` back until then. The host does not wait.
    pub fn forward(&self, own: &Stream, other: &Stream, to: Address, fetched: &Event) -> Result<()> {
        other.follow(&self.sent)?;
        // SAFETY: only `own` writes to the buffer, and all streams are drained before any buffer is dropped.
        unsafe { other.upload(self.buffer.part(0..self.bytes), to) }?;
        other.record(fetched)?;
        own.follow(fetched)
    }
}
