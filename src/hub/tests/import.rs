//! Importing a tiny generated Granite MoE.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::mock::Mock;
use crate::gguf::{Gguf, Strings, Tensor};
use crate::hub::Freshness::Cached;
use preheat_quant::TensorType;

const WIDTH: usize = 32;
/// No multiple of 32, so that the down projection cannot be Q8_0.
const EXPERT_WIDTH: usize = 3;
const VALUE_PROJECTION: &str = "model.layers.0.self_attn.v_proj.weight";

/// A repository's sources, to be altered before they are served.
pub struct Sources {
    /// The JSON files, by their names without the extension.
    pub json: Value,
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Sources {
    fn new() -> Self {
        let layer = |name| format!("model.layers.0.{name}.weight");
        let shapes = [
            ("model.embed_tokens.weight".into(), vec![7, WIDTH]),
            ("model.norm.weight".into(), vec![WIDTH]),
            (layer("input_layernorm"), vec![WIDTH]),
            (layer("post_attention_layernorm"), vec![WIDTH]),
            (layer("self_attn.q_proj"), vec![WIDTH, WIDTH]),
            (layer("self_attn.k_proj"), vec![8, WIDTH]),
            (layer("self_attn.v_proj"), vec![8, WIDTH]),
            (layer("self_attn.o_proj"), vec![WIDTH, WIDTH]),
            (layer("block_sparse_moe.router.layer"), vec![2, WIDTH]),
            (layer("block_sparse_moe.input_linear"), vec![2, 2 * EXPERT_WIDTH, WIDTH]),
            (layer("block_sparse_moe.output_linear"), vec![2, WIDTH, EXPERT_WIDTH]),
        ];
        let json = json!({
            "config": {
                "architectures": ["GraniteMoeForCausalLM"], "hidden_size": WIDTH, "vocab_size": 7,
                "intermediate_size": EXPERT_WIDTH, "num_hidden_layers": 1, "max_position_embeddings": 64,
                "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": true,
                "num_local_experts": 2, "num_experts_per_tok": 1, "logits_scaling": 6, "pad_token_id": 1,
                "rope_scaling": null, "rope_parameters": { "rope_type": "default", "rope_theta": 500.0 }
            },
            "tokenizer": {
                "model": { "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] },
                "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
                "added_tokens": [{ "id": 3, "content": "<end>", "special": true }, { "id": 4, "content": "<think>" }]
            },
            "tokenizer_config": {
                "added_tokens_decoder": { "5": { "content": "<|role|>" } },
                "eos_token": { "content": "<end>" }, "chat_template": "{{ messages }}"
            }
        });
        Self::of(json, shapes)
    }

    /// Every weight is the number of its row, so that an output row says where it came from.
    pub fn of(json: Value, shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        let fill = |(name, shape): (String, Vec<usize>)| {
            let weights = 0..shape.iter().product::<usize>();
            let values = weights.map(|index| (index / shape[shape.len() - 1]) as f32).collect();
            (name, (shape, values))
        };
        Self { json, tensors: shapes.into_iter().map(fill).collect() }
    }

    pub fn serve(mut self, dtype: Dtype, shards: usize) -> Mock {
        let encode = |&value: &f32| match dtype {
            Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let mut files = Vec::new();
        for shard in 0..shards {
            let file =
                if shards == 1 { "model.safetensors".into() } else { format!("part{shard}.safetensors") };
            let mut encoded = Vec::new();
            for (name, (shape, values)) in self.tensors.iter().skip(shard).step_by(shards) {
                self.json["model.safetensors.index"]["weight_map"][name] = json!(file);
                encoded.push((name, shape, Vec::from_iter(values.iter().flat_map(encode))));
            }
            let views = encoded
                .iter()
                .map(|(name, shape, bytes)| (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap()));
            files.push((file, safetensors::serialize(views, None).unwrap()));
        }
        let documents = self.json.as_object().unwrap().iter();
        files.extend(documents.map(|(name, value)| (format!("{name}.json"), value.to_string().into_bytes())));
        Mock::new(files)
    }
}

pub fn plain() -> Mock {
    Sources::new().serve(Dtype::BF16, 1)
}

/// For each row of a tensor, the source row that it came from. Asserts that every weight of the row says the same,
/// to within the error of quantizing.
pub fn source_rows(model: &Gguf, tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.extent.bytes as usize];
    let mut values = vec![f32::NAN; tensor.shape.iter().product::<u64>() as usize];
    model.read(tensor.extent, &mut bytes).unwrap();
    tensor.kind.dequantize(&bytes, &mut values);
    let mut rows = Vec::new();
    for row in values.chunks(tensor.shape[0] as usize) {
        let source_row = row[0].round() as u8;
        let expected = f32::from(source_row);
        for value in row {
            assert!((value - expected).abs() <= 0.001 * expected, "{}: {row:?}", tensor.name);
        }
        rows.push(source_row);
    }
    rows
}

#[test]
fn rearranges_and_quantizes_tensors() {
    use TensorType::{F16, F32, Q8_0};
    // A head has four rows, and RoPE's permutation swaps the middle two.
    let permuted = |heads: u8| (0..heads).flat_map(|head| [0, 2, 1, 3].map(|row| 4 * head + row)).collect();
    let expected: [(&str, TensorType, Vec<u64>, Vec<u8>); 12] = [
        ("token_embd", Q8_0, vec![32, 7], (0..7).collect()),
        ("output_norm", F32, vec![32], vec![0]),
        ("blk.0.attn_norm", F32, vec![32], vec![0]),
        ("blk.0.attn_q", Q8_0, vec![32, 32], permuted(8)),
        ("blk.0.attn_k", Q8_0, vec![32, 8], permuted(2)),
        ("blk.0.attn_v", Q8_0, vec![32, 8], (0..8).collect()),
        ("blk.0.attn_output", Q8_0, vec![32, 32], (0..32).collect()),
        ("blk.0.ffn_norm", F32, vec![32], vec![0]),
        ("blk.0.ffn_gate_inp", F32, vec![32, 2], vec![0, 1]),
        ("blk.0.ffn_gate_exps", Q8_0, vec![32, 3, 2], vec![0, 1, 2, 6, 7, 8]),
        ("blk.0.ffn_up_exps", Q8_0, vec![32, 3, 2], vec![3, 4, 5, 9, 10, 11]),
        ("blk.0.ffn_down_exps", F16, vec![3, 32, 2], (0..64).collect()),
    ];
    let model = Gguf::open(&plain().pull()).unwrap();
    assert_eq!(model.tensors().len(), expected.len());
    for (name, kind, shape, rows) in expected {
        let tensor = model.tensor(&format!("{name}.weight")).unwrap();
        assert_eq!(tensor.kind, kind, "{name}");
        assert_eq!(tensor.shape, shape, "{name}");
        assert_eq!(source_rows(&model, tensor), rows, "{name}");
    }
}

#[test]
fn carries_over_settings_and_vocabulary() {
    let keys = Gguf::open(&plain().pull()).unwrap().metadata;
    for (key, value) in [("logit_scale", 6.0), ("attention.scale", 1.0), ("rope.freq_base", 500.0)] {
        assert_eq!(keys.require::<f32>(&format!("granitemoe.{key}")).unwrap(), value);
    }
    for (key, strings) in
        [("tokens", &["a", "b", "ab", "<end>", "<think>", "<|role|>", "[PAD6]"][..]), ("merges", &["a b"])]
    {
        assert_eq!(
            keys.require::<&Strings>(&format!("tokenizer.ggml.{key}")).unwrap(),
            &Strings::from_iter(strings)
        );
    }
    assert_eq!(keys.require::<Vec<u32>>("tokenizer.ggml.token_type").unwrap(), [1, 1, 1, 3, 4, 3, 5]);
    assert_eq!(keys.require::<u32>("tokenizer.ggml.eos_token_id").unwrap(), 3);
    assert_eq!(keys.require::<u32>("tokenizer.ggml.padding_token_id").unwrap(), 1);
    assert_eq!(keys.require::<&str>("tokenizer.chat_template").unwrap(), "{{ messages }}");
}

#[test]
fn shards_and_float_types_give_the_same_file() {
    let expected = fs::read(plain().pull()).unwrap();
    for (dtype, shards) in [(Dtype::F16, 3), (Dtype::F32, 1)] {
        assert_eq!(fs::read(Sources::new().serve(dtype, shards).pull()).unwrap(), expected);
    }
}

#[test]
fn imports_again_only_when_a_source_changes() {
    let mock = plain();
    let path = mock.pull();
    fs::remove_dir_all(mock.in_cache("")).unwrap();
    mock.state().transfers.clear();
    mock.state().commit = "b".repeat(40);
    mock.state().files.insert("README.md".into(), b"news".into());
    assert_eq!(mock.pull(), path);
    assert_eq!(mock.obtain(":q8_0", Cached).unwrap(), path);
    assert!(mock.state().transfers.is_empty());
    assert!(mock.obtain(":Q4_K_M", Cached).unwrap_err().to_string().contains("imported as Q8_0"));

    mock.state().commit = "c".repeat(40);
    mock.state().files.insert("chat_template.jinja".into(), b"new".into());
    mock.pull();
    let keys = Gguf::open(&mock.cached().unwrap()).unwrap().metadata;
    assert_eq!(keys.require::<&str>("tokenizer.chat_template").unwrap(), "new");
}

#[test]
fn redoes_a_killed_import_from_the_cache_alone() {
    let mut mock = plain();
    let path = mock.pull();
    let expected = fs::read(&path).unwrap();
    let leftover = path.parent().unwrap().with_file_name("incomplete");
    fs::remove_file(&path).unwrap();
    fs::write(&leftover, vec![1; 2 * expected.len()]).unwrap();
    assert_eq!(mock.cached(), None);
    mock.settings.offline = true;
    assert_eq!(mock.obtain("", Cached).unwrap(), path);
    assert_eq!(fs::read(&path).unwrap(), expected);
    assert!(!leftover.exists());
}

#[test]
fn refuses_what_it_would_drop_before_fetching_weights() {
    for (file, key, value, expected) in [
        ("config", "architectures", json!(["GPT2LMHeadModel"]), "imports only GraniteMoeForCausalLM"),
        ("config", "rope_scaling", json!({ "rope_type": "yarn", "factor": 4 }), "rope_scaling"),
        ("config", "attention_bias", json!(true), "attention_bias"),
        ("config", "hidden_act", json!("gelu"), "hidden_act"),
        ("config", "head_dim", json!(8), "head_dim"),
        ("config", "logits_scaling", json!(0), "logits_scaling"),
        ("config", "num_attention_heads", json!(0), "num_attention_heads"),
        ("config", "num_experts_per_tok", json!(3), "from 1 to 2"),
        ("config", "vocab_size", json!(5), "has the id 5"),
        ("tokenizer", "normalizer", json!({ "type": "NFC" }), "normalizer"),
        ("tokenizer", "pre_tokenizer", json!({ "type": "Metaspace" }), "pre_tokenizer"),
        ("tokenizer_config", "add_bos_token", json!(true), "add_bos_token"),
    ] {
        let mut sources = Sources::new();
        sources.json[file][key] = value;
        let mock = sources.serve(Dtype::BF16, 1);
        mock.assert_refused(expected);
        assert!(!mock.state().transfers.is_empty(), "{key}");
        let allowed = if key == "architectures" { "config.json" } else { ".json" };
        assert!(mock.state().transfers.iter().all(|(path, _)| path.ends_with(allowed)), "{key}");
    }
}

#[test]
fn refuses_weights_that_do_not_fit_the_settings() {
    let refused = |expected, alter: fn(&mut Sources)| {
        let mut sources = Sources::new();
        alter(&mut sources);
        let mock = sources.serve(Dtype::BF16, 1);
        mock.assert_refused(expected);
        assert_eq!(mock.cached(), None);
    };
    refused("lacks the tensor lm_head", |sources| {
        sources.json["config"]["tie_word_embeddings"] = json!(false)
    });
    refused("implies [8, 32]", |sources| sources.tensors.get_mut(VALUE_PROJECTION).unwrap().0.reverse());
    refused("weight NaN", |sources| sources.tensors.get_mut(VALUE_PROJECTION).unwrap().1[9] = f32::NAN);
    refused("no place for", |sources| drop(sources.tensors.insert("bias".into(), (vec![1], vec![0.0]))));

    let mock = plain();
    mock.state().files.get_mut("model.safetensors").unwrap().pop();
    mock.assert_refused("not a valid safetensors file");
}
