//! Streams a checkpoint's tensors into a GGUF, rearranged and quantized on all cores.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;

use half::{bf16, f16};
use rayon::prelude::*;

use super::checkpoint::Checkpoint;
use crate::error::{IoContext, Result, fail};
use crate::gguf::{Metadata, TensorSpec, Writer};
use crate::hub::disk;
use preheat_quant::{TensorType, quantize_q8_0};

/// How many weights one thread converts at a time. Together with the number of chunks in flight for each thread, this
/// bounds the memory to a few MiB a thread.
const CHUNK_WEIGHTS: u64 = 1 << 17;
const CHUNKS_PER_THREAD: usize = 8;

/// Which row of the source tensor each row of the output tensor is copied from.
#[derive(Clone, Copy)]
pub enum RowMap {
    Identity,
    /// For the query and key projections. In transformers, RoPE rotates element `i` of a head together with element
    /// `i + head_dim / 2`. In this architecture's GGUF the two are adjacent, so each head's halves are interleaved.
    RopePermutation {
        head_dim: u64,
    },
    /// Each expert's source matrix is two matrices of `rows` rows, one above the other. This takes the upper one if
    /// `index` is 0, and the lower one if it is 1.
    FusedHalf {
        index: u64,
        rows: u64,
    },
    /// All rows but the first so many.
    Skip(u64),
    /// Only these two rows.
    Pair([u64; 2]),
}

impl RowMap {
    fn source_row(self, row: u64) -> u64 {
        match self {
            Self::Identity => row,
            Self::Skip(count) => count + row,
            Self::Pair(rows) => rows[row as usize],
            Self::RopePermutation { head_dim } => {
                let in_head = row % head_dim;
                let head_start = row - in_head;
                let half = in_head % 2;
                head_start + half * (head_dim / 2) + in_head / 2
            }
            Self::FusedHalf { index, rows } => {
                let expert = row / rows;
                (2 * expert + index) * rows + row % rows
            }
        }
    }
}

/// Where a tensor's values come from.
enum Source {
    /// The checkpoint's tensor of this name, which must have this shape.
    Checkpoint { name: String, shape: Vec<u64> },
    /// A vector that follows from the settings.
    Values(Vec<f32>),
}

/// One tensor of the output, and how it is made.
pub struct Conversion {
    output: TensorSpec,
    source: Source,
    rows: RowMap,
    /// Whether it is left out if the checkpoint lacks its source.
    is_optional: bool,
}

impl Conversion {
    /// Converts all of `source` to the tensor `NAME.weight`. A vector's type is F32. A matrix's is Q8_0, or F16 if the
    /// length of a row is not a multiple of Q8_0's block size.
    pub fn new(name: &str, source: &str, source_shape: &[u64]) -> Self {
        let shape: Vec<_> = source_shape.iter().rev().copied().collect();
        let has_whole_blocks = shape[0].is_multiple_of(TensorType::Q8_0.block().0 as u64);
        let matrix_kind = if has_whole_blocks { TensorType::Q8_0 } else { TensorType::F16 };
        let kind = if shape.len() == 1 { TensorType::F32 } else { matrix_kind };
        let output = TensorSpec { name: format!("{name}.weight"), kind, shape };
        let source = Source::Checkpoint { name: source.into(), shape: source_shape.into() };
        Self { output, source, rows: RowMap::Identity, is_optional: false }
    }

    /// Writes `values` as the vector `NAME.weight`.
    pub fn of_values(name: &str, values: Vec<f32>) -> Self {
        let shape = vec![values.len() as u64];
        let output = TensorSpec { name: format!("{name}.weight"), kind: TensorType::F32, shape };
        Self { output, source: Source::Values(values), rows: RowMap::Identity, is_optional: false }
    }

    /// Converts `SOURCE.weight` and `SOURCE.bias` to `NAME.weight` and `NAME.bias`.
    pub fn with_bias(name: &str, source: &str, source_shape: &[u64]) -> [Self; 2] {
        let mut bias = Self::new(name, &format!("{source}.bias"), &source_shape[..1]);
        bias.output.name = format!("{name}.bias");
        [Self::new(name, &format!("{source}.weight"), source_shape), bias]
    }

