//! The layers that architectures are made of. Each is written once for all devices: it loads its weights, and
//! records its operations in a graph.

mod attention;
mod attention_core;
mod attention_residual;
mod branches;
mod compressed;
mod compressor;
mod convolution;
mod delta_attention;
mod delta_net;
mod dense;
mod embedding;
mod ffn_config;
mod hyper_connections;
mod indexer;
mod latent;
mod latent_space;
mod layer_norm;
mod mamba;
mod ngrams;
mod per_layer_inputs;
mod recurrence;
mod rope;
mod routed;
mod short_convolution;

pub use attention::{Attention, AttentionConfig, HeadNorms, OutputGate};
use attention_core::{AttentionCore, AttentionRows};
pub use attention_core::{AttentionSpan, SharedKv};
use attention_residual::AttentionResidual;
pub use branches::Branches;
pub use compressed::{CompressedAttention, CompressedConfig};
use compressor::Compressor;
pub use compressor::CompressorConfig;
use convolution::Convolution;
pub use delta_attention::DeltaAttention;
pub use delta_net::GatedDeltaNet;
pub use dense::DenseFfn;
pub use embedding::Embedding;
pub use ffn_config::FfnConfig;
pub use hyper_connections::{HyperConnection, Mixing, Streams};
use indexer::Indexer;
pub use indexer::IndexerConfig;
pub use latent::{LatentAttention, LatentConfig};
use latent_space::LatentSpace;
pub use layer_norm::LayerNorm;
pub use mamba::Mamba;
pub use ngrams::Ngrams;
pub use per_layer_inputs::PerLayerInputs;
use recurrence::Recurrence;
pub use rope::{Rope, RopeStyle, RopeTable, Temperature};
pub use routed::RoutedFfn;
pub use short_convolution::ShortConvolution;

use super::Caches;
use super::graph::Graph;
use crate::backend::cpu::Cpu;
use crate::backend::{Batch, Op, Rows};
use crate::error::Result;
use crate::storage::Files;

/// What one layer reads and writes in a pass. All rows are on the layer's device.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// The residual stream, normalized unless the norm comes after the layer.
    pub input: Rows,
    /// It has rows for the last tokens of `input`: for all of them, unless this is the last layer with a cache.
    pub output: Rows,
    /// The residual stream of the tokens that have an output, before the norm.
    pub residual: Rows,
    /// The batch's token that the first row of `input` belongs to. It is 0 up to the last layer with a cache.
    pub first_token: usize,
    pub caches: &'a Caches,
}

pub trait Layer: Send {
    /// Records the operations that fill the step's output.
    fn record(&self, graph: &mut Graph, step: Step);

    /// For a layer with a lookup table in the model's file: starts reading the batch's rows, before any layer runs.
    fn prefetch(&mut self, _cpu: &mut Cpu, _files: &Files, _caches: &Caches, _batch: &Batch) {}

    /// Delivers those rows, when the graph reaches the layer's [`Graph::look_up`].
    fn look_up(&mut self, _files: &Files, _values: &mut [f32]) -> Result<()> {
        unreachable!("this layer has no lookup table")
    }

    /// For a recurrent layer: the operation that undoes rejected draft tokens.
    fn roll_back(&self, _caches: &Caches) -> Option<Op> {
        None
    }
}
