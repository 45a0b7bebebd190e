//! The model's part in speculation: taking tokens back, and guessing further ones with the *nextn* block.
//!
//! At each position that block gets the token there, and the model's output for the position before. So it follows
//! every pass to keep its cache whole, and notes the last outputs. When it drafts, its own outputs take their place.

use super::layers::{Batch, Embedding, Linear, Recent};
use super::memory::Memory;
use super::{Caches, Loader, Model, Pass, Steering, normalize};
use crate::backend::{Backend, Binary, Device, Devices, Norm, Rows};
use crate::error::{Result, fail};
use crate::ledger::Item;
use crate::settings::CacheTypes;
use crate::storage::Files;

/// What speculation asks of a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drafting {
    /// The most drafted tokens in one run. A window's ring has room for a page of them.
    pub tokens: usize,
    /// Whether the nextn block is loaded, and the types of its cache.
    pub head: bool,
    pub types: CacheTypes,
}

/// The way into the nextn block, and out of it.
pub struct Drafter {
    prefix: String,
    device: Device,
    /// These two, if it does not share the model's.
    embedding: Option<Embedding>,
    head: Option<Linear>,
    /// Of the token, of the output before it, and of the block's own output.
    norms: [Norm; 3],
    outputs: Recent,
    joined: Rows,
    join: Linear,
    stream: Rows,
}

impl Drafter {
    /// The block's layers must have been loaded.
    pub(super) fn load(loader: &mut Loader) -> Result<Self> {
        let Some(block) = loader.stages.last().filter(|stage| stage.is_draft).and_then(|stage| stage.block)
        else {
            fail!(
                Input,
                "this file has no MTP head that preheat runs; use a qwen35, qwen35moe or glm4moe file with its nextn \
                 block, or --spec-type ngram-mod"
            );
        };
        loader.begin_stage(Some(block));
        let (prefix, width, device) = (format!("blk.{block}.nextn"), loader.width, loader.device());
        let [embedding, last_norm] =
            ["embed_tokens", "shared_head_norm"].map(|part| format!("{prefix}.{part}"));
        let last_norm = if loader.has(&format!("{last_norm}.weight")) { &last_norm } else { "output_norm" };
        let drafter = Self {
            device,
            embedding: loader
                .has(&format!("{embedding}.weight"))
                .then(|| Embedding::load(loader, &embedding))
                .transpose()?,
            head: None,
            norms: [
                loader.norm(&format!("{prefix}.enorm"), width)?,
                loader.norm(&format!("{prefix}.hnorm"), width)?,
                loader.norm(last_norm, width)?,
            ],
            outputs: Recent::new(loader, device, Memory::Notes, width, 1),
            joined: loader.scratch("draft input", 2 * width),
            join: loader.linear(&format!("{prefix}.eh_proj"), 2 * width, width, loader.batch)?,
            stream: loader.scratch_everywhere("draft stream", width),
            prefix,
        };
        let row_bytes = (loader.batch * width * size_of::<f32>()) as u64;
        loader.devices.relabel(device, [Item::Scratch, Item::DraftScratch], 2 * row_bytes);
        for user in loader.devices_at_work() {
            loader.devices.relabel(user, [Item::Scratch, Item::DraftScratch], row_bytes);
        }
        for stage in loader.stages.iter().filter(|stage| stage.is_draft) {
            loader.devices.relabel(stage.device, [Item::DenseWeights, Item::DraftWeights], stage.bytes);
        }
        Ok(drafter)
    }

    /// In the stage of the model's head.
    pub(super) fn load_head(
        &mut self,
        loader: &mut Loader,
        vocabulary: usize,
        logit_rows: usize,
    ) -> Result<()> {
        let name = format!("{}.shared_head_head", self.prefix);
        if self.embedding.as_ref().is_some_and(|embedding| embedding.vocabulary != vocabulary) {
            fail!(
                Model,
                "{}.embed_tokens has another vocabulary than the model; convert it again",
                self.prefix
            );
        } else if loader.has(&format!("{name}.weight")) {
            let head = loader.linear(&name, loader.width, vocabulary, logit_rows)?;
            loader.devices.relabel(
                loader.device(),
                [Item::DenseWeights, Item::DraftWeights],
                head.matrix.shape.bytes(),
            );
            self.head = Some(head);
        }
        Ok(())
    }

    /// Notes the outputs of a sequence from `position` on.
    fn note(
        &self,
        backend: &mut dyn Backend,
        caches: &Caches,
        sequence: usize,
        position: usize,
        outputs: Rows,
    ) {
        self.outputs.keep(backend, caches, sequence, position, outputs);
        let (noted, end) = (&caches.standings[sequence].noted, position + outputs.count);
        let first =
            if (noted.get().0..=noted.get().1).contains(&position) { noted.get().0 } else { position };
        noted.set((first.max(end.saturating_sub(self.outputs.length)), end));
    }
}

impl Model {
    /// Before a pass in which the sequence's run may be partly taken back. [`Model::keep`] must follow.
    pub fn hold(&self, caches: &mut Caches, sequence: usize) {
        caches.hold(sequence);
    }

