//! The rotary position embedding (RoPE). Its cosines and sines are computed once a batch, for all layers.

use std::f64::consts::TAU;
use std::ops::Range;

use super::Graph;
use crate::backend::cpu::Cpu;
use crate::backend::{self, Binary, Buffer, Emit, HostAccess, Op, RopeHeads, RopePairing, Rows, Run};
use crate::error::{Result, fail};
use crate::model::Loader;
use crate::settings::{RopeScaling, RopeSettings};

/// YaRN leaves a pair of values as it is if it makes more than so many rotations over the original context.
const DEFAULT_BETA_FAST: f32 = 32.0;
/// YaRN interpolates a pair fully if it makes fewer than so many.
const DEFAULT_BETA_SLOW: f32 = 1.0;

/// What the metadata does not say of a model's RoPE.
#[derive(Clone, Copy)]
pub struct RopeStyle {
    pub pairing: RopePairing,
    /// Whether the end of a head is rotated, and not its start.
    pub rotates_end: bool,
    /// What follows the names of the metadata keys for widths.
    pub suffix: &'static str,
    /// The metadata key of the base frequency.
    pub base_key: &'static str,
    /// Where the angles are kept. Each table of a model needs a buffer of its own.
    pub buffer: Buffer,
    /// Whether the keys under `rope.scaling` apply.
    pub is_scaled: bool,
    /// Whether only half as many values are rotated as the metadata says.
    pub is_halved: bool,
    /// Whether the ends of YaRN's ramp are rounded outwards, to whole pairs.
    pub rounds_ramp: bool,
}

impl RopeStyle {
    /// llama.cpp calls this style NeoX.
    pub const HALVES: Self = Self {
        pairing: RopePairing::Halves,
        rotates_end: false,
        suffix: "",
        base_key: "rope.freq_base",
        buffer: Buffer::Angles,
        is_scaled: true,
        is_halved: false,
        rounds_ramp: true,
    };
    /// llama.cpp calls this style normal.
    pub const ADJACENT: Self = Self { pairing: RopePairing::Adjacent, ..Self::HALVES };

    /// Sliding-window layers have metadata keys of their own, and no scaling.
    pub fn for_windows(self) -> Self {
        Self {
            suffix: "_swa",
            base_key: "rope.freq_base_swa",
            buffer: Buffer::WindowAngles,
            is_scaled: false,
            ..self
        }
    }
}

/// What a layer needs of a [`RopeTable`].
#[derive(Clone, Copy)]
pub struct Rope {
    pub style: RopeStyle,
    /// For each token of the batch: the cosines, then the sines.
    pub angles: Rows,
    /// For each token: the attention temperature, which its queries are multiplied by.
    temperatures: Option<Rows>,
}

impl Rope {
    /// One that rotates nothing, and so only applies the heads' norms.
    pub fn none(loader: &mut Loader) -> Self {
        let style = RopeStyle::HALVES;
        Self { style, angles: loader.scratch_everywhere(style.buffer, 0), temperatures: None }
    }

    /// The same rotation without any temperature.
    pub fn without_temperature(self) -> Self {
        Self { temperatures: None, ..self }
    }

    /// The same temperature without any rotation.
    pub fn without_rotation(self) -> Self {
        Self { angles: Rows::new(self.style.buffer, self.angles.count, 0), ..self }
    }

    /// The first value that is rotated in a head of this width.
    pub fn offset(self, head_width: usize) -> usize {
        if self.style.rotates_end { head_width - self.angles.width } else { 0 }
    }

    /// Rotates the heads of the whole batch's queries and keys. `queries` has a row for each token.
    pub fn apply(self, graph: &mut Graph, heads: [RopeHeads; 2], queries: Rows) {
        let angles = self.angles.take(queries.count);
        if angles.width > 0 || heads.iter().any(|heads| heads.norm.is_some()) {
            graph.emit(Op::Rope(backend::Rope { heads, angles, pairing: self.style.pairing }));
        }
        if let Some(temperatures) = self.temperatures {
            graph.binary(Binary::Multiply, temperatures.take(queries.count).whole(), queries.whole());
        }
    }

