//! The built program, driven as its users drive it.

mod architectures;
mod commands;
mod files;
mod gpu;
mod logits;
mod machines;
mod memory;
mod profiles;
mod reading;
mod rough;
mod serve;
mod sparse;
mod support;
mod warmup;
