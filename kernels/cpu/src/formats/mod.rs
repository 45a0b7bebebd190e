//! How each quantized type is unpacked. That is all that a type adds, because the multiplications are shared.
//!
//! Every type is read a *span* of 256 weights at a time, which is a super-block of the K and IQ types and several
//! blocks of the others. A span unpacks to eight *groups* of 32 byte-sized quants, and their scales. A weight is
//! `scale * (quant - zero_point) - minimum`. The `preheat-quant` crate describes the layout of each block.

mod codebooks;
mod column_scales;
mod fields;
mod grids;
mod linear;
mod unpacking;

use std::mem::MaybeUninit;

pub use codebooks::*;
pub use column_scales::ColumnScales;
pub use fields::{Columns, Fields, MAX_WORDS, Runs};
pub use grids::GridIndices;
pub use linear::*;
use preheat_quant::TensorType;

use crate::inputs::SPAN;
use crate::simd::{NarrowFloats, Simd};

/// The `MAX_QUANT` of a type whose quants are signed bytes. The quants of the others are unsigned, and below this.
const SIGNED: usize = 128;

/// The scales and minimums of a span, with a lane for each group.
///
/// In a type with half scales, the first of each pair is for the groups' first 16 weights and the second for the rest.
pub struct Scales<S: Simd> {
    pub scales: [NarrowFloats<S>; 2],
    pub minimums: [NarrowFloats<S>; 2],
}

/// A quantized type. Each method needs `span` to point at `SPAN_BYTES` readable bytes.
pub trait Format {
    const KIND: TensorType;
    /// The largest magnitude of an unpacked quant, which decides how many products fit in a 16-bit sum.
    const MAX_QUANT: usize;
    /// The quant that stands for zero. It is a power of two or 0, and is 0 in a type with minimums.
    const ZERO_POINT: u32;
    /// Whether each half of a group has a scale of its own.
    const HAS_HALF_SCALES: bool;
    const HAS_MINIMUMS: bool;

    /// Where the quants lie, if they are plain bit fields. The type then has [`from_fields`](Self::from_fields).
    const FIELDS: Option<Runs> = None;
    /// Whether the type has [`column_scales`](Self::column_scales).
    const HAS_COLUMN_SCALES: bool = false;

    const SPAN_BYTES: usize = Self::KIND.bytes_for(SPAN);
    const IS_SIGNED: bool = Self::MAX_QUANT == SIGNED;
    /// Whether blocks are shorter than a span, so that a row can end within one.
    const HAS_SHORT_BLOCKS: bool = Self::KIND.block().0 < SPAN;
    const SCALES_PER_GROUP: usize = if Self::HAS_HALF_SCALES { 2 } else { 1 };

    /// The quants of `group` and, in a vector of 16 lanes, of the next group.
    unsafe fn quants<S: Simd>(simd: S, span: *const u8, grid: &GridIndices<S>, group: usize) -> S::Ints;
    unsafe fn scales<S: Simd>(simd: S, span: *const u8) -> Scales<S>;

    unsafe fn from_fields<S: Simd>(_simd: S, _fields: impl Fields<S>) -> S::Ints {
        unreachable!("the quants of {} are no plain bit fields", Self::KIND)
    }

    /// The scales of one span in each of `LANES` rows that lie `stride` bytes apart.
    unsafe fn column_scales<S: Simd>(_simd: S, _spans: *const u8, _stride: usize) -> ColumnScales<S> {
        unreachable!("the scales of {} are unpacked row by row", Self::KIND)
    }

    #[inline(always)]
    unsafe fn grid_indices<S: Simd>(simd: S, _span: *const u8) -> GridIndices<S> {
        GridIndices::zeros(simd)
    }
}

/// Whether the type's quants are signed but the instruction set multiplies only unsigned ones. They then go through
/// [`to_unsigned`].
pub const fn needs_unsigned<S: Simd, F: Format>() -> bool {
    F::IS_SIGNED && !S::SIGNED_QUANTS
}

/// Adds 128 to each signed byte.
#[inline(always)]
pub fn to_unsigned<S: Simd>(simd: S, quants: S::Ints) -> S::Ints {
    simd.xor(quants, unpacking::splat_byte(simd, 128))
}

/// The zero point of the type's quants as the instruction set multiplies them.
pub const fn zero_point<S: Simd, F: Format>() -> u32 {
    if needs_unsigned::<S, F>() { 128 } else { F::ZERO_POINT }
}

/// How many calls of [`Simd::add_products`] a partial sum can take without overflow. It is a power of two, and at most
/// the eight that a group needs.
pub const fn safe_steps<S: Simd, F: Format>() -> usize {
    let steps = i16::MAX as usize / (2 * F::MAX_QUANT * 127);
    if S::WIDE_SUMS || steps >= 8 { 8 } else { 1 << steps.ilog2() }
}

/// Room for a copy of a tile's last blocks, if they end within a span. Q8_0 has the longest span.
pub struct PaddedSpan([u8; Q8_0::SPAN_BYTES]);

