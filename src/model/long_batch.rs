//! Prefill layer by layer. `moe/long_batch.rs` explains long batches and their chunks.
//!
//! Each *step* takes all chunks from one routed layer to the next, and runs that one's experts. Between two steps, a
//! chunk is only its residual streams from before that layer, and any rows that stages carry past it. The few
//! operations that lead up to the experts are therefore run twice, and need keep nothing. After the last step, each
//! chunk goes through the rest by itself.

use std::ops::Range;

use super::graph::{Graph, Node};
use super::loader::Carried;
use super::{Caches, Model, Pass};
use crate::backend::{Batch, Buffer, Device, Devices, Need, Rows, Run};
use crate::error::Result;
use crate::moe::{LongLayer, LongRows, MoeOp, Runtime};
use crate::storage::Files;

/// What is kept for each token of a long batch.
pub struct LongScratch {
    streams: Rows,
    /// The rows that are carried from one step to the next, each with the room for all tokens.
    carried: Vec<(Carried, Rows)>,
    /// On the CPU: each RoPE table's rows for a chunk, and for all tokens. Computing them takes too long to repeat.
    angles: Vec<(Rows, Rows)>,
    experts: LongRows,
}

#[derive(Clone, Copy)]
pub struct LongBatch<'a> {
    pub files: &'a Files,
    pub run: Run<'a>,
    pub tokens: &'a [u32],
    /// Whether logits will be asked for after every token.
    pub needs_all_outputs: bool,
}

impl<'a> LongBatch<'a> {
    pub fn run_of(&self, chunk: &Range<usize>) -> Run<'a> {
        Run { position: self.run.position + chunk.start, tokens: chunk.len(), ..self.run }
    }
}

/// A buffer that is shared out among rows of different widths.
struct Room {
    buffer: Buffer,
    tokens: usize,
    /// How much of it has been taken.
    words: usize,
}

impl Room {
    /// Declares a row of this width for each token, after all that has been taken.
    fn take(&mut self, devices: &mut Devices, device: Device, width: usize) -> Rows {
        let count = self.words.div_ceil(width) + self.tokens;
        self.words = count * width;
        devices.scratch(&[device], self.buffer, count, width).last(self.tokens)
    }
}

/// The index of the first node that applies experts, and its operation.
fn find_experts(nodes: &[Node]) -> (usize, MoeOp) {
    let found = nodes
        .iter()
        .enumerate()
        .find_map(|(index, node)| if let Node::Moe(op) = node { Some((index, *op)) } else { None });
    found.expect("a step starts or ends with a routed layer")
}

impl Model {
    /// Makes room for long batches of up to `tokens`, unless no expert would travel. `is_paged` says whether the host
    /// reads experts from disk.
    pub fn reserve_long_batch(&mut self, devices: &mut Devices, tokens: usize, is_paged: bool) {
        let streams_experts =
            |device: &Device| device.card().map_or(is_paged, |card| devices.gpus[card].can_stream());
        let workers: Vec<_> = devices.all().filter(streams_experts).collect();
        if tokens <= self.residual.count || workers.is_empty() || self.long_stages(false).next().is_none() {
            return;
        }
        let stages: Vec<_> = self.long_stages(true).map(|stage| &self.stages[stage]).collect();
        let homes: Vec<_> = stages.iter().map(|stage| stage.device).collect();
        let width = self.moe_layers[0].experts.input_width();
        let experts = LongRows {
            input: devices.scratch(&workers, Buffer::LongInput, tokens, width),
            choices: devices.scratch(&workers, Buffer::LongChoices, tokens, self.routing_log.width),
            sums: devices.scratch(&workers, Buffer::LongSums, tokens, width),
            are_on_cpu: is_paged,
        };
        for &worker in &workers {
            devices.backend(worker).reserve(Need::Transfer { words: experts.choices.region().words() });
        }

        let mut room = Room { buffer: Buffer::LongAngles, tokens, words: 0 };
        let tables = self.blueprint.rope_tables.iter().flat_map(|table| table.rows());
        let inputs = tables.chain(self.blueprint.log_positions);
        let angles = inputs.map(|rows| (rows, room.take(devices, Device::Cpu, rows.width))).collect();
        self.long_scratch = Some(LongScratch {
            streams: devices.scratch(&homes, Buffer::LongStreams, tokens, self.streams.width),
            carried: self.reserve_carried(devices, tokens),
            angles,
            experts,
        });
    }

