//! A second model that drafts, in `run` and `plan`.

use preheat::unstable::{Strings, Value as MetadataValue};
use serde_json::Value;

use super::{EAGER, assert_some_drafts_were_wrong, with_few_words};
use crate::support::model::{Model, recorded_names};
use crate::support::sandbox::{Sandbox, varied_text};
use crate::support::system::Memory;
use crate::support::{assert_mentions, number};

const TOKENS: &str = "tokenizer.ggml.tokens";

fn sandbox_with(model: Model, draft: Model) -> Sandbox {
    let sandbox = Sandbox::new(&with_few_words(model));
    with_few_words(draft).write(&sandbox.path("draft.gguf"));
    sandbox
}

fn line_bytes(device: &Value, name: &str) -> f64 {
    let mut items = device["items"].as_array().unwrap().iter();
    items.find(|item| item["name"] == name).map_or(0.0, |item| number(&item["bytes"]))
}

/// Has a model draft for itself while the answer is sampled, so that drafts are often rolled back. Its logits after a
/// plain pass say how many of them must have been right.
fn check_own_drafts(model: &Model, sandbox: &Sandbox, prompt_tokens: usize) {
    const LENGTH: usize = 3;
    let name = model.architecture();
    let bos = model.metadata.get("tokenizer.ggml.bos_token_id").unwrap().unwrap_or(0u32);
    sandbox.write("prompt.txt", varied_text(prompt_tokens));
    let run = "run --raw -f prompt.txt -n 32 --temp 1 --top-k 2 -s 1 --ignore-eos --json";
    let answer = sandbox.on_model(&format!("{run} -md model.gguf --spec-adapt off")).json();
    assert_some_drafts_were_wrong(&answer);

    let ids = |list: &Value| serde_json::from_value::<Vec<u32>>(list.clone()).unwrap();
    let prompt = ids(&sandbox.on_model("tokenize -f prompt.txt").json());
    let prompt = [&[bos][..number(&answer["prompt_tokens"]) as usize - prompt.len()], &prompt].concat();
    let tokens = [&prompt[..], &ids(&answer["tokens"])].concat();
    sandbox.write_tokens(&tokens);
    let logits: Vec<_> = sandbox.logits("-dev none").into_iter().map(f32::from_bits).collect();
    let rows: Vec<_> = logits.chunks(logits.len() / tokens.len()).collect();
    // At a near-tie, a pass of another size may have drafted either token.
    let count_accepted = |margin: f32| {
        let is_drafted = |at: &usize| {
            let next = tokens[at + 1] as usize;
            rows[*at]
                .iter()
                .enumerate()
                .all(|(token, logit)| token == next || *logit < rows[*at][next] + margin)
        };
        let mut at = prompt.len();
        let mut accepted = 0;
        while at + 2 < tokens.len() {
            let count = (at..tokens.len() - 2).take(LENGTH).take_while(is_drafted).count();
            accepted += count;
            at += count + 1;
        }
        accepted as f64
    };
    let expected = count_accepted(-0.01)..=count_accepted(0.01);
    assert!(expected.contains(&number(&answer["accepted_tokens"])), "{name}: {expected:?}, {answer}");
}

#[test]
fn any_architecture_drafts_after_a_wrong_draft_as_if_there_had_been_none() {
    for name in recorded_names() {
        let model = Model::recorded(&name).dequantized().with_all_experts_used();
        // The answer crosses into a third page, where a window's ring wraps around.
        check_own_drafts(&model, &Sandbox::new(&model), 240);
    }
}

#[test]
fn so_does_a_recurrent_one_on_two_cards() {
    let model = Model::recorded("qwen35moe").with_all_experts_used();
    let Some(sandbox) = Sandbox::new(&model).with_fake_cards("64M,32M") else { return };
    check_own_drafts(&model, &sandbox, 10);
}

#[test]
fn the_text_is_the_same_with_a_draft_model_of_another_architecture() {
    let model = Model::recorded("glm4moe");
    let paged = format!("--expert-ram {}", model.expert_bytes() / 3);
    let sandbox = sandbox_with(model, Model::recorded("qwen35moe"));
    let check = |sandbox: &Sandbox, common: &str, variants: &[&str]| {
        let plain = sandbox.generate(common).json();
        for flags in variants {
            let answer = sandbox.generate(&format!("{common} -md draft.gguf {EAGER} {flags}")).json();
            assert_eq!(answer["tokens"], plain["tokens"], "{common} {flags}");
            assert_some_drafts_were_wrong(&answer);
        }
    };
    let mixed =
        "--spec-type draft-simple,ngram-mod --spec-draft-p-min 0.15 --spec-draft-n-min 2 -ctkd q8_0 -ub 5";
    check(&sandbox, "-n 150", &["", &paged, mixed, "--no-warmup --spec-draft-n-max 1"]);
    check(&sandbox, "-n 150 --temp 1.5 --top-k 4 -s 7", &[""]);
    if let Some(sandbox) = sandbox.with_fake_cards("64M") {
        check(&sandbox, "", &["", "-ngld 0", "-ngld 2 -cmoed"]);
    }
}

