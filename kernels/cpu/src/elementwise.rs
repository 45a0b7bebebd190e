//! Kernels that pass over a row once, as [`Kernels`](crate::Kernels) describes them. The compiler vectorizes the plain
//! loops among them.

use super::{TILE_ROWS, Tile};
use crate::simd::{MAX_LANES, Simd, compiled};
use crate::{Activation, ActivationKind, Binary, RopePairing, Unary};

/// How many rows ahead [`store_tiles`] prefetches.
const PREFETCHED_ROWS: usize = 8;

/// `e` to the power of `x`, to about one part in four million. It is 0 below -88, and NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // ln 2 is split into two parts, of which the first has so few bits that its multiples are exact.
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
    // The result is max(0, x) + ln(1 + y) with y = exp(-|x|). That logarithm is 2 artanh(y / (2 + y)), whose series
    // converges quickly because the ratio is at most a third.
    let small = exp(simd, simd.min(simd.sub(zero, x), x));
    let ratio = simd.div(small, simd.add(simd.splat(2.0), small));
    let mut series = zero;
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = simd.mul_add(series, simd.mul(ratio, ratio), simd.splat(2.0 / power));
    }
    simd.mul_add(series, ratio, simd.max(zero, x))
}

/// The logistic function of one value.
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, numerator: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(numerator, simd.add(simd.splat(1.0), exp(simd, simd.sub(simd.splat(0.0), x))))
}

pub(crate) fn activate<S: Simd>(simd: S, how: Activation, gate: &mut [Tile], up: Option<&[Tile]>) {
    compiled!(simd, {
        for (index, gate) in gate.iter_mut().enumerate() {
            activate_tile(simd, how, gate, up.map_or(&[0.0; TILE_ROWS], |up| &up[index]));
        }
    });
}

/// `cap * tanh(x / cap)`, which for an infinite cap is `x`.
#[inline(always)]
fn soft_cap<S: Simd>(simd: S, cap: f32, x: S::Floats) -> S::Floats {
    if cap == f32::INFINITY {
        return x;
    }
    let raised = times_sigmoid(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 / cap)));
    simd.sub(raised, simd.splat(cap))
}

#[inline(always)]
fn sigmoid_argument<S: Simd>(simd: S, how: Activation, gate: S::Floats) -> S::Floats {
    simd.mul(gate, simd.mul_add(simd.mul(gate, simd.splat(how.cubic)), gate, simd.splat(how.slope)))
}

#[inline(always)]
fn activate_tile<S: Simd>(simd: S, how: Activation, gates: &mut Tile, ups: &Tile) {
    let [gate_scale, up_scale, down_scale] = how.scales;
    for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
        let mut gate = simd.mul(load_up_to(simd, gates), simd.splat(gate_scale));
        let mut up = simd.mul(load_up_to(simd, ups), simd.splat(up_scale));
        let factor;
        if how.kind == ActivationKind::SoftCapped {
            factor = soft_cap(simd, how.gate_limit, gate);
            up = soft_cap(simd, how.up_limit, up);
        } else {
            gate = simd.min(simd.splat(how.gate_limit), gate);
            factor = gate;
            up = simd.max(simd.splat(-how.up_limit), simd.min(simd.splat(how.up_limit), up));
        }
        let product = simd.mul(factor, simd.add(up, simd.splat(how.up_offset)));
        let result = match how.kind {
            ActivationKind::SquaredRelu => simd.mul(product, simd.max(simd.splat(0.0), gate)),
            _ => times_sigmoid(simd, product, sigmoid_argument(simd, how, gate)),
        };
        store_up_to(simd, gates, simd.mul(result, simd.splat(down_scale)));
    }
}

