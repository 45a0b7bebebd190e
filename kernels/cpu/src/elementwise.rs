//! Kernels that pass over a row once. The plain loops among them are vectorized by the compiler.

use super::Tile;
use crate::simd::{MAX_LANES, Simd};
use crate::{Activation, Binary, RopePairing, Unary};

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

/// `ln(1 + exp(x))`.
#[inline(always)]
fn softplus<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let zero = simd.splat(0.0);
    // ln(1 + y) is twice the artanh of y / (2 + y), which here is at most a third.
    let small = exp(simd, simd.min(simd.sub(zero, x), x));
    let ratio = simd.div(small, simd.add(simd.splat(2.0), small));
    let mut series = zero;
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = simd.mul_add(series, simd.mul(ratio, ratio), simd.splat(2.0 / power));
    }
    simd.mul_add(series, ratio, simd.max(zero, x))
}

pub fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, numerator: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(numerator, simd.add(simd.splat(1.0), exp(simd, simd.sub(simd.splat(0.0), x))))
}

/// Joins each gate with its up, in the gate's place.
#[inline(always)]
pub fn activate<S: Simd>(simd: S, how: Activation, gate: &mut Tile, up: &Tile) {
    for (gate, up) in gate.chunks_exact_mut(S::LANES).zip(up.chunks_exact(S::LANES)) {
        // SAFETY: each chunk is one vector.
        unsafe {
            let x = simd.min(simd.splat(how.limit), simd.load(gate.as_ptr()));
            let up =
                simd.max(simd.splat(-how.limit), simd.min(simd.splat(how.limit), simd.load(up.as_ptr())));
            let slope = simd.mul_add(simd.mul(x, simd.splat(how.cubic)), x, simd.splat(how.slope));
            let product = simd.mul(x, simd.add(up, simd.splat(how.up_offset)));
            simd.store(gate.as_mut_ptr(), times_sigmoid(simd, product, simd.mul(x, slope)));
        }
    }
}

/// A vector of up to so many values. What is lacking is 0.
#[inline(always)]
fn load_up_to<S: Simd>(simd: S, values: &[f32]) -> S::Floats {
    if values.len() >= S::LANES {
        // SAFETY: there is a whole vector.
        return unsafe { simd.load(values.as_ptr()) };
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    // SAFETY: the array is at least a vector.
    unsafe { simd.load(padded.as_ptr()) }
}

#[inline(always)]
fn store_up_to<S: Simd>(simd: S, cells: &mut [f32], values: S::Floats) {
    if cells.len() >= S::LANES {
        // SAFETY: there is room for a whole vector.
        return unsafe { simd.store(cells.as_mut_ptr(), values) };
    }
    let mut padded = [0.0; MAX_LANES];
    // SAFETY: the array is at least a vector.
    unsafe { simd.store(padded.as_mut_ptr(), values) };
    cells.copy_from_slice(&padded[..cells.len()]);
}

/// `from` is as long as `to`, or is one value for all.
#[inline(always)]
pub fn binary<S: Simd>(simd: S, how: Binary, from: &[f32], to: &mut [f32]) {
    for (at, cells) in (0..).step_by(S::LANES).zip(to.chunks_mut(S::LANES)) {
        let partner = if let [one] = *from { simd.splat(one) } else { load_up_to(simd, &from[at..]) };
        let values = match how {
            Binary::Copy => partner,
            Binary::Multiply => simd.mul(load_up_to(simd, cells), partner),
            Binary::Sigmoid => times_sigmoid(simd, load_up_to(simd, cells), partner),
            Binary::Silu => times_sigmoid(simd, simd.mul(load_up_to(simd, cells), partner), partner),
        };
        store_up_to(simd, cells, values);
    }
}

#[inline(always)]
pub fn unary<S: Simd>(simd: S, how: Unary, values: &mut [f32]) {
    if let Unary::SignedRoot = how {
        let root = |x: f32| if x == 0.0 { 0.0 } else { x.abs().sqrt().max(Unary::LEAST_ROOT) * x.signum() };
        return values.iter_mut().for_each(|value| *value = root(*value));
    }
    for cells in values.chunks_mut(S::LANES) {
        let x = load_up_to(simd, cells);
        let mapped = match how {
            Unary::Scale(scale) => simd.mul(x, simd.splat(scale)),
            Unary::SoftCap(cap) => {
                let raised = times_sigmoid(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 / cap)));
                simd.sub(raised, simd.splat(cap))
            }
            Unary::Sigmoid(factor) => times_sigmoid(simd, simd.splat(factor), x),
            Unary::Silu => times_sigmoid(simd, x, x),
            Unary::Softplus => softplus(simd, x),
            Unary::Exp => exp(simd, x),
            Unary::SignedRoot => unreachable!("it has returned above"),
        };
        store_up_to(simd, cells, mapped);
    }
}

