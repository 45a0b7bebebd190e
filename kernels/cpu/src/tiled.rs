//! Quantized weights times many tokens: the kernel of prefill, which is bound by arithmetic.
//!
//! A *panel* of rows is unpacked once into the L1 cache and transposed, so that each lane of a vector is one
//! row. Four bytes of a token, broadcast, then meet a whole vector of rows in one instruction, the scales
//! apply once a group, and no sum ever crosses lanes.

use std::mem::MaybeUninit;

use super::formats::{Format, PaddedSpan, Scales, add_products, multipliable_codes, safe_steps, zero};
use super::inputs::{GROUP, Inputs, SPAN, SPAN_GROUPS, Span};
use super::{Tile, Weights};
use crate::simd::{MAX_LANES, Simd, eight_times};

/// A panel is this many vectors of rows.
const VECTORS: usize = 2;
/// A group's 32 codes take this many steps of four.
const STEPS: usize = 8;
/// The spans of a narrow panel, which then touches 18 to 24 KiB. A wide one has half as many.
const MAX_PANEL_SPANS: usize = 4;

/// One group of columns of a panel.
#[repr(C)]
struct Columns<S: Simd> {
    codes: [[S::Ints; VECTORS]; STEPS],
    /// The scales and then the minimums, as many of each as the format has.
    scales: [[S::Floats; VECTORS]; 4],
}

type PanelSpan<S> = [Columns<S>; SPAN_GROUPS];

#[inline(always)]
pub fn multiply<S: Simd, F: Format>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    let row_bytes = F::KIND.bytes_for(weights.width);
    let (spans, panel_spans) = (weights.width.div_ceil(SPAN), MAX_PANEL_SPANS * 8 / S::LANES);
    let panel_bytes = VECTORS * S::LANES * row_bytes;
    let mut storage = [const { MaybeUninit::<PanelSpan<S>>::uninit() }; MAX_PANEL_SPANS];

    for (index, rows) in weights.bytes.chunks(panel_bytes).enumerate() {
        // The next panel's bytes are fetched evenly while this one is multiplied.
        let rounds = spans * SPAN_GROUPS * out.len().div_ceil(4);
        let mut ahead = Ahead { next: rows.as_ptr_range().end, step: panel_bytes.div_ceil(2 * rounds) };
        for first_span in (0..spans).step_by(panel_spans) {
            let panel = &mut storage[..panel_spans.min(spans - first_span)];
            for (span, unpacked) in (first_span..).zip(&mut *panel) {
                simd.run(
                    #[inline(always)]
                    || unpack::<S, F>(simd, rows, row_bytes, span, unpacked),
                );
            }
            // SAFETY: `unpack` wrote every field of each of these.
            let panel = unsafe { panel.assume_init_ref() };
            let place = Place { inputs, first_span, first_row: index * VECTORS * S::LANES };
            for (block, out) in out.chunks_mut(4).enumerate() {
                match out.len() {
                    4 => multiply_tokens::<S, F, 4>(simd, panel, &place, block * 4, out, &mut ahead),
                    3 => multiply_tokens::<S, F, 3>(simd, panel, &place, block * 4, out, &mut ahead),
                    2 => multiply_tokens::<S, F, 2>(simd, panel, &place, block * 4, out, &mut ahead),
                    _ => multiply_tokens::<S, F, 1>(simd, panel, &place, block * 4, out, &mut ahead),
                }
            }
        }
    }
}

/// Where a panel lies in its matrix.
struct Place<'a> {
    inputs: Inputs<'a>,
    first_span: usize,
    first_row: usize,
}

/// Weights to prefetch, two steps a round.
struct Ahead {
    next: *const u8,
    step: usize,
}

