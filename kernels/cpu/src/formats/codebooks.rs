//! The types whose quants go through tables: the IQ and FP4 types.
//!
//! A grid index selects an entry of the type's codebook, which has a *level* for each of four or eight weights. With
//! the weight's sign as its fourth bit, a level indexes a table of 16 bytes in a register. That gives the quant: the
//! weight's value plus the type's zero point.

use preheat_quant::{NVFP4_SCALES, TensorType, codebooks, iq1_m_unit, with_parity};

use super::fields::Groups;
use super::grids::{entries, packed, packed_entries, short_entries};
use super::unpacking::*;
use super::{Fields, Format, GridIndices, Runs, SIGNED, Scales, define_format};
use crate::simd::{NarrowSimd, Simd, Words};

const IQ4: [u8; 16] = table!(|i| codebooks::IQ4_VALUES[i]; u8, 16);
const FP4: [u8; 16] = table!(|i| codebooks::FP4_VALUES[i] + 16; u8, 16);

define_format! {
    IQ4_NL, max_quant: SIGNED, zero_point: 0, half_scales: false, minimums: false;
    |simd, span, source|
    fields(Runs::blocks(2, 16)) { look_up(simd, IQ4, source.nibbles(|g| g * 18 + 2)) }
    scales(wide) { [block_halves::<Self, _>(wide, span, 0)] }
}

const EACH_NIBBLE: [u32; 8] = table!(|i| 4 * i; u32, 8);

define_format! {
    IQ4_XS, max_quant: SIGNED, zero_point: 0, half_scales: false, minimums: false;
    |simd, span, source|
    fields(Runs::one(8..136)) { look_up(simd, IQ4, source.nibbles(|g| 8 + g * 16)) }
    scales {
        let low = lane_fields(simd, simd.splat_int(read(span, 4)), EACH_NIBBLE, 15);
        let top = lane_fields(simd, simd.splat_int(read(span, 0)), table!(|i| 12 + 2 * i; u32, 8), 48);
        [simd.mul(simd.to_floats(simd.add_ints(simd.xor(low, top), simd.splat_int(-32))), simd.splat_f16(read(span, 0)))]
    }
}

/// Looks up the scale of each of eight bytes in `table`.
#[inline(always)]
fn scales_in<N: NarrowSimd>(simd: N, table: &[f32; 256], bytes: [u8; 8]) -> N::Floats {
    simd.as_floats(vector(simd, eight!(|group| table[usize::from(bytes[group])])))
}

define_format! {
    MXFP4, max_quant: 28, zero_point: 16, half_scales: false, minimums: false;
    |simd, span, source|
    fields(Runs::blocks(1, 16)) { look_up(simd, FP4, source.nibbles(|g| g * 17 + 1)) }
    scales(wide) {
        // The byte is the exponent of a float. The smallest one, which stands for 2^-127, becomes 0. It is the high half
        // of its word in the blocks that start at an odd offset.
        let words = wide.gather_words(span, eight!(|group| group * 17 / 2 * 2), Self::SPAN_BYTES);
        let order = vector(simd, table!(|i| i / 4 * 2 + i / 4 % 2; u8, 32));
        let bytes = simd.shuffle_bytes(simd.broadcast_bytes(bytemuck::cast(words)), order);
        [simd.mul(simd.as_floats(lane_fields(simd, bytes, [1; 8], 255 << 23)), simd.splat(0.5))]
    }
}

define_format! {
    NVFP4, max_quant: 28, zero_point: 16, half_scales: true, minimums: false;
    |simd, span, group|
    vector {
        let bytes = each_group!(simd, group, |g| simd.narrow().broadcast_bytes(read(span, g / 2 * 36 + 4 + g % 2 * 16)));
        let order = vector(simd.narrow(), table!(|i| i / 16 * 8 + i % 8; u8, 32));
        let bytes = simd.shuffle_bytes(bytes, simd.join([order; 2]));
        look_up(simd, FP4, masked(simd, simd.shift_lanes(bytes, [0, 0, 4, 4, 0, 0, 4, 4]), 15))
    }
    scales { two!(|half| scales_in(simd, &NVFP4_SCALES, eight!(|g| read(span, g / 2 * 36 + g % 2 * 2 + half)))) }
}

