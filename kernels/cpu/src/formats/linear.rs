//! The types whose codes are evenly spaced: the legacy, K and ternary ones.

use super::pieces::*;
use super::{Format, Notes, SIGNED, Scales, format};
use crate::simd::{NarrowSimd, Simd};
use preheat_quant::{TensorType, k_scales_and_minimums, q3_k_scales};

format! {
    Q1_0, codes up to 2, zero 1, halves false, minimums false;
    |simd, span, group|
    group { where_bits(simd, read(span, group / 4 * 18 + 2 + group % 4 * 4), EACH_BIT, 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

format! {
    Q2_0, codes up to 3, zero 1, halves false, minimums false;
    |simd, span, group|
    group {
        // Each byte keeps its own pair where it was, and then in the low nibble, from where a table moves it down.
        let bytes = vector(simd, [read::<u64>(span, group / 2 * 18 + 2 + group % 2 * 8); 4]);
        let pairs = simd.and(simd.look_up(bytes, vector(simd, table!(|i| i / 4; u8, 32))), simd.splat_int(0xc030_0c03u32 as i32));
        let low = masked(simd, simd.xor(pairs, simd.shift_lanes(pairs, [4; 8])), 15);
        simd.look_up(simd.twice(table!(|i| (i | i >> 2) & 3; u8, 16)), low)
    }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

format! {
    Q4_0, codes up to 15, zero 8, halves false, minimums false;
    |simd, span, group|
    group { nibbles(simd, span, group * 18 + 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

#[inline(always)]
unsafe fn scales_and_offsets<F: Format, N: NarrowSimd>(simd: N, span: *const u8) -> [N::Floats; 2] {
    // SAFETY: the caller vouches for the span.
    unsafe {
        [block_halves::<F, _>(simd, span, 0), simd.sub(simd.splat(0.0), block_halves::<F, _>(simd, span, 2))]
    }
}

format! {
    Q4_1, codes up to 15, zero 0, halves false, minimums true;
    |simd, span, group|
    group { nibbles(simd, span, group * 20 + 4) }
    scales { scales_and_offsets::<Self, _>(simd, span) }
}

#[inline(always)]
unsafe fn five_bits<N: NarrowSimd>(simd: N, span: *const u8, offset: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    unsafe { simd.xor(nibbles(simd, span, offset + 4), where_bits(simd, read(span, offset), EACH_BIT, 16)) }
}

format! {
    Q5_0, codes up to 31, zero 16, halves false, minimums false;
    |simd, span, group|
    group { five_bits(simd, span, group * 22 + 2) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

format! {
    Q5_1, codes up to 31, zero 0, halves false, minimums true;
    |simd, span, group|
    group { five_bits(simd, span, group * 24 + 4) }
    scales { scales_and_offsets::<Self, _>(simd, span) }
}

format! {
    Q8_0, codes up to SIGNED, zero 0, halves false, minimums false;
    |simd, span, group|
    codes { field(simd, span, group, 0xff, |g| (g * 34 + 2, 0)) }
    scales { [block_halves::<Self, _>(simd, span, 0)] }
}

/// The pairs of bits that start at `offset`, four groups to 32 bytes.
#[inline(always)]
unsafe fn bit_pairs<S: Simd>(simd: S, span: *const u8, group: usize, offset: usize) -> S::Ints {
    // SAFETY: the caller vouches for the span.
    unsafe { field(simd, span, group, 3, |g| (offset + g / 4 * 32, g as i32 % 4 * 2)) }
}

/// For both halves of each group: a signed byte times the f16 `unit`.
#[inline(always)]
fn half_scales<N: NarrowSimd>(simd: N, bytes: [u8; 16], unit: u16) -> [N::Floats; 2] {
    let ([first, second], unit) = (simd.widen_alternate_bytes(bytes), simd.splat_f16(unit));
    [simd.mul(first, unit), simd.mul(second, unit)]
}

format! {
    Q2_K, codes up to 3, zero 0, halves true, minimums true;
    |simd, span, group|
    codes { bit_pairs(simd, span, group, 16) }
    scales {
        const NIBBLES: u128 = u128::MAX / 17;
        let packed: u128 = read(span, 0);
        let [a, b] = half_scales(simd, (packed & NIBBLES).to_ne_bytes(), read(span, 80));
        let [c, d] = half_scales(simd, (packed >> 4 & NIBBLES).to_ne_bytes(), read(span, 82));
        [a, b, c, d]
    }
}

format! {
    Q3_K, codes up to 7, zero 4, halves true, minimums false;
    |simd, span, group|
    codes { simd.xor(bit_pairs(simd, span, group, 32), field(simd, span, group, 4, |g| (0, g as i32 - 2))) }
    scales { half_scales(simd, q3_k_scales(read(span, 96)), read(span, 108)) }
}

#[inline(always)]
unsafe fn scales_and_minimums<N: NarrowSimd>(simd: N, span: *const u8) -> [N::Floats; 2] {
    // SAFETY: the caller vouches for the span.
    let (scale, minimum, packed) = unsafe { (read(span, 0), read(span, 2), read(span, 4)) };
    let (scales, minimums) = k_scales_and_minimums(packed);
    [
        simd.mul(simd.widen_bytes(scales), simd.splat_f16(scale)),
        simd.mul(simd.widen_bytes(minimums), simd.splat_f16(minimum)),
    ]
}

format! {
    Q4_K, codes up to 15, zero 0, halves false, minimums true;
    |simd, span, group|
    codes { field(simd, span, group, 0x0f, |g| (16 + g / 2 * 32, g as i32 % 2 * 4)) }
    scales { scales_and_minimums(simd, span) }
}

format! {
    Q5_K, codes up to 31, zero 0, halves false, minimums true;
    |simd, span, group|
    codes {
        let low = field(simd, span, group, 0x0f, |g| (48 + g / 2 * 32, g as i32 % 2 * 4));
        simd.xor(low, field(simd, span, group, 0x10, |g| (16, g as i32 - 4)))
    }
    scales { scales_and_minimums(simd, span) }
}

format! {
    Q6_K, codes up to 63, zero 32, halves true, minimums false;
    |simd, span, group|
    codes {
        let low = field(simd, span, group, 0x0f, |g| (g / 4 * 64 + g % 2 * 32, g as i32 % 4 / 2 * 4));
        simd.xor(low, field(simd, span, group, 0x30, |g| (128 + g / 4 * 32, g as i32 % 4 * 2 - 4)))
    }
    scales { half_scales(simd, read(span, 192), read(span, 208)) }
}

format! {
    TQ1_0, codes up to 2, zero 1, halves false, minimums false;
    |simd, span, group|
    group {
        let (bytes, powers): (_, [u32; 8]) = match group {
            ..5 => (simd.load_ints(span), [[1, 3, 9, 27, 81][group]; 8]),
            5 => (simd.twice(read(span, 32)), [1, 1, 1, 1, 3, 3, 3, 3]),
            6 => (simd.twice(read(span, 32)), [9, 9, 9, 9, 27, 27, 27, 27]),
            _ => (vector(simd, [read::<[u32; 4]>(span, 32), [read(span, 48); 4]]), [81, 81, 81, 81, 1, 3, 9, 27]),
        };
        // In the top byte of 16 bits, a product drops the digits before, and its overflow by 3 is the next one.
        let (powers, three) = (vector(simd, eight!(|lane| powers[lane] * 0x1_0001)), simd.splat_int(0x3_0003));
        let even = simd.multiply_words::<false>(bytes, simd.shift_left(powers, 8));
        let odd = simd.multiply_words::<false>(simd.and(bytes, simd.splat_int(!0x00ff_00ff)), powers);
        simd.xor(simd.multiply_words::<true>(even, three), simd.shift_left(simd.multiply_words::<true>(odd, three), 8))
    }
    scales { [simd.splat_f16(read(span, 52))] }
}

format! {
    TQ2_0, codes up to 3, zero 1, halves false, minimums false;
    |simd, span, group|
    codes { bit_pairs(simd, span, group, 0) }
    scales { [simd.splat_f16(read(span, 64))] }
}
