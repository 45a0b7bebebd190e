//! The scratch rows of activations, all in one block.

use std::ops::Range;

use super::team::{Parts, nth};
use crate::backend::Rows;
use crate::backend::scratch::Scratch;
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};

#[derive(Default)]
pub struct Buffers {
    pub scratch: Scratch,
    floats: Block<f32>,
}

impl Buffers {
    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.floats = ledger.allocate(Item::Scratch, self.scratch.settle())?;
        Ok(())
    }

    pub fn get_mut(&mut self, rows: Rows) -> &mut [f32] {
        let range = self.scratch.range(rows);
        &mut self.floats[range]
    }

    /// Some rows to read and others to write, for the tasks of one operation.
    ///
    /// # Panics
    /// If rows to write share a buffer with any of the others.
    pub fn borrow<const READ: usize, const WRITE: usize>(
        &mut self,
        read: [Rows; READ],
        write: [Option<Rows>; WRITE],
    ) -> ([&[f32]; READ], [Output<'_>; WRITE]) {
        for rows in write.iter().flatten() {
            let users = read.iter().chain(write.iter().flatten()).filter(|other| other.buffer == rows.buffer);
            assert_eq!(users.count(), 1, "{} is written while in use", self.scratch.name(*rows));
        }
        let read = read.map(|rows| self.scratch.range(rows));
        let write = write.map(|rows| rows.map_or((0..0, 0), |rows| (self.scratch.range(rows), rows.width)));
        let all = Parts::new(&mut self.floats);
        // SAFETY: the buffers were just checked to be different ones, and `self` stays borrowed.
        unsafe {
            let output = |(range, width)| Output { floats: Parts::new(all.get_mut(range)), width };
            (read.map(|range| all.get(range)), write.map(output))
        }
    }
}

/// Rows that several tasks write to.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    floats: Parts<'a, f32>,
    width: usize,
}

impl<'a> Output<'a> {
    /// # Safety
    /// No other task may use these columns of this row.
    pub unsafe fn cells(&self, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        assert!(columns.end <= self.width);
        // SAFETY: the caller's promise is the same.
        unsafe { self.floats.get_mut(row * self.width + columns.start..row * self.width + columns.end) }
    }

    /// # Safety
    /// No other task may use this row.
    pub unsafe fn row(&self, row: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise is the same.
        unsafe { self.floats.get_mut(nth(row, self.width)) }
    }
}
