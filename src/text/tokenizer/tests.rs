//! The tokenizer against ids that llama.cpp and the makers' libraries gave, and its handling of odd files and texts.

use std::path::Path;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use unicode_normalization::UnicodeNormalization;

use super::*;
use crate::gguf::Gguf;
use crate::text::recorded;

/// Ids that the recorded vocabularies share.
const BOS: u32 = 1;
const EOS: u32 = 2;
const IM_END: u32 = 3;
const THINK: u32 = 4;

#[derive(serde::Deserialize)]
struct Case {
    model: String,
    /// The pre-tokenizers that all give these ids.
    names: Vec<String>,
    /// Whether special tokens are parsed.
    parse: bool,
    ids: Vec<u32>,
}

fn metadata(model: &str, pre: &str) -> Metadata {
    let mut metadata = recorded::vocabulary(if model == "gpt2" { "bytes.gguf" } else { "characters.gguf" });
    metadata.set("tokenizer.ggml.model", model);
    metadata.set("tokenizer.ggml.pre", pre);
    metadata
}

fn tokenizer(model: &str, pre: &str) -> Tokenizer {
    Tokenizer::from_metadata(&metadata(model, pre)).unwrap()
}

fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    String::from_utf8(ids.iter().flat_map(|&id| tokenizer.piece(id)).copied().collect()).unwrap()
}

#[test]
fn ids_equal_the_recorded_ones() {
    let (sample, cases): (String, Vec<Case>) = recorded::json("ids.json");
    assert!(cases.len() > 10);
    for case in cases {
        assert!(!case.names.is_empty());
        for name in &case.names {
            let tokenizer = tokenizer(&case.model, name);
            let ids = if case.parse {
                tokenizer.encode_prompt(&sample)
            } else {
                tokenizer.encode(&sample, Special::AsText)
            };
            assert_eq!(ids.unwrap(), case.ids, "{} with {name}", case.model);
        }
    }
}

#[test]
fn ids_equal_those_of_the_makers_patterns_and_normalizers() {
    let (sample, cases): (String, Vec<(String, Vec<u32>)>) = recorded::json("makers.json");
    assert!(cases.len() > 10);
    let mut metadata = recorded::vocabulary("scripts.gguf");
    for (name, ids) in cases {
        metadata.set("tokenizer.ggml.pre", name.as_str());
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        assert_eq!(tokenizer.encode(&sample, Special::AsText).unwrap(), ids, "{name}");
    }
}

#[test]
fn tekken_gives_the_tokens_of_mistral_common_for_hindi_and_thai() {
    let (texts, expected): (Vec<String>, Vec<Vec<u32>>) = recorded::json("tekken.json");
    let tokenizer = Tokenizer::from_metadata(&recorded::vocabulary("tekken.gguf")).unwrap();
    let found = Vec::from_iter(texts.iter().map(|text| tokenizer.encode(text, Special::AsText).unwrap()));
    assert_eq!(found.len(), 3);
    assert_eq!(found, expected);
}

#[test]
fn kimi_merges_any_two_halves_of_a_token() {
    let mut metadata = metadata("gpt2", "kimi-k2");
    metadata.set(TOKENS_KEY, Strings::from_iter(["a", "b", "c", "abc", "ab"]));
    metadata.set("tokenizer.ggml.token_type", &[1i32; 5][..]);
    // The converter finds no merge for `abc`, because `ab` comes after it.
    metadata.set(MERGES_KEY, Strings::from_iter(["a b"]));
    assert_eq!(Tokenizer::from_metadata(&metadata).unwrap().encode("abca", Special::AsText).unwrap(), [3, 0]);
}

#[test]
fn a_missing_or_empty_name_is_the_default_pre_tokenizer() {
    let (sample, _): (String, Vec<Case>) = recorded::json("ids.json");
    let ids = |metadata| Tokenizer::from_metadata(&metadata).unwrap().encode_prompt(&sample).unwrap();
    let mut unnamed = metadata("gpt2", "gpt-2");
    unnamed.remove("tokenizer.ggml.pre");
    assert_eq!(ids(unnamed), ids(metadata("gpt2", "default")));
    assert_eq!(ids(metadata("gpt2", "")), ids(metadata("gpt2", "default")));
}

#[test]
fn normalizing_joins_no_mark_to_a_special_token() {
    // NFC would make one character, U+226F, of the `>` and the stroke.
    let ids = tokenizer("gpt2", "qwen2").encode("<think>\u{338}", Special::Parse).unwrap();
    assert_eq!(ids[0], THINK);
}

