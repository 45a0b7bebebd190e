//! The types whose quants are evenly spaced: the legacy, K and ternary types.

use preheat_quant::{TensorType, k_scales_and_minimums, q3_k_scales};

use super::unpacking::*;
use super::{Format, GridIndices, SIGNED, Scales, define_format};
use crate::simd::{NarrowSimd, Simd};

define_format! {
    Q1_0, max_quant: 2, zero_point: 1, half_scales: false, minimums: false;
    |simd, span, group|
    group { where_bits(simd, read(span, group / 4 * 18 + 2 + group % 4 * 4), EACH_BIT, 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

define_format! {
    Q2_0, max_quant: 3, zero_point: 1, half_scales: false, minimums: false;
    |simd, span, group|
    group {
        // Each source byte is copied four times, and each copy keeps one of its bit pairs. The pair is then folded into
        // the low nibble, and a table moves it to the lowest two bits.
        let bytes = vector(simd, [read::<u64>(span, group / 2 * 18 + 2 + group % 2 * 8); 4]);
        let pairs = simd.and(simd.shuffle_bytes(bytes, vector(simd, table!(|i| i / 4; u8, 32))), simd.splat_int(0xc030_0c03u32 as i32));
        let low = masked(simd, simd.xor(pairs, simd.shift_lanes(pairs, [4; 8])), 15);
        simd.shuffle_bytes(simd.broadcast_bytes(table!(|i| (i | i >> 2) & 3; u8, 16)), low)
    }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

define_format! {
    Q4_0, max_quant: 15, zero_point: 8, half_scales: false, minimums: false;
    |simd, span, group|
    group { nibbles(simd, span, group * 18 + 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

/// The scales and minimums of Q4_1 and Q5_1. Their blocks store an offset that is added, so it is negated.
#[inline(always)]
unsafe fn scales_and_offsets<F: Format, N: NarrowSimd>(simd: N, span: *const u8) -> [N::Floats; 2] {
    // SAFETY: the caller vouches for the span.
    unsafe {
        [block_halves::<F, _>(simd, span, 0), simd.sub(simd.splat(0.0), block_halves::<F, _>(simd, span, 2))]
    }
}

define_format! {
    Q4_1, max_quant: 15, zero_point: 0, half_scales: false, minimums: true;
    |simd, span, group|
    group { nibbles(simd, span, group * 20 + 4) }
    scales { scales_and_offsets::<Self, _>(simd, span) }
}

/// Unpacks a block of Q5_0 or Q5_1 from its four bytes of fifth bits at `offset` and the nibbles after them.
#[inline(always)]
unsafe fn five_bits<N: NarrowSimd>(simd: N, span: *const u8, offset: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    unsafe { simd.xor(nibbles(simd, span, offset + 4), where_bits(simd, read(span, offset), EACH_BIT, 16)) }
}

define_format! {
    Q5_0, max_quant: 31, zero_point: 16, half_scales: false, minimums: false;
    |simd, span, group|
    group { five_bits(simd, span, group * 22 + 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

define_format! {
    Q5_1, max_quant: 31, zero_point: 0, half_scales: false, minimums: true;
    |simd, span, group|
    group { five_bits(simd, span, group * 24 + 4) }
    scales { scales_and_offsets::<Self, _>(simd, span) }
}

define_format! {
    Q8_0, max_quant: SIGNED, zero_point: 0, half_scales: false, minimums: false;
    |simd, span, group|
    vector { field(simd, span, group, 0xff, |g| (g * 34 + 2, 0)) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

/// Unpacks two-bit quants from the 64 bytes at `offset`, of which each 32 hold four groups.
#[inline(always)]
unsafe fn bit_pairs<S: Simd>(simd: S, span: *const u8, group: usize, offset: usize) -> S::Ints {
    // SAFETY: the caller vouches for the span.
    unsafe { field(simd, span, group, 3, |g| (offset + g / 4 * 32, g as i32 % 4 * 2)) }
}

/// The scales of both halves of each group: 16 signed bytes, each times the f16 `block_scale`.
#[inline(always)]
fn half_scales<N: NarrowSimd>(simd: N, bytes: [u8; 16], block_scale: u16) -> [N::Floats; 2] {
    let [first, second] = simd.widen_alternate_bytes(bytes);
    let block_scale = simd.splat_f16(block_scale);
    [simd.mul(first, block_scale), simd.mul(second, block_scale)]
}

define_format! {
    Q2_K, max_quant: 3, zero_point: 0, half_scales: true, minimums: true;
    |simd, span, group|
    vector { bit_pairs(simd, span, group, 16) }
    scales {
        const NIBBLES: u128 = u128::MAX / 17;
        let packed: u128 = read(span, 0);
        let [a, b] = half_scales(simd, (packed & NIBBLES).to_ne_bytes(), read(span, 80));
        let [c, d] = half_scales(simd, (packed >> 4 & NIBBLES).to_ne_bytes(), read(span, 82));
        [a, b, c, d]
    }
}

define_format! {
    Q3_K, max_quant: 7, zero_point: 4, half_scales: true, minimums: false;
    |simd, span, group|
    vector { simd.xor(bit_pairs(simd, span, group, 32), field(simd, span, group, 4, |g| (0, g as i32 - 2))) }
    scales { half_scales(simd, q3_k_scales(read(span, 96)), read(span, 108)) }
}

/// The scales and minimums of Q4_K and Q5_K.
#[inline(always)]
unsafe fn scales_and_minimums<N: NarrowSimd>(simd: N, span: *const u8) -> [N::Floats; 2] {
    // SAFETY: the caller vouches for the span.
    unsafe {
        let block_scale = read(span, 0);
        let block_minimum = read(span, 2);
        let (scales, minimums) = k_scales_and_minimums(read(span, 4));
        [
            simd.mul(simd.widen_bytes(scales), simd.splat_f16(block_scale)),
            simd.mul(simd.widen_bytes(minimums), simd.splat_f16(block_minimum)),
        ]
    }
}

define_format! {
    Q4_K, max_quant: 15, zero_point: 0, half_scales: false, minimums: true;
    |simd, span, group|
    vector { field(simd, span, group, 0x0f, |g| (16 + g / 2 * 32, g as i32 % 2 * 4)) }
    scales { scales_and_minimums(simd, span) }
}

define_format! {
    Q5_K, max_quant: 31, zero_point: 0, half_scales: false, minimums: true;
    |simd, span, group|
    vector {
        let low = field(simd, span, group, 0x0f, |g| (48 + g / 2 * 32, g as i32 % 2 * 4));
        simd.xor(low, field(simd, span, group, 0x10, |g| (16, g as i32 - 4)))
    }
    scales { scales_and_minimums(simd, span) }
}

define_format! {
    Q6_K, max_quant: 63, zero_point: 32, half_scales: true, minimums: false;
    |simd, span, group|
    vector {
        let low = field(simd, span, group, 0x0f, |g| (g / 4 * 64 + g % 2 * 32, g as i32 % 4 / 2 * 4));
        simd.xor(low, field(simd, span, group, 0x30, |g| (128 + g / 4 * 32, g as i32 % 4 * 2 - 4)))
    }
    scales { half_scales(simd, read(span, 192), read(span, 208)) }
}

define_format! {
    TQ1_0, max_quant: 2, zero_point: 1, half_scales: false, minimums: false;
    |simd, span, group|
    group {
        let (bytes, powers): (_, [u32; 8]) = match group {
            ..5 => (simd.load_ints(span), [[1, 3, 9, 27, 81][group]; 8]),
            5 => (simd.broadcast_bytes(read(span, 32)), [1, 1, 1, 1, 3, 3, 3, 3]),
            6 => (simd.broadcast_bytes(read(span, 32)), [9, 9, 9, 9, 27, 27, 27, 27]),
            _ => (vector(simd, [read::<[u32; 4]>(span, 32), [read(span, 48); 4]]), [81, 81, 81, 81, 1, 3, 9, 27]),
        };
        // A byte is a fraction in base 3. In the top of a 16-bit word, multiplying it by a power of 3 drops the digits
        // before the wanted one, and the high word of a further product with 3 is that digit.
        let powers = vector(simd, eight!(|lane| powers[lane] * 0x1_0001));
        let three = simd.splat_int(0x3_0003);
        let even = simd.multiply_words::<false>(bytes, simd.shift_left(powers, 8));
        let odd = simd.multiply_words::<false>(simd.and(bytes, simd.splat_int(!0x00ff_00ff)), powers);
        simd.xor(simd.multiply_words::<true>(even, three), simd.shift_left(simd.multiply_words::<true>(odd, three), 8))
    }
    scales { [simd.splat_f16(read(span, 52))] }
}

define_format! {
    TQ2_0, max_quant: 3, zero_point: 1, half_scales: false, minimums: false;
    |simd, span, group|
    vector { bit_pairs(simd, span, group, 0) }
    scales { [simd.splat_f16(read(span, 64))] }
}
