//! The n-gram embedding layer, which GGUF calls `ple`.
//!
//! Hashes of the last few tokens name rows of a huge table. The rows give a key for each residual stream, and one
//! value. The value is added to each stream, gated by how well that stream matches its key, and is added again after
//! a short causal convolution.

use preheat_quant::TensorType;

use super::hyper_connections::StreamNorm;
use super::{Graph, Layer, Step};
use crate::backend::cpu::Cpu;
use crate::backend::{
    Batch, Binary, Buffer, Device, Emit, MatrixShape, Need, Op, Projection, Rows, SequenceOp, Shift, Unary,
    Vector,
};
use crate::error::Result;
use crate::gguf::Tensor;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::{Caches, Loader};
use crate::storage::{Files, RowReader};

const TABLE: &str = "per_layer_token_embd.weight";
const MAX_NGRAM_SIZE: usize = 16;

struct Hashes {
    /// One for the token itself, and one for each token before it in the longest n-gram.
    multipliers: Vec<u64>,
    /// Each head's first row in the table, and its number of rows. The heads of bigrams come first, then those of
    /// trigrams.
    heads: Vec<(u64, u64)>,
    /// An n-gram does not reach past this token, which also pads one that is cut short.
    end_token: u32,
}

impl Hashes {
    fn read(loader: &Loader, table_rows: u64) -> Result<Self> {
        let keys = &loader.keys;
        let ngram_size = keys.size("ple.ngram_size", None)?;
        let heads_per_ngram = keys.size("ple.heads_per_ngram", None)?;
        if !(2..=MAX_NGRAM_SIZE).contains(&ngram_size) {
            return keys.refuse("ple.ngram_size", format_args!("must be from 2 to {MAX_NGRAM_SIZE}"));
        }
        let list = |key: &str, count: usize| match keys.required::<Vec<usize>>(key)? {
            list if list.len() < count => keys.refuse(key, format_args!("has fewer than {count} entries")),
            list => Ok(list[..count].iter().map(|&entry| entry as u64).collect::<Vec<_>>()),
        };
        let head_count = (ngram_size - 1) * heads_per_ngram;
        let offsets = list("ple.head_offsets", head_count)?;
        let sizes = list("ple.head_vocab_sizes", head_count)?;
        let heads: Vec<_> = offsets.into_iter().zip(sizes).collect();
        if heads.iter().any(|&(first, rows)| rows == 0 || first.saturating_add(rows) > table_rows) {
            let why = format_args!("must lie within the {table_rows} rows of {TABLE}");
            return keys.refuse("ple.head_vocab_sizes", why);
        }
        let multipliers = list("ple.layer_multipliers", ngram_size)?;
        Ok(Self { multipliers, heads, end_token: keys.required("ple.eos_token_id")? })
    }

    fn ngram_size(&self) -> usize {
        self.multipliers.len()
    }

    /// The table's row for each head. `earlier` gives the tokens before `token`, the nearest first.
    fn rows(&self, token: u32, earlier: impl Iterator<Item = u32>) -> impl Iterator<Item = u64> {
        let earlier = earlier.take_while(|&token| token != self.end_token);
        let ngram = [token].into_iter().chain(earlier).chain(std::iter::repeat(self.end_token));
        let hashes = ngram.zip(&self.multipliers).scan(0, |hash, (token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        // The first hash is that of the token alone, which has no heads.
        let heads_by_size = self.heads.chunks(self.heads.len() / (self.ngram_size() - 1));
        let hashes = hashes.skip(1).zip(heads_by_size);
        hashes.flat_map(|(hash, heads)| heads.iter().map(move |(first, rows)| first + hash % rows))
    }
}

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
    conv_norm: StreamNorm,
    /// A row of ones, which adds up the products of a stream with its key.
    dot_product: Projection,
    normed: Rows,
    /// The convolution's weights for each tap, the oldest first, and its inputs from earlier batches.
    conv_weights: Vec<Vector>,
    conv_history: CacheId,
    conv_term: Rows,
    convolved: Rows,
}

impl Ngrams {
    pub fn load(loader: &mut Loader, block: usize, streams: usize) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.ple_{part}");
        let width = loader.width;
        let tokens = loader.batch;
        let streams_width = streams * width;
        let row_width = loader.keys.size("embedding_length_per_layer_input", None)?;
        let rows = loader.files.gguf.tensor(TABLE).and_then(|table| table.shape.get(1).copied()).unwrap_or(1);
        let Tensor { kind, extent, .. } = *loader.tensor(TABLE, &[Some(row_width), Some(rows as usize)])?;
        let hashes = Hashes::read(loader, rows)?;
        let embedded_width = hashes.heads.len() * row_width;
        loader.backend().reserve(Need::Transfer { words: tokens * embedded_width });

