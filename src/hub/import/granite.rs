//! How Granite MoE's settings and tensors are named in transformers and in a GGUF.

use serde_json::{Value, json};

use super::config::{Config, as_positive_float};
use super::convert::{Conversion, RowMap};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

const CLASS: &str = "GraniteMoeForCausalLM";
const ARCHITECTURE: &str = "granitemoe";
/// The output matrix, which a model with tied embeddings may leave out.
pub const OUTPUT: &str = "lm_head.weight";

// These limits are far above any real model's sizes, and low enough that no tensor's size overflows.
const MAX_LAYERS: u32 = 1 << 12;
const MAX_EXPERTS: u32 = 1 << 16;
const MAX_WIDTH: u32 = 1 << 20;
const MAX_VOCABULARY: u32 = 1 << 22;

/// For each float setting: its key in `config.json`, its key in a GGUF, and its default in transformers.
const FLOAT_KEYS: [(&str, &str, f32); 5] = [
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6),
    ("attention_multiplier", "attention.scale", 1.0),
    ("embedding_multiplier", "embedding_scale", 1.0),
    ("residual_multiplier", "residual_scale", 1.0),
    ("logits_scaling", "logit_scale", 1.0),
];
const DEFAULT_ROPE_BASE: f32 = 10_000.0;

/// The sizes that decide the tensors' shapes.
pub struct Granite {
    /// The rows of the embedding, which may be more than the tokenizer has tokens.
    pub vocabulary_size: u32,
    layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    experts: u32,
    head_dim: u32,
    kv_heads: u32,
    ties_embeddings: bool,
}

