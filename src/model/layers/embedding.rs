//! The token embedding. It is read from the file a row at a time, so it takes no room however large it is.

use crate::backend::{Backend, Rows};
use crate::error::Result;
use crate::gguf::{Extent, Tensor};
use crate::model::Loader;
use crate::storage::Files;
use preheat_quant::TensorType;

/// Values in one read: whole blocks of any type, and a whole row of all but the widest models.
const CHUNK: usize = 4096;

pub struct Embedding {
    kind: TensorType,
    pub extent: Extent,
    pub width: usize,
    pub vocabulary: usize,
    pub scale: f32,
}

impl Embedding {
    pub fn load(loader: &mut Loader, name: &str) -> Result<Self> {
        let width = loader.width;
        let vocabulary = loader.rows_of(name, width)?;
        let Tensor { kind, extent, .. } = *loader.tensor(&format!("{name}.weight"), &[Some(width), None])?;
        Ok(Self { kind, extent, width, vocabulary, scale: 1.0 })
    }

    /// Fills the first rows of `output`. The tokens must be in the vocabulary.
    pub fn look_up(
        &self,
        backend: &mut dyn Backend,
        files: &Files,
        tokens: &[u32],
        output: Rows,
    ) -> Result<()> {
        let row_bytes = self.kind.bytes_for(self.width) as u64;
        let row_of = |token: u32| self.extent.part(u64::from(token) * row_bytes, row_bytes);
        if tokens.len() > 1 {
            // Rows that are not cached then arrive together, and not one seek after another.
            tokens.iter().for_each(|&token| files.read_ahead(row_of(token)));
        }
        let mut buffer = [0; CHUNK * size_of::<f32>()];
        backend.write(output.take(tokens.len()), &mut |rows| {
            for (&token, row) in tokens.iter().zip(rows.chunks_exact_mut(self.width)) {
                for (index, values) in row.chunks_mut(CHUNK).enumerate() {
                    let bytes = &mut buffer[..self.kind.bytes_for(values.len())];
                    files.gguf.read(
                        row_of(token).part(self.kind.bytes_for(index * CHUNK) as u64, bytes.len() as u64),
                        bytes,
                    )?;
                    self.kind.dequantize(bytes, values);
                    values.iter_mut().for_each(|value| *value *= self.scale);
                }
            }
            Ok(())
        })
    }
}
