//! The kernels that pass over a row once.

use preheat_cpu::{Activation, ActivationKind, Binary, RopePairing, TILE_ROWS, Unary};
use preheat_quant::samples::floats;

use crate::{Expected, UNWRITTEN, check, norm, random};

/// This allows for a few roundings.
const TOLERANCE: f64 = 1e-6;
/// These lie around the widths of the vectors, and of the loops that the compiler unrolls.
const LENGTHS: [usize; 12] = [1, 7, 8, 9, 15, 16, 17, 32, 96, 160, 288, 301];

#[test]
fn silu_is_right_over_the_whole_range() {
    let mut gates: Vec<_> = (-500..500).map(|step| step as f32 * 0.19).collect();
    gates.extend([-0.0, 1e-30, -88.0, 88.0, -1e4, 1e4, 1e30, f32::NAN, f32::INFINITY, 1.0]);
    let nan_up = gates.len() - 1;
    gates.resize(gates.len().next_multiple_of(TILE_ROWS), 0.5);
    let mut ups = floats(gates.len(), &mut random());
    ups[nan_up] = f32::NAN;
    let expect = |(&gate, &up): (&f32, &f32)| {
        let value = f64::from(gate) * f64::from(up) / (1.0 + f64::from(-gate).exp());
        // The exponential stops growing at 88, so the result stops shrinking.
        Expected { value, tolerance: TOLERANCE * value.abs() + 1e-38 * f64::from(gate.abs()) }
    };
    check(format_args!("silu"), &gates.iter().zip(&ups).map(expect).collect::<Vec<_>>(), |set| {
        let mut gates = gates.clone();
        set.activate(Activation::SILU, gates.as_chunks_mut().0, Some(ups.as_chunks().0));
        gates
    });
}

#[test]
fn each_activation_is_right() {
    let gates: Vec<_> = (-160..160).map(|step| step as f32 * 0.07).collect();
    let ups: Vec<_> = (-160..160).map(|step| (step as f32).sin() * 9.0).collect();
    type Formula = fn(f64, f64) -> f64;
    let gelu: Formula = |x, up| {
        x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
    };
    let clamped: Formula =
        |x, up| x.min(7.0) / (1.0 + (-1.702 * x.min(7.0)).exp()) * (up.clamp(-7.0, 7.0) + 1.0);
    let situ: Formula = |x, up| 4.0 * (x / 4.0).tanh() / (1.0 + (-x).exp()) * 6.0 * (up / 6.0).tanh();
    let scaled_squared_relu: Formula = |x, up| (0.25 * x).max(0.0).powi(2) * (0.5 * up) * 0.125;
    let kind = ActivationKind::SoftCapped;
    for (how, formula) in [
        (Activation::GELU, gelu),
        (Activation::SWIGLU_OAI, clamped),
        (Activation { kind, gate_limit: 4.0, up_limit: 6.0, ..Activation::SILU }, situ),
        (Activation { scales: [0.25, 0.5, 0.125], ..Activation::SQUARED_RELU }, scaled_squared_relu),
    ] {
        let expect = |(&gate, &up): (&f32, &f32)| Expected {
            value: formula(gate.into(), up.into()),
            tolerance: 100.0 * TOLERANCE,
        };
        check(format_args!("{how:?}"), &gates.iter().zip(&ups).map(expect).collect::<Vec<_>>(), |set| {
            let mut gates = gates.clone();
            set.activate(how, gates.as_chunks_mut().0, Some(ups.as_chunks().0));
            gates
        });
    }
}

#[test]
fn rows_of_any_length_are_gated_and_capped() {
    let random = &mut random();
    for (length, gate_count) in LENGTHS.into_iter().flat_map(|length| [(length, length), (length, 1)]) {
        let mut values = floats(length, random);
        let gates = floats(gate_count, random);
        if length > 1 {
            values[length / 2] = f32::NAN;
        }
        let expect = |(&value, &gate): (&f32, &f32)| {
            let gated = f64::from(value) * f64::from(gate) / (1.0 + f64::from(-gate).exp());
            Expected { value: 0.5 * (gated / 0.5).tanh(), tolerance: TOLERANCE }
        };
        check(
            format_args!("{length} values"),
            &values.iter().zip(gates.iter().cycle()).map(expect).collect::<Vec<_>>(),
            |set| {
                let mut values = values.clone();
                set.binary(Binary::Silu, &gates, &mut values);
                set.unary(Unary::SoftCap(0.5), &mut values);
                values
            },
        );
    }
}