    /// Rotates the heads of these `tokens` of the batch, without a temperature.
    pub fn apply_to_tokens(self, graph: &mut Graph, heads: RopeHeads, tokens: Range<usize>) {
        graph.rope_one(heads, self.angles.slice(tokens), self.style.pairing);
    }
}

/// How the attention temperature rises: it is `1 + scale * ln(1 + floor((position + offset) / length))`.
#[derive(Clone, Copy)]
pub struct Temperature {
    pub scale: f64,
    pub length: usize,
    pub offset: usize,
}

/// The frequencies from which the host computes a batch's angles.
#[derive(Clone)]
pub struct RopeTable {
    /// The angles have a row for each block of so many positions that a batch completes, with the angles of the
    /// block's first position. With 1, that is a row for each token.
    block_size: usize,
    /// Radians per position, for each pair of values.
    frequencies: Vec<f64>,
    /// What rotated values are multiplied by. llama.cpp calls it `mscale`.
    pub magnitude: f64,
    /// How far the context is stretched, or 1.
    factor: f64,
    is_yarn: bool,
    temperature: Option<Temperature>,
    pub rope: Rope,
}

impl RopeTable {
    pub fn load(loader: &mut Loader, style: RopeStyle) -> Result<Self> {
        Self::load_with(loader, style, loader.rope)
    }

    /// For the sliding-window layers of a model that has one RoPE for all layers. As in llama.cpp, they keep the
    /// model's own base and factor, and so need a table of their own if the user changes those.
    pub fn load_for_windows_if_changed(loader: &mut Loader, style: RopeStyle) -> Result<Option<Self>> {
        let changes = loader.rope;
        // Without scaling, they lose only YaRN's ramp.
        let scaling =
            changes.scaling.map(|kind| if kind == RopeScaling::None { RopeScaling::Linear } else { kind });
        let kept = RopeSettings { scaling, factor: None, base: None, ..changes };
        let style = RopeStyle { buffer: Buffer::WindowAngles, ..style };
        (kept != changes).then(|| Self::load_with(loader, style, kept)).transpose()
    }

