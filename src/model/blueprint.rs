//! What an architecture's file builds.

use super::layers::{
    Attention, AttentionConfig, Connection, DenseFfn, Embedding, FfnConfig, Layer, Mixing, Rotary, RoutedFfn,
    Streams, Turning,
};
use super::{Loader, normalize};
use crate::backend::{Backend, Norm, Rows};
use crate::error::Result;

/// How a layer gets its input from the streams, and gives its output back.
pub enum Wiring {
    /// The one stream through a norm, and an addition.
    Added(Norm),
    /// A hyper-connection, and then any norm.
    Connected(Box<Connection>, Option<Norm>),
    /// The layer changes the streams itself.
    Direct,
}

impl Wiring {
    /// Fills `input`, and returns what it was made from: the streams, or what they gave in `gathered`.
    pub fn enter(&self, backend: &mut dyn Backend, streams: Rows, gathered: Rows, input: Rows) -> Rows {
        match self {
            Self::Added(norm) => backend.rms_norm(streams, *norm, input),
            Self::Connected(connection, norm) => {
                connection.gather(backend, streams, gathered);
                normalize(backend, gathered, *norm, input);
                return gathered;
            }
            Self::Direct => {}
        }
        streams
    }
}

/// A layer, and what surrounds it on its way from the residual stream and back.
pub struct Entry {
    pub wiring: Wiring,
    pub layer: Box<dyn Layer>,
    pub output_norm: Option<Norm>,
    /// What the whole stream is multiplied by afterwards.
    pub stream_scale: f32,
}

pub struct Blueprint {
    pub embedding: Embedding,
    /// If there is more than one.
    pub streams: Option<Streams>,
    pub rotaries: Vec<Rotary>,
    pub entries: Vec<Entry>,
    /// What each layer's output is multiplied by before it is added.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// Logits are squashed to lie within this.
    pub logit_cap: Option<f32>,
}

impl Blueprint {
    /// A model with no layers yet, and no scales.
    pub fn new(loader: &mut Loader) -> Result<Self> {
        let embedding = Embedding::load(loader, "token_embd")?;
        Ok(Self {
            embedding,
            streams: None,
            rotaries: Vec::new(),
            entries: Vec::new(),
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
        })
    }

    pub fn add_rotary(&mut self, rotary: Rotary) -> Turning {
        let turning = rotary.turning;
        self.rotaries.push(rotary);
        turning
    }

    /// Whether the layers and the head have norms before them.
    pub fn has_norms(&self) -> bool {
        self.streams.is_none_or(|streams| streams.mixing != Mixing::Gated)
    }

    /// Adds the layer that `load` makes, after the norm `blk.BLOCK.NORM` and any hyper-connection of that name.
    pub fn push<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm: &str,
        load: impl FnOnce(&mut Loader, Option<Norm>) -> Result<L>,
    ) -> Result<&mut Entry> {
        loader.begin_stage(Some(block));
        let (wiring, norm) = match self.streams {
            None => loader.block_norm(block, norm).map(|norm| (Wiring::Added(norm), Some(norm)))?,
            Some(streams) => {
                let prefix = format!("blk.{block}.hc_{}", norm.trim_end_matches("_norm"));
                let norm = self.has_norms().then(|| loader.block_norm(block, norm)).transpose()?;
                (Wiring::Connected(Box::new(streams.connect(loader, &prefix, true)?), norm), norm)
            }
        };
        Ok(self.add(wiring, load(loader, norm)?))
    }

    /// Adds a layer that changes the streams itself.
    pub fn push_direct<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        load: impl FnOnce(&mut Loader) -> Result<L>,
    ) -> Result<&mut Entry> {
        loader.begin_stage(Some(block));
        Ok(self.add(Wiring::Direct, load(loader)?))
    }

    fn add(&mut self, wiring: Wiring, layer: impl Layer + 'static) -> &mut Entry {
        let index = self.entries.len();
        self.entries.push(Entry { wiring, layer: Box::new(layer), output_norm: None, stream_scale: 1.0 });
        &mut self.entries[index]
    }

    pub fn push_attention(
        &mut self,
        loader: &mut Loader,
        block: usize,
        config: AttentionConfig,
    ) -> Result<&mut Entry> {
        self.push(loader, block, "attn_norm", |loader, _| Attention::load(loader, block, config))
    }

    /// Adds the block's routed experts if it has any, and otherwise its dense network.
    pub fn push_ffn(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm: &str,
        config: FfnConfig,
    ) -> Result<&mut Entry> {
        match loader.is_routed(block) {
            true => {
                self.push(loader, block, norm, |loader, norm| RoutedFfn::load(loader, block, norm, config))
            }
            false => self.push(loader, block, norm, |loader, _| {
                DenseFfn::load(loader, block, "", config.dense_activation())
            }),
        }
    }
}
