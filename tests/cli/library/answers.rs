//! What the library's requests can ask for, and the events and answers that they get.

use std::time::Duration;

use preheat::{
    Answer, CancelToken, ChatMessage, Event, FinishReason, Message, Options, Request, Sampling, Tool,
    ToolChoice,
};
use serde_json::{Value, json};

use super::reciting::reciting_model;
use super::{assert_refused, options};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

/// The sandbox holds the model's file, so it must be kept.
fn load(model: &Model, options: &Options) -> (preheat::Model, Sandbox) {
    let sandbox = Sandbox::new(model);
    (preheat::Model::load(sandbox.model(), options).unwrap(), sandbox)
}

fn greedy(text: &str) -> Request {
    let mut request = Request::new([Message::User(text)]);
    request.sampling = Some(Sampling { temperature: 0.0, ..Sampling::default() });
    request
}

fn weather_tool() -> Tool {
    let parameters = json!({
        "type": "object",
        "properties": { "city": { "enum": ["Oslo", "Rome"] } },
        "required": ["city"],
        "additionalProperties": false,
    });
    Tool::new("weather", "The weather in a city.", parameters)
}

fn last_answer(events: impl Iterator<Item = preheat::Result<Event>>) -> Answer {
    match events.last() {
        Some(Ok(Event::Done(answer))) => answer,
        other => panic!("the stream ends with {other:?}"),
    }
}

#[test]
fn a_stream_gives_reasoning_content_and_calls_and_then_their_sum() {
    let pieces: [&[u8]; 5] = [
        b"<think>Hm.",
        b"</think>I will",
        b" look.",
        b"<tool_call>\n{\"name\": \"weather\", ",
        b"\"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>",
    ];
    let (mut model, _sandbox) = load(&reciting_model(&pieces), &options());
    let mut request = greedy("hello");
    request.tools.push(weather_tool());
    let events: Vec<_> = model.stream(&request).unwrap().map(Result::unwrap).collect();
    let [
        Event::Reasoning(reasoning),
        Event::Content(start),
        Event::Content(end),
        Event::ToolCall(call),
        Event::Done(answer),
    ] = &events[..]
    else {
        panic!("{events:?}")
    };
    assert_eq!([reasoning, start, end, &call.name], ["Hm.", "I will", " look.", "weather"]);
    assert_eq!(serde_json::from_str::<Value>(&call.arguments).unwrap(), json!({ "city": "Oslo" }));
    assert_eq!([&answer.reasoning, &answer.content], ["Hm.", "I will look."]);
    assert_eq!(answer.tool_calls, std::slice::from_ref(call));
    assert_eq!(answer.finish_reason, FinishReason::ToolCalls);
    assert!(answer.is_complete && answer.tokens.len() == pieces.len());

    // The template writes the call and its result into the next prompt. Each byte and each `<|user|>` is one token.
    request.messages.push(answer.clone().into());
    request.messages.push(ChatMessage::tool_result(call, "rain"));
    let next = model.answer(&request).unwrap();
    let added = r#"assistant:I will look.(weather {"city": "Oslo"})tool:rain"#;
    assert_eq!(next.prompt_tokens, answer.prompt_tokens + added.len() + 2);
    assert_eq!(next.cached_tokens, answer.prompt_tokens);
}

#[test]
fn a_required_call_and_a_schema_are_enforced() {
    let (mut model, _sandbox) = load(&reciting_model(&[b"No."]), &options());
    let mut request = greedy("hello");
    request.tools.push(weather_tool());
    assert_eq!(model.answer(&request).unwrap().content, "No.");

    // A grammar leaves room for reasoning, which this model would never end.
    request.reasoning_budget = Some(0);
    request.tool_choice = ToolChoice::Named("weather".into());
    let answer = model.answer(&request).unwrap();
    let [call] = &answer.tool_calls[..] else { panic!("{answer:?}") };
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
    assert!(
        call.name == "weather" && ["Oslo", "Rome"].iter().any(|city| arguments["city"] == *city),
        "{call:?}"
    );
    request.tool_choice = ToolChoice::Named("absent".into());
    assert_refused(model.answer(&request), &["absent"]);

    request.tool_choice = ToolChoice::None;
    request.json_schema = Some(json!({ "const": [1, "a"] }));
    let answer = model.answer(&request).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&answer.content).unwrap(), json!([1, "a"]));
    assert_eq!(answer.finish_reason, FinishReason::End);
}

