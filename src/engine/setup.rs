//! The set-up: the one piece of code that asks the ledger for memory, for a plan and for a real load alike.

use std::sync::Arc;

use super::batching::saving_cost;
use super::speculation::Lookup;
use crate::backend::cpu::{Cpu, Threads};
use crate::backend::gpu::Gpu;
use crate::backend::{Devices, Routing};
use crate::error::Result;
use crate::ledger::{Item, Ledger};
use crate::model::{Caches, Capacity, Drafting, Loader, Model, Part};
use crate::os::Machine;
use crate::placement::{Cards, Layout, Plan, Planner, Price, Resources};
use crate::residency::{Arena, ExpertTable, Policy, Promoter};
use crate::settings::{MAX_DRAFT, Settings, Tier};
use crate::size::{GIB, MIB};
use crate::storage::{DenseWeights, Files, Mapping};
use crate::text;
use preheat_quant::TensorType;

/// Logits are computed for at most this many tokens at once, since a row can take a megabyte.
const LOGIT_ROWS: usize = 64;
/// The executable, its libraries, the heap's slack and the reading threads: measured, with room to spare.
const PROGRAM_BYTES: u64 = 20 * MIB;
/// A tensor's entry in the header, the model's handle to it and its transfer.
const BYTES_PER_TENSOR: u64 = 512;
/// The sampler's tables.
const BYTES_PER_WORD: u64 = 32;
/// A token of the context as an id, as text and in the tokenizer's work lists.
const BYTES_PER_POSITION: u64 = 128;
/// A huge page of a mapped file may reach this far beyond the tensors on either side of a gap.
const HUGE_PAGE_BYTES: u64 = 2 * MIB;

/// Unless it is given, the prompt cache takes one part in so many of the memory, up to llama.cpp's default.
const PROMPT_CACHE_PARTS: u64 = 32;
const USUAL_PROMPT_CACHE_BYTES: u64 = 8 * GIB;

pub(super) fn prompt_cache_bytes(settings: &Settings, resources: &Resources, caches: &Caches) -> u64 {
    let usual = USUAL_PROMPT_CACHE_BYTES.min(resources.budget_bytes / PROMPT_CACHE_PARTS);
    match (settings.serving, caches.bytes(Part::State(0))) {
        (Some(serving), _) => serving.cache_bytes.unwrap_or(usual),
        (None, state_bytes @ 1..) if settings.reuses_prompts => saving_cost(state_bytes),
        (None, _) => 0,
    }
}

/// A model's files, and what their headers say of its experts.
#[derive(Clone)]
pub struct Source {
    pub files: Arc<Files>,
    pub table: Arc<ExpertTable>,
}

pub(super) struct Parts {
    pub devices: Devices,
    pub model: Model,
    pub caches: Caches,
    pub routings: [Routing; 2],
    pub arena: Option<Arena>,
}

impl Source {
    pub fn open(path: &std::path::Path) -> Result<Self> {
        Self::open_for(path, &Settings::default())
    }

    /// With the experts of the MTP block, if the settings draft with it.
    pub fn open_for(path: &std::path::Path, settings: &Settings) -> Result<Self> {
        let files = Files::open(path)?;
        let read = if settings.speculation.head.is_some() {
            ExpertTable::read_with_draft
        } else {
            ExpertTable::read
        };
        Ok(Self { table: Arc::new(read(&files.gguf)?), files: Arc::new(files) })
    }

    /// The context that the model was trained for.
    pub fn trained_context(&self) -> Result<usize> {
        let metadata = &self.files.gguf.metadata;
        metadata.require(&format!("{}.context_length", metadata.require::<&str>("general.architecture")?))
    }

    /// Decides what goes where, reading no weights. With `what_if`, `--ram` and `--vram` may describe another machine.
    pub fn plan(&self, settings: &Settings, what_if: bool) -> Result<Plan> {
        let (machine, gguf) = (Machine::detect(), &self.files.gguf);
        // The self-test needs F32, whatever the model has.
        let types = gguf
            .tensors()
            .iter()
            .map(|tensor| tensor.kind)
            .filter(|kind| kind.is_supported())
            .chain([TensorType::F32]);
        let cards = Cards::open(&settings.gpus, &types.collect(), what_if)?;
        let resources = &Resources::new(&machine, cards, settings, what_if);
        let price = |layout: &Layout| {
            let mut host = Ledger::dry();
            let Parts { devices, model, .. } = self.set_up(settings, resources, layout, None, &mut host)?;
            Ok(Price {
                host,
                gpus: devices.gpus.iter().map(|gpu| gpu.ledger().clone()).collect(),
                stages: model.stages,
            })
        };
        let (trained_context, file_bytes) = (self.trained_context()?, self.files.total_bytes());
        Planner { gguf, table: &self.table, trained_context, file_bytes, settings, resources, price: &price }
            .plan()
    }

