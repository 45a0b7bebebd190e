//! Hands an architecture its metadata and its tensors, checked, and keeps account of the stages.

mod keys;
mod sharing;
mod weights;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use keys::{Keys, MAX_SIZE};
pub use sharing::Carried;

use super::caches::{CacheId, CacheKind, CacheRequest};
use super::check::{Role, check_metadata, check_type};
use super::{Drafting, Stage};
use crate::backend::{Backend, Buffer, Device, Devices, Need, Rows};
use crate::error::{Result, fail};
use crate::gguf::Tensor;
use crate::ledger::Ledger;
use crate::moe::MoeLayer;
use crate::residency::{ExpertTable, RoutedLayer};
use crate::settings::{Pooling, RopeSettings};
use crate::storage::Files;
use preheat_quant::TensorType;

pub struct Loader<'a> {
    pub files: &'a Files,
    pub table: &'a ExpertTable,
    pub devices: &'a mut Devices,
    /// The device of each stage. Those beyond its end are on the CPU.
    placement: &'a [Device],
    /// The last is the one being loaded.
    pub stages: Vec<Stage>,
    pub ledger: &'a mut Ledger,
    /// The most tokens in one pass.
    pub batch: usize,
    /// The routed layers so far.
    pub(super) moe_layers: Vec<MoeLayer>,
    /// The caches that the layers so far have asked for.
    pub(super) cache_requests: Vec<CacheRequest>,
    /// The rows that the stages so far have left for later ones, and those that the present stage has picked up.
    left: Vec<Carried>,
    pub(super) picked_up: Vec<Carried>,
    /// By block: where it leaves rows for the blocks that share its KV cache.
    source_rows: BTreeMap<usize, Rows>,
    /// The logarithms of the tokens' positions, if the architecture has asked for them.
    pub(super) log_positions: Option<Rows>,
    pub drafting: Drafting,
    /// How the tokens' outputs are pooled, if the model is to embed and not to generate.
    pub pooling: Option<Pooling>,
    pub rope: RopeSettings,
    first_draft_block: Option<usize>,
    pub keys: Keys<'a>,
    /// The width of the residual stream.
    pub width: usize,
    /// The names of the tensors that have been asked for.
    used: HashSet<&'a str>,
}

impl<'a> Loader<'a> {
    pub fn new(
        files: &'a Files,
        table: &'a ExpertTable,
        devices: &'a mut Devices,
        placement: &'a [Device],
        ledger: &'a mut Ledger,
        batch: usize,
    ) -> Result<Self> {
        let gguf = &files.gguf;
        check_metadata(&gguf.metadata, Role::of_model(&gguf.metadata, gguf.tensors()))?;
        let first_draft_block = gguf.first_draft_block()?;
        let keys = Keys::new(&gguf.metadata, first_draft_block)?;
        Ok(Self {
            files,
            table,
            devices,
            placement,
            stages: Vec::new(),
            ledger,
            batch,
            moe_layers: Vec::new(),
            cache_requests: Vec::new(),
            left: Vec::new(),
            picked_up: Vec::new(),
            source_rows: BTreeMap::new(),
            log_positions: None,
            drafting: Drafting::default(),
            pooling: None,
            rope: RopeSettings::default(),
            first_draft_block,
            width: keys.size("embedding_length", None)?,
            keys,
            used: HashSet::new(),
        })
    }

    /// Starts a stage: a layer of `block` with the norm before it, or with `None` the head.
    pub fn begin_stage(&mut self, block: Option<usize>) {
        let device = self.placement.get(self.stages.len()).copied().unwrap_or_default();
        let is_draft = block.is_some() && block == self.first_draft_block;
        self.stages.push(Stage { device, block, is_draft, ..Stage::default() });
    }

    /// Asks for a cache on the present stage's device.
    pub(super) fn request_cache(&mut self, kind: CacheKind) -> CacheId {
        self.request_cache_on(self.device(), kind)
    }