/// The bit that is added to a level to make its weight negative.
const NEGATIVE: u8 = 8;

/// Assembles 32 grid indices from their low bytes at `offset` and their top `BITS` bits.
///
/// `tops` has a 16-bit word for each index, somewhere in which its top bits lie. Multiplying each four words by
/// `factors` shifts those bits to the top of their word.
#[inline(always)]
unsafe fn join_indices<const BITS: u32, N: NarrowSimd>(
    simd: N,
    span: *const u8,
    offset: usize,
    tops: [N::Ints; 2],
    factors: [u16; 4],
) -> [N::Ints; 2] {
    let word = |value: u32| simd.splat_int((value * 0x1_0001) as i32);
    two!(|half| {
        let highest = simd.multiply_words::<false>(tops[half], vector(simd, [factors; 4]));
        let highs =
            simd.and(simd.multiply_words::<true>(highest, word(256 << BITS)), word((256 << BITS) - 256));
        // SAFETY: the caller vouches for the span.
        simd.xor(unsafe { byte_words(simd, span, offset + 16 * half) }, highs)
    })
}

/// Repeats each of eight 16-bit words four times, as [`join_indices`] takes them.
#[inline(always)]
fn repeat_words<N: NarrowSimd>(simd: N, words: [u8; 16]) -> [N::Ints; 2] {
    let orders = [table!(|i| i / 8 * 2 + i % 2; u8, 32), table!(|i| 8 + i / 8 * 2 + i % 2; u8, 32)];
    two!(|half| simd.shuffle_bytes(simd.broadcast_bytes(words), vector(simd, orders[half])))
}

/// Extends each byte of seven sign bits to eight. The eighth makes the number of set bits even.
#[inline(always)]
fn with_parities<N: NarrowSimd>(simd: N, bytes: N::Ints) -> N::Ints {
    let folded = masked(simd, simd.xor(bytes, simd.shift_lanes(bytes, [4; 8])), 15);
    simd.xor(
        bytes,
        simd.shuffle_bytes(simd.broadcast_bytes(table!(|i| with_parity(i) & 128; u8, 16)), folded),
    )
}

/// Unpacks the sign bits of each group, from a word that starts with four runs of seven bits.
#[inline(always)]
fn packed_signs<N: NarrowSimd>(simd: N, words: N::Ints) -> N::Ints {
    let [a, b, c, d] =
        four!(|run| simd.and(simd.shift_left(words, run as u32), simd.splat_int(127 << (8 * run))));
    with_parities(simd, simd.xor(simd.xor(a, b), simd.xor(c, d)))
}

/// Turns levels, and a word of sign bits for each group, into quants, for a type with these magnitudes and this zero point.
macro_rules! signed {
    ($simd:ident, $magnitudes:ident, $zero:literal, $levels:expr, $signs:expr) => {{
        let quants = table!(|i| if i < 8 { $zero + codebooks::$magnitudes[i] } else { $zero - codebooks::$magnitudes[i - 8] }; u8, 16);
        look_up($simd, quants, $simd.set_where($levels, $signs, NEGATIVE))
    }};
}

#[inline(always)]
unsafe fn byte_at(span: *const u8, offset: usize) -> usize {
    // SAFETY: the caller vouches for the span.
    usize::from(unsafe { read::<u8>(span, offset) })
}

/// Reads the f16 scale at the start of a block, and multiplies it by `factor`.
#[inline(always)]
unsafe fn block_scale<N: NarrowSimd>(simd: N, span: *const u8, factor: f32) -> N::Floats {
    // SAFETY: the caller vouches for the span.
    simd.mul(simd.splat_f16(unsafe { read(span, 0) }), simd.splat(factor))
}

/// Computes each group's scale from the top nibble of its 32-bit word.
#[inline(always)]
fn word_scales<N: NarrowSimd>(simd: N, words: N::Ints, block_scale: N::Floats) -> [N::Floats; 1] {
    [odd_times(simd, simd.to_floats(simd.shift_lanes(words, [28; 8])), block_scale)]
}

