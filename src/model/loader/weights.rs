//! Turns checked tensors into matrices, norms and vectors on the present stage's device.

use std::ops::Range;

use super::Loader;
use crate::backend::{Backend, Buffer, Matrix, MatrixShape, Need, Norm, Projection, Rows, Vector};
use crate::error::Result;
use crate::gguf::Tensor;

impl Loader<'_> {
    /// The rows of the matrix `name.weight`.
    pub fn rows_of(&mut self, name: &str, width: usize) -> Result<usize> {
        let tensor = self.tensor(&format!("{name}.weight"), &[Some(width), None])?;
        Ok(tensor.shape.get(1).map_or(1, |&rows| rows as usize))
    }

    /// A `part` of the rows of `name.weight`, which has `rows` in all.
    pub fn matrix(&mut self, name: &str, width: usize, rows: usize, part: Range<usize>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let Tensor { kind, extent, .. } = *self.tensor(&name, &[Some(width), Some(rows)])?;
        let shape = MatrixShape { kind, width, rows: part.len() };
        let row_bytes = kind.bytes_for(width) as u64;
        let extent = extent.part(part.start as u64 * row_bytes, shape.bytes());
        Ok(self.note_matrix(name, shape).matrix(shape, extent))
    }

    /// The linear layer `name.weight`, with `name.bias` if there is one, which fills `rows` columns of `buffer`.
    pub fn projection(
        &mut self,
        name: &str,
        width: usize,
        rows: usize,
        buffer: Buffer,
    ) -> Result<Projection> {
        let output = self.scratch(buffer, rows);
        self.projection_onto(name, width, output)
    }

    /// The linear layer that makes a layer's output from `width` values.
    pub fn output_projection(&mut self, name: &str, width: usize) -> Result<Projection> {
        self.projection(name, width, self.width, Buffer::LayerOutput)
    }

    /// A linear layer that fills scratch which has already been declared.
    pub fn projection_onto(&mut self, name: &str, width: usize, output: Rows) -> Result<Projection> {
        self.part_of_projection(name, width, output.width, 0, output)
    }

    /// The outputs from `first` on of a linear layer that has `rows` in all.
    pub fn part_of_projection(
        &mut self,
        name: &str,
        width: usize,
        rows: usize,
        first: usize,
        output: Rows,
    ) -> Result<Projection> {
        let part = first..first + output.width;
        let matrix = self.matrix(name, width, rows, part.clone())?;
        self.backend().reserve(Need::Projection { matrix: matrix.shape, tokens: output.count });
        let bias_name = format!("{name}.bias");
        let mut bias = None;
        if self.has(&bias_name) {
            let all = self.floats(&bias_name, &[rows])?;
            bias = Some(self.vector_of(part.len(), all.get(part).unwrap_or_default().to_vec()));
        }
        Ok(Projection { matrix, scale: self.matrix_scale(name)?, bias, output })
    }

    /// What all of the matrix `name.weight` is multiplied by. NVFP4 files have such a scale for each matrix.
    pub fn matrix_scale(&mut self, name: &str) -> Result<f32> {
        // A longer tensor of that name, as Gemma 4's router has, means something else.
        let scale = self.files.gguf.tensor(&format!("{name}.scale"));
        if scale.is_some_and(|scale| scale.shape.iter().any(|&size| size != 1)) {
            return Ok(1.0);
        }
        Ok(self.matrix_scales(name, 1)?.and_then(|mut scales| scales.pop()).unwrap_or(1.0))
    }

    /// The scales of the `count` matrices in `name.weight`, if they have any.
    pub fn matrix_scales(&mut self, name: &str, count: usize) -> Result<Option<Vec<f32>>> {
        // These are for rounding activations to FP4 and the KV cache to FP8, and preheat does neither.
        for unused in ["input_scale", "k_scale", "v_scale"] {
            self.optional_floats(&format!("{name}.{unused}"), &[count])?;
        }
        self.optional_floats(&format!("{name}.scale"), &[count])
    }

    /// A block's projections of queries, keys and values, with so many rows each, from one fused matrix or from three.
    pub fn qkv(&mut self, block: usize, sizes: [usize; 3], buffers: [Buffer; 3]) -> [Result<Projection>; 3] {
        [0, 1, 2].map(|index| self.part_of_qkv(block, sizes, index, buffers[index]))
    }

    /// One of those three projections.
    pub fn part_of_qkv(
        &mut self,
        block: usize,
        sizes: [usize; 3],
        index: usize,
        buffer: Buffer,
    ) -> Result<Projection> {
        let fused = format!("blk.{block}.attn_qkv");
        let output = self.scratch(buffer, sizes[index]);
        if self.has(&format!("{fused}.weight")) {
            let first = sizes[..index].iter().sum();
            self.part_of_projection(&fused, self.width, sizes.iter().sum(), first, output)
        } else {
            let name = format!("blk.{block}.attn_{}", ["q", "k", "v"][index]);
            self.projection_onto(&name, self.width, output)
        }
    }

    /// `name.weight`, which has a matrix for each head, as one matrix.
    pub fn head_matrices(&mut self, name: &str, sizes @ [width, rows, heads]: [usize; 3]) -> Result<Matrix> {
        let name = format!("{name}.weight");
        // ik_llama.cpp stores the same bytes without a dimension for the heads.
        let is_flat = self.files.gguf.tensor(&name).is_some_and(|tensor| tensor.shape.len() == 2);
        let stored = if is_flat { [width, rows * heads, 1] } else { sizes };
        let Tensor { kind, extent, .. } = *self.tensor(&name, &stored.map(Some))?;
        let shape = MatrixShape { kind, width, rows: rows * heads };
        Ok(self.note_matrix(name, shape).matrix(shape, extent))
    }

    /// A matrix that was computed at load. The plan lists it under the tensor `name`.
    pub fn derived_matrix(&mut self, name: &str, shape: MatrixShape, bytes: Vec<u8>) -> Matrix {
        self.note_matrix(name.into(), shape);
        self.devices.backend(self.device()).derived_matrix(self.ledger, shape, bytes)
    }

    /// Counts a matrix in the present stage, and returns the device that is to hold it.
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

    /// An RMS norm without weights.
    pub fn plain_norm(&mut self, width: usize) -> Result<Norm> {
        self.norm_with(width, vec![1.0; width])
    }

    /// A layer norm, and its bias.
    pub fn layer_norm(&mut self, name: &str, width: usize) -> Result<(Norm, Vector)> {
        let epsilon = self.keys.optional("attention.layer_norm_epsilon")?.unwrap_or(1e-6);
        let norm = Norm { weights: self.vector(&format!("{name}.weight"), &[width])?, epsilon };
        let bias = self.vector(&format!("{name}.bias"), &[width])?;
        Ok((norm, bias))
    }

    pub fn norm_with(&mut self, width: usize, weights: Vec<f32>) -> Result<Norm> {
        let epsilon = self.keys.required("attention.layer_norm_rms_epsilon")?;
        Ok(Norm { weights: self.vector_of(width, weights), epsilon })
    }

    /// A small tensor's values. When a plan is only priced, none are read.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Tensor { kind, extent, .. } =
            *self.tensor(name, &shape.iter().copied().map(Some).collect::<Vec<_>>())?;
        if self.ledger.is_dry() {
            Ok(Vec::new())
        } else {
            self.files.read_floats(kind, shape.iter().product(), extent)
        }
    }

    pub fn optional_floats(&mut self, name: &str, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.floats(name, shape)).transpose()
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
