//! A forward pass: give the devices the batch's inputs, record the graph if its shape is new, and replay it.

use std::ops::Range;

use super::blueprint::{Residual, WiredLayer};
use super::graph::{Graph, Node, Shape};
use super::layers::Step;
use super::{Caches, Head, Model};
use crate::backend::{Batch, Device, Devices, Emit, HostAccess, Rows, Run, Unary};
use crate::error::Result;
use crate::moe::{self, RouterMode, Runtime};
use crate::storage::Files;
use crate::timeline;

/// What a pass is asked to do.
pub struct Pass<'a> {
    pub files: &'a Files,
    pub runs: &'a [Run<'a>],
    pub tokens: &'a [u32],
    /// Only so many of the last tokens can be asked for logits afterwards.
    pub outputs: usize,
    /// The logits to end with, if any. [`Model::read_head`] returns them.
    pub head: Option<Head>,
    /// If the runs are pairs of texts: for each, the position from which its tokens have the second token type.
    pub second_text_starts: &'a [usize],
}

impl Model {
    pub fn forward(&mut self, runtime: &mut Runtime, caches: &mut Caches, pass: &Pass) -> Result<()> {
        let &Pass { files, runs, tokens, .. } = pass;
        let batch = Batch { runs, tokens, may_roll_back: &[] };
        let is_warmup = matches!(runtime.mode, RouterMode::Forced { .. });
        let shape = Shape { is_warmup, ..self.shape_of(pass, 0..self.main_layers) };
        let is_short = !is_warmup && self.is_short(&batch, runtime);
        for index in shape.layers.clone() {
            if let Some(routed) = self.stages[index].routed_layer {
                self.moe_layers[routed].prefetch(tokens, runtime)?;
            }
        }

        self.note_mtp_runs(runtime.devices, caches, runs)?;
        if is_short {
            runtime.devices.open_inputs();
        }
        self.write_layer_inputs(runtime.devices, files, caches, &batch, shape.layers.clone())?;
        self.write_positions(runtime.devices, caches, runs)?;
        self.write_embeddings(runtime.devices, pass)?;
        self.write_mtp_embeddings(runtime.devices, files, tokens)?;

        caches.note_runs(runs);
        let batch = Batch { may_roll_back: caches.may_roll_back(), ..batch };
        self.with_main_graph(caches, &shape, &batch, |model, graph| match is_short {
            true => model.run_short(graph, &shape, runtime, files, &batch),
            false => model.replay(graph, graph.nodes(), runtime, files, &batch),
        })?;
        runtime.devices.flush()
    }

    pub(super) fn shape_of(&self, pass: &Pass, layers: Range<usize>) -> Shape {
        let tokens = pass.tokens.len();
        // The MTP block needs every token's output.
        let outputs = if self.mtp.is_some() { tokens } else { pass.outputs };
        Shape { tokens, outputs, layers, head: pass.head, is_warmup: false, is_one_run: pass.runs.len() == 1 }
    }

    /// Gives `run` the graph of a pass of the model, which is recorded if its shape is new.
    pub(super) fn with_main_graph(
        &mut self,
        caches: &Caches,
        shape: &Shape,
        batch: &Batch,
        run: impl FnOnce(&mut Self, &Graph) -> Result<()>,
    ) -> Result<()> {
        let mut graph = std::mem::take(&mut self.main_graph);
        graph.prepare(shape, batch.longest_context(), |graph| self.record_pass(graph, caches, shape));
        let result = run(self, &graph);
        self.main_graph = graph;
        result
    }

    /// Gives these layers what follows from the tokens alone, and starts the reads of their lookup tables.
    pub(super) fn write_layer_inputs(
        &mut self,
        devices: &mut Devices,
        files: &Files,
        caches: &Caches,
        batch: &Batch,
        layers: Range<usize>,
    ) -> Result<()> {
        for index in layers {
            self.blueprint.layers[index].layer.prefetch(&mut devices.cpu, files, caches, batch);
            if let Some(routed) = self.stages[index].routed_layer {
                self.moe_layers[routed].write_inputs(batch.tokens, devices)?;
            }
        }
        Ok(())
    }

    pub(super) fn write_embeddings(&self, devices: &mut Devices, pass: &Pass) -> Result<()> {
        let embedding = &self.blueprint.embedding;
        let embedded = self.residual.take(pass.tokens.len());
        embedding.look_up(&mut devices.cpu, pass.files, pass.tokens, embedded)?;
        embedding.add_positions_and_types(&mut devices.cpu, pass, embedded)?;
        devices.copy(embedded.region(), Device::Cpu, self.stages[0].device)
    }

    /// Gives the devices the runs' page tables and RoPE's angles.
    pub(super) fn write_positions(&self, devices: &mut Devices, caches: &Caches, runs: &[Run]) -> Result<()> {
        caches.write_page_tables(devices, runs)?;
        for table in &self.blueprint.rope_tables {
            for rows in table.write(&mut devices.cpu, runs)?.into_iter().flatten() {
                self.send_to_stages(devices, rows)?;
            }
        }
        let Some(rows) = self.blueprint.log_positions else { return Ok(()) };
        let rows = rows.take(runs.iter().map(|run| run.tokens).sum());
        devices.cpu.write(rows, |cells| {
            let positions = runs.iter().flat_map(|run| run.position..run.end());
            for (row, position) in cells.as_chunks_mut().0.iter_mut().zip(positions) {
                *row = [(position as f64).ln_1p() as f32, 1.0];
            }
            Ok(())
        })?;
        self.send_to_stages(devices, rows)
    }

