//! Hands an architecture its metadata and its tensors, checked, and keeps account of the stages.

mod keys;
mod weights;

use std::collections::HashSet;
use std::ops::Range;

use keys::{Keys, MAX_SIZE};

use super::layers::Router;
use super::memory::{Memory, MemoryId, Wish};
use super::{Drafting, Stage, arch};
use crate::backend::{Backend, Device, Devices, Need, Rows};
use crate::error::{Result, fail};
use crate::gguf::Tensor;
use crate::ledger::Ledger;
use crate::residency::{ExpertTable, RoutedLayer};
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
    /// Of each routed layer so far.
    pub routers: Vec<Router>,
    /// What the layers so far remember.
    pub(super) wishes: Vec<Wish>,
    /// Where the picks of the last indexer are.
    pub(super) picks_device: Option<Device>,
    pub drafting: Drafting,
    first_draft_block: Option<usize>,
    pub keys: Keys<'a>,
    /// Of the residual stream.
    pub width: usize,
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
        let keys = Keys::new(&files.gguf.metadata)?;
        arch::find(keys.architecture)?;
        if keys.optional("attention.causal")? == Some(false) {
            fail!(
                Model,
                "the model's attention.causal is false, so it embeds text and cannot generate; use another model"
            );
        }
        Ok(Self {
            files,
            table,
            devices,
            placement,
            stages: Vec::new(),
            ledger,
            batch,
            routers: Vec::new(),
            wishes: Vec::new(),
            picks_device: None,
            drafting: Drafting::default(),
            first_draft_block: files.gguf.first_draft_block()?,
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

    pub(super) fn remember(&mut self, memory: Memory) -> MemoryId {
        self.remember_on(self.device(), memory)
    }

    pub(super) fn remember_on(&mut self, device: Device, memory: Memory) -> MemoryId {
        self.wishes.push(Wish { memory, stage: self.stages.len() - 1, device });
        MemoryId(self.wishes.len() - 1)
    }

    /// Of the present stage.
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

    /// Those and the first nextn block, if it is wanted.
    pub fn blocks_with_draft(&self) -> Result<Range<usize>> {
        let end = self.blocks()?.end;
        Ok(0..end + usize::from(self.drafting.head && self.has(&format!("blk.{end}.nextn.eh_proj.weight"))))
    }

    /// `attention.NAME`, which by default is the model's width shared out among its heads.
    pub fn head_width(&self, name: &str) -> Result<usize> {
        let heads = self.keys.size_in(0, "attention.head_count", None)?;
        self.keys.size(&format!("attention.{name}"), Some(self.width / heads))
    }

    /// A block's sliding window, if it has one. The pattern is a flag for each block, or a `period` whose last block
    /// is global.
    pub fn window(&self, block: usize, period: Option<usize>) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.keys.size("attention.sliding_window", None)?;
        let slides = match self.keys.entry(block, PATTERN)? {
            Some(slides) => slides,
            None => !(block + 1).is_multiple_of(self.keys.size(PATTERN, period)?),
        };
        Ok(slides.then_some(window))
    }

    pub fn is_routed(&self, block: usize) -> bool {
        ["gate_inp", "down_exps"].iter().any(|part| self.has(&format!("blk.{block}.ffn_{part}.weight")))
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.gguf.tensor(name).is_some()
    }

    /// Lets the tensors whose names start so go unused.
    pub fn ignore(&mut self, prefix: &str) {
        let names = self.files.gguf.tensors().iter().map(|tensor| &*tensor.name);
        self.used.extend(names.filter(|name| name.starts_with(prefix)));
    }

    /// A size of `None` in `shape` may be anything.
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
            let (found, wanted) = (&tensor.shape, wanted.join(", "));
            fail!(
                Model,
                "{name} has the shape {found:?}, but the metadata implies [{wanted}]; convert the model again"
            );
        }
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    /// The same, of a type that can be computed with.
    pub fn tensor(&mut self, name: &str, shape: &[Option<usize>]) -> Result<&'a Tensor> {
        let tensor = self.shaped(name, shape)?;
        if !tensor.kind.is_supported() {
            fail!(
                Model,
                "{name} has the type {}, which preheat cannot compute with; use another quant, such as Q4_K_M",
                tensor.kind
            );
        }
        Ok(tensor)
    }

    /// A table of I32. A dry set-up reads none.
    pub fn integers(&mut self, name: &str, shape: &[usize; 2]) -> Result<Vec<u32>> {
        let Tensor { kind, extent, .. } = *self.shaped(name, &shape.map(Some))?;
        if kind != TensorType::I32 {
            fail!(Model, "{name} has the type {kind}, but must be I32; convert the model again");
        } else if self.ledger.is_dry() {
            return Ok(Vec::new());
        }
        let mut values = vec![0; shape[0] * shape[1]];
        self.files.gguf.read(extent, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Scratch with a row for each token of a batch, on the present stage's device.
    pub fn scratch(&mut self, name: &'static str, width: usize) -> Rows {
        self.devices.scratch(&[self.device()], name, self.batch, width)
    }

    pub fn devices_at_work(&self) -> Vec<Device> {
        let has_work = |device: &Device| {
            device
                .card()
                .is_none_or(|card| self.placement.contains(device) || self.devices.gpus[card].takes_experts())
        };
        self.devices.all().filter(has_work).collect()
    }

    /// Scratch on all of those, with room to pass it between them.
    pub fn scratch_everywhere(&mut self, name: &'static str, width: usize) -> Rows {
        let users = self.devices_at_work();
        users.iter().for_each(|&device| {
            self.devices.backend(device).reserve(Need::Transfer { floats: self.batch * width })
        });
        self.devices.scratch(&users, name, self.batch, width)
    }

    /// The experts of `block`, which must be the next routed layer.
    pub fn experts(&mut self, block: usize) -> Result<&'a RoutedLayer> {
        let width = self.width;
        let Some(layer) = self.table.layers.get(self.routers.len()).filter(|layer| layer.block == block)
        else {
            fail!(
                Model,
                "the model lacks the tensor blk.{block}.ffn_down_exps.weight; download or convert it again"
            );
        };
        self.stage().routed_layer = Some(self.routers.len());
        let (down, others) = layer.tensors.split_last().expect("a layer has tensors");
        for name in others {
            self.tensor(name, &[Some(width), None, None])?;
        }
        self.tensor(down, &[None, Some(width), None]).map(|_| layer)
    }

    /// Fails if a tensor was left unused, since running without it would give wrong results.
    pub fn check_all_used(&self) -> Result<()> {
        let drafts = self.blocks()?.end..self.keys.size("block_count", None)?;
        let is_needed = |tensor: &&Tensor| !tensor.block().is_some_and(|block| drafts.contains(&block));
        match self
            .files
            .gguf
            .tensors()
            .iter()
            .filter(is_needed)
            .find(|tensor| !self.used.contains(&*tensor.name))
        {
            Some(Tensor { name, .. }) => fail!(
                Model,
                "the model has the tensor {name:?}, which preheat does not implement for {}; use another model",
                self.keys.architecture
            ),
            None => Ok(()),
        }
    }
}
