//! A model in memory, which a test can change and then write in any layout.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use preheat::unstable::{Gguf, Metadata, TensorSpec, TensorType, Writer, shard_name};

use super::fill::fill;

/// Longer than any recorded model. A header is padded to this with a hole, so that it opens.
const SPARSE_FILE_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct Model {
    pub metadata: Metadata,
    pub tensors: Vec<(TensorSpec, Vec<u8>)>,
}

/// Under `scripts/gpu-check`, the folder that has the program and the data, in place of the project's.
pub fn bundle() -> Option<PathBuf> {
    std::env::var_os("PREHEAT_TEST_BUNDLE").map(PathBuf::from)
}

pub fn project_path(path: &str) -> PathBuf {
    bundle().unwrap_or(env!("CARGO_MANIFEST_DIR").into()).join(path)
}

pub fn recorded_folder() -> PathBuf {
    project_path("tests/data/models")
}

impl Model {
    pub fn read(path: &Path) -> Self {
        let gguf = Gguf::open(path).unwrap();
        Self::from_header(&gguf, |spec| {
            let extent = gguf.tensor(&spec.name).unwrap().extent;
            let mut bytes = vec![0; extent.bytes as usize];
            gguf.read(extent, &mut bytes).unwrap();
            bytes
        })
    }

    /// A header from `tests/data/models`, filled from the seed.
    pub fn recorded(name: &str) -> Self {
        let padded = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&padded, std::fs::read(recorded_folder().join(name).join("header.gguf")).unwrap())
            .unwrap();
        padded.as_file().set_len(SPARSE_FILE_BYTES).unwrap();
        Self::from_header(&Gguf::open(padded.path()).unwrap(), fill)
    }

    /// 3 layers that use 3 of 8 experts each, with a vocabulary of 320 and a context of 512. Under 1 MiB.
    pub fn small() -> Self {
        Self::recorded("granitemoe")
    }

    /// The small model with `per_layer` experts of 192 KiB, so that each has pages of its own.
    pub fn with_large_experts(per_layer: u32) -> Self {
        const HIDDEN: u32 = 256;
        let mut model = Self::small();
        model.metadata.set("granitemoe.expert_count", per_layer);
        model.metadata.set("granitemoe.feed_forward_length", HIDDEN);
        for (spec, bytes) in &mut model.tensors {
            if spec.name.contains("_exps") {
                spec.shape[usize::from(!spec.name.contains("down"))] = HIDDEN.into();
                spec.shape[2] = per_layer.into();
            } else if spec.name.contains("ffn_gate_inp") {
                spec.shape[1] = per_layer.into();
            }
            *bytes = fill(spec);
        }
        model
    }

    fn from_header(gguf: &Gguf, bytes_of: impl Fn(&TensorSpec) -> Vec<u8>) -> Self {
        let tensors = gguf.tensors().iter().map(|tensor| {
            let spec =
                TensorSpec { name: tensor.name.clone(), kind: tensor.kind, shape: tensor.shape.clone() };
            let bytes = bytes_of(&spec);
            (spec, bytes)
        });
        Self { metadata: gguf.metadata.clone(), tensors: tensors.collect() }
    }

    pub fn tensor(&mut self, name: &str) -> &mut (TensorSpec, Vec<u8>) {
        self.tensors.iter_mut().find(|(spec, _)| spec.name == name).unwrap()
    }

    /// Gives a tensor another type, and zeros.
    pub fn retype(&mut self, name: &str, kind: TensorType) {
        let (spec, bytes) = self.tensor(name);
        spec.kind = kind;
        *bytes = vec![0; kind.bytes_for(spec.shape.iter().product::<u64>() as usize)];
    }

    /// Rounds the F32 tensors with these names to Q8_0.
    pub fn quantize(&mut self, is_chosen: impl Fn(&str) -> bool) {
        for (spec, bytes) in self.tensors.iter_mut().filter(|(spec, _)| is_chosen(&spec.name)) {
            let values: Vec<_> = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect();
            let block = |values: &[f32]| {
                let scale = values.iter().fold(0f32, |largest, value| largest.max(value.abs())) / 127.0;
                let codes = values.iter().map(|value| (value / scale).round() as i8 as u8);
                half::f16::from_f32(scale).to_le_bytes().into_iter().chain(codes).collect::<Vec<_>>()
            };
            (spec.kind, *bytes) = (TensorType::Q8_0, values.chunks(32).flat_map(block).collect());
        }
    }

    fn expert_tensors(&self) -> impl Iterator<Item = &(TensorSpec, Vec<u8>)> {
        self.tensors.iter().filter(|(spec, _)| spec.name.ends_with("_exps.weight"))
    }

    pub fn expert_bytes(&self) -> u64 {
        self.expert_tensors().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    pub fn expert_count(&self) -> u64 {
        self.expert_tensors()
            .filter(|(spec, _)| spec.name.contains("down"))
            .map(|(spec, _)| spec.shape[2])
            .sum()
    }

    /// A copy with `ffn_gate_up_exps` wherever gate and up have one type. `None` if that is nowhere.
    pub fn fused(&self) -> Option<Self> {
        let mut model = self.clone();
        for (gate, gate_bytes) in self.expert_tensors().filter(|(spec, _)| spec.name.contains("gate_exps")) {
            let (up, up_bytes) = model.tensor(&gate.name.replace("gate_exps", "up_exps"));
            if up.kind == gate.kind {
                let step = up_bytes.len() / up.shape[2] as usize;
                let pairs = gate_bytes.chunks(step).zip(up_bytes.chunks(step));
                *up_bytes = pairs.flat_map(|(gate, up)| [gate, up].concat()).collect();
                up.name = gate.name.replace("gate_exps", "gate_up_exps");
                up.shape[1] *= 2;
                model.tensors.retain(|(spec, _)| spec != gate);
            }
        }
        (model.tensors.len() < self.tensors.len()).then_some(model)
    }

    pub fn write(&self, path: &Path) {
        write(path, &self.metadata, self.tensors.iter());
    }

    /// Writes `count` shards and returns their names. The first has no tensors, and the others are dealt them
    /// in turn, so that an expert's matrices lie in different files.
    pub fn write_shards(&self, folder: &Path, count: usize) -> Vec<String> {
        let write_shard = |index: usize| {
            let mut metadata = if index == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.set("split.no", index as u16);
            metadata.set("split.count", count as u16);
            metadata.set("split.tensors.count", self.tensors.len() as i32);
            let dealt = self.tensors.iter().zip((1..count).cycle()).filter(|&(_, shard)| shard == index);
            let name = shard_name("split", index + 1, count);
            write(&folder.join(&name), &metadata, dealt.map(|(tensor, _)| tensor));
            name
        };
        (0..count).map(write_shard).collect()
    }
}

fn write<'a>(path: &Path, metadata: &Metadata, tensors: impl Iterator<Item = &'a (TensorSpec, Vec<u8>)>) {
    let (specs, contents): (Vec<_>, Vec<_>) = tensors.map(|(spec, bytes)| (spec.clone(), bytes)).unzip();
    let mut writer = Writer::new(BufWriter::new(File::create(path).unwrap()), metadata, &specs).unwrap();
    contents.into_iter().for_each(|bytes| writer.write(bytes).unwrap());
    writer.finish().unwrap();
}
