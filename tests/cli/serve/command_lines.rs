//! Launch lines that llama-server's users bring, with their sizes scaled down.

use serde_json::json;

use super::{CHAT, Server, chat};
use crate::support::cards::column;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, number};

/// The cards, the flags, and the context and the experts in VRAM that they should give.
const LINES: [(&str, &str, u64, std::ops::Range<u64>); 5] = [
    (
        "24M",
        "--parallel 1 --n-gpu-layers all --flash-attn on --spec-type draft-mtp --spec-draft-n-max 2 \
         --spec-draft-type-k q8_0 --spec-draft-type-v q8_0 --cache-type-k q8_0 --cache-type-v q8_0 --kv-unified \
         --sleep-idle-seconds 10 --fit on --fit-ctx 512 --verbose --log-verbosity 4",
        512,
        1..u64::MAX,
    ),
    (
        "24M",
        "--log-colors off --log-file server.log --batch-size 128 --ubatch-size 16 --n-gpu-layers auto \
         --spec-draft-ngl auto -fit off --ctx-size 256 --no-mmap --mlock --cpu-moe",
        256,
        0..1,
    ),
    ("24M", "-t 2 --numa distribute -c 128 -ngl 0 --chat-template deepseek3", 128, 24..25),
    ("32M", r"-ngl 999 --n-cpu-moe 1 -ot blk\.1\.ffn_(up|down|gate)_(ch|)exps=CPU", 512, 1..9),
    (
        "24M,16M",
        "-fa on --load-mode none --jinja -ctk q8_0 -ctv q8_0 -b 225 -ub 75 --temp 0.8 --top-k 20 --top-p 0.95 \
         --min-p 0.0 --repeat-penalty 1.0 --presence_penalty 0.0 --spec-type draft-mtp,ngram-mod \
         --spec-draft-p-min 0.85 --spec-draft-n-max 5 --spec-ngram-mod-n-match 24 --spec-ngram-mod-n-min 8 \
         --spec-ngram-mod-n-max 32 -ctkd q4_0 -ctvd q4_0 --reasoning on --reasoning-preserve \
         --reasoning-budget 6000 --reasoning-budget-message Answer. --ctx-checkpoints 256 -lv 3 --no-warmup \
         --cache-ram 6 -np 1 --fit-target 1 --no-log-timestamps --split-mode layer --tensor-split 0.59,0.41 -c 384",
        384,
        1..u64::MAX,
    ),
];

#[test]
fn each_starts_and_answers() {
    for (cards, flags, context, experts) in LINES {
        let has_draft = flags.contains("draft-mtp");
        let model = Model::recorded(if has_draft { "qwen35moe" } else { "qwen3moe-mixed" });
        let Some(sandbox) = Sandbox::new(&model).with_fake_cards(cards) else { return };
        let server = Server::start(&sandbox, flags);
        let answer = server.post(CHAT, &chat(json!({ "max_tokens": 2, "ignore_eos": true }))).json();
        let plan = &server.get("/props").json()["plan"];
        assert_eq!(
            (&answer["usage"]["completion_tokens"], &plan["context"]),
            (&json!(2), &json!(context)),
            "{flags}"
        );
        assert!(experts.contains(&column(&plan["gpus"], "experts").iter().sum()), "{flags}: {plan}");
        assert_eq!(plan["gpus"].to_string().contains("draft cache"), has_draft, "{flags}: {plan}");
    }
}

#[test]
fn the_line_for_a_chat_starts_one() {
    let sandbox = Sandbox::new(&Model::small());
    let line =
        "run -t 2 --numa distribute -c 128 -ngl 0 --interactive-first --chat-template deepseek3 -n 2 --json";
    assert!(number(&sandbox.on_model(line).stdin("hello\n").json()["prompt_tokens"]) > 0.0);
}

#[test]
fn what_is_not_supported_comes_in_one_message_and_what_is_harmless_in_a_notice() {
    let sandbox = Sandbox::new(&Model::small());
    let line = "serve --models-preset a.ini --device vulkan0 --mmproj b.gguf --reasoning-format none";
    let message = sandbox.on_model(line).exits_with(2).stderr;
    assert_eq!(message.lines().count(), 1);
    assert_mentions(
        &message,
        &["--models-preset a.ini (", "--device vulkan0 (", "--mmproj b.gguf (", "none ("],
    );

    let line =
        "plan --json -np 2 --cache-ram 6 --spec-type draft-mtp -ctkd q4_0 --ctx-checkpoints 9 --metrics";
    let output = Sandbox::new(&Model::recorded("qwen35moe")).on_model(line).succeeds();
    assert_mentions(output.warning("-ctkd q4_0"), &["q8_0"]);
    assert_mentions(output.warning("--ctx-checkpoints"), &["--cache-ram"]);
    let plan = output.json();
    let cache = plan["host"]["items"].as_array().unwrap().iter().find(|item| item["name"] == "prompt cache");
    assert_eq!(number(&cache.unwrap()["bytes"]), f64::from(6 << 20));
}
