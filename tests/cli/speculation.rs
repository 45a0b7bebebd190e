//! Speculation in `run` and `plan`. `serve::speculation` has every architecture.

mod draft_model;
pub mod heads;

use serde_json::Value;

use crate::support::hollow::write_hollow;
use crate::support::model::Model;
use crate::support::sandbox::{Sandbox, VOCABULARY, npy_parts};
use crate::support::system::Memory;
use crate::support::{assert_mentions, number};

/// Flags with which every possible draft is made, whatever it costs.
pub const EAGER: &str = "--spec-adapt off --spec-ngram-mod-n-match 2 --spec-ngram-mod-n-max 6";
pub const FEW_WORDS: [u32; 3] = [40, 41, 42];

/// A model whose heads have logits only for [`FEW_WORDS`], so that a draft is often right.
pub fn with_few_words(mut model: Model) -> Model {
    let is_head = |name: &str| name == "output.weight" || name.contains("shared_head_head");
    for (spec, bytes) in model.tensors.iter_mut().filter(|(spec, _)| is_head(&spec.name)) {
        let row_bytes = bytes.len() / spec.shape[1] as usize;
        let others = bytes.chunks_mut(row_bytes).zip(0..).filter(|(_, token)| !FEW_WORDS.contains(token));
        for (row, _) in others {
            row.fill(0);
        }
    }
    model
}

#[track_caller]
fn assert_some_drafts_were_wrong(answer: &Value) {
    let [drafted, accepted] = ["drafted_tokens", "accepted_tokens"].map(|key| number(&answer[key]));
    assert!(0.0 < accepted && accepted < drafted, "{answer}");
}

#[test]
fn the_text_is_the_same_with_drafts_greedy_or_sampled() {
    for name in ["qwen35moe", "glm4moe"] {
        let model = with_few_words(Model::recorded(name));
        let sandbox = Sandbox::new(&model);
        let paged = format!("--expert-ram {}", model.expert_bytes() / 3);
        for sampling in ["", "--temp 1.5 --top-k 4 --frequency-penalty 0.1 --repeat-last-n 3 -s 7"] {
            let plain = sandbox.generate(&format!("-n 150 {sampling}")).json();
            assert_eq!(plain["drafted_tokens"], 0);
            for flags in [
                format!("ngram-simple {EAGER}"),
                format!("draft-mtp {EAGER} {paged}"),
                format!("draft-mtp,ngram-mod {EAGER} --spec-draft-p-min 0.15 -ctkd q8_0 -ub 5"),
            ] {
                let answer = sandbox.generate(&format!("-n 150 {sampling} --spec-type {flags}")).json();
                assert_eq!(answer["tokens"], plain["tokens"], "{name} {sampling} {flags}");
                assert_some_drafts_were_wrong(&answer);
            }
        }
    }
}

#[test]
fn the_head_drafts_after_a_wrong_draft_as_if_there_had_been_none() {
    for model in [Model::dense("qwen35moe", "qwen35"), Model::recorded("glm4moe")] {
        let sandbox = Sandbox::new(&with_few_words(model));
        let sampled = "-n 150 --temp 2 --top-k 2 -s 1";
        let answer =
            sandbox.generate(&format!("{sampled} {EAGER} --spec-type draft-mtp --spec-draft-n-max 1")).json();
        assert_eq!(answer["tokens"], sandbox.generate(sampled).json()["tokens"]);
        assert_some_drafts_were_wrong(&answer);

        let ids = |list: &Value| serde_json::from_value::<Vec<u32>>(list.clone()).unwrap();
        let prompt = ids(&sandbox.on_model("tokenize -p hello").json());
        let tokens = [&prompt[..], &ids(&answer["tokens"])].concat();
        sandbox.write_tokens(&tokens);
        let logits: Vec<_> = sandbox.logits("--mtp").into_iter().map(f32::from_bits).collect();
        let mut at = prompt.len();
        let mut drafted = 0;
        let mut accepted = 0;
        // The last token is not worth a draft.
        while at + 2 < tokens.len() {
            let row = &logits[at * VOCABULARY..][..VOCABULARY];
            let draft =
                (0..VOCABULARY).reduce(|best, token| if row[token] > row[best] { token } else { best });
            let is_accepted = draft == Some(tokens[at + 1] as usize);
            drafted += 1;
            accepted += usize::from(is_accepted);
            at += 1 + usize::from(is_accepted);
        }
        assert_eq!([&answer["drafted_tokens"], &answer["accepted_tokens"]], [drafted, accepted]);
    }
}

