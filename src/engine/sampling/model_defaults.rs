//! The sampling that a model's maker recommends, in the file's `general.sampling.*` keys.

use super::{SamplerOrder, Sampling};
use crate::gguf::{Metadata, Value};

const PREFIX: &str = "general.sampling.";

/// What the file sets, over llama.cpp's defaults.
pub struct ModelSampling {
    sampling: Sampling,
    order: Option<SamplerOrder>,
}

impl ModelSampling {
    /// A key that cannot be used gives a notice and no error, since the model runs without it.
    pub fn read(metadata: &Metadata) -> Self {
        let mut model = Self { sampling: Sampling::default(), order: None };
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
            self.order = Some(SamplerOrder::from_list(&text)?);
            return Ok(());
        }
        let number: f32 = text.trim().parse().map_err(|_| "it is not a number")?;
        let mut sampling = self.sampling;
        match name {
            "temp" => sampling.temperature = number,
            "top_k" => sampling.top_k = number as i32,
            "top_p" => sampling.top_p = number,
            "min_p" => sampling.min_p = number,
            "penalty_repeat" => sampling.repeat_penalty = number,
            "penalty_last_n" => sampling.repeat_last_n = number as i32,
            // These only tune the two samplers below.
            "xtc_threshold" | "mirostat_tau" | "mirostat_eta" => {}
            "xtc_probability" | "mirostat" if number == 0.0 => {}
            _ => return Err("preheat has no such sampler".into()),
        }
        sampling.check().map_err(|error| error.to_string())?;
        self.sampling = sampling;
        Ok(())
    }

    /// The sampling to use when `change` applies the user's choices. `order` is the user's list of samplers, which
    /// replaces the model's.
    pub fn resolve(
        &self,
        order: Option<&SamplerOrder>,
        change: impl FnOnce(Sampling) -> Sampling,
    ) -> Sampling {
        let own_order = self.order.as_ref().filter(|_| order.is_none());
        let sampling = change(own_order.map_or(self.sampling, |order| order.restrict(self.sampling)));
        if order.or(own_order).is_some_and(|order| !order.is_usual_for(&sampling)) {
            tracing::warn!("the samplers run in the order {}, and not as listed", SamplerOrder::usual_list());
        }
        sampling
    }
}
