//! The matrices that every token uses. They are loaded once and stay.

use std::sync::Arc;

use super::{Files, Mapping, Reader, Target, Transfer, window_of};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Block, Item, Ledger};
use crate::settings::Tier;

const FIRST_MADE: usize = usize::MAX / 2;

pub struct DenseWeights {
    tier: Tier,
    /// In the page-cache tier, unless the set-up is dry.
    mapping: Option<Arc<Mapping>>,
    /// In the pinned tier, each matrix's window, one after another.
    copy: Block<u8>,
    /// Each matrix, with the start of its window in `copy`.
    matrices: Vec<(Extent, usize)>,
    window_bytes: u64,
    /// Matrices that were rearranged at load.
    made: Vec<Vec<u8>>,
}

impl DenseWeights {
    pub fn new(tier: Tier, mapping: Option<Arc<Mapping>>) -> Self {
        Self {
            tier,
            mapping,
            copy: Block::default(),
            matrices: Vec::new(),
            window_bytes: 0,
            made: Vec::new(),
        }
    }

    /// Returns the index by which to ask for the matrix.
    pub fn add(&mut self, extent: Extent) -> usize {
        self.matrices.push((extent, self.window_bytes as usize));
        self.window_bytes += window_of(extent).bytes;
        self.matrices.len() - 1
    }

    /// The same for a matrix that is not in the file.
    pub fn add_made(&mut self, bytes: Vec<u8>) -> usize {
        self.made.push(bytes);
        FIRST_MADE + self.made.len() - 1
    }

    pub fn total_bytes(&self) -> u64 {
        self.matrices.iter().map(|(extent, _)| extent.bytes).sum()
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        let padding_bytes = self.window_bytes - self.total_bytes();
        match self.tier {
            Tier::PageCache => ledger.count(Item::DenseWeights, self.total_bytes()),
            Tier::Pinned => {
                self.copy =
                    ledger.allocate_padded(Item::DenseWeights, self.window_bytes as usize, padding_bytes)?;
            }
        }
        Ok(())
    }

    /// Reads every matrix. What is cached is not read again.
    pub fn load(&mut self, files: &Files, reader: &mut Reader) -> Result<()> {
        let copy = self.copy.as_mut_ptr();
        let transfer = |&(extent, start): &(Extent, usize)| {
            let adopt = || files.is_cached(extent) != Some(false);
            let target = match self.tier {
                Tier::PageCache => Target::PageCache,
                Tier::Pinned => Target::Memory { window: copy.wrapping_add(start), adopt: adopt() },
            };
            Transfer { extent, target }
        };
        let mut transfers: Vec<_> = self.matrices.iter().map(transfer).collect();
        transfers.sort_by_key(|transfer| transfer.extent);
        // SAFETY: the windows are separate parts of `copy`, which is borrowed exclusively.
        unsafe { reader.load(&transfers) }
    }

    pub fn bytes(&self, index: usize) -> &[u8] {
        let Some(&(extent, start)) = self.matrices.get(index) else { return &self.made[index - FIRST_MADE] };
        match &self.mapping {
            Some(mapping) => mapping.bytes(extent),
            None => {
                &self.copy[start + (extent.offset - window_of(extent).offset) as usize..]
                    [..extent.bytes as usize]
            }
        }
    }

    /// The memory of our own that holds them, if any.
    pub fn region(&self) -> &[u8] {
        &self.copy
    }

    /// Whether the kernel has evicted any of a mapped model's matrices.
    pub fn is_partly_evicted(&self) -> bool {
        let evicted = |mapping: &Mapping| {
            self.matrices.iter().any(|(extent, _)| mapping.is_resident(*extent) == Some(false))
        };
        self.mapping.as_deref().is_some_and(evicted)
    }
}
