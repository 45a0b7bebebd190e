//! Hands an architecture its metadata and its tensors, checked, and puts them on their devices.

use std::collections::HashSet;
use std::ops::Range;

use super::Stage;
use super::layers::{Linear, Router};
use crate::backend::{Backend, Device, Devices, Matrix, MatrixShape, Need, Norm, Rows, Vector};
use crate::error::{Result, fail};
use crate::gguf::{FromValue, Tensor};
use crate::ledger::Ledger;
use crate::residency::{ExpertTable, RoutedLayer};
use crate::storage::Files;

/// Above any real width, count of heads or count of layers, and low enough that products cannot overflow.
const MAX_SIZE: usize = 1 << 20;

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
    architecture: &'a str,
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
        let architecture = files.gguf.metadata.require("general.architecture")?;
        Ok(Self {
            files,
            table,
            devices,
            placement,
            stages: Vec::new(),
            ledger,
            batch,
            routers: Vec::new(),
            architecture,
            used: HashSet::new(),
        })
    }

    pub fn architecture(&self) -> &'a str {
        self.architecture
    }

    /// Starts a stage: a layer of `block` with the norm before it, or with `None` the head.
    pub fn begin_stage(&mut self, block: Option<usize>) {
        let device = self.placement.get(self.stages.len()).copied().unwrap_or_default();
        self.stages.push(Stage { device, block, ..Stage::default() });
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

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    /// The value of `ARCHITECTURE.name`.
    pub fn optional<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.files.gguf.metadata.get(&self.key(name))
    }

    pub fn required<T: FromValue<'a>>(&self, name: &str) -> Result<T> {
        self.files.gguf.metadata.require(&self.key(name))
    }

    /// A factor for which 0 means none, as it does in llama.cpp.
    pub fn factor(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.optional(name)?.filter(|&factor| factor != 0.0))
    }

    /// A width or a count. Without a `default` the key must be there.
    pub fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = match default {
            Some(default) => self.optional(name)?.unwrap_or(default),
            None => self.required(name)?,
        };
        if !(1..=MAX_SIZE).contains(&size) {
            fail!(
                Model,
                "the model's {} is {size} but must be from 1 to {MAX_SIZE}; convert it again",
                self.key(name)
            );
        }
        Ok(size)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.gguf.tensor(name).is_some()
    }

    /// A tensor of a type that can be computed with. A size of `None` in `shape` may be anything.
    pub fn tensor(&mut self, name: &str, shape: &[Option<usize>]) -> Result<&'a Tensor> {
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
        if !tensor.kind.is_supported() {
            fail!(
                Model,
                "{name} has the type {}, which preheat cannot compute with; use another quant, such as Q4_K_M",
                tensor.kind
            );
        }
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    /// The rows of the matrix `name.weight`.
    pub fn rows_of(&mut self, name: &str, width: usize) -> Result<usize> {
        let tensor = self.tensor(&format!("{name}.weight"), &[Some(width), None])?;
        Ok(tensor.shape.get(1).map_or(1, |&rows| rows as usize))
    }

    /// `name.weight`, and `name.bias` if there is one, for up to `tokens` at a time.
    pub fn linear(&mut self, name: &str, width: usize, rows: usize, tokens: usize) -> Result<Linear> {
        self.part_of_linear(name, width, rows, 0..rows, tokens)
    }

    /// Some of the rows of `name.weight`, which has `rows` in all.
    pub fn matrix(&mut self, name: &str, width: usize, rows: usize, part: Range<usize>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let Tensor { kind, extent, .. } = *self.tensor(&name, &[Some(width), Some(rows)])?;
        let (shape, row_bytes) =
            (MatrixShape { kind, width, rows: part.len() }, kind.bytes_for(width) as u64);
        self.stage().bytes += shape.bytes();
        self.stage().matrices.push(name);
        Ok(self
            .backend()
            .matrix(shape, extent.part(part.start as u64 * row_bytes, part.len() as u64 * row_bytes)))
    }

    /// Some of the outputs of a linear layer that has `rows` in all.
    pub fn part_of_linear(
        &mut self,
        name: &str,
        width: usize,
        rows: usize,
        part: Range<usize>,
        tokens: usize,
    ) -> Result<Linear> {
        let matrix = self.matrix(name, width, rows, part.clone())?;
        self.backend().reserve(Need::Projection { matrix: matrix.shape, tokens });
        let bias = format!("{name}.bias");
        let bias = self.has(&bias).then(|| self.vector(&bias, rows, part)).transpose()?;
        Ok(Linear { matrix, bias, scale: 1.0 })
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm> {
        let weights = self.vector(&format!("{name}.weight"), width, 0..width)?;
        Ok(Norm { weights, epsilon: self.required("attention.layer_norm_rms_epsilon")? })
    }

    fn vector(&mut self, name: &str, length: usize, part: Range<usize>) -> Result<Vector> {
        let Tensor { kind, extent, .. } = *self.tensor(name, &[Some(length)])?;
        if part.len() < length && kind.is_quantized() {
            fail!(
                Model,
                "{name} is a fused bias of the type {kind}; convert the model again, with biases in F32"
            );
        }
        let extent = extent.part(kind.bytes_for(part.start) as u64, kind.bytes_for(part.len()) as u64);
        self.stage().bytes += extent.bytes;
        self.devices.backend(self.device()).vector(self.ledger, kind, part.len(), extent)
    }

    /// Scratch with a row for each token of a batch, on the present stage's device.
    pub fn scratch(&mut self, name: &'static str, width: usize) -> Rows {
        self.devices.scratch(&[self.device()], name, self.batch, width)
    }

    /// The same on every device that has any work, with room to pass it between them.
    pub fn scratch_everywhere(&mut self, name: &'static str, width: usize) -> Rows {
        let has_work = |device: &Device| {
            device
                .card()
                .is_none_or(|card| self.placement.contains(device) || self.devices.gpus[card].takes_experts())
        };
        let users: Vec<_> = self.devices.all().filter(has_work).collect();
        users.iter().for_each(|&device| {
            self.devices.backend(device).reserve(Need::Transfer { floats: self.batch * width })
        });
        self.devices.scratch(&users, name, self.batch, width)
    }

    /// The experts of `block`, which must be the next routed layer.
    pub fn experts(&mut self, block: usize, width: usize) -> Result<&'a RoutedLayer> {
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
        match self.files.gguf.tensors().iter().find(|tensor| !self.used.contains(&*tensor.name)) {
            Some(Tensor { name, .. }) => fail!(
                Model,
                "the model has the tensor {name:?}, which preheat does not implement for {}; use another model",
                self.architecture
            ),
            None => Ok(()),
        }
    }
}
