//! From messages as OpenAI's clients send them to the shapes that one template was written for.
//!
//! Templates disagree on those shapes and declare none, so they are found by rendering a few tiny chats.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::json::to_text;
use crate::error::{Result, fail};

/// Mistral's templates refuse a call's id unless it has this many characters.
const SHORT_ID_LENGTH: usize = 9;

/// Where a template looks for an assistant's reasoning.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
enum Reasoning {
    /// In `reasoning_content`, if anywhere.
    #[default]
    Usual,
    /// In `thinking`, as gpt-oss's does.
    Thinking,
    /// In a part of the content, as Mistral's do.
    Part,
}

/// What a template expects. The default is what `transformers` documents.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities {
    /// A call's arguments are JSON text, not an object.
    text_arguments: bool,
    /// The content beside calls must be none if there is no text.
    null_content: bool,
    short_ids: bool,
    /// Each tool must have a description and parameters.
    whole_tools: bool,
    /// A user's content may be a list of parts.
    reads_parts: bool,
    knows_developer: bool,
    reasoning: Reasoning,
}

impl Capabilities {
    /// `render` gives the text for some messages and tools, or `None` if the template fails on them.
    pub fn find(source: &str, render: impl Fn(&[Value], &[Value]) -> Option<String>) -> Self {
        // What a template writes when it takes an object for text.
        let is_dumped = |text: &str| text.contains("'probe");
        let length = |capabilities: &Self, messages: &[Value], tool: &Value, wanted: &str| {
            let text = render(&capabilities.messages(messages).ok()?, std::slice::from_ref(tool))?;
            (text.contains(wanted) && !is_dumped(&text)).then_some(text.len())
        };
        let shows = |capabilities: &Self, messages: &[Value], tool: &Value, wanted: &str| {
            length(capabilities, messages, tool, wanted).is_some()
        };
        let bare_tool = json!({"type": "function", "function": {"name": "f"}});
        let tool = complete(&bare_tool);
        let call = json!({
            "id": "call_of_a_probe", "type": "function",
            "function": {"name": "f", "arguments": {"key": "probe_value"}},
        });
        let chat = [
            json!({"role": "user", "content": "probe_question"}),
            json!({"role": "assistant", "reasoning_content": "probe_reasoning", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": call["id"], "content": "result"}),
        ];
        let parts = [json!({"role": "user", "content": [{"type": "text", "text": "probe_part"}]})];
        let advice = [json!({"role": "developer", "content": "probe_advice"}), chat[0].clone()];

        let usual = Self {
            // DeepSeek V3.2's names the role, and then leaves its message out.
            knows_developer: ["'developer'", "\"developer\""].iter().any(|role| source.contains(role))
                && shows(&Self { knows_developer: true, ..Self::default() }, &advice, &tool, "probe_advice"),
            whole_tools: !shows(&Self::default(), &chat[..1], &bare_tool, "probe_question"),
            reads_parts: shows(&Self { reads_parts: true, ..Self::default() }, &parts, &tool, "probe_part"),
            ..Self::default()
        };
        let for_calls = (0..8).map(|bits| Self {
            text_arguments: bits & 1 != 0,
            null_content: bits & 2 != 0,
            short_ids: bits & 4 != 0,
            ..usual
        });
        // The wrong one of none and empty text may only add something: the word None, or an empty turn.
        let capabilities = for_calls
            .filter_map(|capabilities| {
                Some((capabilities, length(&capabilities, &chat, &tool, "probe_value")?))
            })
            .min_by_key(|&(capabilities, length)| {
                (capabilities.short_ids, capabilities.text_arguments, length)
            })
            .map_or(usual, |(capabilities, _)| capabilities);
        [Reasoning::Usual, Reasoning::Thinking, Reasoning::Part]
            .map(|reasoning| Self { reasoning, ..capabilities })
            .into_iter()
            .find(|capabilities| shows(capabilities, &chat, &tool, "probe_reasoning"))
            .unwrap_or(capabilities)
    }

    pub fn tools(&self, tools: &[Value]) -> Vec<Value> {
        tools.iter().map(|tool| if self.whole_tools { complete(tool) } else { tool.clone() }).collect()
    }

    pub fn messages(&self, messages: &[Value]) -> Result<Vec<Value>> {
        let adapted = messages.iter().enumerate().map(|(index, message)| self.message(index, message));
        let mut messages = adapted.collect::<Result<Vec<_>>>()?;
        order_results(&mut messages);
        Ok(messages)
    }

    fn message(&self, index: usize, message: &Value) -> Result<Value> {
        let (Some(fields), Some(role)) = (message.as_object(), message["role"].as_str()) else {
            fail!(Input, "messages[{index}] must be an object with a role");
        };
        // Templates ask whether a field is there, and clients send the unused ones as null or empty.
        let mut fields: Map<String, Value> = fields.clone();
        fields.retain(|name, value| !(value.is_null() || name == "tool_calls" && *value == json!([])));
        if role == "developer" && !self.knows_developer {
            fields["role"] = "system".into();
        }
        self.shorten_id(fields.get_mut("tool_call_id"));
        let has_calls = match fields.get_mut("tool_calls") {
            None => false,
            Some(Value::Array(calls)) if calls.iter().all(|call| call["function"]["name"].is_string()) => {
                calls.iter_mut().for_each(|call| self.adapt_call(call));
                true
            }
            Some(_) => {
                fail!(Input, "messages[{index}].tool_calls must be a list of calls with function.name")
            }
        };

        let text = text_of(index, &message["content"])?;
        let reasoning = ["reasoning_content", "reasoning"].iter().find_map(|&name| message[name].as_str());
        let mut content = match &message["content"] {
            Value::Array(parts) if self.reads_parts && role == "user" && !parts.is_empty() => json!(parts),
            _ if self.null_content && has_calls && text.is_empty() => Value::Null,
            _ => json!(text),
        };
        match (reasoning.filter(|reasoning| role == "assistant" && !reasoning.is_empty()), self.reasoning) {
            (None, _) => {}
            (Some(reasoning), Reasoning::Usual) => {
                _ = fields.insert("reasoning_content".into(), reasoning.into())
            }
            // Beside a call, that template takes the content for the reasoning, and refuses to have both.
            (Some(_), Reasoning::Thinking) if has_calls && !text.is_empty() => {}
            (Some(reasoning), Reasoning::Thinking) => _ = fields.insert("thinking".into(), reasoning.into()),
            (Some(reasoning), Reasoning::Part) => {
                content =
                    json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]);
            }
        }
        fields.insert("content".into(), content);
        Ok(fields.into())
    }