    pub(super) fn request_cache_on(&mut self, device: Device, kind: CacheKind) -> CacheId {
        let stage = self.stages.len() - 1;
        self.cache_requests.push(CacheRequest { kind, stage, last_reader: stage, device, shared: None });
        CacheId(self.cache_requests.len() - 1)
    }

    /// The length of a ring that still has `span` earlier positions after any drafted tokens are rolled back.
    pub(super) fn history_length(&self, span: usize) -> usize {
        span + self.drafting.tokens + 1
    }

    /// The device of the present stage.
    pub fn device(&self) -> Device {
        self.stages.last().map_or(Device::Cpu, |stage| stage.device)
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        self.devices.backend(self.device())
    }

    fn stage(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("weights are loaded within a stage")
    }

    /// The blocks that the model runs.
    pub fn blocks(&self) -> Result<Range<usize>> {
        let count = self.keys.size("block_count", None)?;
        Ok(0..self.first_draft_block.unwrap_or(count))
    }

    /// The same blocks and the first MTP block, if that is wanted.
    pub fn blocks_with_draft(&self) -> Result<Range<usize>> {
        let end = self.blocks()?.end;
        let loads_mtp = self.drafting.head && self.has(&format!("blk.{end}.nextn.eh_proj.weight"));
        Ok(0..end + usize::from(loads_mtp))
    }

    /// `attention.NAME`, which by default is the model's width shared out among its heads. That of windowed heads is
    /// by default that of the others.
    pub fn head_width(&self, name: &str) -> Result<usize> {
        let default = match name.strip_suffix("_swa") {
            Some(usual) => self.head_width(usual)?,
            None => self.width / self.keys.size_in(0, "attention.head_count", None)?,
        };
        self.keys.size(&format!("attention.{name}"), Some(default))
    }

    /// Whether any block has a sliding window, in an architecture in which that is optional.
    pub fn has_windows(&self) -> Result<bool> {
        Ok(self.keys.optional::<usize>("attention.sliding_window")?.is_some_and(|window| window > 0))
    }

    /// A block's sliding window, if it has one. The pattern is a flag for each block, or a `period` whose last block
    /// is global.
    pub fn window(&self, block: usize, period: Option<usize>) -> Result<Option<usize>> {
        let window = self.keys.size("attention.sliding_window", None)?;
        Ok(self.slides(block, period, |period| period - 1)?.then_some(window))
    }

