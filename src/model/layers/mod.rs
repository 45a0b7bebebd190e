//! The layers that architectures are made of, each written once for all back ends.

mod attention;
mod branches;
mod delta_net;
mod dense;
mod embedding;
mod experts;
mod latent;
mod rotary;
mod routed;
mod router;

use std::ops::Range;

pub use attention::{Attention, AttentionConfig, HeadNorms};
pub use branches::Branches;
pub use delta_net::GatedDeltaNet;
pub use dense::DenseFfn;
pub use embedding::Embedding;
pub use latent::LatentAttention;
pub use rotary::{Rotary, RotaryStyle, Turning};
pub use routed::{RoutedFfn, Steering};
pub use router::{FfnConfig, Router};

use super::memory::{LayerCache, Memory};
use crate::backend::{Device, Devices, Matrix, Projection, Routing, Rows, Vector};
use crate::error::Result;
use crate::residency::Pager;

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
    pub tokens: usize,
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
    pub residual: Rows,
    pub cache: Option<LayerCache>,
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
    fn cache(&self) -> LayerCache {
        self.cache.expect("the layer asked for a cache")
    }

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
    /// What it keeps of earlier tokens, if it looks at them.
    fn memory(&self) -> Option<Memory> {
        None
    }

    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()>;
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
