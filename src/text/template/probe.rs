//! Detects a template's capabilities.
//!
//! A template does not declare what it expects. So it is given tiny chats in each form, whose texts are markers such as
//! `probe_0`. A form works if the template renders it and the markers appear in order.

use serde_json::{Map, Value, json};

use super::capabilities::Workaround::*;
use super::capabilities::{Capabilities, ReasoningField, Workaround};
use super::job::Compiled;
use super::message::Message;
use super::render::{Renderer, first_missing};
use super::variables;

/// Each workaround is needed if the template fails on one of these chats, which are in the notation of [`chat`]. A
/// chat is tried with the workarounds that were found before it.
const CASES: [(Workaround, &[&str]); 15] = [
    (MergeUsers, &["UU"]),
    (MergeAssistants, &["UAAU"]),
    (AssistantAfterResult, &["UCRU"]),
    (UserFirst, &["AU"]),
    (UserBeforeFirstCalls, &["CRU"]),
    (DropEmptyAssistant, &["UEU"]),
    (MergeLeadingSystem, &["SSU", "SDU"]),
    (LaterSystemAsUser, &["SUASU", "US", "UCRS"]),
    (LaterDeveloperAsUser, &["SUADU", "UD", "UCRD"]),
    (SplitCalls, &["UTRR"]),
    (InsertPreambles, &["UPR"]),
    (InsertPastPreambles, &["UPRAU", "UQR"]),
    (OrphanResultsAsUser, &["UR", "UAR", "UCRR"]),
    (FillResults, &["UC", "UCU", "UTR"]),
    (WrapArguments, &["UBR"]),
];

const TOOL_NAME: &str = "probe_tool";
const PARAMETER: &str = "probe_parameter";
/// The value of every call's argument.
const VALUE: &str = "probe_value";
const REASONING: &str = "probe_reasoning";

/// A template that gets an object where it expects a string may print it whole, as Python does or as JSON. These are
/// the signs of that, for a call's arguments and for the parts of a content.
const DUMPED_OBJECTS: [&str; 5] =
    ["'key': 'probe", "'text': 'probe", "'thinking': 'probe", "\"text\": \"probe", "\"thinking\": \"probe"];

/// A chat with a message for each letter:
/// - `S`, `D`, `U` and `A` are the system, the developer, the user and the assistant, and `E` is an empty reply.
/// - `C` is a tool call with reasoning, `T` two calls, `B` a call with broken arguments, and `R` a result.
/// - `P` is a call with a preamble, and `Q` one with both a preamble and reasoning.
fn chat(letters: &str) -> Vec<Message> {
    let call = |name: String, arguments: Value| json!({"id": "call_of_a_probe", "type": "function", "function": {"name": name, "arguments": arguments}});
    let message = |(index, letter): (usize, char)| {
        let text = format!("probe_{index}");
        let named = |name: &str| call(format!("{text}_{name}"), json!({"key": VALUE}));
        let calls = match letter {
            'S' => return Message::new("system", text),
            'D' => return Message::new("developer", text),
            'U' => return Message::new("user", text),
            'R' => return Message::result(&named("f"), text),
            'A' | 'E' => vec![],
            'T' => vec![named("f"), named("g")],
            'B' => vec![call(format!("{text}_f"), format!("{{\"key\": \"{VALUE}").into())],
            _ => vec![named("f")],
        };
        let reasoning = if matches!(letter, 'C' | 'Q') { REASONING } else { "" };
        let text = if matches!(letter, 'A' | 'P' | 'Q') { format!("{text}_text") } else { String::new() };
        Message { calls, reasoning: reasoning.into(), ..Message::new("assistant", text) }
    };
    letters.chars().enumerate().map(message).collect()
}

fn described() -> Value {
    json!({"type": "string", "description": PARAMETER})
}

fn tool_with_parameter(name: &str, schema: Value) -> [Value; 1] {
    let properties = json!({name: schema});
    let parameters = json!({"type": "object", "properties": properties});
    [
        json!({"type": "function", "function": {"name": TOOL_NAME, "description": "", "parameters": parameters}}),
    ]
}

