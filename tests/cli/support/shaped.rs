//! Models that run, with the layers and experts of large published ones and random weights.

use std::collections::HashMap;

use preheat::unstable::{Strings, TensorSpec, TensorType};

use super::fill::fill;
use super::hollow::Hollow;
use super::model::Model;
use super::sandbox::VOCABULARY;

pub const QWEN: &str = "qwen3.6-35b-a3b";
pub const GPT_OSS: &str = "gpt-oss-120b";
pub const DEEPSEEK: &str = "deepseek-v3";
pub const SHAPES: [&str; 3] = [QWEN, GPT_OSS, DEEPSEEK];

/// A header that can be cut down before it gets its weights.
pub struct Shaped(Hollow);

impl Shaped {
    /// All of the layers and experts of one of [`SHAPES`], with a residual stream of 64 values.
    pub fn narrow(name: &str) -> Self {
        Self(Hollow::in_folder("tests/data/shapes", name))
    }

    /// One of [`SHAPES`] with its real matrices, in the types of the narrow one. Cut it down, or it is very large.
    pub fn wide(name: &str) -> Self {
        let mut hollow = Hollow::named(if name == DEEPSEEK { "deepseek-v3-0324-unsloth" } else { name });
        for tensor in hollow.tensors.iter_mut().filter(|tensor| tensor.kind.is_quantized()) {
            let has_more_bits = matches!(tensor.kind, TensorType::Q6_K | TensorType::Q8_0);
            tensor.kind = if has_more_bits { TensorType::Q8_0 } else { TensorType::Q4_0 };
        }
        Self(hollow).vocabulary(VOCABULARY)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.0.metadata.require::<&str>("general.architecture").unwrap())
    }

    /// Keeps the first `count` blocks. Qwen's fourth is its first with attention, and DeepSeek's its first with experts.
    pub fn blocks(mut self, count: u32) -> Self {
        let block_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<u32>().ok();
        self.0.tensors.retain(|tensor| block_of(&tensor.name).is_none_or(|block| block < count));
        self.0.metadata.set(&self.key("block_count"), count);
        self
    }

    /// Keeps `count` experts in each layer. DeepSeek's are in 8 groups, and it needs at least 16.
    pub fn experts(mut self, count: u32) -> Self {
        let parts = ["_exps.", "ffn_gate_inp.", "exp_probs_b."];
        for tensor in &mut self.0.tensors {
            if parts.iter().any(|part| tensor.name.contains(part)) {
                *tensor.shape.last_mut().unwrap() = count.into();
            }
        }
        self.0.metadata.set(&self.key("expert_count"), count);
        self
    }

    /// It must be at least [`VOCABULARY`].
    pub fn vocabulary(mut self, tokens: usize) -> Self {
        for tensor in &mut self.0.tensors {
            if ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str()) {
                tensor.shape[1] = tokens as u64;
            }
        }
        self.0.metadata.remove(&self.key("vocab_size"));
        self
    }

    /// The model, with the tokenizer of [`Model::small`] and further tokens as needed.
    pub fn model(self) -> Model {
        const NORMAL_TOKEN: i32 = 1;
        let Hollow { mut metadata, tensors, .. } = self.0;
        let small = Model::small().metadata;
        for (key, value) in small.iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
            metadata.set(key, value.clone());
        }
        let count =
            tensors.iter().find(|tensor| tensor.name == "token_embd.weight").unwrap().shape[1] as usize;
        let known = small.require::<&Strings>("tokenizer.ggml.tokens").unwrap().iter().map(<[u8]>::to_vec);
        let further = (VOCABULARY..count).map(|id| format!("word{id}").into_bytes());
        metadata.set("tokenizer.ggml.tokens", known.chain(further).collect::<Strings>());
        let kinds: Vec<i64> = small.require("tokenizer.ggml.token_type").unwrap();
        let mut kinds: Vec<_> = kinds.into_iter().map(|kind| kind as i32).collect();
        kinds.resize(count, NORMAL_TOKEN);
        metadata.set("tokenizer.ggml.token_type", &kinds[..]);

        let mut pools = HashMap::new();
        let tensors = tensors.into_iter().enumerate().map(|(index, spec)| {
            let is_large = spec.kind.is_quantized() && spec.shape.iter().product::<u64>() > 100_000;
            let bytes = if is_large { fill_from_pool(&spec, index, &mut pools) } else { fill(&spec) };
            (spec, bytes)
        });
        Model { metadata, tensors: tensors.collect() }
    }
}

/// Repeats a pool of random blocks, from a place that depends on `index`. That is far quicker than [`fill`].
fn fill_from_pool(
    spec: &TensorSpec,
    index: usize,
    pools: &mut HashMap<(TensorType, u64), Vec<u8>>,
) -> Vec<u8> {
    /// It is prime, so no two of a tensor's experts are the same.
    const POOL_ROWS: u64 = 1021;
    let width = spec.shape[0];
    let pool = pools.entry((spec.kind, width)).or_insert_with(|| {
        let rows = if width > 256 { 61 } else { POOL_ROWS };
        fill(&TensorSpec { name: "pool.weight".into(), kind: spec.kind, shape: vec![width, rows] })
    });
    let length = spec.kind.bytes_for(spec.shape.iter().product::<u64>() as usize);
    let start = index * 7 * spec.kind.block().1 % pool.len();
    let mut bytes = [&pool[start..], &pool[..start]].concat().repeat(length.div_ceil(pool.len()));
    bytes.truncate(length);
    bytes
}
