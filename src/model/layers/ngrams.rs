//! The n-gram embedding layer, which GGUF calls `ple`, and DeepSeek calls Engram.
//!
//! Hashes of the last few tokens name rows of a huge table. The rows give a key for each residual stream, and one
//! value. The value is added to each stream, gated by how well that stream matches its key, and may be added again
//! after a short causal convolution.

mod hashes;

use preheat_quant::TensorType;

use self::hashes::Hashes;
use super::hyper_connections::StreamNorm;
use super::{Convolution, Graph, Layer, Step};
use crate::backend::cpu::Cpu;
use crate::backend::{Batch, Binary, Buffer, Device, Emit, MatrixShape, Need, Projection, Rows, Unary};
use crate::error::Result;
use crate::gguf::Tensor;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::{Caches, Loader};
use crate::storage::{Files, RowReader};

const TABLE: &str = "per_layer_token_embd.weight";

pub struct Ngrams {
    hashes: Hashes,
    table: RowReader,
    /// On the CPU: each sequence's last token ids.
    token_history: CacheId,
    embedded: Rows,
    key: Projection,
    value: Projection,
    key_norm: StreamNorm,
    query_norm: StreamNorm,
    /// A row of ones, which adds up the products of a stream with its key.
    dot_product: Projection,
    normed: Rows,
    convolution: Option<(StreamNorm, Convolution)>,
}

/// The table's tensor, and its numbers of rows and of values in a row.
fn find_table<'a>(loader: &mut Loader<'a>) -> Result<(&'a Tensor, u64, usize)> {
    let row_width = loader.keys.size("embedding_length_per_layer_input", None)?;
    let rows = loader.files.gguf.tensor(TABLE).and_then(|table| table.shape.get(1).copied()).unwrap_or(1);
    Ok((loader.tensor(TABLE, &[Some(row_width), Some(rows as usize)])?, rows, row_width))
}

impl Ngrams {
    pub fn load(loader: &mut Loader, block: usize, streams: usize) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.ple_{part}");
        let width = loader.width;
        let (_, rows, row_width) = find_table(loader)?;
        let hashes = Hashes::within_texts(loader, rows)?;
        let embedded_width = hashes.head_count() * row_width;
        let key = loader.projection(&name("key"), embedded_width, streams * width, Buffer::Query)?;
        let value = loader.projection(&name("value"), embedded_width, width, Buffer::Value)?;
        let key_norm = StreamNorm::load(loader, &name("norm_key"), streams)?;
        let query_norm = StreamNorm::load(loader, &name("norm_query"), streams)?;
        let dilation = hashes.ngram_size();
        let layer = Self::new(loader, hashes, &name("key.weight"), [key, value], [key_norm, query_norm])?;
        let taps = loader.keys.size("ple.conv_kernel", None)?;
        let norm = StreamNorm::load(loader, &name("norm_conv"), streams)?;
        let convolution =
            Convolution::load(loader, &name("conv1d.weight"), [taps, streams * width], dilation)?;
        Ok(Self { convolution: Some((norm, convolution)), ..layer })
    }

    /// The Engram layer with this index among a model's. One matrix makes its keys and its value, the weights of both
    /// its norms are multiplied together, and it has no convolution.
    pub fn load_engram(loader: &mut Loader, block: usize, streams: usize, index: usize) -> Result<Self> {
        let name = format!("blk.{block}.engram_kv");
        let width = loader.width;
        let (_, rows, row_width) = find_table(loader)?;
        let hashes = Hashes::of_engram(loader, rows, index)?;
        let embedded_width = hashes.head_count() * row_width;
        let mut projection = |first: usize, rows: usize, buffer| {
            let output = loader.scratch(buffer, rows);
            loader.part_of_projection(&name, embedded_width, (streams + 1) * width, first, output)
        };
        let key = projection(0, streams * width, Buffer::Query)?;
        let value = projection(streams * width, width, Buffer::Value)?;
        let weights = loader.vector(&format!("blk.{block}.engram_gate.weight"), &[width, streams])?;
        let norms = [StreamNorm::new(loader, None)?, StreamNorm::new(loader, Some(weights))?];
        Self::new(loader, hashes, &format!("{name}.weight"), [key, value], norms)
    }

    fn new(
        loader: &mut Loader,
        hashes: Hashes,
        key_name: &str,
        [key, value]: [Projection; 2],
        [key_norm, query_norm]: [StreamNorm; 2],
    ) -> Result<Self> {
        let width = loader.width;
        let tokens = loader.batch;
        let streams = key.output.width / width;
        let (&Tensor { kind, extent, .. }, _, row_width) = find_table(loader)?;
        let embedded = loader.scratch(Buffer::Gate, key.matrix.shape.width);
        loader.backend().reserve(Need::Transfer { words: embedded.length() });

        let shape = MatrixShape { kind: TensorType::F32, width, rows: 1 };
        let dot_product = Projection {
            matrix: loader.derived_matrix(key_name, shape, 1f32.to_le_bytes().repeat(width)),
            scale: (width as f32).sqrt().recip(),
            bias: None,
            output: loader.scratch(Buffer::Key, streams).split(1),
        };
        loader.backend().reserve(Need::Projection { matrix: shape, tokens: tokens * streams });

        let token_ring =
            CacheKind::History { width: 1, length: loader.history_length(hashes.ngram_size() - 1) };
        Ok(Self {
            table: RowReader::new(kind, row_width, extent, tokens * hashes.head_count(), loader.ledger)?,
            token_history: loader.request_cache_on(Device::Cpu, token_ring),
            normed: loader.scratch(Buffer::NormedStreams, key.output.width),
            convolution: None,
            hashes,
            embedded,
            key,
            value,
            key_norm,
            query_norm,
            dot_product,
        })
    }
}