/// Loads the first vector of `values`, padded with zeros if they are fewer.
#[inline(always)]
pub(crate) fn load_up_to<S: Simd>(simd: S, values: &[f32]) -> S::Floats {
    if values.len() >= S::LANES {
        // SAFETY: there is a whole vector.
        return unsafe { simd.load(values.as_ptr()) };
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    // SAFETY: the array is at least a vector.
    unsafe { simd.load(padded.as_ptr()) }
}

/// Stores as many lanes as `chunk` has room for.
#[inline(always)]
pub(crate) fn store_up_to<S: Simd>(simd: S, chunk: &mut [f32], values: S::Floats) {
    if chunk.len() >= S::LANES {
        // SAFETY: there is room for a whole vector.
        return unsafe { simd.store(chunk.as_mut_ptr(), values) };
    }
    let mut padded = [0.0; MAX_LANES];
    // SAFETY: the array is at least a vector.
    unsafe { simd.store(padded.as_mut_ptr(), values) };
    chunk.copy_from_slice(&padded[..chunk.len()]);
}

/// `from` is as long as `to`, or is one value for all.
pub(crate) fn binary<S: Simd>(simd: S, how: Binary, from: &[f32], to: &mut [f32]) {
    compiled!(simd, {
        for (at, chunk) in (0..).step_by(S::LANES).zip(to.chunks_mut(S::LANES)) {
            let other = if let [one] = *from { simd.splat(one) } else { load_up_to(simd, &from[at..]) };
            let values = match how {
                Binary::Copy => other,
                Binary::Multiply => simd.mul(load_up_to(simd, chunk), other),
                Binary::Sigmoid => times_sigmoid(simd, load_up_to(simd, chunk), other),
                Binary::Silu => times_sigmoid(simd, simd.mul(load_up_to(simd, chunk), other), other),
                Binary::Gelu => {
                    let product = simd.mul(load_up_to(simd, chunk), other);
                    times_sigmoid(simd, product, sigmoid_argument(simd, Activation::GELU, other))
                }
                Binary::Add => simd.add(load_up_to(simd, chunk), other),
            };
            store_up_to(simd, chunk, values);
        }
    });
}

pub(crate) fn unary<S: Simd>(simd: S, how: Unary, values: &mut [f32]) {
    compiled!(simd, {
        if let Unary::SignedRoot = how {
            let root = |x: f32| if x == 0.0 { 0.0 } else { x.abs().sqrt().max(Unary::MIN_ROOT) * x.signum() };
            for value in values {
                *value = root(*value);
            }
            return;
        }
        for chunk in values.chunks_mut(S::LANES) {
            let x = load_up_to(simd, chunk);
            let mapped = match how {
                Unary::Scale(scale) => simd.mul(x, simd.splat(scale)),
                Unary::SoftCap(cap) => soft_cap(simd, cap, x),
                Unary::Sigmoid(factor) => times_sigmoid(simd, simd.splat(factor), x),
                Unary::Silu => times_sigmoid(simd, x, x),
                Unary::Softplus => softplus(simd, x),
                Unary::Exp => exp(simd, x),
                Unary::SignedRoot => unreachable!("it has returned above"),
            };
            store_up_to(simd, chunk, mapped);
        }
    });
}

pub(crate) fn pool<S: Simd>(simd: S, out: &mut [f32], sources: &[[&[f32]; 3]]) {
    compiled!(simd, {
        for (at, chunk) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
            let mut largest = simd.splat(f32::MIN);
            for [_, gates, biases] in sources {
                largest = simd
                    .max(largest, simd.add(load_up_to(simd, &gates[at..]), load_up_to(simd, &biases[at..])));
            }
            let mut total = simd.splat(0.0);
            let mut sum = simd.splat(0.0);
            for [values, gates, biases] in sources {
                let gate = simd.add(load_up_to(simd, &gates[at..]), load_up_to(simd, &biases[at..]));
                let weight = exp(simd, simd.sub(gate, largest));
                total = simd.add(total, weight);
                sum = simd.mul_add(weight, load_up_to(simd, &values[at..]), sum);
            }
            store_up_to(simd, chunk, simd.div(sum, total));
        }
    });
}

pub(crate) fn convolve<S: Simd>(
    simd: S,
    out: &mut [f32],
    taps: &[(&[f32], &[f32])],
    norm: Option<(f32, f32)>,
) {
    compiled!(simd, {
        for (at, chunk) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
            let mut sum = simd.splat(0.0);
            for (inputs, weights) in taps {
                sum = simd.mul_add(load_up_to(simd, &inputs[at..]), load_up_to(simd, &weights[at..]), sum);
            }
            store_up_to(simd, chunk, times_sigmoid(simd, sum, sum));
        }
        if let Some((norm, epsilon)) = norm {
            unary(simd, Unary::Scale(norm / (dot(simd, out, out) + epsilon).sqrt()), out);
        }
    });
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let b = b[..a.len()].chunks_exact(S::LANES);
    let a = a.chunks_exact(S::LANES);
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    let mut sums = simd.splat(0.0);
    for (a, b) in a.zip(b) {
        // SAFETY: each chunk is one vector.
        sums = unsafe { simd.mul_add(simd.load(a.as_ptr()), simd.load(b.as_ptr()), sums) };
    }
    simd.reduce_sum(sums) + rest
}