    /// Makes room for the rows that are carried past the end of a step, on the device that has them then.
    fn reserve_carried(&self, devices: &mut Devices, tokens: usize) -> Vec<(Carried, Rows)> {
        let mut kept: Vec<(Carried, Rows)> = Vec::new();
        for device in devices.all() {
            let mut room = Room { buffer: Buffer::LongCarried, tokens, words: 0 };
            let first = kept.len();
            for carried in self.blueprint.layers.iter().flat_map(|layer| &layer.carried) {
                if carried.holder == device
                    && self.long_stages(true).any(|stage| carried.stages.contains(&stage))
                {
                    let earlier = kept[first..].iter().find(|(other, _)| other.rows == carried.rows);
                    let rows = earlier
                        .map_or_else(|| room.take(devices, device, carried.rows.width), |found| found.1);
                    kept.push((carried.clone(), rows));
                }
            }
        }
        kept
    }

    /// The sizes for which a long batch is possible, and spares experts a journey.
    pub fn long_batch_sizes(&self, devices: &Devices) -> Range<usize> {
        let Some(scratch) = &self.long_scratch else { return 0..0 };
        let mut fewest = self.residual.count + 1;
        if !scratch.experts.are_on_cpu {
            let streaming_tokens = self.moe_layers.iter().filter_map(|layer| layer.streaming_tokens(devices));
            fewest = streaming_tokens.fold(fewest, usize::max);
        }
        fewest..scratch.streams.count + 1
    }

    /// The routed stages that get a step. One that follows the last cache sees only the tokens that need an output.
    fn long_stages(&self, needs_all_outputs: bool) -> impl Iterator<Item = usize> + Clone {
        let sees_all = needs_all_outputs || self.mtp.is_some();
        let end =
            self.last_layer_with_cache(0..self.main_layers).filter(|_| !sees_all).unwrap_or(self.main_layers);
        (0..end).filter(|&stage| self.stages[stage].routed_layer.is_some())
    }

    pub fn long_steps(&self, long: &LongBatch) -> usize {
        self.long_stages(long.needs_all_outputs).count()
    }

    pub fn chunks(&self, tokens: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.residual.count;
        (0..tokens).step_by(size).map(move |start| start..tokens.min(start + size))
    }

    fn scratch(&self) -> &LongScratch {
        self.long_scratch.as_ref().expect("the plan has room for a long batch")
    }

