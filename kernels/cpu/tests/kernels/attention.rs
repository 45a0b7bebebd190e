//! The attention kernel, against a plain softmax over the whole context.

use std::ops::Range;

use half::f16;
use preheat_cpu::attention::{Attention, BLOCK, Head, MAX_QUERIES, Softmax};
use preheat_quant::samples::floats;
use preheat_quant::{CacheType, CacheTypes};

use crate::{Expected, UNWRITTEN, check, dot, norm, random};

/// Values lie between -1 and 1, so an output errs by as much as a score does, and by a few roundings more.
const TOLERANCE: f64 = 1e-6;

/// Queries, and the keys and values of a context.
pub struct Case {
    pub head: Head,
    pub positions: Range<usize>,
    pub ends: Vec<usize>,
    window: usize,
    pub queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Case {
    /// The last row sees all of `positions`, and each before it one fewer.
    pub fn new((key_width, value_width): (usize, usize), rows: usize, positions: Range<usize>) -> Self {
        let random = &mut random();
        let mut rounded_to_f16 =
            |count| floats(count, random).into_iter().map(|value| f16::from_f32(value).to_f32()).collect();
        Self {
            head: Head { key_width, value_width, values_in_keys: false, types: CacheTypes::default() },
            window: usize::MAX,
            ends: (0..rows).rev().map(|back| positions.end.saturating_sub(back).max(1)).collect(),
            keys: rounded_to_f16(positions.end * key_width),
            values: rounded_to_f16(positions.end * value_width),
            queries: floats(rows * key_width, random),
            positions,
        }
    }

    pub fn key(&self, position: usize) -> &[f32] {
        &self.keys[position * self.head.key_width..][..self.head.key_width]
    }

    pub fn value(&self, position: usize) -> &[f32] {
        let values = if self.head.values_in_keys {
            self.key(position)
        } else {
            &self.values[position * self.head.value_width..]
        };
        &values[..self.head.value_width]
    }

    /// Sets the cache's types, and rounds the keys and values to them. Rounding them again changes nothing, so the
    /// reference sees what the cache holds. `values_in_keys` must have been set.
    pub fn set_types(&mut self, types: CacheTypes) {
        self.head.types = types;
        let Head { key_width, value_width, values_in_keys, .. } = self.head;
        let [key_order, value_order] = types.hadamard_orders(key_width, value_width, values_in_keys);
        for (floats, width, kind, order) in [
            (&mut self.keys, key_width, types.keys, key_order),
            (&mut self.values, value_width, types.values, value_order),
        ] {
            // Random values are as good as their transforms, so they are rounded first and then transformed back.
            round_to(kind, floats, width);
            multiply_by_hadamard(floats, order);
        }
    }

    /// For each row, its output and then the logarithm of its sum, by which segments are merged.
    pub fn expected(&self) -> Vec<Expected> {
        let mut expected = Vec::new();
        // `max` ignores NaN, so a key that holds one leaves the tolerance of the other outputs finite.
        let key_norm = self.keys.chunks(self.head.key_width).map(norm).fold(0.0, f64::max);
        for (query, &end) in self.queries.chunks(self.head.key_width).zip(&self.ends) {
            let seen = self.positions.start.max(end.saturating_sub(self.window))..end;
            let scores: Vec<_> = seen.clone().map(|position| dot(query, self.key(position))).collect();
            let largest = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
            let sum: f64 = weights.iter().sum();
            let mut output = vec![0.0; self.head.value_width];
            for (position, weight) in seen.zip(weights) {
                for (output, &value) in output.iter_mut().zip(self.value(position)) {
                    *output += weight * f64::from(value);
                }
            }
            output.iter_mut().for_each(|output| *output /= sum);
            output.push(largest + sum.ln());
            let tolerance = TOLERANCE * (1.0 + norm(query) * key_norm);
            expected.extend(output.into_iter().map(|value| Expected { value, tolerance }));
        }
        expected
    }

    #[track_caller]
    fn check(&self) {
        let Self { head, ref positions, ref ends, ref queries, window, .. } = *self;
        // Another head's blocks lie between ours. Neither they nor positions yet to come may reach an output.
        let block_stride = 2 * head.block_length();
        let mut cache = vec![f16::NAN; positions.end.div_ceil(BLOCK) * block_stride];
        for position in positions.clone() {
            let block = &mut cache[position / BLOCK * block_stride..][..head.block_length()];
            head.store(block, position, self.key(position), self.value(position));
        }
        let work = Attention {
            head,
            block_at: &|position| &cache[position / BLOCK * block_stride..],
            positions: positions.clone(),
            queries,
            ends,
            window: preheat_cpu::Window::sliding(window),
        };
        check(format_args!("{head:?}, {} rows, {positions:?}", ends.len()), &self.expected(), |set| {
            let mut outputs = vec![UNWRITTEN; ends.len() * head.padded_value_width()];
            let mut softmaxes = vec![Softmax { largest: UNWRITTEN, sum: UNWRITTEN }; ends.len()];
            set.attend(&work, &mut outputs, &mut softmaxes);
            normalized(head, &outputs, &softmaxes)
        });
    }
}

/// Brings a kernel's results into the form of [`Case::expected`].
pub fn normalized(head: Head, outputs: &[f32], softmaxes: &[Softmax]) -> Vec<f32> {
    let mut results = Vec::new();
    for (output, Softmax { largest, sum }) in outputs.chunks(head.padded_value_width()).zip(softmaxes) {
        results.extend(output[..head.value_width].iter().map(|value| value / sum));
        results.push(largest + sum.ln());
    }
    results
}

pub fn round_to(kind: CacheType, values: &mut [f32], width: usize) {
    for group in values.chunks_mut(width).flat_map(|row| row.chunks_mut(32)) {
        let (scale, codes) = kind.encode(group);
        for (value, code) in group.iter_mut().zip(codes) {
            *value = scale.to_f32() * kind.decode(code);
        }
    }
}

/// Multiplies each run of `order` values by Sylvester's matrix, scaled to be orthogonal.
fn multiply_by_hadamard(values: &mut [f32], order: usize) {
    for run in values.chunks_mut(order) {
        let before = run.to_vec();
        for (row, value) in run.iter_mut().enumerate() {
            let sign = |column: usize| if (row & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            let signs: Vec<f32> = (0..order).map(sign).collect();
            *value = (dot(&signs, &before) / (order as f64).sqrt()) as f32;
        }
    }
}

#[test]
fn any_number_of_rows_attends() {
    for rows in (1..=13).chain([MAX_QUERIES]) {
        Case::new((16, 16), rows, 0..BLOCK + 6).check();
    }
}

#[test]
fn heads_of_any_width_attend_over_any_length() {
    for widths in [(8, 8), (64, 64), (40, 24), (33, 97), (192, 128)] {
        for length in [1, 31, 33, BLOCK, BLOCK + 1, 3 * BLOCK - 1] {
            Case::new(widths, 3, 0..length).check();
        }
    }
}

#[test]
fn a_segment_reads_only_its_own_positions() {
    Case::new((32, 32), 4, 2 * BLOCK..3 * BLOCK + 9).check();
    // The first rows end before this segment starts, and so have a sum of 0.
    Case::new((32, 32), 4, BLOCK..BLOCK + 2).check();
}

#[test]
fn a_window_hides_what_came_before_it() {
    for window in [1, 20, BLOCK, BLOCK + 3] {
        Case { window, ..Case::new((32, 32), 13, 0..2 * BLOCK + 6) }.check();
    }
}

#[test]
fn values_can_be_the_start_of_the_keys() {
    for (widths, rows) in [((48, 32), 2), ((45, 37), 7), ((576, 512), 16)] {
        let mut case = Case::new(widths, rows, 0..BLOCK + 37);
        case.head.values_in_keys = true;
        case.check();
    }
}

#[test]
fn scores_far_beyond_the_range_of_the_exponential_do_not_overflow() {
    let mut case = Case::new((32, 32), 5, 0..3 * BLOCK);
    case.queries.iter_mut().for_each(|query| *query *= 200.0);
    case.check();
    // Every score is far below 0.
    case.queries.iter_mut().for_each(|query| *query = -query.abs());
    case.keys.iter_mut().for_each(|key| *key = key.abs());
    case.check();
}

#[test]
fn a_nan_reaches_the_rows_that_attend_to_it() {
    const WIDTH: usize = 32;
    let faults: [fn(&mut Case); 4] = [
        |case| case.queries[WIDTH] = f32::NAN,
        |case| case.keys[(BLOCK - 1) * WIDTH] = f32::NAN,
        |case| case.keys[(BLOCK + 7) * WIDTH] = f32::NAN,
        |case| case.values[3 * WIDTH + 5] = f32::NAN,
    ];
    for add_nan in faults {
        // The first rows end before either key that gets a NaN, and so stay finite.
        let mut case = Case::new((WIDTH, WIDTH), 12, 0..BLOCK + 9);
        add_nan(&mut case);
        assert!(case.expected().iter().any(|expected| expected.value.is_nan()));
        case.check();
    }
}

#[test]
fn a_cache_of_any_types_attends_to_the_values_that_it_can_hold() {
    for (keys, values) in
        CacheType::ALL.into_iter().flat_map(|keys| CacheType::ALL.map(|values| (keys, values)))
    {
        for (widths, rows) in
            [((64, 64), 2), ((72, 40), 7), ((9, 72), 5), ((33, 8), 1), ((192, 128), 3), ((128, 32), 2)]
        {
            for values_in_keys in [false, true].into_iter().filter(|&shares| !shares || widths.1 <= widths.0)
            {
                let mut case = Case::new(widths, rows, 0..BLOCK + 37);
                case.head.values_in_keys = values_in_keys;
                case.set_types(CacheTypes { keys, values });
                case.check();
            }
        }
    }
}
