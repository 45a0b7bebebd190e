//! A model in memory, which a test can change and then write in any layout.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use preheat::unstable::{Gguf, Metadata, TensorSpec, TensorType, Value, Writer, shard_name};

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

/// The names of the models that `scripts/record_logits.py` has recorded, in alphabetical order.
/// `PREHEAT_TEST_MODELS` may list the only ones that are wanted.
pub fn all_recorded_names() -> Vec<String> {
    let entries = std::fs::read_dir(recorded_folder()).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    if let Ok(wanted) = std::env::var("PREHEAT_TEST_MODELS") {
        names.retain(|name| wanted.split(',').any(|wanted| wanted == name));
    }
    assert!(!names.is_empty(), "there are no recorded models");
    names.sort();
    names
}

/// The same, but unless the run is thorough or lists its models, only a few that have the main kinds of cache between them.
pub fn recorded_names() -> Vec<String> {
    const TYPICAL: [&str; 5] = ["deepseek32", "gpt-oss", "granitemoe", "qwen35moe", "qwen3moe-mixed"];
    let mut names = all_recorded_names();
    if std::env::var_os("PREHEAT_TEST_MODELS").is_none() && !super::needs::is_thorough() {
        names.retain(|name| TYPICAL.contains(&name.as_str()));
    }
    names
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

    /// A header from `tests/data/models`, with the seeded weights that its logits were recorded for.
    pub fn recorded(name: &str) -> Self {
        Self::seeded(&recorded_folder().join(name).join("header.gguf"))
    }

    /// The header in this file, with weights that are seeded by their tensors' names.
    pub fn seeded(header: &Path) -> Self {
        let header = std::fs::read(header).unwrap();
        let padded = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&padded, header).unwrap();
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

    /// A recorded model as the dense `architecture` of its family. A block's shared expert becomes its feed-forward
    /// network, and a block without one gets a new network.
    pub fn dense(name: &str, architecture: &str) -> Self {
        let Self { metadata, mut tensors } = Self::recorded(name);
        let routers = tensors
            .iter()
            .filter_map(|(spec, _)| Some((spec.name.strip_suffix("gate_inp.weight")?, spec.shape[0])));
        let routed: Vec<_> = routers.map(|(prefix, width)| (prefix.to_owned(), width)).collect();
        tensors.retain(|(spec, _)| {
            !["_exps", "gate_inp", "exp_probs", "latent"].iter().any(|part| spec.name.contains(part))
        });
        for (spec, _) in &mut tensors {
            spec.name = spec.name.replace("_shexp", "");
        }
        let mut model = Self { metadata: Metadata::default(), tensors };
        for (key, value) in
            metadata.iter().filter(|(key, _)| !key.contains("expert") && !key.contains("latent"))
        {
            model.metadata.set(key, value.clone());
        }
        for (prefix, width) in routed {
            if model.names_ending_in(&format!("{prefix}down.weight")).is_empty() {
                for part in ["gate", "up", "down"] {
                    model.add(&format!("{prefix}{part}.weight"), &[width, width]);
                }
            }
        }
        model.rename_architecture(architecture);
        model
    }

    pub fn architecture(&self) -> &str {
        self.metadata.require("general.architecture").unwrap()
    }

    /// The model with no top-k selection that rounding could change: every token uses every expert, and sparse
    /// attention sees the whole context. Its logits can be compared on any tokens, with no near-ties to avoid.
    pub fn with_all_experts_used(mut self) -> Self {
        const LONGER_THAN_ANY_TEST: u32 = 1024;
        let architecture = self.architecture().to_owned();
        let key = |name: &str| format!("{architecture}.{name}");
        let number = |model: &Self, name: &str| model.metadata.get::<u32>(&key(name)).unwrap();
        if number(&self, "attention.indexer.top_k").is_some() {
            self.metadata.set(&key("attention.indexer.top_k"), LONGER_THAN_ANY_TEST);
        }
        if let Some(groups) = number(&self, "expert_group_count") {
            self.metadata.set(&key("expert_group_used_count"), groups);
        }
        if let Some(experts) = number(&self, "expert_count") {
            self.metadata.set(&key("expert_used_count"), experts);
            // A hash-routed layer has a table that lists each token's experts.
            for (spec, bytes) in self.tensors.iter_mut().filter(|(spec, _)| spec.kind == TensorType::I32) {
                spec.shape[0] = experts.into();
                *bytes = fill(spec);
            }
        }
        self
    }

    fn from_header(gguf: &Gguf, bytes_of: impl Fn(&TensorSpec) -> Vec<u8>) -> Self {
        let is_lfm2 = gguf.metadata.require::<&str>("general.architecture").unwrap().starts_with("lfm2");
        let tensors = gguf.tensors().iter().map(|tensor| {
            // The reader renames LFM2's last norm, whose seed is its name in the file.
            let is_renamed = is_lfm2 && tensor.name == "output_norm.weight";
            let name = if is_renamed { "token_embd_norm.weight" } else { &tensor.name };
            let spec = TensorSpec { name: name.into(), kind: tensor.kind, shape: tensor.shape.clone() };
            let bytes = bytes_of(&spec);
            (spec, bytes)
        });
        Self { metadata: gguf.metadata.clone(), tensors: tensors.collect() }
    }

    /// Routers of zeros always choose the same experts.
    pub fn with_fixed_routing(mut self) -> Self {
        for name in self.names_ending_in("ffn_gate_inp.weight") {
            self.tensor(&name).1.fill(0);
        }
        self
    }

    pub fn tensor(&mut self, name: &str) -> &mut (TensorSpec, Vec<u8>) {
        self.tensors.iter_mut().find(|(spec, _)| spec.name == name).unwrap()
    }

    /// Adds an F32 tensor with seeded weights.
    pub fn add(&mut self, name: &str, shape: &[u64]) {
        let spec = TensorSpec { name: name.into(), kind: TensorType::F32, shape: shape.into() };
        self.tensors.push((spec.clone(), fill(&spec)));
    }

    /// The key `name` of the model's architecture.
    pub fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture())
    }

    /// Sets the key `name` of the model's architecture.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.metadata.set(&self.key(name), value);
    }

    /// Gives the architecture another name, in its keys too.
    pub fn rename_architecture(&mut self, new: &str) {
        let old_prefix = self.key("");
        for (key, value) in std::mem::take(&mut self.metadata).iter() {
            let key = key.strip_prefix(&old_prefix).map_or(key.into(), |name| format!("{new}.{name}"));
            self.metadata.set(&key, value.clone());
        }
        self.metadata.set("general.architecture", new);
    }

    /// Gives a tensor another type, and zeros.
    pub fn retype(&mut self, name: &str, kind: TensorType) {
        let (spec, bytes) = self.tensor(name);
        spec.kind = kind;
        *bytes = vec![0; kind.bytes_for(spec.shape.iter().product::<u64>() as usize)];
    }

    /// Multiplies each weight of an F32 tensor by the next result of `factor`.
    pub fn scale(&mut self, name: &str, mut factor: impl FnMut() -> f32) {
        let (spec, bytes) = self.tensor(name);
        assert_eq!(spec.kind, TensorType::F32, "{name}");
        for word in bytes.as_chunks_mut().0 {
            *word = (f32::from_le_bytes(*word) * factor()).to_le_bytes();
        }
    }

    /// The names of the tensors whose names end in `suffix`, in the file's order.
    pub fn names_ending_in(&self, suffix: &str) -> Vec<String> {
        self.tensors.iter().map(|(spec, _)| spec.name.clone()).filter(|name| name.ends_with(suffix)).collect()
    }

    /// The model with the same weights as F32. Products with those do not round the activations to 8 bits.
    pub fn dequantized(mut self) -> Self {
        for (spec, bytes) in self.tensors.iter_mut().filter(|(spec, _)| spec.kind.is_quantized()) {
            let mut values = vec![0.0; spec.shape.iter().product::<u64>() as usize];
            spec.kind.dequantize(bytes, &mut values);
            spec.kind = TensorType::F32;
            *bytes = bytemuck::cast_slice(&values).to_vec();
        }
        self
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
            spec.kind = TensorType::Q8_0;
            *bytes = values.chunks(32).flat_map(block).collect();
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
        // One matrix cannot have two scales.
        if !self.names_ending_in("gate_exps.scale").is_empty() {
            return None;
        }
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

    /// Writes `count` shards and returns their names. The first has no tensors, and the others take one each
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
    for bytes in contents {
        writer.write(bytes).unwrap();
    }
    writer.finish().unwrap();
}
