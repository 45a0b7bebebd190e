//! Several prompts and choices, echoes, and what a stream carries besides its text.

use serde_json::{Value, json};

use crate::serve::{CHAT, COMPLETIONS, MESSAGES, Server, chat, completion, reciting, streamed, tokens, with};
use crate::support::model::Model;
use crate::support::number;
use crate::support::sandbox::Sandbox;

#[test]
fn each_prompt_gets_n_choices_with_the_next_seeds() {
    let sandbox = Sandbox::new(&Model::small());
    // With one slot, no choice shares a batch.
    let server = Server::start(&sandbox, "-c 256 -np 1 --queue 3 --temp 2 -n 6 --ignore-eos");
    let usual = json!({ "cache_prompt": false, "seed": 5 });
    let alone = [("one", 5), ("one", 6), ("three", 5), ("three", 6)].map(|(prompt, seed)| {
        server.post(COMPLETIONS, &with(usual.clone(), json!({ "prompt": prompt, "seed": seed }))).json()
    });
    let texts = alone.each_ref().map(|answer| answer["choices"][0]["text"].as_str().unwrap());
    assert_ne!(texts[0], texts[1]);

    let body = with(usual, json!({ "prompt": ["one", "three"], "n": 2 }));
    let whole = server.post(COMPLETIONS, &body).json();
    let native = server.post("/completion", &body).json();
    let chunks = server.post(COMPLETIONS, &streamed(body)).events();
    for (index, text) in texts.into_iter().enumerate() {
        let choice = &whole["choices"][index];
        assert!(choice["index"] == index && choice["text"] == text && native[index]["content"] == text);
        let parts: Vec<_> =
            chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|part| part["index"] == index).collect();
        assert_eq!(parts.iter().map(|part| part["text"].as_str().unwrap()).collect::<String>(), text);
        assert_eq!(parts.last().unwrap()["finish_reason"], "length");
    }
    let prompt_tokens: f64 =
        [&alone[0], &alone[2]].map(|answer| number(&answer["usage"]["prompt_tokens"])).iter().sum();
    assert_eq!(
        [number(&whole["usage"]["prompt_tokens"]), number(&whole["usage"]["completion_tokens"])],
        [prompt_tokens, 24.0]
    );
    assert_eq!(chunks.last().unwrap()["usage"], whole["usage"]);
}

#[test]
fn choices_take_places_in_the_queue_and_a_waiting_stream_is_pinged() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 200000 -np 1 --queue 2 --sse-ping-interval 0.05");
    let endless = server.begin(COMPLETIONS, &with(completion(&tokens(0, 3), -1), json!({ "n": 2 })));
    server.wait_for_metric("requests_running", 1);
    server.post(CHAT, &chat(json!({ "n": 2 }))).refusal(429, &["3 requests"]);

    let mut waiting = server.begin(MESSAGES, &streamed(chat(json!({ "max_tokens": 1 }))));
    let text = waiting.read_until("event: ping") + &waiting.read_until("data:");
    assert!(text.ends_with("data: {\"type\":\"ping\"}\n") && !text.contains("\n:"), "{text}");
    drop(endless);
    waiting.read_until("message_stop");
    server.wait_for_metric("abandoned_requests_total", 2);
}