/// Computes the scales of each group's halves from the two nibbles of its byte.
#[inline(always)]
fn nibble_scales<N: NarrowSimd>(simd: N, bytes: u64, block_scale: N::Floats) -> [N::Floats; 2] {
    two!(|half| odd_times(simd, simd.widen_bytes(bytes >> (4 * half) & (u64::MAX / 17)), block_scale))
}

/// Gathers the word with the signs and the scale of each group of IQ2_XXS.
#[inline(always)]
unsafe fn sign_words<N: NarrowSimd>(simd: N, span: *const u8) -> N::Ints {
    let mut words = [0u32; 16];
    // The barrier keeps the compiler from loading the words one by one.
    // SAFETY: the caller vouches for the span, and the array is two vectors long.
    unsafe {
        for half in 0..2 {
            let loaded = simd.barrier(simd.load_ints(span.add(2 + 32 * half)));
            simd.store_ints(words[8 * half..].as_mut_ptr().cast(), loaded);
        }
    }
    vector(simd, eight!(|group| words[2 * group + 1]))
}

/// Widens the 16 bytes at `offset` to words.
#[inline(always)]
unsafe fn byte_words<N: NarrowSimd>(simd: N, span: *const u8, offset: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    let bytes = simd.broadcast_bytes(unsafe { read(span, offset) });
    simd.and(simd.shuffle_bytes(bytes, vector(simd, table!(|i| i / 2; u8, 32))), simd.splat_int(0xff_00ff))
}

static IQ2_XXS_PACKED: Words<256> = packed(&codebooks::IQ2_XXS);
static IQ2_XS_PACKED: Words<512> = packed(&codebooks::IQ2_XS);
static IQ3_XXS_PACKED: Words<256> = packed(&codebooks::IQ3_XXS);
static IQ3_S_PACKED: Words<512> = packed(&codebooks::IQ3_S);

