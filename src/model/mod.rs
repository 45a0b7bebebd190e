//! A model: an embedding, a stack of layers that each add to the residual stream, and a head.
//!
//! A [`Model`] holds only weights. What a conversation has seen is a [`Sequence`], and scratch belongs to the
//! devices.

mod arch;
mod layers;
mod loader;

use std::ops::Range;

use layers::{Embedding, Layer, Linear, Rotary, Router};
pub use layers::{Pass, Steering};
pub use loader::Loader;

use crate::backend::{Device, Devices, KvCache, Need, Norm, Rows};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;
use crate::settings::CacheTypes;
use crate::storage::Files;

/// What goes on one device as a whole: a layer with the norm of its input, or the head.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub device: Device,
    /// The `N` of `blk.N`, unless it is the head.
    pub block: Option<usize>,
    /// Its place among the routed layers, if it is one.
    pub routed_layer: Option<usize>,
    /// The names of its dense matrices.
    pub matrices: Vec<String>,
    /// Of its dense weights, and of the KV caches that have been made for it.
    pub bytes: u64,
}

/// What an architecture's file builds.
struct Blueprint {
    embedding: Embedding,
    rotary: Rotary,
    /// Each with the norm of its input.
    layers: Vec<(Norm, Box<dyn Layer>)>,
    /// What each layer's output is multiplied by before it is added.
    residual_scale: f32,
    logit_scale: f32,
}

impl Blueprint {
    /// A model with no layers yet, and no scales.
    fn new(loader: &mut Loader, width: usize, rotary: Rotary) -> Result<Self> {
        let embedding = Embedding::load(loader, width)?;
        Ok(Self { embedding, rotary, layers: Vec::new(), residual_scale: 1.0, logit_scale: 1.0 })
    }

    /// Adds the layer that `load` makes, after the norm `blk.BLOCK.NORM`.
    fn push<L: Layer + 'static>(
        &mut self,
        loader: &mut Loader,
        block: usize,
        norm: &str,
        load: impl FnOnce(&mut Loader, Norm) -> Result<L>,
    ) -> Result<()> {
        loader.begin_stage(Some(block));
        let norm = loader.norm(&format!("blk.{block}.{norm}"), self.embedding.width)?;
        self.layers.push((norm, Box::new(load(loader, norm)?)));
        Ok(())
    }
}

pub struct Model {
    blueprint: Blueprint,
    /// One for each layer, and then the head's.
    pub stages: Vec<Stage>,
    routers: Vec<Router>,
    head_norm: Norm,
    head: Linear,
    residual: Rows,
    normed: Rows,
    update: Rows,
    logits: Rows,
}

/// What the layers remember of one run of tokens.
pub struct Sequence {
    /// By layer.
    caches: Vec<Option<KvCache>>,
}

impl Model {
    /// `logit_rows` is the most tokens whose logits will be asked for at once.
    pub fn load(mut loader: Loader, logit_rows: usize) -> Result<Self> {
        let blueprint = arch::build(&mut loader)?;
        let Embedding { width, vocabulary, .. } = blueprint.embedding;
        loader.begin_stage(None);
        // Without an output matrix of its own, a model uses its embedding.
        let head_name = if loader.has("output.weight") { "output" } else { "token_embd" };
        let head = Linear {
            scale: blueprint.logit_scale,
            ..loader.linear(head_name, width, vocabulary, logit_rows)?
        };
        let head_norm = loader.norm("output_norm", width)?;
        loader.check_all_used()?;
        loader.backend().reserve(Need::Transfer { floats: logit_rows * vocabulary });
        Ok(Self {
            blueprint,
            head_norm,
            head,
            residual: loader.scratch_everywhere("residual", width),
            normed: loader.scratch_everywhere("normed", width),
            update: loader.scratch_everywhere("update", width),
            logits: loader.devices.scratch(&[loader.device()], "logits", logit_rows, vocabulary),
            routers: loader.routers,
            stages: loader.stages,
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.logits.width
    }

    /// The most tokens in one call of [`Model::logits`].
    pub fn logit_rows(&self) -> usize {
        self.logits.count
    }

    /// The table that is read a row at a time, and so is not among the dense weights.
    pub fn lookup_table(&self) -> Extent {
        self.blueprint.embedding.extent
    }

    pub fn new_sequence(
        &mut self,
        devices: &mut Devices,
        ledger: &mut Ledger,
        types: CacheTypes,
        context: usize,
    ) -> Result<Sequence> {
        let cache = |((_, layer), stage): (&(Norm, Box<dyn Layer>), &mut Stage)| {
            let Some(shape) = layer.cache_shape() else { return Ok(None) };
            stage.bytes += (context as u64).saturating_mul(
                (shape.kv_heads
                    * (types.keys.bytes_for(shape.key_width) + types.values.bytes_for(shape.value_width)))
                    as u64,
            );
            devices.backend(stage.device).kv_cache(ledger, shape, types, context).map(Some)
        };
        Ok(Sequence {
            caches: self.blueprint.layers.iter().zip(&mut self.stages).map(cache).collect::<Result<_>>()?,
        })
    }

    fn head_device(&self) -> Device {
        self.stages[self.stages.len() - 1].device
    }

    /// Runs `tokens` at the pass's position. Only the last `wanted` of them can be asked for logits after.
    pub fn forward(
        &self,
        pass: &mut Pass,
        files: &Files,
        sequence: &Sequence,
        tokens: &[u32],
        wanted: usize,
    ) -> Result<()> {
        let Blueprint { embedding, rotary, layers, residual_scale, .. } = &self.blueprint;
        let (mut rows, mut device) = (0..tokens.len(), Device::Cpu);
        embedding.look_up(&mut pass.devices.cpu, files, tokens, self.residual)?;
        rotary.prepare(&mut pass.devices.cpu, pass.position, tokens.len())?;
        for other in pass.devices.all().filter(|&other| self.stages.iter().any(|stage| stage.device == other))
        {
            pass.devices.copy(rotary.angles.take(tokens.len()), Device::Cpu, other)?;
        }
        // Past the last layer that looks at other tokens, the unwanted ones have no effect on anything.
        let last_mixer = sequence.caches.iter().rposition(Option::is_some);
        for (index, ((norm, layer), &cache)) in layers.iter().zip(&sequence.caches).enumerate() {
            let before = std::mem::replace(&mut device, self.stages[index].device);
            let (residual, input) = (self.residual.slice(rows.clone()), self.normed.take(rows.len()));
            pass.devices.copy(residual, before, device)?;
            pass.devices.backend(device).rms_norm(residual, *norm, input);
            if Some(index) == last_mixer {
                rows.start = rows.end - wanted;
            }
            let (residual, output) = (self.residual.slice(rows.clone()), self.update.take(rows.len()));
            layer.forward(
                pass,
                layers::Step { device, input, output, residual, cache, routers: &self.routers },
            )?;
            pass.devices.backend(device).add_scaled(residual, output, *residual_scale);
        }
        pass.devices.copy(self.residual.slice(rows), device, self.head_device())?;
        pass.devices.flush()
    }

    /// The logits after some of the tokens of the last pass, one row each.
    pub fn logits<'a>(&self, devices: &'a mut Devices, tokens: Range<usize>) -> Result<&'a [f32]> {
        let (normed, logits) = (self.normed.take(tokens.len()), self.logits.take(tokens.len()));
        let backend = devices.backend(self.head_device());
        backend.rms_norm(self.residual.slice(tokens), self.head_norm, normed);
        backend.project(normed, &[self.head.onto(logits)]);
        backend.read(logits)
    }
}
