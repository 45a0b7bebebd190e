//! The settings and tensors that Llama and the dense models after it have in common.

use serde_json::{Value, json};

use super::config::Config;
use super::convert::{Conversion, RowMap};
use super::recipe::{MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, set_architecture};
use super::rope::Rope;
use crate::error::{Result, fail};
use crate::gguf::Metadata;

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const OUTPUT: &str = "lm_head.weight";

/// How a family's queries, keys and values differ from plain projections.
#[derive(Clone, Copy, PartialEq)]
pub enum Attention {
    /// In a GGUF, the values that RoPE pairs are side by side, as in Llama.
    Permuted,
    /// Each has a bias, as in Qwen2.
    Biased,
    /// Each head's query and key are normalized, as in Qwen3.
    Normalized,
}

pub struct Decoder {
    pub vocabulary_size: u32,
    pub context_length: u32,
    pub head_width: u32,
    pub ties_embeddings: bool,
    width: u32,
    inner: u32,
    layers: u32,
    heads: u32,
    kv_heads: u32,
    epsilon: f32,
    rope: Rope,
}

impl Decoder {
    /// Without a `head_dim` or a `default_head_width`, the heads share the model's width.
    pub fn read(config: &mut Config, default_head_width: Option<u32>) -> Result<Self> {
        let width = config.require_count("hidden_size", MAX_WIDTH)?;
        let heads = config.require_count("num_attention_heads", width)?;
        let kv_heads = config.count("num_key_value_heads", heads)?.unwrap_or(heads);
        let head_width =
            config.count("head_dim", MAX_WIDTH / heads)?.or(default_head_width).unwrap_or(width / heads);
        if !heads.is_multiple_of(kv_heads) {
            fail!(Model, "its {heads} heads cannot share {kv_heads} key heads evenly");
        }
        if !head_width.is_multiple_of(2) {
            fail!(Model, "its heads have {head_width} values, and RoPE needs pairs");
        }
        let layers = config.require_count("num_hidden_layers", MAX_LAYERS)?;
        for (key, default) in [
            ("quantization_config", Value::Null),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("partial_rotary_factor", json!(1)),
            ("use_sliding_window", json!(false)),
            ("is_causal", json!(true)),
            ("layer_types", json!(vec!["full_attention"; layers as usize])),
        ] {
            config.require_default(key, default)?;
        }
        config.skip(&["max_window_layers"]);
        let context_length = config.require_count("max_position_embeddings", u32::MAX)?;
        Ok(Self {
            vocabulary_size: config.require_count("vocab_size", MAX_VOCABULARY)?,
            context_length,
            head_width,
            ties_embeddings: config.take("tie_word_embeddings", "true or false", Value::as_bool)?
                == Some(true),
            width,
            inner: config.require_count("intermediate_size", MAX_WIDTH)?,
            layers,
            heads,
            kv_heads,
            epsilon: config.positive_float("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::read(config, context_length)?,
        })
    }

    pub fn write_metadata(&self, architecture: &str, metadata: &mut Metadata) {
        let counts = [
            ("block_count", self.layers),
            ("context_length", self.context_length),
            ("embedding_length", self.width),
            ("feed_forward_length", self.inner),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
        ];
        let floats = [("attention.layer_norm_rms_epsilon", self.epsilon)];
        set_architecture(metadata, architecture, &counts, &floats);
        self.rope.write_metadata(architecture, metadata);
    }

    /// The shape of the embedding, and of the head.
    pub fn table_shape(&self) -> [u64; 2] {
        [self.vocabulary_size, self.width].map(u64::from)
    }

    /// The matrix that gives the logits. A checkpoint with tied embeddings usually lacks it.
    pub fn head(&self) -> Conversion {
        Conversion::new("output", OUTPUT, &self.table_shape()).optional_if(self.ties_embeddings)
    }

    /// All tensors but the head. Their sources lack the prefix `model.`.
    pub fn tensors(&self, attention: Attention) -> Vec<Conversion> {
        let [width, inner, head_dim] = [self.width, self.inner, self.head_width].map(u64::from);
        let [query_rows, key_rows] = [self.heads, self.kv_heads].map(|count| u64::from(count) * head_dim);
        let rotated = match attention {
            Attention::Permuted => RowMap::RopePermutation { head_dim },
            Attention::Biased | Attention::Normalized => RowMap::Identity,
        };
        let mut tensors = vec![
            Conversion::new("token_embd", EMBEDDING, &self.table_shape()),
            Conversion::new("output_norm", "norm.weight", &[width]),
        ];
        tensors.extend(self.rope.factors(self.head_width));
        for layer in 0..self.layers {
            let with_bias = |name: &str, source: &str, shape: &[u64]| {
                Conversion::with_bias(
                    &format!("blk.{layer}.{name}"),
                    &format!("layers.{layer}.{source}"),
                    shape,
                )
            };
            let tensor = |name: &str, source: &str, shape: &[u64]| {
                let [weight, _] = with_bias(name, source, shape);
                weight
            };
            tensors.push(tensor("attn_norm", "input_layernorm", &[width]));
            for (name, source, rows, order) in [
                ("attn_q", "self_attn.q_proj", query_rows, rotated),
                ("attn_k", "self_attn.k_proj", key_rows, rotated),
                ("attn_v", "self_attn.v_proj", key_rows, RowMap::Identity),
            ] {
                let [weight, bias] = with_bias(name, source, &[rows, width]);
                tensors.push(weight.with_rows(order));
                tensors.extend((attention == Attention::Biased).then_some(bias));
            }
            if attention == Attention::Normalized {
                tensors.push(tensor("attn_q_norm", "self_attn.q_norm", &[head_dim]));
                tensors.push(tensor("attn_k_norm", "self_attn.k_norm", &[head_dim]));
            }
            tensors.extend([
                tensor("attn_output", "self_attn.o_proj", &[width, query_rows]),
                tensor("ffn_norm", "post_attention_layernorm", &[width]),
                tensor("ffn_gate", "mlp.gate_proj", &[inner, width]),
                tensor("ffn_up", "mlp.up_proj", &[inner, width]),
                tensor("ffn_down", "mlp.down_proj", &[width, inner]),
            ]);
        }
        tensors
    }
}
