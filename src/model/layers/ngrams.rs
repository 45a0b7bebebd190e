//! The n-gram layer. Hashes of the last few tokens name rows of a huge table. What those give is let into each
//! stream as far as it agrees with it, and again through a short convolution.

use std::cell::RefCell;

use super::streams::StreamNorm;
use super::{Batch, Layer, Linear, Pass, Piece, Projector, Recent, Step};
use crate::backend::{Backend, Binary, Device, Map, MatrixShape, Need, Rows, Vector};
use crate::error::Result;
use crate::gguf::Tensor;
use crate::model::Loader;
use crate::model::memory::Memory;
use crate::storage::RowReader;
use preheat_quant::TensorType;

const TABLE: &str = "per_layer_token_embd.weight";
const MAX_TOKENS: usize = 16;

struct Hashes {
    /// For the token itself, and for each before it.
    multipliers: Vec<u64>,
    /// Each head's first row, and its count of them. The heads of pairs come first, then those of triples.
    heads: Vec<(u64, u64)>,
    /// It hides all before it, and stands for what is hidden.
    end_token: u32,
}

impl Hashes {
    fn read(loader: &Loader, table_rows: u64) -> Result<Self> {
        let keys = &loader.keys;
        let (length, per_length) =
            (keys.size("ple.ngram_size", None)?, keys.size("ple.heads_per_ngram", None)?);
        if !(2..=MAX_TOKENS).contains(&length) {
            return keys.refuse("ple.ngram_size", format_args!("must be from 2 to {MAX_TOKENS}"));
        }
        let list = |key: &str, count: usize| match keys.required::<Vec<usize>>(key)? {
            list if list.len() < count => keys.refuse(key, format_args!("has fewer than {count} entries")),
            list => Ok(list[..count].iter().map(|&entry| entry as u64).collect::<Vec<_>>()),
        };
        let count = (length - 1) * per_length;
        let heads: Vec<_> =
            list("ple.head_offsets", count)?.into_iter().zip(list("ple.head_vocab_sizes", count)?).collect();
        if heads.iter().any(|&(first, rows)| rows == 0 || first.saturating_add(rows) > table_rows) {
            return keys.refuse(
                "ple.head_vocab_sizes",
                format_args!("must lie within the {table_rows} rows of {TABLE}"),
            );
        }
        Ok(Self {
            multipliers: list("ple.layer_multipliers", length)?,
            heads,
            end_token: keys.required("ple.eos_token_id")?,
        })
    }

    /// The row of each head for the last of `tokens`.
    fn rows<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = u64> + 'a {
        let (last, before) = tokens.split_last().expect("there is a token");
        let before = before.iter().rev().copied().take_while(|&token| token != self.end_token);
        let seen = [*last].into_iter().chain(before).chain(std::iter::repeat(self.end_token));
        let hashes = seen.zip(&self.multipliers).scan(0, |hash, (token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        let heads = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        hashes
            .skip(1)
            .zip(heads)
            .flat_map(|(hash, heads)| heads.iter().map(move |(first, rows)| first + hash % rows))
    }
}

pub struct Ngrams {
    hashes: Hashes,
    table: RefCell<RowReader>,
    /// On the CPU: the last tokens, and room for those with a run's. Each is the bits of a float.
    recent_tokens: Recent,
    tokens: Rows,
    embedded: Rows,
    /// A key for each stream, and one value.
    inputs: [Projector; 2],
    /// Of the keys, of the streams, and of what is let in.
    norms: [StreamNorm; 3],
    /// Adds up a stream's products.
    agreement: Projector,
    spare: Rows,
    /// The oldest first.
    taps: Vec<Vector>,
    recent: Recent,
    joined: Rows,
    convolved: Rows,
}

impl Ngrams {
    pub fn load(loader: &mut Loader, block: usize, streams: usize) -> Result<Self> {
        let (width, device, name) =
            (loader.width, loader.device(), |part: &str| format!("blk.{block}.ple_{part}"));
        let row_width = loader.keys.size("embedding_length_per_layer_input", None)?;
        let rows = loader.files.gguf.tensor(TABLE).and_then(|table| table.shape.get(1).copied()).unwrap_or(1);
        let Tensor { kind, extent, .. } = *loader.tensor(TABLE, &[Some(row_width), Some(rows as usize)])?;
        let (hashes, taps) = (Hashes::read(loader, rows)?, loader.keys.size("ple.conv_kernel", None)?);
        let (length, wide, embedded) =
            (hashes.multipliers.len(), streams * width, hashes.heads.len() * row_width);
        let by_channel = loader.floats(&name("conv1d.weight"), &[taps, wide])?;
        let span = (taps - 1) * length;

        let shape = MatrixShape { kind: TensorType::F32, width, rows: 1 };
        let matrix = loader.made_matrix(&name("key.weight"), shape, 1f32.to_le_bytes().repeat(width));
        let tokens = loader.batch;
        loader.backend().reserve(Need::Projection { matrix: shape, tokens: tokens * streams });
        loader.backend().reserve(Need::Transfer { floats: tokens * embedded });
        let mut norm = |part| StreamNorm::load(loader, &name(part), streams);
        Ok(Self {
            norms: [norm("norm_key")?, norm("norm_query")?, norm("norm_conv")?],
            table: RefCell::new(RowReader::new(
                kind,
                row_width,
                extent,
                tokens * hashes.heads.len(),
                loader.ledger,
            )?),
            recent_tokens: Recent::new(loader, Device::Cpu, Memory::Floats, 1, length - 1),
            tokens: loader.devices.scratch(&[Device::Cpu], "tokens", length - 1 + tokens, 1),
            embedded: loader.scratch("ungated", embedded),
            inputs: [
                loader.projector(&name("key"), embedded, wide, "q")?,
                loader.projector(&name("value"), embedded, width, "v")?,
            ],
            agreement: Projector {
                linear: Linear { matrix, bias: None, scale: (width as f32).sqrt().recip() },
                rows: loader.scratch("k", streams).split(1),
            },
            spare: loader.scratch("normed streams", wide),
            taps: (0..taps)
                .map(|tap| {
                    loader.vector_of(wide, by_channel.iter().skip(tap).step_by(taps).copied().collect())
                })
                .collect(),
            recent: Recent::new(loader, device, Memory::Floats, wide, span),
            joined: loader.devices.scratch(&[device], "joined values", span + tokens, wide),
            convolved: loader.scratch("convolved", wide),
            hashes,
        })
    }

