//! The token embedding. It is read from the file a row at a time, so it takes no room however large it is.

use crate::backend::{Device, Devices, HostAccess, Rows};
use crate::error::Result;
use crate::gguf::{Extent, Tensor};
use crate::model::Loader;
use crate::storage::Files;
use preheat_quant::TensorType;

/// The values in one read. They are whole blocks of any type, and a whole row of all but the widest models.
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

    /// Fills `output` on `device` with a row for each token. The tokens must be in the vocabulary.
    pub fn look_up(
        &self,
        devices: &mut Devices,
        files: &Files,
        tokens: &[u32],
        output: Rows,
        device: Device,
    ) -> Result<()> {
        if tokens.len() > 1 {
            // Rows that are not cached then arrive together, and not one seek after another.
            for &token in tokens {
                files.read_ahead(self.row_of(token));
            }
        }
        devices.cpu.write(output, |rows| {
            for (&token, row) in tokens.iter().zip(rows.chunks_exact_mut(self.width)) {
                self.read_row(files, token, row)?;
            }
            Ok(())
        })?;
        devices.copy(output.region(), Device::Cpu, device)
    }

    fn row_of(&self, token: u32) -> Extent {
        let row_bytes = self.kind.bytes_for(self.width) as u64;
        self.extent.part(u64::from(token) * row_bytes, row_bytes)
    }

    fn read_row(&self, files: &Files, token: u32, row: &mut [f32]) -> Result<()> {
        let mut buffer = [0; CHUNK * size_of::<f32>()];
        for (index, values) in row.chunks_mut(CHUNK).enumerate() {
            let start = self.kind.bytes_for(index * CHUNK);
            let bytes = &mut buffer[..self.kind.bytes_for(values.len())];
            files.gguf.read(self.row_of(token).part(start as u64, bytes.len() as u64), bytes)?;
            self.kind.dequantize(bytes, values);
            values.iter_mut().for_each(|value| *value *= self.scale);
        }
        Ok(())
    }
}
