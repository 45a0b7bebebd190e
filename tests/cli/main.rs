//! The built program, driven as its users drive it.

mod architectures;
mod commands;
mod compatibility;
mod files;
mod gpu;
mod harness;
mod layout;
mod library;
mod logits;
mod long_batch;
mod machines;
mod memory;
mod profiles;
mod quant_types;
mod reading;
mod recurrent;
mod rough;
mod serve;
mod sparse;
mod speculation;
mod support;
mod timeline;
mod warmup;
