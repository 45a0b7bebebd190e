//! The CPU's scratch buffers, all in one block, and how an operation borrows several of them at once.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use preheat_cpu::{Kernels, Tile};

use super::pool::{SharedSlice, nth};
use crate::backend::scratch::Scratch;
use crate::backend::{Buffer, Region, Rows};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};

#[derive(Default)]
pub struct Buffers {
    pub scratch: Scratch,
    words: Block<u32>,
}

impl Buffers {
    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.words = ledger.allocate(Item::Scratch, self.scratch.lay_out())?;
        Ok(())
    }

    pub fn region_mut(&mut self, region: Region) -> &mut [u32] {
        let range = self.scratch.range(region);
        &mut self.words[range]
    }

    pub fn get_mut(&mut self, rows: Rows) -> &mut [f32] {
        bytemuck::cast_slice_mut(self.region_mut(rows.region()))
    }

    /// Starts one operation's use of the buffers.
    pub fn borrow(&mut self) -> Borrowed<'_> {
        let words = SharedSlice::new(&mut self.words);
        Borrowed { scratch: &self.scratch, words, used: Cell::new(0), written: Cell::new(0) }
    }
}

/// Hands out an operation's inputs and outputs. It panics if an output shares a buffer with any other of them.
pub struct Borrowed<'a> {
    scratch: &'a Scratch,
    words: SharedSlice<'a, u32>,
    /// These have a bit for each buffer.
    used: Cell<u128>,
    written: Cell<u128>,
}

const _: () = assert!(Buffer::COUNT <= u128::BITS as usize);

impl<'a> Borrowed<'a> {
    pub fn read<T: Pod>(&self, rows: Rows<T>) -> &'a [T] {
        let bit = 1 << rows.buffer as u32;
        assert!(self.written.get() & bit == 0, "{:?} is read while it is written", rows.buffer);
        self.used.set(self.used.get() | bit);
        // SAFETY: this buffer has not been handed out for writing, and now never will be.
        bytemuck::cast_slice(unsafe { self.words.get(self.scratch.range(rows.region())) })
    }

    pub fn write<T: Pod>(&self, rows: Rows<T>) -> Output<'a, T> {
        let bit = 1 << rows.buffer as u32;
        assert!(self.used.get() & bit == 0, "{:?} is written while it is in use", rows.buffer);
        self.used.set(self.used.get() | bit);
        self.written.set(self.written.get() | bit);
        // SAFETY: this buffer has not been handed out, and now never will be again.
        let words = unsafe { self.words.get_mut(self.scratch.range(rows.region())) };
        Output::new(bytemuck::cast_slice_mut(words), rows.width)
    }
}

/// Rows that several tasks write to at once.
#[derive(Clone, Copy)]
pub struct Output<'a, T = f32> {
    values: SharedSlice<'a, T>,
    width: usize,
}

impl Output<'_> {
    /// Copies the start of each tile to these columns of one row, from `first_row` on.
    ///
    /// # Safety
    /// No other task may use these columns of these rows.
    pub unsafe fn store_tiles(
        &self,
        kernels: &dyn Kernels,
        tiles: &[Tile],
        first_row: usize,
        columns: Range<usize>,
    ) {
        assert!(columns.end <= self.width);
        let last_row = first_row + tiles.len() - 1;
        let cells = first_row * self.width + columns.start..last_row * self.width + columns.end;
        // SAFETY: `address` checks that all of these cells exist, and the caller vouches for the rest.
        unsafe { kernels.store_tiles(tiles, self.values.address(&cells), self.width, columns.len()) };
    }
}

impl<'a, T> Output<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        Self { values: SharedSlice::new(values), width }
    }

    /// # Safety
    /// No other task may use these columns of this row.
    pub unsafe fn cells(&self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        assert!(columns.end <= self.width);
        let start = row * self.width;
        // SAFETY: the caller's promise is the same.
        unsafe { self.values.get_mut(start + columns.start..start + columns.end) }
    }

    /// # Safety
    /// No other task may use this row.
    pub unsafe fn row(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise is the same.
        unsafe { self.values.get_mut(nth(row, self.width)) }
    }
}
