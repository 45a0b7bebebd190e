//! What the model reads of each kind of message and content part.

use serde_json::{Value, json};

use crate::serve::{CHAT, MESSAGES, Server, chat, reciting, with};
use crate::support::{assert_mentions, number};

fn prompt(server: &Server, body: &Value) -> String {
    server.post("/apply-template", body).json()["prompt"].as_str().unwrap().into()
}

/// Checks that a request in Anthropic's shape has the same prompt as one in OpenAI's. Only then does the second take
/// all but its last token from the prompt cache.
#[track_caller]
fn assert_same_prompt(server: &Server, anthropic: Value, openai: Value) {
    let [anthropic, openai] = [anthropic, openai].map(|body| with(body, json!({ "max_tokens": 0 })));
    let count = number(&server.post(CHAT, &openai).json()["usage"]["prompt_tokens"]);
    let usage = &server.post(MESSAGES, &anthropic).json()["usage"];
    assert_eq!(
        [number(&usage["input_tokens"]), number(&usage["cache_read_input_tokens"])],
        [1.0, count - 1.0]
    );
}

#[test]
fn the_text_of_any_part_is_used_and_a_note_stands_for_the_rest() {
    let (server, _sandbox) = reciting(&[b"ok"], "-c 2048");
    let text = |text: &str| json!({ "type": "text", "text": text });
    let document = |source: Value| json!({ "type": "document", "title": "TITLE", "source": source });
    let base64 = |kind: &str, data: &str| json!({ "type": "base64", "media_type": kind, "data": data });
    let page =
        json!({ "type": "web_search_result", "title": "TITLE", "url": "URL", "encrypted_content": "HIDDEN" });
    let run = json!({ "type": "bash_code_execution_result", "stdout": "OUT", "stderr": "", "content": [] });
    for (part, expected) in [
        (json!({ "type": "image_url", "image_url": { "url": "HIDDEN" } }), "[An image is left out"),
        (json!({ "type": "image", "source": base64("image/png", "HIDDEN") }), "[An image is left out"),
        (json!({ "type": "input_audio", "input_audio": { "data": "HIDDEN" } }), "[Audio is left out"),
        (
            json!({ "type": "file", "file": { "filename": "a.md", "file_data": "data:text/markdown;base64,Y2Fmw6k=" } }),
            "a.md\ncafé",
        ),
        (json!({ "type": "file", "file": { "file_id": "HIDDEN" } }), "[A file is left out"),
        (document(json!({ "type": "text", "media_type": "text/plain", "data": "TEXT" })), "TITLE\nTEXT"),
        (document(json!({ "type": "content", "content": [text("ONE"), text("TWO")] })), "TITLE\nONE\nTWO"),
        (document(base64("text/plain", "Y2Fm\r\nw6k=")), "TITLE\ncafé"),
        (
            document(base64("application/pdf", "JVBERi0xLjc=")),
            "TITLE\n[A file of the type application/pdf is left out",
        ),
        (
            json!({ "type": "search_result", "title": "TITLE", "source": "URL", "content": [text("TEXT")] }),
            "TITLE\nURL\nTEXT",
        ),
        (json!({ "type": "tool_reference", "tool_name": "grep" }), "[The tool grep can now be called.]"),
        (
            json!({ "type": "server_tool_use", "name": "web_search", "input": { "q": 1 } }),
            r#"web_search was called with {"q":1}"#,
        ),
        (json!({ "type": "web_search_tool_result", "content": [page] }), "TITLE\nURL"),
        (json!({ "type": "bash_code_execution_tool_result", "content": run }), "OUT"),
        (json!({ "type": "hologram", "data": "HIDDEN" }), "[A block of the type hologram is left out"),
        (json!("BARE"), "BARE"),
    ] {
        let parts = json!([text("BEFORE"), part, text("AFTER")]);
        let user = json!({ "role": "user", "content": parts });
        let found = prompt(&server, &json!({ "messages": [user] }));
        assert_mentions(&found, &["user:BEFORE\n", expected, "\nAFTER"]);
        assert!(!found.contains("HIDDEN"), "{found}");

        let call = json!({ "type": "tool_use", "id": "1", "name": "f", "input": {} });
        let result = json!({ "type": "tool_result", "tool_use_id": "1", "content": parts });
        let anthropic = json!([user, { "role": "assistant", "content": [call] }, { "role": "user", "content": [result] }]);
        let openai = json!([
            user,
            { "role": "assistant", "tool_calls": [{ "id": "1", "function": { "name": "f", "arguments": "{}" } }] },
            { "role": "tool", "tool_call_id": "1", "content": parts },
        ]);
        assert_same_prompt(&server, json!({ "messages": anthropic }), json!({ "messages": openai }));
    }
}

