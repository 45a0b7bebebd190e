//! The rotary position embedding. Its angles are worked out once a batch, for all layers.

use std::f64::consts::TAU;
use std::ops::Range;

use super::Run;
use crate::backend::{Backend, Binary, RopePairing, Rows, Turn};
use crate::error::{Result, fail};
use crate::model::Loader;

/// Under YaRN, a pair that makes more turns than the first over the original context is left as it is, and
/// one that makes fewer than the second is slowed fully.
const YARN_TURNS: [(&str, f32); 2] =
    [("rope.scaling.yarn_beta_fast", 32.0), ("rope.scaling.yarn_beta_slow", 1.0)];

/// What the metadata does not say.
#[derive(Clone, Copy)]
pub struct RotaryStyle {
    pub pairing: RopePairing,
    /// Whether the end of a head turns, and not its start.
    pub turns_end: bool,
    /// What follows the name of a key.
    pub suffix: &'static str,
    /// It also names the scratch of the angles.
    pub base_key: &'static str,
    /// Whether the keys under `rope.scaling` apply.
    pub is_scaled: bool,
    /// Whether the ends of YaRN's ramp are rounded outwards, to whole pairs.
    pub rounds_ramp: bool,
}

impl RotaryStyle {
    pub const HALVES: Self = Self {
        pairing: RopePairing::Halves,
        turns_end: false,
        suffix: "",
        base_key: "rope.freq_base",
        is_scaled: true,
        rounds_ramp: true,
    };
    pub const ADJACENT: Self = Self { pairing: RopePairing::Adjacent, ..Self::HALVES };

    /// Sliding-window layers have keys of their own, and no scaling.
    pub fn for_windows(self) -> Self {
        Self { suffix: "_swa", base_key: "rope.freq_base_swa", is_scaled: false, ..self }
    }
}

/// What a layer needs of a [`Rotary`].
#[derive(Clone, Copy)]
pub struct Turning {
    pub style: RotaryStyle,
    /// For each token of the batch: the cosines, then the sines.
    pub angles: Rows,
    /// And what its queries are multiplied by.
    pub temperatures: Option<Rows>,
}

impl Turning {
    /// One that turns nothing, and so only applies the heads' norms.
    pub fn none(loader: &mut Loader) -> Self {
        Self {
            style: RotaryStyle::HALVES,
            angles: loader.scratch_everywhere("no angles", 0),
            temperatures: None,
        }
    }

    /// The first value that turns in a head of this width.
    pub fn offset(self, width: usize) -> usize {
        if self.style.turns_end { width - self.angles.width } else { 0 }
    }

    /// Turns heads by these rows of the angles.
    pub fn apply_to_one(self, backend: &mut dyn Backend, turn: Turn, rows: Range<usize>) {
        if turn.norm.is_some() || self.angles.width > 0 {
            let nothing = Turn { heads: turn.heads.take(0), ..turn };
            backend.rope([turn, nothing], self.angles.slice(rows), self.style.pairing);
        }
    }

    /// Turns the heads of `queries`, which has a row for each token, and of their keys.
    pub fn apply(self, backend: &mut dyn Backend, turns: [Turn; 2], queries: Rows) {
        backend.rope(turns, self.angles.take(queries.count), self.style.pairing);
        if let Some(temperatures) = self.temperatures {
            backend.binary(Binary::Multiply, temperatures.take(queries.count).whole(), queries.whole());
        }
    }
}

#[derive(Clone)]
pub struct Rotary {
    /// It has a row for each block of so many positions that a batch completes, with the angles of its first.
    ratio: usize,
    /// Radians per position, for each pair of values.
    frequencies: Vec<f64>,
    /// What turned values are multiplied by.
    pub magnitude: f64,
    /// How far YaRN stretches the context, or 1.
    stretch: f64,
    /// How much the temperature rises with the logarithm of the position, and the positions in each of its steps.
    warming: (f64, usize),
    pub turning: Turning,
}