#[test]
fn a_chat_is_the_same_with_drafts_and_says_how_many_were_right() {
    let sandbox = Sandbox::new(&with_few_words(Model::recorded("qwen35moe")));
    let chat = |flags: &str| {
        let run = format!("run -n 40 --top-k 3 -s 3 --ignore-eos --json {flags}");
        let output = sandbox.on_model(&run).stdin("one two three four\nfive\n/clear\nsix\n").succeeds();
        let answers = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap());
        (answers.collect::<Vec<Value>>(), output.stderr)
    };
    let (plain, _) = chat("");
    let (answers, notes) = chat(&format!("--spec-type draft-mtp,ngram-mod {EAGER}"));
    assert_eq!((plain.len(), answers.len()), (3, 3));
    for (answer, plain) in answers.iter().zip(plain) {
        assert_eq!(answer["tokens"], plain["tokens"]);
        assert_some_drafts_were_wrong(answer);
        assert_mentions(
            &notes,
            &[&format!("{} of {} drafted", answer["accepted_tokens"], answer["drafted_tokens"])],
        );
    }
}

#[test]
fn a_head_that_is_never_right_is_left_alone() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let drafted = |flags: &str| {
        number(
            &sandbox.generate(&format!("-n 300 --temp 1 --spec-type draft-mtp {flags}")).json()["drafted_tokens"],
        )
    };
    assert!(drafted("--spec-adapt off") > 800.0 && drafted("") < 40.0 && drafted("-s 1") < 40.0);
}

#[test]
fn traces_and_profiles_are_the_same_files_with_drafts() {
    let sandbox = Sandbox::new(&with_few_words(Model::recorded("qwen35moe")));
    let run = |flags: &str| {
        sandbox.generate(&format!("-n 60 --top-k 3 --temp 1 -s 1 --profile heat.json {flags}")).succeeds()
    };
    let profile = || serde_json::from_slice::<Value>(&sandbox.read("heat.json")).unwrap();
    run("--trace plain.npy");
    let before = profile();
    assert!(!run(&format!("--spec-type draft-mtp {EAGER}")).stderr.contains("warning"));
    let after = profile();
    assert!(after["model"] == before["model"] && number(&after["tokens"]) > number(&before["tokens"]));
    assert!(after["draft_uses"][0].as_array().unwrap().iter().map(number).sum::<f64>() > 0.0, "{after}");

    let output = run(&format!("--trace drafted.npy --spec-type draft-mtp,ngram-mod {EAGER}"));
    output.warning("");
    output.warning("ignoring draft-mtp");
    assert_some_drafts_were_wrong(&output.json());
    assert_eq!(npy_parts(&sandbox.read("drafted.npy")), npy_parts(&sandbox.read("plain.npy")));
}

#[test]
fn warmup_reaches_the_heads_experts_only_if_it_drafts() {
    let model = Model::recorded("glm4moe");
    let sandbox = Sandbox::new(&model);
    let run = |flags: &str| {
        number(&sandbox.on_model(&format!("warmup --json {flags}")).json()["experts_run"]) as u64
    };
    assert!(run("--spec-type draft-mtp") == model.expert_count() && run("") < model.expert_count());
}

