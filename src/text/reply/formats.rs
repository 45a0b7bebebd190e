//! How each family writes its reasoning and its tool calls. The parser and the grammars both follow this table.
//!
//! Texts have the whitespace that the family's template writes. A grammar demands it, and the parser takes any.

use Step::{Close, Gemma, Header, Id, Json, Name, Object, Text};

/// A part of a call.
#[derive(Debug)]
pub enum Step {
    Text(&'static str),
    /// Text after the arguments, which models sometimes leave out.
    Close(&'static str),
    /// The tool's name, up to this character or whitespace.
    Name(char),
    /// A marker and an id that is of no use to us, if they are there; and the two in Lark's syntax.
    Id(&'static str, &'static str),
    /// The rest of a channel's header.
    Header,
    /// The arguments, as a JSON object.
    Json,
    /// A JSON object with `name`, and with the arguments under this key.
    Object(&'static str),
    Pairs(Pairs),
    /// The arguments as in JSON, but with bare keys, and with raw strings between two of [`GEMMA_QUOTE`].
    Gemma,
}

/// Arguments in tags. A string is written raw, and any other value as JSON.
#[derive(Debug)]
pub struct Pairs {
    pub before_key: &'static str,
    pub before_value: &'static str,
    /// Stands for `before_value` if the value is JSON, in a format that tells the two apart.
    pub before_json: Option<&'static str>,
    pub after_value: &'static str,
    pub end: &'static str,
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

/// The markers of gpt-oss, whose reply is a series of messages, each with a header that names its channel.
pub mod channel {
    pub const START: &str = "<|start|>assistant";
    pub const HEADER: &str = "<|channel|>";
    pub const BODY: &str = "<|message|>";
    pub const FINAL: &str = "<|channel|>final<|message|>";
    pub const JSON_BODY: &str = " <|constrain|>json<|message|>";
}

#[derive(Debug)]
pub struct Format {
    pub name: &'static str,
    /// A template that holds all of these has this format.
    signs: &'static [&'static str],
    /// What opens and what closes the reasoning.
    pub thinking: [&'static str; 2],
    /// What comes before a call, or before a list of calls. The first is the usual one.
    pub openers: &'static [&'static str],
    /// How a call starts that has no opener. It counts only if it names a tool that was offered.
    pub bare_starts: &'static [&'static str],
    /// What opens and what closes the list, if one opener serves several calls.
    pub list: Option<[&'static str; 2]>,
    /// What stands between two calls; `None` if a turn has only one.
    pub between: Option<&'static str>,
    pub call: &'static [Step],
    /// Markers around the content, which are left out of it.
    pub frames: &'static [&'static str],
    pub has_channels: bool,
}

const HERMES: Format = Format {
    name: "Hermes",
    signs: &[],
    thinking: ["<think>", "</think>"],
    openers: &["<tool_call>"],
    bare_starts: &[],
    list: None,
    between: Some("\n"),
    call: &[Text("\n"), Object("arguments"), Close("\n</tool_call>")],
    frames: &[],
    has_channels: false,
};

const GRANITE: Format = Format {
    name: "Granite 3",
    signs: &["<|tool_call|>"],
    openers: &["<|tool_call|>", "<tool_call>"],
    list: Some(["[", "]"]),
    between: Some(", "),
    call: &[Object("arguments")],
    ..HERMES
};

const MISTRAL: Format = Format {
    name: "Mistral",
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    thinking: ["[THINK]", "[/THINK]"],
    openers: &["[TOOL_CALLS]"],
    between: Some(""),
    call: &[Name('['), Id("[CALL_ID]", r#"("[CALL_ID]" /[a-zA-Z0-9]{9}/)?"#), Text("[ARGS]"), Json],
    ..HERMES
};

const DEEPSEEK: Format = Format {
    name: "DeepSeek V3.1",
    signs: &["<｜tool▁calls▁begin｜>"],
    openers: &["<｜tool▁calls▁begin｜>"],
    list: Some(["", "<｜tool▁calls▁end｜>"]),
    between: Some(""),
    call: &[
        Text("<｜tool▁call▁begin｜>"),
        Name('<'),
        Text("<｜tool▁sep｜>"),
        Json,
        Close("<｜tool▁call▁end｜>"),
    ],
    ..HERMES
};

const fn pairs([before_key, before_value, after_value, end]: [&'static str; 4]) -> Step {
    Step::Pairs(Pairs { before_key, before_value, before_json: None, after_value, end })
}

/// The markup of DeepSeek from V3.2 on, in which `｜DSML｜` is one token.
const DSML: Format = Format {
    name: "DeepSeek V4",
    signs: &["｜DSML｜"],
    openers: &["<｜DSML｜tool_calls>"],
    list: Some(["", "\n</｜DSML｜tool_calls>"]),
    between: Some(""),
    call: &[
        Text("\n<｜DSML｜invoke name=\""),
        Name('"'),
        Text("\">"),
        Step::Pairs(Pairs {
            before_key: "\n<｜DSML｜parameter name=\"",
            before_value: "\" string=\"true\">",
            before_json: Some("\" string=\"false\">"),
            after_value: "</｜DSML｜parameter>",
            end: "\n</｜DSML｜invoke>",
        }),
    ],
    ..HERMES
};

/// The first whose signs a template has is its format.
#[rustfmt::skip]
pub static FORMATS: &[Format] = &[
    Format {
        name: "gpt-oss",
        signs: &[channel::HEADER, channel::BODY],
        thinking: ["<|channel|>analysis<|message|>", "<|end|>"],
        openers: &["<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", "to=functions."],
        between: None,
        call: &[Name('<'), Header, Json],
        frames: &[channel::START, "<|end|>"],
        has_channels: true,
        ..HERMES
    },
    Format {
        name: "Gemma 4",
        signs: &["<|tool_call>"],
        thinking: ["<|channel>thought", "<channel|>"],
        openers: &["<|tool_call>"],
        between: Some(""),
        call: &[Text("call:"), Name('{'), Gemma, Close("<tool_call|>")],
        ..HERMES
    },
    Format {
        name: "DeepSeek V3.2",
        signs: &["｜DSML｜", "function_calls"],
        openers: &["<｜DSML｜function_calls>"],
        list: Some(["", "\n</｜DSML｜function_calls>"]),
        ..DSML
    },
    DSML,
    Format {
        name: "MiniMax-M2",
        signs: &["<minimax:tool_call>"],
        openers: &["<minimax:tool_call>"],
        list: Some(["", "\n</minimax:tool_call>"]),
        between: Some(""),
        call: &[Text("\n<invoke name=\""), Name('"'), Text("\">"),
            pairs(["\n<parameter name=\"", "\">", "</parameter>", "\n</invoke>"])],
        ..HERMES
    },
    Format {
        name: "GLM 4.5",
        signs: &["</arg_key>\n<arg_value>"],
        call: &[Name('<'), pairs(["\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"])],
        ..HERMES
    },
    Format {
        name: "GLM 4.7",
        signs: &["<arg_key>"],
        between: Some(""),
        call: &[Name('<'), pairs(["<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"])],
        ..HERMES
    },
    Format {
        name: "Qwen XML",
        signs: &["<function=", "<parameter="],
        bare_starts: &["<function="],
        call: &[Text("\n<function="), Name('>'), Text(">"),
            pairs(["\n<parameter=", ">\n", "\n</parameter>", "\n</function>"]), Close("\n</tool_call>")],
        ..HERMES
    },
    Format {
        name: "Kimi K2",
        signs: &["<|tool_calls_section_begin|>"],
        openers: &["<|tool_calls_section_begin|>"],
        list: Some(["", "<|tool_calls_section_end|>"]),
        between: Some(""),
        call: &[Text("<|tool_call_begin|>functions."), Name(':'), Id(":", r#"":" /[0-9]{1,4}/"#),
            Text("<|tool_call_argument_begin|>"), Json, Close("<|tool_call_end|>")],
        ..HERMES
    },
    Format {
        name: "DeepSeek V3",
        signs: &["<｜tool▁calls▁begin｜>", "```json"],
        between: Some("\n"),
        call: &[Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name('`'), Text("\n```json\n"), Json,
            Close("\n```"), Close("<｜tool▁call▁end｜>")],
        ..DEEPSEEK
    },
    DEEPSEEK,
    MISTRAL,
    Format {
        name: "Mistral list",
        signs: &["[TOOL_CALLS]"],
        thinking: MISTRAL.thinking,
        openers: MISTRAL.openers,
        ..GRANITE
    },
    Format {
        name: "Granite 3.3",
        signs: &["<|tool_call|>", "<response>"],
        frames: &["<response>", "</response>"],
        ..GRANITE
    },
    GRANITE,
    Format {
        name: "Llama 3",
        signs: &["<|start_header_id|>", "ipython"],
        openers: &[],
        bare_starts: &["{\"name\"", "{\"type\": \"function\""],
        between: None,
        call: &[Object("parameters")],
        ..HERMES
    },
];

impl Format {
    /// The format that a chat template teaches its model; Hermes's if it shows no other.
    pub fn detect(template_source: &str) -> &'static Self {
        let fits = |format: &&Self| format.signs.iter().all(|sign| template_source.contains(sign));
        FORMATS.iter().find(fits).unwrap_or(&HERMES)
    }

    /// Every text that marks reasoning or content.
    pub fn prose_markers(&self) -> Vec<&'static str> {
        let channels: &[&str] = if self.has_channels { &[channel::JSON_BODY] } else { &[] };
        [&self.thinking, self.frames, channels].concat()
    }

    /// Every text that marks a part of a call.
    pub fn call_markers(&self) -> Vec<&'static str> {
        let mut markers = [self.openers, &self.list.unwrap_or_default()].concat();
        for step in self.call {
            match step {
                Text(text) | Close(text) | Id(text, _) => markers.push(text),
                Step::Pairs(tags) => {
                    markers.extend([tags.before_key, tags.before_value, tags.after_value, tags.end]);
                }
                Gemma => markers.push(GEMMA_QUOTE),
                Name(_) | Header | Json | Object(_) => {}
            }
        }
        markers
    }
}

#[cfg(test)]
impl Format {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        FORMATS.iter().chain([&HERMES])
    }

    pub fn named(name: &str) -> &'static Self {
        Self::all().find(|format| format.name == name).unwrap()
    }

    /// The least that a template with this format and with reasoning holds.
    pub fn template(&self) -> String {
        [self.signs, &self.thinking].concat().join(" ")
    }
}
