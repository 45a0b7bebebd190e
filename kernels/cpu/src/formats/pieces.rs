//! The steps that unpackings are made of. Those that take a span read within it.

use crate::simd::{NarrowSimd, Simd};

/// A constant array, from an expression in its index.
macro_rules! table {
    (|$index:ident| $value:expr; $kind:ty, $length:literal) => {
        const {
            let (mut table, mut $index) = ([0 as $kind; $length], 0);
            while $index < $length {
                table[$index] = $value as $kind;
                $index += 1;
            }
            table
        }
    };
}
pub(super) use table;

/// `[f(0), …]`, which unlike `array::from_fn` is sure to be inlined.
macro_rules! four {
    (|$index:ident| $value:expr) => { four!($index, $value, 0 1 2 3) };
    ($index:ident, $value:expr, $($at:literal)+) => { [$({ let $index: usize = $at; $value }),+] };
}
macro_rules! eight {
    (|$index:ident| $value:expr) => { four!($index, $value, 0 1 2 3 4 5 6 7) };
}
pub(super) use {eight, four};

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

/// Any 32 bytes as a vector.
#[inline(always)]
pub fn vector<N: NarrowSimd, T: bytemuck::Pod>(simd: N, bytes: T) -> N::Ints {
    const { assert!(size_of::<T>() == 32) };
    // SAFETY: they are a narrow vector long.
    unsafe { simd.load_ints((&raw const bytes).cast()) }
}

/// The bits under `mask` of 32 bytes a group. `place` gives a group's offset, and how far down to shift.
#[inline(always)]
pub unsafe fn field<S: Simd>(
    simd: S,
    span: *const u8,
    group: usize,
    mask: u8,
    place: impl Fn(usize) -> (usize, i32),
) -> S::Ints {
    let (first, second) = (place(group), place(group + 1));
    // SAFETY: the caller vouches for the span. A vector that reads `second` starts at an even group.
    let bytes = unsafe { simd.load_groups([span.wrapping_add(first.0), span.wrapping_add(second.0)]) };
    masked(simd, simd.shift_groups(bytes, [first.1, second.1]), mask)
}

/// The low nibbles of 16 bytes, and then the high.
#[inline(always)]
pub unsafe fn nibbles<N: NarrowSimd>(simd: N, span: *const u8, offset: usize) -> N::Ints {
    // SAFETY: the caller vouches for the span.
    let bytes = simd.twice(unsafe { read(span, offset) });
    masked(simd, simd.shift_lanes(bytes, [0, 0, 0, 0, 4, 4, 4, 4]), 15)
}

/// For each byte, `value` if `word` has the bit with the number in `bits`, and otherwise 0.
#[inline(always)]
pub fn where_bits<N: NarrowSimd>(simd: N, word: u32, bits: ([u8; 32], [u8; 32]), value: u8) -> N::Ints {
    where_set(simd, simd.splat_int(word as i32), bits, value)
}

/// The same for the bits of each half of a vector.
#[inline(always)]
pub fn where_set<N: NarrowSimd>(
    simd: N,
    words: N::Ints,
    (bytes, masks): ([u8; 32], [u8; 32]),
    value: u8,
) -> N::Ints {
    let (bytes, masks) = (simd.look_up(words, vector(simd, bytes)), vector(simd, masks));
    masked(simd, simd.equal_bytes(simd.and(bytes, masks), masks), value)
}

/// The `bits` of [`where_bits`], from an expression in the byte's index.
macro_rules! bits {
    (|$index:ident| $bit:expr) => { (table!(|$index| $bit / 8; u8, 32), table!(|$index| 1 << ($bit % 8); u8, 32)) };
}
pub(super) use bits;

pub const EACH_BIT: ([u8; 32], [u8; 32]) = bits!(|i| i);

/// The f16 at `offset` of the block that holds each group.
#[inline(always)]
pub unsafe fn block_halves<F: super::Format, N: NarrowSimd>(
    simd: N,
    span: *const u8,
    offset: usize,
) -> N::Floats {
    let (weights, bytes) = F::KIND.block();
    // SAFETY: the caller vouches for the span, and the halves are a narrow vector's worth.
    unsafe {
        let halves: [u16; 8] = eight!(|group| read(span, group * 32 / weights * bytes + offset));
        simd.load_f16(halves.as_ptr())
    }
}

/// In each lane, the bits under `mask` from that lane's shift on.
#[inline(always)]
pub fn lane_fields<N: NarrowSimd>(simd: N, words: N::Ints, shifts: [u32; 8], mask: i32) -> N::Ints {
    simd.and(simd.shift_lanes(words, shifts), simd.splat_int(mask))
}

/// `unit * (2 * codes + 1)`.
#[inline(always)]
pub fn odd_times<N: NarrowSimd>(simd: N, codes: N::Floats, unit: N::Floats) -> N::Floats {
    simd.mul_add(codes, simd.add(unit, unit), unit)
}
