//! Each field of a request works, is ignored or is refused, as the manual says, and a bad one is named.

use serde_json::{Value, json};

use crate::serve::{CHAT, COMPLETIONS, MESSAGES, Server, chat, completion, reciting, streamed, tokens, with};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, between};

/// The paths in the first column of one of the manual's tables.
fn listed(heading: &str) -> Vec<&'static str> {
    let table = between(include_str!("../../../../docs/api.md"), &format!("\n| {heading} |"), "\n\n");
    let cells = table.lines().skip(2).map(|row| row.split('|').nth(1).unwrap());
    let paths: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(paths.len() > 30, "{heading}: {paths:?}");
    paths
}

/// An object that has `value` at `path`.
fn at(path: &str, value: Value) -> Value {
    let wrap = |inner, key: &str| match key.strip_suffix("[]") {
        Some(key) => json!({ key: [inner] }),
        None => json!({ key: inner }),
    };
    path.rsplit('.').fold(value, wrap)
}

#[test]
fn each_field_does_what_the_manual_says() {
    let (server, _sandbox) = reciting(&[b"Hi"], "");
    let usual = chat(json!({ "prompt": "hello", "input": "hello" }));
    let post = |route, more| server.post(route, &with(usual.clone(), more));

    // A field that is read is refused by name if its value makes no sense. Any value is a name, a text or a schema.
    let is_checked = |path: &&str| {
        !path.contains('.') && !["model", "system", "instructions", "json_schema"].contains(path)
    };
    for name in listed("Works").into_iter().filter(is_checked) {
        let is_named = |route| {
            let response = post(route, json!({ name: [[true]] }));
            response.status == 400 && response.text.contains(&format!("`{name}"))
        };
        assert!(
            [CHAT, MESSAGES, "/completion", "/v1/responses"].into_iter().any(is_named),
            "no route reads `{name}`"
        );
    }

    let ignored = listed("Ignored").into_iter().filter(|path| !path.contains('.'));
    let ignored = Value::from_iter(ignored.map(|name| (name, "anything")));
    assert_eq!(post(CHAT, ignored.clone()).json()["choices"][0]["message"]["content"], "Hi");
    assert_eq!(post(MESSAGES, ignored).json()["content"][0]["text"], "Hi");

    let refused = listed("Refused");
    for (path, route) in refused.iter().zip([CHAT, COMPLETIONS, MESSAGES, "/completion"].into_iter().cycle())
    {
        post(route, at(path, json!("anything"))).refusal(400, &[&format!("`{path}`")]);
    }
    let three =
        json!({ "mirostat": 2, "grammar_lazy": true, "typical_p": 1.0, "tools": [{ "type": "web_search" }] });
    let error =
        post(CHAT, three).refusal(400, &["`mirostat`", "`grammar_lazy`", "`tools[].type` \"web_search\""]);
    assert!(!error.to_string().contains("typical_p"), "{error}");
}

