//! Reads `config.json` key by key, so that no value is dropped unnoticed.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// Keys that concern only training or bookkeeping.
const WITHOUT_EFFECT: [&str; 11] = [
    "_name_or_path",
    "_attn_implementation_autoset",
    "attention_dropout",
    "dtype",
    "initializer_range",
    "model_type",
    "output_router_logits",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// The keys that are yet to be read. A null counts as absent.
pub struct Config(Map<String, Value>);

impl Config {
    /// From the file's object.
    pub fn new(mut keys: Map<String, Value>) -> Self {
        keys.retain(|key, value| !value.is_null() && !WITHOUT_EFFECT.contains(&key.as_str()));
        Self(keys)
    }

    /// Takes a key's value, which `read` must accept as `expected`.
    pub fn take<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong =
            |value| Error::Model(format!("config.json has {key} = {value}, and preheat needs {expected}"));
        self.0.remove(key).map(|value| read(&value).ok_or_else(|| wrong(value))).transpose()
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

    /// Takes a factor. Zero is refused, since in a GGUF it means "not set".
    pub fn factor(&mut self, key: &str) -> Result<Option<f32>> {
        self.take(key, "a number above 0", as_factor)
    }

    /// Takes a key that must be absent or have the value with which it changes nothing.
    pub fn require_neutral(&mut self, key: &str, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        let is_neutral =
            |value: &Value| *value == neutral || value.is_number() && value.as_f64() == neutral.as_f64();
        self.take(key, &neutral.to_string(), |value| is_neutral(value).then_some(())).map(drop)
    }

    /// Names the keys that nothing read. Fine-tuning tools add their own, so these are not refused.
    pub fn finish(self) {
        if !self.0.is_empty() {
            tracing::warn!("ignoring unknown keys in config.json: {:?}", Vec::from_iter(self.0.keys()));
        }
    }
}

/// A finite number above zero.
pub fn as_factor(value: &Value) -> Option<f32> {
    value.as_f64().map(|value| value as f32).filter(|value| value.is_finite() && *value > 0.0)
}
