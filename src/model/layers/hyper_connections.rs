//! Hyper-connections. The model has several residual streams. Each layer computes, for each token, the weights
//! with which it gathers its input from the streams and scatters its output to them.

use super::{AttentionResidual, Graph};
use crate::backend::{
    Binary, Buffer, Emit, MAX_STREAMS, Norm, Op, Projection, Rows, Sinkhorn, Unary, Vector,
};
use crate::error::Result;
use crate::model::Loader;
use crate::model::loader::Carried;

const ITERATIONS_KEY: &str = "hyper_connection.sinkhorn_iterations";
/// Published models take 20.
const MAX_ITERATIONS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mixing {
    /// DeepSeek's mHC: each stream has one weight, and a matrix from Sinkhorn's iterations mixes the streams with
    /// each other. The head may take their plain mean.
    Sinkhorn { head_is_mean: bool },
    /// The same, but a layer or the head gathers with the weights that the layer before it has made. The first layer
    /// takes the first stream.
    Lagged,
    /// Each value of the normalized streams has a gate. That takes the place of the layer's norm.
    Gated,
    /// Kimi's attention residuals, with so many blocks for each stream.
    Attention { group_blocks: usize },
}

#[derive(Clone, Copy)]
pub struct Streams {
    pub count: usize,
    pub mixing: Mixing,
}

/// An RMS norm of each stream by itself, with different weights for each.
#[derive(Clone, Copy)]
pub struct StreamNorm {
    plain: Norm,
    weights: Option<Vector>,
}

impl StreamNorm {
    pub fn load(loader: &mut Loader, name: &str, streams: usize) -> Result<Self> {
        let weights = loader.vector(&format!("{name}.weight"), &[streams * loader.width])?;
        Self::new(loader, Some(weights))
    }

    pub fn new(loader: &mut Loader, weights: Option<Vector>) -> Result<Self> {
        Ok(Self { plain: loader.plain_norm(loader.width)?, weights })
    }

    pub fn apply(self, graph: &mut Graph, input: Rows, output: Rows) {
        graph.rms_norm(input, self.plain, output);
        if let Some(weights) = self.weights {
            graph.multiply_by_vector(output, weights);
        }
    }
}

/// How a connection takes part in [`Mixing::Lagged`].
pub struct Lag {
    /// Where each layer leaves its weights for gathering.
    rows: Rows,
    /// It is `None` in the first layer.
    earlier: Option<Carried>,
}

impl Lag {
    fn new(loader: &mut Loader, streams: usize) -> Self {
        let rows = loader.scratch(Buffer::LaggedWeights, streams);
        let earlier = loader.pick_up(rows);
        loader.leave(rows);
        Self { rows, earlier }
    }

    fn gather(&self, graph: &mut Graph, streams: Rows, output: Rows) {
        let Some(earlier) = &self.earlier else {
            return graph.copy(streams.columns(0..output.width), output.whole());
        };
        let weights = Some(earlier.fetch(graph, streams.count).whole());
        graph.emit(Op::GatherStreams { streams, weights, output });
    }
}

pub enum HyperConnection {
    Mean,
    Attention(AttentionResidual),
    LaggedHead(Lag),
    Sinkhorn {
        norm: Norm,
        normed: Rows,
        weights: Projection,
        parameters: Sinkhorn,
        lag: Option<Lag>,
    },
    Gated {
        norm: StreamNorm,
        normed: Rows,
        /// The gates go through a low rank.
        gate_down: Projection,
        gate_up: Projection,
        /// The head has none, since it scatters nothing.
        scatter_weights: Option<Projection>,
    },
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

    pub fn read_attention_residuals(loader: &Loader) -> Result<Self> {
        let (group_blocks, count) = AttentionResidual::read_groups(loader)?;
        Ok(Self { count, mixing: Mixing::Attention { group_blocks } })
    }

    pub fn connect_head(self, loader: &mut Loader) -> Result<HyperConnection> {
        match self.mixing {
            Mixing::Sinkhorn { head_is_mean: true } => Ok(HyperConnection::Mean),
            Mixing::Lagged => Ok(HyperConnection::LaggedHead(Lag::new(loader, self.count))),
            _ => self.connect(loader, "output_hc", false),
        }
    }

    /// Loads the connection whose tensors' names start with `prefix`.
    pub fn connect(self, loader: &mut Loader, prefix: &str, scatters: bool) -> Result<HyperConnection> {
        if let Mixing::Attention { group_blocks } = self.mixing {
            return AttentionResidual::load(loader, group_blocks, self.count).map(HyperConnection::Attention);
        }
        let normed = loader.scratch(Buffer::NormedStreams, self.count * loader.width);
        match self.mixing {
            Mixing::Gated => self.load_gated(loader, prefix, normed, scatters),
            _ => self.load_sinkhorn(loader, prefix, normed, scatters),
        }
    }

