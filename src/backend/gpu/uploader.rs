//! Copies weights between the host and a card, on a stream of their own. Memory that is not page-locked passes
//! through a ring of two pieces, one of which the host fills while the other is on its way.

use super::card::Card;
use super::driver::{Address, Event, Stream};
use super::page_lock::is_page_locked;
use super::staging::HostBuffer;
use crate::error::Result;
use crate::ledger::Block;

pub struct Uploader {
    pub stream: Stream,
    ring: HostBuffer,
    /// For each piece of the ring: passed when its last copy has ended.
    copied: [Event; 2],
    next_piece: usize,
    /// Whether a copy straight from the caller's memory may be under way.
    borrows: bool,
}

impl Uploader {
    pub fn new(card: &Card, ring: Block<u8>) -> Result<Self> {
        let context = &card.context;
        Ok(Self {
            stream: Stream::new(context)?,
            ring: HostBuffer::new(card, ring),
            copied: [Event::new(context)?, Event::new(context)?],
            next_piece: 0,
            borrows: false,
        })
    }

    /// Uploads `bytes` bytes, which `fill` writes a piece at a time. It is told how many bytes came before.
    pub fn upload_with(
        &mut self,
        to: Address,
        bytes: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let piece_bytes = self.ring.bytes() / 2;
        for done in (0..bytes).step_by(piece_bytes) {
            let start = self.next_piece * piece_bytes;
            let copied = &self.copied[self.next_piece];
            let piece = self.ring.part(start..start + piece_bytes.min(bytes - done));
            copied.wait()?;
            // SAFETY: the piece's last copy has ended, and it is not written again until this one has.
            unsafe {
                fill(done, &mut *piece)?;
                self.stream.upload(piece, to + done as u64)?;
            }
            self.stream.record(copied)?;
            self.next_piece ^= 1;
        }
        Ok(())
    }

    /// Uploads straight from `from` if that is page-locked, and through the ring if not.
    ///
    /// # Safety
    /// `from` must stay valid and unchanged until [`release_sources`](Self::release_sources) has returned.
    pub unsafe fn upload(&mut self, from: &[u8], to: Address) -> Result<()> {
        if is_page_locked(from) {
            self.borrows = true;
            // SAFETY: the caller keeps the memory until `release_sources` has drained the stream.
            return unsafe { self.stream.upload(from, to) };
        }
        self.upload_copy(from, to)
    }

    /// Uploads through the ring, so that `from` is free on return.
    pub fn upload_copy(&mut self, from: &[u8], to: Address) -> Result<()> {
        self.upload_with(to, from.len(), |done, piece| {
            piece.copy_from_slice(&from[done..][..piece.len()]);
            Ok(())
        })
    }

    /// Waits until no copy is reading the caller's memory.
    pub fn release_sources(&mut self) -> Result<()> {
        if std::mem::take(&mut self.borrows) { self.stream.drain() } else { Ok(()) }
    }

    /// Copies from the card, and waits.
    pub fn download(&mut self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the stream is drained before `to` is given back, even after a failure.
        let started = unsafe { self.stream.download(from, to) };
        let drained = self.stream.drain();
        started.and(drained)
    }
}
