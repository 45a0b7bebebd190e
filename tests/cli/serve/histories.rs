//! Chat histories that clients send, and the prompts that they become.

use serde_json::{Value, json};

use super::{CHAT, Server, chat};
use crate::library::reciting::reciting_model;
use crate::support::assert_mentions;
use crate::support::sandbox::Sandbox;

/// A server with one of the templates in `tests/data`, whose model answers any prompt with these pieces.
fn serve(template: &str, pieces: &[&[u8]]) -> (Server, Sandbox) {
    let path = format!("{}/tests/data/text/templates/{template}.jinja", env!("CARGO_MANIFEST_DIR"));
    let sandbox = Sandbox::new(&reciting_model(pieces));
    sandbox.write("template", std::fs::read_to_string(path).unwrap());
    (Server::start(&sandbox, "--chat-template-file template -c 2048"), sandbox)
}

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

#[test]
fn an_agents_history_is_answered_though_the_template_would_refuse_it() {
    let (server, _sandbox) = serve("alternating", &[b"ok"]);
    let call = json!({ "id": "1", "function": { "name": "water", "arguments": "{\"plant\": \"fe" } });
    let body = chat(json!({ "messages": [
        turn("system", "first"),
        turn("user", "second"),
        turn("user", "third"),
        { "role": "assistant", "content": "fourth", "tool_calls": [call] },
        { "role": "tool", "tool_call_id": "1", "content": "fifth" },
        turn("system", "sixth"),
        turn("user", "seventh"),
    ] }));
    assert_eq!(server.post(CHAT, &body).json()["choices"][0]["message"]["content"], "ok");
    let prompt = server.post("/apply-template", &body).json();
    let texts =
        ["first", "second", "third", "fourth", "[TOOL_CALLS]water", "plant", "fifth", "sixth", "seventh"];
    assert_mentions(prompt["prompt"].as_str().unwrap(), &texts);
}

#[test]
fn a_later_system_message_leaves_the_cached_prefix_usable() {
    let (server, _sandbox) = serve("hoisting", &[b"ok"]);
    let question = "x".repeat(300);
    let mut messages = vec![turn("system", "Be brief."), turn("user", &question)];
    server.post(CHAT, &chat(json!({ "messages": messages }))).json();
    messages.extend([turn("assistant", "ok"), turn("system", "Be kind."), turn("user", "And?")]);
    let answer = server.post(CHAT, &chat(json!({ "messages": messages }))).json();
    let reused = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(reused > 300, "{answer}");
}

#[test]
fn a_call_in_the_form_that_the_prompt_shows_is_read_as_one() {
    let pieces: [&[u8]; 2] =
        [b"<|tool_call|>", br#"[{"name": "function_name", "arguments": {"parameter_name": "value"}}]"#];
    let (server, _sandbox) = serve("no-system", &pieces);
    let body = chat(json!({ "tools": [{ "type": "function", "function": { "name": "function_name" } }] }));
    let prompt = server.post("/apply-template", &body).json();
    assert_mentions(prompt["prompt"].as_str().unwrap(), &[str::from_utf8(&pieces.concat()).unwrap()]);
    let message = &server.post(CHAT, &body).json()["choices"][0]["message"];
    assert_eq!(message["tool_calls"][0]["function"]["name"], "function_name", "{message}");
}

#[test]
fn a_prefill_is_continued_in_the_channel_that_it_ends_in() {
    let (server, _sandbox) = serve("last-query", &[b"a", b"</think>", b"b"]);
    let reply = |prefill: Value| {
        let answer = server.post(CHAT, &chat(json!({ "messages": [turn("user", "?"), prefill] }))).json();
        let message = &answer["choices"][0]["message"];
        ["reasoning_content", "content"].map(|field| message[field].as_str().unwrap_or_default().to_owned())
    };
    assert_eq!(reply(json!({ "role": "assistant", "content": "", "reasoning_content": "Hm" })), ["a", "b"]);
    assert_eq!(reply(turn("assistant", "<think>Hm")), ["a", "b"]);
    let [reasoning, content] = reply(turn("assistant", "<think>Hm</think>So"));
    assert!(reasoning.is_empty() && content.starts_with('a'), "{reasoning:?} {content:?}");
}
