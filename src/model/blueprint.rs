//! What an architecture's file builds.

use super::Loader;
use super::layers::{
    Attention, AttentionConfig, DenseFfn, Embedding, FfnConfig, Layer, Rotary, RoutedFfn, Turning,
};
use crate::backend::Norm;
use crate::error::Result;

/// A layer, and what surrounds it on its way from the residual stream and back.
pub struct Entry {
    pub input_norm: Norm,
    pub layer: Box<dyn Layer>,
    pub output_norm: Option<Norm>,
    /// What the whole stream is multiplied by afterwards.
    pub stream_scale: f32,
}

pub struct Blueprint {
    pub embedding: Embedding,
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
        let embedding = Embedding::load(loader)?;
        Ok(Self {
            embedding,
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

    /// Adds the layer that `load` makes, after the norm `blk.BLOCK.NORM`.
    pub fn push<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm: &str,
        load: impl FnOnce(&mut Loader, Norm) -> Result<L>,
    ) -> Result<&mut Entry> {
        loader.begin_stage(Some(block));
        let (input_norm, index) = (loader.block_norm(block, norm)?, self.entries.len());
        let layer = Box::new(load(loader, input_norm)?);
        self.entries.push(Entry { input_norm, layer, output_norm: None, stream_scale: 1.0 });
        Ok(&mut self.entries[index])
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
            false => self
                .push(loader, block, norm, |loader, _| DenseFfn::load(loader, block, "", config.activation)),
        }
    }
}