impl PaddedSpan {
    /// Returns a pointer to a whole readable span that starts with `blocks`, which run to the end of the tile.
    ///
    /// If a row ends within the span, the rest is multiplied by activations of zero, so it may be the next row's bytes.
    /// Only at the end of the tile are the blocks copied to `room` and padded.
    #[inline(always)]
    pub fn whole<F: Format>(blocks: &[u8], room: &mut MaybeUninit<Self>) -> *const u8 {
        if !F::HAS_SHORT_BLOCKS || blocks.len() >= F::SPAN_BYTES {
            return blocks.as_ptr();
        }
        let bytes = &mut room.write(Self([0; _])).0;
        bytes[..blocks.len()].copy_from_slice(blocks);
        bytes.as_ptr()
    }
}

/// Defines a type and implements [`Format`] for it. The blocks are unsafe code that may read the span.
///
/// - The quants come from one of three blocks. A `fields` block reads them from [`Fields`], which it gets under the third
///   name, within the given [`Runs`]. A `vector` block gives a whole vector of the instruction set. A `group` block gives
///   one group as a narrow vector.
/// - `scales` gives an array of narrow vectors: the scales, and then the minimums if the type has them. With half
///   scales there are two of each. Its instruction set is the narrow one, and it may name the whole one too.
/// - `column_scales` is optional, and names a function.
/// - `grid_indices` is optional. It names the whole instruction set, and the [`GridIndices`] that it fills in. The
///   quants' block gets those under the fourth name.
macro_rules! define_format {
    (
        $name:ident, max_quant: $max_quant:expr, zero_point: $zero_point:literal,
        half_scales: $half_scales:literal, minimums: $minimums:literal;
        |$simd:ident, $span:ident, $group:ident $(, $grid:ident)?| $unit:ident $(($runs:expr))? $quants:block
        scales $(($wide:ident))? $scales:block
        $(column_scales($column_scales:path))?
        $(grid_indices($whole:ident, $result:ident) $grid_indices:block)?
    ) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub struct $name;

        impl Format for $name {
            const KIND: TensorType = TensorType::$name;
            const MAX_QUANT: usize = $max_quant;
            const ZERO_POINT: u32 = $zero_point;
            const HAS_HALF_SCALES: bool = $half_scales;
            const HAS_MINIMUMS: bool = $minimums;
            $(const FIELDS: Option<Runs> = Some($runs);)?

            $(
                const HAS_COLUMN_SCALES: bool = true;

                #[inline(always)]
                unsafe fn column_scales<S: Simd>(simd: S, spans: *const u8, stride: usize) -> ColumnScales<S> {
                    // SAFETY: the caller vouches for the spans.
                    unsafe { $column_scales(simd, spans, stride) }
                }
            )?

            $(
                #[inline(always)]
                unsafe fn grid_indices<S: Simd>($whole: S, $span: *const u8) -> GridIndices<S> {
                    let $simd = $whole.narrow();
                    let mut $result = GridIndices::zeros($whole);
                    // SAFETY: the caller vouches for the span, and the block reads only within it.
                    unsafe { $grid_indices };
                    $result
                }
            )?

            define_format!($unit |$simd, $span, $group $(, $grid)?| $quants);

            #[inline(always)]
            #[allow(unused_variables, reason = "some blocks use only the whole instruction set")]
            unsafe fn scales<S: Simd>(simd: S, $span: *const u8) -> Scales<S> {
                $(let $wide = simd;)?
                let $simd = simd.narrow();
                // SAFETY: the caller vouches for the span, and the block reads only within it.
                let all = unsafe { $scales };
                let second = Self::SCALES_PER_GROUP - 1;
                let last = all.len() - 1;
                Scales { scales: [all[0], all[second]], minimums: [all[last - second], all[last]] }
            }
        }
    };
    (fields |$simd:ident, $span:ident, $fields:ident| $quants:block) => {
        #[inline(always)]
        #[allow(unused_variables, reason = "a single field needs no further step")]
        unsafe fn from_fields<S: Simd>($simd: S, $fields: impl Fields<S>) -> S::Ints {
            // SAFETY: the caller vouches for the fields, and the block reads only within the runs.
            unsafe { $quants }
        }

        define_format!(vector |simd, span, group| { Self::from_fields(simd, Groups { simd, span, group }) });
    };
    (group |$simd:ident, $span:ident, $group:ident $(, $grid:ident)?| $quants:block) => {
        define_format!(vector |wide, $span, $group $(, $grid)?| {
            let $simd = wide.narrow();
            each_group!(wide, $group, |$group| $quants)
        });
    };
    (vector |$simd:ident, $span:ident, $group:ident $(, $grid:ident)?| $quants:block) => {
        #[inline(always)]
        #[allow(unused_variables, reason = "IQ1_S reads only its grid indices, and most types read none")]
        unsafe fn quants<S: Simd>($simd: S, $span: *const u8, grid: &GridIndices<S>, $group: usize) -> S::Ints {
            $(let $grid = grid;)?
            // SAFETY: the caller vouches for the span, and the block reads only within it and the grid indices.
            unsafe { $quants }
        }
    };
}
use define_format;

/// Evaluates `$work!(Type)`, where `Type` is the format of the quantized tensor type `$kind`.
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
pub(crate) use with_format;