pub fn detect_capabilities(template: &Compiled, source: &str) -> Capabilities {
    let variables = variables::with_defaults(&Map::new(), template);
    let capabilities = Capabilities::default();
    let without_tools =
        Renderer { template, capabilities, tools: &[], variables: &variables, add_generation_prompt: true };
    let tools = tool_with_parameter("key", described());
    let mut prober = Prober(Renderer { tools: &tools, ..without_tools });

    prober.0.capabilities = Capabilities {
        shows_chats: Prober(without_tools).shows("UAU"),
        requires_tool_defaults: prober.requires_tool_defaults(),
        supports_developer_role: Prober(without_tools).supports_developer_role(source),
        supports_typed_content: Prober(without_tools).supports_typed_content(),
        ..capabilities
    };
    let shows_chats = prober.0.capabilities.shows_chats;
    if shows_chats {
        prober.add_if(SystemAsUser, !Prober(without_tools).shows("SU"));
        prober.add_if(ToolsAsText, !["U", "SU"].iter().all(|letters| prober.mentions(letters, TOOL_NAME)));
    }
    let call_form = prober.tool_call_form();
    prober.0.capabilities = call_form.unwrap_or(prober.0.capabilities);
    prober.0.capabilities.reasoning_field = prober.reasoning_field();
    if shows_chats {
        prober.add_if(CallsAsText, call_form.is_none());
        prober.add_if(SplitCalls, call_form.is_none() && template.format.separator.is_none());
        prober.add_if(ResultsAsUser, !prober.shows_results());
        prober.add_if(SystemInLastUser, !prober.shows("SUCR"));
        for (workaround, chats) in CASES {
            prober.add_if(workaround, !chats.iter().all(|letters| prober.takes(letters)));
        }
        // Mistral's newer templates take a chat without a user's message, but write the tools only before one.
        let loses_tools = prober.text(&chat("SCR")).is_some_and(|text| !text.contains(TOOL_NAME));
        prober.add_if(UserBeforeFirstCalls, loses_tools);
        prober.add_if(LaterSystemInResult, !prober.keeps_prefix_before_user());
        if prober.shows_parameter("key", described()) {
            prober.add_if(DescribeKeywordParameters, !prober.shows_parameter("description", described()));
            prober.add_if(SimplifyBooleanSchemas, !prober.shows_parameter(PARAMETER, true.into()));
        }
    }
    prober.0.capabilities
}

#[derive(Clone, Copy)]
struct Prober<'a>(Renderer<'a>);

