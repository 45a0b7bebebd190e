//! Reads OpenAI's chat requests.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::server::Model;
use crate::server::api::content::Content;
use crate::server::api::{Fields, Job};
use crate::server::failure::{Outcome, refuse};
use crate::session::ToolChoice;

/// Whether the request offers `functions`, which came before tools. Its client then expects a `function_call`.
pub fn has_functions(fields: &Fields) -> bool {
    let has = |key| fields.peek(key).is_some_and(|list| *list != json!([]));
    has("functions") && !has("tools")
}

pub fn chat(model: &Model, fields: &mut Fields) -> Outcome<Job> {
    let messages = messages(fields)?;
    let mut job = Job::chat(model, fields, messages)?;
    let options = &mut job.options;
    options.parallel_tool_calls =
        fields.take("parallel_tool_calls")?.unwrap_or(true) && !has_functions(fields);
    options.tools = tools(fields)?;
    options.tool_choice = tool_choice(fields, &mut options.tools)?;
    Ok(job)
}

fn messages(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let mut messages = Vec::new();
    // A legacy call has no id, and its result is the next message of the role `function`.
    let mut legacy_id = String::new();
    for (index, mut message) in fields.objects("messages")?.into_iter().enumerate() {
        read_content(&mut message)?;
        let mut calls: Vec<Value> = message.take("tool_calls")?.unwrap_or_default();
        calls.iter_mut().for_each(convert_custom_call);
        if let Some(function) = message.take::<Value>("function_call")? {
            legacy_id = format!("call{index:05}");
            calls.push(json!({ "id": legacy_id, "type": "function", "function": function }));
        }
        if !calls.is_empty() {
            message.set("tool_calls", calls);
        }
        if message.peek("role").is_some_and(|role| role == "function") {
            message.set("role", "tool");
            message.set("tool_call_id", &*legacy_id);
        }
        messages.push(message.into_value());
    }
    Ok(messages)
}

/// Leaves the message with its text in `content`, and any reasoning in `reasoning_content`.
fn read_content(message: &mut Fields) -> Outcome<()> {
    let mut content = Content::read(message, "content")?;
    if let Some(refusal) = message.take::<String>("refusal")?.filter(|refusal| !refusal.is_empty()) {
        content.add_text(refusal);
    }
    if message.take_raw("audio").is_object() {
        content.add_note("Audio");
    }
    let given = ["reasoning_content", "reasoning"].map(|key| message.take_raw(key));
    let given = given.into_iter().find(|text| text.as_str().is_some_and(|text| !text.is_empty()));
    if let Some(reasoning) = given.or(content.reasoning().map(Value::from)) {
        message.set("reasoning_content", reasoning);
    }
    message.set("content", content.text());
    Ok(())
}

/// Chat templates know only functions, so a past call of a custom tool becomes that of a function with one argument.
fn convert_custom_call(call: &mut Value) {
    if let Some(custom) = call.get_mut("custom").filter(|custom| custom.is_object()).map(Value::take) {
        let function = json!({ "name": custom["name"], "arguments": { "input": custom["input"] } });
        *call = json!({ "id": call["id"], "type": "function", "function": function });
    }
}

pub fn tools(fields: &mut Fields) -> Outcome<Vec<Value>> {
    let mut tools = Vec::new();
    for tool in fields.objects("tools")? {
        if !tool.peek("function").is_some_and(|function| function["name"].is_string()) {
            refuse!("{} is missing: only functions are supported as tools", tool.name("function.name"));
        }
        tools.push(tool.into_value());
    }
    for function in fields.objects("functions")? {
        if !function.peek("name").is_some_and(Value::is_string) {
            refuse!("{} is missing", function.name("name"));
        }
        tools.push(json!({ "type": "function", "function": function.into_value() }));
    }
    Ok(tools)
}

/// Reads the tool choice. If it lists the allowed tools, the others are removed from `tools`.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Value>) -> Outcome<ToolChoice> {
    let mode = if fields.peek("tool_choice").is_some_and(Value::is_object) {
        let mut choice = fields.object("tool_choice")?;
        if choice.peek("allowed_tools").is_none() {
            return Ok(ToolChoice::Named(choice.object("function")?.require("name")?));
        }
        let mut allowed = choice.object("allowed_tools")?;
        let name = |mut tool: Fields| tool.object("function")?.require("name");
        let names = allowed.objects("tools")?.into_iter().map(name).collect::<Outcome<HashSet<String>>>()?;
        tools.retain(|tool| tool["function"]["name"].as_str().is_some_and(|name| names.contains(name)));
        allowed.take::<String>("mode")?
    } else if fields.peek("function_call").is_some_and(Value::is_object) {
        return Ok(ToolChoice::Named(fields.object("function_call")?.require("name")?));
    } else {
        fields.take_any(&["tool_choice", "function_call"])?
    };
    tool_choice_of_mode(mode)
}

pub fn tool_choice_of_mode(mode: Option<String>) -> Outcome<ToolChoice> {
    match mode.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(other) => refuse!("`tool_choice` is {other:?} but must be none, auto, required or a function"),
    }
}
