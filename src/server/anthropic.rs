//! Anthropic's messages. Requests become OpenAI's shapes, which are what chat templates expect.

use std::sync::Arc;

use axum::response::{Response, sse};
use serde_json::{Value, json};

use super::Server;
use super::answer::{Api, Whole, new_id};
use super::failure::{Outcome, json_response, json_text, refuse};
use super::fields::Fields;
use super::job::Usage;
use super::question::{Prompt, Question};
use crate::engine::reply::{Event, Finish, ToolChoice};

/// Claude Code begins its system part with such a line. It may change with each request, which would defeat reuse.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub struct Anthropic {
    model: String,
    /// The blocks that a stream has begun, and the last as it began, if it is still open.
    blocks: usize,
    open_block: Option<Value>,
}

/// One turn, which gives a message for each tool result in it and one for the rest.
fn add_turn(mut turn: Fields, messages: &mut Vec<Value>) -> Outcome<()> {
    let (mut texts, mut thoughts, mut calls, before) = (Vec::new(), Vec::new(), Vec::new(), messages.len());
    for mut block in turn.parts("content")? {
        match block.peek("type").and_then(Value::as_str) {
            Some("thinking") => thoughts.push(block.require::<String>("thinking")?),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let (id, name): (String, String) = (block.require("id")?, block.require("name")?);
                let function = json!({ "name": name, "arguments": block.object("input")?.into_value() });
                calls.push(json!({ "id": id, "type": "function", "function": function }));
            }
            Some("tool_result") => {
                let id: String = block.require("tool_use_id")?;
                messages
                    .push(json!({ "role": "tool", "tool_call_id": id, "content": block.text("content")? }));
            }
            _ => texts.push(block.part_text()?),
        }
    }
    let mut message = json!({ "role": turn.require::<String>("role")?, "content": texts.join("\n") });
    let has_only_results = messages.len() > before && texts.is_empty() && calls.is_empty();
    if !thoughts.is_empty() {
        message["reasoning_content"] = thoughts.join("\n").into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    messages.extend((!has_only_results).then_some(message));
    Ok(())
}

fn tool(mut tool: Fields) -> Outcome<Value> {
    if let Some(kind) = tool.take::<String>("type")?.filter(|kind| kind != "custom") {
        refuse!("{} is {kind:?}, and only tools with an input_schema are supported", tool.name("type"));
    }
    let function = json!({
        "name": tool.require::<String>("name")?,
        "description": tool.take::<String>("description")?.unwrap_or_default(),
        "parameters": tool.require::<Value>("input_schema")?,
    });
    Ok(json!({ "type": "function", "function": function }))
}

fn read_thinking(mut thinking: Fields, question: &mut Question) -> Outcome<()> {
    if let Some(kind) = thinking.take::<String>("type")? {
        question.variables.insert("enable_thinking".into(), (kind != "disabled").into());
    }
    let budget = &mut question.options.reasoning_budget;
    *budget = thinking.take("budget_tokens")?.or(*budget);
    Ok(())
}

fn stop(finish: &Finish) -> Value {
    let (reason, sequence) = match finish {
        Finish::End => ("end_turn", None),
        Finish::Length => ("max_tokens", None),
        Finish::Stop(sequence) => ("stop_sequence", Some(sequence)),
        Finish::ToolCalls => ("tool_use", None),
    };
    json!({ "stop_reason": reason, "stop_sequence": sequence })
}

/// Here the cached tokens are no part of the input's.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    })
}