/// Unpacks one span of up to a panel of rows. Where rows are lacking, the last is repeated.
#[inline(always)]
fn unpack<S: Simd, F: Format>(
    simd: S,
    rows: &[u8],
    row_bytes: usize,
    span: usize,
    out: &mut MaybeUninit<PanelSpan<S>>,
) {
    let (narrow, out) = (simd.narrow(), out.as_mut_ptr().cast::<Columns<S>>());
    let (start, last_row) = (span * F::SPAN_BYTES, rows.len() - row_bytes);
    let mut padded = [const { MaybeUninit::<PaddedSpan>::uninit() }; MAX_LANES];
    for vector in 0..VECTORS {
        let mut sources = [rows.as_ptr(); MAX_LANES];
        for (lane, (source, padded)) in sources.iter_mut().zip(&mut padded).enumerate().take(S::LANES) {
            let row = ((vector * S::LANES + lane) * row_bytes).min(last_row);
            *source = PaddedSpan::whole::<F>(&rows[row + start..], padded);
        }
        // SAFETY: each source is a whole span, and `out` is a span's worth of columns.
        unsafe {
            let mut notes = [const { MaybeUninit::uninit() }; MAX_LANES];
            for lane in 0..S::LANES {
                notes[lane].write(F::notes(simd, sources[lane]));
            }
            eight_times!(|index| {
                let group = index * S::LANES / 8;
                if group < SPAN_GROUPS {
                    let mut square = [simd.splat_int(0); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = multipliable_codes::<S, F>(
                            simd,
                            sources[lane],
                            notes[lane].assume_init_ref(),
                            group,
                        );
                    }
                    simd.transpose(&mut square);
                    for (step, codes) in square.into_iter().enumerate().take(S::LANES) {
                        (*out.add(group + step / STEPS)).codes[step % STEPS][vector] = codes;
                    }
                }
            });
            for first_lane in (0..S::LANES).step_by(8) {
                let (mut squares, halves) =
                    ([[narrow.splat_int(0); MAX_LANES]; 4], 1 + usize::from(F::HAS_HALVES));
                for lane in 0..8 {
                    let Scales { scales, minimums } = F::scales(simd, sources[first_lane + lane]);
                    for half in 0..halves {
                        (squares[half][lane], squares[halves + half][lane]) =
                            (narrow.bits(scales[half]), narrow.bits(minimums[half]));
                    }
                }
                for (set, square) in
                    squares.iter_mut().enumerate().take(halves << usize::from(F::HAS_MINIMUMS))
                {
                    narrow.transpose(square);
                    for (group, &scales) in square.iter().enumerate().take(SPAN_GROUPS) {
                        let lanes = (&raw mut (*out.add(group)).scales[set][vector]).cast::<f32>();
                        narrow.store_ints(lanes.add(first_lane).cast(), scales);
                    }
                }
            }
        }
    }
}

/// Adds a panel's products with `TOKENS` tokens to `out`, or starts `out` if the panel begins its rows.
#[inline(always)]
fn multiply_tokens<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    panel: &[PanelSpan<S>],
    place: &Place,
    first_token: usize,
    out: &mut [Tile],
    ahead: &mut Ahead,
) {
    let mut inputs = [&[][..]; TOKENS];
    let mut sums = [std::ptr::null_mut::<f32>(); TOKENS];
    for (token, out) in out[..TOKENS].iter_mut().enumerate() {
        inputs[token] = &place.inputs.spans_of(first_token + token)[place.first_span..][..panel.len()];
        let out = &mut out[place.first_row..][..VECTORS * S::LANES];
        if place.first_span == 0 {
            out.fill(0.0);
        }
        sums[token] = out.as_mut_ptr();
    }
    simd.run(
        #[inline(always)]
        || {
            let Ahead { mut next, step } = *ahead;
            for (index, groups) in panel.iter().enumerate() {
                let spans = std::array::from_fn(|token| &inputs[token][index]);
                let groups_left = (place.inputs.width - (place.first_span + index) * SPAN).div_ceil(GROUP);
                let count = if F::KIND.block().0 < SPAN { groups_left.min(SPAN_GROUPS) } else { SPAN_GROUPS };
                for (group, columns) in groups[..count].iter().enumerate() {
                    for _ in 0..2 {
                        simd.prefetch(next);
                        next = next.wrapping_add(step);
                    }
                    // SAFETY: each of `sums` is a panel's worth of floats.
                    unsafe { multiply_group::<S, F, TOKENS>(simd, columns, spans, group, sums) };
                }
            }
            ahead.next = next;
        },
    );
}

