//! The Hadamard transforms around a cache in Q4_0.
//!
//! The transform is orthogonal and its own inverse. Keys and queries both get it, which leaves the scores as they are.
//! Values get it, and the outputs get it again.

use std::mem::MaybeUninit;

use preheat_quant::CacheTypes;

use super::{Head, MAX_QUERIES};

const MAX_WIDTH: usize = CacheTypes::MAX_HADAMARD_WIDTH;

/// Transforms each run of `order` values, which is a power of two from 8 on.
fn transform(values: &mut [f32], order: usize) {
    let scale = (order as f32).sqrt().recip();
    // With constant distances, these three stages stay in registers.
    for eight in values.as_chunks_mut::<8>().0 {
        butterflies(eight, 1);
        butterflies(eight, 2);
        butterflies(eight, 4);
        *eight = eight.map(|value| value * scale);
    }
    for stage in 3..order.ilog2() {
        butterflies(values, 1 << stage);
    }
}

#[inline(always)]
fn butterflies(values: &mut [f32], distance: usize) {
    for run in values.chunks_exact_mut(2 * distance) {
        let (first, second) = run.split_at_mut(distance);
        for (first, second) in first.iter_mut().zip(second) {
            (*first, *second) = (*first + *second, *first - *second);
        }
    }
}

fn transformed<'a>(values: &'a [f32], order: usize, room: &'a mut [MaybeUninit<f32>]) -> &'a [f32] {
    if order == 1 {
        return values;
    }
    let copy = room[..values.len()].write_copy_of_slice(values);
    transform(copy, order);
    copy
}

impl Head {
    fn hadamard_orders(self) -> [usize; 2] {
        self.types.hadamard_orders(self.key_width, self.value_width, self.values_in_keys)
    }

    /// Calls `store` with a key and a value as the cache is to hold them.
    pub(crate) fn transform_entry(self, key: &[f32], value: &[f32], store: impl FnOnce(&[f32], &[f32])) {
        let [key_order, value_order] = self.hadamard_orders();
        let [key_room, value_room] = &mut [[MaybeUninit::uninit(); MAX_WIDTH]; 2];
        store(transformed(key, key_order, key_room), transformed(value, value_order, value_room));
    }

    /// Calls `attend` with queries that suit the cache's keys, and transforms the `outputs` that it writes back.
    pub(crate) fn transform_attention(
        self,
        queries: &[f32],
        outputs: &mut [f32],
        attend: &mut dyn FnMut(&[f32], &mut [f32]),
    ) {
        /// Only this function has the large frame.
        #[inline(never)]
        fn with_transformed(queries: &[f32], order: usize, attend: &mut dyn FnMut(&[f32])) {
            attend(transformed(queries, order, &mut [MaybeUninit::uninit(); MAX_QUERIES * MAX_WIDTH]));
        }

        let [key_order, value_order] = self.hadamard_orders();
        match key_order {
            1 => attend(queries, outputs),
            _ => with_transformed(queries, key_order, &mut |queries| attend(queries, outputs)),
        }
        if value_order > 1 {
            transform(&mut outputs[..queries.len() / self.key_width * self.value_width], value_order);
        }
    }
}