    fn load_with(loader: &mut Loader, style: RopeStyle, changes: RopeSettings) -> Result<Self> {
        let suffix = style.suffix;
        let head_width = loader.head_width(&format!("key_length{suffix}"))?;
        // Windowed heads of the usual width rotate as many values as the others, unless a key of their own says otherwise.
        let has_own_width = !suffix.is_empty()
            && loader.keys.optional::<usize>(&format!("attention.key_length{suffix}"))?.is_some();
        let usual_width = if has_own_width {
            head_width
        } else {
            loader.keys.size("rope.dimension_count", Some(head_width))?
        };
        let stated_width = loader.keys.size(&format!("rope.dimension_count{suffix}"), Some(usual_width))?;
        let width = if style.is_halved { stated_width / 2 } else { stated_width };
        let changed_base =
            changes.base.filter(|_| suffix.is_empty() && style.base_key == RopeStyle::HALVES.base_key);
        let base = f64::from(changed_base.or(loader.keys.optional(style.base_key)?).unwrap_or(10_000.0));
        if width == 0 || width % 2 == 1 || width > head_width || base <= 1.0 {
            fail!(
                Model,
                "the model's RoPE rotates {width} of {head_width} values from a base of {base}; convert it again"
            );
        }
        let mut table = Self {
            block_size: 1,
            frequencies: (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64)).collect(),
            magnitude: 1.0,
            factor: 1.0,
            is_yarn: false,
            temperature: None,
            rope: Rope { style, angles: loader.scratch_everywhere(style.buffer, width), temperatures: None },
        };
        if style.is_scaled {
            table.scale(loader, base, changes)?;
        }
        Ok(table)
    }

    /// The same frequencies for the keys of whole blocks.
    pub fn for_blocks(&self, loader: &mut Loader, buffer: Buffer, block_size: usize) -> Self {
        let angles = loader.scratch_everywhere(buffer, self.rope.angles.width);
        Self { block_size, rope: Rope { angles, ..self.rope }, ..self.clone() }
    }

    /// The rotation that undoes this one.
    pub fn inverse(&self, loader: &mut Loader, buffer: Buffer) -> Self {
        let frequencies = self.frequencies.iter().map(|frequency| -frequency).collect();
        Self { frequencies, ..self.for_blocks(loader, buffer, 1) }
    }

    /// Applies linear or YaRN scaling, and the file's factors for each frequency. `changes` win over the metadata.
    fn scale(&mut self, loader: &mut Loader, base: f64, changes: RopeSettings) -> Result<()> {
        let keys = &loader.keys;
        let pairs = self.frequencies.len();
        let own_scaling = match keys.optional("rope.scaling.type")?.unwrap_or("linear") {
            "none" => RopeScaling::None,
            "linear" => RopeScaling::Linear,
            "yarn" => RopeScaling::Yarn,
            other => {
                fail!(Model, "the model's rope.scaling.type is {other:?}; preheat implements linear and yarn")
            }
        };
        let scaling = changes.scaling.unwrap_or(own_scaling);
        let own_factor = keys.factor("rope.scaling.factor")?.or(keys.factor("rope.scale_linear")?);
        let factor = changes.factor.or(own_factor).filter(|_| scaling != RopeScaling::None);
        self.factor = factor.map_or(1.0, f64::from);
        let own_ext_factor =
            keys.optional::<f32>("rope.scaling.yarn_ext_factor")?.filter(|&value| value >= 0.0);
        let usual_ext_factor = if scaling == RopeScaling::Yarn { own_ext_factor.unwrap_or(1.0) } else { 0.0 };
        let ext_factor = changes.ext_factor.unwrap_or(usual_ext_factor);
        self.is_yarn = ext_factor != 0.0;

        let context = changes.original_context.unwrap_or(original_context(loader)?) as f64;
        // The pair, as a fraction, that makes so many rotations over the original context.
        let pair_with = |rotations: f32| (context / (f64::from(rotations) * TAU)).log(base) * pairs as f64;
        let fast =
            changes.beta_fast.or(keys.factor("rope.scaling.yarn_beta_fast")?).unwrap_or(DEFAULT_BETA_FAST);
        let slow =
            changes.beta_slow.or(keys.factor("rope.scaling.yarn_beta_slow")?).unwrap_or(DEFAULT_BETA_SLOW);
        // A magnitude that the file states is that for its own factor.
        let stated_magnitude = keys.factor("rope.scaling.yarn_attn_factor")?.filter(|_| factor == own_factor);
        if self.is_yarn {
            self.apply_yarn_ramp(pair_with(fast)..pair_with(slow), ext_factor.into());
            self.magnitude = stated_magnitude.map_or(self.yarn_scale(1.0), f64::from);
        } else {
            self.frequencies.iter_mut().for_each(|frequency| *frequency /= self.factor);
            self.magnitude = changes.attn_factor.map_or(1.0, f64::from);
        }
        self.magnitude *= f64::from(keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0));

        // Llama 3 slows each pair by its own factor, and Gemma 4 uses huge factors to stop most of them.
        if loader.has("rope_freqs.weight") {
            let stored_pairs = if self.rope.style.is_halved { 2 * pairs } else { pairs };
            let factors = loader.floats("rope_freqs.weight", &[stored_pairs])?;
            for (frequency, factor) in self.frequencies.iter_mut().zip(factors) {
                *frequency /= f64::from(factor);
            }
        }
        Ok(())
    }

    /// Leaves the pairs before `ramp` as they are, slows those after it by the factor, and blends those within it. With an
    /// `ext_factor` below 1, the former are slowed in part.
    fn apply_yarn_ramp(&mut self, mut ramp: Range<f64>, ext_factor: f64) {
        if self.rope.style.rounds_ramp {
            ramp = ramp.start.floor()..ramp.end.ceil();
        }
        let start = ramp.start.max(0.0);
        let end = ramp.end.min(2.0 * self.frequencies.len() as f64 - 1.0);
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept =
                ext_factor * (1.0 - ((pair as f64 - start) / (end - start).max(0.001)).clamp(0.0, 1.0));
            *frequency *= kept + (1.0 - kept) / self.factor;
        }
    }

    /// YaRN's correction of the magnitude, at some multiple of its usual strength.
    pub fn yarn_scale(&self, strength: f32) -> f64 {
        if self.is_yarn { self.correction(strength) } else { 1.0 }
    }

    fn correction(&self, strength: f32) -> f64 {
        1.0 + 0.1 * f64::from(strength) * self.factor.max(1.0).ln()
    }

    /// Returns what latent attention multiplies its scores by. With a `strength`, YaRN's correction goes to all of a
    /// score, and not only to the part that RoPE rotates.
    pub fn move_correction_to_scores(&mut self, loader: &Loader, strength: Option<f32>) -> f32 {
        if strength.is_some() {
            self.magnitude /= self.yarn_scale(1.0);
        }
        let strength = strength.unwrap_or(0.0);
        let RopeSettings { scaling, factor, ext_factor, attn_factor, .. } = loader.rope;
        let scale = if scaling.is_none() && factor.or(ext_factor).or(attn_factor).is_none() {
            self.yarn_scale(strength)
        } else {
            // The user's settings mean what they do in llama.cpp, which corrects the scores for any kind of scaling.
            self.magnitude * self.correction(strength) * self.correction(1.0) / self.yarn_scale(1.0)
        };
        scale.powi(2) as f32
    }

    /// Takes the share of YaRN's correction that the metadata names out of the magnitude, as Mistral's models do.
    pub fn weaken_correction(&mut self, loader: &Loader) -> Result<()> {
        let strength = loader.keys.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
        self.magnitude /= self.yarn_scale(strength);
        Ok(())
    }

    /// Adds an attention temperature that rises with the position, if the metadata asks for one.
    pub fn add_temperature(&mut self, loader: &mut Loader) -> Result<()> {
        let length =
            loader.keys.optional::<usize>("attention.temperature_length")?.filter(|&length| length > 0);
        if let Some(scale) = loader.keys.factor("attention.temperature_scale")? {
            let length = length.unwrap_or(original_context(loader)?).max(1);
            self.set_temperature(loader, Temperature { scale: scale.into(), length, offset: 0 });
        }
        Ok(())
    }

    pub fn set_temperature(&mut self, loader: &mut Loader, temperature: Temperature) {
        self.temperature = Some(temperature);
        self.rope.temperatures = Some(loader.scratch_everywhere(Buffer::Temperatures, 1));
    }

    /// All rows that [`write`](Self::write) may fill.
    pub fn rows(&self) -> impl Iterator<Item = Rows> + use<> {
        [self.rope.angles].into_iter().chain(self.rope.temperatures)
    }

    /// Computes the angles and any temperatures of these runs, and returns the rows that it wrote.
    pub fn write(&self, cpu: &mut Cpu, runs: &[Run]) -> Result<[Option<Rows>; 2]> {
        let blocks = runs.iter().flat_map(|run| run.completed_blocks(self.block_size));
        let positions = blocks.map(|block| block * self.block_size);
        let count = positions.clone().count();
        if count == 0 {
            return Ok([None; 2]);
        }
        let angles = self.rope.angles.take(count);
        cpu.write(angles, |rows| {
            for (position, row) in positions.clone().zip(rows.chunks_exact_mut(angles.width)) {
                let (cosines, sines) = row.split_at_mut(self.frequencies.len());
                for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    *cosine = (cos * self.magnitude) as f32;
                    *sine = (sin * self.magnitude) as f32;
                }
            }
            Ok(())
        })?;

        let temperatures = self.rope.temperatures.map(|rows| rows.take(count));
        if let (Some(rows), Some(Temperature { scale, length, offset })) = (temperatures, self.temperature) {
            cpu.write(rows, |cells| {
                for (cell, position) in cells.iter_mut().zip(positions.clone()) {
                    *cell = (1.0 + scale * (((position + offset) / length) as f64).ln_1p()) as f32;
                }
                Ok(())
            })?;
        }
        Ok([Some(angles), temperatures])
    }
}

/// The context that the model was trained for before any scaling.
fn original_context(loader: &Loader) -> Result<usize> {
    match loader.keys.optional("rope.scaling.original_context_length")? {
        Some(tokens @ 1..) => Ok(tokens),
        _ => loader.keys.required("context_length"),
    }
}
