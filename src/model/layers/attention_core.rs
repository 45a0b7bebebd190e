//! What every kind of attention ends in: append the keys and values to the KV cache, and attend to all of it or to
//! the blocks that an indexer selected.

mod scalable_softmax;

pub(super) use scalable_softmax::ScalableSoftmax;

use super::{Graph, Indexer, IndexerConfig, Step};
use crate::backend::{
    self, AttentionShape, BidirectionalAttention, Buffer, Device, Emit, Need, Op, Rows, SequenceOp,
    SparseAttention, SparsePattern, Vector, Window,
};
use crate::error::Result;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::loader::Carried;
use crate::model::{Caches, Loader};

/// Which positions a token attends to.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it is copied only at load")]
pub enum AttentionSpan {
    /// All of its input, whether earlier or later. There is then no KV cache.
    Bidirectional,
    /// All earlier ones, or those of a sliding window, which counts the token's own.
    Dense { window: Option<usize> },
    /// The earlier ones of its own chunk, where the context is cut into chunks of this length.
    Chunked { length: usize },
    /// As `Dense`, in a layer whose KV cache later ones share. That keeps the whole context, since a window's ring
    /// would have lost a batch's first keys before those layers run.
    KvSource { window: Option<usize> },
    /// Those that such a layer attends to, in its cache.
    SharedKv(SharedKv),
    /// The local positions of the pattern, and all its compressed blocks.
    AllBlocks(SparsePattern),
    /// The local positions, and the blocks that the layer's own indexer selects.
    Indexed(IndexerConfig),
    /// The local positions, and the blocks that the last layer with an indexer selected.
    SharedIndex(SparsePattern),
}

/// A KV cache that later layers attend to, without adding to it.
#[derive(Clone, Copy)]
pub struct SharedKv {
    cache: CacheId,
    device: Device,
    shape: AttentionShape,
    window: Option<usize>,
}

impl AttentionSpan {
    /// The window of attention that is not sparse.
    fn window(self) -> Window {
        match self {
            Self::Dense { window } | Self::KvSource { window } | Self::SharedKv(SharedKv { window, .. }) => {
                window.map_or(Window::ALL, Window::sliding)
            }
            Self::Chunked { length } => Window { length, is_chunked: true },
            _ => Window::ALL,
        }
    }

    fn pattern(self) -> Option<SparsePattern> {
        match self {
            Self::AllBlocks(pattern) | Self::SharedIndex(pattern) => Some(pattern),
            Self::Indexed(config) => Some(config.pattern),
            _ => None,
        }
    }
}

/// Where a layer's top-k selection comes from.
enum Selection {
    None,
    Own(Box<Indexer>),
    /// An earlier layer has left it.
    Shared(Carried),
}

pub struct AttentionCore {
    shape: AttentionShape,
    span: AttentionSpan,
    pub scale: f32,
    pub sinks: Option<Vector>,
    /// It is `None` for bidirectional attention, and where the layer shares another's.
    cache: Option<CacheId>,
    /// The cache of compressed blocks, if the layer has one.
    pub compressed: Option<CacheId>,
    selection: Selection,
    selected: Rows<u32>,
}

/// The operands of attention, for consecutive tokens of a batch.
pub struct AttentionRows {
    /// The batch's token that the first row of `keys` and of `values` belongs to.
    pub first_token: usize,
    pub keys: Rows,
    pub values: Rows,
    /// This and the next two have rows for the last of those tokens: as many as need an output.
    pub queries: Rows,
    pub selected: Option<Rows<u32>>,
    pub output: Rows,
}