    /// Takes back all but the first `kept` tokens of that run.
    pub fn keep(
        &self,
        devices: &mut Devices,
        caches: &mut Caches,
        sequence: usize,
        kept: usize,
    ) -> Result<()> {
        let run = caches.release(sequence);
        if kept >= run.len() {
            return Ok(());
        }
        for (entry, stage) in self.blueprint.entries.iter().zip(&self.stages) {
            entry.layer.replay(devices.backend(stage.device), caches, sequence, run.start..run.start + kept);
        }
        devices.flush()
    }

    /// Each run is one token, at the position where the model would get it. Returns a row of logits for each, which
    /// guess the token after it. Nothing has to be undone.
    pub fn draft<'a>(
        &self,
        pass: &'a mut Pass,
        files: &Files,
        caches: &Caches,
        tokens: &[u32],
    ) -> Result<&'a [f32]> {
        let (drafter, batch) =
            (self.drafter.as_ref().expect("the block is loaded"), Batch { files, caches, tokens });
        let (layers, count) = (self.own_layers..self.blueprint.entries.len(), tokens.len());
        self.prepare(pass, batch)?;
        let (stream, outputs) = (self.enter_draft(drafter, pass, batch)?, self.normed.take(count));
        self.run_layers(pass, batch, layers.clone(), stream, count)?;
        pass.devices.copy(stream, self.stages[layers.end - 1].device, drafter.device)?;
        let backend = pass.devices.backend(drafter.device);
        backend.rms_norm(stream, drafter.norms[2], outputs);
        for (row, run) in pass.runs.iter().enumerate() {
            drafter.note(backend, caches, run.sequence, run.position, outputs.slice(row..row + 1));
        }
        pass.devices.copy(outputs, drafter.device, self.head_device())?;
        self.project_head(pass.devices.backend(self.head_device()), drafter.head.unwrap_or(self.head), count)
    }

    /// Adds a pass that the model has just made to the block's cache.
    pub(super) fn follow_with_draft(&self, pass: &mut Pass, batch: Batch) -> Result<()> {
        let Some(drafter) = &self.drafter else { return Ok(()) };
        let (count, head) = (batch.tokens.len(), self.head_device());
        let outputs = self.normed.take(count);
        normalize(pass.devices.backend(head), self.residual.take(count), self.head_norm, outputs);
        pass.devices.copy(outputs, head, drafter.device)?;
        let stream = self.enter_draft(drafter, pass, batch)?;
        let (backend, mut start) = (pass.devices.backend(drafter.device), 0);
        for run in pass.runs {
            drafter.note(
                backend,
                batch.caches,
                run.sequence,
                run.position,
                outputs.slice(start..start + run.tokens),
            );
            start += run.tokens;
        }
        // Only its first layer has a cache. Warmup wants the others' experts too.
        let is_forced = matches!(pass.steering, Steering::Forced { .. });
        let end = if is_forced { self.blueprint.entries.len() } else { self.own_layers + 1 };
        self.run_layers(pass, batch, self.own_layers..end, stream, 1).map(drop)
    }

    /// Makes the block's stream. The outputs for all but the last token of each run must be in `normed`.
    fn enter_draft(&self, drafter: &Drafter, pass: &mut Pass, batch: Batch) -> Result<Rows> {
        let (count, width) = (batch.tokens.len(), self.residual.width);
        let [stream, joined, earlier] =
            [drafter.stream, drafter.joined, self.update].map(|rows| rows.take(count));
        let embedding = drafter.embedding.as_ref().unwrap_or(&self.blueprint.embedding);
        embedding.look_up(&mut pass.devices.cpu, batch.files, batch.tokens, stream)?;
        pass.devices.copy(stream, Device::Cpu, drafter.device)?;
        let (backend, mut start) = (pass.devices.backend(drafter.device), 0);
        for run in pass.runs {
            let (first, (noted, noted_end)) =
                (earlier.slice(start..start + 1), batch.caches.standings[run.sequence].noted.get());
            if (noted + 1..=noted_end).contains(&run.position) {
                drafter.outputs.recall(backend, batch.caches, run.sequence, run.position - 1, first);
            } else {
                // The start of the sequence, or of what follows a reused prompt.
                backend.write(first, &mut |cells| {
                    cells.fill(0.0);
                    Ok(())
                })?;
            }
            let (end, outputs) = (start + run.tokens, self.normed.slice(start..start + run.tokens - 1));
            backend.binary(Binary::Copy, outputs.whole(), earlier.slice(start + 1..end).whole());
            start = end;
        }
        for (part, rows) in [stream, earlier].into_iter().enumerate() {
            backend.rms_norm(rows, drafter.norms[part], rows);
            backend.binary(Binary::Copy, rows.whole(), joined.columns(part * width..(part + 1) * width));
        }
        backend.project(joined, &[drafter.join.onto(stream)]);
        pass.devices.copy(stream, drafter.device, self.stages[self.own_layers].device).map(|()| stream)
    }
}
