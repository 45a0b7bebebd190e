//! One short file per architecture, which maps metadata and tensor names to layers.

mod deepseek2;
mod gemma4;
mod glm4moe;
mod gpt_oss;
mod granitemoe;
mod llama;
mod minimax_m2;
mod mistral3;
mod qwen35;
mod qwen3moe;

use super::{Blueprint, Loader};
use crate::error::{Result, fail};

type Build = fn(&mut Loader) -> Result<Blueprint>;

/// By the value of `general.architecture`.
const ARCHITECTURES: &[(&str, Build)] = &[
    ("deepseek2", deepseek2::build),
    ("gemma4", gemma4::build),
    ("glm4moe", glm4moe::build),
    ("gpt-oss", gpt_oss::build),
    ("granitemoe", granitemoe::build),
    ("llama", llama::build),
    ("minimax-m2", minimax_m2::build),
    ("mistral3", mistral3::build),
    ("mistral4", deepseek2::build),
    ("qwen35", qwen35::build),
    ("qwen35moe", qwen35::build),
    ("qwen3moe", qwen3moe::build),
];

pub fn find(name: &str) -> Result<Build> {
    match ARCHITECTURES.iter().find(|(known, _)| *known == name) {
        Some(&(_, build)) => Ok(build),
        None => {
            let known: Vec<_> = ARCHITECTURES.iter().map(|(known, _)| *known).collect();
            fail!(Model, "the architecture {name:?} is not supported; preheat runs {}", known.join(", "))
        }
    }
}
