//! Template capabilities: what form of messages and tools a template expects, and the rewriting of a chat from
//! OpenAI's format into that form. `probe` detects them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::json;
use crate::error::{Result, fail};

/// Mistral's templates refuse a tool call's id unless it has this many characters.
const SHORT_ID_LENGTH: usize = 9;

/// Where in an assistant's message a template looks for the reasoning.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum ReasoningField {
    /// In `reasoning_content`. Templates that show no reasoning get it there too.
    #[default]
    ReasoningContent,
    /// In `thinking`, as gpt-oss's template does.
    Thinking,
    /// In a content part of the type `thinking`, as Mistral's templates do.
    ContentPart,
}

/// The default is the form that `transformers` documents.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities {
    /// A tool call's arguments must be a string of JSON, not an object.
    pub requires_string_arguments: bool,
    /// A message with tool calls and no text must have null content, not an empty string.
    pub requires_null_content: bool,
    /// A tool call's id must have [`SHORT_ID_LENGTH`] characters.
    pub requires_short_ids: bool,
    /// Each tool must have a description and parameters, which OpenAI's format makes optional.
    pub requires_tool_defaults: bool,
    /// A user's content may be a list of typed parts, such as `{"type": "text", "text": …}`.
    pub supports_typed_content: bool,
    /// If not, a `developer` message becomes a `system` message.
    pub supports_developer_role: bool,
    pub reasoning_field: ReasoningField,
}

impl Capabilities {
    pub fn adapt_tools(&self, tools: &[Value]) -> Vec<Value> {
        if self.requires_tool_defaults {
            tools.iter().map(with_tool_defaults).collect()
        } else {
            tools.to_vec()
        }
    }

    /// Rewrites messages for the template. A malformed one is an error that gives its index.
    pub fn adapt_messages(&self, messages: &[Value]) -> Result<Vec<Value>> {
        let mut adapted = Vec::with_capacity(messages.len());
        for (index, message) in messages.iter().enumerate() {
            adapted.push(self.adapt_message(index, message)?);
        }
        sort_tool_results(&mut adapted);
        Ok(adapted)
    }

    fn adapt_message(&self, index: usize, message: &Value) -> Result<Value> {
        let Some(role) = message["role"].as_str() else {
            fail!(Input, "messages[{index}] must be an object with a role");
        };
        let mut fields: Map<String, Value> = message.as_object().cloned().unwrap_or_default();
        // Templates test whether a field is present, but clients send unused fields as null or empty.
        fields.retain(|name, value| !(value.is_null() || (name == "tool_calls" && *value == json!([]))));
        if role == "developer" && !self.supports_developer_role {
            fields["role"] = "system".into();
        }
        self.shorten_id(fields.get_mut("tool_call_id"));
        let has_calls = fields.contains_key("tool_calls");
        if let Some(calls) = fields.get_mut("tool_calls") {
            self.adapt_calls(index, calls)?;
        }

        let text = content_text(index, &message["content"])?;
        let mut content = match &message["content"] {
            Value::Array(parts) if self.supports_typed_content && role == "user" && !parts.is_empty() => {
                json!(parts)
            }
            _ if self.requires_null_content && has_calls && text.is_empty() => Value::Null,
            _ => json!(text),
        };
        let reasoning = message["reasoning_content"].as_str().or(message["reasoning"].as_str()).unwrap_or("");
        if role == "assistant" && !reasoning.is_empty() {
            match self.reasoning_field {
                ReasoningField::ReasoningContent => {
                    fields.insert("reasoning_content".into(), reasoning.into());
                }
                // In a message with a tool call, gpt-oss's template writes the content as the reasoning, and it
                // raises an exception if `thinking` is there as well.
                ReasoningField::Thinking if has_calls && !text.is_empty() => {}
                ReasoningField::Thinking => {
                    fields.insert("thinking".into(), reasoning.into());
                }
                ReasoningField::ContentPart => {
                    content =
                        json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]);
                }
            }
        }
        fields.insert("content".into(), content);
        Ok(fields.into())
    }

    /// Rewrites the `tool_calls` of the message at `index`.
    fn adapt_calls(&self, index: usize, calls: &mut Value) -> Result<()> {
        let has_name = |call: &Value| call["function"]["name"].is_string();
        let Some(calls) = calls.as_array_mut().filter(|calls| calls.iter().all(has_name)) else {
            fail!(Input, "messages[{index}].tool_calls must be a list of calls with function.name");
        };
        for call in calls {
            self.shorten_id(call.get_mut("id"));
            self.adapt_arguments(&mut call["function"]["arguments"]);
        }
        Ok(())
    }

    fn adapt_arguments(&self, arguments: &mut Value) {
        if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
            *arguments = json!({});
        }
        // A string that is not a JSON object, such as the arguments of a truncated call, stays as it is.
        let adapted = match arguments.as_str() {
            None if self.requires_string_arguments => json::to_text(arguments).map(Value::String),
            Some(text) if !self.requires_string_arguments => {
                serde_json::from_str(text).ok().map(Value::Object)
            }
            _ => None,
        };
        if let Some(adapted) = adapted {
            *arguments = adapted;
        }
    }

    /// The short id is a hash of the long one. So a call and its result still match, and the prompt is the same in
    /// the next request, which the prompt cache needs.
    fn shorten_id(&self, id: Option<&mut Value>) {
        if let Some(Value::String(id)) = id
            && self.requires_short_ids
            && id.chars().count() != SHORT_ID_LENGTH
        {
            let hash = Sha256::digest(id.as_bytes());
            *id = hash[..SHORT_ID_LENGTH].iter().map(|byte| char::from(b'a' + byte % 26)).collect();
        }
    }
}

/// Puts the tool results that follow a message in the order of that message's calls. Most templates write no ids,
/// so only the order tells the model which result belongs to which call. If a result matches no call, none moves.
fn sort_tool_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let [caller, results @ ..] = turn else { continue };
        let calls = caller["tool_calls"].as_array().into_iter().flatten();
        let positions: HashMap<&str, usize> = calls.filter_map(|call| call["id"].as_str()).zip(0..).collect();
        let position = |result: &Value| positions.get(result["tool_call_id"].as_str()?).copied();
        if results.iter().all(|result| position(result).is_some()) {
            results.sort_by_key(position);
        }
    }
}

/// A tool with an empty description and empty parameters in place of any that it lacks.
pub fn with_tool_defaults(tool: &Value) -> Value {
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

/// The content of the message at `index` as one string. Text parts are joined by newlines, as in llama.cpp.
fn content_text(index: usize, content: &Value) -> Result<String> {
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
