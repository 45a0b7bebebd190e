//! The set-up: the one piece of code that asks the ledger for memory, for a plan and for a real load alike.

use std::path::Path;
use std::sync::Arc;

use super::EmbeddingMode;
use super::batching::{DraftModel, saving_cost};
use super::disk_cache::{DiskSetup, MIN_CHECKPOINTS};
use super::speculation::Lookup;
use crate::backend::cpu::{Cpu, Threads};
use crate::backend::gpu::{Gpu, KernelTypes};
use crate::backend::{Devices, Routing};
use crate::error::Result;
use crate::gguf::{Number, Value};
use crate::ledger::{Item, Ledger, SharedLedger};
use crate::model::{Caches, Capacity, Drafting, Loader, Model, Part};
use crate::os::{self, Machine};
use crate::placement::{Cards, Layout, Plan, Planner, Price, Resources, plan_sharing_memory};
use crate::residency::{Arena, ExpertTable, Policy, Promoter, Slots};
use crate::settings::{MAX_DRAFT, MetadataValue, Settings, Tier};
use crate::size::{GIB, MIB};
use crate::storage::{DenseWeights, Files, Granularity, Mapping};
use crate::text;

/// Logits are computed for at most this many tokens at once, since a row can take a megabyte.
const LOGIT_ROWS: usize = 64;
/// The executable, its libraries, the heap's slack and the reading threads: measured, with room to spare.
/// Code that is not optimized is larger.
pub const PROGRAM_BYTES: u64 = if cfg!(debug_assertions) { 29 * MIB } else { 22 * MIB };
/// For each tensor: its entry in the header, the model's handle to it, and its read request.
const BYTES_PER_TENSOR: u64 = 512;
/// For each token of the vocabulary: the sampler's tables.
const BYTES_PER_VOCABULARY_TOKEN: u64 = 32;
/// For each token of the context: its id, its text, and its entries in the tokenizer's work lists.
const BYTES_PER_POSITION: u64 = 128;
/// Gate, up and down.
const MATRICES_PER_EXPERT: usize = 3;

/// By default, a server's prompt cache takes the budget divided by this, up to llama.cpp's default size.
const PROMPT_CACHE_DIVISOR: u64 = 32;
const DEFAULT_PROMPT_CACHE_BYTES: u64 = 8 * GIB;

/// The most that saved KV pages and states may take.
pub(super) fn prompt_cache_bytes(settings: &Settings, resources: &Resources, caches: &Caches) -> u64 {
    let state_bytes = caches.bytes(Part::State(0));
    let checkpoint_bytes = if state_bytes > 0 { saving_cost(state_bytes) } else { 0 };
    let least_bytes =
        if settings.disk_cache_bytes.is_some() { MIN_CHECKPOINTS * checkpoint_bytes } else { 0 };
    if let Some(serving) = settings.serving {
        let default = DEFAULT_PROMPT_CACHE_BYTES.min(resources.allocatable_bytes / PROMPT_CACHE_DIVISOR);
        return serving.cache_bytes.unwrap_or(default).max(least_bytes);
    }
    // A single sequence keeps its pages in place, and needs to save only one recurrent or sliding-window state.
    if settings.reuses_prompts { checkpoint_bytes.max(least_bytes) } else { least_bytes }
}

/// How the files are mapped, if the weights are to stay in the page cache.
pub(super) fn granularity(layout: &Layout, resources: &Resources) -> Granularity {
    let wants_whole_file = layout.slots.holds_all() && resources.nodes.len() <= 1;
    if wants_whole_file { Granularity::Huge } else { Granularity::Exact }
}

fn gguf_value(value: &MetadataValue) -> Value {
    match value {
        MetadataValue::Integer(integer) => Value::Number(Number::I64(*integer)),
        MetadataValue::Float(float) => (*float).into(),
        MetadataValue::Bool(flag) => (*flag).into(),
        MetadataValue::Text(text) => text.as_str().into(),
    }
}

/// A model's files, and what their headers say of its experts.
#[derive(Clone)]
pub struct Source {
    pub files: Arc<Files>,
    pub table: Arc<ExpertTable>,
    /// It is `None` if the model generates.
    pub embedding: Option<EmbeddingMode>,
    pub(super) draft_model: Option<Arc<Source>>,
    /// Whether it is the draft model of another.
    pub(super) is_draft_model: bool,
}