    fn adapt_call(&self, call: &mut Value) {
        self.shorten_id(call.get_mut("id"));
        let arguments = &mut call["function"]["arguments"];
        if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
            *arguments = json!({});
        }
        // Text that is no JSON object, such as a call that was cut short, stays as it is.
        let adapted = match arguments.as_str() {
            None if self.text_arguments => to_text(arguments).map(Value::String),
            Some(text) if !self.text_arguments => serde_json::from_str(text).ok().map(Value::Object),
            _ => None,
        };
        if let Some(adapted) = adapted {
            *arguments = adapted;
        }
    }

    /// A hash, so that a call and its result still match, in this request and the next.
    fn shorten_id(&self, id: Option<&mut Value>) {
        if let Some(Value::String(id)) = id
            && self.short_ids
            && id.chars().count() != SHORT_ID_LENGTH
        {
            let hash = Sha256::digest(id.as_bytes());
            *id = hash[..SHORT_ID_LENGTH].iter().map(|byte| char::from(b'a' + byte % 26)).collect();
        }
    }
}

/// Puts each run of results in the order of its calls. Most templates write no ids, so that order is all that
/// tells the model which result is whose.
fn order_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let [asking, results @ ..] = turn else { continue };
        let calls = asking["tool_calls"].as_array().into_iter().flatten();
        let places: HashMap<_, _> = calls.filter_map(|call| call["id"].as_str()).zip(0..).collect();
        let place = |result: &Value| places.get(result["tool_call_id"].as_str()?).copied();
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_key::<Option<usize>, _>(place);
        }
    }
}

/// Fills in what OpenAI's shape lets a tool leave out.
fn complete(tool: &Value) -> Value {
    let mut tool = tool.clone();
    if let Some(Value::Object(function)) = tool.get_mut("function") {
        for (name, empty) in
            [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
        {
            if function.get(name).is_none_or(Value::is_null) {
                function.insert(name.into(), empty);
            }
        }
    }
    tool
}

/// Parts are joined by line ends, as in llama.cpp.
fn text_of(index: usize, content: &Value) -> Result<String> {
    let parts = match content {
        Value::Null => return Ok(String::new()),
        Value::String(text) => return Ok(text.clone()),
        Value::Array(parts) => parts,
        _ => fail!(Input, "messages[{index}].content must be text, a list of text parts, or null"),
    };
    let mut texts = Vec::new();
    for part in parts {
        match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => texts.push(text),
            (Some(kind), _) if kind != "text" => {
                fail!(Input, "messages[{index}] has a part of the type {kind:?}, and preheat reads only text")
            }
            _ => fail!(Input, "each part of messages[{index}] must have the type \"text\" and a text"),
        }
    }
    Ok(texts.join("\n"))
}
