//! What each command prints and how it exits, which scripts rely on.

mod chat;
mod downloads;
mod input;
mod log;
mod settings;

use serde_json::{Value, json};

use crate::library::reciting::reciting_model;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::sandbox::{Sandbox, VOCABULARY, npy_parts};
use crate::support::system::lacks_linux;
use crate::support::{assert_mentions, number};

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// The logits after each of `tokens`.
fn logit_rows(sandbox: &Sandbox, tokens: &[u32], flags: &str) -> Vec<Vec<f64>> {
    sandbox.write_tokens(tokens);
    let row = |row: &[u32]| row.iter().map(|&bits| f32::from_bits(bits).into()).collect();
    sandbox.logits(flags).chunks(VOCABULARY).map(row).collect()
}

#[test]
fn run_reports_the_likeliest_tokens_and_its_speeds() {
    let sandbox = Sandbox::new(&Model::small());
    let answer = sandbox.generate("-ub 1").json();
    let prompt = ids(&sandbox.on_model("tokenize -p hello").json());
    let tokens = ids(&answer["tokens"]);
    assert_eq!((&answer["prompt_tokens"], tokens.len()), (&prompt.len().into(), 24));
    let rows = logit_rows(&sandbox, &[&prompt[..], &tokens].concat(), "-ub 1");
    assert_eq!(rows.len(), prompt.len() + tokens.len());
    for (row, &token) in rows[prompt.len() - 1..].iter().zip(&tokens) {
        // The first three end a text, and `--ignore-eos` bans them.
        assert!(token >= 3 && row[3..].iter().all(|&logit| logit <= row[token as usize]));
    }
    for key in ["first_token_seconds", "prefill_per_second", "decode_per_second"] {
        assert!(number(&answer[key]) > 0.0, "{answer}");
    }
    let experts = &answer["experts"];
    assert!(number(&experts["decode_hit_rate"]) == 1.0 && experts["disk_bytes"].is_u64(), "{answer}");
    assert_eq!([&experts["promotions"], &experts["uses"]], [&json!([]); 2]);

    let plain = sandbox.on_model("run --raw -p hello -n 24 --temp 0 --ignore-eos -ub 1").succeeds();
    assert_eq!(plain.stdout, format!("{}\n", answer["text"].as_str().unwrap()));
    assert_mentions(&plain.stderr, &["24 of 24 experts run", "hit rate 100.0%", "read from disk"]);
}

#[test]
fn a_seed_decides_the_sampled_text() {
    let sandbox = Sandbox::new(&Model::small());
    let [first, again, other] =
        [1, 1, 2].map(|seed| ids(&sandbox.generate(&format!("--temp 1 -s {seed}")).json()["tokens"]));
    assert!(first == again && first != other);
}

#[test]
fn a_chat_over_a_pipe_remembers_until_it_is_cleared() {
    let sandbox = Sandbox::new(&Model::small());
    let chat = sandbox.on_model("run -n 6 --temp 0 --ignore-eos --json -ub 1");
    let output = chat.stdin("one\n\ntwo\r\n/clear\none\n/exit\nunread\n").succeeds();
    let answers: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [first, second, afresh] = &answers[..] else { panic!("{}", output.stdout) };
    assert!(number(&second["prompt_tokens"]) > 2.0 * number(&first["prompt_tokens"]));
    assert_eq!(ids(&first["tokens"]), ids(&afresh["tokens"]));
    assert_eq!(first["prompt_tokens"], afresh["prompt_tokens"]);
    output.warning("ChatML");
}