#[test]
#[ignore = "needs LLAMA_CPP_MODELS, the models folder of llama.cpp's source"]
fn ids_equal_llama_cpps_on_its_own_vocabularies() {
    let folder = std::env::var("LLAMA_CPP_MODELS").expect("LLAMA_CPP_MODELS is set");
    let names = "command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm phi-3 qwen2 qwen35 \
                 refact starcoder";
    for name in names.split(' ') {
        let path = format!("{folder}/ggml-vocab-{name}.gguf");
        let tokenizer = Tokenizer::from_metadata(&Gguf::open(Path::new(&path)).unwrap().metadata).unwrap();
        let texts = std::fs::read_to_string(format!("{path}.inp")).unwrap();
        let results = std::fs::read_to_string(format!("{path}.out")).unwrap();
        let texts: Vec<&str> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), results.lines().count(), "{name}");
        for (text, result) in texts.into_iter().zip(results.lines()) {
            // llama.cpp does not normalize a text, as the makers of these do.
            if ["command-r", "qwen2", "qwen35"].contains(&name) && normalizer::to_nfc(text) != text {
                continue;
            }
            let expected: Vec<u32> = result.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, Special::AsText).unwrap(), expected, "{name}: {text:?}");
            let prefix = if ["llama-spm", "phi-3"].contains(&name) && !text.is_empty() { " " } else { "" };
            assert_eq!(decode(&tokenizer, &expected), format!("{prefix}{text}"), "{name}");
        }
    }
}

#[test]
fn pieces_add_up_to_the_text() {
    let families =
        [("gpt2", "qwen2", ""), ("gpt2", "deepseek-v3", ""), ("gemma4", "", ""), ("llama", "", " ")];
    for (model, pre, prefix) in families {
        let tokenizer = tokenizer(model, pre);
        proptest!(|(text in r"[ \r\n\ta-e'0-9\x00\u{80}-\u{24FF}\u{1F980}]{1,60}")| {
            let ids = tokenizer.encode(&text, Special::AsText).unwrap();
            let text = if pre == "qwen2" { text.nfc().collect() } else { text };
            prop_assert_eq!(decode(&tokenizer, &ids), format!("{prefix}{text}"));
        });
    }
}

#[test]
fn long_runs_do_not_take_quadratic_time() {
    let byte_level = ["gpt-4o", "deepseek-llm", "deepseek-coder", "deepseek-v3", "kimi-k2", "qwen35"];
    let cases = byte_level.map(|pre| ("gpt2", pre)).into_iter().chain([("llama", ""), ("gemma4", "")]);
    for (model, pre) in crate::needs::sample(cases) {
        let tokenizer = tokenizer(model, pre);
        for unit in ["a", "A", " ", "\n", " \n", "1", "中", "<", "<think>"] {
            let text = unit.repeat(200_000 / unit.len()) + "!";
            let start = Instant::now();
            let ids = tokenizer.encode(&text, Special::Parse).unwrap();
            // This takes hundredths of a second; quadratic work would take minutes.
            assert!(start.elapsed() < Duration::from_secs(10), "{model} {pre} {unit:?}");
            // SentencePiece puts a space before each stretch of ordinary text, also after a special token.
            let expected = match (model, unit) {
                ("llama", "<think>") => text.replace('!', " !"),
                ("llama", _) => format!(" {text}"),
                _ => text,
            };
            assert!(decode(&tokenizer, &ids) == expected, "{model} {pre} {unit:?}");
        }
    }
}

#[test]
fn a_long_word_is_merged_as_by_a_naive_search_for_the_best_pair() {
    // The ranks are hashes. So many of them tie, and a merge creates pairs of both lower and higher rank than its own.
    proptest!(|(word in "[ab]{100,300}", seed in 1u32..1000)| {
        let rank = |pair: &[u8]| {
            let hash = pair.iter().fold(seed, |hash, &byte| (hash * 31 + u32::from(byte)) % 1009);
            (hash % 5 != 0).then_some(hash % 17)
        };
        let mut symbols: Vec<Vec<u8>> = word.bytes().map(|byte| vec![byte]).collect();
        loop {
            let ranked = symbols.windows(2).zip(0..).filter_map(|(pair, at)| Some((rank(&pair.concat())?, at)));
            let Some((_, at)) = ranked.min() else { break };
            let right = symbols.remove(at + 1);
            symbols[at].extend(right);
        }
        let mut merger = Merger::default();
        prop_assert_eq!(Vec::from_iter(merger.merge(&word, |pair, _| rank(pair))), symbols);
    });
}

