//! One short file per architecture, which maps metadata and tensor names to layers.

mod bert;
mod deepseek2;
mod deepseek32;
mod deepseek4;
mod deepseek41;
mod gemma3;
mod gemma4;
mod glm4moe;
mod glm5_next;
mod gpt_oss;
mod granite_hybrid;
mod granitemoe;
mod hy_v3;
mod kimi_linear;
mod laguna;
mod lfm2;
mod llama;
mod llama4;
mod mimo2;
mod minimax_m2;
mod minimax_m3;
mod mistral3;
mod mistral_large4;
mod nemotron_h;
mod qwen2;
mod qwen35;
mod qwen3moe;
mod qwen4exp;
mod step35;

use super::{Blueprint, Loader};
use crate::error::{Result, fail};

type Build = fn(&mut Loader) -> Result<Blueprint>;

/// By the value of `general.architecture`.
const ARCHITECTURES: &[(&str, Build)] = &[
    ("bert", bert::build),
    ("deepseek2", deepseek2::build),
    ("deepseek32", deepseek32::build),
    ("deepseek4", deepseek4::build),
    ("deepseek41", deepseek41::build),
    ("ernie4_5", llama::build),
    ("ernie4_5-moe", llama::build),
    ("gemma3", gemma3::build),
    ("gemma4", gemma4::build),
    ("glm-dsa", deepseek32::build_glm),
    ("glm4moe", glm4moe::build),
    ("glm5-next", glm5_next::build),
    ("gpt-oss", gpt_oss::build),
    ("granite", granitemoe::build),
    ("granitehybrid", granite_hybrid::build),
    ("granitemoe", granitemoe::build),
    ("hy_v3", hy_v3::build),
    ("kimi-k3", kimi_linear::build_k3),
    ("kimi-linear", kimi_linear::build),
    ("laguna", laguna::build),
    ("lfm2", lfm2::build),
    ("lfm2moe", lfm2::build),
    ("llama", llama::build),
    ("llama4", llama4::build),
    ("mimo2", mimo2::build),
    ("minimax-m2", minimax_m2::build),
    ("minimax-m3", minimax_m3::build),
    ("mistral-large4", mistral_large4::build),
    ("mistral3", mistral3::build),
    ("mistral4", deepseek2::build),
    ("nemotron_h", nemotron_h::build),
    ("nemotron_h_moe", nemotron_h::build),
    ("nomic-bert", bert::build_nomic),
    ("nomic-bert-moe", bert::build_nomic),
    ("qwen2", qwen2::build),
    ("qwen3", qwen3moe::build),
    ("qwen35", qwen35::build),
    ("qwen35moe", qwen35::build),
    ("qwen3moe", qwen3moe::build),
    ("qwen3next", qwen35::build),
    ("qwen3vl", qwen3moe::build),
    ("qwen3vlmoe", qwen3moe::build),
    ("qwen4exp", qwen4exp::build),
    ("step35", step35::build),
];

/// Whether the architecture is an *encoder*: its attention is bidirectional, so it can only embed or rank.
pub fn is_encoder(name: &str) -> bool {
    matches!(name, "bert" | "nomic-bert" | "nomic-bert-moe")
}

pub fn find(name: &str) -> Result<Build> {
    match ARCHITECTURES.iter().find(|(known, _)| *known == name) {
        Some(&(_, build)) => Ok(build),
        None => {
            let known: Vec<_> = ARCHITECTURES.iter().map(|(known, _)| *known).collect();
            fail!(Model, "the architecture {name:?} is not supported; preheat runs {}", known.join(", "))
        }
    }
}
