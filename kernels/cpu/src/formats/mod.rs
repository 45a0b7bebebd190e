//! How each quantized type unpacks. This is all that a type adds: the multiplications are shared.
//!
//! Every type is read a *span* of 256 weights at a time, as eight *groups* of 32 byte-sized codes and their
//! scales. A weight is `scale * (code - zero) - minimum`. `quant` describes the layouts.

mod codebooks;
mod linear;
mod pieces;

use std::mem::MaybeUninit;

pub use codebooks::*;
pub use linear::*;

use super::inputs::SPAN;
use crate::simd::{Eight, Simd};
use preheat_quant::TensorType;

/// The largest code of a type whose codes are signed bytes. Those of the others are unsigned, and below this.
const SIGNED: usize = 128;

/// For each group of a span. The second of each pair is for its second half, in a type that has halves.
pub struct Scales<S: Simd> {
    pub scales: [Eight<S>; 2],
    pub minimums: [Eight<S>; 2],
}

/// What a type works out for a whole span at once, for its groups to read: the numbers of its codebook's entries in
/// the first two vectors, and their signs in the third.
pub type Notes<S> = [<<S as Simd>::Narrow as Simd>::Ints; 3];

/// The methods read one whole span at `span`, and are safe if it is there.
pub trait Format {
    const KIND: TensorType;
    const LARGEST_CODE: usize;
    /// The code that stands for 0: a power of two, or 0. It is 0 where there are minimums.
    const ZERO: u32;
    /// Whether the halves of a group have scales of their own.
    const HAS_HALVES: bool;
    const HAS_MINIMUMS: bool;

    const SPAN_BYTES: usize = Self::KIND.bytes_for(SPAN);
    const IS_SIGNED: bool = Self::LARGEST_CODE == SIGNED;

    /// The codes of `group` and, in a wide vector, of the next.
    unsafe fn codes<S: Simd>(simd: S, span: *const u8, notes: &Notes<S>, group: usize) -> S::Ints;
    unsafe fn notes<S: Simd>(simd: S, span: *const u8) -> Notes<S>;
    unsafe fn scales<S: Simd>(simd: S, span: *const u8) -> Scales<S>;
}

/// The zero of the codes that [`multipliable_codes`] gives.
pub const fn zero<S: Simd, F: Format>() -> u32 {
    if F::IS_SIGNED && !S::SIGNED_CODES { 128 } else { F::ZERO }
}

/// Codes as [`add_products`] takes them: where it needs unsigned ones, signed codes are moved up by 128.
#[inline(always)]
pub unsafe fn multipliable_codes<S: Simd, F: Format>(
    simd: S,
    span: *const u8,
    notes: &Notes<S>,
    group: usize,
) -> S::Ints {
    // SAFETY: the caller vouches for the span.
    let codes = unsafe { F::codes(simd, span, notes, group) };
    if F::IS_SIGNED && !S::SIGNED_CODES { simd.xor(codes, pieces::splat_byte(simd, 128)) } else { codes }
}

#[inline(always)]
pub fn add_products<S: Simd, F: Format>(
    simd: S,
    partial: S::Ints,
    codes: S::Ints,
    inputs: S::Ints,
) -> S::Ints {
    if F::IS_SIGNED {
        simd.add_products::<true>(partial, codes, inputs)
    } else {
        simd.add_products::<false>(partial, codes, inputs)
    }
}

/// How many steps of [`add_products`] a partial sum can take before it might overflow, up to a group's eight.
pub const fn safe_steps<S: Simd, F: Format>() -> usize {
    let steps = i16::MAX as usize / (2 * F::LARGEST_CODE * 127);
    if S::WIDE_SUMS || steps >= 8 { 8 } else { 1 << steps.ilog2() }
}

/// Room for the last blocks of a tile that ends within a span.
pub struct PaddedSpan([u8; Q8_0::SPAN_BYTES]);

impl PaddedSpan {
    /// A whole span that starts with `blocks`. Where a row ends within it, the rest meets activations of zero, and so
    /// may as well be the next row's.
    #[inline(always)]
    pub fn whole<F: Format>(blocks: &[u8], room: &mut MaybeUninit<Self>) -> *const u8 {
        if F::KIND.block().0 == SPAN || blocks.len() >= F::SPAN_BYTES {
            return blocks.as_ptr();
        }
        let bytes = &mut room.write(Self([0; _])).0;
        bytes[..blocks.len()].copy_from_slice(blocks);
        bytes.as_ptr()
    }
}

/// Implements [`Format`]. The bodies may read the span.
///
/// `codes` gives a whole vector, and `group` one group as a narrow vector. `scales` gives an array of narrow
/// vectors: the scales, and then the minimums if there are any, each for both halves if they differ.
macro_rules! format {
    (
        $name:ident, codes up to $largest:expr, zero $zero:literal, halves $halves:literal, minimums $minimums:literal;
        |$simd:ident, $span:ident, $group:ident $(, $notes:ident)?| $how:ident $codes:block
        scales $scales:block $(notes $noting:block)?
    ) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub struct $name;

        impl Format for $name {
            const KIND: TensorType = TensorType::$name;
            const LARGEST_CODE: usize = $largest;
            const ZERO: u32 = $zero;
            const HAS_HALVES: bool = $halves;
            const HAS_MINIMUMS: bool = $minimums;

            #[inline(always)]
            unsafe fn notes<S: Simd>(simd: S, _span: *const u8) -> Notes<S> {
                let ($simd, mut _notes) = (simd.narrow(), [simd.narrow().splat_int(0); 3]);
                let _ = $simd;
                $(
                    let $span = _span;
                    // SAFETY: the caller vouches for the span.
                    _notes = unsafe { $noting };
                )?
                _notes
            }

            #[inline(always)]
            unsafe fn codes<S: Simd>($simd: S, $span: *const u8, _notes: &Notes<S>, $group: usize) -> S::Ints {
                $(let ($notes, _) = (_notes.as_ptr().cast::<u8>(), $span);)?
                // SAFETY: the caller vouches for the span.
                unsafe { format!($how, $simd, $group, $codes) }
            }

            #[inline(always)]
            unsafe fn scales<S: Simd>(simd: S, $span: *const u8) -> Scales<S> {
                let ($simd, halves) = (simd.narrow(), usize::from($halves));
                // SAFETY: the caller vouches for the span.
                let all = unsafe { $scales };
                Scales {
                    scales: [all[0], all[halves]],
                    minimums: [all[all.len() - 1 - halves], all[all.len() - 1]],
                }
            }
        }
    };
    (codes, $simd:ident, $group:ident, $codes:block) => {
        $codes
    };
    (group, $simd:ident, $group:ident, $codes:block) => {{
        let (wide, $simd) = ($simd, $simd.narrow());
        let first = $codes;
        wide.join([
            first,
            if S::LANES == 8 {
                first
            } else {
                let $group = $group + 1;
                $codes
            },
        ])
    }};
}
use format;

/// Calls `$work!(Type)` for the format of a quantized `$kind`.
macro_rules! with_format {
    ($kind:expr, $work:ident) => {
        with_format!(
            $kind, $work, Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 MXFP4 NVFP4
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS
        )
    };
    ($kind:expr, $work:ident, $($name:ident)+) => {
        match $kind {
            $(TensorType::$name => $work!(formats::$name),)+
            kind => unreachable!("{kind} is refused at load"),
        }
    };
}
pub(super) use with_format;