fn text_block(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn thinking_block(text: &str) -> Value {
    json!({ "type": "thinking", "thinking": text, "signature": "" })
}

fn tool_block(name: &str, input: Value) -> Value {
    json!({ "type": "tool_use", "id": new_id(), "name": name, "input": input })
}

/// An event is named after its type.
fn named(value: Value) -> sse::Event {
    sse::Event::default().event(value["type"].as_str().unwrap_or_default()).data(json_text(value))
}

impl Anthropic {
    fn message(&self, content: Vec<Value>, stop: &Value, usage: Value) -> Value {
        json!({
            "id": format!("msg_{}{}", new_id(), new_id()),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": stop["stop_reason"],
            "stop_sequence": stop["stop_sequence"],
            "usage": usage,
        })
    }

    fn close_block(&mut self) -> Option<sse::Event> {
        self.open_block
            .take()
            .map(|_| named(json!({ "type": "content_block_stop", "index": self.blocks - 1 })))
    }
}

impl Api for Anthropic {
    fn read(server: &Arc<Server>, mut fields: Fields) -> Outcome<(Self, Question)> {
        let (system, mut messages) = (fields.text("system")?, Vec::new());
        let system = system
            .strip_prefix(BILLING_LINE)
            .map_or(&*system, |rest| rest.split_once('\n').unwrap_or_default().1);
        fields.objects("messages")?.into_iter().try_for_each(|turn| add_turn(turn, &mut messages))?;
        if !(system.is_empty() || messages.is_empty()) {
            messages.insert(0, json!({ "role": "system", "content": system }));
        }
        let mut question = Question::new(server, &mut fields, Prompt::Chat(messages))?;
        read_thinking(fields.object("thinking")?, &mut question)?;

        let (options, mut choice) = (&mut question.options, fields.object("tool_choice")?);
        options.tools = fields.objects("tools")?.into_iter().map(tool).collect::<Outcome<_>>()?;
        options.tool_choice = match choice.take::<String>("type")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(choice.require("name")?),
            Some(other) => refuse!("`tool_choice.type` is {other:?} but must be auto, none, any or tool"),
        };
        options.parallel_tool_calls = choice.take("disable_parallel_tool_use")? != Some(true);
        let schema = fields.object("output_config")?.object("format")?.take("schema")?;
        options.schema = schema.or(fields.object("output_format")?.take("schema")?).or(options.schema.take());
        Ok((Self { model: server.config.name.clone(), blocks: 0, open_block: None }, question))
    }

    fn whole(self, answer: Whole, finish: Finish, usage: Usage) -> Response {
        let mut content = Vec::new();
        content.extend((!answer.reasoning.is_empty()).then(|| thinking_block(&answer.reasoning)));
        content.extend((!answer.content.is_empty()).then(|| text_block(&answer.content)));
        let input = |arguments: &str| serde_json::from_str(arguments).unwrap_or_else(|_| json!({}));
        content.extend(answer.calls.iter().map(|(name, arguments)| tool_block(name, input(arguments))));
        json_response(self.message(content, &stop(&finish), usage_json(usage)))
    }

    fn open(&mut self, prompt_tokens: usize) -> Vec<sse::Event> {
        let usage = json!({ "input_tokens": prompt_tokens, "output_tokens": 0 });
        vec![named(
            json!({ "type": "message_start", "message": self.message(Vec::new(), &Value::Null, usage) }),
        )]
    }

    fn part(&mut self, event: Event) -> Vec<sse::Event> {
        let (block, delta) = match event {
            Event::Logprobs { .. } => return Vec::new(),
            Event::Content(text) => (text_block(""), json!({ "type": "text_delta", "text": text })),
            Event::Reasoning(text) => {
                (thinking_block(""), json!({ "type": "thinking_delta", "thinking": text }))
            }
            Event::ToolCall { name, arguments } => (
                tool_block(&name, json!({})),
                json!({ "type": "input_json_delta", "partial_json": arguments }),
            ),
        };
        let mut events = Vec::new();
        // Each tool call has an id of its own, and so begins a block.
        if self.open_block.as_ref() != Some(&block) {
            events.extend(self.close_block());
            events.push(named(
                json!({ "type": "content_block_start", "index": self.blocks, "content_block": block }),
            ));
            (self.blocks, self.open_block) = (self.blocks + 1, Some(block));
        }
        events
            .push(named(json!({ "type": "content_block_delta", "index": self.blocks - 1, "delta": delta })));
        events
    }

    fn close(&mut self, end: Outcome<(Finish, Usage)>) -> Vec<sse::Event> {
        let (finish, usage) = match end {
            Ok(end) => end,
            Err(failure) => return vec![named(failure.for_anthropic())],
        };
        let delta = json!({ "type": "message_delta", "delta": stop(&finish), "usage": usage_json(usage) });
        self.close_block()
            .into_iter()
            .chain([named(delta), named(json!({ "type": "message_stop" }))])
            .collect()
    }
}