#[test]
fn each_run_is_normalized_by_itself() {
    const EPSILON: f32 = 1e-5;
    let random = &mut random();
    for length in LENGTHS {
        let weights = floats(length, random);
        let mut values = Vec::new();
        for size in [1.0, 1e15, 1e-4, 0.0, 1.0] {
            values.extend(floats(length, random).iter().map(|value| value * size));
        }
        values[5 * length - 1] = f32::NAN;
        let mut expected = Vec::new();
        for run in values.chunks(length) {
            let root = (norm(run).powi(2) / length as f64 + f64::from(EPSILON)).sqrt();
            expected.extend(run.iter().zip(&weights).map(|(&value, &weight)| {
                let value = f64::from(value) * f64::from(weight) / root;
                Expected { value, tolerance: TOLERANCE * value.abs() }
            }));
        }
        check(format_args!("norm of {length}"), &expected, |set| {
            let mut values = values.clone();
            set.rms_norm(&mut values, &weights, EPSILON);
            values
        });
    }
}

#[test]
fn scaled_values_are_added() {
    let random = &mut random();
    for length in LENGTHS {
        let sums = floats(length + 1, random);
        let mut values = floats(length + 1, random);
        values[length / 2] = f32::NAN;
        let expect = |(&sum, &value): (&f32, &f32)| Expected {
            value: f64::from(sum) - 2.5 * f64::from(value),
            tolerance: TOLERANCE * norm(&[sum, value]),
        };
        check(
            format_args!("sum of {length}"),
            &sums.iter().zip(&values).map(expect).collect::<Vec<_>>(),
            |set| {
                let mut sums = sums.clone();
                set.add_scaled(&mut sums, &values, -2.5);
                sums
            },
        );
    }
}

