//! The bytes of a cache's unit on the host, and their conversion between the CPU's layout and that of the cards.
//!
//! Both kinds of device store the same values, in the order that suits their kernels. All cards have one layout.

use super::{AttentionShape, CacheUnit, DeltaShape, PAGE, cpu, gpu};
use crate::settings::{CacheType, CacheTypes};

/// In every layout, so many columns from a multiple of it are evenly spaced.
const SPACED_COLUMNS: usize = 8;
/// So many columns of a quantized type share a scale, which is an f16.
pub(super) const SCALED_COLUMNS: usize = 32;
pub(super) const SCALE_BYTES: usize = 2;
const FLOAT_BYTES: usize = size_of::<f32>();

/// One head's key or value at one position of a page, or in one entry of it.
#[derive(Clone, Copy)]
pub(super) struct KvRow {
    pub is_key: bool,
    pub kind: CacheType,
    pub width: usize,
    pub head: usize,
    pub position: usize,
}

impl KvRow {
    /// The number of its codes that fit in so many bytes.
    pub fn codes_in(self, bytes: usize) -> usize {
        bytes * 8 / self.kind.code_bits()
    }
}

/// Where some evenly spaced columns of a row lie.
pub(super) struct KvPlace {
    /// This and the step count codes of the row's type, as if the page had no others.
    pub first: usize,
    pub step: usize,
    /// The byte at which their scale is, if the type is quantized.
    pub scale: usize,
}

/// Where a device keeps each key and value in a page.
pub(super) trait KvPlaces {
    /// `column` is a multiple of 8.
    fn place(&self, row: KvRow, column: usize) -> KvPlace;
}

/// A unit of a cache, as one kind of device lays it out.
#[derive(Clone, Copy, Debug)]
pub struct UnitFormat {
    pub unit: CacheUnit,
    pub is_on_card: bool,
}

impl UnitFormat {
    pub fn bytes(self) -> usize {
        if self.is_on_card { gpu::places::unit_bytes(self.unit) } else { cpu::places::unit_bytes(self.unit) }
    }

    /// The same unit on the other kind of device.
    pub fn other(self) -> Self {
        Self { is_on_card: !self.is_on_card, ..self }
    }

    /// Zeroes what a page of a KV cache holds beyond its first `tokens`, which is left over from other sequences.
    pub fn clear_after(self, tokens: usize, bytes: &mut [u8]) {
        let Some(page) = KvPage::of(self.unit) else { return };
        let places = self.kv_places();
        for row in page.rows(page.filled_by(tokens)..page.positions) {
            for column in (0..row.width).step_by(SPACED_COLUMNS) {
                let place = places.place(row, column);
                let zeros = &[0; SPACED_COLUMNS][..SPACED_COLUMNS.min(row.width - column)];
                row.kind.write_codes(bytes, place.first, place.step, zeros);
                if row.kind.is_quantized() {
                    bytes[place.scale..][..SCALE_BYTES].fill(0);
                }
            }
        }
    }

    /// Fills `own` with the values in `other`, which has the [`other`](Self::other) format.
    pub fn convert(self, other: &[u8], own: &mut [u8]) {
        own.fill(0);
        match (self.unit, KvPage::of(self.unit)) {
            (_, Some(page)) => self.convert_page(page, other, own),
            (CacheUnit::State(shape), _) => self.convert_state(shape, other, own),
            _ => own.copy_from_slice(other),
        }
    }

    fn kv_places(self) -> Box<dyn KvPlaces> {
        if self.is_on_card { gpu::places::of_page(self.unit) } else { cpu::places::of_page(self.unit) }
    }

    fn convert_page(self, page: KvPage, other: &[u8], own: &mut [u8]) {
        let own_places = self.kv_places();
        let other_places = self.other().kv_places();
        for row in page.rows(0..page.positions) {
            for column in (0..row.width).step_by(SPACED_COLUMNS) {
                let from = other_places.place(row, column);
                let to = own_places.place(row, column);
                let codes = &mut [0; SPACED_COLUMNS][..SPACED_COLUMNS.min(row.width - column)];
                row.kind.read_codes(other, from.first, from.step, codes);
                row.kind.write_codes(own, to.first, to.step, codes);
                if row.kind.is_quantized() {
                    own[to.scale..][..SCALE_BYTES].copy_from_slice(&other[from.scale..][..SCALE_BYTES]);
                }
            }
        }
    }

    fn convert_state(self, shape: DeltaShape, other: &[u8], own: &mut [u8]) {
        let cell_on = |is_on_card: bool, head, row, column| match is_on_card {
            true => gpu::places::state_cell(shape, head, row, column),
            false => cpu::places::state_cell(shape, head, row, column),
        };
        let history_on = |is_on_card: bool| if is_on_card { gpu::places::history_start(shape) } else { 0 };
        let mut copy = |from: usize, to: usize, floats: usize| {
            let bytes = floats * FLOAT_BYTES;
            own[to * FLOAT_BYTES..][..bytes].copy_from_slice(&other[from * FLOAT_BYTES..][..bytes]);
        };
        let is_on_card = self.is_on_card;
        copy(history_on(!is_on_card), history_on(is_on_card), (shape.taps - 1) * shape.channels());
        for head in 0..shape.value_heads {
            for row in 0..shape.key_width {
                for column in 0..shape.value_width {
                    copy(cell_on(!is_on_card, head, row, column), cell_on(is_on_card, head, row, column), 1);
                }
            }
        }
    }
}

/// What a page of dense attention and one of sparse attention have in common.
#[derive(Clone, Copy)]
struct KvPage {
    shape: AttentionShape,
    types: CacheTypes,
    /// Its positions, or its entries.
    positions: usize,
}

impl KvPage {
    fn of(unit: CacheUnit) -> Option<Self> {
        match unit {
            CacheUnit::Page(shape, types) => Some(Self { shape, types, positions: PAGE }),
            CacheUnit::Entries(page) => {
                Some(Self { shape: page.shape, types: page.types, positions: page.per_page })
            }
            CacheUnit::State(_) | CacheUnit::Words(_) => None,
        }
    }

    /// The positions that so many tokens fill. An entry for a block of tokens is stored once the block is complete.
    fn filled_by(self, tokens: usize) -> usize {
        tokens.min(PAGE) * self.positions / PAGE
    }

    fn rows(self, positions: std::ops::Range<usize>) -> impl Iterator<Item = KvRow> {
        let Self { shape, types, .. } = self;
        let keys = KvRow { is_key: true, kind: types.keys, width: shape.key_width, head: 0, position: 0 };
        let values = KvRow { is_key: false, kind: types.values, width: shape.value_width, ..keys };
        let halves = [Some(keys), (!shape.values_in_keys).then_some(values)].into_iter().flatten();
        let heads = halves.flat_map(move |half| (0..shape.kv_heads).map(move |head| KvRow { head, ..half }));
        heads.flat_map(move |row| positions.clone().map(move |position| KvRow { position, ..row }))
    }
}
