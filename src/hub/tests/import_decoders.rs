//! Importing tiny generated models of Llama's kind.

use preheat_quant::TensorType;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::import::{Sources, source_rows};
use crate::gguf::Gguf;
use crate::hub::Freshness::Cached;
use crate::text::Tokenizer;

const WIDTH: usize = 32;
const VOCABULARY: usize = 12;
/// The heads are wider than their share of the model's width, as in Mistral NeMo.
const QUERY_ROWS: usize = 64;
const KEY_ROWS: usize = 8;
const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A model of one layer with tied embeddings, which has the tensors of its `class`, and Llama 3's kind of tokenizer.
fn decoder(class: &str) -> Sources {
    let layer = |name: &str| format!("model.layers.0.{name}");
    let mut shapes = vec![
        ("model.embed_tokens.weight".into(), vec![VOCABULARY, WIDTH]),
        ("model.norm.weight".into(), vec![WIDTH]),
        (layer("input_layernorm.weight"), vec![WIDTH]),
        (layer("post_attention_layernorm.weight"), vec![WIDTH]),
        (layer("self_attn.o_proj.weight"), vec![WIDTH, QUERY_ROWS]),
        (layer("mlp.gate_proj.weight"), vec![96, WIDTH]),
        (layer("mlp.up_proj.weight"), vec![96, WIDTH]),
        (layer("mlp.down_proj.weight"), vec![WIDTH, 96]),
    ];
    for (part, rows) in [("q", QUERY_ROWS), ("k", KEY_ROWS), ("v", KEY_ROWS)] {
        shapes.push((layer(&format!("self_attn.{part}_proj.weight")), vec![rows, WIDTH]));
        match class {
            "Qwen2ForCausalLM" => shapes.push((layer(&format!("self_attn.{part}_proj.bias")), vec![rows])),
            "Qwen3ForCausalLM" if part != "v" => {
                shapes.push((layer(&format!("self_attn.{part}_norm.weight")), vec![8]));
            }
            _ => {}
        }
    }
    let adds_bos = json!([{ "SpecialToken": { "id": "<s>" } }, { "Sequence": {} }]);
    let json = json!({
        "config": {
            "architectures": [class], "hidden_size": WIDTH, "vocab_size": VOCABULARY, "intermediate_size": 96,
            "num_hidden_layers": 1, "max_position_embeddings": 16384, "num_attention_heads": 8,
            "num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": true, "rope_theta": 500000.0,
            "eos_token_id": [2, 0], "pad_token_id": -1, "sliding_window": 4096
        },
        "tokenizer": {
            "added_tokens": [{ "id": 1, "content": "<s>", "special": true }, { "id": 2, "content": "</s>", "special": true }],
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
                { "type": "Split", "pattern": { "Regex": LLAMA3_PATTERN }, "behavior": "Isolated" },
                { "type": "ByteLevel", "add_prefix_space": false, "use_regex": false }
            ] },
            "post_processor": { "type": "Sequence", "processors": [
                { "type": "ByteLevel" }, { "type": "TemplateProcessing", "single": adds_bos }
            ] },
            "model": {
                "vocab": { "a": 3, "b": 4, "ab": 5, "aba": 6, "1": 7, "11": 8 },
                "merges": ["a b", "1 1"], "ignore_merges": true
            }
        }
    });
    Sources::of(json, shapes)
}

fn imported(sources: Sources) -> Gguf {
    Gguf::open(&sources.serve(Dtype::BF16, 2).pull()).unwrap()
}

fn prompt_ids(sources: Sources, text: &str) -> Vec<u32> {
    Tokenizer::from_metadata(&imported(sources).metadata).unwrap().encode_prompt(text).unwrap()
}

#[test]
fn each_class_gets_its_architecture_and_its_order_of_rows() {
    const PERMUTED: [u8; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
    const IN_ORDER: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    for (class, architecture, order, context, extra) in [
        ("LlamaForCausalLM", "llama", PERMUTED, 16384, &[][..]),
        ("MistralForCausalLM", "llama", PERMUTED, 4096, &[]),
        ("Qwen2ForCausalLM", "qwen2", IN_ORDER, 16384, &["q.bias", "k.bias", "v.bias"]),
        ("Qwen3ForCausalLM", "qwen3", IN_ORDER, 16384, &["q_norm.weight", "k_norm.weight"]),
    ] {
        let model = imported(decoder(class));
        let count = |key| model.metadata.require::<u32>(&format!("{architecture}.{key}")).unwrap();
        assert_eq!([count("context_length"), count("attention.key_length")], [context, 8], "{class}");
        assert_eq!(model.metadata.require::<u32>("tokenizer.ggml.eos_token_id").unwrap(), 2);

        let rows = |name| source_rows(&model, model.tensor(&format!("blk.0.attn_{name}.weight")).unwrap());
        let queries = Vec::from_iter((0..8).flat_map(|head| order.map(|row| 8 * head + row)));
        assert_eq!([rows("q"), rows("k"), rows("v")], [queries, order.into(), IN_ORDER.into()], "{class}");
        assert!(extra.iter().all(|name| model.tensor(&format!("blk.0.attn_{name}")).is_some()), "{class}");
        assert_eq!(model.tensors().len(), 11 + extra.len(), "{class}");
    }
}

#[test]
fn a_model_that_generates_is_quantized_unless_a_float_type_is_asked_for() {
    let mock = decoder("LlamaForCausalLM").serve(Dtype::F32, 1);
    for (tag, kind) in [(":bf16", TensorType::BF16), (":F16", TensorType::F16), ("", TensorType::Q8_0)] {
        let model = Gguf::open(&mock.obtain(tag, Cached).unwrap()).unwrap();
        let tensor = model.tensor("blk.0.ffn_up.weight").unwrap();
        assert_eq!((tensor.kind, source_rows(&model, tensor)), (kind, Vec::from_iter(0..96)));
    }
}

#[test]
fn llama_3s_scaling_becomes_a_factor_for_each_pair() {
    // transformers' frequencies without the scaling, divided by those with it.
    const EXPECTED: [f32; 4] = [1.0, 1.0, 3.292_262_8, 32.0];
    let mut sources = decoder("LlamaForCausalLM");
    sources.json["config"]["rope_scaling"] = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192
    });
    let model = imported(sources);
    let tensor = model.tensor("rope_freqs.weight").unwrap();
    let (mut bytes, mut factors) = (vec![0; tensor.extent.bytes as usize], [f32::NAN; 4]);
    model.read(tensor.extent, &mut bytes).unwrap();
    tensor.kind.dequantize(&bytes, &mut factors);
    assert!(
        factors.iter().zip(EXPECTED).all(|(found, expected)| (found - expected).abs() < 1e-5),
        "{factors:?}"
    );
}