impl Prober<'_> {
    fn add_if(&mut self, workaround: Workaround, is_needed: bool) {
        if is_needed {
            self.0 = self.0.with(&[workaround]);
        }
    }

    fn with(self, capabilities: Capabilities) -> Self {
        Self(Renderer { capabilities, ..self.0 })
    }

    fn text(&self, messages: &[Message]) -> Option<String> {
        let text = self.0.write(self.0.rewrite(messages)).ok()?;
        (!DUMPED_OBJECTS.iter().any(|dump| text.contains(dump))).then_some(text)
    }

    fn mentions(&self, letters: &str, marker: &str) -> bool {
        self.text(&chat(letters)).is_some_and(|text| text.contains(marker))
    }

    /// The text of a chat, if it has all of its markers in order.
    fn complete_text(&self, letters: &str) -> Option<String> {
        let messages = chat(letters);
        let has_calls = messages.iter().any(|message| !message.calls.is_empty());
        let text = self.text(&messages)?;
        let is_complete =
            first_missing(&messages, &text, true).is_none() && (!has_calls || text.contains(VALUE));
        is_complete.then_some(text)
    }

    fn shows(&self, letters: &str) -> bool {
        self.complete_text(letters).is_some()
    }

    /// Whether the template shows a chat, and then opens the assistant's turn.
    fn takes(&self, letters: &str) -> bool {
        let Some(text) = self.complete_text(letters) else { return false };
        // Some templates open the turn in another way after a tool result, or not at all.
        let after_result =
            self.text(&chat("UCR")).and_then(|text| Some(text.rsplit_once("probe_2")?.1.to_owned()));
        let ends_in_result = self.0.rewrite(&chat(letters)).last().is_some_and(|last| last.is("tool"));
        let ending = if ends_in_result { after_result } else { self.generation_prompt() };
        text.ends_with(&ending.unwrap_or_default())
    }

    fn generation_prompt(&self) -> Option<String> {
        let without = Self(Renderer { add_generation_prompt: false, ..self.0 }).text(&chat("U"))?;
        Some(self.text(&chat("U"))?.strip_prefix(&without)?.to_owned())
    }

    fn requires_tool_defaults(&self) -> bool {
        let tools = [json!({"type": "function", "function": {"name": TOOL_NAME}})];
        !Prober(Renderer { tools: &tools, ..self.0 }).shows("U")
    }

    fn supports_developer_role(&self, source: &str) -> bool {
        // Many templates print any role that they are given, so the source must name this one. That is not
        // enough either: DeepSeek V3.2's template names the role, and then leaves its message out.
        let names_role = source.contains("'developer'") || source.contains("\"developer\"");
        names_role
            && self.with(Capabilities { supports_developer_role: true, ..self.0.capabilities }).shows("DU")
    }

    fn supports_typed_content(&self) -> bool {
        let parts = Some(json!([{"type": "text", "text": "probe_part"}]));
        let prober = self.with(Capabilities { supports_typed_content: true, ..self.0.capabilities });
        prober
            .text(&[Message { parts, ..Message::new("user", "") }])
            .is_some_and(|text| text.contains("probe_part"))
    }

    /// Tries every form of a tool call, and returns the capabilities with the best one that works, if any does.
    ///
    /// Unchanged ids are preferred most, and then arguments as an object. Between null and empty content the
    /// shorter text wins, because the wrong one may not fail but only add the word `None` or an empty turn.
    fn tool_call_form(&self) -> Option<Capabilities> {
        for requires_short_ids in [false, true] {
            for requires_string_arguments in [false, true] {
                let working = [false, true].into_iter().filter_map(|requires_null_content| {
                    let form = Capabilities {
                        requires_short_ids,
                        requires_string_arguments,
                        requires_null_content,
                        ..self.0.capabilities
                    };
                    let text = self.with(form).text(&chat("UCR"))?;
                    text.contains(VALUE).then_some((form, text.len()))
                });
                if let Some((form, _)) = working.min_by_key(|&(_, length)| length) {
                    return Some(form);
                }
            }
        }
        None
    }

    /// The first field from which the template shows reasoning, if there is one.
    fn reasoning_field(&self) -> ReasoningField {
        let shows = |&reasoning_field: &ReasoningField| {
            self.with(Capabilities { reasoning_field, ..self.0.capabilities }).mentions("UCR", REASONING)
        };
        let fields = [
            ReasoningField::ReasoningContent,
            ReasoningField::Thinking,
            ReasoningField::ContentPart,
            ReasoningField::Thoughts,
        ];
        fields.into_iter().find(shows).unwrap_or_default()
    }

    fn shows_results(&self) -> bool {
        // A template that knows no calls may show a result only because it takes any other role for the assistant.
        let mut as_assistant = chat("UCR");
        as_assistant[2].role = "assistant".into();
        let is_mistaken =
            self.0.capabilities.needs(CallsAsText) && self.text(&chat("UCR")) == self.text(&as_assistant);
        self.mentions("UCR", "probe_2") && !is_mistaken
    }

    /// Whether a user message can follow a tool result, and leaves the text before that result as it is.
    fn keeps_prefix_before_user(&self) -> bool {
        let prefix = |letters| Some(self.text(&chat(letters))?.split_once("probe_2")?.0.to_owned());
        !self.0.capabilities.needs(AssistantAfterResult) && prefix("UCR") == prefix("UCRU")
    }

    fn shows_parameter(&self, name: &str, schema: Value) -> bool {
        let tools = tool_with_parameter(name, schema);
        Prober(Renderer { tools: &tools, ..self.0 }).mentions("U", PARAMETER)
    }
}