/// The model with `extra` more tokens, which have no logits.
fn with_longer_vocabulary(mut model: Model, extra: usize) -> Model {
    let mut tokens = model.metadata.require::<&Strings>(TOKENS).unwrap().clone();
    let mut types: Vec<u32> = model.metadata.require("tokenizer.ggml.token_type").unwrap();
    for index in 0..extra {
        tokens.push(format!("[PAD{index}]").as_bytes());
        types.push(5);
    }
    model.metadata.set(TOKENS, MetadataValue::from(tokens));
    model.metadata.set("tokenizer.ggml.token_type", &types[..]);
    for name in ["token_embd.weight", "output.weight"] {
        let (spec, bytes) = model.tensor(name);
        bytes.resize(bytes.len() + bytes.len() / spec.shape[1] as usize * extra, 0);
        spec.shape[1] += extra as u64;
    }
    model
}

#[test]
fn a_vocabulary_may_differ_only_in_its_padding() {
    let model = || Model::recorded("glm4moe");
    let sandbox = sandbox_with(model(), with_longer_vocabulary(model(), 128));
    let bias = "--logit-bias 400+100";
    for (target, draft, flags) in [("model", "draft", ""), ("draft", "model", ""), ("draft", "model", bias)] {
        let plain = format!("-m {target}.gguf {flags}");
        let answer = sandbox.generate(&format!("{plain} -md {draft}.gguf {EAGER}")).json();
        assert_eq!(answer["tokens"], sandbox.generate(&plain).json()["tokens"]);
        assert_eq!(number(&answer["accepted_tokens"]) > 0.0, flags.is_empty(), "{answer}");
    }

    with_longer_vocabulary(model(), 129).write(&sandbox.path("draft.gguf"));
    sandbox.on_model("plan -md draft.gguf").fails(&["draft.gguf cannot draft", "449 tokens", "320"]);
    let mut renamed = model();
    let tokens: &Strings = renamed.metadata.require(TOKENS).unwrap();
    let mut others = Strings::default();
    tokens.iter().zip(0..).for_each(|(token, id)| others.push(if id == 300 { b"other" } else { token }));
    renamed.metadata.set(TOKENS, MetadataValue::from(others));
    renamed.write(&sandbox.path("draft.gguf"));
    sandbox.generate("-md draft.gguf").fails(&["draft.gguf cannot draft", "its token 300 is \"other\""]);
}

#[test]
fn what_cannot_be_a_draft_model_is_named() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.generate("--spec-type draft-simple").fails(&["-md or -hfd"]);
    sandbox.generate("-md absent.gguf").fails(&["absent.gguf"]);
    let mut other = Model::small();
    other.rename_architecture("clip");
    other.write(&sandbox.path("other.gguf"));
    sandbox.generate("-md other.gguf").fails(&["other.gguf is neither a model"]);
    other.rename_architecture("eagle3");
    other.write(&sandbox.path("other.gguf"));
    sandbox.generate("-md other.gguf").succeeds().warning("ignoring other.gguf");
    let output = sandbox.generate("--spec-type draft-dflash -md absent.gguf").succeeds();
    assert_mentions(output.warning("preheat lacks"), &["draft-simple"]);
    assert_eq!(sandbox.generate("--spec-type none -md absent.gguf").json()["drafted_tokens"], 0);
}

#[test]
fn the_plan_counts_the_draft_model_and_is_the_peak() {
    crate::only_if_thorough!();
    let draft = Model::with_large_experts(32);
    let expert_bytes = draft.expert_bytes() as f64;
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    draft.write(&sandbox.path("draft.gguf"));
    let flags = format!("-c 256 -ub 32 -md draft.gguf {EAGER}");
    let plan = |sandbox: &Sandbox, flags: &str| sandbox.on_model(&format!("plan --json {flags}")).json();
    let host = plan(&sandbox, &flags)["host"].take();
    let alone = plan(&sandbox, "-c 256 -ub 32")["host"].take();
    assert!(line_bytes(&host, "draft weights") > expert_bytes, "{host}");
    for name in ["dense weights", "experts", "KV cache"] {
        assert_eq!(line_bytes(&host, name), line_bytes(&alone, name), "{name}");
    }
    let narrow = plan(&sandbox, &format!("{flags} -ctkd q8_0 -ctvd q8_0"))["host"].take();
    assert!(line_bytes(&narrow, "draft cache") < line_bytes(&host, "draft cache"), "{narrow}");
    let too_little = number(&alone["total_bytes"]) + expert_bytes / 2.0;
    sandbox.on_model(&format!("plan {flags} --ram {too_little}")).fails(&["draft weights"]);

    sandbox.write("prompt.txt", "#".repeat(230));
    let run = format!("run --raw -f prompt.txt --ignore-eos --top-k 3 -s 1 --json {flags}");
    let mut chat =
        sandbox.on_model(&run.replace("--raw", "-i --chat-template {{messages[0].content}}")).start();
    chat.wait_for("end of the context");
    let peak_bytes = chat.memory_bytes(Memory::Peak) + chat.memory_bytes(Memory::PageTables);
    assert!(peak_bytes as f64 <= number(&host["total_bytes"]), "{peak_bytes} in {host}");

    let Some(sandbox) = sandbox.with_fake_cards("128M") else { return };
    let on_card = |more: &str| plan(&sandbox, &format!("{flags} {more}"))["gpus"][0].take();
    let weights = ["", "-cmoed", "-ngld 0"].map(|more| line_bytes(&on_card(more), "draft weights"));
    assert!(weights[0] > expert_bytes && weights[1] < expert_bytes && weights[1] > 0.0 && weights[2] == 0.0);
    let planned_bytes = number(&on_card("")["total_bytes"]) as u64;
    assert!(number(&sandbox.on_model(&run).json()["drafted_tokens"]) > 0.0);
    assert_eq!(sandbox.report().by_card("peak_bytes"), [planned_bytes]);
}
