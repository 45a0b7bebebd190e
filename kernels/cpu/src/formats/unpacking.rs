//! The steps from which the types' unpacking is built. The unsafe ones need a pointer to a whole span, and offsets
//! that lie within it.

use crate::simd::{NarrowSimd, Simd};

/// Builds a constant array from an expression in the index of each element.
macro_rules! table {
    (|$index:ident| $value:expr; $kind:ty, $length:literal) => {
        const {
            let mut table = [0 as $kind; $length];
            let mut $index = 0;
            while $index < $length {
                table[$index] = $value as $kind;
                $index += 1;
            }
            table
        }
    };
}
pub(super) use table;

/// These three build an array of two, four or eight elements from an expression in the index. Unlike the closure of
/// `array::from_fn`, the expression is sure to be inlined, and so to be compiled for the kernel's instruction set.
macro_rules! two {
    (|$index:ident| $value:expr) => { array_of!($index, $value, 0 1) };
}
macro_rules! four {
    (|$index:ident| $value:expr) => { array_of!($index, $value, 0 1 2 3) };
}
macro_rules! eight {
    (|$index:ident| $value:expr) => { array_of!($index, $value, 0 1 2 3 4 5 6 7) };
}
macro_rules! array_of {
    ($index:ident, $value:expr, $($at:literal)+) => { [$({ let $index: usize = $at; $value }),+] };
}
pub(super) use {array_of, eight, four, two};

#[inline(always)]
pub unsafe fn read<T>(span: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the span, and the offset lies within it.
    unsafe { span.add(offset).cast::<T>().read_unaligned() }
}

#[inline(always)]
pub fn splat_byte<S: Simd>(simd: S, byte: u8) -> S::Ints {
    simd.splat_int(i32::from_ne_bytes([byte; 4]))
}

#[inline(always)]
pub fn masked<S: Simd>(simd: S, ints: S::Ints, mask: u8) -> S::Ints {
    simd.and(ints, splat_byte(simd, mask))
}

/// Reinterprets any 32 bytes as a narrow vector.
#[inline(always)]
pub fn vector<N: NarrowSimd, T: bytemuck::Pod>(simd: N, bytes: T) -> N::Ints {
    const { assert!(size_of::<T>() == 32) };
    // SAFETY: the value is 32 bytes long, as a narrow vector is.
    unsafe { simd.load_ints((&raw const bytes).cast()) }
}

/// Extracts a bit field from 32 bytes for each group of a vector. `place` maps a group to the offset of its bytes and
/// to how far right they are shifted before `mask` is applied.
#[inline(always)]
pub unsafe fn field<S: Simd>(
    simd: S,
    span: *const u8,
    group: usize,
    mask: u8,
    place: impl Fn(usize) -> (usize, i32),
) -> S::Ints {
    let (first_offset, first_shift) = place(group);
    let (second_offset, second_shift) = place(group + 1);
    // SAFETY: the caller vouches for the span. Only a vector of two groups reads the second offset, and it starts
    // at an even group, so the next group exists.
    let bytes =
        unsafe { simd.load_groups([span.wrapping_add(first_offset), span.wrapping_add(second_offset)]) };
    masked(simd, simd.shift_groups(bytes, [first_shift, second_shift]), mask)
}

/// Unpacks 16 bytes to their low nibbles followed by their high nibbles.
#[inline(always)]
pub unsafe fn nibbles<N: NarrowSimd>(simd: N, span: *const u8, offset: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    let bytes = simd.broadcast_bytes(unsafe { read(span, offset) });
    masked(simd, simd.shift_lanes(bytes, [0, 0, 0, 0, 4, 4, 4, 4]), 15)
}

/// Names a bit of a 16-byte source for each of 32 result bytes: the index of the source byte, and the bit's mask.
pub type BitSelectors = ([u8; 32], [u8; 32]);

/// Expands bits to bytes. Each byte is `value` if the bit of `word` that `bits` names for it is set, and 0 if not.
#[inline(always)]
pub fn where_bits<N: NarrowSimd>(simd: N, word: u32, bits: BitSelectors, value: u8) -> N::Ints {
    where_set(simd, simd.splat_int(word as i32), bits, value)
}

/// Like [`where_bits`], but each half of the result takes its bits from the same half of `words`.
#[inline(always)]
pub fn where_set<N: NarrowSimd>(simd: N, words: N::Ints, (bytes, masks): BitSelectors, value: u8) -> N::Ints {
    let bytes = simd.shuffle_bytes(words, vector(simd, bytes));
    let masks = vector(simd, masks);
    masked(simd, simd.equal_bytes(simd.and(bytes, masks), masks), value)
}

/// Builds [`BitSelectors`] from an expression that maps the index of a result byte to the number of its bit.
macro_rules! bits {
    (|$index:ident| $bit:expr) => { (table!(|$index| $bit / 8; u8, 32), table!(|$index| 1 << ($bit % 8); u8, 32)) };
}
pub(super) use bits;

pub const EACH_BIT: BitSelectors = bits!(|i| i);

/// For each of the eight groups, reads the f16 at `offset` of the block that holds the group.
#[inline(always)]
pub unsafe fn block_halves<F: super::Format, N: NarrowSimd>(
    simd: N,
    span: *const u8,
    offset: usize,
) -> N::Floats {
    let (weights, bytes) = F::KIND.block();
    // SAFETY: the caller vouches for the span, and the array has the eight values that the load reads.
    unsafe {
        let values: [u16; 8] = eight!(|group| read(span, group * 32 / weights * bytes + offset));
        simd.load_f16(values.as_ptr())
    }
}

/// Shifts each lane right by its own count, and applies `mask`.
#[inline(always)]
pub fn lane_fields<N: NarrowSimd>(simd: N, words: N::Ints, shifts: [u32; 8], mask: i32) -> N::Ints {
    simd.and(simd.shift_lanes(words, shifts), simd.splat_int(mask))
}

/// Computes `block_scale * (2 * scales + 1)`, which is how the IQ types scale a group.
#[inline(always)]
pub fn odd_times<N: NarrowSimd>(simd: N, scales: N::Floats, block_scale: N::Floats) -> N::Floats {
    simd.mul_add(scales, simd.add(block_scale, block_scale), block_scale)
}
