//! The rotary position embedding. Its angles are worked out once a batch, for all layers.

use std::f64::consts::TAU;

use crate::backend::{Backend, Rows};
use crate::error::{Result, fail};
use crate::gguf::Tensor;
use crate::model::Loader;

/// Under YaRN, a pair that makes more turns than the first over the original context is left as it is, and
/// one that makes fewer than the second is slowed fully.
const YARN_TURNS: [f64; 2] = [32.0, 1.0];
/// Keys that change the angles in ways that are not implemented.
const UNSUPPORTED_KEYS: [&str; 2] = ["rope.scaling.yarn_log_multiplier", "rope.scaling.alpha"];

pub struct Rotary {
    /// Radians per position, for each pair of values.
    frequencies: Vec<f64>,
    /// What turned values are multiplied by.
    magnitude: f64,
    /// For each token of the batch: the cosines, then the sines.
    pub angles: Rows,
}

impl Rotary {
    pub fn load(loader: &mut Loader, head_width: usize) -> Result<Self> {
        let width = loader.size("rope.dimension_count", Some(head_width))?;
        let base = f64::from(loader.optional::<f32>("rope.freq_base")?.unwrap_or(10_000.0));
        if width % 2 == 1 || width > head_width || base <= 1.0 {
            fail!(
                Model,
                "the model turns {width} of {head_width} values from a base of {base}; convert it again"
            );
        }
        for key in UNSUPPORTED_KEYS {
            if loader.factor(key)?.is_some() {
                fail!(Model, "the model sets {key}, which preheat does not implement; use another model");
            }
        }
        let mut frequencies: Vec<_> =
            (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64)).collect();
        let mut magnitude = f64::from(loader.factor("rope.scaling.attn_factor")?.unwrap_or(1.0));

        let factor = loader.factor("rope.scaling.factor")?.or(loader.factor("rope.scale_linear")?);
        let factor = f64::from(factor.unwrap_or(1.0));
        match loader.optional("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "linear" => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            "yarn" => {
                let trained = loader.optional::<usize>("rope.scaling.original_context_length")?;
                let trained = trained.map_or_else(|| loader.required("context_length"), Ok)? as f64;
                let [fast, slow] =
                    YARN_TURNS.map(|turns| (trained / (turns * TAU)).log(base) * width as f64 / 2.0);
                let (start, end) = (fast.floor().max(0.0), slow.ceil().min(width as f64 - 1.0));
                for (pair, frequency) in frequencies.iter_mut().enumerate() {
                    let slowed = ((pair as f64 - start) / (end - start).max(0.001)).clamp(0.0, 1.0);
                    *frequency *= 1.0 - slowed + slowed / factor;
                }
                magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
            }
            other => {
                fail!(Model, "the model's rope.scaling.type is {other:?}; preheat implements linear and yarn")
            }
        }

        // Llama 3 slows each pair by its own factor.
        if loader.has("rope_freqs.weight") {
            let Tensor { kind, extent, .. } = *loader.tensor("rope_freqs.weight", &[Some(width / 2)])?;
            if !loader.ledger.is_dry() {
                let factors = loader.files.read_floats(kind, width / 2, extent)?;
                frequencies
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(frequency, factor)| *frequency /= f64::from(factor));
            }
        }
        Ok(Self { frequencies, magnitude, angles: loader.scratch_everywhere("angles", width) })
    }

    /// Writes the angles of `tokens` tokens from `position` on.
    pub fn prepare(&self, backend: &mut dyn Backend, position: usize, tokens: usize) -> Result<()> {
        backend.write(self.angles.take(tokens), &mut |rows| {
            for (position, row) in (position..).zip(rows.chunks_exact_mut(self.angles.width)) {
                let (cosines, sines) = row.split_at_mut(self.frequencies.len());
                for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    (*cosine, *sine) = ((cos * self.magnitude) as f32, (sin * self.magnitude) as f32);
                }
            }
            Ok(())
        })
    }
}