    /// Fills `convolved` for one run. Its taps lie as far apart as an n-gram is long.
    fn convolve(&self, backend: &mut dyn Backend, step: Step, Piece { run, rows, .. }: Piece) {
        let (caches, stride) = (step.batch.caches, self.hashes.multipliers.len());
        let (own, sums) = (self.spare.slice(rows.clone()), self.convolved.slice(rows));
        let earlier = run.position.min((self.taps.len() - 1) * stride);
        self.recent.join(backend, caches, run, own, self.joined.take(earlier + own.count));
        self.recent.keep(backend, caches, run.sequence, run.position, own);
        for (back, &tap) in (0..earlier + own.count).step_by(stride).zip(self.taps.iter().rev()) {
            // The tokens for which this tap lies before the sequence get nothing from it.
            let skipped = back.saturating_sub(earlier);
            let source = self.joined.slice(earlier + skipped - back..earlier + own.count - back);
            let term = if back == 0 { sums } else { own.slice(skipped..own.count) };
            backend.binary(Binary::Copy, source.whole(), term.whole());
            backend.map(Map::Weigh(tap), term);
            if back > 0 {
                backend.add_scaled(sums.slice(skipped..sums.count), term, 1.0);
            }
        }
    }
}

impl Layer for Ngrams {
    fn foresee(&self, pass: &mut Pass, Batch { files, caches, mut tokens }: Batch) -> Result<()> {
        let (cpu, mut table) = (&mut pass.devices.cpu, self.table.borrow_mut());
        table.clear(files);
        for run in pass.runs {
            let earlier = run.position.min(self.hashes.multipliers.len() - 1);
            let (joined, own) =
                (self.tokens.take(earlier + run.tokens), tokens.split_off(..run.tokens).unwrap_or_default());
            self.recent_tokens.recall(
                cpu,
                caches,
                run.sequence,
                run.position - earlier,
                joined.take(earlier),
            );
            cpu.set(joined.slice(earlier..joined.count), bytemuck::cast_slice(own))?;
            self.recent_tokens.keep(
                cpu,
                caches,
                run.sequence,
                run.position,
                joined.slice(earlier..joined.count),
            );
            let seen: &[u32] = bytemuck::cast_slice(cpu.read(joined)?);
            (earlier..seen.len())
                .flat_map(|last| self.hashes.rows(&seen[..=last]))
                .for_each(|row| table.want(files, row));
        }
        Ok(())
    }

    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (backend, streams, tokens) =
            (pass.devices.backend(step.device), step.residual, step.residual.count);
        let (embedded, spare, inputs) =
            (self.embedded.take(tokens), self.spare.take(tokens), self.inputs.map(|input| input.of(tokens)));
        backend.write(embedded, &mut |cells| self.table.borrow_mut().read(step.batch.files, cells))?;
        backend.project(embedded, &inputs);
        let [keys, value] = inputs.map(|input| input.output);
        self.norms[0].apply(backend, keys, keys);
        self.norms[1].apply(backend, streams, spare);
        backend.binary(Binary::Multiply, keys.whole(), spare.whole());
        let products = spare.split(value.width);
        let agreement = self.agreement.of(products.count);
        backend.project(products, &[agreement]);
        backend.map(Map::SignedRoot, agreement.output);

        let admitted = keys;
        for start in (0..admitted.width).step_by(value.width) {
            backend.binary(Binary::Copy, value.whole(), admitted.columns(start..start + value.width));
        }
        backend.binary(Binary::Sigmoid, agreement.output.whole(), admitted.split(value.width).whole());
        backend.add_scaled(streams, admitted, 1.0);
        self.norms[2].apply(backend, admitted, spare);
        step.pieces(pass.runs, usize::MAX).for_each(|piece| self.convolve(backend, step, piece));
        backend.map(Map::Silu, self.convolved.take(tokens));
        backend.add_scaled(streams, self.convolved.take(tokens), 1.0);
        Ok(())
    }
}
