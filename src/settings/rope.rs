//! What a user may change of a model's RoPE. The meanings are llama.cpp's.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
}

/// Each `None` leaves the model's own value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RopeSettings {
    pub scaling: Option<RopeScaling>,
    /// How many times as long the context becomes.
    pub factor: Option<f32>,
    pub base: Option<f32>,
    /// The context that the model was trained for before any scaling.
    pub original_context: Option<usize>,
    /// How far YaRN exempts the fast pairs from scaling: 0 not at all, and 1 fully.
    pub ext_factor: Option<f32>,
    /// Multiplies the rotated values. YaRN's own correction replaces it.
    pub attn_factor: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

impl RopeSettings {
    /// The context that a model is good for with these settings, if it was trained for so many tokens.
    pub fn stretched_context(&self, trained: usize) -> usize {
        let factor = self.factor.filter(|_| self.scaling != Some(RopeScaling::None)).unwrap_or(1.0);
        trained.max((self.original_context.unwrap_or(trained) as f64 * f64::from(factor)).round() as usize)
    }
}
