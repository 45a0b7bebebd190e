//! A model: an embedding, a stack of layers that each add to the residual stream, and a head.
//!
//! A [`Model`] holds only weights. What its sequences have seen is in [`Caches`], and scratch belongs to the devices.

mod arch;
mod blueprint;
mod layers;
mod loader;
mod memory;

use std::ops::Range;

use blueprint::{Blueprint, Entry};
use layers::{Embedding, FfnConfig, Linear, Router, Step};
pub use layers::{Pass, Run, Steering};
pub use loader::Loader;
pub use memory::{Caches, Capacity, Part};

use crate::backend::{Device, Devices, Map, Need, Norm, Rows};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;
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

pub struct Model {
    blueprint: Blueprint,
    /// One for each layer, and then the head's.
    pub stages: Vec<Stage>,
    /// Metadata that preheat does not know, and that does not look as if it changed the result.
    pub unknown_keys: Vec<String>,
    routers: Vec<Router>,
    head_norm: Norm,
    head: Linear,
    residual: Rows,
    normed: Rows,
    update: Rows,
    logits: Rows,
}

impl Model {
    /// `logit_rows` is the most tokens whose logits will be asked for at once.
    pub fn load(mut loader: Loader, logit_rows: usize) -> Result<Self> {
        let blueprint = arch::find(loader.keys.architecture)?(&mut loader)?;
        let Embedding { width, vocabulary, .. } = blueprint.embedding;
        loader.begin_stage(None);
        // Without an output matrix of its own, a model uses its embedding.
        let head_name = if loader.has("output.weight") { "output" } else { "token_embd" };
        let head = Linear {
            scale: blueprint.logit_scale,
            ..loader.linear(head_name, width, vocabulary, logit_rows)?
        };
        let head_norm = loader.norm("output_norm", width)?;
        // A dense model may have the keys of a router too.
        FfnConfig::USUAL.rule(&loader)?;
        let unknown_keys = loader.keys.check_all_asked()?;
        loader.check_all_used()?;
        loader.backend().reserve(Need::Transfer { floats: logit_rows * vocabulary });
        Ok(Self {
            blueprint,
            unknown_keys,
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

    pub fn new_caches(
        &mut self,
        capacity: Capacity,
        devices: &mut Devices,
        ledger: &mut Ledger,
    ) -> Result<Caches> {
        let needs: Vec<_> = self.blueprint.entries.iter().map(|entry| entry.layer.memory()).collect();
        Caches::new(&needs, &mut self.stages, capacity, devices, ledger)
    }

    fn head_device(&self) -> Device {
        self.stages[self.stages.len() - 1].device
    }

    /// Runs the tokens of the pass's runs. Only the last `wanted` of them can be asked for logits after.
    pub fn forward(
        &self,
        pass: &mut Pass,
        files: &Files,
        caches: &Caches,
        tokens: &[u32],
        wanted: usize,
    ) -> Result<()> {
        let Blueprint { embedding, rotaries, entries, residual_scale, .. } = &self.blueprint;
        let (mut rows, mut device) = (0..tokens.len(), Device::Cpu);
        embedding.look_up(&mut pass.devices.cpu, files, tokens, self.residual)?;
        caches.prepare(pass.devices, pass.runs)?;
        for rotary in rotaries {
            for rows in rotary.prepare(&mut pass.devices.cpu, pass.runs, tokens.len())?.into_iter().flatten()
            {
                let mut users =
                    pass.devices.all().filter(|&other| self.stages.iter().any(|stage| stage.device == other));
                users.try_for_each(|other| pass.devices.copy(rows, Device::Cpu, other))?;
            }
        }
        // Past the last layer that looks at other tokens, the unwanted ones have no effect on anything.
        let last_mixer = caches.layers.iter().rposition(Option::is_some);
        for (index, (entry, &cache)) in entries.iter().zip(&caches.layers).enumerate() {
            let Entry { input_norm, ref layer, output_norm, stream_scale } = *entry;
            let before = std::mem::replace(&mut device, self.stages[index].device);
            let (residual, input) = (self.residual.slice(rows.clone()), self.normed.take(rows.len()));
            pass.devices.copy(residual, before, device)?;
            pass.devices.backend(device).rms_norm(residual, input_norm, input);
            if Some(index) == last_mixer {
                rows.start = rows.end - wanted;
            }
            let (residual, output) = (self.residual.slice(rows.clone()), self.update.take(rows.len()));
            layer.forward(pass, Step { device, input, output, residual, cache, routers: &self.routers })?;
            let backend = pass.devices.backend(device);
            if let Some(norm) = output_norm {
                backend.rms_norm(output, norm, output);
            }
            backend.add_scaled(residual, output, *residual_scale);
            if stream_scale != 1.0 {
                backend.map(Map::Scale(stream_scale), residual);
            }
        }
        pass.devices.copy(self.residual.slice(rows), device, self.head_device())?;
        pass.devices.flush()
    }

    /// The logits after some of the tokens of the last pass, one row each.
    pub fn logits<'a>(
        &self,
        devices: &'a mut Devices,
        tokens: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<&'a [f32]> {
        let (backend, mut count) = (devices.backend(self.head_device()), 0);
        for tokens in tokens {
            let normed = self.normed.slice(count..count + tokens.len());
            backend.rms_norm(self.residual.slice(tokens), self.head_norm, normed);
            count += normed.count;
        }
        let logits = self.logits.take(count);
        backend.project(self.normed.take(count), &[self.head.onto(logits)]);
        if let Some(cap) = self.blueprint.logit_cap {
            backend.map(Map::SoftCap(cap), logits);
        }
        backend.read(logits)
    }
}