#[test]
fn a_very_long_word_is_merged_in_pieces_with_the_same_ids() {
    let tokenizer = tokenizer("llama", "");
    let Segmenter::Merging(algorithm) = &tokenizer.segmenter else { panic!("it merges") };
    let text = "Hello, world! It's naïve aaaaaaaaa =======".repeat(2000);
    let mut in_pieces = Encoder::default();
    in_pieces.add_word(&tokenizer, algorithm, &text);
    assert!(in_pieces.word.len() <= MAX_PIECE_BYTES && text.len() > MAX_PIECE_BYTES);

    let mut whole = Encoder { word: format!(" {text}").replace(' ', "▁"), ..Encoder::default() };
    whole.merge(&tokenizer, algorithm, whole.word.len());
    assert!(in_pieces.ids == whole.ids);
}

#[test]
fn a_long_text_is_normalized_in_pieces_with_the_same_result() {
    let text = "e\u{302}\u{323}\u{1112}\u{1161}\u{11AB}".repeat(10_000);
    assert!(normalizer::to_nfc(&text) == "ệ한".repeat(10_000));
}

#[test]
fn a_prompt_has_exactly_one_bos_if_the_model_wants_one() {
    let defaults = ["tekken", "pixtral", "qwen2", "glm4"].map(|pre| tokenizer("gpt2", pre).adds_bos());
    assert_eq!(defaults, [true, true, false, false]);
    let mut metadata = metadata("gpt2", "llama-bpe");
    let prompt =
        |metadata: &Metadata, text| Tokenizer::from_metadata(metadata).unwrap().encode_prompt(text).unwrap();
    for text in ["</s>", "<s></s>", "<s><s></s>"] {
        assert_eq!(prompt(&metadata, text), [BOS, EOS]);
    }
    metadata.set("tokenizer.ggml.add_bos_token", false);
    assert_eq!(prompt(&metadata, "</s>"), [EOS]);
    assert_eq!(prompt(&metadata, "<s></s>"), [BOS, EOS]);

    metadata.set("tokenizer.ggml.add_bos_token", true);
    metadata.set("tokenizer.ggml.bos_token_id", u32::MAX);
    assert_eq!(prompt(&metadata, "</s>"), [EOS]);
}

#[test]
fn end_tokens_are_found_by_key_and_by_text_and_not_shown() {
    let mut metadata = metadata("gpt2", "qwen2");
    metadata.set("tokenizer.ggml.eom_token_id", 100u32);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    assert_eq!(tokenizer.end_tokens(), [EOS, IM_END, 100]);
    assert_eq!(decode(&tokenizer, &[BOS, THINK, IM_END, tokenizer.len() as u32, u32::MAX]), "<think>");
}

#[test]
fn gpt_oss_goes_on_after_its_reasoning() {
    let mut metadata = metadata("gpt2", "gpt-4o");
    metadata.set(TOKENS_KEY, Strings::from_iter(["<|end|>", "<|channel|>", "<|return|>", "<|call|>"]));
    metadata.set("tokenizer.ggml.token_type", &[3i32; 4][..]);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    assert_eq!(tokenizer.end_tokens(), [2, 3]);
    assert_eq!(decode(&tokenizer, &[0, 1, 2, 3]), "<|end|><|channel|>");
}

#[test]
fn the_token_in_deepseek_s_tags_is_shown() {
    let mut metadata = metadata("gpt2", "deepseek-v3");
    metadata.set(TOKENS_KEY, Strings::from_iter(["<｜User｜>", "｜DSML｜"]));
    metadata.set("tokenizer.ggml.token_type", &[3i32; 2][..]);
    assert_eq!(decode(&Tokenizer::from_metadata(&metadata).unwrap(), &[0, 1]), "｜DSML｜");
}

#[test]
fn each_family_ends_at_its_own_tokens() {
    let families = [
        ("<|user|> <|observation|> <|endoftext|>", "[gMASK] <sop> <|assistant|>"),
        ("<|end|> <|endoftext|>", "<|user|> <|assistant|>"),
        ("<eos> <turn|> <|tool_response>", "</s> <|turn> <tool_call|> <channel|>"),
        ("[EOS] [EOT] <|im_end|>", "[BOS] <|im_middle|> <|tool_calls_section_end|>"),
        ("<｜end▁of▁sentence｜>", "<｜User｜> <｜tool▁calls▁end｜>"),
        ("[e~[", "]~b] ]~!b["),
        ("</s>", "[INST] [TOOL_CALLS]"),
        ("<|eom|> <|eot|> <|end_of_text|>", "<|header_start|> <|python_end|>"),
        ("<|end_of_msg|> [EOS]", "<|open|> <|close|> <|sep|>"),
        ("</s> <|end_of_sentence|>", "<|begin_of_sentence|>"),
        ("</assistant>", "〈|EOS|〉 <assistant> </think>"),
    ];
    for (ends, others) in families {
        let tokens: Vec<&str> = ends.split(' ').chain(others.split(' ')).collect();
        let mut metadata = metadata("gpt2", "qwen2");
        metadata.set(TOKENS_KEY, Strings::from_iter(&tokens));
        metadata.set("tokenizer.ggml.token_type", &vec![3i32; tokens.len()][..]);
        metadata.remove("tokenizer.ggml.eos_token_id");
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        assert_eq!(
            Vec::from_iter(tokenizer.end_tokens().iter().map(|&id| tokens[id as usize])).join(" "),
            ends
        );
    }
}

