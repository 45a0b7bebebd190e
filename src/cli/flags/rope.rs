//! The flags that scale RoPE, with llama.cpp's names.

use clap::Args;

use crate::settings::{RopeScaling, RopeSettings};

/// A number, or `None` where llama.cpp takes the value to mean the model's own.
#[derive(Clone, Copy)]
struct Given(Option<f32>);

fn given(text: &str, is_unset: fn(f32) -> bool, is_valid: fn(f32) -> bool) -> Option<Given> {
    let value = text.trim().parse().ok().filter(|value: &f32| value.is_finite())?;
    if is_unset(value) { Some(Given(None)) } else { is_valid(value).then_some(Given(Some(value))) }
}

fn scale(text: &str) -> Result<Given, &'static str> {
    given(text, |value| value == 0.0, |value| value >= f32::MIN_POSITIVE)
        .ok_or("give a number above 0, or 0 for the model's own")
}

fn base(text: &str) -> Result<Given, &'static str> {
    given(text, |value| value == 0.0, |value| value > 1.0)
        .ok_or("give a number above 1, or 0 for the model's own")
}

fn factor(text: &str) -> Result<Given, &'static str> {
    given(text, |value| value < 0.0, |_| true).ok_or("give a number, or -1 for the model's own")
}

fn rotations(text: &str) -> Result<Given, &'static str> {
    given(text, |value| value < 0.0, |value| value > 0.0)
        .ok_or("give a number above 0, or -1 for the model's own")
}

#[derive(Args)]
#[command(next_help_heading = "RoPE")]
pub struct RopeFlags {
    /// How RoPE is scaled to a longer context [default: the model's, or linear]
    #[arg(long, value_name = "TYPE")]
    rope_scaling: Option<RopeScaling>,
    /// How many times as long the context becomes [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = scale, overrides_with = "rope_freq_scale")]
    rope_scale: Option<Given>,
    /// The inverse of --rope-scale
    #[arg(long, value_name = "X", value_parser = scale)]
    rope_freq_scale: Option<Given>,
    /// The base of RoPE's frequencies [default: the model's]
    #[arg(long, value_name = "X", value_parser = base)]
    rope_freq_base: Option<Given>,
    /// The context that YaRN stretches [default: the model's]
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// How far the fast frequencies are exempt from scaling [default: 1 with YaRN, and otherwise 0]
    #[arg(long, value_name = "X", value_parser = factor, allow_negative_numbers = true)]
    yarn_ext_factor: Option<Given>,
    /// Multiplies the rotated values, unless YaRN's own correction does [default: 1]
    #[arg(long, value_name = "X", value_parser = factor, allow_negative_numbers = true)]
    yarn_attn_factor: Option<Given>,
    /// A frequency with more rotations in the original context is not scaled [default: the model's, or 32]
    #[arg(long, value_name = "X", value_parser = rotations, allow_negative_numbers = true)]
    yarn_beta_fast: Option<Given>,
    /// One with fewer is scaled fully [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = rotations, allow_negative_numbers = true)]
    yarn_beta_slow: Option<Given>,
}

impl RopeFlags {
    pub fn settings(&self) -> RopeSettings {
        let value = |flag: Option<Given>| flag.and_then(|given| given.0);
        RopeSettings {
            scaling: self.rope_scaling,
            factor: value(self.rope_scale).or(value(self.rope_freq_scale).map(f32::recip)),
            base: value(self.rope_freq_base),
            original_context: self.yarn_orig_ctx.filter(|&tokens| tokens > 0).map(|tokens| tokens as usize),
            ext_factor: value(self.yarn_ext_factor),
            attn_factor: value(self.yarn_attn_factor),
            beta_fast: value(self.yarn_beta_fast),
            beta_slow: value(self.yarn_beta_slow),
        }
    }
}
