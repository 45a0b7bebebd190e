//! The token embedding. It is read from the file a row at a time, so it takes no room however large it is. BERT adds
//! small tables of positions and of token types to it, which are kept in memory.

use crate::backend::cpu::Cpu;
use crate::backend::{HostAccess, Rows, Unary};
use crate::error::Result;
use crate::gguf::{Extent, Tensor};
use crate::ledger::Item;
use crate::model::{Loader, Pass};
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
    /// A row for each position, or none.
    positions: Vec<f32>,
    /// A row for each token type, or none.
    token_types: Vec<f32>,
}

impl Embedding {
    pub fn load(loader: &mut Loader, name: &str) -> Result<Self> {
        Self::of_width(loader, name, loader.width)
    }

    /// A table whose rows are not as wide as the residual stream.
    pub fn of_width(loader: &mut Loader, name: &str, width: usize) -> Result<Self> {
        let vocabulary = loader.rows_of(name, width)?;
        let Tensor { kind, extent, .. } = *loader.tensor(&format!("{name}.weight"), &[Some(width), None])?;
        Ok(Self {
            kind,
            extent,
            width,
            vocabulary,
            scale: 1.0,
            positions: Vec::new(),
            token_types: Vec::new(),
        })
    }

    pub fn load_positions(&mut self, loader: &mut Loader) -> Result<()> {
        self.positions = load_table(loader, "position_embd")?;
        Ok(())
    }

    /// Loads the table of token types, if the model has one.
    pub fn load_token_types(&mut self, loader: &mut Loader) -> Result<()> {
        if loader.has("token_types.weight") {
            self.token_types = load_table(loader, "token_types")?;
        }
        Ok(())
    }

    /// Fills `output` on the CPU with a row for each token. The tokens must be in the vocabulary.
    pub fn look_up(&self, cpu: &mut Cpu, files: &Files, tokens: &[u32], output: Rows) -> Result<()> {
        let kernels = cpu.kernels();
        cpu.write(output, |rows| {
            self.read_rows(files, tokens, rows)?;
            if self.scale != 1.0 {
                kernels.unary(Unary::Scale(self.scale), rows);
            }
            Ok(())
        })
    }

    /// Reads the tokens' rows, without the scale.
    pub fn read_rows(&self, files: &Files, tokens: &[u32], rows: &mut [f32]) -> Result<()> {
        if tokens.len() > 1 {
            // Rows that are not cached then arrive together, and not one seek after another.
            for &token in tokens {
                files.read_ahead(self.row_of(token));
            }
        }
        let mut buffer = [0; CHUNK * size_of::<f32>()];
        for (&token, row) in tokens.iter().zip(rows.chunks_exact_mut(self.width)) {
            self.read_row(files, token, row, &mut buffer)?;
        }
        Ok(())
    }

    /// Adds the rows of each token's position and type to `output` on the CPU, if the model has such tables. The runs
    /// must lie within the table of positions.
    pub fn add_positions_and_types(&self, cpu: &mut Cpu, pass: &Pass, output: Rows) -> Result<()> {
        if self.positions.is_empty() && self.token_types.is_empty() {
            return Ok(());
        }
        let kernels = cpu.kernels();
        let width = self.width;
        // A model with one token type uses it for both texts of a pair.
        let last_type = (self.token_types.len() / width).saturating_sub(1);
        cpu.write(output, |rows| {
            let mut rows = rows.chunks_exact_mut(width);
            for (index, run) in pass.runs.iter().enumerate() {
                let second_start = pass.second_text_starts.get(index).copied().unwrap_or(usize::MAX);
                for (position, row) in (run.position..run.end()).zip(&mut rows) {
                    let token_type = usize::from(position >= second_start).min(last_type);
                    for (table, entry) in [(&self.token_types, token_type), (&self.positions, position)] {
                        if !table.is_empty() {
                            kernels.add_scaled(row, &table[entry * width..][..width], 1.0);
                        }
                    }
                }
            }
            Ok(())
        })
    }

    fn row_of(&self, token: u32) -> Extent {
        let row_bytes = self.kind.bytes_for(self.width) as u64;
        self.extent.part(u64::from(token) * row_bytes, row_bytes)
    }

    fn read_row(&self, files: &Files, token: u32, row: &mut [f32], buffer: &mut [u8]) -> Result<()> {
        for (index, values) in row.chunks_mut(CHUNK).enumerate() {
            let start = self.kind.bytes_for(index * CHUNK);
            let bytes = &mut buffer[..self.kind.bytes_for(values.len())];
            files.gguf.read(self.row_of(token).part(start as u64, bytes.len() as u64), bytes)?;
            self.kind.dequantize(bytes, values);
        }
        Ok(())
    }
}

/// All rows of `name.weight`, as floats on the host.
fn load_table(loader: &mut Loader, name: &str) -> Result<Vec<f32>> {
    let shape = [loader.width, loader.rows_of(name, loader.width)?];
    loader.ledger.count(Item::DenseWeights, (shape[0] * shape[1] * size_of::<f32>()) as u64);
    loader.floats(&format!("{name}.weight"), &shape)
}
