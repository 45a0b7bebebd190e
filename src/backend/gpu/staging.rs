//! The page-locked host memory through which activations reach a card and leave it. They pass from card to card
//! this way too, so no peer access is needed.

use std::ops::Range;
use std::sync::Arc;

use super::card::Card;
use super::driver::{Address, Event, Stream, wait_for_all_cards};
use super::page_lock::PageLock;
use crate::error::Result;
use crate::ledger::Block;

/// The parts of an inbox start on cache lines, which also aligns them for any type.
const PART_ALIGNMENT: usize = 64;

/// Host memory that a stream may be using, and that is therefore reached only through pointers.
///
/// It is page-locked if the driver allows. Dropping it waits for every card, so it outlives all copies that use it.
pub struct HostBuffer {
    all: *mut [u8],
    _memory: Arc<Block<u8>>,
    lock: Option<PageLock>,
}

// SAFETY: the pointer is to memory that the buffer owns.
unsafe impl Send for HostBuffer {}

impl Drop for HostBuffer {
    /// A driver may also put off a copy of pageable memory, so this does not leave the wait to the lock.
    fn drop(&mut self) {
        wait_for_all_cards();
    }
}

impl HostBuffer {
    pub fn new(card: &Card, mut memory: Block<u8>) -> Self {
        let all = std::ptr::from_mut::<[u8]>(&mut memory);
        let memory = Arc::new(memory);
        // SAFETY: a block's bytes stay mapped, and in their place, for as long as the block lives.
        let lock = unsafe { PageLock::new(card, memory.clone(), all) };
        Self { all, _memory: memory, lock }
    }

    pub fn is_page_locked(&self) -> bool {
        self.lock.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.all.len()
    }

    pub fn part(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.bytes(), "a transfer is larger than was reserved");
        std::ptr::slice_from_raw_parts_mut(self.all.cast::<u8>().wrapping_add(range.start), range.len())
    }
}

/// What the host sends to a card. Each message takes the next part of one half of the buffer, while the card may
/// still be fetching those in the other half.
pub struct Inbox {
    buffer: HostBuffer,
    half: usize,
    used_bytes: usize,
    /// For each half: passed when the card has fetched its messages.
    fetched: [Event; 2],
}

impl Inbox {
    /// The memory for messages of up to this size.
    pub fn bytes_for(message_bytes: usize) -> usize {
        2 * message_bytes.next_multiple_of(PART_ALIGNMENT)
    }

    pub fn new(card: &Card, memory: Block<u8>) -> Result<Self> {
        let fetched = [Event::new(&card.context)?, Event::new(&card.context)?];
        Ok(Self { buffer: HostBuffer::new(card, memory), half: 0, used_bytes: 0, fetched })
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
        }
        let half_bytes = self.buffer.bytes() / 2;
        assert!(bytes <= half_bytes, "a transfer is larger than was reserved");
        if self.used_bytes + bytes > half_bytes {
            stream.record(&self.fetched[self.half])?;
            self.half ^= 1;
            self.used_bytes = 0;
            self.fetched[self.half].wait()?;
        }
        let start = self.half * half_bytes + self.used_bytes;
        let part = self.buffer.part(start..start + bytes);
        self.used_bytes += bytes.next_multiple_of(PART_ALIGNMENT);
        // SAFETY: no copy is reading this part, and none but this will until the half's event has passed.
        unsafe {
            fill(bytemuck::cast_slice_mut(&mut *part))?;
            stream.upload(part, to)
        }
    }
}

/// What a card last sent, for the host or for another card.
pub struct Outbox {
    buffer: HostBuffer,
    bytes: usize,
    /// Passed when the contents have arrived in the buffer.
    pub sent: Event,
}

impl Outbox {
    pub fn new(card: &Card, memory: Block<u8>) -> Result<Self> {
        Ok(Self { buffer: HostBuffer::new(card, memory), bytes: 0, sent: Event::new(&card.context)? })
    }

    /// Has the stream replace the contents by these runs of the card's memory, each an address and a length.
    pub fn send(&mut self, stream: &Stream, runs: impl Iterator<Item = (Address, usize)>) -> Result<()> {
        self.bytes = 0;
        for (from, bytes) in runs.filter(|&(_, bytes)| bytes > 0) {
            // SAFETY: the host reads the buffer only after `sent` has passed. If another card is still fetching the
            // old contents, `forward` has made this stream wait for it.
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

    /// Has `other`, a stream of another card, copy the contents to `to`. The sender's stream, `own`, is held back until
    /// that is done, which `fetched` marks. The host does not wait.
    pub fn forward(&self, own: &Stream, other: &Stream, to: Address, fetched: &Event) -> Result<()> {
        other.follow(&self.sent)?;
        // SAFETY: only `own` writes to the buffer, and it waits for this copy. So does the buffer, if it is dropped.
        unsafe { other.upload(self.buffer.part(0..self.bytes), to) }?;
        other.record(fetched)?;
        own.follow(fetched)
    }
}