    pub(super) fn set_up(
        &self,
        settings: &Settings,
        resources: &Resources,
        layout: &Layout,
        mapping: Option<Arc<Mapping>>,
        ledger: &mut Ledger,
    ) -> Result<Parts> {
        let (gguf, grid) = (&self.files.gguf, self.table.grid);
        let threads = Threads {
            count: resources.threads,
            nodes: resources.nodes.iter().map(|node| node.cpus.clone()).collect(),
            instruction_set: settings.instruction_set.clone(),
        };
        let cpu = Cpu::new(DenseWeights::new(layout.tier, mapping), threads)?;
        let gpus = resources.cards.budgets.iter().enumerate().map(|(index, budget)| {
            let mut gpu = Gpu::new(&self.files, budget.card.clone());
            gpu.make_room(layout.gpus.room(index, &self.table));
            gpu
        });
        let mut devices = Devices::new(cpu, gpus.collect());
        let sequences = settings.serving.map_or(1, |serving| serving.sequences);
        let (head, tokens) = (settings.speculation.head, settings.speculation.most_tokens());
        // The sequences share the rows of one longest draft.
        let decode_rows = sequences + MAX_DRAFT.min(sequences * tokens);
        let logit_rows = if settings.all_logits { LOGIT_ROWS } else { decode_rows }.min(layout.batch);
        let mut loader =
            Loader::new(&self.files, &self.table, &mut devices, &layout.gpus.stages, ledger, layout.batch)?;
        let types = head.map(|head| head.cache_types).unwrap_or_default();
        loader.drafting = Drafting { tokens, head: head.is_some(), types };
        let mut model = Model::load(loader, logit_rows)?;
        let (context, lists_pages) = (layout.context, settings.serving.is_some() || settings.reuses_prompts);
        let capacity = Capacity { context, sequences, lists_pages, types: settings.cache_types };
        let caches = model.new_caches(capacity, &mut devices, ledger)?;
        devices.commit(ledger)?;
        ledger.count(Item::PromptCache, prompt_cache_bytes(settings, resources, &caches));
        if lists_pages {
            // A page passes through the host when it is copied.
            ledger.count(Item::Staging, caches.bytes(Part::Page(0)) as u64);
        }
        if settings.speculation.lookup.is_some() {
            ledger.count(Item::DraftScratch, sequences as u64 * Lookup::bytes(context));
        }
        if let Some(serving) = settings.serving {
            ledger.count(
                Item::Program,
                serving.own_bytes + serving.own_bytes_per_word * model.vocabulary() as u64,
            );
        }

        let arena = match layout.tier {
            Tier::Pinned => Some(Arena::new(&layout.slots, ledger)?),
            Tier::PageCache => {
                ledger.count(Item::Experts, layout.slots.expert_bytes());
                let gaps = 2 * gguf.shards().len() as u64 + 2;
                ledger.count(Item::Padding, (gaps * HUGE_PAGE_BYTES).min(self.files.total_bytes()));
                None
            }
        };

        let choices = layout.batch * grid.top_k;
        let routings = [(); 2]
            .map(|()| Routing::with_capacity(if ledger.is_dry() { 0 } else { choices }, grid.per_layer));
        ledger.count(Item::Scratch, (routings.len() * choices * Routing::CHOICE_BYTES) as u64);
        ledger.count(Item::Bookkeeping, grid.count() as u64 * Policy::BYTES_PER_EXPERT);
        if !devices.gpus.is_empty() {
            ledger.count(Item::Bookkeeping, grid.count() as u64 * Promoter::BYTES_PER_EXPERT);
            ledger.count(Item::Program, resources.cards.driver_bytes);
        }
        ledger.count(Item::Bookkeeping, gguf.tensors().len() as u64 * BYTES_PER_TENSOR);
        ledger.count(Item::Bookkeeping, layout.context as u64 * BYTES_PER_POSITION);
        if settings.trace {
            ledger.count(
                Item::Bookkeeping,
                (layout.context * grid.layers * grid.top_k * size_of::<u16>()) as u64,
            );
        }
        ledger.count(Item::Program, PROGRAM_BYTES + text::memory_bytes(&gguf.metadata));
        ledger.count(Item::Program, model.vocabulary() as u64 * BYTES_PER_WORD);
        Ok(Parts { devices, model, caches, routings, arena })
    }
}