#[test]
fn a_schema_under_a_cap_needs_its_memory_reserved() {
    let mut request = greedy("hello");
    request.json_schema = Some(json!({ "const": 1 }));
    let mut options = options();
    options.ram_bytes = Some(1 << 30);
    let (mut without, sandbox) = load(&reciting_model(&[b"No."]), &options);
    assert_refused(without.answer(&request), &["Options::reserve_grammar"]);

    options.reserve_grammar = true;
    let mut with = preheat::Model::load(sandbox.model(), &options).unwrap();
    assert_eq!(with.answer(&request).unwrap().content.trim(), "1");
    assert!(with.plan().host.total_bytes > without.plan().host.total_bytes);
}

#[test]
fn reasoning_can_be_switched_limited_and_graded() {
    let reciting = reciting_model(&[b"a", b"b", b"c", b"</think>", b"d"]);
    let (mut model, sandbox) = load(&reciting, &options());
    let mut request = greedy("hello");
    request.reasoning = Some(true);
    let answer = model.answer(&request).unwrap();
    assert_eq!([answer.reasoning, answer.content], ["abc", "d"]);
    request.reasoning_budget = Some(2);
    assert_eq!(model.answer(&request).unwrap().reasoning, "ab");
    request.reasoning = Some(false);
    request.max_tokens = Some(3);
    let answer = model.answer(&request).unwrap();
    assert_eq!([answer.reasoning, answer.content], ["", "abc"]);

    let mut options = options();
    options.chat_template = Some("x{{ reasoning_effort }}".into());
    let mut model = preheat::Model::load(sandbox.model(), &options).unwrap();
    let plain = model.answer(&request).unwrap().prompt_tokens;
    request.reasoning_effort = Some("high".into());
    assert_eq!(model.answer(&request).unwrap().prompt_tokens, plain + "high".len());
}

#[test]
fn an_answer_says_why_it_ended() {
    let (mut model, _sandbox) = load(&reciting_model(&[b"one EN", b"D two"]), &options());
    let mut check = |request: &Request, content: &str, reason: FinishReason, is_complete: bool| {
        let answer = model.answer(request).unwrap();
        assert_eq!(answer.content, content);
        assert_eq!(answer.finish_reason, reason);
        assert_eq!(answer.is_complete, is_complete);
        answer.prompt_tokens
    };
    let mut request = greedy("");
    let template_tokens = check(&request, "one END two", FinishReason::End, true);
    request.stops.push("END".into());
    check(&request, "one ", FinishReason::Stop("END".into()), true);
    request.max_tokens = Some(1);
    check(&request, "one EN", FinishReason::Length, false);
    check(&greedy(&"x".repeat(256 - template_tokens)), "one EN", FinishReason::ContextFull, false);
}

#[test]
fn a_request_is_cancelled_by_its_token_or_by_dropping_its_stream() {
    let (mut model, _sandbox) = load(&reciting_model(&[b"a", b"b", b"c"]), &options());
    let mut request = greedy("hello");
    let mut stream = model.stream(&request).unwrap();
    assert!(matches!(stream.next(), Some(Ok(Event::Content(text))) if text == "a"));
    let token = request.cancel.clone();
    std::thread::spawn(move || token.cancel()).join().unwrap();
    let answer = last_answer(stream);
    assert_eq!(answer.finish_reason, FinishReason::Cancelled);
    assert!(answer.content == "a" && !answer.is_complete);
    assert!(model.answer(&request).unwrap().tokens.is_empty(), "a token stays cancelled");

    request.cancel = CancelToken::default();
    model.stream(&request).unwrap().next().unwrap().unwrap();
    assert_eq!(model.answer(&request).unwrap().content, "abc");
}

#[test]
fn another_thread_can_cancel_a_long_prefill() {
    let mut options = options();
    options.context = Some(200_000);
    let (mut model, _sandbox) = load(&reciting_model(&[b"a"]), &options);
    // Computing all of this prompt would take minutes.
    let request = greedy(&"x ".repeat(95_000));
    let stream = model.stream(&request).unwrap();
    let answer = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            request.cancel.cancel();
        });
        last_answer(stream)
    });
    assert_eq!(answer.finish_reason, FinishReason::Cancelled);
    assert!(answer.tokens.is_empty());
    assert_eq!(model.answer(&greedy("hello")).unwrap().content, "a");
}
