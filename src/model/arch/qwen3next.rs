//! Qwen3-Next and Qwen3-Coder-Next: the layers of Qwen3.5, whose delta nets here have fused projections.

pub use super::qwen35::build;