#[test]
fn what_real_clients_send_by_default_is_accepted() {
    let (server, _sandbox) = reciting(&[b"Hi"], "");
    let silly_tavern = r#"{
        "prompt": "hello", "max_new_tokens": 300, "max_tokens": 300, "n_predict": 300, "temperature": 0, "top_p": 0.95,
        "typical_p": 1, "typical": 1, "min_p": 0.01, "repetition_penalty": 1.1, "repeat_penalty": 1.1, "repeat_last_n": 0,
        "top_k": 0, "skew": 0, "min_tokens": 0, "add_bos_token": true, "smoothing_factor": 0, "smoothing_curve": 1,
        "dry_allowed_length": 2, "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": ["\n"],
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature", "adaptive_p"],
        "stop": [], "truncation_length": 8192, "top_a": 0, "tfs": 1, "mirostat_mode": 0, "mirostat": 0, "mirostat_tau": 5,
        "custom_token_bans": "", "banned_strings": [], "xtc_threshold": 0.1, "xtc_probability": 0, "top_n_sigma": 0,
        "min_keep": 0, "adaptive_target": -0.01, "adaptive_decay": 0.9, "guidance_scale": 1, "negative_prompt": "",
        "ignore_eos": false, "n": 1, "logit_bias": [], "grammar": "", "cache_prompt": true
    }"#;
    assert_eq!(server.call("POST", "/completion", &[], silly_tavern.as_bytes()).json()["content"], "Hi");

    let llama_page = json!({
        "return_progress": true, "sse_ping_interval": 1, "reasoning_format": "auto", "reasoning_control": true,
        "max_tokens": -1, "dynatemp_range": 0.0, "typ_p": 1.0, "backend_sampling": false, "timings_per_token": true,
        "samplers": ["top_k", "typ_p", "top_p", "min_p", "temperature"],
    });
    let others = json!({
        "n": 1, "best_of": 1, "logit_bias": {}, "logprobs": false, "stop": null, "suffix": null, "functions": [],
        "tools": [], "store": false, "modalities": ["text"], "reasoning": { "effort": "high" }, "seed": -1,
    });
    for more in [llama_page, others] {
        assert_eq!(server.post(CHAT, &chat(more)).json()["choices"][0]["message"]["content"], "Hi");
    }

    let cached = json!({ "type": "ephemeral", "ttl": "1h" });
    let claude_code = chat(json!({
        "max_tokens": 32000,
        "system": [{ "type": "text", "text": "S", "cache_control": cached }],
        "thinking": { "type": "adaptive", "display": "omitted" },
        "context_management": { "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] },
        "output_config": { "effort": "xhigh" },
        "metadata": { "user_id": "someone" },
        "tools": [{ "name": "a", "input_schema": {}, "defer_loading": true, "eager_input_streaming": true }],
    }));
    let message = server.post("/v1/messages?beta=true", &claude_code).json();
    assert_eq!(message["context_management"], json!({ "applied_edits": [] }));
}

#[test]
fn numbers_samplers_and_biases_are_read_as_llama_server_reads_them() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256");
    let choices = |more| {
        let usual =
            json!({ "prompt": "hello", "temperature": 2, "seed": 5, "max_tokens": 12, "ignore_eos": true });
        server.post(COMPLETIONS, &with(usual, more)).json()["choices"].take()
    };
    let integers = json!({
        "prompt": [30, 40], "max_tokens": 9, "top_k": 7, "seed": 3, "n": 1, "logprobs": 2, "repeat_last_n": 4,
        "logit_bias": [[30, 2]], "reasoning_budget_tokens": 5, "cache_prompt": false,
    });
    let floats = json!({
        "prompt": [30.0, 40.0], "max_tokens": 9.0, "top_k": 7.0, "seed": 3.0, "n": 1.0, "logprobs": 2.0, "repeat_last_n": 4.0,
        "logit_bias": [[30.0, 2.0]], "reasoning_budget_tokens": 5.0, "cache_prompt": false,
    });
    assert_eq!(choices(floats), choices(integers));
    server.post(CHAT, &chat(json!({ "max_tokens": 12.5 }))).refusal(400, &["`max_tokens`", "12.5"]);

    let unfiltered = choices(json!({ "top_k": 0, "top_p": 1, "min_p": 0 }));
    assert_ne!(choices(json!({ "top_k": 1 })), unfiltered);
    assert_eq!(choices(json!({ "top_k": 1, "samplers": ["dry", "Temp"] })), unfiltered);
    assert_eq!(choices(json!({ "logit_bias": { "z": 100 }, "max_tokens": 3 }))[0]["text"], "zzz");

    let ids = server.post("/tokenize", &json!({ "content": "hello" })).json()["tokens"].take();
    let rest = ids.as_array().unwrap().iter().cloned();
    let mixed = Value::from_iter([json!("7")].into_iter().chain(rest));
    assert_eq!(choices(json!({ "prompt": mixed })), choices(json!({ "prompt": "7hello" })));
}

