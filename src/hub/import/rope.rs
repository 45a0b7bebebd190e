//! RoPE's base and its scaling, from `config.json` to a GGUF's keys and its `rope_freqs`.

use std::f64::consts::TAU;

use serde_json::Value;

use super::config::Config;
use super::convert::Conversion;
use crate::error::{Result, fail};
use crate::gguf::Metadata;

const DEFAULT_BASE: f32 = 10_000.0;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

pub struct Rope {
    base: f32,
    scaling: Option<Scaling>,
}

#[derive(Clone, Copy)]
enum Scaling {
    Linear {
        factor: f32,
    },
    Yarn {
        factor: f32,
        original_context: u32,
        beta_fast: Option<f32>,
        beta_slow: Option<f32>,
    },
    /// A pair that turns fewer than `few_turns` times in the original context is slowed by `factor`. One that turns
    /// more than `many_turns` times is left alone, and those between get a blend.
    Llama3 {
        factor: f32,
        original_context: u32,
        few_turns: f32,
        many_turns: f32,
    },
}

impl Rope {
    pub fn read(config: &mut Config, context_length: u32) -> Result<Self> {
        let (base, scaling) = config.rope()?;
        let scaling = scaling.map(|parameters| Scaling::read(parameters, context_length)).transpose()?;
        Ok(Self { base: base.unwrap_or(DEFAULT_BASE), scaling })
    }

    pub fn write_metadata(&self, architecture: &str, metadata: &mut Metadata) {
        let key = |name: &str| format!("{architecture}.rope.{name}");
        metadata.set(&key("freq_base"), self.base);
        match self.scaling {
            Some(Scaling::Linear { factor }) => {
                metadata.set(&key("scaling.type"), "linear");
                metadata.set(&key("scaling.factor"), factor);
            }
            Some(Scaling::Yarn { factor, original_context, beta_fast, beta_slow }) => {
                metadata.set(&key("scaling.type"), "yarn");
                metadata.set(&key("scaling.factor"), factor);
                metadata.set(&key("scaling.original_context_length"), original_context);
                for (name, beta) in [("fast", beta_fast), ("slow", beta_slow)] {
                    if let Some(beta) = beta {
                        metadata.set(&key(&format!("scaling.yarn_beta_{name}")), beta);
                    }
                }
            }
            Some(Scaling::Llama3 { .. }) | None => {}
        }
    }

    /// Llama 3's scaling, as the tensor of the numbers by which each pair's frequency is divided.
    pub fn factors(&self, head_width: u32) -> Option<Conversion> {
        let Some(Scaling::Llama3 { factor, original_context, few_turns, many_turns }) = self.scaling else {
            return None;
        };
        let [base, factor, few_turns, many_turns] = [self.base, factor, few_turns, many_turns].map(f64::from);
        let factor_of = |pair: u32| {
            let frequency = base.powf(-f64::from(2 * pair) / f64::from(head_width));
            let turns = f64::from(original_context) * frequency / TAU;
            let unscaled_share = ((turns - few_turns) / (many_turns - few_turns)).clamp(0.0, 1.0);
            (unscaled_share + (1.0 - unscaled_share) / factor).recip() as f32
        };
        Some(Conversion::of_values("rope_freqs", (0..head_width / 2).map(factor_of).collect()))
    }
}

impl Scaling {
    fn read(mut parameters: Config, context_length: u32) -> Result<Self> {
        let as_name = |value: &Value| value.as_str().map(String::from);
        let old_name = parameters.take("type", "a name", as_name)?;
        let name = parameters.take("rope_type", "a name", as_name)?.or(old_name).unwrap_or_default();
        let original_context = parameters.count(ORIGINAL_CONTEXT, u32::MAX)?.unwrap_or(context_length);
        let scaling = match (name.as_str(), parameters.positive_float("factor")?) {
            ("linear", Some(factor)) => Self::Linear { factor },
            ("yarn", Some(factor)) => {
                parameters.require_default("truncate", true)?;
                let beta_fast = parameters.positive_float("beta_fast")?;
                let beta_slow = parameters.positive_float("beta_slow")?;
                Self::Yarn { factor, original_context, beta_fast, beta_slow }
            }
            ("llama3", Some(factor)) => {
                let few_turns = parameters.positive_float("low_freq_factor")?.unwrap_or(1.0);
                let many_turns = parameters.positive_float("high_freq_factor")?.unwrap_or(4.0);
                if many_turns <= few_turns {
                    fail!(Model, "in config.json, high_freq_factor must be above low_freq_factor");
                }
                Self::Llama3 { factor, original_context, few_turns, many_turns }
            }
            _ => fail!(
                Model,
                "config.json has a rope_scaling of the type {name:?}, and preheat needs linear, yarn or llama3, \
                 with a factor"
            ),
        };
        if let Some(key) = parameters.unread_keys().next() {
            fail!(Model, "config.json has {key:?} in its rope_scaling, which the import cannot carry over");
        }
        Ok(scaling)
    }
}
