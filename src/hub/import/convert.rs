//! Streams a checkpoint's tensors into a GGUF, rearranged and quantized on all cores.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;

use half::f16;
use rayon::prelude::*;

use super::checkpoint::{Checkpoint, Stored};
use crate::error::{IoContext, Result, fail};
use crate::gguf::{Metadata, TensorSpec, Writer};
use crate::hub::disk;
use preheat_quant::{TensorType, quantize_q8_0};

/// What one thread converts at a time. With `PIECES_PER_THREAD`, it bounds memory to a few MiB a thread.
const PIECE_WEIGHTS: u64 = 1 << 17;
const PIECES_PER_THREAD: usize = 8;

/// Which row of the source each row of the output is.
#[derive(Clone, Copy)]
pub enum Rows {
    /// The same one.
    All,
    /// transformers rotates value `i` of a head with value `i + head_width / 2`; a GGUF has them adjacent.
    RotaryPairs { head_width: u64 },
    /// Each matrix is two of `rows` rows stacked, and this is the first (0) or the second (1).
    Half { index: u64, rows: u64 },
}

impl Rows {
    fn source(self, row: u64) -> u64 {
        match self {
            Self::All => row,
            Self::RotaryPairs { head_width } => {
                let within = row % head_width;
                row - within + within / 2 + within % 2 * (head_width / 2)
            }
            Self::Half { index, rows } => (row / rows * 2 + index) * rows + row % rows,
        }
    }
}

/// One tensor of the output, and how it is made.
pub struct Conversion {
    output: TensorSpec,
    source: String,
    source_shape: Vec<u64>,
    rows: Rows,
}

impl Conversion {
    /// `NAME.weight` from all of `source`: Q8_0, or F16 if its rows are no whole number of blocks.
    pub fn new(name: &str, source: &str, source_shape: &[u64]) -> Self {
        let shape: Vec<_> = source_shape.iter().rev().copied().collect();
        let has_whole_blocks = shape[0].is_multiple_of(TensorType::Q8_0.block().0 as u64);
        let kind = if has_whole_blocks { TensorType::Q8_0 } else { TensorType::F16 };
        let output = TensorSpec { name: format!("{name}.weight"), kind, shape };
        Self { output, source: source.into(), source_shape: source_shape.into(), rows: Rows::All }
    }

    /// The same in F32.
    pub fn unquantized(mut self) -> Self {
        self.output.kind = TensorType::F32;
        self
    }

    /// The same from these rows.
    pub fn taking(mut self, rows: Rows) -> Self {
        if let Rows::Half { rows, .. } = rows {
            self.output.shape[1] = rows;
        }
        Self { rows, ..self }
    }

    fn row_count(&self) -> u64 {
        self.output.shape[1..].iter().product()
    }

    /// The output's rows, in runs of about [`PIECE_WEIGHTS`].
    fn pieces(&self) -> impl Iterator<Item = Range<u64>> {
        let (rows, step) = (self.row_count(), PIECE_WEIGHTS.div_ceil(self.output.shape[0]));
        (0..rows).step_by(step as usize).map(move |start| start..rows.min(start + step))
    }

    fn encode(&self, source: &Stored, rows: Range<u64>) -> Result<Vec<u8>> {
        let values = source.read_rows(&Vec::from_iter(rows.map(|row| self.rows.source(row))))?;
        // No trained weight comes near this, and quantizing would turn a NaN into a plausible zero.
        let limit = f16::MAX.to_f32();
        if let Some(value) = values.iter().find(|value| !(-limit..=limit).contains(*value)) {
            fail!(Model, "the tensor {} holds the impossible weight {value}", self.source);
        }
        let mut bytes = Vec::with_capacity(self.output.kind.bytes_for(values.len()));
        match self.output.kind {
            TensorType::Q8_0 => quantize_q8_0(&values, &mut bytes),
            TensorType::F16 => {
                bytes.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()))
            }
            _ => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        }
        Ok(bytes)
    }
}

/// The size of these tensors in the output.
pub fn output_bytes(tensors: &[Conversion]) -> u64 {
    let bytes = |tensor: &Conversion| {
        tensor.output.kind.bytes_for(tensor.output.shape[0] as usize) as u64 * tensor.row_count()
    };
    tensors.iter().map(bytes).fold(0, u64::saturating_add)
}

/// Writes the whole GGUF to `file`, which is at `path`, and reports the bytes done and their total.
pub fn write(
    checkpoint: &Checkpoint,
    tensors: &[Conversion],
    metadata: &Metadata,
    (file, path): (&File, &Path),
    report: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let sources = find_sources(checkpoint, tensors)?;
    let action = || disk::writing(path);
    let specs: Vec<_> = tensors.iter().map(|tensor| tensor.output.clone()).collect();
    let mut writer = Writer::new(BufWriter::new(file), metadata, &specs).doing(action)?;

    let (mut done_bytes, total_bytes) = (0, output_bytes(tensors));
    let mut pieces = (tensors.iter().zip(sources))
        .flat_map(|(tensor, source)| tensor.pieces().map(move |rows| (tensor, source, rows)));
    loop {
        report(done_bytes, total_bytes);
        let batch: Vec<_> = pieces.by_ref().take(rayon::current_num_threads() * PIECES_PER_THREAD).collect();
        if batch.is_empty() {
            return writer.finish().map(drop).doing(action);
        }
        let encoded = batch.into_par_iter().map(|(tensor, source, rows)| tensor.encode(source, rows));
        for bytes in encoded.collect::<Result<Vec<_>>>()? {
            writer.write(&bytes).doing(action)?;
            done_bytes += bytes.len() as u64;
        }
    }
}

/// Each tensor's source. The checkpoint must hold exactly these, in the shapes that the settings imply.
fn find_sources<'a>(checkpoint: &'a Checkpoint, tensors: &[Conversion]) -> Result<Vec<&'a Stored>> {
    let used: HashSet<_> = tensors.iter().map(|tensor| tensor.source.as_str()).collect();
    // Old versions of transformers saved the rotary frequencies, which follow from the settings.
    let is_dropped = |name: &&str| !used.contains(name) && !name.ends_with(".rotary_emb.inv_freq");
    if let Some(name) = checkpoint.names().find(is_dropped) {
        fail!(Model, "the architecture has no place for the tensor {name:?}");
    }
    let find = |Conversion { source: name, source_shape: expected, .. }: &Conversion| {
        let source = checkpoint.require(name)?;
        if source.shape != *expected {
            fail!(
                Model,
                "the tensor {name} has the shape {:?}, but config.json implies {expected:?}",
                source.shape
            );
        }
        Ok(source)
    };
    tensors.iter().map(find).collect()
}
