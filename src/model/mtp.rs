//! Drafting tokens with the model's multi-token prediction (MTP) block, which GGUF calls `nextn`.
//!
//! At each position, the MTP block gets the token there and the model's hidden state from the position before. It
//! therefore follows every pass of the model, to keep its own KV cache complete and to save the last hidden states.
//! When it drafts, its own outputs take the place of the model's.
//! Of several MTP blocks, the first drafts every token.

mod head;

pub(super) use head::MtpHead;

use super::blueprint::normalize;
use super::graph::{Graph, Shape};
use super::{Caches, Head, Model};
use crate::backend::{Batch, Detail, Device, Devices, Emit, HostAccess, Logits, Run};
use crate::error::Result;
use crate::moe::Runtime;
use crate::storage::Files;

impl Model {
    /// Drafts one token for each run. A run is one token, at the position where the model would get it. Returns a
    /// row of logits for each, which predict the token after it. Nothing has to be rolled back afterwards.
    pub fn draft<'a>(
        &mut self,
        runtime: &'a mut Runtime,
        caches: &mut Caches,
        files: &Files,
        runs: &[Run],
        tokens: &[u32],
        detail: Detail,
    ) -> Result<Logits<'a>> {
        let batch = Batch { runs, tokens, may_roll_back: &[] };
        let is_short = self.is_short(&batch, runtime);
        self.note_mtp_runs(runtime.devices, caches, runs)?;
        if is_short {
            runtime.devices.open_inputs();
        }
        self.write_layer_inputs(runtime.devices, files, caches, &batch, self.mtp_layers())?;
        self.write_positions(runtime.devices, caches, runs)?;
        self.write_mtp_embeddings(runtime.devices, files, tokens)?;

        let count = tokens.len();
        let head = Head { rows: count, detail };
        let shape = Shape {
            tokens: count,
            outputs: count,
            layers: self.mtp_layers(),
            head: Some(head),
            is_warmup: false,
            is_one_run: count == 1,
        };
        let mut graph = std::mem::take(&mut self.draft_graph);
        graph.prepare(&shape, batch.longest_context(), |graph| self.record_draft(graph, caches, head));
        let result = match is_short {
            true => self.run_short(&graph, &shape, runtime, files, &batch),
            false => self.replay(&graph, graph.nodes(), runtime, files, &batch),
        };
        self.draft_graph = graph;
        result?;
        self.read_head(runtime.devices, head)
    }

    fn mtp_layers(&self) -> std::ops::Range<usize> {
        self.main_layers..self.blueprint.layers.len()
    }

    /// Makes sure that the MTP block, if it is loaded, has a hidden state from before each run.
    pub(super) fn note_mtp_runs(
        &self,
        devices: &mut Devices,
        caches: &mut Caches,
        runs: &[Run],
    ) -> Result<()> {
        let Some(mtp) = &self.mtp else { return Ok(()) };
        for run in runs {
            let has_previous = caches.note_hidden_states(run, mtp.history(caches).length);
            if has_previous || run.position == 0 {
                continue;
            }
            // The run follows a reused prompt, whose hidden states were not saved with it. Zeros stand in for them.
            let zeros = mtp.residual(1);
            let backend = devices.backend(mtp.device);
            backend.clear(zeros)?;
            let previous = [Run { position: run.position - 1, tokens: 1, ..*run }];
            backend.run(
                &[mtp.save_hidden_states(caches, zeros)],
                &Batch { runs: &previous, ..Batch::default() },
            );
        }
        Ok(())
    }

    /// Gives the MTP block, if it is loaded, the batch's embeddings.
    pub(super) fn write_mtp_embeddings(
        &self,
        devices: &mut Devices,
        files: &Files,
        tokens: &[u32],
    ) -> Result<()> {
        let Some(mtp) = &self.mtp else { return Ok(()) };
        let embedding = mtp.embedding.as_ref().unwrap_or(&self.blueprint.embedding);
        let embedded = mtp.embeddings(tokens.len());
        embedding.look_up(&mut devices.cpu, files, tokens, embedded)?;
        devices.copy(embedded.region(), Device::Cpu, mtp.device)
    }

    pub(super) fn record_draft(&self, graph: &mut Graph, caches: &Caches, head: Head) {
        let Some(mtp) = &self.mtp else { return };
        let tokens = head.rows;
        let layers = self.mtp_layers();
        graph.set_device(mtp.device);
        // Each run is one token, so all hidden states come from the history, and these rows are not read.
        let streams = mtp.record_input(graph, caches, mtp.residual(tokens));
        self.record_layers(graph, caches, layers.clone(), streams, self.narrowing(layers, tokens));
        graph.move_to(mtp.device, streams);
        let normed = self.layer_input.take(tokens);
        mtp.record_output(graph, caches, streams, normed);
        graph.move_to(self.head_device(), normed);
        self.project_head(graph, mtp.output.unwrap_or(self.output_matrix()), head);
    }

    /// Adds the pass that the model has just made to the MTP block's KV cache. The graph is on the head's device.
    pub(super) fn record_mtp_update(&self, graph: &mut Graph, caches: &Caches, shape: &Shape) {
        let Some(mtp) = &self.mtp else { return };
        let residual = self.residual.take(shape.tokens);
        let mut hidden = self.streams.take(shape.tokens);
        if !mtp.takes_streams {
            hidden = self.layer_input.take(shape.tokens);
            normalize(graph, residual, self.head_norm, hidden);
        }
        graph.move_to(mtp.device, hidden);
        let streams = mtp.record_input(graph, caches, hidden);
        graph.emit(mtp.save_hidden_states(caches, hidden));

        // The layers after the last cache are needed only in warmup, for their experts.
        let mut layers = self.mtp_layers();
        if !shape.is_warmup {
            layers.end = self.last_layer_with_cache(layers.clone()).map_or(layers.start, |last| last + 1);
        }
        self.record_layers(graph, caches, layers.clone(), streams, self.narrowing(layers, 1));

        // The block's hyper-connections have gathered into the rows that the model's head reads.
        if let Some(connection) = self.head_connection.as_ref().filter(|_| mtp.has_several_streams()) {
            graph.set_device(self.head_device());
            connection.gather(graph, hidden, residual);
        }
    }
}
