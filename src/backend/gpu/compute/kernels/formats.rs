//! The twin of `formats.cuh`: how kernels reach the rows of a matrix.

use crate::backend::MatrixShape;

structs! {
    Matrix { offset: u64, kind: u32, width: u32, rows: u32, row_bytes: u32 }
}

impl Matrix {
    pub fn new(MatrixShape { kind, width, rows }: MatrixShape, offset: u64) -> Self {
        Self {
            offset,
            kind: kind as u32,
            width: width as u32,
            rows: rows as u32,
            row_bytes: kind.bytes_for(width) as u32,
        }
    }
}
