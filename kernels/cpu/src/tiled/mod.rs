//! Quantized weights times many tokens. This is the kernel of prefill, which is bound by arithmetic.
//!
//! A *panel* of rows is unpacked once into the L1 cache and transposed, so that each lane of a vector belongs to one
//! row. Four bytes of a token, broadcast, are then multiplied with a whole vector of rows in one instruction. The
//! scales apply once for each group, and no sum ever crosses lanes.
//!
//! Only the unpacking is compiled for each type. Types whose unpacked panels are alike share a microkernel.

mod microkernel;
mod unpack;

use std::mem::MaybeUninit;

use crate::formats::{Format, needs_unsigned};
use crate::inputs::{Inputs, SPAN, SPAN_GROUPS};
use crate::simd::Simd;
use crate::{Tile, Weights};

/// A panel has this many vectors of rows.
const VECTORS: usize = 2;
/// The 32 quants of a group are multiplied in this many steps of four.
const STEPS: usize = 8;
/// The most tokens that a microkernel multiplies at once.
const MAX_TOKENS: usize = 4;
/// The spans of a panel with vectors of eight lanes, which then takes 18 to 24 KiB. With 16 lanes it has half as many.
const MAX_PANEL_SPANS: usize = 4;

/// One group of 32 columns of a panel.
#[repr(C)]
struct PanelGroup<S: Simd> {
    quants: [[S::Ints; VECTORS]; STEPS],
    /// The scales and then the minimums, with as many of each as the type has for a group.
    scales: [[S::Floats; VECTORS]; 4],
}

type PanelSpan<S> = [PanelGroup<S>; SPAN_GROUPS];

/// An unpacked panel, and where it lies in its tile.
struct Panel<'a, S: Simd> {
    spans: &'a [PanelSpan<S::Base>],
    first_span: usize,
    first_row: usize,
}

/// The weights that the microkernel prefetches. It advances by `step` bytes twice for each group that it multiplies.
struct Prefetch {
    next: *const u8,
    step: usize,
}

/// Unpacks the span with the given index of some rows, each of which has the given size in bytes.
type Unpack<S> = fn(S, &[u8], usize, usize, &mut MaybeUninit<PanelSpan<S>>);
/// Multiplies a panel with all the inputs.
type Microkernel<S> = fn(S, &Panel<S>, &Inputs, &mut [Tile], &mut Prefetch);

/// Multiplies at most a tile of rows with each of the inputs.
pub fn multiply<S: Simd, F: Format>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let unpack = if const { needs_unsigned::<S, F>() } {
        unpack::unpack::<S::Base, F, true>
    } else {
        unpack::unpack::<S::Base, F, false>
    };
    multiply_panels(simd, unpack, microkernel::for_format::<S, F>(), weights, inputs, out);
}

#[inline(never)]
fn multiply_panels<S: Simd>(
    simd: S,
    unpack: Unpack<S::Base>,
    microkernel: Microkernel<S>,
    weights: Weights,
    inputs: Inputs,
    out: &mut [Tile],
) {
    let row_bytes = weights.kind.bytes_for(weights.width);
    let row_spans = weights.width.div_ceil(SPAN);
    let panel_spans = MAX_PANEL_SPANS * 8 / S::LANES;
    let panel_rows = VECTORS * S::LANES;
    // The next rows' bytes are prefetched evenly, over all the groups that are multiplied for these rows.
    let groups = row_spans * SPAN_GROUPS * out.len().div_ceil(MAX_TOKENS);
    let prefetch_step = (panel_rows * row_bytes).div_ceil(2 * groups);
    let mut storage = [const { MaybeUninit::uninit() }; MAX_PANEL_SPANS];

    for (index, rows) in weights.bytes.chunks(panel_rows * row_bytes).enumerate() {
        let mut prefetch = Prefetch { next: rows.as_ptr_range().end, step: prefetch_step };
        for first_span in (0..row_spans).step_by(panel_spans) {
            let spans = &mut storage[..panel_spans.min(row_spans - first_span)];
            for (span, unpacked) in (first_span..).zip(&mut *spans) {
                unpack(simd.base(), rows, row_bytes, span, unpacked);
            }
            // SAFETY: `unpack` wrote every quant of these spans, and the scales that the type's microkernel reads.
            let spans = unsafe { spans.assume_init_ref() };
            let panel = Panel { spans, first_span, first_row: index * panel_rows };
            microkernel(simd, &panel, &inputs, out, &mut prefetch);
        }
    }
}