#[test]
fn rope_rotates_pairs_and_leaves_the_rest_of_a_head() {
    let random = &mut random();
    for (head_width, pairs) in [(2, 1), (16, 8), (24, 5), (64, 32), (80, 17), (128, 64), (256, 32)] {
        let mut heads = floats(3 * head_width, random);
        let thetas = floats(pairs, random);
        heads[head_width + 1] = f32::NAN;
        let angles: Vec<_> = [f32::cos, f32::sin]
            .iter()
            .flat_map(|part| thetas.iter().map(move |theta| part(3.0 * theta)))
            .collect();
        for pairing in [RopePairing::Adjacent, RopePairing::Halves] {
            let mut expected: Vec<_> =
                heads.iter().map(|&value| Expected { value: value.into(), tolerance: 0.0 }).collect();
            for head in expected.chunks_mut(head_width) {
                for pair in 0..pairs {
                    let (first, second) = match pairing {
                        RopePairing::Adjacent => (2 * pair, 2 * pair + 1),
                        RopePairing::Halves => (pair, pair + pairs),
                    };
                    let x = head[first].value;
                    let y = head[second].value;
                    let cos = f64::from(angles[pair]);
                    let sin = f64::from(angles[pairs + pair]);
                    let tolerance = TOLERANCE * x.hypot(y);
                    head[first] = Expected { value: x * cos - y * sin, tolerance };
                    head[second] = Expected { value: x * sin + y * cos, tolerance };
                }
            }
            check(format_args!("{pairs} pairs of {head_width}, {pairing:?}"), &expected, |set| {
                let mut heads = heads.clone();
                heads.chunks_mut(head_width).for_each(|head| set.rope(head, &angles, pairing));
                heads
            });
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn close_to(value: f64) -> Expected {
    Expected { value, tolerance: TOLERANCE * (1.0 + value.abs()) }
}

#[test]
fn every_unary_function_is_right() {
    type Formula = fn(f64) -> f64;
    let functions: [(Unary, Formula); 7] = [
        (Unary::Scale(-1.5), |x| -1.5 * x),
        (Unary::SoftCap(2.0), |x| 2.0 * (x / 2.0).tanh()),
        (Unary::Sigmoid(2.5), |x| 2.5 * sigmoid(x)),
        (Unary::Silu, |x| x * sigmoid(x)),
        (Unary::Softplus, |x| x.exp().ln_1p()),
        (Unary::Exp, f64::exp),
        (Unary::SignedRoot, |x| if x == 0.0 { 0.0 } else { x.abs().sqrt().max(1e-3) * x.signum() }),
    ];
    let random = &mut random();
    for length in LENGTHS {
        let mut values = vec![0.0, -1e-9, f32::NAN];
        values.extend(floats(length, random).iter().map(|value| 20.0 * value));
        for (how, formula) in functions {
            let expected: Vec<_> = values.iter().map(|&value| close_to(formula(value.into()))).collect();
            check(format_args!("{how:?} of {} values", values.len()), &expected, |set| {
                let mut values = values.clone();
                set.unary(how, &mut values);
                values
            });
        }
    }
}

#[test]
fn every_binary_operation_is_right() {
    type Formula = fn(f64, f64) -> f64;
    let operations: [(Binary, Formula); 4] = [
        (Binary::Copy, |from, _| from),
        (Binary::Multiply, |from, to| to * from),
        (Binary::Sigmoid, |from, to| to * sigmoid(from)),
        (Binary::Silu, |from, to| to * from * sigmoid(from)),
    ];
    let random = &mut random();
    for length in LENGTHS {
        let from = floats(length, random);
        let to = floats(length, random);
        for (how, formula) in operations {
            let expected: Vec<_> =
                (0..length).map(|index| close_to(formula(from[index].into(), to[index].into()))).collect();
            check(format_args!("{how:?} of {length} values"), &expected, |set| {
                let mut to = to.clone();
                set.binary(how, &from, &mut to);
                to
            });
        }
    }
}

#[test]
fn a_convolution_sums_its_taps_and_can_be_normalized() {
    const NORM: f32 = 0.5;
    const EPSILON: f32 = 1e-2;
    let random = &mut random();
    for length in LENGTHS {
        let inputs = floats(4 * length, random);
        let weights = floats(4 * length, random);
        let taps: Vec<_> = inputs.chunks(length).zip(weights.chunks(length)).collect();
        let mut activated = Vec::new();
        for column in 0..length {
            let sum: f64 =
                taps.iter().map(|(inputs, weights)| f64::from(inputs[column] * weights[column])).sum();
            activated.push(sum * sigmoid(sum));
        }
        let squares: f64 = activated.iter().map(|value| value * value).sum();
        let normalizing = f64::from(NORM) / (squares + f64::from(EPSILON)).sqrt();
        for (norm, factor) in [(None, 1.0), (Some((NORM, EPSILON)), normalizing)] {
            let expected: Vec<_> = activated.iter().map(|value| close_to(value * factor)).collect();
            check(format_args!("convolution of {length}, {norm:?}"), &expected, |set| {
                let mut out = vec![UNWRITTEN; length];
                set.convolve(&mut out, &taps, norm);
                out
            });
        }
    }
}

#[test]
fn pooling_averages_each_column_under_a_softmax() {
    let random = &mut random();
    for length in LENGTHS {
        let all = floats(5 * 3 * length, random);
        let rows: Vec<_> = all.chunks(length).collect();
        let sources = rows.as_chunks::<3>().0;
        let mut expected = Vec::new();
        for column in 0..length {
            let mut total = 0.0;
            let mut sum = 0.0;
            for [values, gates, biases] in sources {
                let weight = f64::from(gates[column] + biases[column]).exp();
                total += weight;
                sum += weight * f64::from(values[column]);
            }
            expected.push(close_to(sum / total));
        }
        check(format_args!("pool of {length}"), &expected, |set| {
            let mut out = vec![UNWRITTEN; length];
            set.pool(&mut out, sources);
            out
        });
    }
}
