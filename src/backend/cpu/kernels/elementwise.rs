//! Kernels that pass over a row once. The plain loops among them are vectorized by the compiler.

use super::super::simd::Simd;
use super::Tile;
use crate::backend::Pairing;

/// `e` to the power of `x`, to about one part in four million. It is 0 below -88, and NaN stays NaN.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // ln 2 in two parts, of which the first has few enough bits that its multiples are exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let exponent = simd.round(simd.mul(x, simd.splat(std::f32::consts::LOG2_E)));
    let mut rest = x;
    for part in LN_2_PARTS {
        rest = simd.mul_add(simd.to_floats(exponent), simd.splat(-part), rest);
    }
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.as_floats(simd.shift_left(simd.add_ints(exponent, simd.splat_int(127)), 23)))
}

/// `gate = silu(gate) * up`.
#[inline(always)]
pub fn silu_gate<S: Simd>(simd: S, gate: &mut Tile, up: &Tile) {
    for (gate, up) in gate.chunks_exact_mut(S::LANES).zip(up.chunks_exact(S::LANES)) {
        // SAFETY: each chunk is one vector.
        unsafe {
            let x = simd.load(gate.as_ptr());
            let denominator = simd.add(simd.splat(1.0), exp(simd, simd.sub(simd.splat(0.0), x)));
            simd.store(gate.as_mut_ptr(), simd.div(simd.mul(x, simd.load(up.as_ptr())), denominator));
        }
    }
}

/// The factor that brings the root mean square of `values` to 1.
#[inline(always)]
pub fn rms_factor<S: Simd>(simd: S, values: &[f32], epsilon: f32) -> f32 {
    let vectors = values.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().map(|value| value * value).sum();
    let mut squares = simd.splat(0.0);
    for vector in vectors {
        // SAFETY: the chunk is one vector.
        let vector = unsafe { simd.load(vector.as_ptr()) };
        squares = simd.mul_add(vector, vector, squares);
    }
    ((simd.sum(squares) + rest) / values.len() as f32 + epsilon).sqrt().recip()
}

/// Normalizes each run of `weights.len()` values.
#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, values: &mut [f32], weights: &[f32], epsilon: f32) {
    for run in values.chunks_exact_mut(weights.len()) {
        let factor = rms_factor(simd, run, epsilon);
        for (value, weight) in run.iter_mut().zip(weights) {
            *value = *value * factor * weight;
        }
    }
}

#[inline(always)]
pub fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value * scale;
    }
}

/// Turns the first `angles.len()` values of a head. `angles` holds the cosines, then the sines.
#[inline(always)]
pub fn rotate(head: &mut [f32], angles: &[f32], pairing: Pairing) {
    let turn = |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| {
        (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
    };
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let angles = cosines.iter().zip(sines);
    match pairing {
        Pairing::Adjacent => {
            for ([x, y], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                turn(x, y, angle);
            }
        }
        Pairing::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((x, y), angle) in first.iter_mut().zip(second).zip(angles) {
                turn(x, y, angle);
            }
        }
    }
}
