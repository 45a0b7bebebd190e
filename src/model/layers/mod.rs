//! The layers that architectures are made of, each written once for all back ends.

mod attention;
mod branches;
mod compressed;
mod delta_attention;
mod delta_net;
mod dense;
mod embedding;
mod experts;
mod hashed;
mod indexer;
mod latent;
mod lookback;
mod ngrams;
mod recent;
mod recurrence;
mod rotary;
mod routed;
mod router;
mod streams;
mod summary;

use std::ops::Range;

pub use attention::{Attention, AttentionConfig, HeadNorms};
pub use branches::Branches;
pub use compressed::{CompressedAttention, CompressedConfig};
pub use delta_attention::DeltaAttention;
pub use delta_net::GatedDeltaNet;
pub use dense::DenseFfn;
pub use embedding::Embedding;
use indexer::Indexer;
pub use indexer::IndexerConfig;
pub use latent::{LatentAttention, LatentConfig};
use lookback::Lookback;
pub use lookback::Reach;
pub use ngrams::Ngrams;
pub use recent::Recent;
use recurrence::Recurrence;
pub use rotary::{Rotary, RotaryStyle, Turning};
pub use routed::{RoutedFfn, Steering};
pub use router::{FfnConfig, Router};
pub use streams::{Connection, Mixing, Streams};
use summary::Summary;
pub use summary::SummaryConfig;

use super::Caches;
use crate::backend::{Backend, Device, Devices, Matrix, Projection, Routing, Rows, Vector};
use crate::error::Result;
use crate::residency::Pager;
use crate::storage::Files;

/// Consecutive tokens of one sequence. A batch is runs of different sequences, one after another.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    pub sequence: usize,
    /// Of the first token.
    pub position: usize,
    pub tokens: usize,
    /// The sequence's pages of the pool, as far as the last token. If there are none, it has all of them in order.
    pub pages: &'a [u32],
}

/// One batch on its way through the model.
pub struct Pass<'a> {
    pub devices: &'a mut Devices,
    pub pager: &'a mut Pager,
    /// Room for a layer's routing, and for the guess at the next one's.
    pub routings: &'a mut [Routing; 2],
    pub steering: Steering<'a>,
    pub runs: &'a [Run<'a>],
}

/// What all layers of a pass may read.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub files: &'a Files,
    pub caches: &'a Caches,
    pub tokens: &'a [u32],
}

/// What one layer reads and writes in a pass.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// Where the layer's weights and these rows are.
    pub device: Device,
    /// The residual stream, normalized.
    pub input: Rows,
    /// For the last tokens of `input`: all of them, unless this is the last layer with a cache.
    pub output: Rows,
    /// What the input of those tokens was made from.
    pub residual: Rows,
    pub batch: Batch<'a>,
    /// Of every routed layer.
    pub routers: &'a [Router],
}

/// A part of a run.
struct Piece<'a> {
    run: &'a Run<'a>,
    position: usize,
    /// Of the step's input.
    rows: Range<usize>,
    /// The last of those, as many as have an output, and their rows in that.
    wanted: Range<usize>,
    outputs: Range<usize>,
}

impl Step<'_> {
    /// Cuts the runs into pieces of up to `most_tokens`.
    fn pieces<'a>(
        &self,
        runs: &'a [Run<'a>],
        most_tokens: usize,
    ) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let unwanted = self.input.count - self.output.count;
        let starts = runs.iter().scan(0, |end, run| Some((std::mem::replace(end, *end + run.tokens), run)));
        starts.flat_map(move |(start, run)| {
            (0..run.tokens).step_by(most_tokens).map(move |done| {
                let rows = start + done..start + done + most_tokens.min(run.tokens - done);
                Piece {
                    run,
                    position: run.position + done,
                    wanted: unwanted.clamp(rows.start, rows.end)..rows.end,
                    outputs: rows.start.saturating_sub(unwanted)..rows.end.saturating_sub(unwanted),
                    rows,
                }
            })
        })
    }
}

pub trait Layer: Send {
    /// Before any layer runs: starts the reads that follow from the tokens alone.
    fn foresee(&self, _pass: &mut Pass, _batch: Batch) -> Result<()> {
        Ok(())
    }

    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()>;

    /// Makes a sequence's state what it would be had its held run been only these first positions.
    fn replay(
        &self,
        _backend: &mut dyn Backend,
        _caches: &Caches,
        _sequence: usize,
        _positions: Range<usize>,
    ) {
    }
}

#[derive(Clone, Copy)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
    pub scale: f32,
}

impl Linear {
    pub fn onto(self, output: Rows) -> Projection {
        Projection { matrix: self.matrix, scale: self.scale, bias: self.bias, output }
    }
}

/// A linear layer with the scratch that it fills.
#[derive(Clone, Copy)]
pub struct Projector {
    pub linear: Linear,
    pub rows: Rows,
}

impl Projector {
    fn of(self, tokens: usize) -> Projection {
        self.linear.onto(self.rows.take(tokens))
    }
}
