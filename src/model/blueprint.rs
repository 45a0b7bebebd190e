//! What an architecture's file builds: the list of its layers, and how each is connected to the residual stream.

use super::graph::Graph;
use super::layers::{
    Attention, AttentionConfig, DenseFfn, Embedding, FfnConfig, HyperConnection, Layer, LayerNorm, Mixing,
    Rope, RopeTable, RoutedFfn, Streams,
};
use super::loader::{Carried, Loader};
use crate::backend::{Buffer, Emit, Norm, Rows};
use crate::error::Result;

/// How a layer gets its input from the residual streams, and gives its output back.
pub enum Residual {
    /// The one stream goes through a norm, and the output is added to it.
    Add(Norm),
    /// A hyper-connection gathers the input, which then goes through any norm, and scatters the output.
    Hyper(Box<HyperConnection>, Option<Norm>),
    /// The layer gets the one stream as it is, its output is added to that, and the sum goes through a norm.
    PostNorm(LayerNorm),
    /// The layer changes the streams itself.
    InPlace,
}

impl Residual {
    /// Fills `input` unless the layer takes the streams as they are, and returns what it was made from: the streams, or what was gathered of them in `gathered`.
    pub fn make_input(&self, graph: &mut Graph, streams: Rows, gathered: Rows, input: Rows) -> Rows {
        match self {
            Self::Add(norm) => {
                graph.rms_norm(streams, *norm, input);
                streams
            }
            Self::Hyper(connection, norm) => {
                connection.gather(graph, streams, gathered);
                normalize(graph, gathered, *norm, input);
                gathered
            }
            Self::PostNorm(_) | Self::InPlace => streams,
        }
    }
}

/// An RMS norm, or a copy if there is no norm.
pub fn normalize(target: &mut (impl Emit + ?Sized), input: Rows, norm: Option<Norm>, output: Rows) {
    match norm {
        Some(norm) => target.rms_norm(input, norm, output),
        None => target.copy(input.whole(), output.whole()),
    }
}

/// A layer, with what surrounds it on the way from the residual stream and back.
pub struct WiredLayer {
    pub residual: Residual,
    pub layer: Box<dyn Layer>,
    pub output_norm: Option<Norm>,
    /// What the whole stream is multiplied by afterwards.
    pub stream_scale: Option<f32>,
    /// What it reads from earlier layers beside the streams.
    pub carried: Vec<Carried>,
}

pub struct Blueprint {
    pub embedding: Embedding,
    /// The residual streams, if there is more than one.
    pub streams: Option<Streams>,
    pub rope_tables: Vec<RopeTable>,
    /// For each token: the logarithm of the length of its context, and a 1.
    pub log_positions: Option<Rows>,
    pub layers: Vec<WiredLayer>,
    /// What each layer's output is multiplied by before it is added.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// The soft cap of the logits.
    pub logit_cap: Option<f32>,
}

impl Blueprint {
    /// A model with no layers yet, and no scales.
    pub fn new(loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            embedding: Embedding::load(loader, "token_embd")?,
            streams: None,
            rope_tables: Vec::new(),
            log_positions: None,
            layers: Vec::new(),
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
        })
    }

    /// Has the table's angles computed for each batch, and returns what a layer needs to apply them.
    pub fn add_rope(&mut self, table: RopeTable) -> Rope {
        let rope = table.rope;
        self.rope_tables.push(table);
        rope
    }

    /// Gives the latent attention layers and their indexers a scalable softmax (SSMax).
    pub fn use_scalable_softmax(&mut self, loader: &mut Loader) {
        self.log_positions = Some(loader.scratch_everywhere(Buffer::LogPositions, 2));
        loader.log_positions = self.log_positions;
    }

    /// Whether the layers and the head have norms before them.
    pub fn has_norms(&self) -> bool {
        let is_post_norm =
            self.layers.last().is_some_and(|layer| matches!(layer.residual, Residual::PostNorm(_)));
        !is_post_norm && self.streams.is_none_or(|streams| streams.mixing != Mixing::Gated)
    }

    /// Adds the layer that `load` makes, after the norm `blk.BLOCK.NORM` and any hyper-connection of that name.
    pub fn push<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm_name: &str,
        load: impl FnOnce(&mut Loader, Option<Norm>) -> Result<L>,
    ) -> Result<&mut WiredLayer> {
        loader.begin_stage(Some(block));
        let Some(streams) = self.streams else {
            let norm = loader.block_norm(block, norm_name)?;
            return Ok(self.add(Residual::Add(norm), load(loader, Some(norm))?, loader));
        };
        let norm = self.has_norms().then(|| loader.block_norm(block, norm_name)).transpose()?;
        let prefix = format!("blk.{block}.hc_{}", norm_name.trim_end_matches("_norm"));
        let connection = Box::new(streams.connect(loader, &prefix, true)?);
        Ok(self.add(Residual::Hyper(connection, norm), load(loader, norm)?, loader))
    }

    /// Adds the layer that `load` makes, and after it the layer norm `blk.BLOCK.NORM`.
    pub fn push_post_norm<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm_name: &str,
        load: impl FnOnce(&mut Loader) -> Result<L>,
    ) -> Result<&mut WiredLayer> {
        loader.begin_stage(Some(block));
        let norm = LayerNorm::load(loader, &format!("blk.{block}.{norm_name}"))?;
        Ok(self.add(Residual::PostNorm(norm), load(loader)?, loader))
    }

    /// Adds a layer that changes the streams itself.
    pub fn push_in_place<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        load: impl FnOnce(&mut Loader) -> Result<L>,
    ) -> Result<&mut WiredLayer> {
        loader.begin_stage(Some(block));
        Ok(self.add(Residual::InPlace, load(loader)?, loader))
    }

    fn add(
        &mut self,
        residual: Residual,
        layer: impl Layer + 'static,
        loader: &mut Loader,
    ) -> &mut WiredLayer {
        let index = self.layers.len();
        self.layers.push(WiredLayer {
            residual,
            layer: Box::new(layer),
            output_norm: None,
            stream_scale: None,
            carried: std::mem::take(&mut loader.picked_up),
        });
        &mut self.layers[index]
    }

    pub fn push_attention(
        &mut self,
        loader: &mut Loader,
        block: usize,
        config: AttentionConfig,
    ) -> Result<&mut WiredLayer> {
        self.push(loader, block, "attn_norm", |loader, _| Attention::load(loader, block, config))
    }

    /// Adds the block's routed experts if it has any, and otherwise its dense network.
    pub fn push_ffn(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm_name: &str,
        config: FfnConfig,
    ) -> Result<&mut WiredLayer> {
        if loader.is_routed(block) {
            self.push(loader, block, norm_name, |loader, norm| RoutedFfn::load(loader, block, norm, config))
        } else {
            self.push(loader, block, norm_name, |loader, _| DenseFfn::load(loader, block, "", config))
        }
    }
}
