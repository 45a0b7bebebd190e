//! Detects a template's capabilities.
//!
//! A template does not declare what form of messages it expects. So it is given tiny chats in each form, whose
//! texts are markers such as `probe_question`. A form works if the template renders it and the marker appears.

use serde_json::{Value, json};

use super::capabilities::{Capabilities, ReasoningField, with_tool_defaults};

/// Gives the template's text for some messages and tools, or `None` if it fails on them.
type Render<'a> = &'a dyn Fn(&[Value], &[Value]) -> Option<String>;

/// `source` is the template that `render` runs.
pub fn detect_capabilities(source: &str, render: Render) -> Capabilities {
    let minimal_tool = json!({"type": "function", "function": {"name": "f"}});
    let prober = Prober { render, tool: with_tool_defaults(&minimal_tool) };
    let accepts_minimal_tool =
        Prober { render, tool: minimal_tool }.shows(Capabilities::default(), &[question()], "probe_question");

    let capabilities = Capabilities {
        requires_tool_defaults: !accepts_minimal_tool,
        supports_developer_role: prober.supports_developer_role(source),
        supports_typed_content: prober.supports_typed_content(),
        ..Capabilities::default()
    };
    let capabilities = prober.with_tool_call_form(capabilities);
    prober.with_reasoning_field(capabilities)
}

fn question() -> Value {
    json!({"role": "user", "content": "probe_question"})
}

/// A question, an assistant's turn with reasoning and a tool call, and the call's result.
fn tool_round_trip() -> [Value; 3] {
    let call = json!({
        "id": "call_of_a_probe", "type": "function",
        "function": {"name": "f", "arguments": {"key": "probe_value"}},
    });
    [
        question(),
        json!({"role": "assistant", "reasoning_content": "probe_reasoning", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": call["id"], "content": "result"}),
    ]
}

struct Prober<'a> {
    render: Render<'a>,
    /// The one tool that every chat offers.
    tool: Value,
}

impl Prober<'_> {
    /// The length of the text for `messages` as adapted to `capabilities`, if that text shows `marker` properly.
    fn rendered_length(&self, capabilities: Capabilities, messages: &[Value], marker: &str) -> Option<usize> {
        let messages = capabilities.adapt_messages(messages).ok()?;
        let text = (self.render)(&messages, std::slice::from_ref(&self.tool))?;
        // A template that gets an object where it expects a string prints it as Python does, in single quotes.
        let has_python_repr = text.contains("'probe");
        (text.contains(marker) && !has_python_repr).then_some(text.len())
    }

    fn shows(&self, capabilities: Capabilities, messages: &[Value], marker: &str) -> bool {
        self.rendered_length(capabilities, messages, marker).is_some()
    }

    fn supports_developer_role(&self, source: &str) -> bool {
        // Many templates print any role that they are given, so the source must name this one. That is not
        // enough either: DeepSeek V3.2's template names the role, and then leaves its message out.
        let names_role = source.contains("'developer'") || source.contains("\"developer\"");
        let messages = [json!({"role": "developer", "content": "probe_advice"}), question()];
        let capabilities = Capabilities { supports_developer_role: true, ..Capabilities::default() };
        names_role && self.shows(capabilities, &messages, "probe_advice")
    }

    fn supports_typed_content(&self) -> bool {
        let messages = [json!({"role": "user", "content": [{"type": "text", "text": "probe_part"}]})];
        let capabilities = Capabilities { supports_typed_content: true, ..Capabilities::default() };
        self.shows(capabilities, &messages, "probe_part")
    }

    /// Tries every form of a tool call, and returns `base` with the best one that works, if any does.
    ///
    /// Unchanged ids are preferred most, and then arguments as an object. Between null and empty content the
    /// shorter text wins, because the wrong one may not fail but only add the word `None` or an empty turn.
    fn with_tool_call_form(&self, base: Capabilities) -> Capabilities {
        let messages = tool_round_trip();
        for requires_short_ids in [false, true] {
            for requires_string_arguments in [false, true] {
                let working = [false, true].into_iter().filter_map(|requires_null_content| {
                    let form = Capabilities {
                        requires_short_ids,
                        requires_string_arguments,
                        requires_null_content,
                        ..base
                    };
                    Some((form, self.rendered_length(form, &messages, "probe_value")?))
                });
                if let Some((form, _)) = working.min_by_key(|&(_, length)| length) {
                    return form;
                }
            }
        }
        base
    }

    /// Returns `base` with the first field from which the template shows reasoning, if there is one.
    fn with_reasoning_field(&self, base: Capabilities) -> Capabilities {
        let messages = tool_round_trip();
        for reasoning_field in
            [ReasoningField::ReasoningContent, ReasoningField::Thinking, ReasoningField::ContentPart]
        {
            let capabilities = Capabilities { reasoning_field, ..base };
            if self.shows(capabilities, &messages, "probe_reasoning") {
                return capabilities;
            }
        }
        base
    }
}