#[test]
fn an_echo_comes_before_the_answer() {
    let (server, _sandbox) = reciting(&[b" there"], "");
    let body = json!({ "prompt": "Hi", "echo": true, "temperature": 0 });
    assert_eq!(server.post(COMPLETIONS, &body).json()["choices"][0]["text"], "Hi there");
    let chunks = server.post(COMPLETIONS, &streamed(body)).events();
    assert_eq!([&chunks[0]["choices"][0]["text"], &chunks[1]["choices"][0]["text"]], ["Hi", " there"]);

    // The model ends after its one piece. Evaluation tools drop the last score, which must not be the prompt's.
    let body = json!({ "prompt": [30, 260], "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0 });
    let answer = server.post(COMPLETIONS, &body).json();
    assert_eq!(answer["choices"][0]["logprobs"]["tokens"].as_array().unwrap()[1..], [" there", "</s>"]);

    let messages = json!([{ "role": "user", "content": "U" }, { "role": "assistant", "content": "Hi" }]);
    let answer = server.post(CHAT, &chat(json!({ "messages": messages, "echo": true }))).json();
    assert_eq!(answer["choices"][0]["message"]["content"], "Hi there");
}

#[test]
fn a_stream_reports_progress_and_timings_only_if_asked() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256 -ub 32");
    for (route, seed) in [(COMPLETIONS, 0), ("/completion", 1)] {
        let body = streamed(completion(&tokens(seed, 70), 4));
        let more = json!({ "return_progress": true, "timings_per_token": true, "logprobs": 1 });
        let chunks = server.post(route, &with(body.clone(), more)).events();
        let progress = chunks.iter().filter_map(|chunk| chunk.get("prompt_progress"));
        let counts: Vec<_> =
            progress.map(|progress| json!([progress["processed"], progress["total"]])).collect();
        assert_eq!(counts, [0, 32, 64, 70].map(|processed| json!([processed, 70])));
        let predicted: Vec<_> = chunks.iter().map(|chunk| number(&chunk["timings"]["predicted_n"])).collect();
        assert!(
            predicted.is_sorted() && predicted[4] >= 1.0 && predicted.last() == Some(&4.0),
            "{predicted:?}"
        );

        let chunks = server.post(route, &body).events();
        let (_, others) = chunks.split_last().unwrap();
        assert!(others.iter().all(|chunk| chunk["prompt_progress"].is_null() && chunk["timings"].is_null()));
    }
}

#[test]
fn llama_servers_own_completions_say_why_they_stopped() {
    let (server, _sandbox) = reciting(&[b"one", b" two", b" six"], "");
    for (more, content, stop_type) in [
        (json!({}), "one two six", "eos"),
        (json!({ "n_predict": 1 }), "one", "limit"),
        (json!({ "stop": [" six"] }), "one two", "word"),
    ] {
        let body = with(json!({ "prompt": "x", "temperature": 0 }), more);
        let whole = server.post("/completion", &body).json();
        assert_eq!([&whole["content"], &whole["stop_type"]], [content, stop_type]);
        let chunks = server.post("/completion", &streamed(body)).events();
        assert_eq!(
            chunks.iter().map(|chunk| chunk["content"].as_str().unwrap()).collect::<String>(),
            content
        );
        assert_eq!(chunks.iter().position(|chunk| chunk["stop"] == true), Some(chunks.len() - 1));
    }
    let body = json!({ "prompt": "x", "temperature": 0, "return_tokens": true, "n_probs": 2 });
    let whole = server.post("/completion", &body).json();
    assert_eq!(whole["tokens"], json!([260, 261, 262]));
    assert_eq!(whole["completion_probabilities"][1]["top_logprobs"][0]["token"], " two");
}

#[test]
fn a_client_that_offers_functions_gets_a_function_call() {
    let (server, _sandbox) =
        reciting(&[b"<tool_call>\n{\"name\": \"note\", \"arguments\": {\"a\":", b"1}}\n</tool_call>"], "");
    let body = chat(json!({ "functions": [{ "name": "note" }], "function_call": "auto" }));
    let choice = server.post(CHAT, &body).json()["choices"][0].take();
    let call = &choice["message"]["function_call"];
    assert_eq!([&choice["finish_reason"], &call["name"]], ["function_call", "note"]);
    assert_eq!(
        serde_json::from_str::<Value>(call["arguments"].as_str().unwrap()).unwrap(),
        json!({ "a": 1 })
    );
    let chunks = server.post(CHAT, &streamed(body)).events();
    let pieces =
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["function_call"]["arguments"].as_str());
    assert_eq!(pieces.collect::<String>(), call["arguments"]);
}

#[test]
fn a_calls_arguments_are_streamed_and_an_incomplete_one_is_not_offered_as_done() {
    let start: &[u8] = b"<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"one ";
    let tool = json!({ "name": "note", "input_schema": { "type": "object" } });
    for (ending, stop_reason) in [(&b"six\"}}\n</tool_call>"[..], "tool_use"), (b"six", "max_tokens")] {
        let (server, _sandbox) = reciting(&[start, b"two ", ending], "--reasoning off");
        let events = server.post(MESSAGES, &streamed(chat(json!({ "tools": [tool] })))).events();
        let pieces: Vec<_> =
            events.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect();
        assert!(pieces.len() >= 3, "{pieces:?}");
        let arguments = serde_json::from_str::<Value>(&pieces.concat()).ok();
        assert_eq!(arguments, (stop_reason == "tool_use").then(|| json!({ "text": "one two six" })));
        assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], stop_reason);

        let tools = json!([{ "type": "function", "function": tool }]);
        let chunks = server.post(CHAT, &streamed(chat(json!({ "tools": tools })))).events();
        let calls: Vec<_> =
            chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
        assert_eq!(
            calls.iter().map(|call| call["function"]["arguments"].as_str().unwrap()).collect::<Vec<_>>(),
            pieces
        );
        assert!(calls[0]["function"]["name"] == "note" && calls[1..].iter().all(|call| call["id"].is_null()));
    }
}
