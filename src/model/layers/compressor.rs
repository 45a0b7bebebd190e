//! The compressor of sparse attention: it makes one key for each block of positions.

mod shared;

pub(super) use shared::SharedCompressor;

use super::{Graph, Rope, Step};
use crate::backend::{
    Buffer, Compress, Emit, Norm, Op, PoolInput, Pooling, Projection, RopeHeads, Rows, SequenceOp, Vector,
};
use crate::error::Result;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::{Caches, Loader};

/// The names of a compressor's tensors, and what it does that they do not say.
#[derive(Clone, Copy)]
pub struct CompressorConfig {
    /// The positions in a block. GGUF calls it the compression ratio.
    pub block_size: usize,
    /// The matrix that makes each position's values.
    pub values: &'static str,
    /// The layer norm that those go through.
    pub layer_norm: Option<&'static str>,
    /// What the names of the gates' matrix and biases start with. Without gates, a block's key is its mean.
    pub gates: Option<&'static str>,
    /// Whether each key also pools the block before its own.
    pub overlaps: bool,
    /// The RMS norm of the key.
    pub norm: Option<&'static str>,
    /// Its angles have a row for each block.
    pub rope: Rope,
    /// If several blocks share the compressor, this is the one that has its tensors. Such a compressor also makes the
    /// keys of their indexers, and its gates have no biases.
    pub source: Option<usize>,
}

impl CompressorConfig {
    /// The plain mean of each block.
    pub fn new(block_size: usize, values: &'static str, rope: Rope) -> Self {
        Self {
            block_size,
            values,
            layer_norm: None,
            gates: None,
            overlaps: false,
            norm: None,
            rope,
            source: None,
        }
    }
}

/// What pooling needs for the values, or for the gates.
#[derive(Clone, Copy)]
struct Pooled {
    projection: Projection,
    history: CacheId,
    joined: Rows,
}

impl Pooled {
    /// A block may need the rows of `span` positions before a run.
    fn new(loader: &mut Loader, projection: Projection, joined: Buffer, span: usize) -> Self {
        let width = projection.output.width;
        Self {
            projection,
            history: loader.request_cache(CacheKind::History { width, length: loader.history_length(span) }),
            joined: loader.scratch_rows(joined, span + loader.batch, width),
        }
    }

    fn input(self, caches: &Caches, tokens: usize) -> PoolInput {
        let rows = self.projection.output.take(tokens);
        PoolInput { rows, history: caches.history(self.history), joined: self.joined }
    }
}

pub struct Compressor {
    config: CompressorConfig,
    pub cache: CacheId,
    values: Projection,
    layer_norm: Option<(Norm, Vector)>,
    /// These two are `None` if a block is one position.
    pooled_values: Option<Pooled>,
    gates: Option<(Pooled, Vector)>,
    keys: Rows,
    norm: Option<Norm>,
}

impl Compressor {
    /// It stores keys of `key_width` in a cache of this `kind`.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: CompressorConfig,
        key_width: usize,
        kind: CacheKind,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let block_size = config.block_size;
        // With overlap, each position has one half of its values for its own block, and one for the next.
        let pooled_blocks = if config.overlaps { 2 } else { 1 };
        let width = pooled_blocks * key_width;
        let span = pooled_blocks * block_size - 1;

        let values =
            loader.projection(&name(config.values), loader.width, width, Buffer::CompressorValues)?;
        let pools = block_size > 1;
        let pooled_values = pools.then(|| Pooled::new(loader, values, Buffer::JoinedValues, span));
        let mut gates = None;
        if let Some(prefix) = config.gates.map(name) {
            let projection =
                loader.projection(&format!("{prefix}_gate"), loader.width, width, Buffer::CompressorGates)?;
            let biases = match config.source {
                None => loader.vector(&format!("{prefix}_ape.weight"), &[width, block_size])?,
                Some(_) => loader.vector_of(width * block_size, vec![0.0; width * block_size]),
            };
            gates = pools.then(|| (Pooled::new(loader, projection, Buffer::JoinedGates, span), biases));
        }
        Ok(Self {
            config,
            values,
            pooled_values,
            gates,
            cache: loader.request_cache(kind),
            layer_norm: config.layer_norm.map(|part| loader.layer_norm(&name(part), width)).transpose()?,
            keys: if pools { loader.scratch(Buffer::CompressedKeys, key_width) } else { values.output },
            norm: config.norm.map(|part| loader.norm(&name(part), key_width)).transpose()?,
        })
    }

    /// Stores the key of each block that the step completes.
    pub fn record(&self, graph: &mut Graph, step: Step) {
        let op = self.prepare(graph, step);
        graph.emit(Op::Sequence(SequenceOp::Compress(op)));
    }

    /// Records the projections of the step's input, and returns the operation that does the rest.
    fn prepare(&self, graph: &mut Graph, step: Step) -> Compress {
        let CompressorConfig { block_size, overlaps, rope, .. } = self.config;
        let tokens = step.input.count;
        let values = self.values.take(tokens);
        match self.gates {
            Some((gates, _)) => graph.project(step.input, &[values, gates.projection.take(tokens)]),
            None => graph.project(step.input, &[values]),
        }
        if let Some((norm, bias)) = self.layer_norm {
            graph.emit(Op::LayerNorm { rows: values.output, norm, bias });
        }
        let pooling = self.pooled_values.map(|values| Pooling {
            values: values.input(step.caches, tokens),
            gates: self.gates.map(|(gates, biases)| (gates.input(step.caches, tokens), biases)),
            overlaps,
        });
        Compress {
            block_size,
            pooling,
            keys: RopeHeads { rows: self.keys, norm: self.norm, offset: rope.offset(self.keys.width) },
            angles: rope.angles,
            pairing: rope.style.pairing,
            cache: Some(step.caches.paged(self.cache)),
        }
    }
}
