//! Expands the cache of latent attention (MLA) into a head's own keys and values.
//!
//! Attention over latents takes several times the products for each query and position. Expanding a position takes
//! many too, but only once for all queries, and so pays in prefill.

use half::f16;
use half::slice::HalfFloatSliceExt;
use preheat_quant::{CacheType, CacheTypes};

use crate::attention::{BLOCK, Head};
use crate::simd::{Simd, compiled};
use crate::strips::{Product, STRIP};

/// How one head's keys and values follow from the cache, whose keys are a latent and then a key for RoPE.
#[derive(Clone, Copy)]
pub struct Expansion<'a> {
    /// The shape of the cache.
    pub latents: Head,
    /// The part of the head's key that comes from the latent. The key for RoPE follows it.
    pub nope_width: usize,
    /// The width of the head's value.
    pub value_width: usize,
    /// A row for each dimension of that part of the key, and then for each of the value. A row is as wide as the cache's
    /// key, and starts with its weights for the latent.
    pub weights: &'a [f32],
}

impl Expansion<'_> {
    /// The shape of the expanded blocks.
    pub fn head(&self) -> Head {
        Head {
            key_width: self.nope_width + self.latents.key_width - self.latents.value_width,
            value_width: self.value_width,
            values_in_keys: false,
            types: CacheTypes { keys: CacheType::F16, values: CacheType::F16 },
        }
    }

    /// The size of the workspace that expanding a block needs.
    pub fn workspace_floats(&self) -> usize {
        (self.nope_width + self.value_width) * STRIP
    }
}

pub(crate) fn expand<S: Simd>(
    simd: S,
    expansion: &Expansion,
    latents: &[f16],
    block: &mut [f16],
    workspace: &mut [f32],
) {
    let &Expansion { latents: cache, nope_width, value_width, weights } = expansion;
    let head = expansion.head();
    let (keys, values) = block.split_at_mut(BLOCK / STRIP * head.key_strip_length());
    let strips = latents.chunks_exact(cache.key_strip_length());
    for (index, (strip, keys)) in strips.zip(keys.chunks_exact_mut(head.key_strip_length())).enumerate() {
        // The result has a row for each dimension and a column for each position, as a strip of keys does.
        let product = Product {
            rows: nope_width + value_width,
            left: weights,
            left_width: cache.key_width,
            strip,
            depth: cache.value_width,
            prefetch_offset: 0,
            beta: None,
        };
        let sums = &mut *workspace;
        compiled!(simd, product.add_stored_to::<S, true>(simd, cache.types.keys, sums, STRIP));
        let (nope_rows, value_rows) = workspace[..expansion.workspace_floats()].split_at(nope_width * STRIP);
        let (nope_keys, rope_keys) = keys.split_at_mut(nope_width * STRIP);
        nope_keys.convert_from_f32_slice(nope_rows);
        copy_rope_keys(cache, strip, rope_keys);
        for (rows, value_strip) in
            value_rows.chunks(STRIP * STRIP).zip(values.chunks_exact_mut(BLOCK * STRIP))
        {
            let mut transposed = [[0.0; STRIP]; STRIP];
            for (dimension, row) in rows.as_chunks::<STRIP>().0.iter().enumerate() {
                for position in 0..STRIP {
                    transposed[position][dimension] = row[position];
                }
            }
            value_strip[index * STRIP * STRIP..][..STRIP * STRIP]
                .convert_from_f32_slice(transposed.as_flattened());
        }
    }
}

/// Copies the rows that follow the latent in a strip of the cache's keys.
fn copy_rope_keys(cache: Head, strip: &[f16], out: &mut [f16]) {
    let first = cache.value_width * STRIP;
    let kind = cache.types.keys;
    if kind == CacheType::F16 {
        return out.copy_from_slice(&strip[first..]);
    }
    let (all_codes, scales) = strip.split_at(kind.code_bytes(STRIP * cache.key_width) / size_of::<f16>());
    for (row, out) in (cache.value_width..).zip(out.chunks_exact_mut(STRIP)) {
        let mut codes = [0; STRIP];
        kind.read_codes(bytemuck::cast_slice(all_codes), row * STRIP, 1, &mut codes);
        let scale =
            |column| if kind.is_quantized() { scales[row / STRIP * STRIP + column] } else { f16::ONE };
        let floats: [f32; STRIP] =
            std::array::from_fn(|column| kind.decode(codes[column]) * scale(column).to_f32());
        out.convert_from_f32_slice(&floats);
    }
}