pub(crate) fn rms_norm<S: Simd>(simd: S, values: &mut [f32], weights: &[f32], epsilon: f32) {
    compiled!(simd, {
        for run in values.chunks_exact_mut(weights.len()) {
            let factor = (dot(simd, run, run) / run.len() as f32 + epsilon).sqrt().recip();
            for (value, weight) in run.iter_mut().zip(weights) {
                *value = *value * factor * weight;
            }
        }
    });
}

pub(crate) fn layer_norm<S: Simd>(simd: S, row: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32) {
    compiled!(simd, {
        let mut sums = simd.splat(0.0);
        for chunk in row.chunks(S::LANES) {
            sums = simd.add(sums, load_up_to(simd, chunk));
        }
        let mean = simd.reduce_sum(sums) / row.len() as f32;
        for value in &mut *row {
            *value -= mean;
        }
        let factor = (dot(simd, row, row) / row.len() as f32 + epsilon).sqrt().recip();
        for ((value, weight), bias) in row.iter_mut().zip(weights).zip(biases) {
            *value = *value * factor * weight + bias;
        }
    });
}

pub(crate) fn add_bias<S: Simd>(simd: S, tiles: &mut [Tile], bias: &[f32]) {
    compiled!(simd, {
        let mut padded = [0.0; TILE_ROWS];
        padded[..bias.len()].copy_from_slice(bias);
        for tile in tiles {
            // Left to the compiler, this loop is vectorized across the tiles, with gathers.
            for (cells, bias) in tile.chunks_exact_mut(S::LANES).zip(padded.chunks_exact(S::LANES)) {
                store_up_to(simd, cells, simd.add(load_up_to(simd, cells), load_up_to(simd, bias)));
            }
        }
    });
}

/// # Safety
/// As for [`Kernels::store_tiles`](crate::Kernels::store_tiles).
pub(crate) unsafe fn store_tiles<S: Simd>(
    simd: S,
    tiles: &[Tile],
    rows: *mut f32,
    stride: usize,
    width: usize,
) {
    compiled!(simd, {
        for (index, tile) in tiles.iter().enumerate() {
            // The rows are far apart, so the CPU does not fetch them ahead by itself.
            let later_row = rows.wrapping_add((index + PREFETCHED_ROWS) * stride);
            for offset in (0..TILE_ROWS).step_by(MAX_LANES).filter(|_| index + PREFETCHED_ROWS < tiles.len())
            {
                simd.prefetch(later_row.wrapping_add(offset).cast());
            }
            // SAFETY: the caller vouches for `width` values of a row for each tile.
            let row = unsafe { std::slice::from_raw_parts_mut(rows.add(index * stride), width) };
            // A copy of a known size needs no call.
            match <&mut Tile>::try_from(&mut *row) {
                Ok(row) => *row = *tile,
                Err(_) => row.copy_from_slice(&tile[..width]),
            }
        }
    });
}

pub(crate) fn add_scaled<S: Simd>(simd: S, sums: &mut [f32], values: &[f32], scale: f32) {
    compiled!(simd, {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value * scale;
        }
    });
}

pub(crate) fn rope<S: Simd>(simd: S, head: &mut [f32], angles: &[f32], pairing: RopePairing) {
    compiled!(simd, {
        let rotate = |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| {
            let rotated_x = *x * cos - *y * sin;
            *y = *x * sin + *y * cos;
            *x = rotated_x;
        };
        let (cosines, sines) = angles.split_at(angles.len() / 2);
        let angles = cosines.iter().zip(sines);
        match pairing {
            RopePairing::Adjacent => {
                for ([x, y], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    rotate(x, y, angle);
                }
            }
            RopePairing::Halves => {
                let (first, second) = head.split_at_mut(cosines.len());
                for ((x, y), angle) in first.iter_mut().zip(second).zip(angles) {
                    rotate(x, y, angle);
                }
            }
        }
    });
}