/// In each column, the sum of the values under a softmax of their gates plus biases.
#[inline(always)]
pub fn pool<S: Simd>(simd: S, out: &mut [f32], sources: &[[&[f32]; 3]]) {
    for (at, cells) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
        let (mut largest, mut total, mut sum) = (simd.splat(f32::MIN), simd.splat(0.0), simd.splat(0.0));
        for [_, gates, biases] in sources {
            largest =
                simd.max(largest, simd.add(load_up_to(simd, &gates[at..]), load_up_to(simd, &biases[at..])));
        }
        for [values, gates, biases] in sources {
            let gate = simd.add(load_up_to(simd, &gates[at..]), load_up_to(simd, &biases[at..]));
            let weight = exp(simd, simd.sub(gate, largest));
            (total, sum) =
                (simd.add(total, weight), simd.mul_add(weight, load_up_to(simd, &values[at..]), sum));
        }
        store_up_to(simd, cells, simd.div(sum, total));
    }
}

/// The SiLU of the sum of each tap's inputs times its weights. With a length and an epsilon, it is brought to that
/// length.
#[inline(always)]
pub fn convolve<S: Simd>(simd: S, out: &mut [f32], taps: &[(&[f32], &[f32])], length: Option<(f32, f32)>) {
    for (at, cells) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
        let mut sum = simd.splat(0.0);
        for (inputs, weights) in taps {
            sum = simd.mul_add(load_up_to(simd, &inputs[at..]), load_up_to(simd, &weights[at..]), sum);
        }
        store_up_to(simd, cells, times_sigmoid(simd, sum, sum));
    }
    if let Some((length, epsilon)) = length {
        unary(simd, Unary::Scale(length / (dot(simd, out, out) + epsilon).sqrt()), out);
    }
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, b) = (a.chunks_exact(S::LANES), b[..a.len()].chunks_exact(S::LANES));
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    let mut sums = simd.splat(0.0);
    for (a, b) in a.zip(b) {
        // SAFETY: each chunk is one vector.
        sums = unsafe { simd.mul_add(simd.load(a.as_ptr()), simd.load(b.as_ptr()), sums) };
    }
    simd.sum(sums) + rest
}

/// Normalizes each run of `weights.len()` values.
#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, values: &mut [f32], weights: &[f32], epsilon: f32) {
    for run in values.chunks_exact_mut(weights.len()) {
        let factor = (dot(simd, run, run) / run.len() as f32 + epsilon).sqrt().recip();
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
pub fn rope(head: &mut [f32], angles: &[f32], pairing: RopePairing) {
    let turn = |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| {
        (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
    };
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let angles = cosines.iter().zip(sines);
    match pairing {
        RopePairing::Adjacent => {
            for ([x, y], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                turn(x, y, angle);
            }
        }
        RopePairing::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((x, y), angle) in first.iter_mut().zip(second).zip(angles) {
                turn(x, y, angle);
            }
        }
    }
}
