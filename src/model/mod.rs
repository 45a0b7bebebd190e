//! A model: an embedding, a stack of layers that each add to the residual stream, and a head.
//!
//! A [`Model`] holds only weights. What a conversation has seen is a [`Sequence`], and scratch belongs to the
//! back end.

mod arch;
mod layers;
mod loader;

use std::ops::Range;

use layers::{Embedding, Layer, Linear, Norm, Rotary, Router};
pub use layers::{Pass, Steering};
pub use loader::Loader;

use crate::backend::{Backend, KvCache, Rows};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;
use crate::storage::Files;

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

    fn push(&mut self, norm: Norm, layer: impl Layer + 'static) {
        self.layers.push((norm, Box::new(layer)));
    }
}

pub struct Model {
    blueprint: Blueprint,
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
        // Without an output matrix of its own, a model uses its embedding.
        let head_name = if loader.has("output.weight") { "output" } else { "token_embd" };
        let head = Linear {
            scale: blueprint.logit_scale,
            ..loader.linear(head_name, width, vocabulary, logit_rows)?
        };
        let head_norm = loader.norm("output_norm", width)?;
        loader.check_all_used()?;
        Ok(Self {
            blueprint,
            head_norm,
            head,
            residual: loader.scratch("residual", width),
            normed: loader.scratch("normed", width),
            update: loader.scratch("update", width),
            logits: loader.backend.scratch("logits", logit_rows, vocabulary),
            routers: loader.routers,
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
        &self,
        backend: &mut dyn Backend,
        ledger: &mut Ledger,
        context: usize,
    ) -> Result<Sequence> {
        let cache = |(_, layer): &(Norm, Box<dyn Layer>)| {
            layer.cache_shape().map(|shape| backend.kv_cache(ledger, shape, context)).transpose()
        };
        Ok(Sequence { caches: self.blueprint.layers.iter().map(cache).collect::<Result<_>>()? })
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
        let mut rows = 0..tokens.len();
        embedding.look_up(pass.backend, files, tokens, self.residual)?;
        rotary.prepare(pass.backend, pass.position, tokens.len())?;
        // Past the last layer that looks at other tokens, the unwanted ones have no effect on anything.
        let last_mixer = sequence.caches.iter().rposition(Option::is_some);
        for (index, ((norm, layer), &cache)) in layers.iter().zip(&sequence.caches).enumerate() {
            let input = self.normed.take(rows.len());
            norm.apply(pass.backend, self.residual.slice(rows.clone()), input);
            if Some(index) == last_mixer {
                rows.start = rows.end - wanted;
            }
            let (residual, output) = (self.residual.slice(rows.clone()), self.update.take(rows.len()));
            layer.forward(pass, layers::Step { input, output, residual, cache, routers: &self.routers })?;
            pass.backend.add_scaled(residual, output, *residual_scale);
        }
        Ok(())
    }

    /// The logits after some of the tokens of the last pass, one row each.
    pub fn logits<'a>(&self, backend: &'a mut dyn Backend, tokens: Range<usize>) -> Result<&'a [f32]> {
        let (normed, logits) = (self.normed.take(tokens.len()), self.logits.take(tokens.len()));
        self.head_norm.apply(backend, self.residual.slice(tokens), normed);
        backend.project(normed, &[self.head.onto(logits)]);
        backend.read(logits)
    }
}