#[test]
fn run_keeps_reasoning_apart_from_the_answer() {
    let sandbox = Sandbox::new(&reciting_model(&[b"<think>", b"Hm", b"</think>", b"Gr\xC3", b"\xBCn"]));
    let answer = sandbox.on_model("run -p hello --temp 0 --json").json();
    assert_eq!(json!([answer["reasoning"], answer["content"]]), json!(["Hm", "Grün"]));
    assert_eq!(answer["tokens"].as_array().unwrap().len(), 5);
    let shown = sandbox.on_model("run -p hello --temp 0").succeeds();
    assert!(shown.stdout == "Grün\n" && shown.stderr.contains("Hm"));

    sandbox.write(
        "template",
        "{% for turn in messages %}{{ turn.reasoning_content or '' }}{% endfor %}<|user|>",
    );
    let chat =
        sandbox.on_model("run --temp 0 --json --chat-template-file template").stdin("a\nb\n").succeeds();
    let count = |line| number(&serde_json::from_str::<Value>(line).unwrap()["prompt_tokens"]);
    let counts: Vec<_> = chat.stdout.lines().map(count).collect();
    assert_eq!(counts[1], counts[0] + "Hm".len() as f64);
}

#[test]
fn run_takes_the_servers_reasoning_flags() {
    let sandbox = Sandbox::new(&reciting_model(&[b"a", b"b", b"c", b"</think>", b"d"]));
    let answer = |flags: &str| sandbox.on_model(&format!("run -p hello --temp 0 --json {flags}")).json();
    let parts = |flags: &str| {
        let answer = answer(flags);
        json!([answer["reasoning"], answer["content"]])
    };
    assert_eq!(parts("--reasoning on"), json!(["abc", "d"]));
    assert_eq!(parts(r#"--chat-template-kwargs {"enable_thinking":true}"#), json!(["abc", "d"]));
    assert_eq!(parts("--reasoning off -n 3"), json!(["", "abc"]));
    assert_eq!(parts("--reasoning on --reasoning-budget 2 --reasoning-budget-message !")[0], "ab!");

    // Each byte of this template's output is one token.
    sandbox.write("template", "x{{ reasoning_effort }}{% if preserve_thinking %}kept{% endif %}");
    let prompt_tokens = |flags: &str| {
        number(&answer(&format!("-n 1 --chat-template-file template {flags}"))["prompt_tokens"])
    };
    let plain = prompt_tokens("--no-reasoning-preserve");
    assert_eq!(prompt_tokens("--reasoning-effort low --no-reasoning-preserve"), plain + 3.0);
    assert_eq!(prompt_tokens("--reasoning-effort default --no-reasoning-preserve"), plain);
    assert_eq!([prompt_tokens(""), prompt_tokens("--reasoning-preserve")], [plain + 4.0; 2]);
    assert_mentions(&sandbox.generate("--reasoning on").exits_with(2).stderr, &["--raw", "--reasoning"]);
}

#[test]
fn run_keeps_to_a_json_schema() {
    let sandbox = Sandbox::new(&Model::small());
    let schema = json!({ "type": "array", "items": { "enum": ["yes", "no"] }, "minItems": 2, "maxItems": 2 });
    sandbox.write("schema.json", schema.to_string());
    for flags in
        [format!("-j {schema}"), "-jf schema.json".into(), "--json-schema-file schema.json --raw".into()]
    {
        let output = sandbox.on_model(&format!("run -p hello -s 1 {flags}")).succeeds();
        let words: [String; 2] = serde_json::from_str(&output.stdout).unwrap();
        assert!(words.iter().all(|word| word == "yes" || word == "no"), "{words:?}");
    }

    sandbox.generate(r#"-j {"type":"thing"}"#).succeeds().warning("`type`");
    // A schema that nothing fits is refused before the model is loaded.
    let refused = sandbox.generate(r#"-j {"enum":[]}"#).exits_with(1).stderr;
    assert!(refused.contains("no value fits") && !refused.contains("loaded in"), "{refused}");
    assert_mentions(&sandbox.generate("-j {").exits_with(2).stderr, &["-j { (EOF"]);
    sandbox.write("schema.json", "{");
    sandbox.generate("-jf schema.json").fails(&["schema.json is not JSON"]);
}

#[test]
fn the_trace_of_a_chat_has_all_of_its_last_prompt() {
    let sandbox = Sandbox::new(&Model::small());
    let trace = |turns: &str| {
        sandbox.on_model("run -n 4 --temp 0 --ignore-eos -ub 1 --trace trace.npy").stdin(turns).succeeds();
        sandbox.read("trace.npy")
    };
    // The third prompt is still in the prompt cache, but the second has replaced its routing in the trace.
    assert!(trace("one\n/clear\ntwo\n/clear\none\n") == trace("one\n"));
}

#[test]
fn a_trace_holds_every_choice_and_replays() {
    let sandbox = Sandbox::new(&Model::small());
    let answer = sandbox.generate("--trace trace.npy").json();
    // The last token is sampled, and never fed.
    let fed = number(&answer["prompt_tokens"]) as usize + 23;
    let file = sandbox.read("trace.npy");
    let (header, data) = npy_parts(&file);
    assert_mentions(header, &["'<u2'", &format!("({fed}, 3, 3)")]);
    assert_eq!(data.len(), fed * 3 * 3 * 2);
    for choices in data.chunks(6) {
        let &[a, 0, b, 0, c, 0] = choices else { panic!("{choices:?}") };
        assert!(a != b && b != c && a != c && a.max(b).max(c) < 8, "{choices:?}");
    }

    let table = sandbox.preheat("replay trace.npy --json --disk-speed 1G --memory-speed 10G").json();
    let rows = table.as_array().unwrap();
    for row in rows {
        let [ours, lru, best] = ["preheat", "lru", "belady"].map(|policy| number(&row[policy]["hit_rate"]));
        assert!(0.0 <= ours.min(lru) && ours.max(lru) <= best && best < 1.0, "{row}");
    }
    let [least, .., most] = &rows[..] else { panic!("{table}") };
    assert_eq!(most["expert_bytes"], Model::small().expert_bytes());
    assert!(number(&least["preheat"]["tokens_per_second"]) < number(&most["preheat"]["tokens_per_second"]));
    assert_mentions(&sandbox.preheat("replay trace.npy").succeeds().stdout, &["Belady", "With the disk at"]);
    sandbox.preheat("replay tokens.json").fails(&["tokens.json", "--trace"]);
}

#[test]
fn bench_has_a_row_for_each_test() {
    let sandbox = Sandbox::new(&Model::small());
    let report = sandbox.on_model("bench -p 16 -n 4 -d 0,8 -t 1,2 -r 2 -o json").json();
    let rows = report.as_array().unwrap();
    let tests: Vec<_> =
        rows.iter().map(|row| json!([row["n_prompt"], row["n_gen"], row["n_depth"]])).collect();
    assert_eq!(json!(tests), json!([[16, 0, 0], [0, 4, 0], [16, 0, 8], [0, 4, 8]].repeat(2)));
    for row in rows {
        assert!(number(&row["avg_ts"]) > 0.0 && number(&row["stddev_ts"]) >= 0.0, "{row}");
        assert!(["p50_ms", "p90_ms", "p99_ms", "max_ms"].map(|key| number(&row[key])).is_sorted(), "{row}");
    }
    assert_mentions(&sandbox.on_model("bench -p 16 -n 4 -r 1").succeeds().stdout, &["| pp16 ", "| tg4 "]);
}

#[test]
fn bench_counts_barriers_and_the_serial_share() {
    crate::only_if_thorough!();
    let report = Sandbox::new(&Model::small()).on_model("bench -p 0 -n 4 -r 1 -t 2,4 -o json").json();
    for row in report.as_array().unwrap() {
        assert!(
            number(&row["barriers"]) >= 6.0 && number(&row["short_barriers"]) < number(&row["barriers"]),
            "{row}"
        );
        assert!((0.0..1.0).contains(&number(&row["serial_share"])), "{row}");
    }
}

#[test]
fn bench_goes_back_to_a_depth_on_a_recurrent_model() {
    crate::only_if_thorough!();
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let report = sandbox.on_model("bench -p 20 -n 4 -d 130,5 -r 3 -o json").json();
    let rows = report.as_array().unwrap();
    assert_eq!(rows.len(), 4);
    for row in rows {
        assert_eq!(row["samples_ts"].as_array().unwrap().len(), 3);
        assert!(number(&row["avg_ts"]) > 0.0, "{row}");
    }
    sandbox.on_model("bench -p 20 -n 0 -d 50 -c 64").fails(&["70 tokens", "-c"]);
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("text.txt", "Heat flows from the warm side to the cold side. ".repeat(4));
    let mut losses = Vec::new();
    for chunk in ids(&sandbox.on_model("tokenize -f text.txt").json()).chunks(32).take(2) {
        for (row, &next) in logit_rows(&sandbox, chunk, "")[16..].iter().zip(&chunk[17..]) {
            losses.push(row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[next as usize]);
        }
    }
    assert_eq!(losses.len(), 30);
    let expected = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    let report = sandbox.on_model("perplexity -f text.txt -c 32 --chunks 2 --json").json();
    assert!((number(&report["perplexity"]) / expected - 1.0).abs() < 1e-3, "{report}, not {expected}");
    sandbox.on_model("perplexity -f text.txt").fails(&["text.txt", "needs 512", "-c"]);
}

#[test]
fn inspect_describes_the_file() {
    let model = Model::recorded("qwen3moe-mixed");
    let sandbox = Sandbox::new(&model);
    let text = sandbox.on_model("inspect --tensors").succeeds().stdout;
    assert_mentions(
        &text,
        &["24 experts", "use 3 of 8", "can run it", "qwen3moe.block_count = 3", "blk.2.attn_q.weight"],
    );
    assert_mentions(&text, &["Q8_0", "Q4_K", "Q5_K", "Q6_K", " F16", "BF16"]);
    let report = sandbox.on_model("inspect --json").json();
    assert_eq!(report["expert_bytes"], model.expert_bytes());
    assert_eq!(report["metadata"]["general.architecture"], "qwen3moe");
    assert_eq!(report["tensors"].as_array().unwrap().len(), model.tensors.len());
}

#[test]
fn inspect_names_the_parts_that_are_not_used() {
    let mut model = Model::recorded("qwen35moe");
    model.add("v.blk.0.attn_out.weight", &[32, 32]);
    let sandbox = Sandbox::new(&model);
    assert_mentions(
        &sandbox.on_model("inspect").succeeds().stdout,
        &["Not used: the vision encoder, with 1 "],
    );
    let aside = &sandbox.on_model("inspect --json").json()["set_aside"][0];
    assert_eq!([&aside["name"], &aside["part"]], ["v.blk.0.attn_out.weight", "vision encoder"]);
}

#[test]
fn tokenize_needs_only_a_vocabulary_and_adds_no_bos() {
    let mut model = Model { tensors: Vec::new(), ..Model::small() };
    model.metadata.set("tokenizer.ggml.add_bos_token", true);
    let sandbox = Sandbox::new(&model);
    sandbox.write("text.txt", "!#</s>");
    assert_eq!(sandbox.on_model("tokenize -f text.txt").json(), json!([6, 8, 1]));
    assert_eq!(ids(&sandbox.on_model("tokenize -f text.txt --no-parse-special").json()).len(), 6);
    sandbox.generate("").fails(&["lacks the tensor"]);
}

#[test]
fn a_wrong_flag_exits_with_2_and_is_named() {
    let sandbox = Sandbox::new(&Model::small());
    for flags in ["--no-such-flag", "--ram lots", "--io magic", "-ctk q3_0", "--lora adapter.gguf"] {
        let output = sandbox.generate(flags).exits_with(2);
        assert_mentions(&output.stderr, &[flags.split(' ').next().unwrap()]);
        assert_eq!(output.stdout, "");
    }
    assert_mentions(&sandbox.preheat("run model.gguf hello").exits_with(2).stderr, &["hello (", "-p"]);
    assert_mentions(&sandbox.preheat("run --modle model.gguf").exits_with(2).stderr, &["--modle", "--model"]);
    assert_mentions(&sandbox.generate("--ram 16").exits_with(2).stderr, &["16G"]);
    assert_mentions(&sandbox.preheat("run -p hello").exits_with(2).stderr, &["--model"]);
    assert_mentions(sandbox.generate("-fa on --poll 1").succeeds().warning("ignoring"), &["-fa", "--poll"]);
}

#[test]
fn wrong_input_exits_with_1_and_names_the_remedy() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.generate("-c 2").fails(&["the context holds 2", "-c"]);
    sandbox.generate("--top-p 2").fails(&["is 2 but must be from 0 to 1", "--top-p"]);
    sandbox.write("blank.txt", " \r\n");
    sandbox.on_model("run -f blank.txt").fails(&["blank.txt is empty"]);
    sandbox.on_model("run -f absent.txt").fails(&["absent.txt"]);
    let cause = std::fs::write(sandbox.path("absent/out.npy"), "").unwrap_err().to_string();
    let systems_words = cause.split(" (os error").next().unwrap();
    sandbox
        .on_model("logits --tokens tokens.json --out absent/out.npy")
        .fails(&["absent/out.npy", systems_words]);
    for (tokens, part) in [("[320]", "0 to 319"), ("[]", "no tokens"), ("[-1]", "not a list")] {
        sandbox.write("tokens.json", tokens);
        sandbox.on_model("logits --tokens tokens.json --out logits.npy").fails(&[part]);
        assert!(!sandbox.path("logits.npy").exists());
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let sandbox = Sandbox::new(&Model::small());
    for shell in ["bash", "zsh", "fish"] {
        let script = sandbox.preheat(&format!("completions {shell}")).succeeds().stdout;
        assert_mentions(&script, &["warmup", "expert-ram", "draft-mtp"]);
    }
    assert!(sandbox.preheat("completions bash").into_closed_pipe().status.success());
    assert_mentions(&sandbox.preheat("completions dos").exits_with(2).stderr, &["bash"]);
}

#[test]
fn doctor_says_what_to_install_for_an_amd_card() {
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    let card = "sys/bus/pci/devices/0000:03:00.0";
    Machine::new(&sandbox, 2)
        .file(&format!("{card}/vendor"), "0x1002")
        .file(&format!("{card}/class"), "0x030000");
    let report = sandbox.on_model(&format!("doctor {MADE_UP}")).succeeds().stdout;
    assert_mentions(&report, &["CPU only", "ROCm", "mesa-vulkan-drivers"]);
}

#[test]
fn a_closed_pipe_is_a_clean_exit() {
    let sandbox = Sandbox::new(&Model::small());
    for command in
        ["run --raw -p hello", "inspect", "plan", "status", "warmup", "tokenize -p hello", "run --help"]
    {
        let output = sandbox.on_model(command).into_closed_pipe();
        assert!(
            output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"),
            "{output:?}"
        );
    }
}

#[test]
fn bench_times_a_cold_start_and_a_sweep_on_text_beside_their_limits() {
    let model = Model::with_large_experts(16);
    let sandbox = Sandbox::new(&model);
    sandbox.write("text.txt", "Heat flows from the warm side to the cold side.");
    if lacks_linux() {
        sandbox.on_model("bench --cold").fails(&["--cold", "page cache"]);
        return;
    }
    let report = sandbox.on_model("bench -p 0 -n 20 -r 1 -f text.txt --cold --sweep 100,25 --json").json();
    let rows = report.as_array().unwrap();
    let tests: Vec<_> = rows.iter().map(|row| json!([row["test"], row["expert_bytes"]])).collect();
    let at =
        |parts: u64| ["warmup", "cold start", "tg20"].map(|test| json!([test, model.expert_bytes() / parts]));
    assert_eq!(tests, [at(1), at(4)].concat());
    assert!(number(&rows[0]["max_ms"]) <= number(&rows[1]["max_ms"]));
    assert!(rows[2]["hit_rate"] == 1.0 && number(&rows[5]["hit_rate"]) < 1.0, "{report}");
    assert_eq!([&rows[2]["limit"], &rows[5]["limit"]], ["memory", "disk"]);
    assert!(number(&rows[2]["share_of_limit"]) > 0.0 && number(&rows[5]["limit_per_second"]) > 0.0);
    sandbox.write("text.txt", "");
    sandbox.on_model("bench -f text.txt").fails(&["text.txt", "empty"]);
}