    pub fn optional_if(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// Whether it is written. Without a checkpoint, an optional one is taken to be absent.
    pub fn is_present(&self, checkpoint: Option<&Checkpoint>) -> bool {
        let has_source =
            |checkpoint: &Checkpoint| checkpoint.names().any(|name| Some(name) == self.source_name());
        !self.is_optional || checkpoint.is_some_and(has_source)
    }

    fn source_name(&self) -> Option<&str> {
        match &self.source {
            Source::Checkpoint { name, .. } => Some(name),
            Source::Values(_) => None,
        }
    }

    /// Gives a matrix this type in place of Q8_0, unless it is stored as F32 anyway.
    pub fn set_quant(&mut self, quant: TensorType) {
        if quant != TensorType::Q8_0 && self.output.kind != TensorType::F32 {
            self.output.kind = quant;
        }
    }

    /// Stores the output as F32 instead.
    pub fn unquantized(mut self) -> Self {
        self.output.kind = TensorType::F32;
        self
    }

    /// Takes the source's rows as `rows` says, instead of all of them in order.
    pub fn with_rows(mut self, rows: RowMap) -> Self {
        match rows {
            RowMap::FusedHalf { rows, .. } => self.output.shape[1] = rows,
            RowMap::Skip(count) => self.output.shape[1] -= count,
            RowMap::Pair(rows) => self.output.shape[1] = rows.len() as u64,
            RowMap::Identity | RowMap::RopePermutation { .. } => {}
        }
        Self { rows, ..self }
    }

    fn row_count(&self) -> u64 {
        self.output.shape[1..].iter().product()
    }

    /// Divides the output's rows into ranges that hold about [`CHUNK_WEIGHTS`] weights each.
    fn chunks(&self) -> impl Iterator<Item = Range<u64>> {
        let rows = self.row_count();
        let step = CHUNK_WEIGHTS.div_ceil(self.output.shape[0]);
        (0..rows).step_by(step as usize).map(move |start| start..rows.min(start + step))
    }

    /// The values of these rows of the output.
    fn read(&self, checkpoint: &Checkpoint, rows: Range<u64>) -> Result<Vec<f32>> {
        let name = match &self.source {
            Source::Checkpoint { name, .. } => name,
            Source::Values(values) => return Ok(values.clone()),
        };
        let source_rows = Vec::from_iter(rows.map(|row| self.rows.source_row(row)));
        let values = checkpoint.require(name)?.read_rows(&source_rows)?;
        // A weight beyond F16's range, or a NaN, means a damaged file. It must be caught here, because quantizing
        // would turn a NaN into a plausible zero.
        let limit = f16::MAX.to_f32();
        if let Some(value) = values.iter().find(|value| !(-limit..=limit).contains(*value)) {
            fail!(Model, "the tensor {name} holds the impossible weight {value}");
        }
        Ok(values)
    }

    fn encode(&self, checkpoint: &Checkpoint, rows: Range<u64>) -> Result<Vec<u8>> {
        let values = self.read(checkpoint, rows)?;
        let mut bytes = Vec::with_capacity(self.output.kind.bytes_for(values.len()));
        match self.output.kind {
            TensorType::Q8_0 => quantize_q8_0(&values, &mut bytes),
            TensorType::F16 => {
                bytes.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()))
            }
            TensorType::BF16 => {
                bytes.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()))
            }
            _ => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        }
        Ok(bytes)
    }
}

/// The size of these tensors in the output.
pub fn output_bytes<'a>(tensors: impl IntoIterator<Item = &'a Conversion>) -> u64 {
    let bytes = |tensor: &Conversion| {
        tensor.output.kind.bytes_for(tensor.output.shape[0] as usize) as u64 * tensor.row_count()
    };
    tensors.into_iter().map(bytes).fold(0, u64::saturating_add)
}

/// Writes the whole GGUF to `file`, which is at `path`, and reports the bytes done and their total.
pub fn write(
    checkpoint: &Checkpoint,
    tensors: &[Conversion],
    metadata: &Metadata,
    file: &File,
    path: &Path,
    report: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    check_sources(checkpoint, tensors)?;
    let action = || disk::writing(path);
    let specs: Vec<_> = tensors.iter().map(|tensor| tensor.output.clone()).collect();
    let mut writer = Writer::new(BufWriter::new(file), metadata, &specs).doing(action)?;

    let total_bytes = output_bytes(tensors);
    let mut done_bytes = 0;
    let mut chunks = tensors.iter().flat_map(|tensor| tensor.chunks().map(move |rows| (tensor, rows)));
    loop {
        report(done_bytes, total_bytes);
        let batch: Vec<_> = chunks.by_ref().take(rayon::current_num_threads() * CHUNKS_PER_THREAD).collect();
        if batch.is_empty() {
            writer.finish().doing(action)?;
            return Ok(());
        }
        let encoded = batch.into_par_iter().map(|(tensor, rows)| tensor.encode(checkpoint, rows));
        for bytes in encoded.collect::<Result<Vec<_>>>()? {
            writer.write(&bytes).doing(action)?;
            done_bytes += bytes.len() as u64;
        }
    }
}

/// The checkpoint must hold exactly the sources of these tensors, in the shapes that the settings imply.
fn check_sources(checkpoint: &Checkpoint, tensors: &[Conversion]) -> Result<()> {
    let used: HashSet<_> = tensors.iter().filter_map(Conversion::source_name).collect();
    if let Some(name) = checkpoint.names().find(|name| !used.contains(name)) {
        fail!(Model, "the architecture has no place for the tensor {name:?}");
    }
    for tensor in tensors {
        let Source::Checkpoint { name, shape: expected } = &tensor.source else { continue };
        let source = checkpoint.require(name)?;
        if source.shape != *expected {
            fail!(
                Model,
                "the tensor {name} has the shape {:?}, but config.json implies {expected:?}",
                source.shape
            );
        }
    }
    Ok(())
}
