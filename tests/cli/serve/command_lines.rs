//! Launch lines that llama-server's users bring.

use serde_json::json;

use super::{CHAT, Client, Server, chat, reciting, with};
use crate::support::cards::column;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::saved_otherwise;
use crate::support::{assert_mentions, number};

/// The lines as they were published, but for the space in one message.
const PUBLISHED: [&str; 4] = [
    "--parallel 1 --n-gpu-layers all --flash-attn on --spec-type draft-mtp --spec-draft-n-max 2 \
     --spec-draft-type-k q8_0 --spec-draft-type-v q8_0 --cache-type-k q8_0 --cache-type-v q8_0 --kv-unified \
     --sleep-idle-seconds 10 --fit on --fit-ctx 131072 --verbose --log-verbosity 4",
    "--log-colors off --log-file server.log --batch-size 8192 --ubatch-size 1024 --n-gpu-layers auto \
     --spec-draft-ngl auto -fit off --ctx-size 131072 --no-mmap --mlock --cpu-moe",
    r"--alias maker\Mistral-Small-4 --no-mmap --batch-size 1024 -c 32768 -fa on
      -ngl 999 --n-cpu-moe 22 -ot blk\.16\.ffn_(up|down|gate)_(ch|)exps=CPU",
    FROM_A_FORK,
];

/// It also had `--device vulkan0,vulkan1`.
const FROM_A_FORK: &str = "-fa on --load-mode none --jinja -ctk q8_0 -ctv q8_0 -b 2250 -ub 750 --temp 0.8 --top-k 20 \
    --top-p 0.95 --min-p 0.0 --repeat-penalty 1.0 --presence_penalty 0.0 --spec-mtp-cr-depth 1 --pipeline-parallel off \
    --spec-draft-adaptive --spec-type draft-mtp,ngram-mod --spec-draft-p-min 0.85 --spec-draft-n-max 5 \
    --spec-ngram-mod-n-match 24 --spec-ngram-mod-n-min 8 --spec-ngram-mod-n-max 32 -ctkd q4_0 -ctvd q4_0 \
    --reasoning on --reasoning-preserve --reasoning-budget 6000 --reasoning-budget-message Answer. \
    --ctx-checkpoints 256 -lv 3 --no-warmup --cache-ram 6000 -np 1 --fit-target 70 --no-log-timestamps \
    --split-mode layer --tensor-split 0.59,0.41 -c 229376";

/// Starts a line on a made-up machine that has room for its caches, and has it answer.
fn assert_starts(sandbox: &Sandbox, line: &str) {
    Machine::new(sandbox, 2);
    let server = Server::start(sandbox, &format!("{MADE_UP} {line}"));
    let answer = server.post(CHAT, &chat(json!({ "max_tokens": 2, "ignore_eos": true }))).json();
    assert_eq!(answer["usage"]["completion_tokens"], 2, "{line}");
}

#[test]
fn each_published_line_starts_without_a_gpu() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    PUBLISHED.iter().for_each(|line| assert_starts(&sandbox, line));
    assert_mentions(&String::from_utf8(sandbox.read("server.log")).unwrap(), &["ready\n"]);
}

#[test]
fn the_forks_line_starts_on_hip() {
    crate::only_if_thorough!();
    let Some(sandbox) = Sandbox::new(&Model::recorded("qwen35moe")).with_fake_cards("512M,384M") else {
        return;
    };
    assert_starts(
        &sandbox,
        &format!("{FROM_A_FORK} --device rocm0,rocm1 FAKE_CUDA_CAPABILITY=gfx906,gfx1100"),
    );
}

#[test]
fn the_forks_line_starts_on_vulkan() {
    let Some(sandbox) = Sandbox::new(&Model::recorded("qwen35moe")).with_lavapipe(2) else { return };
    assert_starts(&sandbox, &format!("{FROM_A_FORK} --device vulkan0,vulkan1"));
}

#[test]
fn the_routers_line_serves_a_preset_of_one_model_under_its_name() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("router.ini", "[tiny]\nmodel = model.gguf\nc = 128\ntemp = 0.25\n");
    let line = "serve --port 0 -t 1 --models-max 1 --models-preset router.ini --parallel 1 --n-gpu-layers auto \
        --spec-draft-ngl auto --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0 --kv-unified \
        --sleep-idle-seconds 10 --no-mmap --mlock --cpu-moe";
    let mut process = sandbox.preheat(line).start();
    let client = Client { address: process.wait_for("listening on").split_once("http://").unwrap().1.into() };
    let props = client.get("/props?model=tiny").json();
    let temperature = &props["default_generation_settings"]["params"]["temperature"];
    assert_eq!(
        json!([props["model_alias"], props["plan"]["context"], temperature]),
        json!(["tiny", 128, 0.25])
    );
}