#[test]
fn linear_scaling_and_yarn_become_keys() {
    let keys_of = |key: &str, parameters: Value| {
        let mut sources = decoder("Qwen2ForCausalLM");
        sources.json["config"][key] = parameters;
        imported(sources).metadata
    };
    let linear = keys_of("rope_scaling", json!({ "type": "linear", "factor": 2 }));
    let yarn = keys_of(
        "rope_parameters",
        json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512, "rope_theta": 100 }),
    );
    for (keys, kind, factor, base) in [(&linear, "linear", 2.0, 500_000.0), (&yarn, "yarn", 4.0, 100.0)] {
        assert_eq!(keys.require::<&str>("qwen2.rope.scaling.type").unwrap(), kind);
        assert_eq!(keys.require::<f32>("qwen2.rope.scaling.factor").unwrap(), factor);
        assert_eq!(keys.require::<f32>("qwen2.rope.freq_base").unwrap(), base);
    }
    assert_eq!(yarn.require::<u32>("qwen2.rope.scaling.original_context_length").unwrap(), 512);
}

#[test]
fn llama_3s_tokenizer_keeps_its_bos_and_its_whole_words() {
    assert_eq!(prompt_ids(decoder("LlamaForCausalLM"), "aba1111"), [1, 6, 8, 7, 7]);

    let mut sources = decoder("LlamaForCausalLM");
    sources.json["tokenizer"]["model"]["ignore_merges"] = json!(false);
    sources.json["tokenizer_config"] = json!({ "add_bos_token": false });
    assert_eq!(prompt_ids(sources, "aba1111"), [5, 3, 8, 7, 7]);
}

#[test]
fn a_sentence_piece_tokenizer_merges_in_the_order_of_its_list_and_falls_back_to_bytes() {
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    let prepend =
        json!({ "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": "▁" }, replace] });
    let metaspace =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    for (normalizer, pre_tokenizer, ids) in [
        (prepend, Value::Null, &[1, 4, 5, 9, 3][..]),
        (Value::Null, metaspace, &[1, 4, 5, 9, 3]),
        (replace, Value::Null, &[1, 5, 9, 3]),
    ] {
        let mut sources = decoder("MistralForCausalLM");
        let tokenizer = &mut sources.json["tokenizer"];
        (tokenizer["normalizer"], tokenizer["pre_tokenizer"]) = (normalizer, pre_tokenizer);
        // The later token is merged first, so the ids alone would give another result.
        tokenizer["model"] = json!({
            "vocab": { "<unk>": 0, "<0x0A>": 3, "▁": 4, "a": 5, "b": 6, "c": 7, "ab": 8, "bc": 9 },
            "merges": [["b", "c"], ["a", "b"]], "byte_fallback": true, "unk_token": "<unk>"
        });
        let tokenizer = Tokenizer::from_metadata(&imported(sources).metadata).unwrap();
        assert_eq!(tokenizer.encode_prompt("abc\n").unwrap(), ids);
        assert_eq!([tokenizer.piece(3), tokenizer.piece(0)], [b"\n".as_slice(), b""]);
    }
}

#[test]
fn what_would_change_the_logits_is_refused() {
    for (key, value, expected) in [
        ("attention_bias", json!(true), "attention_bias"),
        ("mlp_bias", json!(true), "mlp_bias"),
        ("rope_interleaved", json!(true), "rope_interleaved"),
        ("head_dim", json!(7), "RoPE needs pairs"),
        ("num_key_value_heads", json!(3), "cannot share 3 key heads"),
        ("eos_token_id", json!([99]), "eos_token_id"),
        ("layer_types", json!(["sliding_attention"]), "layer_types"),
        ("rope_scaling", json!({ "type": "dynamic", "factor": 2 }), "\"dynamic\""),
        ("rope_scaling", json!({ "type": "yarn", "factor": 2, "mscale": 2 }), "mscale"),
        ("rope_scaling", json!({ "type": "llama3", "factor": 2, "high_freq_factor": 1 }), "high_freq_factor"),
        ("tie_word_embeddings", json!(false), "lacks the tensor lm_head"),
    ] {
        let mut sources = decoder("LlamaForCausalLM");
        sources.json["config"][key] = value;
        sources.serve(Dtype::BF16, 1).assert_refused(expected);
    }
}
