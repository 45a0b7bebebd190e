//! What a bad request is told, and what a large one may take.

use serde_json::json;

use super::{CHAT, MESSAGES, Server, chat};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::system::Memory;
use crate::support::{MIB, number};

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
    crate::only_if_thorough!();
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256 --cache-ram 0 --queue 4 --ram 1G");
    let client = &server.client;
    let message =
        |bytes: u64| chat(json!({ "messages": [{ "role": "user", "content": "e".repeat(bytes as usize) }] }));
    let wide = |count| {
        chat(json!({ "max_tokens": 1, "chat_template_kwargs": { "x": vec![json!({ "a": 0 }); count] } }))
    };
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(64), "]".repeat(64));
    client.call("POST", CHAT, &[], deep.as_bytes()).refusal(400, &["64 levels"]);
    client.post(CHAT, &message(9 * MIB)).refusal(413, &["8.33 MiB", "--ram"]);
    client.post(CHAT, &wide(100_000)).refusal(413, &["many values"]);
    client.post("/tokenize", &json!({ "content": "e".repeat(3 << 20) })).refusal(413, &["2.00 MiB"]);
    std::thread::scope(|scope| {
        scope.spawn(|| client.post(CHAT, &message(8 * MIB - 200)).refusal(400, &["too long", "256"]));
        scope.spawn(|| client.post("/tokenize", &json!({ "content": "e".repeat(2 << 20) })).json());
        for _ in 0..3 {
            scope.spawn(|| client.post(CHAT, &wide(55_000)).json());
        }
    });
    let planned = number(&client.get("/props").json()["plan"]["host"]["total_bytes"]) as u64;
    let peak = server.process.memory_bytes(Memory::Peak);
    assert!(peak <= planned, "{peak} of {planned}");
}

#[test]
fn json_in_the_strings_of_all_tool_calls_has_one_limit_in_every_api() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256");
    // One call's arguments are within the limit, and those of two are not.
    let arguments = json!({ "a": vec![json!({}); 60_000] }).to_string();
    let twice = |item: serde_json::Value| json!([item, item]);
    let function =
        json!({ "id": "a", "type": "function", "function": { "name": "f", "arguments": arguments } });
    let tool_use = json!({ "type": "tool_use", "id": "a", "name": "f", "input": arguments });
    let item = json!({ "type": "function_call", "call_id": "a", "name": "f", "arguments": arguments });
    let calls = json!([{ "role": "assistant", "tool_calls": twice(function) }]);
    for (route, key, history) in [
        (CHAT, "messages", calls.clone()),
        ("/api/chat", "messages", calls),
        (MESSAGES, "messages", json!([{ "role": "assistant", "content": twice(tool_use) }])),
        ("/v1/responses", "input", twice(item)),
    ] {
        let reply = server.post(route, &json!({ "model": "model", key: history, "max_tokens": 1 }));
        assert_eq!(reply.status, 413, "{route}");
    }
}
