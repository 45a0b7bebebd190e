//! Turns a response's input items into messages in OpenAI's shape for chats, which is what chat templates expect.

use serde_json::{Value, json};

use super::tools::{CUSTOM_ARGUMENT, SEARCH, Tools, function_name};
use crate::server::api::Fields;
use crate::server::api::content::{Content, tool_call};
use crate::server::failure::{Outcome, refuse};

pub struct History<'a> {
    messages: Vec<Value>,
    /// The assistant's turn that is being read. Its reasoning, its text and each of its calls are items of their own.
    turn: Content,
    calls: Vec<Value>,
    /// Items may add tools.
    tools: &'a mut Tools,
    /// The reasoning effort that an item has set.
    effort: Option<String>,
}

impl<'a> History<'a> {
    /// Returns the messages, and the reasoning effort if an item sets one.
    pub fn read(fields: &mut Fields, tools: &'a mut Tools) -> Outcome<(Vec<Value>, Option<String>)> {
        let mut history =
            Self { messages: Vec::new(), turn: Content::default(), calls: Vec::new(), tools, effort: None };
        let instructions = Content::read(fields, "instructions")?.text();
        if !instructions.is_empty() {
            history.push(json!({ "role": "system", "content": instructions }));
        }
        if let Some(text) = fields.peek("input").and_then(Value::as_str) {
            fields.set("input", json!([{ "role": "user", "content": text }]));
        }
        for item in fields.objects("input")? {
            history.add(item)?;
        }
        history.end_turn();
        if history.messages.is_empty() {
            refuse!("`input` is missing or empty; send a text or a list of items");
        }
        Ok((history.messages, history.effort))
    }

    fn end_turn(&mut self) {
        let turn = std::mem::take(&mut self.turn);
        if !turn.is_empty() || !self.calls.is_empty() {
            self.messages.push(turn.into_message("assistant", std::mem::take(&mut self.calls)));
        }
    }

    fn push(&mut self, message: Value) {
        self.end_turn();
        self.messages.push(message);
    }

    /// A client sends its whole history with each turn, so an item of an unknown type is no error.
    fn add(&mut self, mut item: Fields) -> Outcome<()> {
        let is_reference = item.peek("role").is_none() && item.peek("id").is_some();
        let kind = item.kind().unwrap_or(if is_reference { "item_reference" } else { "message" }).to_owned();
        match &*kind {
            "message" => match &*item.require::<String>("role")? {
                "assistant" => self.turn.add_all(&mut item, "content")?,
                role => self.push(Content::read(&mut item, "content")?.into_message(role, Vec::new())),
            },
            "reasoning" => {
                let mut text = Content::read(&mut item, "content")?.text();
                if text.is_empty() {
                    text = Content::read(&mut item, "summary")?.text();
                }
                if !text.is_empty() {
                    self.turn.add_reasoning(text);
                }
            }
            "function_call" | "custom_tool_call" => {
                let namespace: Option<String> = item.take("namespace")?;
                let name = function_name(namespace.as_deref(), &item.require::<String>("name")?);
                let arguments = match &*kind {
                    "function_call" => item.take_raw("arguments"),
                    _ => json!({ CUSTOM_ARGUMENT: item.take_raw("input") }),
                };
                self.add_call(&mut item, &name, arguments)?;
            }
            "tool_search_call" => {
                let arguments = item.take_raw("arguments");
                self.add_call(&mut item, SEARCH, arguments)?;
            }
            "local_shell_call" | "shell_call" | "apply_patch_call" | "computer_call" => {
                let arguments = item.take_any(&["action", "operation"])?.unwrap_or_default();
                self.add_call(&mut item, kind.trim_end_matches("_call"), arguments)?;
            }
            "tool_search_output" => {
                let names = self.tools.add_all(item.objects("tools")?, true)?;
                self.add_result(&mut item, format!("These tools can now be called: {}", json!(names)))?;
            }
            "additional_tools" => drop(self.tools.add_all(item.objects("tools")?, false)?),
            "configuration_update" => {
                self.effort = item.object("reasoning")?.take("effort")?.or(self.effort.take())
            }
            "item_reference" => {
                refuse!(
                    "{} refers to a stored item, and the server keeps none; set `store` to false",
                    item.name("id")
                )
            }
            _ if kind.ends_with("_call_output") => {
                let output = Content::read(&mut item, "output")?.text();
                self.add_result(&mut item, output)?;
            }
            // OpenAI's servers ran these, and the item has little more than the request.
            _ if kind.ends_with("_call") => {
                let request =
                    item.take_any::<Value>(&["action", "arguments", "queries", "code"])?.unwrap_or_default();
                self.turn.add_text(format!(
                    "[The tool {} was called with {request}.]",
                    kind.trim_end_matches("_call")
                ));
            }
            // Such as another agent's message, or an encrypted summary of the chat so far.
            _ => {
                let mut content = Content::default();
                content.add(item)?;
                self.push(content.into_message("user", Vec::new()));
            }
        }
        Ok(())
    }

    fn add_call(&mut self, item: &mut Fields, name: &str, arguments: Value) -> Outcome<()> {
        let id: String = item.take_any(&["call_id", "id"])?.unwrap_or_default();
        self.calls.push(tool_call(&id, name, arguments));
        Ok(())
    }

    fn add_result(&mut self, item: &mut Fields, text: String) -> Outcome<()> {
        let id: String = item.take_any(&["call_id", "id"])?.unwrap_or_default();
        self.push(json!({ "role": "tool", "tool_call_id": id, "content": text }));
        Ok(())
    }
}
