//! Template capabilities: the form in which a template expects each message and tool, and the chats that it cannot
//! take as they are. `probe` detects them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::json;
use super::message::{Message, arguments, arguments_as_object};

/// Mistral's templates refuse a tool call's id unless it has this many characters.
const SHORT_ID_LENGTH: usize = 9;

/// Where in an assistant's message a template looks for the reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReasoningField {
    /// In `reasoning_content`. Templates that show no reasoning get it there too.
    #[default]
    ReasoningContent,
    /// In `thinking`, as gpt-oss's template does.
    Thinking,
    /// In a content part of the type `thinking`, as Mistral's templates do.
    ContentPart,
    /// In `thoughts`, as ERNIE's template does.
    Thoughts,
}

/// A change to a chat, which a template needs if it would otherwise refuse the chat or leave out a part of it.
#[derive(Clone, Copy, Debug)]
pub enum Workaround {
    /// The system message goes into the first user message.
    SystemAsUser,
    /// The system message goes into the last user message, unless that ends the chat. Mistral Nemo's template puts it
    /// there by itself, but only in that case.
    SystemInLastUser,
    /// The system and developer messages at the start become one.
    MergeLeadingSystem,
    /// A system message in mid-chat becomes a user message.
    LaterSystemAsUser,
    LaterDeveloperAsUser,
    /// If such a message follows a tool result, it is added to that result. A user message there would make the
    /// template rewrite the turns before it, and the prompt cache could not be used for them.
    LaterSystemInResult,
    MergeUsers,
    MergeAssistants,
    /// A short assistant message goes between a tool result and a user message.
    AssistantAfterResult,
    /// An empty user message goes first, if no other does.
    UserFirst,
    /// The same, but only before tool calls.
    UserBeforeFirstCalls,
    DropEmptyAssistant,
    /// The system message describes the tools.
    ToolsAsText,
    /// The schemas of the tools lose the unusual forms that break templates.
    SimplifySchemas,
    /// Only a tool with a parameter whose schema is `true` or `false` is simplified.
    SimplifyBooleanSchemas,
    /// A tool's description also has the parameters that are named like a keyword of JSON Schema.
    DescribeKeywordParameters,
    /// Tool calls are written into the content.
    CallsAsText,
    /// Tool results become user messages.
    ResultsAsUser,
    /// Only the results that have no call do.
    OrphanResultsAsUser,
    /// A call without a result gets one that says so.
    FillResults,
    /// Each call becomes a message of its own, followed by its result.
    SplitCalls,
    /// Arguments that are not a JSON object are wrapped in one.
    WrapArguments,
    /// The content beside tool calls is inserted into the rendered text: see `preamble`.
    InsertPreambles,
    /// The same, but only once the assistant has given an answer after the calls.
    InsertPastPreambles,
}

/// The default is the form that `transformers` documents, with no workaround.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities {
    /// The template shows all messages of a plain chat. If not, that is its purpose, and it gets no workarounds.
    pub shows_chats: bool,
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
    /// A bit for each [`Workaround`].
    pub workarounds: u32,
}

impl Capabilities {
    pub fn needs(&self, workaround: Workaround) -> bool {
        self.workarounds & (1 << workaround as u32) != 0
    }

    pub fn with(mut self, workarounds: &[Workaround]) -> Self {
        for &workaround in workarounds {
            self.workarounds |= 1 << workaround as u32;
        }
        self
    }

    /// A message in the form that the template expects.
    pub fn adapt_message(&self, message: Message) -> Value {
        let Message { role, text, parts, reasoning, mut calls, mut fields, .. } = message;
        let role = if role == "developer" && !self.supports_developer_role { "system" } else { &role };
        fields.insert("role".into(), role.into());
        if role == "tool" && self.requires_short_ids {
            shorten_id(fields.entry("tool_call_id").or_insert(Value::Null));
        }

        let is_null = self.requires_null_content && !calls.is_empty() && text.is_empty();
        if calls.is_empty() {
            fields.shift_remove("tool_calls");
        } else {
            calls.iter_mut().for_each(|call| self.adapt_call(call));
            fields.insert("tool_calls".into(), calls.into());
        }

        let mut content = match parts {
            Some(parts) if self.supports_typed_content && role == "user" => parts,
            _ => text.into(),
        };
        if !reasoning.is_empty() {
            match self.reasoning_field {
                ReasoningField::ReasoningContent => {
                    fields.insert("reasoning_content".into(), reasoning.into());
                }
                ReasoningField::Thinking => {
                    fields.insert("thinking".into(), reasoning.into());
                }
                ReasoningField::Thoughts => {
                    fields.insert("thoughts".into(), reasoning.into());
                }
                ReasoningField::ContentPart => {
                    let thinking = json!({"type": "thinking", "thinking": reasoning});
                    content = json!([thinking, {"type": "text", "text": content}]);
                }
            }
        }
        let is_null = is_null && content.is_string();
        fields.insert("content".into(), if is_null { Value::Null } else { content });
        fields.into()
    }

    fn adapt_call(&self, call: &mut Value) {
        if self.requires_short_ids {
            shorten_id(&mut call["id"]);
        }
        if call["type"].is_null() {
            call["type"] = "function".into();
        }
        let given = &call["function"]["arguments"];
        let object = match arguments(call) {
            // The model's own spacing is kept.
            Ok(object) if self.requires_string_arguments && given.is_string() && !object.is_empty() => return,
            Ok(object) => object,
            Err(_) if self.needs(Workaround::WrapArguments) => arguments_as_object(call),
            Err(text) if self.requires_string_arguments => {
                call["function"]["arguments"] = text.into();
                return;
            }
            Err(_) => return,
        };
        let object = Value::Object(object);
        call["function"]["arguments"] =
            if self.requires_string_arguments { json::to_text(&object).into() } else { object };
    }
}

/// The short id is a hash of the long one. So a call and its result still match, and the prompt is the same in the
/// next request, which the prompt cache needs.
fn shorten_id(id: &mut Value) {
    let long = id.as_str().unwrap_or_default();
    if long.chars().count() != SHORT_ID_LENGTH {
        let hash = Sha256::digest(long.as_bytes());
        let letters = hash[..SHORT_ID_LENGTH].iter().map(|byte| char::from(b'a' + byte % 26));
        *id = Value::String(letters.collect());
    }
}