define_format! {
    IQ2_XXS, max_quant: 107, zero_point: 64, half_scales: false, minimums: false;
    |simd, span, group, grid|
    vector {
        let index = |run: usize| byte_at(span, 2 + (group + run / 4) * 8 + run % 4);
        let levels = if S::PERMUTES_WORDS {
            grid.packed_levels::<8>(simd, group)
        } else {
            entries(simd, #[inline(always)] |run| codebooks::IQ2_XXS[index(run)])
        };
        signed!(simd, IQ2_MAGNITUDES, 64, levels, grid.signs(group))
    }
    scales { word_scales(simd, sign_words(simd, span), block_scale(simd, span, 0.125)) }
    grid_indices(wide, grid) {
        grid.signs = packed_signs(simd, sign_words(simd, span));
        if S::PERMUTES_WORDS {
            let order = vector(simd, table!(|i| i % 16 / 8 * 8 + i % 8 / 2; u8, 32));
            let indices = two!(|half| simd.shuffle_bytes(simd.load_ints(span.add(2 + 32 * half)), order));
            grid.words[0] = packed_entries(wide, &IQ2_XXS_PACKED, indices);
        }
    }
}

define_format! {
    IQ2_XS, max_quant: 107, zero_point: 64, half_scales: true, minimums: false;
    |simd, span, group, grid|
    vector {
        let levels = if S::PERMUTES_WORDS {
            grid.packed_levels::<8>(simd, group)
        } else {
            grid.indexed_levels(simd, &codebooks::IQ2_XS, group)
        };
        signed!(simd, IQ2_MAGNITUDES, 64, levels, grid.signs(group))
    }
    scales { nibble_scales(simd, read(span, 66), block_scale(simd, span, 0.125)) }
    grid_indices(wide, grid) {
        let first = simd.load_ints(span.add(2));
        let second = simd.load_ints(span.add(34));
        let nine_bits = simd.splat_int(0x1ff_01ff);
        let signs = simd.pack_words(two!(|half| lane_fields(simd, [first, second][half], [9; 8], 0x7f_007f)));
        let indices = [simd.and(first, nine_bits), simd.and(second, nine_bits)];
        grid.words[0] = if S::PERMUTES_WORDS { packed_entries(wide, &IQ2_XS_PACKED, indices) } else { indices };
        grid.signs = with_parities(simd, signs);
    }
}

define_format! {
    IQ2_S, max_quant: 107, zero_point: 64, half_scales: true, minimums: false;
    |simd, span, group, grid|
    vector {
        let signs = group_words::<S>(span, group, |g| 34 + g * 4);
        signed!(simd, IQ2_MAGNITUDES, 64, grid.indexed_levels(simd, &codebooks::IQ2_S, group), signs)
    }
    scales { nibble_scales(simd, read(span, 74), block_scale(simd, span, 0.125)) }
    grid_indices(wide, grid) {
        let bytes = simd.broadcast_bytes(read(span, 66));
        let orders = [table!(|i| i / 8; u8, 32), table!(|i| 4 + i / 8; u8, 32)];
        let tops = two!(|half| simd.shuffle_bytes(bytes, vector(simd, orders[half])));
        grid.words[0] = join_indices::<2, _>(simd, span, 2, tops, [1 << 14, 1 << 12, 1 << 10, 1 << 8]);
    }
}

define_format! {
    IQ3_XXS, max_quant: 126, zero_point: 64, half_scales: false, minimums: false;
    |simd, span, group, grid|
    vector {
        let index = |run: usize| byte_at(span, 2 + group * 8 + run);
        let levels = if S::PERMUTES_WORDS {
            grid.packed_levels::<4>(simd, group)
        } else {
            short_entries(simd, #[inline(always)] |run| u32::from_ne_bytes(codebooks::IQ3_XXS[index(run)]))
        };
        signed!(simd, IQ3_XXS_MAGNITUDES, 64, levels, grid.signs(group))
    }
    scales { word_scales(simd, simd.load_ints(span.add(66)), block_scale(simd, span, 0.25)) }
    grid_indices(wide, grid) {
        grid.signs = packed_signs(simd, simd.load_ints(span.add(66)));
        if S::PERMUTES_WORDS {
            grid.words = two!(|half| {
                packed_entries(wide, &IQ3_XXS_PACKED, two!(|part| byte_words(simd, span, 2 + 32 * half + 16 * part)))
            });
        }
    }
}

/// IQ3_S's codebook by the low byte of a grid index. The low nibbles are the levels if the index's ninth bit is clear,
/// and the high nibbles if it is set. That bit can then be applied after the look-up, to a whole group at once.
static IQ3_S_PAIRS: [u32; 256] = table!(|low| u32::from_ne_bytes(codebooks::IQ3_S[low]) | u32::from_ne_bytes(codebooks::IQ3_S[256 + low]) << 4; u32, 256);

/// Assembles the 16 grid indices of a quarter of an IQ3_S span.
#[inline(always)]
unsafe fn iq3_s_indices<N: NarrowSimd>(simd: N, span: *const u8, quarter: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    let lows = unsafe { byte_words(simd, span, 2 + 16 * quarter) };
    // SAFETY: as above.
    let ninth_bits = simd.broadcast_bytes(unsafe { read(span, 66) });
    // Each of those bytes belongs to eight indices. The factors move an index's own bit to the ninth place.
    let order = simd.add_ints(vector(simd, table!(|i| i / 16; u8, 32)), splat_byte(simd, 2 * quarter as u8));
    let factors = vector(simd, table!(|i| 256 >> (i % 8); u16, 16));
    let highs = simd.multiply_words::<false>(simd.shuffle_bytes(ninth_bits, order), factors);
    simd.xor(lows, simd.and(highs, simd.splat_int(0x100_0100)))
}

define_format! {
    IQ3_S, max_quant: 31, zero_point: 16, half_scales: false, minimums: false;
    |simd, span, group, grid|
    vector {
        let levels = if S::PERMUTES_WORDS {
            grid.packed_levels::<4>(simd, group)
        } else {
            let pairs = short_entries(simd, #[inline(always)] |run| IQ3_S_PAIRS[byte_at(span, 2 + group * 8 + run)]);
            // This read puts the ninth bits of the vector's groups into the upper half of the word.
            let ninth_bits = simd.splat_int(read(span, 64 + group));
            let positions = simd.load_ints(table!(|i| 14 + i; u32, 16).as_ptr().cast());
            let shifts = simd.and(simd.shift_right(ninth_bits, positions), simd.splat_int(4));
            masked(simd, simd.shift_right(pairs, shifts), 7)
        };
        signed!(simd, IQ3_S_MAGNITUDES, 16, levels, group_words::<S>(span, group, |g| 74 + g * 4))
    }
    scales {
        let scales = lane_fields(simd, simd.splat_int(read(span, 106)), EACH_NIBBLE, 15);
        [odd_times(simd, simd.to_floats(scales), block_scale(simd, span, 1.0))]
    }
    grid_indices(wide, grid) {
        if S::PERMUTES_WORDS {
            grid.words = two!(|half| {
                packed_entries(wide, &IQ3_S_PACKED, two!(|part| iq3_s_indices(simd, span, 2 * half + part)))
            });
        }
    }
}

define_format! {
    IQ1_S, max_quant: 2, zero_point: 0, half_scales: false, minimums: true;
    |simd, span, group, grid|
    vector { grid.indexed_levels(simd, &codebooks::IQ1, group) }
    scales {
        let words = simd.shuffle_bytes(simd.broadcast_bytes(read(span, 34)), vector(simd, table!(|i| i / 4 * 2 + 1; u8, 32)));
        let scales = odd_times(simd, simd.to_floats(lane_fields(simd, words, [4; 8], 7)), block_scale(simd, span, 1.0));
        // A weight is its level, minus 1, plus a delta of ±1/8. So the minimum is 7/8 or 9/8 of the scale.
        let zeros = simd.mul_add(simd.to_floats(simd.shift_lanes(words, [31; 8])), simd.splat(0.25), simd.splat(0.875));
        [scales, simd.mul(scales, zeros)]
    }
    grid_indices(wide, grid) {
        let tops = repeat_words(simd, read(span, 34));
        grid.words[0] = join_indices::<3, _>(simd, span, 2, tops, [1 << 13, 1 << 10, 1 << 7, 1 << 4]);
    }
}

define_format! {
    IQ1_M, max_quant: 25, zero_point: 16, half_scales: true, minimums: false;
    |simd, span, group, grid|
    vector {
        // Each index has a nibble whose top bit is the sign of its delta. Both words of an entry get that nibble.
        let nibbles = simd.splat_int(read(span, 32 + group * 2));
        let nibbles = simd.shift_right(nibbles, simd.load_ints(table!(|i| i / 2 * 4; u32, 16).as_ptr().cast()));
        let nibbles = simd.shuffle_bytes(nibbles, simd.broadcast_bytes(table!(|i| i / 4 * 4; u8, 16)));
        let levels = simd.xor(grid.indexed_levels(simd, &codebooks::IQ1, group), masked(simd, nibbles, NEGATIVE));
        // The quants count in eighths, so that they can include the delta.
        look_up(simd, table!(|i| 9 + i % 4 * 8 - i / 8 * 2; u8, 16), levels)
    }
    scales {
        let packed: u64 = read(span, 48);
        let block_scale = simd.mul(simd.splat_f16(iq1_m_unit(packed)), simd.splat(0.125));
        let words = vector(simd, eight!(|group| (packed >> (group / 4 * 32)) as u32));
        let first = lane_fields(simd, words, table!(|i| i % 4 / 2 * 16 + i % 2 * 6; u32, 8), 63);
        two!(|half| odd_times(simd, simd.to_floats(lane_fields(simd, first, [3 * half as u32; 8], 7)), block_scale))
    }
    grid_indices(wide, grid) {
        let tops = repeat_words(simd, read(span, 32));
        grid.words[0] = join_indices::<3, _>(simd, span, 0, tops, [1 << 13, 1 << 9, 1 << 5, 1 << 1]);
    }
}
