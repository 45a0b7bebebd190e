//! The flags for sampling. They stand above the model's own defaults, and those above llama.cpp's.

use clap::Args;

use super::values::unescape;
use crate::engine::sampling::{Chain, DrySettings, RANDOM_SEED, SamplerOrder, Sampling};

/// The seed that a flag or a Modelfile gives, unless it asks for a random one.
pub fn fixed_seed(seed: i64) -> Option<u64> {
    seed.try_into().ok().filter(|&seed| seed != RANDOM_SEED)
}

#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingFlags {
    /// 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Keep so many of the likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N")]
    top_k: Option<i32>,
    /// Keep the likeliest tokens up to this total probability [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens below this share of the likeliest one's probability [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of recent tokens by this [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Tokens that count as recent; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i32>,
    /// Subtract this from the logit of each recent token [default: the model's, or 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that it occurred [default: the model's, or 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// Keep the tokens within so many standard deviations of the best logit; 0 or less keeps all [default: -1]
    #[arg(long, value_name = "X")]
    top_n_sigma: Option<f32>,
    /// Keep the most typical tokens up to this total probability [default: 1]
    #[arg(long, value_name = "P")]
    typical_p: Option<f32>,
    /// How often XTC drops the likeliest tokens [default: the model's, or 0]
    #[arg(long, value_name = "P")]
    xtc_probability: Option<f32>,
    /// It keeps the least likely of the tokens with this probability or more [default: the model's, or 0.1]
    #[arg(long, value_name = "P")]
    xtc_threshold: Option<f32>,
    /// DRY's penalty for continuing a repetition; 0 turns it off [default: 0]
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// Each further token of the repetition multiplies it by this [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// Tokens that may repeat without it [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<i32>,
    /// Tokens that DRY looks back on; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    dry_penalty_last_n: Option<i32>,
    /// A text that ends a repetition, or none; it may be given again [default: a newline, a colon, " and *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    dry_sequence_breaker: Vec<String>,
    /// The samplers to use, in order, as in 'top_k;min_p;temperature'; the others are off
    #[arg(long, value_name = "LIST", value_parser = SamplerOrder::from_list, overrides_with = "sampler_seq")]
    samplers: Option<SamplerOrder>,
    /// The same with a letter for each, as in kmt
    #[arg(long, value_name = "LETTERS", value_parser = SamplerOrder::from_letters)]
    sampler_seq: Option<SamplerOrder>,
    /// Add to a token's logit, as in 15043+1.5; 15043-inf bans the token
    #[arg(short, long, value_name = "ID+BIAS", value_parser = logit_bias)]
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same text; -1 is a random one [default: -1]
    #[arg(short, long, value_name = "N")]
    seed: Option<i64>,
    /// Never end the answer early
    #[arg(long)]
    pub ignore_eos: bool,
}

fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let pair = text.find(['+', '-']).and_then(|sign| {
        let bias = text[sign..].parse().ok().filter(|bias| *bias < f32::INFINITY)?;
        Some((text[..sign].parse().ok()?, bias))
    });
    pair.ok_or("write a token's id and a signed bias, as in 15043+1 or 15043-inf")
}

impl SamplingFlags {
    /// `defaults`, changed by the flags that were given.
    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temp.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(defaults.repeat_penalty),
            repeat_last_n: self.repeat_last_n.unwrap_or(defaults.repeat_last_n),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            seed: self.seed.map_or(defaults.seed, fixed_seed),
        }
    }

    /// The same for the order, and for the other samplers.
    pub fn chain_over(&self, defaults: Chain) -> Chain {
        let dry = defaults.dry;
        Chain {
            order: self.samplers.clone().or(self.sampler_seq.clone()).unwrap_or(defaults.order),
            dry: DrySettings {
                multiplier: self.dry_multiplier.unwrap_or(dry.multiplier),
                base: dry.base_or(self.dry_base),
                allowed_length: self.dry_allowed_length.unwrap_or(dry.allowed_length),
                penalty_last_n: self.dry_penalty_last_n.unwrap_or(dry.penalty_last_n),
                breakers: self.breakers().map_or(dry.breakers, Into::into),
            },
            top_n_sigma: self.top_n_sigma.unwrap_or(defaults.top_n_sigma),
            typical_p: self.typical_p.unwrap_or(defaults.typical_p),
            xtc_probability: self.xtc_probability.unwrap_or(defaults.xtc_probability),
            xtc_threshold: self.xtc_threshold.unwrap_or(defaults.xtc_threshold),
        }
    }

    /// As in llama.cpp, `none` clears the breakers before it.
    fn breakers(&self) -> Option<Vec<String>> {
        let given = Some(&self.dry_sequence_breaker).filter(|given| !given.is_empty())?;
        let last_ones = given.rsplit(|breaker| breaker == "none").next()?;
        Some(last_ones.iter().map(|breaker| unescape(breaker)).collect())
    }
}
