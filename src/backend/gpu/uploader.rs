//! Copies weights between the host and a card, on a stream of their own. Memory that is not page-locked passes
//! through a ring of two pieces, one of which the host fills while the other is on its way.

use std::ops::Range;

use super::card::Card;
use super::driver::{Address, Event, Stream};
use super::staging::HostBuffer;
use crate::error::Result;
use crate::ledger::Block;

pub struct Uploader {
    /// First, so that it is drained before the ring goes.
    pub stream: Stream,
    ring: HostBuffer,
    /// For each piece: its last copy.
    copied: [Event; 2],
    next_piece: usize,
    /// Host addresses that are page-locked, and so need no ring.
    pub locked: Range<usize>,
    /// Whether a copy from there may be under way.
    borrows: bool,
}

impl Uploader {
    pub fn new(card: &Card, ring: Block<u8>) -> Result<Self> {
        let context = &card.context;
        let (stream, copied) = (Stream::new(context)?, [Event::new(context)?, Event::new(context)?]);
        Ok(Self {
            stream,
            ring: HostBuffer::new(card, ring),
            copied,
            next_piece: 0,
            locked: 0..0,
            borrows: false,
        })
    }

    /// Uploads `bytes` bytes, which `fill` provides a piece at a time, given how many came before.
    pub fn upload_with(
        &mut self,
        to: Address,
        bytes: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let piece_bytes = self.ring.bytes() / 2;
        for done in (0..bytes).step_by(piece_bytes) {
            let (start, copied) = (self.next_piece * piece_bytes, &self.copied[self.next_piece]);
            let piece = self.ring.part(start..start + piece_bytes.min(bytes - done));
            copied.wait()?;
            // SAFETY: the piece's last copy has ended, and the event guards this one.
            unsafe {
                fill(done, &mut *piece)?;
                self.stream.upload(piece, to + done as u64)?;
            }
            self.stream.record(copied)?;
            self.next_piece ^= 1;
        }
        Ok(())
    }

    /// # Safety
    /// `from` must stay valid and unchanged until [`release_sources`](Self::release_sources) has returned.
    pub unsafe fn upload(&mut self, from: &[u8], to: Address) -> Result<()> {
        if self.locked.contains(&from.as_ptr().addr()) {
            self.borrows = true;
            // SAFETY: the caller's promise is the same.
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
        // SAFETY: the stream is drained before `to` is given back.
        unsafe { self.stream.download(from, to) }.and(self.stream.drain())
    }
}