impl AttentionCore {
    /// It will be given up to `tokens` at once. An indexer makes its queries from the attention's own low-rank
    /// queries if `query_rank` gives their width, and otherwise from the layer's input.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        shape: AttentionShape,
        tokens: usize,
        span: AttentionSpan,
        query_rank: Option<usize>,
    ) -> Result<Self> {
        Self::load_sharing(loader, block, shape, tokens, span, query_rank, None)
    }

    /// The same for a layer that may share one KV cache with others, which all give it the keys and values of the
    /// block `source`. That cache cannot be a sliding window's, whose ring would have moved on for the later layers.
    pub fn load_sharing(
        loader: &mut Loader,
        block: usize,
        shape: AttentionShape,
        tokens: usize,
        span: AttentionSpan,
        query_rank: Option<usize>,
        source: Option<usize>,
    ) -> Result<Self> {
        let (need, kind) = match span {
            AttentionSpan::Bidirectional => (Need::BidirectionalAttention { shape, tokens }, None),
            AttentionSpan::Dense { window } => {
                (Need::Attention { shape, tokens }, Some(CacheKind::Attention { shape, window }))
            }
            AttentionSpan::Chunked { length } => (
                Need::Attention { shape, tokens },
                Some(CacheKind::Attention { shape, window: Some(length) }),
            ),
            AttentionSpan::KvSource { .. } => {
                (Need::Attention { shape, tokens }, Some(CacheKind::Attention { shape, window: None }))
            }
            AttentionSpan::SharedKv(source) => {
                source.reserve(loader, block, shape, tokens)?;
                (Need::Attention { shape, tokens }, None)
            }
            _ => {
                let window = span.pattern().and_then(|pattern| pattern.window);
                (
                    Need::SparseAttention { shape, tokens },
                    Some(CacheKind::Entries { shape, window, block_size: 1 }),
                )
            }
        };
        loader.backend().reserve(need);
        let top_k = match span {
            AttentionSpan::Indexed(IndexerConfig { pattern, .. }) | AttentionSpan::SharedIndex(pattern) => {
                pattern.top_k * pattern.selections(shape.kv_heads)
            }
            _ => 0,
        };
        let selected = loader.scratch(Buffer::TopK, top_k);
        let selection = match span {
            AttentionSpan::Indexed(config) => {
                loader.leave(selected);
                Selection::Own(Box::new(Indexer::load(loader, block, config, query_rank)?))
            }
            AttentionSpan::SharedIndex(_) => share_selection(loader, block, selected)?,
            _ => Selection::None,
        };
        Ok(Self {
            shape,
            span,
            scale: (shape.key_width as f32).sqrt().recip(),
            sinks: None,
            cache: kind.map(|kind| find_cache(loader, kind, source)).transpose()?,
            compressed: None,
            selection,
            selected,
        })
    }

    /// Runs the indexer, whose queries are made from `query_source`, or fetches an earlier layer's selection.
    ///
    /// Returns a row for each token with an output, unless every context is so short that it attends to all blocks.
    pub fn select(&self, graph: &mut Graph, step: Step, query_source: Rows) -> Option<Rows<u32>> {
        let pattern = self.span.pattern()?;
        let all_tokens = self.selected.take(step.input.count);
        let is_needed = graph.context_reaches(pattern.selection_threshold());
        let selected = is_needed.then(|| all_tokens.last(step.output.count));
        match self.selection {
            Selection::None => return None,
            Selection::Own(ref indexer) => indexer.record(graph, step, query_source, selected),
            Selection::Shared(ref carried) if is_needed => _ = carried.fetch(graph, all_tokens.count),
            Selection::Shared(_) => {}
        }
        selected
    }

    /// The KV cache, if each token attends to all of it.
    pub fn dense_cache(&self) -> Option<CacheId> {
        self.cache.filter(|_| matches!(self.span, AttentionSpan::Dense { window: None }))
    }

    /// What later layers need to share its cache, if it is their source. It must be the layer that was loaded last.
    pub fn shared_kv(&self, loader: &Loader) -> Option<SharedKv> {
        let AttentionSpan::KvSource { window } = self.span else { return None };
        Some(SharedKv { cache: self.cache?, device: loader.device(), shape: self.shape, window })
    }

    pub fn attend(&self, graph: &mut Graph, caches: &Caches, rows: AttentionRows) {
        let AttentionSpan::SharedKv(source) = self.span else {
            return self.attend_in(graph, caches, self.cache, rows);
        };
        // The queries go to the device that has the cache, and the outputs come back.
        let home = graph.device();
        let output = rows.output;
        graph.move_to(source.device, rows.queries);
        self.attend_in(graph, caches, Some(source.cache), rows);
        graph.move_to(home, output);
    }

    fn attend_in(&self, graph: &mut Graph, caches: &Caches, cache: Option<CacheId>, rows: AttentionRows) {
        let AttentionRows { first_token, keys, values, queries, selected, output } = rows;
        let Some(cache) = cache.map(|cache| caches.paged(cache)) else {
            let op = BidirectionalAttention {
                shape: self.shape,
                scale: self.scale,
                queries,
                keys,
                values,
                output,
            };
            return graph.emit(Op::Sequence(SequenceOp::Bidirectional(op)));
        };
        let op = match self.span.pattern() {
            Some(pattern) => SequenceOp::SparseAttention(SparseAttention {
                scale: self.scale,
                pattern,
                local: cache,
                blocks: self.compressed.map_or(cache, |compressed| caches.paged(compressed)),
                selected,
                sinks: self.sinks,
                first_token,
                keys,
                values,
                queries,
                output,
            }),
            None => SequenceOp::Attention(backend::Attention {
                shape: self.shape,
                scale: self.scale,
                cache,
                window: self.span.window(),
                appends: self.cache.is_some(),
                sinks: self.sinks,
                first_token,
                keys,
                values,
                queries,
                output,
            }),
        };
        graph.emit(Op::Sequence(op));
    }
}

impl SharedKv {
    /// Prepares the cache's device to attend for the present layer.
    fn reserve(self, loader: &mut Loader, block: usize, shape: AttentionShape, tokens: usize) -> Result<()> {
        let sizes = |shape: AttentionShape| [shape.heads, shape.kv_heads, shape.key_width, shape.value_width];
        if sizes(shape) != sizes(self.shape) {
            let why = format_args!("gives block {block} the keys of a block with other heads");
            return loader.keys.refuse("attention.shared_kv_layers", why);
        }
        if self.device != loader.device() {
            let words = tokens * shape.heads * shape.key_width.max(shape.value_width);
            for device in [self.device, loader.device()] {
                loader.devices.backend(device).reserve(Need::Transfer { words });
            }
        }
        Ok(())
    }
}

/// Asks for a KV cache, unless it is that of the block `source` and the present device has it already.
fn find_cache(loader: &mut Loader, kind: CacheKind, source: Option<usize>) -> Result<CacheId> {
    let Some(source) = source else { return Ok(loader.request_cache(kind)) };
    match loader.shared_caches(source).pop() {
        Some(cache) => Ok(cache),
        None => loader.load_shared(source, |loader| Ok(loader.request_cache(kind))),
    }
}

/// Arranges for a layer to use the last indexer's selection, which may have to come from another device.
fn share_selection(loader: &mut Loader, block: usize, selected: Rows<u32>) -> Result<Selection> {
    let Some(carried) = loader.pick_up(selected) else {
        let why = "has no indexer before the first block that shares one";
        return loader.keys.refuse("attention.indexer.types", why);
    };
    // Some files have a copy of an indexer in every block, for loaders that demand one.
    loader.ignore(&format!("blk.{block}.indexer"));
    Ok(Selection::Shared(carried))
}
