//! How the IQ types find the codebook entries that their grid indices select.
//!
//! Most instruction sets load each entry by itself. One that [permutes words](Simd::PERMUTES_WORDS) finds 32 entries at
//! once, in a copy of the codebook that packs each into 16 bits. That gains nothing for IQ2_S and IQ1, whose
//! codebooks have more than 512 entries.

use super::unpacking::*;
use crate::simd::{NarrowInts, NarrowSimd, Simd, Words};

/// What an IQ type decodes for a whole span at once, before it unpacks the groups. What a type does not need is zero.
#[derive(Clone, Copy)]
pub struct GridIndices<S: Simd> {
    /// 32 or 64 words: grid indices, or the packed entries that [`packed_entries`] has found for them.
    pub(super) words: [[NarrowInts<S>; 2]; 2],
    /// 32 sign bits for each group.
    pub(super) signs: NarrowInts<S>,
}

/// Reads element `index` of some vectors. The read is volatile so that it stays a load: the compiler would otherwise
/// extract the element from a register, which is slower.
///
/// # Safety
/// The element must lie within the vectors.
#[inline(always)]
unsafe fn element<T, V>(vectors: &V, index: usize) -> T {
    // SAFETY: the caller keeps within the vectors, which are aligned for any integer that is read.
    unsafe { std::ptr::from_ref(vectors).cast::<T>().add(index).read_volatile() }
}

/// The unsafe methods take the first group of a vector, which must lie within the span.
impl<S: Simd> GridIndices<S> {
    #[inline(always)]
    pub(super) fn zeros(simd: S) -> Self {
        let zeros = simd.narrow().splat_int(0);
        Self { words: [[zeros; 2]; 2], signs: zeros }
    }

    /// The sign bits of a vector's groups.
    #[inline(always)]
    pub(super) unsafe fn signs(&self, group: usize) -> [u32; 2] {
        // SAFETY: the caller vouches for the group, and a vector of two groups starts at an even one.
        unsafe {
            if S::LANES == 8 {
                [element(&self.signs, group); 2]
            } else {
                bytemuck::cast(element::<u64, _>(&self.signs, group / 2))
            }
        }
    }

    /// Loads the levels of a vector's groups, by the four grid indices of each. Those must lie within `codebook`.
    #[inline(always)]
    pub(super) unsafe fn indexed_levels(&self, simd: S, codebook: &[[u8; 8]], group: usize) -> S::Ints {
        // SAFETY: the caller vouches for the group and the indices.
        unsafe {
            entries(
                simd,
                #[inline(always)]
                |run| *codebook.get_unchecked(usize::from(element::<u16, _>(&self.words, group * 4 + run))),
            )
        }
    }

    /// Unpacks the levels of a vector's groups from their packed entries, each of which has `LEVELS`.
    #[inline(always)]
    pub(super) unsafe fn packed_levels<const LEVELS: usize>(&self, simd: S, group: usize) -> S::Ints {
        let narrow = simd.narrow();
        let words = self.words.as_ptr().cast::<u8>();
        let bits = 16 / LEVELS;
        // Each entry is repeated in every word of its levels. The factors then move each word's two levels to the top
        // of its bytes.
        let order = table!(|i| i / LEVELS % 8 * 2 + i % 2; u8, 64);
        let factors = table!(|i| 256 >> (16 / LEVELS * (i % (LEVELS / 2) + 1)); u16, 32);
        // SAFETY: the caller vouches for the group, and each array is at least one vector long.
        let tops = unsafe {
            let packed = match LEVELS {
                8 => simd.broadcast_bytes(read(words, 8 * group)),
                _ => each_group!(simd, group, |each| narrow.broadcast_bytes(read(words, 16 * each))),
            };
            let repeated = simd.shuffle_bytes(packed, simd.load_ints(order.as_ptr()));
            simd.multiply_words::<false>(repeated, simd.load_ints(factors.as_ptr().cast()))
        };
        masked(simd, simd.shift_lanes(tops, [8 - bits as u32; 8]), (1 << bits) - 1)
    }
}

/// Packs each entry of a codebook, which has the `LEVELS` of four or eight weights, into a word. The low byte has the
/// levels of the even weights, and the high byte those of the odd ones.
pub const fn packed<const LENGTH: usize, const LEVELS: usize>(
    codebook: &[[u8; LEVELS]; LENGTH],
) -> Words<LENGTH> {
    let bits = 16 / LEVELS;
    let mut words = [0; LENGTH];
    let mut index = 0;
    while index < LENGTH * LEVELS {
        let weight = index % LEVELS;
        let level = codebook[index / LEVELS][weight] as u16;
        assert!(level >> bits == 0);
        words[index / LEVELS] |= level << (weight % 2 * 8 + weight / 2 * bits);
        index += 1;
    }
    Words(words)
}

/// Replaces 32 grid indices with their entries in a [`packed`] codebook.
#[inline(always)]
pub fn packed_entries<S: Simd, const LENGTH: usize>(
    simd: S,
    codebook: &Words<LENGTH>,
    mut words: [NarrowInts<S>; 2],
) -> [NarrowInts<S>; 2] {
    let found = simd.look_up_words(codebook, simd.join(words));
    // SAFETY: no vector is longer than two narrow ones.
    unsafe { simd.store_ints(words.as_mut_ptr().cast(), found) };
    words
}

/// Fills a vector with codebook entries of eight bytes.
#[inline(always)]
pub fn entries<S: Simd>(simd: S, entry: impl Fn(usize) -> [u8; 8]) -> S::Ints {
    let first = 0;
    each_group!(simd, first, |group| simd
        .narrow()
        .assemble_longs(four!(|run| u64::from_ne_bytes(entry(4 * group + run)))))
}

/// The same with entries of four bytes.
#[inline(always)]
pub fn short_entries<S: Simd>(simd: S, entry: impl Fn(usize) -> u32) -> S::Ints {
    let first = 0;
    each_group!(simd, first, |group| simd.narrow().assemble_ints(eight!(|run| entry(8 * group + run))))
}