    fn load_gated(
        self,
        loader: &mut Loader,
        prefix: &str,
        normed: Rows,
        scatters: bool,
    ) -> Result<HyperConnection> {
        let name = |part: &str| format!("{prefix}_{part}");
        let rank = loader.keys.size("hyper_connection.low_rank", None)?;
        // A projection of all streams is divided by their number.
        let mut averaging = |part, rows, buffer| -> Result<_> {
            let projection = loader.projection(&name(part), normed.width, rows, buffer)?;
            Ok(projection.scaled((self.count as f32).recip()))
        };
        let scatter_weights =
            scatters.then(|| averaging("inject", self.count, Buffer::StreamWeights)).transpose()?;
        let gate_down = averaging("down", rank, Buffer::Key)?;
        let gate_up = loader.projection(&name("up"), rank, normed.width, Buffer::Query)?;
        let norm = StreamNorm::load(loader, &name("norm"), self.count)?;
        Ok(HyperConnection::Gated { norm, normed, gate_down, gate_up, scatter_weights })
    }

    fn load_sinkhorn(
        self,
        loader: &mut Loader,
        prefix: &str,
        normed: Rows,
        scatters: bool,
    ) -> Result<HyperConnection> {
        let name = |part: &str| format!("{prefix}_{part}");
        let iterations = loader.keys.size(ITERATIONS_KEY, None)?;
        if iterations > MAX_ITERATIONS {
            return loader
                .keys
                .refuse(ITERATIONS_KEY, format_args!("is above the limit of {MAX_ITERATIONS}"));
        }
        // A layer has weights for gathering, weights for scattering and the mixing matrix. The head has only the first.
        let parts = if scatters { 3 } else { 1 };
        let weight_count = if scatters { (2 + self.count) * self.count } else { self.count };
        let scales = loader.floats(&name("scale.weight"), &[parts])?;
        let parameters = Sinkhorn {
            streams: self.count,
            scales: [0, 1, 2].map(|part| scales.get(part).copied().unwrap_or(0.0)),
            biases: loader.vector(&name("base.weight"), &[weight_count])?,
            iterations,
            epsilon: loader.keys.required("hyper_connection.epsilon")?,
        };
        let weights = loader.projection(&name("fn"), normed.width, weight_count, Buffer::StreamWeights)?;
        let lag = (self.mixing == Mixing::Lagged).then(|| Lag::new(loader, self.count));
        Ok(HyperConnection::Sinkhorn {
            norm: loader.plain_norm(normed.width)?,
            normed,
            weights,
            parameters,
            lag,
        })
    }
}

impl HyperConnection {
    /// Makes one `output` of the streams. It also leaves the weights that [`Self::scatter`] needs.
    pub fn gather(&self, graph: &mut Graph, streams: Rows, output: Rows) {
        let tokens = streams.count;
        match *self {
            Self::Mean => graph.emit(Op::GatherStreams { streams, weights: None, output }),
            Self::Attention(ref residual) => residual.gather(graph, streams, output),
            Self::LaggedHead(ref lag) => lag.gather(graph, streams, output),
            Self::Sinkhorn { norm, normed, weights, parameters, ref lag } => {
                let normed = normed.take(tokens);
                let weights = weights.take(tokens);
                graph.rms_norm(streams, norm, normed);
                graph.project(normed, &[weights]);
                graph.emit(Op::Sinkhorn { parameters, rows: weights.output });
                if let Some(lag) = lag {
                    return lag.gather(graph, streams, output);
                }
                let weights = Some(weights.output.columns(0..parameters.streams));
                graph.emit(Op::GatherStreams { streams, weights, output });
            }
            Self::Gated { norm, normed, gate_down, gate_up, scatter_weights } => {
                let normed = normed.take(tokens);
                let gate_down = gate_down.take(tokens);
                let gate_up = gate_up.take(tokens);
                norm.apply(graph, streams, normed);
                match scatter_weights.map(|weights| weights.take(tokens)) {
                    Some(weights) => {
                        graph.project(normed, &[gate_down, weights]);
                        graph.unary(Unary::Sigmoid(2.0), weights.output);
                    }
                    None => graph.project(normed, &[gate_down]),
                }
                graph.unary(Unary::Silu, gate_down.output);
                graph.project(gate_down.output, &[gate_up]);
                graph.binary(Binary::Sigmoid, gate_up.output.whole(), normed.whole());
                graph.emit(Op::GatherStreams { streams: normed, weights: None, output });
            }
        }
    }

    /// Adds `update` to the last rows of the `streams` that were gathered.
    pub fn scatter(&self, graph: &mut Graph, update: Rows, streams: Rows) {
        let (weights, first_column) = match *self {
            Self::Attention(ref residual) => return residual.scatter(graph, update, streams),
            Self::Sinkhorn { weights, parameters, .. } => (weights.output, parameters.streams),
            Self::Gated { scatter_weights: Some(weights), .. } => (weights.output, 0),
            _ => unreachable!("the head scatters nothing"),
        };
        let weights = weights.take(streams.count).last(update.count);
        // A long batch gathers twice for a routed layer, so the earlier weights must last until now.
        if let Self::Sinkhorn { lag: Some(lag), .. } = self {
            graph.copy(weights.columns(0..first_column), lag.rows.take(update.count).whole());
        }
        let weights = weights.columns(first_column..weights.width);
        graph.emit(Op::ScatterStreams { update, weights, streams: streams.last(update.count) });
    }
}
