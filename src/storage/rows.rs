//! Reads rows of a table that may be far larger than memory.
//!
//! The rows that a batch wants are announced first, so that the disk fetches many at once while other work goes on.
//! Those that were used last stay in a cache of our own, and the page cache gives back whatever it had to read.

use super::{Files, window_of};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger, PAGE_BYTES};
use crate::size::MIB;
use preheat_quant::TensorType;

/// The cache is one part in so many of the table, within these limits.
const CACHE_PARTS: u64 = 64;
const CACHE_BYTES: [u64; 2] = [MIB, 256 * MIB];
/// The rows that the page cache may hold for us at once.
const AHEAD_ROWS: usize = 256;

#[derive(Clone, Copy)]
struct Wanted {
    row: u64,
    /// Whether the page cache was asked to read it.
    is_fetched: bool,
}

pub struct RowReader {
    kind: TensorType,
    width: usize,
    table: Extent,
    /// A row's place is its number modulo their count. Each has the number of its row plus one, or 0.
    tags: Block<u64>,
    cache: Block<u8>,
    wanted: Vec<Wanted>,
}

impl RowReader {
    /// For up to `most_rows` in a batch.
    pub fn new(
        kind: TensorType,
        width: usize,
        table: Extent,
        most_rows: usize,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let row_bytes = kind.bytes_for(width) as u64;
        let cache_bytes = (table.bytes / CACHE_PARTS).clamp(CACHE_BYTES[0], CACHE_BYTES[1]).min(table.bytes);
        let places = cache_bytes.div_ceil(row_bytes) as usize;
        let window_bytes = row_bytes.next_multiple_of(PAGE_BYTES) + PAGE_BYTES;
        ledger.count(Item::LookupTables, (most_rows.min(AHEAD_ROWS) as u64 * window_bytes).min(table.bytes));
        ledger.count(Item::Bookkeeping, (most_rows * size_of::<Wanted>()) as u64);
        Ok(Self {
            kind,
            width,
            table,
            tags: ledger.allocate(Item::LookupTables, places)?,
            cache: ledger.allocate(Item::LookupTables, places * row_bytes as usize)?,
            wanted: Vec::with_capacity(if ledger.is_dry() { 0 } else { most_rows }),
        })
    }

    fn extent(&self, row: u64) -> Extent {
        let row_bytes = self.kind.bytes_for(self.width) as u64;
        self.table.part(row * row_bytes, row_bytes)
    }

    fn place(&self, row: u64) -> usize {
        (row % self.tags.len() as u64) as usize
    }

    /// Starts a batch, whatever became of the last.
    pub fn clear(&mut self, files: &Files) {
        (0..self.wanted.len()).for_each(|index| self.give_back(files, index));
        self.wanted.clear();
    }

    pub fn want(&mut self, files: &Files, row: u64) {
        self.wanted.push(Wanted { row, is_fetched: false });
        if self.wanted.len() <= AHEAD_ROWS {
            self.fetch(files, self.wanted.len() - 1);
        }
    }

    fn fetch(&mut self, files: &Files, index: usize) {
        let Wanted { row, is_fetched } = self.wanted[index];
        if !is_fetched
            && self.tags[self.place(row)] != row + 1
            && files.is_cached(self.extent(row)) != Some(true)
        {
            files.read_ahead(self.extent(row));
            self.wanted[index].is_fetched = true;
        }
    }

    fn give_back(&mut self, files: &Files, index: usize) {
        if std::mem::take(&mut self.wanted[index].is_fetched) {
            files.release(window_of(self.extent(self.wanted[index].row)));
        }
    }

    /// The values of the wanted rows, one after another.
    pub fn read(&mut self, files: &Files, values: &mut [f32]) -> Result<()> {
        let row_bytes = self.kind.bytes_for(self.width);
        for (index, values) in values.chunks_exact_mut(self.width).enumerate() {
            let row = self.wanted[index].row;
            let (place, extent) = (self.place(row), self.extent(row));
            if self.tags[place] != row + 1 {
                // Another row may have taken its place since it was announced.
                self.fetch(files, index);
                self.tags[place] = 0;
                files.gguf.read(extent, &mut self.cache[place * row_bytes..][..row_bytes])?;
                self.tags[place] = row + 1;
            }
            self.kind.dequantize(&self.cache[place * row_bytes..][..row_bytes], values);
            self.give_back(files, index);
            if index + AHEAD_ROWS < self.wanted.len() {
                self.fetch(files, index + AHEAD_ROWS);
            }
        }
        Ok(())
    }
}
