//! Granite models of any shape, for comparing one device with another where no reference is recorded.

use preheat::unstable::{TensorSpec, TensorType};

use super::fill::fill;
use super::model::Model;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kind: TensorType,
    pub blocks: u32,
    pub width: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_width: u32,
    pub experts: u32,
    pub top_k: u32,
    /// The hidden width of an expert.
    pub inner: u32,
    /// Whether each block has a shared expert, and biases in its attention.
    pub extras: bool,
}

impl Shape {
    pub const SMALL: Self = Self {
        kind: TensorType::F32,
        blocks: 4,
        width: 64,
        heads: 4,
        kv_heads: 2,
        head_width: 16,
        experts: 12,
        top_k: 3,
        inner: 32,
        extras: false,
    };

    /// A model of this shape, with the vocabulary and the context of [`Model::small`].
    pub fn model(self) -> Model {
        let Self { kind, blocks, width, heads, kv_heads, head_width, experts, top_k, inner, extras } = self;
        let mut model = Model { tensors: Vec::new(), ..Model::small() };
        for (key, value) in [
            ("block_count", blocks),
            ("embedding_length", width),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_width),
            ("attention.value_length", head_width),
            ("rope.dimension_count", head_width / 4 * 2),
            ("expert_count", experts),
            ("expert_used_count", top_k),
        ] {
            model.metadata.set(&format!("granitemoe.{key}"), value);
        }
        let mut add = |name: String, kind, shape: &[u32]| {
            let spec = TensorSpec { name, kind, shape: shape.iter().map(|&size| size.into()).collect() };
            model.tensors.push((spec.clone(), fill(&spec)));
        };
        add("token_embd.weight".into(), kind, &[width, 320]);
        add("output_norm.weight".into(), TensorType::F32, &[width]);
        for block in 0..blocks {
            let mut add = |name: &str, kind, shape: &[u32]| add(format!("blk.{block}.{name}"), kind, shape);
            add("attn_norm.weight", TensorType::F32, &[width]);
            add("ffn_norm.weight", TensorType::F32, &[width]);
            add("ffn_gate_inp.weight", TensorType::F32, &[width, experts]);
            let query_width = heads * head_width;
            let kv_width = kv_heads * head_width;
            for (part, shape) in [
                ("q", [width, query_width]),
                ("k", [width, kv_width]),
                ("v", [width, kv_width]),
                ("output", [query_width, width]),
            ] {
                add(&format!("attn_{part}.weight"), kind, &shape);
                if extras {
                    add(&format!("attn_{part}.bias"), TensorType::F32, &shape[1..]);
                }
            }
            for (part, [from, to]) in
                [("gate", [width, inner]), ("up", [width, inner]), ("down", [inner, width])]
            {
                add(&format!("ffn_{part}_exps.weight"), kind, &[from, to, experts]);
                if extras {
                    add(&format!("ffn_{part}_shexp.weight"), kind, &[from, to]);
                }
            }
        }
        model
    }
}