#[test]
fn the_further_samplers_are_set_alike_by_flags_fields_and_the_file() {
    let sampled = |sandbox: &Sandbox, flags: &str| {
        sandbox.on_model(&format!("run --raw -p hello -n 24 -s 1 --ignore-eos --json {flags}")).json()["tokens"].take()
    };
    let mut model = Model::small();
    let sandbox = Sandbox::new(&model);
    let usual = sampled(&sandbox, "");
    let server = Server::start(&sandbox, "-c 256");
    let dry = "--dry-multiplier 9 --dry-base 2 --dry-allowed-length 0 --dry-penalty-last-n -1";
    let dry_fields =
        json!({ "dry_multiplier": 9, "dry_base": 2, "dry_allowed_length": 0, "dry_penalty_last_n": -1 });
    let xtc = "--xtc-probability 0.5 --xtc-threshold 0.03 --temp 3 --sampler-seq tkxp";
    let xtc_fields =
        json!({ "xtc_probability": 0.5, "xtc_threshold": 0.03, "temperature": 3, "samplers": "tkxp" });
    for (flags, fields) in [
        ("--typical 0.2", json!({ "typical_p": 0.2 })),
        ("--top-nsigma 0.5", json!({ "top_n_sigma": 0.5 })),
        (xtc, xtc_fields),
        (dry, dry_fields),
    ] {
        let expected = sampled(&sandbox, flags);
        assert_ne!(expected, usual, "{flags}");
        assert_eq!(
            sampled(&sandbox, &format!("{flags} --spec-type ngram-mod --spec-ngram-mod-n-match 1")),
            expected
        );
        let body = json!({ "prompt": "hello", "n_predict": 24, "seed": 1, "ignore_eos": true, "return_tokens": true });
        assert_eq!(server.post("/completion", &with(body, fields)).json()["tokens"], expected, "{flags}");
    }
    model.metadata.set("general.sampling.xtc_probability", 0.5f32);
    model.metadata.set("general.sampling.xtc_threshold", 0.03f32);
    model.metadata.set("general.sampling.sequence", "temperature;top_k;xtc;top_p");
    let tuned = Sandbox::new(&model);
    assert_eq!(sampled(&tuned, "--temp 3"), sampled(&sandbox, xtc));

    let breakers =
        ["a", "none", r"\n", "-"].map(|breaker| format!("--dry-sequence-breaker {breaker}")).join(" ");
    let props = Server::start(&tuned, &format!("-c 256 {breakers}")).get("/props").json();
    let params = &props["default_generation_settings"]["params"];
    assert_eq!(params["dry_sequence_breakers"], json!(["\n", "-"]));
    assert_eq!(params["samplers"], json!(["temperature", "top_k", "xtc", "top_p"]));
    assert_eq!(params["xtc_probability"], 0.5);
}

