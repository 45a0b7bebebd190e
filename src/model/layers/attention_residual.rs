//! Kimi's attention residuals. The blocks form groups of equal size, and each group adds up its layers' outputs in a
//! residual stream of its own. A layer's input is a softmax-weighted sum of the embedding and the streams so far.

use super::Graph;
use crate::backend::{Binary, Buffer, Emit, Norm, Op, Rows};
use crate::error::Result;
use crate::model::Loader;

/// How one layer, or the head, is connected to the streams. The first stream is the embedding.
pub struct AttentionResidual {
    /// Its weights are the query that scores each normalized stream.
    query: Norm,
    weights: Rows,
    /// The streams that it reads, and the one that gets its output. If that is the next one, it starts a group.
    read_streams: usize,
    own_stream: usize,
}

impl AttentionResidual {
    /// Kimi K3 has 9.
    const MAX_STREAMS: usize = 128;

    /// Returns the blocks in a group, and the number of streams.
    pub fn read_groups(loader: &Loader) -> Result<(usize, usize)> {
        const KEY: &str = "attn_res.block_size";
        let group_blocks = loader.keys.size(KEY, None)?;
        let streams = 1 + loader.blocks()?.len().div_ceil(group_blocks);
        if streams > Self::MAX_STREAMS {
            return loader
                .keys
                .refuse(KEY, format_args!("makes more than {} residual streams", Self::MAX_STREAMS));
        }
        Ok((group_blocks, streams))
    }

    /// Loads that of the present stage.
    pub fn load(loader: &mut Loader, group_blocks: usize, streams: usize) -> Result<Self> {
        let mut blocks = loader.stages.iter().rev().map(|stage| stage.block);
        let (name, own_stream, starts_group) = match blocks.next().flatten() {
            None => ("output".into(), streams - 1, false),
            Some(block) => {
                let is_attention = blocks.next() != Some(Some(block));
                let name = format!("blk.{block}.{}", if is_attention { "attn" } else { "ffn" });
                (name, 1 + block / group_blocks, is_attention && block.is_multiple_of(group_blocks))
            }
        };
        Ok(Self {
            query: loader.norm(&format!("{name}_res_score"), loader.width)?,
            weights: loader.scratch(Buffer::StreamWeights, streams),
            read_streams: if starts_group { own_stream } else { own_stream + 1 },
            own_stream,
        })
    }

    pub fn gather(&self, graph: &mut Graph, streams: Rows, output: Rows) {
        let weights = self.weights.take(streams.count);
        graph.emit(Op::WeighStreams { streams, count: self.read_streams, norm: self.query, weights });
        graph.emit(Op::GatherStreams { streams, weights: Some(weights.whole()), output });
    }

    pub fn scatter(&self, graph: &mut Graph, update: Rows, streams: Rows) {
        let start = self.own_stream * update.width;
        let function = if self.own_stream == self.read_streams { Binary::Copy } else { Binary::Add };
        graph.binary(
            function,
            update.whole(),
            streams.last(update.count).columns(start..start + update.width),
        );
    }
}
