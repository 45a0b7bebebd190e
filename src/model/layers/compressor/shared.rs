//! A compressor whose keys serve several blocks. It makes the keys of their indexers too, from its own before RoPE.

use super::{Compressor, CompressorConfig};
use crate::backend::{Buffer, Compress, Emit, Norm, Op, Projection, RopeHeads, Rows, SequenceOp};
use crate::error::Result;
use crate::model::Loader;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::graph::Graph;
use crate::model::layers::{Indexer, Step};
use crate::model::loader::Carried;

/// What one of those blocks does for the caches.
pub enum SharedCompressor {
    /// It fills them, and leaves its input in these rows.
    Source(Keys, Rows),
    /// It is the first on another device, and fills a mirror of them from that input.
    Mirror(Keys, Carried),
    Reader,
}

pub struct Keys {
    compressor: Compressor,
    indexer_key: Projection,
    indexer_norm: Norm,
    indexer_cache: CacheId,
}

impl SharedCompressor {
    /// The arguments are those of [`Compressor::load`]. It also returns the cache of the compressed keys.
    pub fn load(
        loader: &mut Loader,
        [block, source]: [usize; 2],
        config: CompressorConfig,
        key_width: usize,
        kind: CacheKind,
    ) -> Result<(Self, CacheId)> {
        if let [.., cache, _indexer_cache] = loader.shared_caches(source)[..] {
            return Ok((Self::Reader, cache));
        }
        let keys =
            loader.load_shared(source, |loader| Keys::load(loader, source, config, key_width, kind))?;
        let cache = keys.compressor.cache;
        let input = loader.scratch(Buffer::SharedKeys, loader.width);
        if block == source {
            loader.leave(input);
            return Ok((Self::Source(keys, input), cache));
        }
        Ok((Self::Mirror(keys, loader.pick_up(input).expect("the source is an earlier block")), cache))
    }

    pub fn record(&self, graph: &mut Graph, step: Step) {
        match self {
            Self::Source(keys, input) => {
                graph.copy(step.input.whole(), input.take(step.input.count).whole());
                keys.record(graph, step);
            }
            Self::Mirror(keys, input) => {
                let input = input.fetch(graph, step.input.count);
                keys.record(graph, Step { input, ..step });
            }
            Self::Reader => {}
        }
    }
}

impl Keys {
    fn load(
        loader: &mut Loader,
        block: usize,
        config: CompressorConfig,
        key_width: usize,
        kind: CacheKind,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.indexer.{part}");
        let shape = Indexer::read_shape(loader, config.rope)?;
        Ok(Self {
            compressor: Compressor::load(loader, block, config, key_width, kind)?,
            // The indexer makes its queries only once these keys are stored.
            indexer_key: loader.projection(
                &name("attn_k"),
                key_width,
                shape.key_width,
                Buffer::IndexerQuery,
            )?,
            indexer_norm: loader.norm(&name("k_norm"), shape.key_width)?,
            indexer_cache: loader
                .request_cache(CacheKind::IndexerKeys { shape, block_size: config.block_size }),
        })
    }

    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let whole = self.compressor.prepare(graph, step);
        let no_angles = Rows::new(self.compressor.config.rope.style.buffer, tokens, 0);
        let pool = Compress { angles: no_angles, cache: None, ..whole };
        let store = Compress { pooling: None, keys: RopeHeads { norm: None, ..whole.keys }, ..whole };
        let indexer_key = self.indexer_key.take(tokens);
        let rows = indexer_key.output;
        let store_for_indexer = Compress {
            keys: RopeHeads {
                rows,
                norm: Some(self.indexer_norm),
                offset: self.compressor.config.rope.offset(rows.width),
            },
            cache: Some(step.caches.paged(self.indexer_cache)),
            ..store
        };
        graph.emit(Op::Sequence(SequenceOp::Compress(pool)));
        // Which rows hold keys depends on the positions, so all are projected.
        graph.project(whole.keys.rows.take(tokens), &[indexer_key]);
        graph.emit(Op::Sequence(SequenceOp::Compress(store_for_indexer)));
        graph.emit(Op::Sequence(SequenceOp::Compress(store)));
    }
}
