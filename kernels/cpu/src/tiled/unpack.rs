//! Unpacks and transposes weights into a panel.

use std::mem::MaybeUninit;

use super::{PanelGroup, PanelSpan, STEPS, VECTORS};
use crate::formats::{Format, PaddedSpan, Scales, to_unsigned};
use crate::inputs::SPAN_GROUPS;
use crate::simd::{MAX_LANES, Simd, compiled, eight_steps};

/// Unpacks span number `span` of `rows`, which are at most as many as a panel has. If they are fewer, the last is
/// repeated. With `TO_UNSIGNED`, signed quants are made unsigned.
pub fn unpack<S: Simd, F: Format, const TO_UNSIGNED: bool>(
    simd: S,
    rows: &[u8],
    row_bytes: usize,
    span: usize,
    out: &mut MaybeUninit<PanelSpan<S>>,
) {
    compiled!(simd, {
        let out = out.as_mut_ptr().cast::<PanelGroup<S>>();
        let span_start = span * F::SPAN_BYTES;
        let last_row = rows.len() - row_bytes;
        let mut padded = [const { MaybeUninit::<PaddedSpan>::uninit() }; MAX_LANES];
        for vector in 0..VECTORS {
            let mut sources = [rows.as_ptr(); MAX_LANES];
            for lane in 0..S::LANES {
                let row = ((vector * S::LANES + lane) * row_bytes).min(last_row);
                sources[lane] = PaddedSpan::whole::<F>(&rows[row + span_start..], &mut padded[lane]);
            }
            // SAFETY: each source is a whole span, and `out` has room for a span's groups.
            unsafe {
                unpack_quants::<S, F, TO_UNSIGNED>(simd, &sources, vector, out);
                unpack_scales::<S, F>(simd, &sources, vector, out);
            }
        }
    });
}

/// Writes the quants of one vector of rows.
///
/// # Safety
/// The first `LANES` sources must be whole spans, and `out` must have room for a span's groups.
#[inline(always)]
unsafe fn unpack_quants<S: Simd, F: Format, const TO_UNSIGNED: bool>(
    simd: S,
    sources: &[*const u8; MAX_LANES],
    vector: usize,
    out: *mut PanelGroup<S>,
) {
    // SAFETY: the caller vouches for the pointers, and each lane's grid indices are written before they are read.
    unsafe {
        let mut grids = [const { MaybeUninit::uninit() }; MAX_LANES];
        for lane in 0..S::LANES {
            grids[lane].write(F::grid_indices(simd, sources[lane]));
        }
        eight_steps!(S, |index| {
            let group = index * S::LANES / 8;
            if group < SPAN_GROUPS {
                let mut square = [simd.splat_int(0); MAX_LANES];
                for lane in 0..S::LANES {
                    let quants = F::quants(simd, sources[lane], grids[lane].assume_init_ref(), group);
                    square[lane] = if TO_UNSIGNED { to_unsigned(simd, quants) } else { quants };
                }
                simd.transpose(&mut square);
                for step in 0..S::LANES {
                    (*out.add(group + step / STEPS)).quants[step % STEPS][vector] = square[step];
                }
            }
        });
    }
}

/// Writes the scales and minimums of one vector of rows, eight rows at a time.
///
/// # Safety
/// The first `LANES` sources must be whole spans, and `out` must have room for a span's groups.
#[inline(always)]
unsafe fn unpack_scales<S: Simd, F: Format>(
    simd: S,
    sources: &[*const u8; MAX_LANES],
    vector: usize,
    out: *mut PanelGroup<S>,
) {
    let narrow = simd.narrow();
    let sets = if F::HAS_MINIMUMS { 2 * F::SCALES_PER_GROUP } else { F::SCALES_PER_GROUP };
    for part in 0..S::LANES / 8 {
        let first_lane = 8 * part;
        let mut squares = [[narrow.splat_int(0); MAX_LANES]; 4];
        for lane in 0..8 {
            // SAFETY: the caller vouches for the source.
            let Scales { scales, minimums } = unsafe { F::scales(simd, sources[first_lane + lane]) };
            for half in 0..F::SCALES_PER_GROUP {
                squares[half][lane] = narrow.to_bits(scales[half]);
                squares[F::SCALES_PER_GROUP + half][lane] = narrow.to_bits(minimums[half]);
            }
        }
        for set in 0..sets {
            narrow.transpose(&mut squares[set]);
            for group in 0..SPAN_GROUPS {
                // SAFETY: the caller vouches for `out`, and eight lanes from `first_lane` on lie within the vector.
                unsafe {
                    let lanes = (&raw mut (*out.add(group)).scales[set][vector]).cast::<f32>();
                    narrow.store_ints(lanes.add(first_lane).cast(), squares[set][group]);
                }
            }
        }
    }
}