    /// Whether the pattern gives a block a sliding window. If the pattern is a period, `global_index` tells which
    /// block of each period is global.
    pub fn slides(
        &self,
        block: usize,
        period: Option<usize>,
        global_index: fn(usize) -> usize,
    ) -> Result<bool> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        if let Some(slides) = self.keys.flag(block, PATTERN)? {
            return Ok(slides);
        }
        let period = self.keys.size(PATTERN, period)?;
        Ok(block % period != global_index(period))
    }

    pub fn is_routed(&self, block: usize) -> bool {
        ["gate_inp", "down_exps", "down.0"]
            .iter()
            .any(|part| self.has(&format!("blk.{block}.ffn_{part}.weight")))
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.gguf.tensor(name).is_some()
    }

    /// Lets the tensors whose names start with `prefix` go unused. The caller says why that cannot change the result.
    pub fn ignore(&mut self, prefix: &str) {
        let names = self.files.gguf.tensors().iter().map(|tensor| &*tensor.name);
        self.used.extend(names.filter(|name| name.starts_with(prefix)));
    }

    /// A tensor whose shape has been checked. A size of `None` may be anything.
    fn shaped(&mut self, name: &str, shape: &[Option<usize>]) -> Result<&'a Tensor> {
        let Some(tensor) = self.files.gguf.tensor(name) else {
            fail!(Model, "the model lacks the tensor {name}; download or convert it again");
        };
        let found = |dimension: usize| tensor.shape.get(dimension).map_or(1, |&size| size as usize);
        let fits = |dimension: usize| match shape.get(dimension) {
            Some(None) => (1..=16 * MAX_SIZE).contains(&found(dimension)),
            Some(&Some(size)) => found(dimension) == size,
            None => found(dimension) == 1,
        };
        if !(0..4).all(fits) {
            let wanted: Vec<_> =
                shape.iter().map(|size| size.map_or("any".into(), |size| size.to_string())).collect();
            let found = &tensor.shape;
            let wanted = wanted.join(", ");
            fail!(
                Model,
                "{name} has the shape {found:?}, but the metadata implies [{wanted}]; convert the model again"
            );
        }
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    /// A tensor of this shape, and of a type that the kernels support.
    pub fn tensor(&mut self, name: &str, shape: &[Option<usize>]) -> Result<&'a Tensor> {
        let tensor = self.shaped(name, shape)?;
        check_type(tensor)?;
        Ok(tensor)
    }

    /// The values of an I32 tensor. When a plan is only priced, none are read.
    pub fn integers(&mut self, name: &str, shape: &[usize; 2]) -> Result<Vec<u32>> {
        let Tensor { kind, extent, .. } = *self.shaped(name, &shape.map(Some))?;
        if kind != TensorType::I32 {
            fail!(Model, "{name} has the type {kind}, but must be I32; convert the model again");
        }
        if self.ledger.is_dry() {
            return Ok(Vec::new());
        }
        let mut values = vec![0; shape[0] * shape[1]];
        self.files.gguf.read(extent, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Scratch with a row for each token of a batch, on the present stage's device.
    pub fn scratch<T: Copy>(&mut self, buffer: Buffer, width: usize) -> Rows<T> {
        self.scratch_rows(buffer, self.batch, width)
    }

    /// Scratch with `count` rows, on the present stage's device.
    pub fn scratch_rows<T: Copy>(&mut self, buffer: Buffer, count: usize, width: usize) -> Rows<T> {
        self.devices.scratch(&[self.device()], buffer, count, width)
    }

    /// The CPU, and each card that has a stage or takes experts.
    pub fn devices_at_work(&self) -> Vec<Device> {
        let has_work = |device: &Device| match *device {
            Device::Cpu => true,
            Device::Gpu(card) => self.placement.contains(device) || self.devices.gpus[card].takes_experts(),
        };
        self.devices.all().filter(has_work).collect()
    }

    /// Scratch with a row for each token on every device at work, with room to copy it between them.
    pub fn scratch_everywhere(&mut self, buffer: Buffer, width: usize) -> Rows {
        let users = self.devices_at_work();
        for &device in &users {
            self.devices.backend(device).reserve(Need::Transfer { words: self.batch * width });
        }
        self.devices.scratch(&users, buffer, self.batch, width)
    }

    /// The experts of `block`, which must be the next routed layer. Their inputs and outputs have this `width`.
    pub fn experts(&mut self, block: usize, width: usize) -> Result<&'a RoutedLayer> {
        let Some(layer) = self.table.layers.get(self.moe_layers.len()).filter(|layer| layer.block == block)
        else {
            fail!(
                Model,
                "the model lacks the tensor blk.{block}.ffn_down_exps.weight; download or convert it again"
            );
        };
        self.stage().routed_layer = Some(self.moe_layers.len());
        for name in &layer.tensors {
            let is_down = name.contains("ffn_down");
            self.tensor(name, &if is_down { [None, Some(width), None] } else { [Some(width), None, None] })?;
        }
        Ok(layer)
    }

    /// Fails if a tensor was left unused, since running without it would give wrong results. An MTP block that does
    /// not draft is the one exception, beside what [`Loader::ignore`] was told of.
    pub fn check_all_used(&self) -> Result<()> {
        let gguf = &self.files.gguf;
        let idle_blocks = gguf.nextn_blocks().split_off(&self.blocks_with_draft()?.end);
        let is_needed = |tensor: &&Tensor| !tensor.block().is_some_and(|block| idle_blocks.contains(&block));
        match gguf.tensors().iter().filter(is_needed).find(|tensor| !self.used.contains(&*tensor.name)) {
            Some(Tensor { name, .. }) => fail!(
                Model,
                "the model has the tensor {name:?}, which preheat does not implement for {}; use another model",
                self.keys.architecture
            ),
            None => Ok(()),
        }
    }
}