#[test]
fn a_prompt_that_is_too_long_is_told_so_in_the_words_that_agents_look_for() {
    let (server, _sandbox) = reciting(&[b"a", b"b", b"c", b"d"], "-c 256");
    let error = server
        .post(COMPLETIONS, &completion(&tokens(0, 257).iter().map(|id| id % 200).collect::<Vec<_>>(), 1));
    let error = error.refusal(400, &["prompt is too long: 257 tokens > 256 maximum"])["error"].take();
    let words = ["exceeds the available context size", "This model's maximum context length is 256 tokens"];
    assert_mentions(error["message"].as_str().unwrap(), &words);
    assert_eq!(
        [&error["code"], &error["n_prompt_tokens"], &error["n_ctx"]],
        [&json!("context_length_exceeded"), &json!(257), &json!(256)]
    );

    let body = |length| chat(json!({ "messages": [{ "role": "user", "content": "x".repeat(length) }] }));
    let error = server
        .post(MESSAGES, &streamed(body(300)))
        .refusal(400, &["prompt is too long: ", " tokens > 256 maximum"]);
    assert_eq!(error["error"]["type"], "invalid_request_error");

    let frame =
        server.post("/v1/chat/completions/input_tokens", &body(0)).json()["input_tokens"].as_u64().unwrap();
    let filling = body(255 - frame as usize);
    let message = server.post(MESSAGES, &filling).json();
    assert_eq!(
        [&message["content"][0]["text"], &message["stop_reason"]],
        ["ab", "model_context_window_exceeded"]
    );
    assert_eq!(server.post(CHAT, &filling).json()["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256 -np 1 --queue 2");
    let strict = json!({ "schema": { "type": "thing" }, "strict": true });
    let no_text = json!([{ "role": "user", "content": [{ "type": "text" }] }]);
    for (more, parts) in [
        (json!({ "top_p": 2 }), &["`top_p` is 2"][..]),
        (json!({ "temperature": "hot" }), &["`temperature`", "hot"]),
        (json!({ "samplers": "tpt" }), &["`samplers`", "twice"]),
        (json!({ "dry_multiplier": 1, "dry_allowed_length": -1 }), &["`dry_allowed_length` is -1"]),
        (
            json!({ "dry_multiplier": 1, "dry_sequence_breakers": vec!["a"; 129] }),
            &["`dry_sequence_breakers`", "128"],
        ),
        (json!({ "n": 0 }), &["`n` is 0"]),
        (json!({ "n": 4 }), &["4 answers", "3 can", "--queue"]),
        (json!({ "messages": [] }), &["`messages`"]),
        (json!({ "messages": [{ "content": "x" }] }), &["messages[0]", "role"]),
        (json!({ "messages": no_text }), &["`messages[0].content[0].text`"]),
        (json!({ "continue_final_message": true }), &["`continue_final_message`", "assistant"]),
        (json!({ "tools": [{ "type": "function" }] }), &["`tools[0].function.name`"]),
        (json!({ "tool_choice": "required" }), &["no tools"]),
        (json!({ "logit_bias": { "999": 1 } }), &["999"]),
        (json!({ "logit_bias": { "-1": 1 } }), &["`logit_bias`"]),
        (json!({ "logprobs": true, "top_logprobs": 65 }), &["65", "64"]),
        (json!({ "response_format": { "type": "json_schema", "json_schema": strict } }), &["type"]),
    ] {
        server.post(CHAT, &streamed(chat(more))).refusal(400, parts);
    }
    server.post(MESSAGES, &chat(json!({ "n": 2 }))).refusal(400, &["`n` is 2"]);
    server.post(COMPLETIONS, &completion(&[320], 1)).refusal(400, &["no token 320"]);
    server.post(COMPLETIONS, &completion(&[], 1)).refusal(400, &["empty"]);
    server.post("/detokenize", &json!({ "tokens": [320] })).refusal(400, &["no token 320"]);
    assert_eq!(server.call("GET", "/health", &[("x-long", &"a".repeat(33 << 10))], b"").status, 431);
    server.get("/nothing").refusal(404, &["no such route"]);
    server.get("/slots/0").refusal(404, &["/slots", "--cache-disk"]);
    server.get("/v1/responses/resp_1").refusal(404, &["/responses", "not stored"]);
    server.get(CHAT).refusal(405, &["method"]);
    server.call("POST", CHAT, &[], b"{\"a\": \"\xFF\"}").refusal(400, &["not JSON"]);
    assert_eq!(server.call("POST", MESSAGES, &[], b"[]").refusal(400, &["object"])["type"], "error");
}

#[test]
fn strict_reaches_the_grammar_from_each_place_that_has_it() {
    let (server, _sandbox) = reciting(&[b"Hi"], "");
    let schema = json!({ "type": "object", "properties": { "a": { "type": "array", "uniqueItems": true } } });
    for strict in [false, true] {
        let format = json!({ "type": "json_schema", "json_schema": { "schema": schema, "strict": strict } });
        let tool = json!({ "name": "f", "parameters": schema, "input_schema": schema, "strict": strict });
        for (route, more) in [
            (CHAT, json!({ "response_format": format })),
            (CHAT, json!({ "tools": [{ "type": "function", "function": tool }], "tool_choice": "required" })),
            (MESSAGES, json!({ "tools": [tool], "tool_choice": { "type": "any" } })),
        ] {
            let response = server.post(route, &with(chat(more), json!({ "max_tokens": 1 })));
            if strict {
                response.refusal(400, &["uniqueItems"])
            } else {
                response.json()
            };
        }
    }
}
