//! What a token must read and multiply, which with the machine's speeds bounds how fast it can go.

use super::Source;
use super::speculation::Estimate;
use crate::backend::cpu::{Peaks, Threads};
use crate::error::Result;
use crate::gguf::Tensor;
use crate::os::Machine;
use crate::settings::Settings;

/// What multiplying with one more token adds to a pass of one. The first fits Granite on two cores; the second is a
/// cautious guess.
const CPU_TOKEN_SHARE: f64 = 0.3;
const GPU_TOKEN_SHARE: f64 = 0.1;
/// What a token of a draft model's prompt is taken to cost, as a share of one that it drafts.
const PREFILL_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Debug)]
pub struct TokenCosts {
    /// The size of all weights that a token uses.
    pub bytes: f64,
    /// The part of that which is routed experts.
    pub expert_bytes: f64,
    /// Its multiplications with the layers' weights. The head is left out, since in prefill only the last token
    /// goes through it.
    pub products: f64,
}

impl Source {
    pub fn token_costs(&self) -> TokenCosts {
        let gguf = &self.files.gguf;
        let grid = self.table.grid;
        let mut costs = TokenCosts { bytes: 0.0, expert_bytes: 0.0, products: 0.0 };
        // Tables are read by row, unless the embedding is also the head.
        let is_read = |name: &str| match name {
            "token_embd.weight" => gguf.tensor("output.weight").is_none(),
            _ => name != "per_layer_token_embd.weight",
        };
        let blocks = gguf.first_draft_block().ok().flatten().unwrap_or(usize::MAX);
        for tensor in
            gguf.tensors().iter().filter(|tensor| is_read(&tensor.name) && tensor.block() < Some(blocks))
        {
            let is_routed = self.table.layers.iter().any(|layer| layer.tensors.contains(&tensor.name));
            let share = if is_routed { grid.top_k as f64 / grid.per_layer as f64 } else { 1.0 };
            let bytes = share * tensor.extent.bytes as f64;
            costs.bytes += bytes;
            costs.expert_bytes += if is_routed { bytes } else { 0.0 };
            if tensor.name.starts_with("blk.") {
                costs.products += share * tensor.shape.iter().product::<u64>() as f64;
            }
        }
        costs
    }

    /// What speculation expects passes to cost, until it has measured them.
    pub(super) fn estimate(&self, is_on_gpus: bool) -> Estimate {
        let gguf = &self.files.gguf;
        let grid = self.table.grid;
        let costs = self.token_costs();
        let output = gguf.tensor("output.weight").or(gguf.tensor("token_embd.weight"));
        let output = output.map_or(0.0, |tensor| tensor.extent.bytes as f64 / costs.bytes);
        let blocks = gguf.tensors().iter().filter_map(Tensor::block).max().unwrap_or(0).max(1);
        let drafting = match &self.draft_model {
            Some(draft) => draft.token_costs().bytes / costs.bytes,
            // An MTP head is one block, and the model's own output matrix.
            None => output + (1.0 - output) / blocks as f64,
        };
        Estimate {
            experts: costs.expert_bytes / costs.bytes,
            active: grid.top_k as f64 / grid.per_layer.max(1) as f64,
            token: if is_on_gpus { GPU_TOKEN_SHARE } else { CPU_TOKEN_SHARE },
            drafting,
            catching_up: PREFILL_SHARE * drafting,
            draft_seconds: None,
        }
    }
}

/// The CPU's limits, with the threads and within the memory that the settings allow.
pub fn measure_peaks(settings: &Settings) -> Result<Peaks> {
    let Machine { memory, cpus } = Machine::detect();
    let count = settings.threads.unwrap_or(cpus.default_threads());
    let threads = Threads {
        count,
        batch_count: count,
        nodes: Vec::new(),
        instruction_set: settings.instruction_set.clone(),
    };
    Peaks::measure(&threads, memory.available_bytes.min(settings.ram_bytes.unwrap_or(u64::MAX)) / 4)
}