impl Rotary {
    pub fn load(loader: &mut Loader, style: RotaryStyle) -> Result<Self> {
        let (keys, suffix) = (&loader.keys, style.suffix);
        let head_width = loader.head_width(&format!("key_length{suffix}"))?;
        let width = keys.size(&format!("rope.dimension_count{suffix}"), Some(head_width))?;
        let base = f64::from(keys.optional::<f32>(style.base_key)?.unwrap_or(10_000.0));
        if width % 2 == 1 || width > head_width || base <= 1.0 {
            fail!(
                Model,
                "the model turns {width} of {head_width} values from a base of {base}; convert it again"
            );
        }
        let angles = loader.scratch_everywhere(style.base_key, width);
        let mut rotary = Self {
            ratio: 1,
            frequencies: (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64)).collect(),
            magnitude: 1.0,
            stretch: 1.0,
            warming: (0.0, 1),
            turning: Turning { style, angles, temperatures: None },
        };
        if style.is_scaled {
            rotary.scale(loader, base)?;
        }
        Ok(rotary)
    }

    /// The same for the keys of whole blocks, in the scratch of this name.
    pub fn for_blocks(&self, loader: &mut Loader, name: &'static str, ratio: usize) -> Self {
        let angles = loader.scratch_everywhere(name, self.turning.angles.width);
        Self { ratio, turning: Turning { angles, ..self.turning }, ..self.clone() }
    }

    /// One that undoes this.
    pub fn backwards(&self, loader: &mut Loader, name: &'static str) -> Self {
        let frequencies = self.frequencies.iter().map(|frequency| -frequency).collect();
        Self { frequencies, ..self.for_blocks(loader, name, 1) }
    }

    fn scale(&mut self, loader: &mut Loader, base: f64) -> Result<()> {
        let (keys, pairs) = (&loader.keys, self.frequencies.len());
        let factor = keys.factor("rope.scaling.factor")?.or(keys.factor("rope.scale_linear")?);
        let (factor, trained) = (f64::from(factor.unwrap_or(1.0)), original_context(loader)? as f64);
        let [fast, slow] = YARN_TURNS.map(|(key, usual)| {
            keys.factor(key)
                .map(|turns| (trained / (f64::from(turns.unwrap_or(usual)) * TAU)).log(base) * pairs as f64)
        });
        let (fast, slow, stated) = (fast?, slow?, keys.factor("rope.scaling.yarn_attn_factor")?);
        if let Some(mix) =
            keys.optional::<f32>("rope.scaling.yarn_ext_factor")?.filter(|&mix| mix >= 0.0 && mix != 1.0)
        {
            fail!(Model, "the model's rope.scaling.yarn_ext_factor is {mix}; preheat implements only 1");
        }
        match keys.optional("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "linear" => self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            "yarn" => {
                let (start, end) =
                    if self.turning.style.rounds_ramp { (fast.floor(), slow.ceil()) } else { (fast, slow) };
                let (start, end) = (start.max(0.0), end.min(2.0 * pairs as f64 - 1.0));
                for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
                    let slowed = ((pair as f64 - start) / (end - start).max(0.001)).clamp(0.0, 1.0);
                    *frequency *= 1.0 - slowed + slowed / factor;
                }
                self.stretch = factor.max(1.0);
                self.magnitude = stated.map_or(self.yarn_scale(1.0), f64::from);
            }
            other => {
                fail!(Model, "the model's rope.scaling.type is {other:?}; preheat implements linear and yarn")
            }
        }
        self.magnitude *= f64::from(keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0));

        // Llama 3 slows each pair by its own factor, and Gemma 4 so stops most of them.
        if loader.has("rope_freqs.weight") {
            let factors = loader.floats("rope_freqs.weight", &[pairs])?;
            self.frequencies
                .iter_mut()
                .zip(factors)
                .for_each(|(frequency, factor)| *frequency /= f64::from(factor));
        }
        Ok(())
    }

    /// YaRN's correction for the stretch, at some multiple of its usual strength.
    pub fn yarn_scale(&self, strength: f32) -> f64 {
        1.0 + 0.1 * f64::from(strength) * self.stretch.ln()
    }

    /// Sharpens attention at far positions, if the metadata asks for that.
    pub fn add_temperature(&mut self, loader: &mut Loader) -> Result<()> {
        let step = loader.keys.optional::<usize>("attention.temperature_length")?.filter(|&step| step > 0);
        if let Some(rise) = loader.keys.factor("attention.temperature_scale")? {
            self.warming = (rise.into(), step.unwrap_or(original_context(loader)?).max(1));
            self.turning.temperatures = Some(loader.scratch_everywhere("temperatures", 1));
        }
        Ok(())
    }

    /// Writes the runs' rows, and returns them.
    pub fn prepare(&self, backend: &mut dyn Backend, runs: &[Run]) -> Result<[Option<Rows>; 2]> {
        let blocks = |run: &Run| run.position / self.ratio..(run.position + run.tokens) / self.ratio;
        let positions = || runs.iter().flat_map(blocks).map(|block| block * self.ratio);
        let tokens @ 1.. = positions().count() else { return Ok([None; 2]) };
        let (angles, temperatures) =
            (self.turning.angles.take(tokens), self.turning.temperatures.map(|rows| rows.take(tokens)));
        backend.write(angles, &mut |rows| {
            for (position, row) in positions().zip(rows.chunks_exact_mut(angles.width)) {
                let (cosines, sines) = row.split_at_mut(self.frequencies.len());
                for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    (*cosine, *sine) = ((cos * self.magnitude) as f32, (sin * self.magnitude) as f32);
                }
            }
            Ok(())
        })?;
        if let (Some(rows), (rise, step)) = (temperatures, self.warming) {
            backend.write(rows, &mut |cells| {
                let temperature = |position: usize| 1.0 + rise * ((position / step) as f64).ln_1p();
                cells
                    .iter_mut()
                    .zip(positions())
                    .for_each(|(cell, position)| *cell = temperature(position) as f32);
                Ok(())
            })?;
        }
        Ok([Some(angles), temperatures])
    }
}

fn original_context(loader: &Loader) -> Result<usize> {
    let stated = loader.keys.optional("rope.scaling.original_context_length")?.filter(|&tokens| tokens > 0);
    stated.map_or_else(|| loader.keys.required("context_length"), Ok)
}
