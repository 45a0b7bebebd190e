//! Gemma's per-layer embeddings. Beside its usual embedding, a token has a short input for each block, which gates a
//! small network at that block's end. Their large table is read from the file a row at a time.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{Embedding, Graph, Layer, Step};
use crate::backend::cpu::Cpu;
use crate::backend::{Batch, Binary, Buffer, Emit, Need, Norm, Projection, Rows};
use crate::error::{Result, fail};
use crate::ledger::Item;
use crate::model::blueprint::{Blueprint, WiredLayer};
use crate::model::loader::Carried;
use crate::model::{Caches, Loader};
use crate::storage::Files;

const WIDTH_KEY: &str = "embedding_length_per_layer_input";

/// The inputs of all blocks, side by side.
pub struct PerLayerInputs {
    /// The width of one block's input.
    width: usize,
    rows: Rows,
}

impl PerLayerInputs {
    /// If the model has such inputs, adds the layer that makes them. It must be the first.
    pub fn push_source(blueprint: &mut Blueprint, loader: &mut Loader) -> Result<Option<Self>> {
        if loader.keys.optional::<usize>(WIDTH_KEY)?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let width = loader.keys.size(WIDTH_KEY, None)?;
        let all_width = width * loader.blocks()?.len();
        let vocabulary = blueprint.embedding.vocabulary;
        blueprint.push_in_place(loader, 0, |loader| Source::load(loader, width, all_width, vocabulary))?;
        let rows = loader.scratch(Buffer::PerLayerInputs, all_width);
        loader.leave(rows);
        Ok(Some(Self { width, rows }))
    }

    /// Adds the layer that takes a block's input.
    pub fn push_block<'a>(
        &self,
        blueprint: &'a mut Blueprint,
        loader: &mut Loader,
        block: usize,
    ) -> Result<&'a mut WiredLayer> {
        blueprint.push_in_place(loader, block, |loader| {
            let name = |part: &str| format!("blk.{block}.{part}");
            loader.backend().scratch(self.rows.region());
            Ok(Injection {
                inputs: loader.pick_up(self.rows).expect("the first layer has left them"),
                block,
                gate: loader.projection(&name("inp_gate"), loader.width, self.width, Buffer::Gate)?,
                gated: loader.scratch(Buffer::Context, self.width),
                output: loader.output_projection(&name("proj"), self.width)?,
                norm: loader.block_norm(block, "post_norm")?,
            })
        })
    }
}

/// Makes the inputs of all blocks: a normalized projection of the embedding, plus the token's row of the table.
struct Source {
    table: Embedding,
    table_rows: Rows,
    /// The tokens of the present batch.
    tokens: Vec<u32>,
    projection: Projection,
    norm: Norm,
}

impl Source {
    fn load(loader: &mut Loader, width: usize, all_width: usize, vocabulary: usize) -> Result<Self> {
        let mut table = Embedding::of_width(loader, "per_layer_token_embd", all_width)?;
        if table.vocabulary < vocabulary {
            fail!(Model, "per_layer_token_embd has fewer rows than the model has tokens; convert it again");
        }
        // The two parts are each divided by the root of 2.
        table.scale = (width as f32).sqrt() * FRAC_1_SQRT_2;
        let mut weights = loader.floats("per_layer_proj_norm.weight", &[width])?;
        weights.iter_mut().for_each(|weight| *weight *= FRAC_1_SQRT_2);

        let table_rows = loader.scratch(Buffer::PerLayerRows, all_width);
        loader.backend().reserve(Need::Transfer { words: table_rows.length() });
        loader.ledger.count(Item::Bookkeeping, (loader.batch * size_of::<u32>()) as u64);
        let projection =
            loader.projection("per_layer_model_proj", loader.width, all_width, Buffer::PerLayerInputs)?;
        Ok(Self {
            table,
            table_rows,
            tokens: Vec::with_capacity(loader.batch),
            projection: projection.scaled((loader.width as f32).sqrt().recip()),
            norm: loader.norm_with(width, weights)?,
        })
    }
}

impl Layer for Source {
    fn record(&self, graph: &mut Graph, step: Step) {
        let projection = self.projection.take(step.residual.count);
        let table_rows = self.table_rows.take(step.residual.count);
        graph.project(step.residual, &[projection]);
        graph.rms_norm(projection.output, self.norm, projection.output);
        graph.look_up(table_rows);
        graph.add_scaled(projection.output, table_rows, self.table.scale);
    }

    fn prefetch(&mut self, _: &mut Cpu, _: &Files, _: &Caches, batch: &Batch) {
        self.tokens.clear();
        self.tokens.extend(batch.tokens);
    }

    fn look_up(&mut self, files: &Files, values: &mut [f32]) -> Result<()> {
        self.table.read_rows(files, &self.tokens, values)
    }
}

/// Adds `norm(output(gelu(gate(stream)) * input))` to the residual stream.
struct Injection {
    inputs: Carried,
    block: usize,
    gate: Projection,
    gated: Rows,
    output: Projection,
    norm: Norm,
}

impl Layer for Injection {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.residual.count;
        let inputs = self.inputs.fetch(graph, step.first_token + tokens).last(tokens);
        let gate = self.gate.take(tokens);
        let gated = self.gated.take(tokens);
        let start = self.block * gated.width;
        graph.project(step.residual, &[gate]);
        graph.copy(inputs.columns(start..start + gated.width), gated.whole());
        graph.binary(Binary::Gelu, gate.output.whole(), gated.whole());
        graph.project(gated, &[Projection { output: step.output, ..self.output }]);
        graph.rms_norm(step.output, self.norm, step.output);
        graph.add_scaled(step.residual, step.output, 1.0);
    }
}
