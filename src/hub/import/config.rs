//! Reads `config.json` key by key, so that no value is dropped unnoticed.

use serde_json::{Map, Value};

use crate::error::{Error, Result, fail};

/// Keys that concern only training or bookkeeping, as do those of dropout.
const WITHOUT_EFFECT: &[&str] = &[
    "_name_or_path",
    "_attn_implementation_autoset",
    "_num_labels",
    "auto_map",
    "dtype",
    "gradient_checkpointing",
    "initializer_range",
    "label2id",
    "model_type",
    "output_past",
    "output_router_logits",
    "router_aux_loss_coef",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
];

/// The keys of `config.json` that have not been read yet. Reading a key removes it, and a null counts as absent.
pub struct Config(Map<String, Value>);

impl Config {
    /// `keys` is the file's top-level object.
    pub fn new(mut keys: Map<String, Value>) -> Self {
        let is_dropout = |key: &str| key.contains("dropout") || key.ends_with("pdrop");
        keys.retain(|key, value| {
            !value.is_null() && !WITHOUT_EFFECT.contains(&key.as_str()) && !is_dropout(key)
        });
        Self(keys)
    }

    /// Removes a key, and converts its value with `read`. If `read` refuses it, the error says that it must be
    /// `expected`.
    pub fn take<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.remove(key) else { return Ok(None) };
        match read(&value) {
            Some(converted) => Ok(Some(converted)),
            None => fail!(Model, "config.json has {key} = {value}, and preheat needs {expected}"),
        }
    }

    /// Takes a count from 1 to `limit`.
    pub fn count(&mut self, key: &str, limit: u32) -> Result<Option<u32>> {
        let read =
            |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|count| (1..=limit).contains(count));
        self.take(key, &format!("a whole number from 1 to {limit}"), read)
    }

    /// Takes a count that must be present.
    pub fn require_count(&mut self, key: &str, limit: u32) -> Result<u32> {
        self.count(key, limit)?.ok_or_else(|| Error::Model(format!("config.json lacks {key}")))
    }

    /// Takes a number above zero. Zero is refused, since in a GGUF it means "not set".
    pub fn positive_float(&mut self, key: &str) -> Result<Option<f32>> {
        self.take(key, "a number above 0", as_positive_float)
    }

    /// Takes the key of a feature that the import does not implement. It must be absent or have its default value.
    pub fn require_default(&mut self, key: &str, default: impl Into<Value>) -> Result<()> {
        let default = default.into();
        // Numbers are compared as floats, so that 1 and 1.0 are equal.
        let is_default =
            |value: &Value| *value == default || (value.is_number() && value.as_f64() == default.as_f64());
        self.take(key, &default.to_string(), |value| is_default(value).then_some(()))?;
        Ok(())
    }

    /// Takes RoPE's base if one is given, and the parameters of its scaling if it is scaled.
    ///
    /// transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`.
    pub fn rope(&mut self) -> Result<(Option<f32>, Option<Self>)> {
        let mut base = self.positive_float("rope_theta")?;
        let mut scaling = None;
        for key in ["rope_scaling", "rope_parameters"] {
            let Some(keys) = self.take(key, "an object", |value| value.as_object().cloned())? else {
                continue;
            };
            let mut parameters = Self::new(keys);
            base = parameters.positive_float("rope_theta")?.or(base);
            parameters.require_default("partial_rotary_factor", 1)?;
            parameters
                .0
                .retain(|key, value| !(["rope_type", "type"].contains(&key.as_str()) && value == "default"));
            if !parameters.0.is_empty() {
                scaling = Some(parameters);
            }
        }
        Ok((base, scaling))
    }

    /// Takes the base of a RoPE without scaling, if one is given.
    pub fn rope_base(&mut self) -> Result<Option<f32>> {
        let (base, scaling) = self.rope()?;
        if let Some(Self(keys)) = scaling {
            let keys = Value::Object(keys);
            fail!(Model, "config.json has the rope_scaling {keys}, and preheat needs RoPE without scaling");
        }
        Ok(base)
    }

    /// Looks at a key without taking it.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Takes keys that have no effect in this architecture, or with its other settings.
    pub fn skip(&mut self, keys: &[&str]) {
        self.0.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub fn unread_keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Warns of the keys that nothing read. Fine-tuning tools add their own, so these are not refused.
    pub fn finish(self) {
        if !self.0.is_empty() {
            tracing::warn!("ignoring unknown keys in config.json: {:?}", Vec::from_iter(self.unread_keys()));
        }
    }
}

/// A finite number above zero.
fn as_positive_float(value: &Value) -> Option<f32> {
    value.as_f64().map(|value| value as f32).filter(|value| value.is_finite() && *value > 0.0)
}
