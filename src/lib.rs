//! A runtime for mixture-of-experts language models in GGUF files.

pub mod error;
pub mod gguf;
pub mod host;
pub mod hub;
pub mod quant;
pub mod sampling;
pub mod size;
pub mod text;