#[inline(always)]
unsafe fn multiply_group<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    columns: &Columns<S>,
    spans: [&Span; TOKENS],
    group: usize,
    sums: [*mut f32; TOKENS],
) {
    let scale_steps = if F::HAS_HALVES { STEPS / 2 } else { STEPS };
    let sum_steps = const { safe_steps::<S, F>() }.min(scale_steps);
    let mut totals = [[simd.splat_int(0); VECTORS]; TOKENS];
    let mut partials = totals;
    let mut scaled = [[simd.splat(0.0); VECTORS]; TOKENS];
    // Where a partial sum lasts two steps, a token takes both at once, so that it needs no register between.
    let stride = if sum_steps == 2 { 2 } else { 1 };

    eight_times!(|first_step| {
        let half = first_step / scale_steps;
        for token in (0..TOKENS).filter(|_| first_step.is_multiple_of(stride)) {
            let span = spans[token];
            if first_step.is_multiple_of(scale_steps) {
                totals[token] = [zero_correction::<S, F>(simd, span, group, half); VECTORS];
            }
            for step in first_step..first_step + stride {
                let inputs = simd.splat_int(bytemuck::cast::<_, [i32; STEPS]>(span.codes[group])[step]);
                for vector in 0..VECTORS {
                    let (total, partial) = (&mut totals[token][vector], &mut partials[token][vector]);
                    if step % sum_steps == 0 {
                        *partial = simd.open_sum(*total);
                    }
                    *partial = add_products::<S, F>(simd, *partial, columns.codes[step][vector], inputs);
                    match (step + 1) % sum_steps {
                        0 => *total = simd.in_order(simd.close_sum(*total, *partial)),
                        _ => *partial = simd.in_order(*partial),
                    }
                    if (step + 1) % scale_steps == 0 {
                        let (dots, scale) = (simd.to_floats(*total), columns.scales[half][vector]);
                        let sum = &mut scaled[token][vector];
                        *sum =
                            if half == 0 { simd.mul(dots, scale) } else { simd.mul_add(dots, scale, *sum) };
                        if F::HAS_MINIMUMS && F::HAS_HALVES {
                            let codes = simd.to_floats(simd.splat_int(span.negated_half_sums[half][group]));
                            *sum = simd.mul_add(columns.scales[2 + half][vector], codes, *sum);
                        }
                    }
                }
            }
        }
    });

    for token in 0..TOKENS {
        let (scale, total) = (spans[token].scales[group], spans[token].negated_totals[group]);
        for (vector, &scaled) in scaled[token].iter().enumerate() {
            // SAFETY: the caller vouches for `sums`.
            unsafe {
                let at = sums[token].add(vector * S::LANES);
                let mut sum = simd.mul_add(scaled, simd.splat(scale), simd.load(at));
                if F::HAS_MINIMUMS && !F::HAS_HALVES {
                    sum = simd.mul_add(columns.scales[1][vector], simd.splat(total), sum);
                }
                simd.store(at, sum);
            }
        }
    }
}

/// What an integer sum starts from, so that it comes out as if the zero had been taken from every code.
#[inline(always)]
fn zero_correction<S: Simd, F: Format>(simd: S, span: &Span, group: usize, half: usize) -> S::Ints {
    let Some(bits) = zero::<S, F>().checked_ilog2() else { return simd.splat_int(0) };
    let mut sum = simd.splat_int(span.negated_half_sums[half][group]);
    if !F::HAS_HALVES {
        sum = simd.add_ints(sum, simd.splat_int(span.negated_half_sums[1][group]));
    }
    simd.shift_left(sum, bits)
}
