//! Hyper-connections. The model has several residual streams, and each layer has weights, which depend on the token,
//! for gathering its input from them and for scattering its output to them.

use std::ops::Range;

use super::{Linear, Projector};
use crate::backend::{Backend, Balance, Binary, MAX_STREAMS, Map, Norm, Rows, Vector};
use crate::error::Result;
use crate::model::Loader;

const ITERATIONS: &str = "hyper_connection.sinkhorn_iterations";
/// Published models take 20.
const MAX_ITERATIONS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mixing {
    /// A weight for each stream, and the streams also mix with each other. The head may take their plain mean.
    Balanced { head_is_mean: bool },
    /// A gate for each value of the normalized streams, which takes the place of the layer's norm.
    Gated,
}

#[derive(Clone, Copy)]
pub struct Streams {
    pub count: usize,
    pub mixing: Mixing,
}

/// A norm of each stream by itself, with weights for all of them.
#[derive(Clone, Copy)]
pub struct StreamNorm {
    plain: Norm,
    weights: Vector,
}

impl StreamNorm {
    pub fn load(loader: &mut Loader, name: &str, streams: usize) -> Result<Self> {
        let weights = loader.vector(&format!("{name}.weight"), &[streams * loader.width])?;
        Ok(Self { plain: loader.plain_norm(loader.width)?, weights })
    }

    pub fn apply(self, backend: &mut dyn Backend, input: Rows, output: Rows) {
        backend.rms_norm(input, self.plain, output);
        backend.map(Map::Weigh(self.weights), output);
    }
}

pub enum Connection {
    Mean,
    Balanced { norm: Norm, normed: Rows, weights: Projector, balance: Balance },
    Gated { norm: StreamNorm, normed: Rows, gates: [Projector; 2], weights: Option<Projector> },
}

impl Streams {
    pub fn read(loader: &Loader, mixing: Mixing) -> Result<Self> {
        let count = loader.keys.size("hyper_connection.count", None)?;
        if !(2..=MAX_STREAMS).contains(&count) {
            return loader
                .keys
                .refuse("hyper_connection.count", format_args!("must be from 2 to {MAX_STREAMS}"));
        }
        Ok(Self { count, mixing })
    }

    pub fn connect_head(self, loader: &mut Loader) -> Result<Connection> {
        match self.mixing {
            Mixing::Balanced { head_is_mean: true } => Ok(Connection::Mean),
            _ => self.connect(loader, "output_hc", false),
        }
    }

    /// From the tensors whose names start with `prefix`.
    pub fn connect(self, loader: &mut Loader, prefix: &str, scatters: bool) -> Result<Connection> {
        let (Self { count, mixing }, name) = (self, |part: &str| format!("{prefix}_{part}"));
        let (width, normed) = (count * loader.width, loader.scratch("normed streams", count * loader.width));
        if mixing == Mixing::Gated {
            let rank = loader.keys.size("hyper_connection.low_rank", None)?;
            let mut averaging = |part, rows, scratch| -> Result<_> {
                let Projector { linear, rows } = loader.projector(&name(part), width, rows, scratch)?;
                Ok(Projector { linear: Linear { scale: (count as f32).recip(), ..linear }, rows })
            };
            let weights = scatters.then(|| averaging("inject", count, "stream weights")).transpose()?;
            let gates = [averaging("down", rank, "k")?, loader.projector(&name("up"), rank, width, "q")?];
            return Ok(Connection::Gated {
                norm: StreamNorm::load(loader, &name("norm"), count)?,
                normed,
                gates,
                weights,
            });
        }
        let iterations = loader.keys.size(ITERATIONS, None)?;
        if iterations > MAX_ITERATIONS {
            return loader.keys.refuse(ITERATIONS, format_args!("is above the limit of {MAX_ITERATIONS}"));
        }
        let (parts, rows) = if scatters { (3, (2 + count) * count) } else { (1, count) };
        let scales = loader.floats(&name("scale.weight"), &[parts])?;
        let balance = Balance {
            streams: count,
            scales: [0, 1, 2].map(|part| scales.get(part).copied().unwrap_or(0.0)),
            biases: loader.vector(&name("base.weight"), &[rows])?,
            iterations,
            epsilon: loader.keys.required("hyper_connection.epsilon")?,
        };
        let weights = loader.projector(&name("fn"), width, rows, "stream weights")?;
        Ok(Connection::Balanced { norm: loader.plain_norm(width)?, normed, weights, balance })
    }
}

impl Connection {
    /// It also leaves the weights for [`Connection::scatter`].
    pub fn gather(&self, backend: &mut dyn Backend, streams: Rows, output: Rows) {
        let tokens = streams.count;
        match *self {
            Self::Mean => backend.gather_streams(streams, None, output),
            Self::Balanced { norm, normed, weights, ref balance } => {
                let (normed, weights) = (normed.take(tokens), weights.of(tokens));
                backend.rms_norm(streams, norm, normed);
                backend.project(normed, &[weights]);
                backend.balance(balance, weights.output);
                backend.gather_streams(streams, Some(weights.output.columns(0..balance.streams)), output);
            }
            Self::Gated { norm, normed, gates, weights } => {
                let (normed, [down, up]) = (normed.take(tokens), gates.map(|gate| gate.of(tokens)));
                norm.apply(backend, streams, normed);
                match weights.map(|weights| weights.of(tokens)) {
                    Some(weights) => {
                        backend.project(normed, &[down, weights]);
                        backend.map(Map::Sigmoid(2.0), weights.output);
                    }
                    None => backend.project(normed, &[down]),
                }
                backend.map(Map::Silu, down.output);
                backend.project(down.output, &[up]);
                backend.binary(Binary::Sigmoid, up.output.whole(), normed.whole());
                backend.gather_streams(normed, None, output);
            }
        }
    }

    /// `update` is for these `rows` of the streams that were gathered.
    pub fn scatter(&self, backend: &mut dyn Backend, update: Rows, streams: Rows, rows: Range<usize>) {
        let (weights, first) = match *self {
            Self::Balanced { weights, balance, .. } => (weights.rows, balance.streams),
            Self::Gated { weights: Some(weights), .. } => (weights.rows, 0),
            _ => unreachable!("the head scatters nothing"),
        };
        backend.scatter_streams(
            update,
            weights.slice(rows.clone()).columns(first..weights.width),
            streams.slice(rows),
        );
    }
}
