//! An open card with its kernels loaded, which is when its free memory is worth asking about.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::compute::kernels;
use super::cuda::{Nvrtc, cubin};
use super::driver::{Context, Driver, Facts, Function, Module};
use crate::error::{Result, fail};
use preheat_quant::TensorType;

/// The first with `dp4a`.
const OLDEST_CAPABILITY: u32 = 61;

#[derive(Debug)]
pub struct Card {
    pub facts: Facts,
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub(super) context: Arc<Context>,
    /// The types that its kernels were compiled for.
    pub(super) types: BTreeSet<TensorType>,
    /// In the order of [`kernels::NAMES`].
    pub(super) functions: Vec<Function>,
    _module: Module,
}

impl Card {
    pub fn open(driver: Driver, ordinal: usize, nvrtc: &Nvrtc, types: &BTreeSet<TensorType>) -> Result<Self> {
        let context = driver.open(ordinal)?;
        let facts = context.facts()?;
        if facts.capability < OLDEST_CAPABILITY {
            fail!(Gpu, "CUDA{ordinal} ({}) is older than compute capability 6.1", facts.name);
        }
        let module = Module::load(&context, &cubin::build(nvrtc, facts.capability, types)?)?;
        let functions = kernels::NAMES.iter().map(|name| module.function(name)).collect::<Result<_>>()?;
        let (free_bytes, total_bytes) = context.memory_bytes()?;
        Ok(Self { facts, free_bytes, total_bytes, context, types: types.clone(), functions, _module: module })
    }

    /// The `N` of `CUDAN`.
    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    pub fn has_tensor_cores(&self) -> bool {
        self.facts.capability >= 75
    }
}
