//! A chat's messages, read from OpenAI's format.

use serde_json::{Map, Value};

use crate::error::{Result, fail};

#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Its place in the request, or `None` if preheat added it.
    pub index: Option<usize>,
    pub role: String,
    pub text: String,
    /// The content as a list of typed parts, if it came as one and has not been changed since.
    pub parts: Option<Value>,
    pub reasoning: String,
    /// Tool calls in OpenAI's format. Each has a `function.name`.
    pub calls: Vec<Value>,
    /// All fields in the client's order, for templates that read others than the above. The values of `content` and
    /// `tool_calls` have been moved out.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, text: impl Into<String>) -> Self {
        Self { role: role.into(), text: text.into(), ..Self::default() }
    }

    /// The result of a tool call.
    pub fn result(call: &Value, text: impl Into<String>) -> Self {
        let id = call.get("id").map(|id| ("tool_call_id".to_owned(), id.clone()));
        Self { fields: id.into_iter().collect(), ..Self::new("tool", text) }
    }

    /// Reads a request's messages. A malformed one is an error that gives its index.
    pub fn read_all(messages: &[Value]) -> Result<Vec<Self>> {
        messages.iter().enumerate().map(|(index, message)| Self::read(index, message)).collect()
    }

    fn read(index: usize, message: &Value) -> Result<Self> {
        let Some(role) = message["role"].as_str() else {
            fail!(Input, "messages[{index}] must be an object with a role");
        };
        let text = content_text(index, &message["content"])?;
        let mut fields = message.as_object().cloned().unwrap_or_default();
        // Templates test whether a field is present, but clients send unused fields as null.
        fields.retain(|_, value| !value.is_null());
        let content = fields.get_mut("content").map(Value::take);
        let parts = content.filter(|content| content.as_array().is_some_and(|parts| !parts.is_empty()));
        let has_name = |call: &Value| call["function"]["name"].is_string();
        let calls = match fields.get_mut("tool_calls").map(Value::take) {
            None => Vec::new(),
            Some(Value::Array(calls)) if calls.iter().all(has_name) => calls,
            _ => fail!(Input, "messages[{index}].tool_calls must be a list of calls with function.name"),
        };
        let reasoning = message["reasoning_content"].as_str().or(message["reasoning"].as_str());
        let reasoning = reasoning.filter(|_| role == "assistant").unwrap_or_default().to_owned();
        Ok(Self { index: Some(index), role: role.into(), text, parts, reasoning, calls, fields })
    }

    pub fn is(&self, role: &str) -> bool {
        self.role == role
    }

    pub fn is_system(&self) -> bool {
        self.is("system") || self.is("developer")
    }

    /// The id of the call that this message answers.
    pub fn call_id(&self) -> Option<&str> {
        self.fields.get("tool_call_id")?.as_str()
    }

    /// Adds a paragraph to the end of the text.
    pub fn append(&mut self, text: &str) {
        append_paragraph(&mut self.text, text);
        self.parts = None;
    }

    /// Adds all that a later message holds to this one.
    pub fn merge(&mut self, later: Self) {
        self.index = self.index.or(later.index);
        self.append(&later.text);
        append_paragraph(&mut self.reasoning, &later.reasoning);
        self.fields.shift_remove("reasoning");
        self.calls.extend(later.calls);
    }
}

pub fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}

/// The name in a tool or in a tool call.
pub fn function_name(holder: &Value) -> &str {
    holder["function"]["name"].as_str().unwrap_or_default()
}

/// A call's arguments as an object. If they are something else, such as those of a call that was cut short, the error
/// is their text.
pub fn arguments(call: &Value) -> Result<Map<String, Value>, String> {
    match &call["function"]["arguments"] {
        Value::Object(arguments) => Ok(arguments.clone()),
        Value::Null => Ok(Map::new()),
        Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Value::String(text) => serde_json::from_str(text).map_err(|_| text.clone()),
        other => Err(other.to_string()),
    }
}

/// The same, but text that is not an object becomes the value of one argument.
pub fn arguments_as_object(call: &Value) -> Map<String, Value> {
    arguments(call).unwrap_or_else(|text| Map::from_iter([("invalid_arguments".to_owned(), text.into())]))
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
