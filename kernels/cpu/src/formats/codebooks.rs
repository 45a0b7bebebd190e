//! The types whose codes go through tables: the IQ and FP4 ones.
//!
//! A codebook gives levels. With a sign as its fourth bit, a level indexes a table of 16 in a register, which
//! gives the value raised by the type's zero.

use super::pieces::*;
use super::{Format, Notes, SIGNED, Scales, format};
use crate::simd::{NarrowSimd, Simd};
use preheat_quant::{NVFP4_SCALES, TensorType, codebooks as books, iq1_m_unit, with_parity};

const IQ4: [u8; 16] = table!(|i| books::IQ4_VALUES[i]; u8, 16);
const FP4: [u8; 16] = table!(|i| books::FP4_VALUES[i] + 16; u8, 16);

format! {
    IQ4_NL, codes up to SIGNED, zero 0, halves false, minimums false;
    |simd, span, group|
    group { simd.look_up(simd.twice(IQ4), nibbles(simd, span, group * 18 + 2)) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

const EACH_NIBBLE: [u32; 8] = table!(|i| 4 * i; u32, 8);

format! {
    IQ4_XS, codes up to SIGNED, zero 0, halves false, minimums false;
    |simd, span, group|
    group { simd.look_up(simd.twice(IQ4), nibbles(simd, span, 8 + group * 16)) }
    scales {
        let low = lane_fields(simd, simd.splat_int(read(span, 4)), EACH_NIBBLE, 15);
        let top = lane_fields(simd, simd.splat_int(read(span, 0)), table!(|i| 12 + 2 * i; u32, 8), 48);
        [simd.mul(simd.to_floats(simd.add_ints(simd.xor(low, top), simd.splat_int(-32))), simd.splat_f16(read(span, 0)))]
    }
}

/// The scale in `table` for each of eight bytes.
#[inline(always)]
fn scales_in<N: NarrowSimd>(simd: N, table: &[f32; 256], bytes: [u8; 8]) -> N::Floats {
    simd.as_floats(vector(simd, eight!(|group| table[usize::from(bytes[group])])))
}

format! {
    MXFP4, codes up to 28, zero 16, halves false, minimums false;
    |simd, span, group|
    group { simd.look_up(simd.twice(FP4), nibbles(simd, span, group * 17 + 1)) }
    scales {
        // The byte is a float's exponent. The smallest, which stands for 2^-127, becomes 0.
        let exponents = vector(simd, eight!(|group| u32::from(read::<u8>(span, group * 17))));
        [simd.mul(simd.as_floats(simd.shift_left(exponents, 23)), simd.splat(0.5))]
    }
}

format! {
    NVFP4, codes up to 28, zero 16, halves true, minimums false;
    |simd, span, group|
    group {
        let bytes = simd.twice(read(span, group / 2 * 36 + 4 + group % 2 * 16));
        let bytes = simd.look_up(bytes, vector(simd, table!(|i| i / 16 * 8 + i % 8; u8, 32)));
        simd.look_up(simd.twice(FP4), masked(simd, simd.shift_lanes(bytes, [0, 0, 4, 4, 0, 0, 4, 4]), 15))
    }
    scales { four!(half, scales_in(simd, &NVFP4_SCALES, eight!(|g| read(span, g / 2 * 36 + g % 2 * 2 + half))), 0 1) }
}

const NEGATIVE: u8 = 8;

/// The `index`th value of a vector of the notes. Volatile, so that it stays a load: the compiler would take it from a
/// register, which is slower.
#[inline(always)]
unsafe fn noted<T>(notes: *const u8, vector: usize, index: usize) -> T {
    // SAFETY: the caller keeps within the notes, which are aligned for any number.
    unsafe { notes.add(32 * vector).cast::<T>().add(index).read_volatile() }
}

/// The levels of a group's four entries, whose numbers have been noted.
#[inline(always)]
unsafe fn noted_levels<N: NarrowSimd>(simd: N, book: &[[u8; 8]], notes: *const u8, group: usize) -> N::Ints {
    // SAFETY: a type's notes have no more bits than its book has entries for.
    let levels =
        unsafe { four!(|run| *book.get_unchecked(usize::from(noted::<u16>(notes, 0, group * 4 + run)))) };
    entries(simd, levels)
}

/// The numbers of 32 entries, from their low bytes at `offset` and from `tops`. For each entry of each half of the
/// span, that has a word, which the `factors` shift up until the entry's `BITS` further bits are its highest.
#[inline(always)]
unsafe fn numbers<const BITS: u32, N: NarrowSimd>(
    simd: N,
    span: *const u8,
    offset: usize,
    tops: [N::Ints; 2],
    factors: [u16; 4],
) -> [N::Ints; 3] {
    let word = |value: u32| simd.splat_int((value * 0x1_0001) as i32);
    let [first, second] = four!(half, {
        // SAFETY: the caller vouches for the span.
        let lows = simd.look_up(simd.twice(unsafe { read(span, offset + 16 * half) }), vector(simd, table!(|i| i / 2; u8, 32)));
        let highest = simd.multiply_words::<false>(tops[half], vector(simd, [factors; 4]));
        let highs = simd.and(simd.multiply_words::<true>(highest, word(256 << BITS)), word((256 << BITS) - 256));
        simd.xor(simd.and(lows, word(255)), highs)
    }, 0 1);
    [first, second, simd.splat_int(0)]
}

/// Each of eight words four times over, as [`numbers`] takes them.
#[inline(always)]
fn each_word<N: NarrowSimd>(simd: N, words: [u8; 16]) -> [N::Ints; 2] {
    let orders = [table!(|i| i / 8 * 2 + i % 2; u8, 32), table!(|i| 8 + i / 8 * 2 + i % 2; u8, 32)];
    four!(half, simd.look_up(simd.twice(words), vector(simd, orders[half])), 0 1)
}

/// Adds to each byte of seven sign bits the eighth, which makes their count even.
#[inline(always)]
fn with_parities<N: NarrowSimd>(simd: N, bytes: N::Ints) -> N::Ints {
    let folded = masked(simd, simd.xor(bytes, simd.shift_lanes(bytes, [4; 8])), 15);
    simd.xor(bytes, simd.look_up(simd.twice(table!(|i| with_parity(i) & 128; u8, 16)), folded))
}

/// Notes of the signs alone, from a word for each group that starts with four runs of seven.
#[inline(always)]
fn packed_signs<N: NarrowSimd>(simd: N, words: N::Ints) -> [N::Ints; 3] {
    let [a, b, c, d] =
        four!(|run| simd.and(simd.shift_left(words, run as u32), simd.splat_int(127 << (8 * run))));
    [simd.splat_int(0), simd.splat_int(0), with_parities(simd, simd.xor(simd.xor(a, b), simd.xor(c, d)))]
}

#[inline(always)]
fn entries<N: NarrowSimd>(simd: N, entries: [[u8; 8]; 4]) -> N::Ints {
    vector(simd, four!(|run| u64::from_ne_bytes(entries[run])))
}

/// Codes from levels and signs.
macro_rules! signed {
    ($simd:ident, $magnitudes:ident, $zero:literal, $levels:expr, $signs:expr) => {{
        let codes = table!(|i| if i < 8 { $zero + books::$magnitudes[i] } else { $zero - books::$magnitudes[i - 8] }; u8, 16);
        $simd.look_up($simd.twice(codes), $simd.xor($levels, $signs))
    }};
}

#[inline(always)]
unsafe fn byte_at(span: *const u8, offset: usize) -> usize {
    // SAFETY: the caller vouches for the span.
    usize::from(unsafe { read::<u8>(span, offset) })
}

/// The f16 that starts a block, times `factor`.
#[inline(always)]
unsafe fn unit<N: NarrowSimd>(simd: N, span: *const u8, factor: f32) -> N::Floats {
    // SAFETY: the caller vouches for the span.
    simd.mul(simd.splat_f16(unsafe { read(span, 0) }), simd.splat(factor))
}

/// From the top nibble of each group's word.
#[inline(always)]
fn word_scales<N: NarrowSimd>(simd: N, words: N::Ints, unit: N::Floats) -> [N::Floats; 1] {
    [odd_times(simd, simd.to_floats(simd.shift_lanes(words, [28; 8])), unit)]
}

/// From the two nibbles of each group's byte.
#[inline(always)]
fn nibble_scales<N: NarrowSimd>(simd: N, bytes: u64, unit: N::Floats) -> [N::Floats; 2] {
    four!(half, odd_times(simd, simd.widen_bytes(bytes >> (4 * half) & (u64::MAX / 17)), unit), 0 1)
}

#[inline(always)]
unsafe fn odd_words<N: NarrowSimd>(simd: N, span: *const u8) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    vector(simd, eight!(|group| unsafe { read::<u32>(span, 6 + group * 8) }))
}

format! {
    IQ2_XXS, codes up to 107, zero 64, halves false, minimums false;
    |simd, span, group, notes|
    group {
        let levels = entries(simd, four!(|run| books::IQ2_XXS[byte_at(span, 2 + group * 8 + run)]));
        signed!(simd, IQ2_MAGNITUDES, 64, levels, where_bits(simd, noted(notes, 2, group), EACH_BIT, NEGATIVE))
    }
    scales { word_scales(simd, odd_words(simd, span), unit(simd, span, 0.125)) }
    notes { packed_signs(simd, odd_words(simd, span)) }
}

format! {
    IQ2_XS, codes up to 107, zero 64, halves true, minimums false;
    |simd, span, group, notes|
    group {
        let bits = if group < 4 { bits!(|i| (i / 8 * 16 + i % 8)) } else { bits!(|i| (i / 8 * 16 + 8 + i % 8)) };
        let signs = where_set(simd, vector(simd, [noted::<u64>(notes, 2, group % 4); 4]), bits, NEGATIVE);
        signed!(simd, IQ2_MAGNITUDES, 64, noted_levels(simd, &books::IQ2_XS, notes, group), signs)
    }
    scales { nibble_scales(simd, read(span, 66), unit(simd, span, 0.125)) }
    notes {
        // The signs of the span's first half go in the even bytes, and those of its second in the odd.
        let (first, second, nine) = (simd.load_ints(span.add(2)), simd.load_ints(span.add(34)), simd.splat_int(0x1ff_01ff));
        let signs = simd.xor(lane_fields(simd, first, [9; 8], 0x7f_007f), lane_fields(simd, second, [1; 8], 0x7f00_7f00));
        [simd.and(first, nine), simd.and(second, nine), with_parities(simd, signs)]
    }
}

format! {
    IQ2_S, codes up to 107, zero 64, halves true, minimums false;
    |simd, span, group, notes|
    group {
        let signs = where_bits(simd, read(span, 34 + group * 4), EACH_BIT, NEGATIVE);
        signed!(simd, IQ2_MAGNITUDES, 64, noted_levels(simd, &books::IQ2_S, notes, group), signs)
    }
    scales { nibble_scales(simd, read(span, 74), unit(simd, span, 0.125)) }
    notes {
        let (bytes, orders) = (simd.twice(read(span, 66)), [table!(|i| i / 8; u8, 32), table!(|i| 4 + i / 8; u8, 32)]);
        numbers::<2, _>(simd, span, 2, four!(half, simd.look_up(bytes, vector(simd, orders[half])), 0 1), [1 << 14, 1 << 12, 1 << 10, 1 << 8])
    }
}

format! {
    IQ3_XXS, codes up to 126, zero 64, halves false, minimums false;
    |simd, span, group, notes|
    group {
        let levels = eight!(|run| u32::from_ne_bytes(books::IQ3_XXS[byte_at(span, 2 + group * 8 + run)]));
        let signs = where_bits(simd, noted(notes, 2, group), EACH_BIT, NEGATIVE);
        signed!(simd, IQ3_XXS_MAGNITUDES, 64, vector(simd, levels), signs)
    }
    scales { word_scales(simd, simd.load_ints(span.add(66)), unit(simd, span, 0.25)) }
    notes { packed_signs(simd, simd.load_ints(span.add(66))) }
}

/// For each low byte of an entry's number: its levels in the low nibbles, and in the high those of the entry
/// with the ninth bit too. So that bit can choose after the look-up, for a whole group at once.
static IQ3_S_PAIRS: [u32; 256] = table!(|low| u32::from_ne_bytes(books::IQ3_S[low]) | u32::from_ne_bytes(books::IQ3_S[256 + low]) << 4; u32, 256);

format! {
    IQ3_S, codes up to 31, zero 16, halves false, minimums false;
    |simd, span, group|
    group {
        let pairs = vector(simd, eight!(|run| IQ3_S_PAIRS[byte_at(span, 2 + group * 8 + run)]));
        // The word ends with the group's ninth bits.
        let shifts = lane_fields(simd, simd.splat_int(read(span, 63 + group)), table!(|i| 22 + i; u32, 8), 4);
        let levels = masked(simd, simd.shift_by(pairs, shifts), 7);
        signed!(simd, IQ3_S_MAGNITUDES, 16, levels, where_bits(simd, read(span, 74 + group * 4), EACH_BIT, NEGATIVE))
    }
    scales {
        let codes = lane_fields(simd, simd.splat_int(read(span, 106)), EACH_NIBBLE, 15);
        [odd_times(simd, simd.to_floats(codes), unit(simd, span, 1.0))]
    }
}

format! {
    IQ1_S, codes up to 2, zero 0, halves false, minimums true;
    |simd, span, group, notes|
    group { noted_levels(simd, &books::IQ1, notes, group) }
    scales {
        let words = simd.look_up(simd.twice(read(span, 34)), vector(simd, table!(|i| i / 4 * 2 + 1; u8, 32)));
        let scales = odd_times(simd, simd.to_floats(lane_fields(simd, words, [4; 8], 7)), unit(simd, span, 1.0));
        // A level is 1 too high, and the move is an eighth up or down.
        let zeros = simd.mul_add(simd.to_floats(simd.shift_lanes(words, [31; 8])), simd.splat(0.25), simd.splat(0.875));
        [scales, simd.mul(scales, zeros)]
    }
    notes { numbers::<3, _>(simd, span, 2, each_word(simd, read(span, 34)), [1 << 13, 1 << 10, 1 << 7, 1 << 4]) }
}

format! {
    IQ1_M, codes up to 25, zero 16, halves true, minimums false;
    |simd, span, group, notes|
    group {
        let is_down = where_bits(simd, read(span, 32 + group * 2), bits!(|i| (i / 8 * 4 + 3)), NEGATIVE);
        // In eighths.
        let codes = table!(|i| 9 + i % 4 * 8 - i / 8 * 2; u8, 16);
        simd.look_up(simd.twice(codes), simd.xor(noted_levels(simd, &books::IQ1, notes, group), is_down))
    }
    scales {
        let packed: u64 = read(span, 48);
        let unit = simd.mul(simd.splat_f16(iq1_m_unit(packed)), simd.splat(0.125));
        let words = vector(simd, eight!(|group| (packed >> (group / 4 * 32)) as u32));
        let first = lane_fields(simd, words, table!(|i| i % 4 / 2 * 16 + i % 2 * 6; u32, 8), 63);
        four!(half, odd_times(simd, simd.to_floats(lane_fields(simd, first, [3 * half as u32; 8], 7)), unit), 0 1)
    }
    notes { numbers::<3, _>(simd, span, 0, each_word(simd, read(span, 32)), [1 << 13, 1 << 9, 1 << 5, 1 << 1]) }
}
