//! The host's dense weights: the matrices that every token uses. They are loaded once and stay resident.

use std::sync::Arc;

use super::{Destination, Files, Mapping, ReadRequest, Reader, window_of};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Item, Ledger};
use crate::os::{IoBuffer, SplitBuffer};
use crate::settings::Tier;

/// The indices of rearranged matrices start here, far beyond those of the matrices in the file.
const FIRST_REARRANGED: usize = usize::MAX / 2;

#[derive(Clone, Copy)]
struct Matrix {
    extent: Extent,
    /// Where its window starts in the pinned tier's copy.
    window_start: usize,
}

pub struct DenseWeights {
    tier: Tier,
    /// The files, in the page-cache tier. A dry set-up has no mapping.
    mapping: Option<Arc<Mapping>>,
    /// In the pinned tier, the windows of all matrices, one after another. Otherwise it is empty.
    copy: IoBuffer,
    matrices: Vec<Matrix>,
    /// The size of all windows together.
    window_bytes: u64,
    /// Matrices that were rearranged at load, and so are not in the file as they are.
    rearranged: Vec<Vec<u8>>,
}

impl DenseWeights {
    pub fn new(tier: Tier, mapping: Option<Arc<Mapping>>) -> Self {
        Self {
            tier,
            mapping,
            copy: IoBuffer::new(Vec::new()),
            matrices: Vec::new(),
            window_bytes: 0,
            rearranged: Vec::new(),
        }
    }

    /// Adds a matrix of the file, and returns the index by which to ask for its [`bytes`](Self::bytes).
    pub fn add(&mut self, extent: Extent) -> usize {
        self.matrices.push(Matrix { extent, window_start: self.window_bytes as usize });
        self.window_bytes += window_of(extent).bytes;
        self.matrices.len() - 1
    }

    /// Adds a matrix that is not in the file, and returns the index by which to ask for its [`bytes`](Self::bytes).
    pub fn add_rearranged(&mut self, bytes: Vec<u8>) -> usize {
        self.rearranged.push(bytes);
        FIRST_REARRANGED + self.rearranged.len() - 1
    }

    /// The size of the matrices that come from the file.
    pub fn total_bytes(&self) -> u64 {
        self.matrices.iter().map(|matrix| matrix.extent.bytes).sum()
    }

    /// Where those matrices lie.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.matrices.iter().map(|matrix| matrix.extent)
    }

    /// Reserves the memory for the matrices that have been added.
    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        match self.tier {
            Tier::PageCache => ledger.count_mapped(Item::DenseWeights, self.total_bytes()),
            Tier::Pinned => {
                let bytes = self.window_bytes as usize;
                let padding_bytes = self.window_bytes - self.total_bytes();
                self.copy =
                    IoBuffer::new(ledger.allocate_padded::<u8>(Item::DenseWeights, bytes, padding_bytes)?);
            }
        }
        Ok(())
    }

    /// Reads every matrix, in the order of the files. What the page cache has is not read from the disk again.
    pub fn load(&mut self, files: &Files, reader: &mut Reader) -> Result<()> {
        let mut copy = SplitBuffer::new(std::mem::replace(&mut self.copy, IoBuffer::new(Vec::new())));
        let mut requests = Vec::with_capacity(self.matrices.len());
        for &Matrix { extent, .. } in &self.matrices {
            let destination = match self.tier {
                Tier::PageCache => Destination::PageCache,
                Tier::Pinned => Destination::Buffer {
                    buffer: copy.take(window_of(extent).bytes as usize),
                    adopt: files.is_cached(extent) != Some(false),
                },
            };
            requests.push(ReadRequest::new(&[extent], destination));
        }
        requests.sort_unstable_by_key(|request| request.extents[0]);
        let result = reader.read_all(&mut requests);
        for buffer in requests.into_iter().filter_map(ReadRequest::into_buffer) {
            copy.put_back(buffer);
        }
        self.copy = copy.join();
        result
    }

    pub fn bytes(&self, index: usize) -> &[u8] {
        let Some(&Matrix { extent, window_start }) = self.matrices.get(index) else {
            return &self.rearranged[index - FIRST_REARRANGED];
        };
        if let Some(mapping) = &self.mapping {
            return mapping.bytes(extent);
        }
        let start = window_start + (extent.offset - window_of(extent).offset) as usize;
        &self.copy[start..][..extent.bytes as usize]
    }

    /// The pinned tier's copy of the matrices. In the page-cache tier it is empty.
    pub fn region(&self) -> &[u8] {
        &self.copy
    }

    /// Whether the kernel has evicted any of a mapped model's matrices.
    pub fn is_partly_evicted(&self) -> bool {
        let Some(mapping) = &self.mapping else { return false };
        self.matrices.iter().any(|matrix| mapping.is_resident(matrix.extent) == Some(false))
    }
}
