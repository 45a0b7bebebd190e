//! Where the CPU keeps each value of a cache's unit. The kernels in `kernels/cpu/` define these layouts.

use preheat_cpu::attention::{BLOCK, Head};
use preheat_cpu::strips::STRIP;

use super::{attention, delta_net, sparse};
use crate::backend::unit_format::{KvPlace, KvPlaces, KvRow, SCALE_BYTES};
use crate::backend::{CacheUnit, DeltaShape};

pub fn unit_bytes(unit: CacheUnit) -> usize {
    match unit {
        CacheUnit::Page(shape, types) => attention::page_bytes(shape, types),
        CacheUnit::Entries(shape) => sparse::page_bytes(shape),
        CacheUnit::State(shape) => delta_net::state_floats(shape) * size_of::<f32>(),
        CacheUnit::Words(words) => words * size_of::<u32>(),
    }
}

pub(in crate::backend) fn of_page(unit: CacheUnit) -> Box<dyn KvPlaces> {
    match unit {
        CacheUnit::Page(shape, types) => {
            let head = attention::head_of(shape, types);
            Box::new(Blocks { head, kv_heads: shape.kv_heads, block_bytes: 2 * head.block_length() })
        }
        CacheUnit::Entries(page) => Box::new(Entries {
            head: attention::head_of(page.shape, page.types),
            kv_heads: page.shape.kv_heads,
        }),
        CacheUnit::State(_) | CacheUnit::Words(_) => unreachable!("the unit is a page of a KV cache"),
    }
}

/// The index of one float of a delta net's matrices. The history of the convolution comes before them.
pub fn state_cell(shape: DeltaShape, head: usize, row: usize, column: usize) -> usize {
    let strip = head * shape.value_width.div_ceil(STRIP) + column / STRIP;
    delta_net::history_floats(shape) + (strip * shape.key_width + row) * STRIP + column % STRIP
}

/// A page of dense attention. Each strip has its codes, and then any scales.
struct Blocks {
    head: Head,
    kv_heads: usize,
    block_bytes: usize,
}

impl KvPlaces for Blocks {
    fn place(&self, row: KvRow, column: usize) -> KvPlace {
        let key_width = self.head.key_width;
        let key_strip_bytes = 2 * self.head.key_strip_length();
        let block = (row.position / BLOCK * self.kv_heads + row.head) * self.block_bytes;
        let in_block = row.position % BLOCK;
        if row.is_key {
            let strip = block + in_block / STRIP * key_strip_bytes;
            let in_strip = in_block % STRIP;
            KvPlace {
                first: row.codes_in(strip) + column * STRIP + in_strip,
                step: STRIP,
                scale: strip
                    + row.kind.code_bytes(STRIP * key_width)
                    + (column / STRIP * STRIP + in_strip) * SCALE_BYTES,
            }
        } else {
            let values = block + BLOCK / STRIP * key_strip_bytes;
            let strip = values + column / STRIP * BLOCK * row.kind.bytes_for(STRIP);
            KvPlace {
                first: row.codes_in(strip) + in_block * STRIP + column % STRIP,
                step: 1,
                scale: strip + row.kind.code_bytes(BLOCK * STRIP) + in_block * SCALE_BYTES,
            }
        }
    }
}

/// A page of sparse attention. Each group of 32 codes follows its scale, if it has one.
struct Entries {
    head: Head,
    kv_heads: usize,
}

impl KvPlaces for Entries {
    fn place(&self, row: KvRow, column: usize) -> KvPlace {
        let Head { key_width, types, .. } = self.head;
        let entry = (row.position * self.kv_heads + row.head) * 2 * self.head.entry_length();
        let half = if row.is_key { 0 } else { types.keys.bytes_for(key_width.next_multiple_of(STRIP)) };
        let group = entry + half + column / STRIP * row.kind.bytes_for(STRIP);
        let codes = if row.kind.is_quantized() { group + SCALE_BYTES } else { group };
        KvPlace { first: row.codes_in(codes) + column % STRIP, step: 1, scale: group }
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::backend::{AttentionShape, EntryShape, PAGE};
    use crate::settings::{CacheType, CacheTypes};

    const SHAPE: AttentionShape =
        AttentionShape { heads: 3, kv_heads: 3, key_width: 76, value_width: 44, values_in_keys: false };

    fn floats(row: KvRow) -> Vec<f32> {
        let seed = usize::from(row.is_key) + 2 * (row.head + SHAPE.kv_heads * row.position);
        (0..row.width).map(|column| ((seed * 100 + column) as f32).sin() * (1 + seed) as f32).collect()
    }

    fn assert_is_at_its_places(row: KvRow, places: &dyn KvPlaces, bytes: &[u8]) {
        for (first, group) in (0..).step_by(STRIP).zip(floats(row).chunks(STRIP)) {
            let (scale, codes) = row.kind.encode(group);
            for (column, expected) in (first..).step_by(8).zip(codes[..group.len()].chunks(8)) {
                let place = places.place(row, column);
                let found = &mut [0; 8][..expected.len()];
                row.kind.read_codes(bytes, place.first, place.step, found);
                assert_eq!(found, expected);
                assert!(
                    !row.kind.is_quantized() || bytes[place.scale..][..SCALE_BYTES] == scale.to_le_bytes()
                );
            }
        }
    }

    #[test]
    fn the_places_are_where_the_kernels_store_keys_and_values() {
        let all_types = CacheType::ALL.map(|keys| CacheType::ALL.map(|values| CacheTypes { keys, values }));
        for &types in all_types.as_flattened() {
            let head = attention::head_of(SHAPE, types);
            let entries = CacheUnit::Entries(EntryShape { shape: SHAPE, types, per_page: PAGE });
            for unit in [CacheUnit::Page(SHAPE, types), entries] {
                let mut page = vec![f16::ZERO; unit_bytes(unit) / 2];
                let mut rows = Vec::new();
                for index in 0..PAGE * SHAPE.kv_heads {
                    let position = index / SHAPE.kv_heads;
                    let kv_head = index % SHAPE.kv_heads;
                    let key = KvRow {
                        is_key: true,
                        kind: types.keys,
                        width: SHAPE.key_width,
                        head: kv_head,
                        position,
                    };
                    let value = KvRow { is_key: false, kind: types.values, width: SHAPE.value_width, ..key };
                    if let CacheUnit::Page(..) = unit {
                        let block = page
                            .chunks_mut(head.block_length())
                            .nth(position / BLOCK * SHAPE.kv_heads + kv_head);
                        head.store(block.unwrap(), position, &floats(key), &floats(value));
                    } else {
                        let entry = page.chunks_mut(head.entry_length()).nth(index);
                        head.store_entry(entry.unwrap(), &floats(key), &floats(value));
                    }
                    rows.extend([key, value]);
                }
                for row in rows {
                    assert_is_at_its_places(row, &*of_page(unit), bytemuck::cast_slice(&page));
                }
            }
        }
    }
}