/// What the set-up builds. Its weights have not been read yet.
pub(super) struct Parts {
    pub devices: Devices,
    pub model: Model,
    pub caches: Caches,
    pub routings: [Routing; 2],
    pub arena: Option<Arena>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_for(path, &Settings::default())
    }

    /// Opens a model with the settings' overrides of its metadata. It lists the experts of the MTP block too, if the
    /// settings draft with that block.
    pub fn open_for(path: &Path, settings: &Settings) -> Result<Self> {
        Self::open_with_draft(path, None, settings)
    }

    /// The same with a second file, which holds the draft model or the MTP block that the settings draft with.
    pub fn open_with_draft(path: &Path, draft: Option<&Path>, settings: &Settings) -> Result<Self> {
        let files = Files::open_with_head(path, draft.filter(|_| settings.speculation.head.is_some()))?;
        let mut source = Self::of_files(files, settings)?;
        if let Some(path) =
            draft.filter(|_| settings.speculation.model.is_some() && source.embedding.is_none())
        {
            source.draft_model = Some(Arc::new(source.open_draft_model(path)?));
        }
        Ok(source)
    }

    /// As [`open_for`](Self::open_for), with files that are open.
    pub fn of_files(mut files: Files, settings: &Settings) -> Result<Self> {
        for (key, value) in &settings.metadata_overrides {
            if files.gguf.metadata.set(key, gguf_value(value)).is_none() {
                tracing::warn!("the model has no key {key}, so the override adds it");
            }
        }
        let embedding = EmbeddingMode::of(&files.gguf, &settings.embedding)?;
        let read = if settings.speculation.head.is_some() && embedding.is_none() {
            ExpertTable::read_with_draft
        } else {
            ExpertTable::read
        };
        let table = Arc::new(read(&files.gguf)?);
        Ok(Self { table, files: Arc::new(files), embedding, draft_model: None, is_draft_model: false })
    }

    /// The model's files, and those of any draft model.
    pub fn all_files(&self) -> impl Iterator<Item = &Files> {
        std::iter::once(self).chain(self.draft_model.as_deref()).map(|source| &*source.files)
    }

    /// The context that the model was trained for.
    pub fn trained_context(&self) -> Result<usize> {
        let metadata = &self.files.gguf.metadata;
        metadata.require(&format!("{}.context_length", metadata.require::<&str>("general.architecture")?))
    }

    /// Decides what goes where for a model that has the process's memory to itself. It reads no weights. With
    /// `what_if`, the settings' sizes of RAM and VRAM may describe another machine.
    pub fn plan(&self, settings: &Settings, what_if: bool) -> Result<Plan> {
        self.plan_on(&SharedLedger::default(), settings, what_if)
    }

    /// The same, within what the models on `ledger` leave free. Loading the plan opens an account there.
    pub fn plan_on(&self, ledger: &SharedLedger, settings: &Settings, what_if: bool) -> Result<Plan> {
        self.plan_for(settings, &self.resources(&Machine::detect(), ledger, settings, what_if)?)
    }

    /// Opens the cards, and finds what the model may use of them and of the host.
    pub fn resources(
        &self,
        machine: &Machine,
        ledger: &SharedLedger,
        settings: &Settings,
        what_if: bool,
    ) -> Result<Resources> {
        let gguf = &self.files.gguf;
        let tensors = self.all_files().flat_map(|files| files.gguf.tensors());
        let types = KernelTypes::of(tensors.map(|tensor| (tensor.kind, tensor.extent.bytes)));
        let cards = Cards::open(&settings.gpus, &types, what_if)?;
        Ok(Resources::new(machine, gguf, cards, ledger, settings, what_if))
    }

    pub fn plan_for(&self, settings: &Settings, resources: &Resources) -> Result<Plan> {
        match &self.draft_model {
            Some(draft) => self.plan_with_draft_model(draft, settings, resources),
            None => self.plan_beside(None, settings, resources),
        }
    }

    /// Plans the model beside a draft model that has been planned already.
    pub(super) fn plan_beside(
        &self,
        draft: Option<Plan>,
        settings: &Settings,
        resources: &Resources,
    ) -> Result<Plan> {
        let draft_price = draft.as_ref().map(|draft| &draft.price);
        let plan = plan_sharing_memory(
            &self.effective_settings(settings),
            resources,
            (&self.files.gguf, &self.table),
            |settings, resources| self.plan_within(settings, resources, draft_price),
        )?;
        Ok(Plan { draft_model: draft.map(Box::new), ..plan })
    }

    fn plan_within(&self, settings: &Settings, resources: &Resources, draft: Option<&Price>) -> Result<Plan> {
        let gguf = &self.files.gguf;
        let price = |layout: &Layout| {
            let mut host = Ledger::dry();
            let Parts { devices, model, .. } = self.set_up(settings, resources, layout, None, &mut host)?;
            let gpus = devices.gpus.iter().map(|gpu| gpu.ledger().clone()).collect();
            let mut price = Price { host, gpus, stages: model.stages };
            if let Some(draft) = draft {
                price.count_draft_model(draft);
            }
            Ok(price)
        };
        let planner = Planner {
            gguf,
            table: &self.table,
            trained_context: self.longest_default_context(settings)?,
            takes_whole_inputs: self.embedding.is_some_and(|mode| mode.is_encoder),
            file_bytes: self.files.total_bytes(),
            settings,
            resources,
            price: &price,
        };
        planner.plan_with_slabs()
    }

    /// Builds the model for a layout, and enters all its host memory in `ledger`. If the ledger is dry, nothing large
    /// is allocated and the parts cannot run.
    pub(super) fn set_up(
        &self,
        settings: &Settings,
        resources: &Resources,
        layout: &Layout,
        mapping: Option<Arc<Mapping>>,
        ledger: &mut Ledger,
    ) -> Result<Parts> {
        let mut devices = self.new_devices(settings, resources, layout, mapping)?;
        let sequences = settings.serving.map_or(1, |serving| serving.sequences);
        let sequences = self.embedding.map_or(sequences, |mode| mode.sequences(sequences));
        let head = settings.speculation.head;
        let draft_tokens = settings.speculation.most_tokens();
        // Decode needs a row of logits for each sequence, and the drafts of all sequences share `MAX_DRAFT` more.
        let verified_tokens = if self.is_draft_model { 0 } else { MAX_DRAFT.min(sequences * draft_tokens) };
        let decode_rows = sequences + verified_tokens;
        let logit_rows = if settings.all_logits { LOGIT_ROWS } else { decode_rows }.min(layout.batch);
        let mut loader =
            Loader::new(&self.files, &self.table, &mut devices, &layout.gpus.stages, ledger, layout.batch)?;
        let types = head.map(|head| head.cache_types).unwrap_or_default();
        loader.drafting = Drafting { tokens: draft_tokens, head: head.is_some(), types };
        loader.pooling = self.embedding.map(|mode| mode.pooling);
        loader.rope = settings.rope;
        let mut model = Model::load(loader, logit_rows)?;
        let has_disk_cache = settings.disk_cache_bytes.is_some();
        let lists_pages = settings.serving.is_some() || settings.reuses_prompts || has_disk_cache;
        let capacity = Capacity {
            context: layout.context,
            sequences,
            lists_pages,
            always_has_rings: has_disk_cache,
            types: settings.cache_types,
        };
        let caches = model.new_caches(capacity, &mut devices, ledger)?;
        model.reserve_long_batch(&mut devices, layout.long_batch, !layout.slots.holds_all());
        devices.commit(ledger)?;

        ledger.count(Item::PromptCache, prompt_cache_bytes(settings, resources, &caches));
        if let Some(disk) = DiskSetup::new(self, settings, &caches) {
            ledger.count(Item::DiskBuffers, disk.plan.buffer_bytes());
        }
        if lists_pages {
            // A page of the KV cache passes through a buffer on the host when it is copied.
            ledger.count(Item::Staging, caches.bytes(Part::Page(0)) as u64);
        }
        if settings.speculation.lookup.is_some() {
            ledger.count(Item::DraftScratch, sequences as u64 * Lookup::bytes(layout.context));
        }
        if self.is_draft_model {
            ledger.count(
                Item::Bookkeeping,
                (sequences * layout.context) as u64 * DraftModel::BYTES_PER_POSITION,
            );
        }
        ledger.reserve_experts(Slots::smallest_budget(&self.table));
        let mut arena = None;
        match layout.tier {
            Tier::Pinned => arena = Some(Arena::new(&layout.slots, ledger)?),
            Tier::PageCache => self.count_mapping(layout, resources, devices.cpu.dense(), ledger),
        }

        let grid = self.table.grid;
        let choices = layout.batch * grid.top_k;
        let routings = [(); 2]
            .map(|()| Routing::with_capacity(if ledger.is_dry() { 0 } else { choices }, grid.per_layer));
        ledger.count(Item::Scratch, (routings.len() * choices * Routing::CHOICE_BYTES) as u64);
        ledger.count(Item::Bookkeeping, self.bookkeeping_bytes(settings, resources, layout));
        let vocabulary = model.vocabulary() as u64;
        ledger.count(Item::Program, self.program_bytes(settings, resources, vocabulary));
        if let Some(serving) = settings.serving {
            ledger.count(Item::Requests, (serving.own_bytes)(resources.budget_bytes));
            ledger.count(Item::Samplers, sequences as u64 * serving.own_bytes_per_sequence);
            ledger.count(Item::Samplers, vocabulary * serving.own_bytes_per_vocabulary_token);
        }
        Ok(Parts { devices, model, caches, routings, arena })
    }

    fn new_devices(
        &self,
        settings: &Settings,
        resources: &Resources,
        layout: &Layout,
        mapping: Option<Arc<Mapping>>,
    ) -> Result<Devices> {
        let threads = Threads {
            count: resources.threads,
            batch_count: resources.batch_threads,
            nodes: resources.nodes.iter().map(|node| node.cpus.clone()).collect(),
            instruction_set: settings.instruction_set.clone(),
        };
        let cpu = Cpu::new(DenseWeights::new(layout.tier, mapping), threads)?;
        let gpus = resources.cards.budgets.iter().enumerate().map(|(index, budget)| {
            let mut gpu = Gpu::new(&self.files, budget.card.clone());
            gpu.make_room(layout.gpus.room(index, &self.table));
            gpu
        });
        Ok(Devices::new(cpu, gpus.collect()))
    }

    /// Enters the mapped experts in the ledger, and as padding, whatever else the pages of the mapped weights hold.
    fn count_mapping(
        &self,
        layout: &Layout,
        resources: &Resources,
        dense: &DenseWeights,
        ledger: &mut Ledger,
    ) {
        let Self { files, table, .. } = self;
        let names = table.layers.iter().flat_map(|layer| &layer.tensors);
        let experts = names.filter_map(|name| files.gguf.tensor(name)).map(|tensor| tensor.extent);
        let all_bytes = granularity(layout, resources).resident_bytes(files, dense.extents().chain(experts));
        // This much remains if every expert is mapped: the headers' ends, and parts of tensors that are not resident.
        let edge_bytes = all_bytes.saturating_sub(dense.total_bytes() + table.total_bytes());
        let expert_bytes = layout.slots.expert_bytes();
        let absent_bytes = table.total_bytes().saturating_sub(expert_bytes);
        // A resident matrix keeps both pages that it shares with absent neighbours. A page between two tensors may stay
        // although neither has a resident part in it.
        let expert_tensors: usize = table.layers.iter().map(|layer| layer.tensors.len()).sum();
        let shared_pages = 2 * (MATRICES_PER_EXPERT * layout.slots.count() + expert_tensors) as u64;
        let shared_bytes = absent_bytes.min(shared_pages * os::page_bytes());
        ledger.count_mapped(Item::Experts, expert_bytes);
        ledger.count_mapped(Item::Padding, edge_bytes + shared_bytes);
        ledger.count_page_tables_for(absent_bytes - shared_bytes);
    }

    /// The tables on the heap that grow with the experts, the tensors and the context.
    fn bookkeeping_bytes(&self, settings: &Settings, resources: &Resources, layout: &Layout) -> u64 {
        let grid = self.table.grid;
        let mut bytes_per_expert = Policy::BYTES_PER_EXPERT;
        if !resources.cards.budgets.is_empty() {
            bytes_per_expert += Promoter::BYTES_PER_EXPERT;
        }
        let mut bytes_per_position = BYTES_PER_POSITION;
        if settings.trace {
            bytes_per_position += (grid.layers * grid.top_k * size_of::<u16>()) as u64;
        }
        grid.count() as u64 * bytes_per_expert
            + self.files.gguf.tensors().len() as u64 * BYTES_PER_TENSOR
            + layout.context as u64 * bytes_per_position
    }

    /// What the process takes around the model: its code, the tokenizer, the sampler and the GPU driver.
    fn program_bytes(&self, settings: &Settings, resources: &Resources, vocabulary: u64) -> u64 {
        let mut bytes = text::memory_bytes(&self.files.gguf.metadata);
        if self.is_draft_model {
            return bytes;
        }
        bytes += PROGRAM_BYTES;
        bytes += vocabulary * (BYTES_PER_VOCABULARY_TOKEN + settings.grammar_bytes_per_token);
        if !resources.cards.budgets.is_empty() {
            bytes += resources.cards.driver_bytes;
        }
        bytes
    }
}