#[test]
fn anthropics_system_messages_failed_calls_and_deferred_tools_reach_the_template() {
    let (server, _sandbox) = reciting(&[b"ok"], "");
    let tool =
        |name: &str, defers: bool| json!({ "name": name, "input_schema": {}, "defer_loading": defers });
    let function = |name: &str| json!({ "type": "function", "function": { "name": name } });
    let found = json!([{ "type": "tool_reference", "tool_name": "found" }]);
    let changes = json!([
        { "type": "text", "text": "LATE" },
        { "type": "tool_removal", "tool": { "type": "tool_reference", "name": "gone" } },
        { "type": "tool_addition", "tool": { "type": "tool_definition", "definition": tool("new", false) } },
    ]);
    let anthropic = json!({
        "tools": [tool("search", false), tool("hidden", true), tool("found", true), tool("gone", false)],
        "messages": [
            { "role": "user", "content": "U" },
            { "role": "system", "content": "CLEARED", "clear_at": "next_user_message" },
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "search", "input": "{\"a\": \"fe" }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": found, "is_error": true }] },
            { "role": "system", "content": changes },
        ],
    });
    // This is the older form of a call and its result.
    let openai = json!({
        "tools": [function("search"), function("found"), function("new")],
        "messages": [
            { "role": "user", "content": "U" },
            { "role": "assistant", "function_call": { "name": "search", "arguments": "{\"a\": \"fe" } },
            { "role": "function", "name": "search", "content": "[The call failed.]\n[The tool found can now be called.]" },
            { "role": "system", "content": "LATE" },
        ],
    });
    assert_mentions(&prompt(&server, &openai), &["(search ", "fe", "tool:[The call failed.]", "system:LATE"]);
    assert_same_prompt(&server, anthropic, openai);
}

#[test]
fn the_request_decides_whether_the_last_message_is_continued_and_whether_the_model_reasons() {
    let (server, _sandbox) = reciting(&[b"ok"], "--reasoning off");
    let messages = json!([{ "role": "user", "content": "U" }, { "role": "assistant", "content": "A" }]);
    for (more, ending) in [
        (json!({}), ""),
        (json!({ "continue_final_message": true, "add_generation_prompt": false }), ""),
        (json!({ "add_generation_prompt": true }), "<|user|>"),
        (json!({ "continue_final_message": false }), "<|user|>"),
        (json!({ "add_generation_prompt": true, "thinking": { "type": "adaptive" } }), "<|user|>"),
        (json!({ "add_generation_prompt": true, "thinking": { "type": "enabled" } }), "<|user|><think>"),
        (json!({ "add_generation_prompt": true, "enable_thinking": true }), "<|user|><think>"),
        (json!({ "add_generation_prompt": true, "reasoning": { "enabled": true } }), "<|user|><think>"),
    ] {
        let found = prompt(&server, &with(json!({ "messages": messages }), more.clone()));
        assert_eq!(found, format!("<|user|>user:U<|user|>assistant:A{ending}"), "{more}");
    }
    let unanswered = json!({ "messages": [messages[0]], "add_generation_prompt": false });
    assert_eq!(prompt(&server, &unanswered), "<|user|>user:U");

    let thought = json!({ "type": "thinking", "thinking": "T", "signature": "" });
    let anthropic = json!([messages[0], { "role": "assistant", "content": [thought] }]);
    let openai = json!([messages[0], { "role": "assistant", "reasoning_content": "T" }]);
    assert_same_prompt(&server, json!({ "messages": anthropic }), json!({ "messages": openai }));
}

#[test]
fn the_servers_stops_and_its_rule_on_prefills_hold_unless_the_request_has_its_own() {
    let (server, _sandbox) = reciting(&[b"one", b"two"], "--no-prefill-assistant --reasoning off -r two");
    let content = |more| server.post(CHAT, &chat(more)).json()["choices"][0]["message"]["content"].take();
    assert_eq!([content(json!({})), content(json!({ "stop": "six" }))], ["one", "onetwo"]);

    let body =
        json!({ "messages": [{ "role": "user", "content": "U" }, { "role": "assistant", "content": "A" }] });
    assert!(prompt(&server, &body).ends_with("assistant:A<|user|>"));
    assert!(prompt(&server, &with(body, json!({ "continue_final_message": true }))).ends_with("assistant:A"));
}