    fn long_layer(&self, layer: usize, long: &LongBatch, devices: &Devices) -> LongLayer<'_> {
        LongLayer::new(
            &self.moe_layers[layer],
            self.scratch().experts,
            long.tokens.len(),
            self.residual.count,
            devices,
        )
    }

    pub fn long_step(
        &mut self,
        runtime: &mut Runtime,
        caches: &Caches,
        long: &LongBatch,
        step: usize,
    ) -> Result<()> {
        let mut stages = self.long_stages(long.needs_all_outputs);
        let previous = step.checked_sub(1).and_then(|previous| stages.clone().nth(previous));
        let stage = stages.nth(step).expect("the long batch has this step");
        drop(stages);
        let layer = self.stages[stage].routed_layer.expect("a step ends with a routed layer");

        let mut next_expert = 0;
        for chunk in self.chunks(long.tokens.len()) {
            let runs = [long.run_of(&chunk)];
            let tokens = &long.tokens[chunk.clone()];
            let pass = Pass {
                files: long.files,
                runs: &runs,
                tokens,
                outputs: tokens.len(),
                head: None,
                second_text_starts: &[],
            };
            let layers = previous.unwrap_or(0)..stage + 1;
            self.run_chunk(runtime, caches, (long, &pass), &chunk, layers, true)?;
            self.exchange_carried(runtime.devices, stage, &chunk, true)?;
            self.long_layer(layer, long, runtime.devices).look_ahead(chunk.end, &mut next_expert, runtime)?;
        }
        self.long_layer(layer, long, runtime.devices).run_remaining(next_expert, runtime)?;
        runtime.devices.flush()
    }

    /// After the last step, takes a chunk through the rest of the model. `pass` describes that chunk. If it needs no
    /// outputs, only the layers up to the last cache run.
    pub fn finish_chunk(
        &mut self,
        runtime: &mut Runtime,
        caches: &mut Caches,
        (long, pass): (&LongBatch, &Pass),
        chunk: &Range<usize>,
    ) -> Result<()> {
        let first = self.long_stages(long.needs_all_outputs).last().expect("a long batch has steps");
        let last_cache = self.last_layer_with_cache(0..self.main_layers);
        let end = last_cache
            .filter(|_| pass.outputs == 0 && self.mtp.is_none())
            .map_or(self.main_layers, |last| last + 1);
        self.note_mtp_runs(runtime.devices, caches, pass.runs)?;
        self.write_mtp_embeddings(runtime.devices, long.files, pass.tokens)?;
        caches.note_runs(pass.runs);
        let pass = Pass { outputs: pass.outputs.max(1), ..*pass };
        self.run_chunk(runtime, caches, (long, &pass), chunk, first..end, false)?;
        runtime.devices.flush()
    }

    /// Takes a chunk through `layers`. If those do not start with the model's first, they start with the routed layer
    /// of the last step. If it `collects`, it stops once the last of them has been routed.
    fn run_chunk(
        &mut self,
        runtime: &mut Runtime,
        caches: &Caches,
        (long, pass): (&LongBatch, &Pass),
        chunk: &Range<usize>,
        layers: Range<usize>,
        collects: bool,
    ) -> Result<()> {
        let &Pass { files, runs, tokens, .. } = pass;
        let batch = Batch { runs, tokens, may_roll_back: &[] };
        let resumes = layers.start > 0;
        self.write_layer_inputs(runtime.devices, files, caches, &batch, layers.clone())?;
        if resumes {
            caches.write_page_tables(runtime.devices, runs)?;
            let stages = if collects { layers.clone() } else { layers.start..self.stages.len() };
            self.restore_angles(runtime.devices, stages, chunk)?;
            self.exchange_carried(runtime.devices, layers.start, chunk, false)?;
        } else {
            self.write_positions(runtime.devices, caches, runs)?;
            for &(rows, kept) in &self.scratch().angles {
                let from = (Device::Cpu, rows.take(chunk.len()));
                runtime.devices.copy_rows(from, (Device::Cpu, kept.slice(chunk.clone())))?;
            }
            self.write_embeddings(runtime.devices, pass)?;
        }

        let shape = self.shape_of(pass, layers);
        self.with_main_graph(caches, &shape, &batch, |model: &mut Self, graph: &Graph| {
            let mut nodes = graph.nodes();
            if resumes {
                let (index, op) = find_experts(nodes);
                model.replay(graph, &nodes[..index], runtime, files, &batch)?;
                model.long_layer(op.layer, long, runtime.devices).finish(
                    &op,
                    chunk.clone(),
                    runtime.devices,
                )?;
                nodes = &nodes[index + 1..];
            }
            if !collects {
                return model.replay(graph, nodes, runtime, files, &batch);
            }
            let (index, op) = find_experts(nodes);
            model.replay(graph, &nodes[..index], runtime, files, &batch)?;
            model.long_layer(op.layer, long, runtime.devices).collect(&op, chunk.clone(), runtime)
        })
    }

    /// Gives the devices of these stages a chunk's angles.
    fn restore_angles(
        &self,
        devices: &mut Devices,
        stages: Range<usize>,
        chunk: &Range<usize>,
    ) -> Result<()> {
        for device in devices
            .all()
            .filter(|&device| self.stages[stages.clone()].iter().any(|stage| stage.device == device))
        {
            for &(rows, kept) in &self.scratch().angles {
                devices
                    .copy_rows((Device::Cpu, kept.slice(chunk.clone())), (device, rows.take(chunk.len())))?;
            }
        }
        Ok(())
    }

    /// Saves or restores what a chunk has when it reaches `stage`.
    fn exchange_carried(
        &self,
        devices: &mut Devices,
        stage: usize,
        chunk: &Range<usize>,
        saves: bool,
    ) -> Result<()> {
        let scratch = self.scratch();
        let streams = (self.stages[stage].device, self.streams, scratch.streams);
        let carried = scratch.carried.iter().filter(|(carried, _)| carried.stages.contains(&stage));
        let carried = carried.map(|(carried, kept)| (carried.holder, carried.rows, *kept));
        for (device, rows, kept) in [streams].into_iter().chain(carried) {
            let own = (device, rows.take(chunk.len()));
            let kept = (device, kept.slice(chunk.clone()));
            if saves { devices.copy_rows(own, kept) } else { devices.copy_rows(kept, own) }?;
        }
        Ok(())
    }
}