impl Layer for Ngrams {
    fn prefetch(&mut self, cpu: &mut Cpu, files: &Files, caches: &Caches, batch: &Batch) {
        self.table.clear(files);
        let history = caches.history(self.token_history);
        for (run, rows) in batch.runs_with_rows() {
            let ring = cpu.cache_words(history.cache, run.sequence);
            for (position, &token) in (run.position..).zip(&batch.tokens[rows]) {
                let earlier = (0..position).rev().map(|earlier| ring[earlier % history.length]);
                for row in self.hashes.rows(token, earlier) {
                    self.table.want(files, row);
                }
                ring[position % history.length] = token;
            }
        }
    }

    fn look_up(&mut self, files: &Files, values: &mut [f32]) -> Result<()> {
        self.table.read(files, values)
    }

    fn record(&self, graph: &mut Graph, step: Step) {
        let streams = step.residual;
        let tokens = streams.count;
        let embedded = self.embedded.take(tokens);
        let key = self.key.take(tokens);
        let value = self.value.take(tokens);
        graph.look_up(embedded);
        graph.project(embedded, &[key, value]);

        // Each stream's gate comes from the dot product of the normalized stream with its key.
        let width = value.output.width;
        let normed = self.normed.take(tokens);
        self.key_norm.apply(graph, key.output, key.output);
        self.query_norm.apply(graph, streams, normed);
        graph.binary(Binary::Multiply, key.output.whole(), normed.whole());
        let products = normed.split(width);
        let gates = self.dot_product.take(products.count);
        graph.project(products, &[gates]);
        graph.unary(Unary::SignedRoot, gates.output);

        // The keys are no longer needed, so their rows take a gated copy of the value for each stream.
        let gated = key.output;
        for start in (0..gated.width).step_by(width) {
            graph.copy(value.output.whole(), gated.columns(start..start + width));
        }
        graph.binary(Binary::Sigmoid, gates.output.whole(), gated.split(width).whole());
        graph.add_scaled(streams, gated, 1.0);

        let Some((norm, convolution)) = &self.convolution else { return };
        norm.apply(graph, gated, normed);
        let convolved = convolution.record(graph, step.caches, normed);
        graph.unary(Unary::Silu, convolved);
        graph.add_scaled(streams, convolved, 1.0);
    }
}
