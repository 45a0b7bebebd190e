//! Anthropic's messages. Requests become OpenAI's shapes, which are what chat templates expect.

use std::sync::Arc;

use axum::response::{Response, sse};
use serde_json::{Value, json};

use super::{Api, Fields, check_text_size, options};
use crate::server::Server;
use crate::server::failure::{Outcome, json_response, json_text, refuse};
use crate::session::{
    Event, FinishReason, ParsedReply, Request, RequestOptions, ToolCall, ToolChoice, Usage, random_id,
};

/// Claude Code begins its system prompt with such a line. It may change with each request, which would defeat the
/// prompt cache, so it is dropped.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub struct Anthropic {
    model: String,
    /// How many content blocks the stream has started.
    blocks: usize,
    /// The last of them as it was when it started, if it has not been stopped yet.
    open_block: Option<Value>,
}

/// Converts one of Anthropic's turns into a message for each tool result in it, and one for the rest.
fn add_turn(mut turn: Fields, messages: &mut Vec<Value>) -> Outcome<()> {
    let mut texts = Vec::new();
    let mut reasoning = Vec::new();
    let mut calls = Vec::new();
    let mut has_results = false;
    for mut block in turn.parts("content")? {
        match block.peek("type").and_then(Value::as_str) {
            Some("thinking") => reasoning.push(block.require::<String>("thinking")?),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let id: String = block.require("id")?;
                let name: String = block.require("name")?;
                let function = json!({ "name": name, "arguments": block.object("input")?.into_value() });
                calls.push(json!({ "id": id, "type": "function", "function": function }));
            }
            Some("tool_result") => {
                has_results = true;
                let id: String = block.require("tool_use_id")?;
                messages
                    .push(json!({ "role": "tool", "tool_call_id": id, "content": block.text("content")? }));
            }
            _ => texts.push(block.part_text()?),
        }
    }
    let mut message = json!({ "role": turn.require::<String>("role")?, "content": texts.join("\n") });
    let has_only_results = has_results && texts.is_empty() && calls.is_empty();
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.join("\n").into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    if !has_only_results {
        messages.push(message);
    }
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

fn messages(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let system = fields.text("system")?;
    let system = match system.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, after_line)| after_line),
        None => &system,
    };
    let mut messages = Vec::new();
    for turn in fields.objects("messages")? {
        add_turn(turn, &mut messages)?;
    }
    if !system.is_empty() && !messages.is_empty() {
        messages.insert(0, json!({ "role": "system", "content": system }));
    }
    Ok(messages)
}

fn read_thinking(mut thinking: Fields, options: &mut RequestOptions) -> Outcome<()> {
    if let Some(kind) = thinking.take::<String>("type")? {
        options.set_reasoning(kind != "disabled");
    }
    options.reasoning_budget = thinking.take("budget_tokens")?.or(options.reasoning_budget);
    Ok(())
}

pub fn count_tokens(server: &Arc<Server>, fields: Fields) -> Outcome {
    let (_, request) = Anthropic::read(server, fields)?;
    let text = server.preprocessor.render(&request).map_err(|error| server.refusal(error))?;
    check_text_size(&text)?;
    let tokens =
        server.preprocessor.tokenizer().encode_prompt(&text).map_err(|error| server.refusal(error))?;
    Ok(json_response(json!({ "input_tokens": tokens.len() })))
}

fn stop(finish: &FinishReason) -> Value {
    let (reason, sequence) = match finish {
        FinishReason::End => ("end_turn", None),
        FinishReason::Length | FinishReason::ContextFull | FinishReason::Cancelled => ("max_tokens", None),
        FinishReason::Stop(sequence) => ("stop_sequence", Some(sequence)),
        FinishReason::ToolCalls => ("tool_use", None),
    };
    json!({ "stop_reason": reason, "stop_sequence": sequence })
}

/// Unlike OpenAI's count of prompt tokens, `input_tokens` leaves out those that came from the cache.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prefill_tokens(),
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

fn tool_block(call: &ToolCall, input: Value) -> Value {
    json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": input })
}

/// A server-sent event, whose name is the `type` of its data.
fn named(value: Value) -> sse::Event {
    sse::Event::default().event(value["type"].as_str().unwrap_or_default()).data(json_text(value))
}

impl Anthropic {
    fn message(&self, content: Vec<Value>, stop: &Value, usage: Value) -> Value {
        json!({
            "id": format!("msg_{}{}", random_id(), random_id()),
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
    fn read(server: &Arc<Server>, mut fields: Fields) -> Outcome<(Self, Request)> {
        let prompt = options::chat_prompt(messages(&mut fields)?)?;
        let mut options = options::read(server, &mut fields)?;
        read_thinking(fields.object("thinking")?, &mut options)?;

        let mut choice = fields.object("tool_choice")?;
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
        options.schema = schema.or(fields.object("output_format")?.take("schema")?).or(options.schema);
        Ok((
            Self { model: server.config.name.clone(), blocks: 0, open_block: None },
            Request { prompt, options },
        ))
    }

    fn response(self, reply: ParsedReply, finish: FinishReason, usage: Usage) -> Response {
        let mut content = Vec::new();
        if !reply.reasoning.is_empty() {
            content.push(thinking_block(&reply.reasoning));
        }
        if !reply.content.is_empty() {
            content.push(text_block(&reply.content));
        }
        for call in &reply.tool_calls {
            let input = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({}));
            content.push(tool_block(call, input));
        }
        json_response(self.message(content, &stop(&finish), usage_json(usage)))
    }

    fn stream_start(&mut self, prompt_tokens: usize) -> Vec<sse::Event> {
        let usage = json!({ "input_tokens": prompt_tokens, "output_tokens": 0 });
        vec![named(
            json!({ "type": "message_start", "message": self.message(Vec::new(), &Value::Null, usage) }),
        )]
    }

    fn stream_event(&mut self, event: Event) -> Vec<sse::Event> {
        let (block, delta) = match event {
            Event::Logprobs { .. }
            | Event::Progress(_)
            | Event::ToolCallStart { .. }
            | Event::ToolCallArguments(_) => return Vec::new(),
            Event::Content(text) => (text_block(""), json!({ "type": "text_delta", "text": text })),
            Event::Reasoning(text) => {
                (thinking_block(""), json!({ "type": "thinking_delta", "thinking": text }))
            }
            Event::ToolCall(call) => (
                tool_block(&call, json!({})),
                json!({ "type": "input_json_delta", "partial_json": call.arguments }),
            ),
        };
        let mut events = Vec::new();
        // Each tool call has an id of its own, and so begins a block.
        if self.open_block.as_ref() != Some(&block) {
            events.extend(self.close_block());
            events.push(named(
                json!({ "type": "content_block_start", "index": self.blocks, "content_block": block }),
            ));
            self.blocks += 1;
            self.open_block = Some(block);
        }
        events
            .push(named(json!({ "type": "content_block_delta", "index": self.blocks - 1, "delta": delta })));
        events
    }

    fn stream_end(&mut self, end: Outcome<(FinishReason, Usage)>) -> Vec<sse::Event> {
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
