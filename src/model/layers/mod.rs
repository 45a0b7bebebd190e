//! The layers that architectures are made of, each written once for all back ends.

mod attention;
mod dense;
mod embedding;
mod experts;
mod rotary;
mod routed;

pub use attention::{Attention, AttentionConfig};
pub use dense::DenseFfn;
pub use embedding::Embedding;
pub use rotary::Rotary;
pub use routed::{RoutedFfn, Router, Steering};

use crate::backend::{AttentionShape, Device, Devices, KvCache, Matrix, Projection, Routing, Rows, Vector};
use crate::error::Result;
use crate::residency::Pager;

/// One batch on its way through the model.
pub struct Pass<'a> {
    pub devices: &'a mut Devices,
    pub pager: &'a mut Pager,
    /// Room for a layer's routing, and for the guess at the next one's.
    pub routings: &'a mut [Routing; 2],
    pub steering: Steering<'a>,
    /// Of the batch's first token.
    pub position: usize,
    pub tokens: usize,
}

/// What one layer reads and writes in a pass.
pub struct Step<'a> {
    /// Where the layer's weights and these rows are.
    pub device: Device,
    /// The residual stream, normalized.
    pub input: Rows,
    /// For the last tokens of `input`: all of them, unless this is the last layer with a cache.
    pub output: Rows,
    pub residual: Rows,
    pub cache: Option<KvCache>,
    /// Of every routed layer.
    pub routers: &'a [Router],
}

pub trait Layer: Send {
    /// The cache that each sequence needs for it, if it looks at earlier tokens.
    fn cache_shape(&self) -> Option<AttentionShape> {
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
