//! Where a card keeps each value of a cache's unit. `cache.cuh` and `delta_inputs.cuh` define these layouts.

use super::attention::PageLayout;
use super::delta_net::{self, QUAD};
use crate::backend::unit_format::{KvPlace, KvPlaces, KvRow, SCALE_BYTES, SCALED_COLUMNS};
use crate::backend::{CacheUnit, DeltaShape, PAGE};

/// The keys of so many positions are interleaved, in runs of so many codes.
const INTERLEAVED_POSITIONS: usize = 32;
const RUN_CODES: usize = 8;

pub fn unit_bytes(unit: CacheUnit) -> usize {
    match unit {
        CacheUnit::Page(shape, types) => PageLayout::new(shape, types).bytes,
        CacheUnit::Entries(shape) => PageLayout::of_entries(shape).bytes,
        CacheUnit::State(shape) => delta_net::state_floats(shape) * size_of::<f32>(),
        CacheUnit::Words(words) => words * size_of::<u32>(),
    }
}

pub(in crate::backend) fn of_page(unit: CacheUnit) -> Box<dyn KvPlaces> {
    Box::new(match unit {
        CacheUnit::Page(shape, types) => Page { layout: PageLayout::new(shape, types), entry_bytes: None },
        CacheUnit::Entries(shape) => {
            let layout = PageLayout::of_entries(shape);
            Page { layout, entry_bytes: Some(layout.bytes / shape.per_page) }
        }
        CacheUnit::State(_) | CacheUnit::Words(_) => unreachable!("the unit is a page of a KV cache"),
    })
}

/// The index of one float of a delta net's matrices.
pub fn state_cell(shape: DeltaShape, head: usize, row: usize, column: usize) -> usize {
    let column_quad = head * shape.value_width.div_ceil(QUAD) + column / QUAD;
    let square = column_quad * shape.key_width.div_ceil(QUAD) + row / QUAD;
    (square * QUAD + column % QUAD) * QUAD + row % QUAD
}

/// The index of the first float of the convolution's history, which follows the matrices.
pub fn history_start(shape: DeltaShape) -> usize {
    state_cell(shape, shape.value_heads, 0, 0)
}

struct Page {
    layout: PageLayout,
    /// Only sparse attention has entries.
    entry_bytes: Option<usize>,
}

impl KvPlaces for Page {
    fn place(&self, row: KvRow, column: usize) -> KvPlace {
        let half = if row.is_key { &self.layout.keys } else { &self.layout.values };
        let (start, row_index) = match self.entry_bytes {
            Some(bytes) => (row.position * bytes, row.head),
            None => (0, row.head * PAGE + row.position),
        };
        // The index of the item that stands for this column, if each item stands for so many columns.
        let item = |columns: usize| {
            let per_row = half.stored_width as usize / columns;
            let group = if half.interleaved == 0 { 1 } else { INTERLEAVED_POSITIONS };
            (row_index / group * per_row + column / columns) * group + row_index % group
        };
        KvPlace {
            first: row.codes_in(start + half.codes as usize) + item(RUN_CODES) * RUN_CODES,
            step: 1,
            scale: start + half.scales as usize + item(SCALED_COLUMNS) * SCALE_BYTES,
        }
    }
}
