//! Reads rows of a lookup table that may be far larger than memory.
//!
//! The rows that a batch wants are announced first, so that the disk prefetches many at once while other work goes
//! on. Rows that have been read stay in a direct-mapped cache, and their pages are dropped from the page cache.

use preheat_quant::TensorType;

use super::Files;
use super::window::{aligned_capacity, aligned_extent};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::os;
use crate::size::MIB;

/// The cache is the table's size divided by this, within the two limits below.
const CACHE_DIVISOR: u64 = 64;
const MIN_CACHE_BYTES: u64 = MIB;
const MAX_CACHE_BYTES: u64 = 256 * MIB;
/// The most rows that are prefetched and not yet read.
const PREFETCH_ROWS: usize = 256;

#[derive(Clone, Copy)]
struct WantedRow {
    row: u64,
    /// Whether the page cache was asked to read it, and so is to drop it afterwards.
    is_prefetched: bool,
}

pub struct RowReader {
    kind: TensorType,
    width: usize,
    table: Extent,
    /// For each slot of the cache, the number of its row plus one, or 0 if it is empty.
    tags: Block<u64>,
    cache: Block<u8>,
    wanted: Vec<WantedRow>,
}

/// The most that the page cache holds for prefetched rows, when a batch wants up to `max_rows`.
fn prefetch_bytes(max_rows: usize, row_bytes: u64, page_bytes: u64) -> u64 {
    max_rows.min(PREFETCH_ROWS) as u64 * aligned_capacity(row_bytes, page_bytes)
}

impl RowReader {
    /// A reader for `table`, whose rows have `width` values, and for batches that want up to `max_rows`.
    pub fn new(
        kind: TensorType,
        width: usize,
        table: Extent,
        max_rows: usize,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let row_bytes = kind.bytes_for(width) as u64;
        let cache_bytes =
            (table.bytes / CACHE_DIVISOR).clamp(MIN_CACHE_BYTES, MAX_CACHE_BYTES).min(table.bytes);
        let slots = cache_bytes.div_ceil(row_bytes) as usize;
        ledger.count(
            Item::LookupTables,
            prefetch_bytes(max_rows, row_bytes, os::page_bytes()).min(table.bytes),
        );
        ledger.count(Item::Bookkeeping, (max_rows * size_of::<WantedRow>()) as u64);
        Ok(Self {
            kind,
            width,
            table,
            tags: ledger.allocate(Item::LookupTables, slots)?,
            cache: ledger.allocate(Item::LookupTables, slots * row_bytes as usize)?,
            wanted: Vec::with_capacity(if ledger.is_dry() { 0 } else { max_rows }),
        })
    }

    fn extent(&self, row: u64) -> Extent {
        let row_bytes = self.kind.bytes_for(self.width) as u64;
        self.table.part(row * row_bytes, row_bytes)
    }

    /// The only slot of the cache that can hold `row`.
    fn slot(&self, row: u64) -> usize {
        (row % self.tags.len() as u64) as usize
    }

    fn is_in_cache(&self, row: u64) -> bool {
        self.tags[self.slot(row)] == row + 1
    }

    /// Starts a new batch, and drops whatever was prefetched for the last one and never read.
    pub fn clear(&mut self, files: &Files) {
        for index in 0..self.wanted.len() {
            self.release(files, index);
        }
        self.wanted.clear();
    }

    /// Announces the batch's next row.
    pub fn want(&mut self, files: &Files, row: u64) {
        self.wanted.push(WantedRow { row, is_prefetched: false });
        if self.wanted.len() <= PREFETCH_ROWS {
            self.prefetch(files, self.wanted.len() - 1);
        }
    }

    /// Has the page cache start reading the wanted row at `index`, unless it is at hand or on its way.
    fn prefetch(&mut self, files: &Files, index: usize) {
        let WantedRow { row, is_prefetched } = self.wanted[index];
        if !is_prefetched && !self.is_in_cache(row) && files.is_cached(self.extent(row)) != Some(true) {
            files.read_ahead(self.extent(row));
            self.wanted[index].is_prefetched = true;
        }
    }

    /// Drops the pages that were prefetched for the wanted row at `index`.
    fn release(&mut self, files: &Files, index: usize) {
        if std::mem::take(&mut self.wanted[index].is_prefetched) {
            files.release(aligned_extent(self.extent(self.wanted[index].row), os::page_bytes()));
        }
    }

    /// Writes the dequantized values of the wanted rows to `values`, one row after another.
    pub fn read(&mut self, files: &Files, values: &mut [f32]) -> Result<()> {
        let row_bytes = self.kind.bytes_for(self.width);
        for (index, values) in values.chunks_exact_mut(self.width).enumerate() {
            let row = self.wanted[index].row;
            let slot = self.slot(row);
            if !self.is_in_cache(row) {
                // It may have been in the cache when it was announced, and have lost its slot since.
                self.prefetch(files, index);
                self.tags[slot] = 0;
                files.gguf.read(self.extent(row), &mut self.cache[slot * row_bytes..][..row_bytes])?;
                self.tags[slot] = row + 1;
            }
            self.kind.dequantize(&self.cache[slot * row_bytes..][..row_bytes], values);
            self.release(files, index);
            if index + PREFETCH_ROWS < self.wanted.len() {
                self.prefetch(files, index + PREFETCH_ROWS);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::KIB;

    #[test]
    fn prefetched_rows_are_counted_and_released_in_whole_pages_of_any_size() {
        for page_bytes in [4 * KIB, 16 * KIB, 64 * KIB] {
            // A row that straddles two pages is the worst case.
            let row = Extent { shard: 0, offset: 3 * page_bytes - 1, bytes: 90 };
            let pages = Extent { shard: 0, offset: 2 * page_bytes, bytes: 2 * page_bytes };
            assert_eq!(aligned_extent(row, page_bytes), pages);
            assert_eq!(prefetch_bytes(10, row.bytes, page_bytes), 10 * pages.bytes);
            assert_eq!(prefetch_bytes(100_000, row.bytes, page_bytes), PREFETCH_ROWS as u64 * pages.bytes);
        }
    }
}
