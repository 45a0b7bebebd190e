//! One short file per architecture, which maps metadata and tensor names to layers.

mod granitemoe;
mod llama;
mod qwen3moe;

use super::{Blueprint, Loader};
use crate::error::{Result, fail};

type Build = fn(&mut Loader) -> Result<Blueprint>;

/// By the value of `general.architecture`.
const ARCHITECTURES: &[(&str, Build)] =
    &[("granitemoe", granitemoe::build), ("llama", llama::build), ("qwen3moe", qwen3moe::build)];

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let name = loader.architecture();
    match ARCHITECTURES.iter().find(|(known, _)| *known == name) {
        Some((_, build)) => build(loader),
        None => {
            let known: Vec<_> = ARCHITECTURES.iter().map(|(known, _)| *known).collect();
            fail!(Model, "the architecture {name:?} is not supported; preheat runs {}", known.join(", "))
        }
    }
}
