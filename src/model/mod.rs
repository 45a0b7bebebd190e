//! A model: an embedding, a stack of layers that each add to the residual stream, and a head.
//!
//! A [`Model`] holds only weights. What its sequences have seen is in [`Caches`], and scratch belongs to the devices.

mod arch;
mod blueprint;
mod draft;
mod layers;
mod loader;
mod memory;

use std::ops::Range;

use blueprint::{Blueprint, Entry, Wiring};
use draft::Drafter;
pub use draft::Drafting;
use layers::{Batch, Connection, Embedding, FfnConfig, Linear, Router, Step};
pub use layers::{Pass, Run, Steering};
pub use loader::Loader;
use memory::Wish;
pub use memory::{Caches, Capacity, Part};

use crate::backend::{Backend, Binary, Device, Devices, Map, Need, Norm, Rows};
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
    /// Whether that is the nextn block.
    pub is_draft: bool,
    /// Its place among the routed layers, if it is one.
    pub routed_layer: Option<usize>,
    /// The names of its dense matrices.
    pub matrices: Vec<String>,
    /// Of its dense weights, and of the KV caches that have been made for it.
    pub bytes: u64,
}

pub struct Model {
    blueprint: Blueprint,
    /// One for each entry, then one for the way into the nextn block if that is loaded, and then the head's.
    pub stages: Vec<Stage>,
    /// Metadata that preheat does not know, and that does not look as if it changed the result.
    pub unknown_keys: Vec<String>,
    wishes: Vec<Wish>,
    routers: Vec<Router>,
    /// The entries before the nextn block.
    own_layers: usize,
    drafting: Drafting,
    drafter: Option<Drafter>,
    /// What makes one stream of several for the head.
    head_connection: Option<Connection>,
    head_norm: Option<Norm>,
    head: Linear,
    /// All residual streams side by side. If there is one, it is `residual`, and otherwise that is what they give.
    streams: Rows,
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
        let own_layers = loader.stages.iter().take_while(|stage| !stage.is_draft).count();
        let mut drafter = loader.drafting.head.then(|| Drafter::load(&mut loader)).transpose()?;
        loader.begin_stage(None);
        // Without an output matrix of its own, a model uses its embedding.
        let head_name = if loader.has("output.weight") { "output" } else { "token_embd" };
        let head = Linear {
            scale: blueprint.logit_scale,
            ..loader.linear(head_name, width, vocabulary, logit_rows)?
        };
        drafter.iter_mut().try_for_each(|drafter| drafter.load_head(&mut loader, vocabulary, logit_rows))?;
        let head_connection =
            blueprint.streams.map(|streams| streams.connect_head(&mut loader)).transpose()?;
        let head_norm = blueprint.has_norms().then(|| loader.norm("output_norm", width)).transpose()?;
        // A dense model may have the keys of a router too.
        FfnConfig::USUAL.rule(&loader)?;
        let unknown_keys = loader.keys.check_all_asked()?;
        loader.check_all_used()?;
        loader.backend().reserve(Need::Transfer { floats: logit_rows * vocabulary });
        let residual = loader.scratch_everywhere("residual", width);
        Ok(Self {
            streams: blueprint
                .streams
                .map_or(residual, |streams| loader.scratch_everywhere("streams", streams.count * width)),
            blueprint,
            unknown_keys,
            own_layers,
            drafter,
            head_connection,
            head_norm,
            head,
            residual,
            normed: loader.scratch_everywhere("normed", width),
            update: loader.scratch_everywhere("update", width),
            logits: loader.devices.scratch(&[loader.device()], "logits", logit_rows, vocabulary),
            drafting: loader.drafting,
            wishes: loader.wishes,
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
        Caches::new(&self.wishes, &mut self.stages, (capacity, self.drafting), devices, ledger)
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
        let (batch, layers, first) =
            (Batch { files, caches, tokens }, 0..self.own_layers, self.stages[0].device);
        let (residual, streams) = (self.residual.take(tokens.len()), self.streams.take(tokens.len()));
        pass.runs
            .iter()
            .for_each(|run| caches.standings[run.sequence].last_run.set((run.position, run.tokens)));
        self.blueprint.entries[layers.clone()]
            .iter()
            .try_for_each(|entry| entry.layer.foresee(pass, batch))?;
        self.blueprint.embedding.look_up(&mut pass.devices.cpu, files, tokens, residual)?;
        self.prepare(pass, batch)?;
        pass.devices.copy(residual, Device::Cpu, first)?;
        for start in (0..streams.width).step_by(residual.width).filter(|_| streams != residual) {
            let stream = streams.columns(start..start + residual.width);
            pass.devices.backend(first).binary(Binary::Copy, residual.whole(), stream);
        }

        // The nextn block needs every token's output.
        let wanted = if self.drafter.is_some() { tokens.len() } else { wanted };
        let rows = self.run_layers(pass, batch, layers, streams, wanted)?;
        let (streams, head) = (streams.slice(rows.clone()), self.head_device());
        pass.devices.copy(streams, self.stages[self.own_layers - 1].device, head)?;
        if let Some(connection) = &self.head_connection {
            connection.gather(pass.devices.backend(head), streams, residual.slice(rows));
        }
        self.follow_with_draft(pass, batch)?;
        pass.devices.flush()
    }

    /// Tells the devices the batch's pages and angles.
    fn prepare(&self, pass: &mut Pass, batch: Batch) -> Result<()> {
        batch.caches.prepare(pass.devices, pass.runs)?;
        for rotary in &self.blueprint.rotaries {
            for rows in rotary.prepare(&mut pass.devices.cpu, pass.runs)?.into_iter().flatten() {
                let mut users =
                    pass.devices.all().filter(|&other| self.stages.iter().any(|stage| stage.device == other));
                users.try_for_each(|other| pass.devices.copy(rows, Device::Cpu, other))?;
            }
        }
        Ok(())
    }

    /// Takes `streams` from the device of the first of `layers` to that of the last. Returns the rows that are left.
    fn run_layers(
        &self,
        pass: &mut Pass,
        batch: Batch,
        layers: Range<usize>,
        streams: Rows,
        wanted: usize,
    ) -> Result<Range<usize>> {
        let (mut rows, mut device) = (0..streams.count, self.stages[layers.start].device);
        // Past the last layer that looks at other tokens, the unwanted ones have no effect on anything.
        let last_mixer = self.wishes.iter().map(|wish| wish.stage).rfind(|stage| layers.contains(stage));
        let last_router = self.stages[..layers.end].iter().rev().find_map(|stage| stage.routed_layer);
        let routers = &self.routers[..last_router.map_or(0, |last| last + 1)];
        for index in layers {
            let Entry { ref wiring, ref layer, output_norm, stream_scale } = self.blueprint.entries[index];
            let before = std::mem::replace(&mut device, self.stages[index].device);
            let (given, input) = (streams.slice(rows.clone()), self.normed.take(rows.len()));
            pass.devices.copy(given, before, device)?;
            let residual =
                wiring.enter(pass.devices.backend(device), given, self.residual.take(rows.len()), input);
            if Some(index) == last_mixer {
                rows.start = rows.end - wanted;
            }
            let (left, output) = (given.count - rows.len()..given.count, self.update.take(rows.len()));
            let residual = residual.slice(left.clone());
            layer.forward(pass, Step { device, input, output, residual, batch, routers })?;
            let backend = pass.devices.backend(device);
            if let Some(norm) = output_norm {
                backend.rms_norm(output, norm, output);
            }
            match wiring {
                Wiring::Added(_) => backend.add_scaled(residual, output, self.blueprint.residual_scale),
                Wiring::Connected(connection, _) => connection.scatter(backend, output, given, left),
                Wiring::Direct => {}
            }
            if stream_scale != 1.0 {
                backend.map(Map::Scale(stream_scale), residual);
            }
        }
        Ok(rows)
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
            normalize(backend, self.residual.slice(tokens), self.head_norm, normed);
            count += normed.count;
        }
        self.project_head(backend, self.head, count)
    }

    /// The logits of the first rows of `normed`.
    fn project_head<'a>(
        &self,
        backend: &'a mut dyn Backend,
        head: Linear,
        count: usize,
    ) -> Result<&'a [f32]> {
        let logits = self.logits.take(count);
        backend.project(self.normed.take(count), &[head.onto(logits)]);
        if let Some(cap) = self.blueprint.logit_cap {
            backend.map(Map::SoftCap(cap), logits);
        }
        backend.read(logits)
    }
}

/// Without a norm, it is a copy.
fn normalize(backend: &mut dyn Backend, input: Rows, norm: Option<Norm>, output: Rows) {
    match norm {
        Some(norm) => backend.rms_norm(input, norm, output),
        None => backend.binary(Binary::Copy, input.whole(), output.whole()),
    }
}