        let taps = loader.keys.size("ple.conv_kernel", None)?;
        let by_channel = loader.floats(&name("conv1d.weight"), &[taps, streams_width])?;
        let tap_weights = |tap| by_channel.iter().skip(tap).step_by(taps).copied().collect();
        let conv_weights = (0..taps).map(|tap| loader.vector_of(streams_width, tap_weights(tap))).collect();

        let shape = MatrixShape { kind: TensorType::F32, width, rows: 1 };
        let dot_product = Projection {
            matrix: loader.derived_matrix(&name("key.weight"), shape, 1f32.to_le_bytes().repeat(width)),
            scale: (width as f32).sqrt().recip(),
            bias: None,
            output: loader.scratch(Buffer::Key, streams).split(1),
        };
        loader.backend().reserve(Need::Projection { matrix: shape, tokens: tokens * streams });

        let token_ring =
            CacheKind::History { width: 1, length: loader.history_length(hashes.ngram_size() - 1) };
        let conv_span = (taps - 1) * hashes.ngram_size();
        let conv_ring = CacheKind::History { width: streams_width, length: loader.history_length(conv_span) };
        Ok(Self {
            key_norm: StreamNorm::load(loader, &name("norm_key"), streams)?,
            query_norm: StreamNorm::load(loader, &name("norm_query"), streams)?,
            conv_norm: StreamNorm::load(loader, &name("norm_conv"), streams)?,
            table: RowReader::new(kind, row_width, extent, tokens * hashes.heads.len(), loader.ledger)?,
            token_history: loader.request_cache_on(Device::Cpu, token_ring),
            embedded: loader.scratch(Buffer::Gate, embedded_width),
            key: loader.projection(&name("key"), embedded_width, streams_width, Buffer::Query)?,
            value: loader.projection(&name("value"), embedded_width, width, Buffer::Value)?,
            dot_product,
            normed: loader.scratch(Buffer::NormedStreams, streams_width),
            conv_weights,
            conv_history: loader.request_cache(conv_ring),
            conv_term: loader.scratch(Buffer::JoinedValues, streams_width),
            convolved: loader.scratch(Buffer::Convolved, streams_width),
            hashes,
        })
    }

    /// Records the causal convolution of `input`, and returns its output. It is dilated by the size of an n-gram.
    fn convolve(&self, graph: &mut Graph, caches: &Caches, input: Rows) -> Rows {
        let history = caches.history(self.conv_history);
        let sums = self.convolved.take(input.count);
        let term = self.conv_term.take(input.count);
        for (age, &weights) in self.conv_weights.iter().rev().enumerate() {
            if age == 0 {
                graph.copy(input.whole(), sums.whole());
                graph.multiply_by_vector(sums, weights);
            } else {
                let distance = age * self.hashes.ngram_size();
                graph.emit(Op::Sequence(SequenceOp::Shift(Shift { input, history, distance, output: term })));
                graph.multiply_by_vector(term, weights);
                graph.add_scaled(sums, term, 1.0);
            }
        }
        graph.emit(Op::Sequence(SequenceOp::AppendHistory { rows: input, history }));
        sums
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

        self.conv_norm.apply(graph, gated, normed);
        let convolved = self.convolve(graph, step.caches, normed);
        graph.unary(Unary::Silu, convolved);
        graph.add_scaled(streams, convolved, 1.0);
    }
}
