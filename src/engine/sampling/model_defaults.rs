//! The sampling that a model's maker recommends, in the file's `general.sampling.*` keys.

use super::{Chain, SamplerOrder, Sampling};
use crate::gguf::{Metadata, Value};

const PREFIX: &str = "general.sampling.";

/// What the file sets, over llama.cpp's defaults.
pub struct ModelSampling {
    pub sampling: Sampling,
    pub chain: Chain,
}

impl ModelSampling {
    /// A key that cannot be used gives a notice and no error, since the model runs without it.
    pub fn read(metadata: &Metadata) -> Self {
        let mut model = Self { sampling: Sampling::default(), chain: Chain::default() };
        for (key, value) in metadata.iter() {
            if let Some(Err(reason)) = key.strip_prefix(PREFIX).map(|name| model.set(name, value)) {
                tracing::warn!("ignoring the model's {} of {value}: {reason}", key.escape_debug());
            }
        }
        model
    }

    fn set(&mut self, name: &str, value: &Value) -> Result<(), String> {
        // llama.cpp reads each value from its text, so a number may have any type, or be a string.
        let text = if let Value::String(text) = value { text.clone() } else { value.to_string() };
        if name == "sequence" {
            self.chain.order = SamplerOrder::from_list(&text)?;
            return Ok(());
        }
        let number: f32 = text.trim().parse().map_err(|_| "it is not a number")?;
        let mut sampling = self.sampling;
        let mut chain = self.chain.clone();
        match name {
            "temp" => sampling.temperature = number,
            "top_k" => sampling.top_k = number as i32,
            "top_p" => sampling.top_p = number,
            "min_p" => sampling.min_p = number,
            "penalty_repeat" => sampling.repeat_penalty = number,
            "penalty_last_n" => sampling.repeat_last_n = number as i32,
            "xtc_probability" => chain.xtc_probability = number,
            "xtc_threshold" => chain.xtc_threshold = number,
            // These only tune the sampler below.
            "mirostat_tau" | "mirostat_eta" => {}
            "mirostat" if number == 0.0 => {}
            _ => return Err("preheat has no such sampler".into()),
        }
        sampling.check().and_then(|()| chain.check()).map_err(|error| error.to_string())?;
        *self = Self { sampling, chain };
        Ok(())
    }
}
