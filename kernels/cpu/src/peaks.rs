//! Loops that only read memory or only multiply. Their speeds are the ceilings for the other kernels.

use std::hint::black_box;

use crate::simd::{Simd, compiled};

/// The number of products in one call of [`Kernels::multiply_in_registers`](crate::Kernels::multiply_in_registers).
pub const REGISTER_PRODUCTS: usize = 1 << 28;
/// The number of independent sums, which is enough to hide the latency of a multiplication.
const CHAINS: usize = 8;

/// Reads the four quarters of `bytes` side by side, which keeps more loads in flight than one stream does.
pub fn read_all<S: Simd>(simd: S, bytes: &[u8]) {
    compiled!(simd, {
        let run_bytes = bytes.len() / 4 / 64 * 64;
        let mut sum = simd.splat_int(0);
        for line in (0..run_bytes).step_by(64) {
            for run in 0..4 {
                let at = bytes.as_ptr().wrapping_add(run * run_bytes + line);
                simd.prefetch(at.wrapping_add(1024));
                // One load fetches the whole cache line.
                // SAFETY: a vector is no longer than a cache line, and the line lies within its run.
                sum = simd.xor(sum, unsafe { simd.load_ints(at) });
            }
        }
        black_box(sum);
    });
}

pub fn multiply_in_registers<S: Simd>(simd: S) {
    compiled!(simd, {
        let quants = black_box(simd.splat_int(1));
        let mut sums = [simd.splat_int(0); CHAINS];
        for _ in 0..REGISTER_PRODUCTS / CHAINS / (4 * S::LANES) {
            for sum in &mut sums {
                // Each sum is also its own input, so that the compiler cannot reuse a product.
                *sum = simd.barrier(simd.add_products::<false>(*sum, quants, *sum));
            }
        }
        black_box(sums);
    });
}
