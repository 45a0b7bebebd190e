//! Loops that do only one thing, and so show the most that any kernel could reach.

use std::hint::black_box;

use crate::simd::Simd;

/// The products in one call of [`multiply_in_registers`].
pub const REGISTER_PRODUCTS: usize = 1 << 28;
/// Independent sums, enough to hide the latency of one.
const CHAINS: usize = 8;

/// Reads four runs side by side, which keeps more loads under way than one does.
#[inline(always)]
pub fn read_all<S: Simd>(simd: S, bytes: &[u8]) {
    let (mut sum, run_bytes) = (simd.splat_int(0), bytes.len() / 4 / 64 * 64);
    for line in (0..run_bytes).step_by(64) {
        for run in 0..4 {
            let at = bytes.as_ptr().wrapping_add(run * run_bytes + line);
            simd.prefetch(at.wrapping_add(1024));
            // SAFETY: a vector is no longer than the line, which lies in its run. It brings the whole line.
            sum = simd.xor(sum, unsafe { simd.load_ints(at) });
        }
    }
    black_box(sum);
}

#[inline(always)]
pub fn multiply_in_registers<S: Simd>(simd: S) {
    let (mut sums, codes) = ([simd.splat_int(0); CHAINS], black_box(simd.splat_int(1)));
    for _ in 0..REGISTER_PRODUCTS / CHAINS / (4 * S::LANES) {
        for sum in &mut sums {
            // Each takes its own last result as the input, so that no product can be reused.
            *sum = simd.in_order(simd.add_products::<false>(*sum, codes, *sum));
        }
    }
    black_box(sums);
}
