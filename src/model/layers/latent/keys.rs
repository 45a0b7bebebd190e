//! The keys of latent attention: each token's latent, followed by its RoPE key.

use crate::backend::{AttentionShape, Buffer, Emit, Norm, Projection, RopeHeads, Rows};
use crate::error::Result;
use crate::model::Loader;
use crate::model::graph::Graph;
use crate::model::loader::Carried;

pub enum LatentKeys {
    /// The layer makes them, and normalizes the latent.
    Own { projection: Projection, norm: Norm, latent_width: usize },
    /// An earlier layer has left them. Storing them again changes nothing in its cache, and fills a mirror of it.
    Shared(Carried),
}

impl LatentKeys {
    /// If several blocks have the same keys, `source` is the one that makes them.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        shape: AttentionShape,
        source: Option<usize>,
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.attn_kv_a_{part}");
        let rows = match source {
            None => loader.scratch(Buffer::Key, shape.key_width),
            Some(source) => loader.shared_rows(source, shape.key_width),
        };
        if source.is_some() {
            match loader.pick_up(rows) {
                Some(carried) => return Ok(Self::Shared(carried)),
                None => loader.leave(rows),
            }
        }
        Ok(Self::Own {
            projection: loader.projection_onto(&name("mqa"), loader.width, rows)?,
            norm: loader.norm(&name("norm"), shape.value_width)?,
            latent_width: shape.value_width,
        })
    }

    /// Makes the keys of `input`, in one operation with its `query`. Returns them, with any RoPE that they still need.
    pub fn record(&self, graph: &mut Graph, input: Rows, query: Projection) -> (Rows, Option<RopeHeads>) {
        match *self {
            Self::Own { projection, norm, latent_width } => {
                let key = projection.take(input.count);
                graph.project(input, &[query, key]);
                (key.output, Some(RopeHeads { rows: key.output, norm: Some(norm), offset: latent_width }))
            }
            Self::Shared(ref carried) => {
                graph.project(input, &[query]);
                (carried.fetch(graph, input.count), None)
            }
        }
    }
}