    /// Copies rows from the CPU to each device that has a stage.
    fn send_to_stages(&self, devices: &mut Devices, rows: Rows) -> Result<()> {
        let has_stage = |device: &Device| self.stages.iter().any(|stage| stage.device == *device);
        devices
            .all()
            .filter(has_stage)
            .try_for_each(|device| devices.copy(rows.region(), Device::Cpu, device))
    }

    /// Runs some of a graph's nodes, with each launch and copy as a call to the driver.
    pub(super) fn replay(
        &mut self,
        graph: &Graph,
        nodes: &[Node],
        runtime: &mut Runtime,
        files: &Files,
        batch: &Batch,
    ) -> Result<()> {
        for node in nodes {
            match *node {
                Node::Ops { device, ref ops } => {
                    runtime.devices.backend(device).run(&graph.ops()[ops.clone()], batch)
                }
                // An empty one only orders the messages of a short pass.
                Node::Transfer { region, .. } if region.words() == 0 => {}
                Node::Transfer { region, from, to } => runtime.devices.copy(region, from, to)?,
                Node::Moe(ref op) => {
                    let _span = timeline::numbered("routed layer", op.layer);
                    moe::run(&self.moe_layers, op, batch.tokens.len(), runtime)?;
                }
                Node::Lookup { layer, rows } => {
                    let backend = runtime.devices.backend(self.stages[layer].device);
                    backend
                        .write(rows, |values| self.blueprint.layers[layer].layer.look_up(files, values))?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn record_pass(&self, graph: &mut Graph, caches: &Caches, shape: &Shape) {
        let residual = self.residual.take(shape.tokens);
        let streams = self.streams.take(shape.tokens);
        graph.set_device(self.stages[shape.layers.start].device);
        if shape.layers.start == 0 && streams != residual {
            // Each stream starts as the embedding.
            for start in (0..streams.width).step_by(residual.width) {
                graph.copy(residual.whole(), streams.columns(start..start + residual.width));
            }
        }

        let narrowing = self.narrowing(0..self.main_layers, shape.outputs);
        let streams = self.record_layers(graph, caches, shape.layers.clone(), streams, narrowing);
        if shape.layers.end < self.main_layers {
            return;
        }
        graph.move_to(self.head_device(), streams);
        if let Some(connection) = &self.head_connection {
            connection.gather(graph, streams, residual.last(streams.count));
        }
        self.record_mtp_update(graph, caches, shape);
        if let Some(head) = shape.head {
            self.record_head(graph, shape.tokens, head);
        }
    }

    /// Where a pass over all of `layers` drops all but the last `outputs` tokens.
    pub(super) fn narrowing(&self, layers: Range<usize>, outputs: usize) -> Narrowing {
        Narrowing { layer: self.last_layer_with_cache(layers), outputs }
    }

    pub(super) fn last_layer_with_cache(&self, layers: Range<usize>) -> Option<usize> {
        self.cache_requests
            .iter()
            .map(|request| request.last_reader)
            .filter(|layer| layers.contains(layer))
            .max()
    }

    /// Takes `streams` from the graph's present device through `layers`. Returns the rows that are left of them.
    pub(super) fn record_layers(
        &self,
        graph: &mut Graph,
        caches: &Caches,
        layers: Range<usize>,
        streams: Rows,
        narrowing: Narrowing,
    ) -> Rows {
        let rows_before = |layer: usize| match narrowing.layer {
            Some(last) if layer > last => streams.last(narrowing.outputs),
            _ => streams,
        };
        for index in layers.clone() {
            graph.move_to(self.stages[index].device, rows_before(index));
            graph.set_layer(index);
            let rows = rows_before(index);
            let first_token = streams.count - rows.count;
            self.record_layer(graph, caches, index, rows, first_token, rows_before(index + 1).count);
        }
        rows_before(layers.end)
    }

    /// Records one layer with its norms and its residual connection. Only the last `outputs` rows are updated.
    fn record_layer(
        &self,
        graph: &mut Graph,
        caches: &Caches,
        index: usize,
        streams: Rows,
        first_token: usize,
        outputs: usize,
    ) {
        let WiredLayer { residual: ref connection, ref layer, output_norm, stream_scale, .. } =
            self.blueprint.layers[index];
        let is_post_norm = matches!(connection, Residual::PostNorm(_));
        let input = if is_post_norm { streams } else { self.layer_input.take(streams.count) };
        let output = self.layer_output.take(outputs);
        let residual =
            connection.make_input(graph, streams, self.residual.take(streams.count), input).last(outputs);
        layer.record(graph, Step { input, output, residual, first_token, caches });
        if let Some(norm) = output_norm {
            graph.rms_norm(output, norm, output);
        }
        match connection {
            Residual::Add(_) => graph.add_scaled(residual, output, self.blueprint.residual_scale),
            Residual::Hyper(connection, _) => connection.scatter(graph, output, streams),
            Residual::PostNorm(norm) => {
                graph.add_scaled(residual, output, self.blueprint.residual_scale);
                norm.apply(graph, residual);
            }
            Residual::InPlace => {}
        }
        if let Some(scale) = stream_scale {
            graph.unary(Unary::Scale(scale), residual);
        }
    }
}

/// After the last layer that looks at other tokens, a token whose logits are not wanted affects nothing. So that
/// layer makes outputs only for the wanted ones, and later layers see only those.
#[derive(Clone, Copy)]
pub(super) struct Narrowing {
    layer: Option<usize>,
    outputs: usize,
}