#[test]
fn what_cannot_be_drafted_is_named() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.generate("--spec-type draft-mtp").fails(&["MTP", "--spec-type"]);
    let lengths = "--spec-default --spec-ngram-mod-n-min 9 --spec-ngram-mod-n-max 8";
    sandbox.generate(lengths).fails(&["n-min is 9", "n-max"]);
    for flags in [
        "--spec-type tea-leaves",
        "--spec-draft-p-min 2",
        "--spec-ngram-mod-n-match 0",
        "--spec-draft-type-k q9",
    ] {
        assert_mentions(&sandbox.generate(flags).exits_with(2).stderr, &[flags.split(' ').next().unwrap()]);
    }
    assert_eq!(sandbox.generate("--spec-type draft-mtp,none").json()["drafted_tokens"], 0);
}

#[test]
fn a_24_gb_card_holds_qwen_27b_with_its_draft() {
    let Some(sandbox) = Sandbox::new(&Model::small()).with_fake_cards("24G") else { return };
    let (file, _) = write_hollow(&sandbox, "qwen3.6-27b-mtp", 1);
    let plan = |flags: &str| {
        let fit = "--ram 64G -np 1 -ngl all -ctk q8_0 -ctv q8_0 --fit on --fit-ctx 131072";
        sandbox.on_model(&format!("plan --json -m {file} {fit} {flags}")).json()
    };
    let bytes = |device: &Value, name: &str| {
        let mut items = device["items"].as_array().unwrap().iter();
        items.find(|item| item["name"] == name).map_or(0, |item| number(&item["bytes"]) as u64)
    };
    let draft =
        "--spec-type draft-mtp --spec-draft-n-max 2 --spec-draft-type-k q8_0 --spec-draft-type-v q8_0";
    let with = plan(draft);
    let without = plan("");
    let on_cpu = plan(&format!("{draft} -ngld 0"));
    let card = &with["gpus"][0];
    let context = number(&with["context"]) as u64;
    let layer_bytes = context * 4 * (256 + 256) / 32 * 34;
    assert!(context >= 131_072 && with["host"]["layers"].as_array().unwrap().is_empty(), "{with}");
    assert!(number(&card["total_bytes"]) <= number(&card["budget_bytes"]), "{card}");
    assert_eq!(bytes(card, "KV cache"), 16 * layer_bytes);
    assert!(bytes(card, "draft cache") >= layer_bytes && bytes(card, "draft scratch") > 0, "{card}");
    assert_eq!(bytes(card, "dense weights"), bytes(&without["gpus"][0], "dense weights"));
    assert!(bytes(card, "draft weights") > 200 << 20 && !without.to_string().contains("draft"), "{card}");
    assert!(
        bytes(&on_cpu["host"], "draft weights") > 200 << 20
            && bytes(&on_cpu["gpus"][0], "draft weights") == 0
    );
}

#[test]
fn the_peak_through_a_full_context_is_the_plan() {
    let mut sandbox = Sandbox::new(&with_few_words(Model::recorded("qwen35moe")));
    let flags = format!("-c 256 -ub 32 --spec-type draft-mtp,ngram-mod {EAGER}");
    sandbox.write("prompt.txt", "#".repeat(200));
    let run = format!("run --raw -f prompt.txt --ignore-eos --top-k 3 -s 1 --json {flags}");
    let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
    let chat = run.replace("--raw", "-i --chat-template {{messages[0].content}}");
    let mut chat = sandbox.on_model(&chat).start();
    chat.wait_for("end of the context");
    let peak_bytes = chat.memory_bytes(Memory::Peak) + chat.memory_bytes(Memory::PageTables);
    assert!(peak_bytes as f64 <= number(&plan["host"]["total_bytes"]), "{peak_bytes} in {plan}");

    let Some(with_cards) = sandbox.with_fake_cards("64M") else { return };
    sandbox = with_cards;
    let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
    let output = sandbox.on_model(&run).succeeds();
    output.warning("end of the context");
    assert_some_drafts_were_wrong(&output.json());
    assert_eq!(sandbox.report().by_card("peak_bytes"), [number(&plan["gpus"][0]["total_bytes"]) as u64]);
}