#[test]
fn the_servers_defaults_come_from_the_model_the_variables_and_the_flags() {
    let mut model = Model::small();
    model.metadata.set("general.sampling.temp", 1.5f32);
    model.metadata.set("general.sampling.top_k", 20i32);
    model.metadata.set("general.sampling.top_p", 0.75f32);
    let sandbox = Sandbox::new(&model);
    let server =
        Server::start(&sandbox, "LLAMA_ARG_TOP_K=7 --top-p 0.5 --alias b,a -a c,b --no-cache-prompt");
    let params = &server.get("/props").json()["default_generation_settings"]["params"];
    assert_eq!(json!([params["temperature"], params["top_k"], params["top_p"]]), json!([1.5, 7, 0.5]));
    let listed = &server.get("/v1/models").json()["data"][0];
    assert_eq!(json!([listed["id"], listed["aliases"]]), json!(["b", ["b", "a", "c"]]));

    let cached_tokens = |more| {
        let answer = server.post(CHAT, &with(chat(json!({ "max_tokens": 1 })), more)).json();
        number(&answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    };
    cached_tokens(json!({ "cache_prompt": true }));
    assert!(cached_tokens(json!({ "cache_prompt": true })) > 0.0 && cached_tokens(json!({})) == 0.0);
    sandbox.on_model("serve --port 0 -l 320+1").fails(&["--logit-bias", "320"]);
}

#[test]
fn a_bias_a_stop_string_and_no_prefill_apply_to_every_request() {
    let content = |server: &Server| {
        server.post(CHAT, &chat(json!({}))).json()["choices"][0]["message"]["content"].take()
    };
    let (server, sandbox) = reciting(&[b"a", b"b", b"c"], "-r c --no-prefill-assistant");
    assert_eq!(content(&server), "ab");
    let messages = json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": "so" }]);
    let prompt = server.post("/apply-template", &json!({ "messages": messages })).json();
    assert_eq!(prompt["prompt"], "<|user|>user:hi<|user|>assistant:so<|user|>");
    // Token 1 ends the turn.
    assert_eq!(content(&Server::start(&sandbox, "-l 1+100000")).as_str().unwrap_or_default(), "");
}

/// The lines with their sizes scaled down: the cards, the flags, and the context and the experts in VRAM that they should give.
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
    let line = "run -t 128 --numa distribute -c 8192 -ngl 0 --interactive-first --chat-template deepseek3 -n 2 --json";
    assert!(number(&sandbox.on_model(line).stdin("hello\n").json()["prompt_tokens"]) > 0.0);
}

#[test]
fn what_is_not_supported_comes_in_one_message_and_what_is_harmless_in_a_notice() {
    let sandbox = Sandbox::new(&Model::small());
    let line = "serve --lora a.gguf --device metal0 --mmproj b.gguf --reasoning-format none";
    let message = sandbox.on_model(line).exits_with(2).stderr;
    assert_eq!(message.lines().count(), 1);
    assert_mentions(&message, &["--lora a.gguf (", "--device metal0 (", "--mmproj b.gguf (", "none ("]);

    let line = "plan --json -np 2 --cache-ram 6 --spec-type draft-mtp -ctkd q4_1 -ctv q5_1 --ctx-checkpoints 9 --metrics";
    let output = Sandbox::new(&Model::recorded("qwen35moe")).on_model(line).succeeds();
    assert_mentions(output.warning("-ctkd q4_1"), &["q8_0"]);
    assert_mentions(output.warning("-ctv q5_1"), &["q8_0"]);
    assert_mentions(output.warning("--ctx-checkpoints"), &["--cache-ram"]);
    let plan = output.json();
    let cache = plan["host"]["items"].as_array().unwrap().iter().find(|item| item["name"] == "prompt cache");
    assert_eq!(number(&cache.unwrap()["bytes"]), f64::from(6 << 20));
}

#[test]
fn presets_and_keys_mean_the_same_however_they_were_saved() {
    let sandbox = Sandbox::new(&Model::small());
    let model = ["Mes modèles", "new", "tiny 1.gguf"].join(std::path::MAIN_SEPARATOR_STR);
    sandbox.write(&model, sandbox.read("model.gguf"));
    let preset = format!("[modèle]\nctx-size = 64\nmodel = {}\n", sandbox.path(&model).display());
    for (preset, keys) in saved_otherwise(&preset).into_iter().zip(saved_otherwise("first\nsecond\n")) {
        sandbox.write("models.ini", preset);
        sandbox.write("keys.txt", keys);
        let command =
            sandbox.preheat("serve --port 0 -t 1 --models-preset models.ini --api-key-file keys.txt");
        let server = Server::of(command);
        wait_until("it is ready", || server.get("/health").status == 200);
        let body = json!({ "model": "modèle", "prompt": [9], "max_tokens": 1 });
        let statuses = ["first", "second", "third"].map(|key| {
            let headers = [("content-type", "application/json"), ("x-api-key", key)];
            server.call("POST", super::COMPLETIONS, &headers, body.to_string().as_bytes()).status
        });
        assert_eq!(statuses, [200, 200, 401]);
    }
}
