//! How each quantized type unpacks. This is all that a type adds: the multiplications are shared.
//!
//! Every type is read a *span* of 256 weights at a time, as eight *groups* of 32 byte-sized codes and their
//! scales. A weight is `scale * (code - zero) - minimum`. `quant` describes the layouts.

use super::super::simd::{Eight, NarrowSimd, Simd};
use super::inputs::SPAN;
use crate::quant::{TensorType, k_scales_and_minimums};

/// What a type's second set of eight numbers is.
#[derive(Clone, Copy)]
pub enum Second {
    Unused,
    /// Each group's minimum.
    Minimums,
    /// The scale of each group's second half.
    HalfScales,
}

/// The methods read one whole span at `span`, and are safe if it is there.
pub trait Format {
    const KIND: TensorType;
    /// The bits of a code. Codes of 8 bits are signed, and smaller ones are not.
    const BITS: u32;
    /// The code that stands for 0: a power of two, or 0.
    const ZERO: u32;
    const SECOND: Second;

    const SPAN_BYTES: usize = Self::KIND.bytes_for(SPAN);
    const HAS_MINIMUMS: bool = matches!(Self::SECOND, Second::Minimums);
    const HAS_HALVES: bool = matches!(Self::SECOND, Second::HalfScales);

    /// The codes of `group` and, in a wide vector, of the next.
    unsafe fn codes<S: Simd>(simd: S, span: *const u8, group: usize) -> S::Ints;
    /// Each group's scale, and what [`Self::SECOND`] says.
    unsafe fn scales<S: Simd>(simd: S, span: *const u8) -> [Eight<S>; 2];
}

/// The zero of the codes that [`multipliable_codes`] gives.
pub const fn zero<S: Simd, F: Format>() -> u32 {
    if F::BITS == 8 && S::WIDE_SUMS { 128 } else { F::ZERO }
}

/// Codes as [`add_products`] takes them: a wide sum needs unsigned ones, so signed codes are moved up by 128.
#[inline(always)]
pub unsafe fn multipliable_codes<S: Simd, F: Format>(simd: S, span: *const u8, group: usize) -> S::Ints {
    // SAFETY: the caller vouches for the span.
    let codes = unsafe { F::codes(simd, span, group) };
    if F::BITS == 8 && S::WIDE_SUMS { simd.xor(codes, splat_byte(simd, 128)) } else { codes }
}

#[inline(always)]
pub fn add_products<S: Simd, F: Format>(
    simd: S,
    partial: S::Ints,
    codes: S::Ints,
    inputs: S::Ints,
) -> S::Ints {
    if F::BITS == 8 {
        simd.add_products::<true>(partial, codes, inputs)
    } else {
        simd.add_products::<false>(partial, codes, inputs)
    }
}

/// Room for the last blocks of a row that ends within a span. Blocks of zeros have a scale of zero.
pub struct PaddedSpan([u8; Q8_0::SPAN_BYTES]);

impl PaddedSpan {
    #[inline(always)]
    pub fn new(blocks: &[u8]) -> Self {
        let mut bytes = [0; _];
        bytes[..blocks.len()].copy_from_slice(blocks);
        Self(bytes)
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }
}

#[inline(always)]
fn splat_byte<S: Simd>(simd: S, byte: u8) -> S::Ints {
    simd.splat_int(i32::from_ne_bytes([byte; 4]))
}

#[inline(always)]
unsafe fn read<T>(span: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the span, and the offsets below lie within it.
    unsafe { span.add(offset).cast::<T>().read_unaligned() }
}

/// The bits under `mask` of 32 bytes a group. `place` gives a group's offset, and how far down to shift.
#[inline(always)]
unsafe fn field<S: Simd>(
    simd: S,
    span: *const u8,
    group: usize,
    mask: u8,
    place: impl Fn(usize) -> (usize, i32),
) -> S::Ints {
    let (first, second) = (place(group), place(group + 1));
    // SAFETY: the caller vouches for the span. A vector that reads `second` starts at an even group.
    let bytes = unsafe { simd.load_groups([span.wrapping_add(first.0), span.wrapping_add(second.0)]) };
    simd.and(simd.shift_groups(bytes, [first.1, second.1]), splat_byte(simd, mask))
}

#[inline(always)]
unsafe fn scales_and_minimums<S: Simd>(simd: S, span: *const u8) -> [Eight<S>; 2] {
    let narrow = simd.narrow();
    // SAFETY: the caller vouches for the span.
    let (scale, minimum, packed) = unsafe { (read(span, 0), read(span, 2), read(span, 4)) };
    let (scales, minimums) = k_scales_and_minimums(packed);
    [
        narrow.mul(narrow.widen_bytes(scales), narrow.splat_f16(scale)),
        narrow.mul(narrow.widen_bytes(minimums), narrow.splat_f16(minimum)),
    ]
}

/// Implements [`Format`]. The two bodies may read the span.
macro_rules! format {
    (
        $name:ident, $bits:literal bits, zero $zero:literal, $second:ident;
        |$simd:ident, $span:ident, $group:ident| codes $codes:block scales $scales:block
    ) => {
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl Format for $name {
            const KIND: TensorType = TensorType::$name;
            const BITS: u32 = $bits;
            const ZERO: u32 = $zero;
            const SECOND: Second = Second::$second;

            #[inline(always)]
            unsafe fn codes<S: Simd>($simd: S, $span: *const u8, $group: usize) -> S::Ints {
                // SAFETY: the caller vouches for the span.
                unsafe { $codes }
            }

            #[inline(always)]
            unsafe fn scales<S: Simd>($simd: S, $span: *const u8) -> [Eight<S>; 2] {
                // SAFETY: the caller vouches for the span.
                unsafe { $scales }
            }
        }
    };
}

format! {
    Q8_0, 8 bits, zero 0, Unused;
    |simd, span, group|
    codes { field(simd, span, group, 0xff, |g| (g * 34 + 2, 0)) }
    scales {
        let halves: [u16; 8] = std::array::from_fn(|block| read(span, block * 34));
        [simd.narrow().load_f16(halves.as_ptr()); 2]
    }
}

format! {
    Q4_K, 4 bits, zero 0, Minimums;
    |simd, span, group|
    codes { field(simd, span, group, 0x0f, |g| (16 + g / 2 * 32, g as i32 % 2 * 4)) }
    scales { scales_and_minimums(simd, span) }
}

format! {
    Q5_K, 5 bits, zero 0, Minimums;
    |simd, span, group|
    codes {
        let low = field(simd, span, group, 0x0f, |g| (48 + g / 2 * 32, g as i32 % 2 * 4));
        simd.xor(low, field(simd, span, group, 0x10, |g| (16, g as i32 - 4)))
    }
    scales { scales_and_minimums(simd, span) }
}

format! {
    Q6_K, 6 bits, zero 32, HalfScales;
    |simd, span, group|
    codes {
        let low = field(simd, span, group, 0x0f, |g| (g / 4 * 64 + g % 2 * 32, g as i32 % 4 / 2 * 4));
        simd.xor(low, field(simd, span, group, 0x30, |g| (128 + g / 4 * 32, g as i32 % 4 * 2 - 4)))
    }
    scales {
        let narrow = simd.narrow();
        let ([first, second], scale) = (narrow.widen_alternate_bytes(read(span, 192)), read(span, 208));
        [narrow.mul(first, narrow.splat_f16(scale)), narrow.mul(second, narrow.splat_f16(scale))]
    }
}
