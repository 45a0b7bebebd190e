//! The chunked rules of a delta net and of Mamba-2, against their recurrence in f64, one token at a time.

use preheat_cpu::delta::{CHUNK, Chunk, workspace_floats};
use preheat_cpu::strips::STRIP;
use preheat_quant::samples::floats;

use crate::{Expected, UNWRITTEN, check, random};

/// The state and the outputs are of the order of 1, and each token adds a few roundings.
const TOLERANCE: f64 = 1e-5;

/// Where the kernel keeps an element of the state.
fn state_index(chunk: &Chunk, row: usize, column: usize) -> usize {
    (column / STRIP * chunk.key_width + row) * STRIP + column % STRIP
}

/// Each token's outputs, and then the final state.
fn reference(chunk: &Chunk, state: &[f32]) -> Vec<Expected> {
    let mut state: Vec<_> = state.iter().copied().map(f64::from).collect();
    let mut results = Vec::new();
    for (token, &(decay, beta)) in chunk.gates.iter().enumerate() {
        let start = token * chunk.stride;
        for column in 0..chunk.value_width {
            let mut predicted = 0.0;
            for row in 0..chunk.key_width {
                let row_decay = chunk.row_decays.map_or(1.0, |(decays, stride)| decays[token * stride + row]);
                let element = &mut state[state_index(chunk, row, column)];
                *element *= f64::from(decay) * f64::from(row_decay);
                predicted += *element * f64::from(chunk.keys[start + row]);
            }
            let value = f64::from(chunk.values[start + column]);
            let update = f64::from(beta) * if chunk.skip.is_some() { value } else { value - predicted };
            let mut output = f64::from(chunk.skip.unwrap_or(0.0)) * value;
            for row in 0..chunk.key_width {
                let element = &mut state[state_index(chunk, row, column)];
                *element += update * f64::from(chunk.keys[start + row]);
                output += *element * f64::from(chunk.queries[start + row]);
            }
            results.push(output);
        }
    }
    results.extend(elements(chunk, &state));
    results.into_iter().map(|value| Expected { value, tolerance: TOLERANCE }).collect()
}

/// The state without the padding of its last strip.
fn elements<T: Copy>(chunk: &Chunk, state: &[T]) -> Vec<T> {
    let mut elements = Vec::new();
    for row in 0..chunk.key_width {
        elements.extend((0..chunk.value_width).map(|column| state[state_index(chunk, row, column)]));
    }
    elements
}

#[test]
fn a_chunk_agrees_with_the_recurrence() {
    const STRIDE: usize = 80;
    let random = &mut random();
    for (key_width, value_width, tokens) in [(32, 32, 1), (13, 40, 5), (64, 70, CHUNK)] {
        // Keys and queries have a norm below 1, as in a model, or the state would grow without bound.
        let shrink = |value: &f32| value / (key_width as f32).sqrt();
        let to_decay = |value: &f32| 0.9 + 0.1 * value;
        let queries: Vec<_> = floats(tokens * STRIDE, random).iter().map(shrink).collect();
        let keys: Vec<_> = floats(tokens * STRIDE, random).iter().map(shrink).collect();
        let values = floats(tokens * STRIDE, random);
        let gates: Vec<_> =
            floats(2 * tokens, random).chunks(2).map(|pair| (to_decay(&pair[0]), pair[1].abs())).collect();
        let decays: Vec<_> = floats(tokens * STRIDE, random).iter().map(to_decay).collect();
        let padded_width = usize::next_multiple_of(value_width, STRIP);
        let state = floats(key_width * padded_width, random);
        for (row_decays, skip) in [(None, None), (Some((&decays[..], STRIDE)), None), (None, Some(0.7))] {
            let chunk = Chunk {
                key_width,
                value_width,
                queries: &queries,
                keys: &keys,
                values: &values,
                stride: STRIDE,
                gates: &gates,
                row_decays,
                skip,
            };
            let by_row = row_decays.is_some();
            let case =
                format!("{key_width} x {value_width}, {tokens} tokens, by row: {by_row}, skip: {skip:?}");
            check(format_args!("{case}"), &reference(&chunk, &state), |set| {
                let mut state = state.clone();
                let mut outputs = vec![UNWRITTEN; tokens * padded_width];
                let mut workspace = vec![f32::NAN; workspace_floats(key_width)];
                set.advance_delta(&chunk, &mut state, &mut outputs, &mut workspace);
                let mut results: Vec<_> =
                    outputs.chunks(padded_width).flat_map(|row| &row[..value_width]).copied().collect();
                results.extend(elements(&chunk, &state));
                results
            });
        }
    }
}
