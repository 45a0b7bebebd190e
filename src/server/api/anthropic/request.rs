//! Reads Anthropic's requests into OpenAI's shapes, which are what chat templates expect.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::server::Model;
use crate::server::api::content::{Content, tool_call};
use crate::server::api::table::is_tool_search;
use crate::server::api::{Fields, Job, reasoning};
use crate::server::failure::{Outcome, refuse};
use crate::session::ToolChoice;

/// Claude Code begins its system prompt with such a line. It may change with each request, which would defeat the
/// prompt cache, so it is dropped.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// The messages so far, and what they have changed about the rest of the request.
#[derive(Default)]
struct History {
    messages: Vec<Value>,
    /// For each tool that a message has referred to, added or removed, whether the model is to see it.
    is_tool_shown: HashMap<String, bool>,
    /// The tools that messages have defined.
    tools: Vec<Fields>,
    effort: Option<String>,
}

pub fn read(model: &Model, fields: &mut Fields) -> Outcome<Job> {
    let mut history = History::read(fields)?;
    let mut job = Job::chat(model, fields, std::mem::take(&mut history.messages))?;
    let options = &mut job.options;

    let mut config = fields.object("output_config")?;
    if let Some(effort) = history.effort.take().or(config.take("effort")?) {
        reasoning::set_effort(&effort, options);
    }
    for mut format in [fields.object("output_format")?, config.object("format")?] {
        if let Some(schema) = format.take("schema")? {
            options.schema = Some(schema);
            options.grammar = None;
            options.is_schema_strict = format.take("strict")? == Some(true);
        }
    }

    let mut choice = fields.object("tool_choice")?;
    options.parallel_tool_calls = choice.take("disable_parallel_tool_use")? != Some(true);
    options.tool_choice = match choice.take::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.require("name")?),
        Some(other) => refuse!("`tool_choice.type` is {other:?} but must be auto, none, any or tool"),
    };
    if let ToolChoice::Named(name) = &options.tool_choice {
        history.is_tool_shown.insert(name.clone(), true);
    }
    options.tools = history.shown_tools(fields.objects("tools")?)?;
    Ok(job)
}

impl History {
    fn read(fields: &mut Fields) -> Outcome<Self> {
        let mut history = Self::default();
        let system = Content::read(fields, "system")?.text();
        let system = match system.strip_prefix(BILLING_LINE) {
            Some(rest) => rest.split_once('\n').map_or("", |(_, after_line)| after_line),
            None => &system,
        };
        let turns = fields.objects("messages")?;
        if !system.is_empty() && !turns.is_empty() {
            history.messages.push(json!({ "role": "system", "content": system }));
        }
        let last_user_turn =
            turns.iter().rposition(|turn| turn.peek("role").is_some_and(|role| role == "user"));
        for (index, turn) in turns.into_iter().enumerate() {
            history.add_turn(turn, last_user_turn > Some(index))?;
        }
        Ok(history)
    }

    /// Converts a turn into a message for each tool result in it, and one for the rest.
    fn add_turn(&mut self, mut turn: Fields, has_later_user_turn: bool) -> Outcome<()> {
        let role: String = turn.require("role")?;
        self.effort = turn.object("output_config")?.take("effort")?.or(self.effort.take());
        let mut content = Content::default();
        let mut calls = Vec::new();
        let mut has_results = false;
        for mut block in turn.parts("content")? {
            match block.kind() {
                Some("tool_use") if role == "assistant" => calls.push(call(block)?),
                Some("tool_result") => {
                    has_results = true;
                    self.add_result(block)?;
                }
                Some("tool_addition" | "tool_removal") => self.change_tools(block)?,
                Some("compaction") => {
                    block
                        .objects("tool_changes")?
                        .into_iter()
                        .try_for_each(|change| self.change_tools(change))?;
                    content.add_all(&mut block, "content")?;
                }
                _ => content.add(block)?,
            }
        }
        self.show_referenced_tools(&mut content);

        let is_cleared = has_later_user_turn && turn.take_raw("clear_at") == "next_user_message";
        let says_nothing = content.is_empty() && calls.is_empty();
        if is_cleared || says_nothing && (has_results || role == "system") {
            return Ok(());
        }
        self.messages.push(content.into_message(&role, calls));
        Ok(())
    }

    fn add_result(&mut self, mut result: Fields) -> Outcome<()> {
        let id: String = result.require("tool_use_id")?;
        let mut content = Content::default();
        // Chat templates have no field for these.
        let status = result.take_raw("status");
        if result.take("is_error")? == Some(true) || status == "failed" {
            content.add_text("[The call failed.]");
        } else if status == "running" {
            content.add_text("[The call is still running.]");
        }
        content.add_all(&mut result, "content")?;
        self.show_referenced_tools(&mut content);
        self.messages.push(json!({ "role": "tool", "tool_call_id": id, "content": content.text() }));
        Ok(())
    }

    fn show_referenced_tools(&mut self, content: &mut Content) {
        self.is_tool_shown.extend(content.tool_references.drain(..).map(|name| (name, true)));
    }

    /// Follows a `tool_addition` or a `tool_removal`. A template lists the tools once, so it holds for the whole chat.
    fn change_tools(&mut self, mut change: Fields) -> Outcome<()> {
        let is_addition = change.kind() == Some("tool_addition");
        let mut tool = change.object("tool")?;
        let definition = tool.object("definition")?;
        if let Some(name) = tool.peek("name").or(definition.peek("name")).and_then(Value::as_str) {
            self.is_tool_shown.insert(name.into(), is_addition);
        }
        if definition.peek("input_schema").is_some() {
            self.tools.push(definition);
        }
        Ok(())
    }

    /// The tools that the model sees. One with `defer_loading` is among them once a message refers to it, or if the
    /// client offers no tool with which the model could find it.
    fn shown_tools(mut self, mut tools: Vec<Fields>) -> Outcome<Vec<Value>> {
        let is_deferred = |tool: &Fields| tool.peek("defer_loading").is_some_and(|defers| *defers == true);
        let count = tools.len();
        tools.retain(|tool| !tool.kind().is_some_and(is_tool_search));
        let defers = tools.len() == count && !tools.iter().all(is_deferred);
        tools.append(&mut self.tools);

        let mut shown = Vec::new();
        let mut names = HashSet::new();
        // Of two definitions with one name, the later holds.
        for mut tool in tools.into_iter().rev() {
            let name: String = tool.require("name")?;
            let is_shown = self.is_tool_shown.get(&name).copied().unwrap_or(!(defers && is_deferred(&tool)));
            if is_shown && names.insert(name.clone()) {
                shown.push(function(name, tool)?);
            }
        }
        shown.reverse();
        Ok(shown)
    }
}

fn call(mut block: Fields) -> Outcome<Value> {
    let id: String = block.require("id")?;
    let name: String = block.require("name")?;
    Ok(tool_call(&id, &name, block.take_raw("input")))
}

fn function(name: String, mut tool: Fields) -> Outcome<Value> {
    let mut description: String = tool.take("description")?.unwrap_or_default();
    for example in tool.take::<Vec<Value>>("input_examples")?.unwrap_or_default() {
        description += &format!("\nExample input: {example}");
    }
    let mut function = json!({ "name": name, "description": description });
    function["parameters"] = tool.require("input_schema")?;
    if tool.take("strict")? == Some(true) {
        function["strict"] = true.into();
    }
    let mut tool = json!({ "type": "function" });
    tool["function"] = function;
    Ok(tool)
}
