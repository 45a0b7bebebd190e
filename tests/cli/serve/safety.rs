//! What a bad request is told, and what a large one may take.

use serde_json::json;

use super::{CHAT, COMPLETIONS, MESSAGES, Server, chat, completion, streamed, tokens};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{MIB, number};

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256");
    let image = json!([{ "role": "user", "content": [{ "type": "image_url" }] }]);
    for (more, parts) in [
        (json!({ "n": 2, "grammar": "x", "typical_p": 1.0 }), &["`n` (", "`grammar` ("][..]),
        (json!({ "top_p": 2 }), &["`top_p` is 2"]),
        (json!({ "temperature": "hot" }), &["`temperature`", "hot"]),
        (json!({ "messages": [] }), &["`messages`"]),
        (json!({ "messages": [{ "content": "x" }] }), &["messages[0]", "role"]),
        (json!({ "messages": image }), &["`messages[0].content[0].type`", "image_url"]),
        (json!({ "tools": [{ "type": "web_search" }] }), &["`tools[0].function.name`"]),
        (json!({ "tool_choice": "required" }), &["no tools"]),
        (json!({ "logit_bias": { "999": 1 } }), &["999"]),
        (json!({ "logprobs": true, "top_logprobs": 65 }), &["65", "64"]),
        (json!({ "json_schema": { "type": "thing" } }), &["thing"]),
    ] {
        server.post(CHAT, &streamed(chat(more))).refusal(400, parts);
    }
    let harmless =
        json!({ "n": 1, "user": "x", "store": false, "mirostat": 0, "stop": null, "max_tokens": 1 });
    server.post(CHAT, &chat(harmless)).json();
    server.post(COMPLETIONS, &completion(&[320], 1)).refusal(400, &["no token 320"]);
    server.post(COMPLETIONS, &completion(&[], 1)).refusal(400, &["empty"]);
    server.post("/detokenize", &json!({ "tokens": [320] })).refusal(400, &["no token 320"]);
    assert_eq!(server.call("GET", "/health", &[("x-long", &"a".repeat(33 << 10))], b"").status, 431);
    server.get("/nothing").refusal(404, &["route"]);
    server.get(CHAT).refusal(405, &["method"]);
    server.call("POST", CHAT, &[], b"{\"a\": \"\xFF\"}").refusal(400, &["not JSON"]);
    assert_eq!(server.call("POST", MESSAGES, &[], b"[]").refusal(400, &["object"])["type"], "error");

    let error =
        server.post(COMPLETIONS, &completion(&tokens(0, 257), 1)).refusal(400, &["257 tokens", "is 256"]);
    assert_eq!((&error["error"]["n_prompt_tokens"], &error["error"]["n_ctx"]), (&json!(257), &json!(256)));
    let full = server.post(COMPLETIONS, &completion(&tokens(0, 256), 9)).json();
    assert_eq!(
        (&full["usage"]["completion_tokens"], &full["choices"][0]["finish_reason"]),
        (&json!(1), &json!("length"))
    );
}

#[test]
fn a_template_that_fails_on_a_request_gives_a_400_with_the_remedy() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("template", "{{ messages[0].content }}{% if broken %}{{ absent() }}{% endif %}");
    let server = Server::start(&sandbox, "--chat-template-file template");
    let body = chat(json!({ "chat_template_kwargs": { "broken": true } }));
    server.post(CHAT, &body).refusal(400, &["template failed", "--chat-template"]);
}

#[test]
fn bodies_at_and_beyond_the_limits_stay_within_the_plan() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256 --cache-ram 0 --queue 4");
    let client = &server.client;
    let message =
        |bytes: u64| chat(json!({ "messages": [{ "role": "user", "content": "e".repeat(bytes as usize) }] }));
    let wide = |count| {
        chat(json!({ "max_tokens": 1, "chat_template_kwargs": { "x": vec![json!({ "a": 0 }); count] } }))
    };
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(64), "]".repeat(64));
    client.call("POST", CHAT, &[], deep.as_bytes()).refusal(400, &["64 levels"]);
    client.post(CHAT, &message(8 * MIB)).refusal(413, &["8.00 MiB"]);
    client.post(CHAT, &wide(100_000)).refusal(413, &["many values"]);
    client.post("/tokenize", &json!({ "content": "e".repeat(3 << 20) })).refusal(413, &["2.00 MiB"]);
    std::thread::scope(|scope| {
        scope.spawn(|| client.post(CHAT, &message(8 * MIB - 200)).refusal(400, &["too long", "256"]));
        scope.spawn(|| client.post("/tokenize", &json!({ "content": "e".repeat(2 << 20) })).json());
        for _ in 0..3 {
            scope.spawn(|| client.post(CHAT, &wide(75_000)).json());
        }
    });
    let planned = number(&client.get("/props").json()["plan"]["host"]["total_bytes"]) as u64;
    let peak = server.process.memory_bytes("VmHWM");
    assert!(peak <= planned, "{peak} of {planned}");
}
