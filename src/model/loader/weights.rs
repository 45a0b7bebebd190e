//! Turns checked tensors into matrices, norms and vectors on the present stage's device.

use std::ops::Range;

use super::Loader;
use crate::backend::{Backend, Matrix, MatrixShape, Need, Norm, Rows, Vector};
use crate::error::Result;
use crate::gguf::Tensor;
use crate::model::layers::{Linear, Projector};

impl Loader<'_> {
    /// The rows of the matrix `name.weight`.
    pub fn rows_of(&mut self, name: &str, width: usize) -> Result<usize> {
        let tensor = self.tensor(&format!("{name}.weight"), &[Some(width), None])?;
        Ok(tensor.shape.get(1).map_or(1, |&rows| rows as usize))
    }

    /// `name.weight`, and `name.bias` if there is one, for up to `tokens` at a time.
    pub fn linear(&mut self, name: &str, width: usize, rows: usize, tokens: usize) -> Result<Linear> {
        self.part_of_linear(name, width, rows, 0..rows, tokens)
    }

    /// Some of the rows of `name.weight`, which has `rows` in all.
    pub fn matrix(&mut self, name: &str, width: usize, rows: usize, part: Range<usize>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let Tensor { kind, extent, .. } = *self.tensor(&name, &[Some(width), Some(rows)])?;
        let (shape, row_bytes) =
            (MatrixShape { kind, width, rows: part.len() }, kind.bytes_for(width) as u64);
        let extent = extent.part(part.start as u64 * row_bytes, part.len() as u64 * row_bytes);
        Ok(self.note_matrix(name, shape).matrix(shape, extent))
    }

    /// Some of the outputs of a linear layer that has `rows` in all.
    pub fn part_of_linear(
        &mut self,
        name: &str,
        width: usize,
        rows: usize,
        part: Range<usize>,
        tokens: usize,
    ) -> Result<Linear> {
        let matrix = self.matrix(name, width, rows, part.clone())?;
        self.backend().reserve(Need::Projection { matrix: matrix.shape, tokens });
        let bias = format!("{name}.bias");
        let bias = self.has(&bias).then(|| self.floats(&bias, &[rows])).transpose()?;
        let bias = bias.map(|all| self.vector_of(part.len(), all.get(part).unwrap_or_default().to_vec()));
        Ok(Linear { matrix, bias, scale: 1.0 })
    }

    /// A linear layer with the scratch that it fills.
    pub fn projector(
        &mut self,
        name: &str,
        width: usize,
        rows: usize,
        scratch: &'static str,
    ) -> Result<Projector> {
        let rows = self.scratch(scratch, rows);
        self.projector_onto(name, width, rows)
    }

    pub fn projector_onto(&mut self, name: &str, width: usize, rows: Rows) -> Result<Projector> {
        Ok(Projector { linear: self.linear(name, width, rows.width, self.batch)?, rows })
    }

    /// A block's queries, keys and values, with so many rows each, from one matrix or from three.
    pub fn qkv(
        &mut self,
        block: usize,
        sizes: [usize; 3],
        scratch: [&'static str; 3],
    ) -> [Result<Projector>; 3] {
        let (fused, width) = (format!("blk.{block}.attn_qkv"), self.width);
        [0, 1, 2].map(|index| {
            if !self.has(&format!("{fused}.weight")) {
                let name = format!("blk.{block}.attn_{}", ["q", "k", "v"][index]);
                return self.projector(&name, width, sizes[index], scratch[index]);
            }
            let start = sizes[..index].iter().sum();
            let linear = self.part_of_linear(
                &fused,
                width,
                sizes.iter().sum(),
                start..start + sizes[index],
                self.batch,
            )?;
            Ok(Projector { linear, rows: self.scratch(scratch[index], sizes[index]) })
        })
    }

    /// `name.weight`, which is a matrix for each of some heads, as one.
    pub fn matrices(&mut self, name: &str, sizes @ [width, rows, heads]: [usize; 3]) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let Tensor { kind, extent, .. } = *self.tensor(&name, &sizes.map(Some))?;
        let shape = MatrixShape { kind, width, rows: rows * heads };
        Ok(self.note_matrix(name, shape).matrix(shape, extent))
    }

    /// A matrix that was made from the tensor `name`.
    pub fn made_matrix(&mut self, name: &str, shape: MatrixShape, bytes: Vec<u8>) -> Matrix {
        self.note_matrix(name.into(), shape);
        self.devices.backend(self.device()).made_matrix(self.ledger, shape, bytes)
    }

    fn note_matrix(&mut self, name: String, shape: MatrixShape) -> &mut dyn Backend {
        self.stage().bytes += shape.bytes();
        self.stage().matrices.push(name);
        self.backend()
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm> {
        let weights = self.floats(&format!("{name}.weight"), &[width])?;
        self.norm_with(width, weights)
    }

    /// The norm `blk.BLOCK.NAME` of the stream's width.
    pub fn block_norm(&mut self, block: usize, name: &str) -> Result<Norm> {
        self.norm(&format!("blk.{block}.{name}"), self.width)
    }

    /// One without weights.
    pub fn plain_norm(&mut self, width: usize) -> Result<Norm> {
        self.norm_with(width, vec![1.0; width])
    }

    /// A layer norm, and its bias.
    pub fn layer_norm(&mut self, name: &str, width: usize) -> Result<(Norm, Vector)> {
        let epsilon = self.keys.optional("attention.layer_norm_epsilon")?.unwrap_or(1e-6);
        Ok((Norm { epsilon, ..self.norm(name, width)? }, self.vector(&format!("{name}.bias"), &[width])?))
    }

    pub fn norm_with(&mut self, width: usize, weights: Vec<f32>) -> Result<Norm> {
        let epsilon = self.keys.required("attention.layer_norm_rms_epsilon")?;
        Ok(Norm { weights: self.vector_of(width, weights), epsilon })
    }

    /// A small tensor's values. A dry set-up reads none.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Tensor { kind, extent, .. } =
            *self.tensor(name, &shape.iter().copied().map(Some).collect::<Vec<_>>())?;
        if self.ledger.is_dry() {
            Ok(Vec::new())
        } else {
            self.files.read_floats(kind, shape.iter().product(), extent)
        }
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        let values = self.floats(name, shape)?;
        Ok(self.vector_of(shape.iter().product(), values))
    }

    pub fn optional_vector(&mut self, name: &str, shape: &[usize]) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, shape)).transpose()
    }

    pub fn vector_of(&mut self, length: usize, values: Vec<f32>) -> Vector {
        self.stage().bytes += (length * size_of::<f32>()) as u64;
        self.devices.backend(self.device()).vector(self.ledger, length, values)
    }
}