impl Granite {
    /// Moves the architecture's settings from `config` to `metadata`, and refuses what a GGUF cannot express.
    pub fn read(config: &mut Config, metadata: &mut Metadata) -> Result<Self> {
        let class =
            config.take("architectures", "a list of names", |list| list[0].as_str().map(String::from))?;
        if class.as_deref() != Some(CLASS) {
            let class = class.as_deref().unwrap_or("an unnamed architecture").escape_debug();
            fail!(Model, "it has only safetensors, of {class}, and preheat imports only {CLASS}");
        }
        let hidden_size = config.require_count("hidden_size", MAX_WIDTH)?;
        let heads = config.require_count("num_attention_heads", hidden_size)?;
        let kv_heads = config.count("num_key_value_heads", heads)?.unwrap_or(heads);
        if !hidden_size.is_multiple_of(2 * heads) || !heads.is_multiple_of(kv_heads) {
            fail!(
                Model,
                "{heads} heads with {kv_heads} key heads do not divide a hidden_size of {hidden_size}"
            );
        }
        let model = Self {
            vocabulary_size: config.require_count("vocab_size", MAX_VOCABULARY)?,
            layers: config.require_count("num_hidden_layers", MAX_LAYERS)?,
            hidden_size,
            intermediate_size: config.require_count("intermediate_size", MAX_WIDTH)?,
            experts: config.require_count("num_local_experts", MAX_EXPERTS)?,
            head_dim: hidden_size / heads,
            kv_heads,
            ties_embeddings: config.take("tie_word_embeddings", "true or false", Value::as_bool)?
                == Some(true),
        };
        for (key, default) in [
            ("quantization_config", Value::Null),
            ("hidden_act", json!("silu")),
            ("activation_function", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("head_dim", json!(model.head_dim)),
            ("partial_rotary_factor", json!(1)),
            ("position_embedding_type", json!("rope")),
            ("shared_intermediate_size", json!(0)),
            ("sliding_window", Value::Null),
            ("layer_types", json!(vec!["full_attention"; model.layers as usize])),
        ] {
            config.require_default(key, default)?;
        }

        metadata.set("general.architecture", ARCHITECTURE);
        for (key, count) in [
            ("vocab_size", model.vocabulary_size),
            ("block_count", model.layers),
            ("context_length", config.require_count("max_position_embeddings", u32::MAX)?),
            ("embedding_length", hidden_size),
            ("feed_forward_length", model.intermediate_size),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("rope.dimension_count", model.head_dim),
            ("expert_count", model.experts),
            ("expert_used_count", config.require_count("num_experts_per_tok", model.experts)?),
        ] {
            metadata.set(&format!("{ARCHITECTURE}.{key}"), count);
        }
        for (source, key, default) in FLOAT_KEYS {
            metadata.set(&format!("{ARCHITECTURE}.{key}"), config.positive_float(source)?.unwrap_or(default));
        }
        metadata.set(&format!("{ARCHITECTURE}.rope.freq_base"), rope_base(config)?);
        Ok(model)
    }

    /// The GGUF's tensors, each with its source. `has_output` says that the checkpoint holds [`OUTPUT`].
    pub fn tensors(&self, has_output: bool) -> Vec<Conversion> {
        let vocabulary = u64::from(self.vocabulary_size);
        let hidden_size = u64::from(self.hidden_size);
        let intermediate_size = u64::from(self.intermediate_size);
        let experts = u64::from(self.experts);
        let head_dim = u64::from(self.head_dim);
        let kv_width = head_dim * u64::from(self.kv_heads);
        let rope = RowMap::RopePermutation { head_dim };
        let half = |index| RowMap::FusedHalf { index, rows: intermediate_size };

        let mut tensors = vec![
            Conversion::new("token_embd", "model.embed_tokens.weight", &[vocabulary, hidden_size]),
            Conversion::new("output_norm", "model.norm.weight", &[hidden_size]).unquantized(),
        ];
        if has_output || !self.ties_embeddings {
            tensors.push(Conversion::new("output", OUTPUT, &[vocabulary, hidden_size]));
        }
        for layer in 0..self.layers {
            let tensor = |name: &str, source: &str, shape: &[u64]| {
                Conversion::new(
                    &format!("blk.{layer}.{name}"),
                    &format!("model.layers.{layer}.{source}.weight"),
                    shape,
                )
            };
            // Each expert's gate and up projections are one fused matrix in the checkpoint, the gate first.
            let gate_up = |name| {
                tensor(name, "block_sparse_moe.input_linear", &[experts, 2 * intermediate_size, hidden_size])
            };
            tensors.extend([
                tensor("attn_norm", "input_layernorm", &[hidden_size]).unquantized(),
                tensor("attn_q", "self_attn.q_proj", &[hidden_size, hidden_size]).with_rows(rope),
                tensor("attn_k", "self_attn.k_proj", &[kv_width, hidden_size]).with_rows(rope),
                tensor("attn_v", "self_attn.v_proj", &[kv_width, hidden_size]),
                tensor("attn_output", "self_attn.o_proj", &[hidden_size, hidden_size]),
                tensor("ffn_norm", "post_attention_layernorm", &[hidden_size]).unquantized(),
                tensor("ffn_gate_inp", "block_sparse_moe.router.layer", &[experts, hidden_size])
                    .unquantized(),
                gate_up("ffn_gate_exps").with_rows(half(0)),
                gate_up("ffn_up_exps").with_rows(half(1)),
                tensor(
                    "ffn_down_exps",
                    "block_sparse_moe.output_linear",
                    &[experts, hidden_size, intermediate_size],
                ),
            ]);
        }
        tensors
    }
}

/// transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`.
fn rope_base(config: &mut Config) -> Result<f32> {
    // Gives `None` if the parameters ask for scaling, and otherwise the base if they have one.
    let unscaled_base = |parameters: &Value| {
        let mut base = None;
        for (key, value) in parameters.as_object()? {
            match key.as_str() {
                "rope_theta" => base = Some(as_positive_float(value)?),
                "rope_type" | "type" if value == "default" => {}
                _ => return None,
            }
        }
        Some(base)
    };
    let mut base = config.positive_float("rope_theta")?;
    for key in ["rope_scaling", "rope_parameters"] {
        if let Some(Some(nested_base)) = config.take(key, "RoPE without scaling", unscaled_base)? {
            base = Some(nested_base);
        }
    }
    Ok(base.unwrap_or(DEFAULT_ROPE_BASE))
}