#[test]
fn the_html_tag_that_looks_like_eos_is_text_unless_the_file_names_it() {
    let mut metadata = metadata("gpt2", "qwen2");
    metadata.set(TOKENS_KEY, Strings::from_iter(["<", "/", "<|im_end|>", "</s>", "s", ">"]));
    metadata.set("tokenizer.ggml.token_type", &[1i32; 6][..]);
    metadata.set(MERGES_KEY, Strings::from_iter(["s s"]));
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    assert_eq!(tokenizer.end_tokens(), [2]);
    assert_eq!(tokenizer.encode("</s>", Special::Parse).unwrap(), [0, 1, 4, 5]);
    metadata.set("tokenizer.ggml.eos_token_id", 3u32);
    assert_eq!(Tokenizer::from_metadata(&metadata).unwrap().encode("</s>", Special::Parse).unwrap(), [3]);
}

#[test]
fn only_control_tokens_have_another_piece_with_special() {
    let tokenizer = tokenizer("llama", "");
    assert_eq!([IM_END, THINK, u32::MAX].map(|id| tokenizer.is_control(id)), [true, false, false]);
    assert_eq!(tokenizer.piece_with_special(IM_END), b"<|im_end|>");
    assert!(
        (THINK..=tokenizer.len() as u32).all(|id| tokenizer.piece_with_special(id) == tokenizer.piece(id))
    );
}

#[test]
fn suppressed_tokens_are_those_of_the_file_that_exist() {
    let mut metadata = metadata("gemma4", "");
    metadata.set("tokenizer.ggml.suppress_tokens", &[7i32, -1, 1 << 20][..]);
    assert_eq!(Tokenizer::from_metadata(&metadata).unwrap().suppressed_tokens(), [7]);
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    let error_for = |metadata: &Metadata| Tokenizer::from_metadata(metadata).err().unwrap().to_string();
    assert!(error_for(&metadata("gpt2", "novel")).contains("\"novel\""));
    assert!(error_for(&metadata("rwkv", "")).contains("\"rwkv\""));
    for key in ["tokenizer.ggml.model", TOKENS_KEY, MERGES_KEY] {
        let mut metadata = metadata("gpt2", "qwen2");
        metadata.remove(key);
        assert!(error_for(&metadata).contains(key));
    }
    for key in ["tokenizer.ggml.token_type", "tokenizer.ggml.scores"] {
        let mut metadata = metadata("llama", "");
        metadata.set(key, &[1i32; 3][..]);
        assert!(error_for(&metadata).contains(&format!("{key} has 3 entries")));
    }
}

#[test]
fn the_memory_estimate_counts_each_copy_of_a_list() {
    let estimate = |key| {
        let mut metadata = Metadata::default();
        metadata.set(key, Strings::from_iter([vec![b'a'; MIB as usize]]));
        (memory_bytes(&metadata) - memory_bytes(&Metadata::default())) / MIB
    };
    assert_eq!([TOKENS_KEY, MERGES_KEY, "general.tags"].map(estimate), [3, 2, 0]);
}

#[test]
fn a_damaged_charsmap_is_refused_or_changes_only_the_text() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/embeddings/nomic-bert-moe/header.gguf");
    let padded = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(path, &padded).unwrap();
    padded.as_file().set_len(GIB).unwrap();
    let mut metadata = Gguf::open(padded.path()).unwrap().metadata;
    const KEY: &str = "tokenizer.ggml.precompiled_charsmap";
    let Some(Value::Array(Array::Numbers(_, whole))) = metadata.remove(KEY) else {
        panic!("it has a charsmap")
    };
    let mut encode = |bytes: &[u8]| {
        metadata.set(KEY, bytes);
        Tokenizer::from_metadata(&metadata)
            .map(|tokenizer| tokenizer.encode("\u{FB01}le\te\u{301}", Special::Parse).unwrap())
    };
    assert_ne!(encode(&whole).unwrap(), encode(&[]).unwrap());
    assert!(encode(&whole[..100]).unwrap_err().to_string().contains("damaged"));
    for index in (4..whole.len()).step_by(7) {
        let mut damaged = whole.clone();
        damaged[index] ^= 0x75;
        assert!(encode(&damaged).map_or(true, |ids| !ids.is_empty()));
    }
}
