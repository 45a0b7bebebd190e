//! How each model family writes its reasoning and its tool calls. The parser and the grammars both follow this table.
//!
//! The texts here have the whitespace that the family's template writes. A grammar enforces exactly that whitespace,
//! while the parser accepts any.

use Element::{ChannelHeader, Closing, GemmaArguments, Id, JsonArguments, JsonCall, Name, Text};

/// One element of a tool call's syntax. A call is a fixed sequence of these.
#[derive(Debug)]
pub enum Element {
    /// Fixed text that must be there.
    Text(&'static str),
    /// Fixed text after the arguments. The parser does without it, because models sometimes leave it out.
    Closing(&'static str),
    /// The tool's name, which ends at this character, at `<` or at whitespace.
    Name(char),
    /// An optional id of the call, which the parser skips. The first field is the marker before the id, and the
    /// second is a regex for the marker and the id together, which a grammar enforces.
    Id(&'static str, &'static str),
    /// The rest of a gpt-oss message's header, up to and including [`channel::BODY`].
    ChannelHeader,
    /// The arguments, as a JSON object.
    JsonArguments,
    /// The whole call as a JSON object, which has a `name`, and the arguments under this key.
    JsonCall(&'static str),
    /// The arguments, each between XML-like tags.
    TaggedArguments(ArgumentTags),
    /// The arguments in Gemma 4's syntax. It is like JSON, but keys have no quotes, and a string is written without
    /// escapes between two [`GEMMA_QUOTE`]s.
    GemmaArguments,
}

/// The tags around each argument, as in `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`. A string value is
/// written without quotes or escapes, and any other value as JSON.
#[derive(Debug)]
pub struct ArgumentTags {
    pub before_key: &'static str,
    pub before_value: &'static str,
    /// In a format whose tags say whether a value is a string, this replaces `before_value` for the other values.
    pub before_json: Option<&'static str>,
    pub after_value: &'static str,
    /// The tag that follows the last argument.
    pub end: &'static str,
    /// The markers of a CDATA section, in a format that puts some strings in one.
    pub verbatim: Option<[&'static str; 2]>,
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

/// The markers of gpt-oss's Harmony format. A reply is a series of messages, and the header of each names a channel:
/// `analysis` for reasoning, `commentary` for tool calls, and `final` for the answer.
pub mod channel {
    pub const ROLE: &str = "<|start|>";
    pub const START: &str = "<|start|>assistant";
    pub const HEADER: &str = "<|channel|>";
    pub const BODY: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const RECIPIENT: &str = "to=";
    pub const FINAL: &str = "<|channel|>final<|message|>";
    pub const JSON_BODY: &str = " <|constrain|>json<|message|>";
}

/// The syntax of one family's replies. A *marker* is a fixed text with a meaning in it, such as `<think>`.
#[derive(Debug)]
pub struct Format {
    pub name: &'static str,
    /// A chat template whose source contains all of these has this format.
    template_markers: &'static [&'static str],
    /// The markers that open and close the reasoning.
    pub thinking: [&'static str; 2],
    /// The markers that may come before a call, or before a list of calls. A grammar enforces the first.
    pub openers: &'static [&'static str],
    /// The ways in which a call without an opener begins. Such text may well be ordinary content, so it counts as a
    /// call only if it names one of the request's tools.
    pub unmarked_starts: &'static [&'static str],
    /// The texts that open and close the list of calls, in a format where one opener serves several calls.
    pub list_brackets: Option<[&'static str; 2]>,
    /// The text between two calls, or `None` if a turn can have only one call.
    pub separator: Option<&'static str>,
    /// The syntax of one call, after its opener.
    pub call: &'static [Element],
    /// Markers around the content, such as Granite's `<response>`, which the parser drops.
    pub content_wrappers: &'static [&'static str],
    /// Whether this is gpt-oss's format, which [`channel`] describes.
    pub has_channels: bool,
    /// Whether the reasoning's markers mean the same in the middle of content, where the model sometimes writes them.
    pub has_reserved_markers: bool,
}

const HERMES: Format = Format {
    name: "Hermes",
    template_markers: &[],
    thinking: ["<think>", "</think>"],
    openers: &["<tool_call>"],
    unmarked_starts: &[],
    list_brackets: None,
    separator: Some("\n"),
    call: &[Text("\n"), JsonCall("arguments"), Closing("\n</tool_call>")],
    content_wrappers: &[],
    has_channels: false,
    has_reserved_markers: false,
};

const GRANITE: Format = Format {
    name: "Granite 3",
    template_markers: &["<|tool_call|>"],
    openers: &["<|tool_call|>", "<tool_call>"],
    list_brackets: Some(["[", "]"]),
    separator: Some(", "),
    call: &[JsonCall("arguments")],
    ..HERMES
};

const MISTRAL: Format = Format {
    name: "Mistral",
    template_markers: &["[TOOL_CALLS]", "[ARGS]"],
    thinking: ["[THINK]", "[/THINK]"],
    openers: &["[TOOL_CALLS]"],
    separator: Some(""),
    call: &[Name('['), Id("[CALL_ID]", r"(?:\[CALL_ID\][a-zA-Z0-9]{9})?"), Text("[ARGS]"), JsonArguments],
    ..HERMES
};

const DEEPSEEK: Format = Format {
    name: "DeepSeek V3.1",
    template_markers: &["<｜tool▁calls▁begin｜>"],
    openers: &["<｜tool▁calls▁begin｜>"],
    unmarked_starts: &["<｜tool▁call▁begin｜>"],
    list_brackets: Some(["", "<｜tool▁calls▁end｜>"]),
    separator: Some(""),
    call: &[
        Text("<｜tool▁call▁begin｜>"),
        Name('<'),
        Text("<｜tool▁sep｜>"),
        JsonArguments,
        Closing("<｜tool▁call▁end｜>"),
    ],
    ..HERMES
};

const fn tagged([before_key, before_value, after_value, end]: [&'static str; 4]) -> Element {
    Element::TaggedArguments(ArgumentTags {
        before_key,
        before_value,
        before_json: None,
        after_value,
        end,
        verbatim: None,
    })
}

/// The markup of DeepSeek from V3.2 on, in which `｜DSML｜` is one token.
const DSML: Format = Format {
    name: "DeepSeek V4",
    template_markers: &["｜DSML｜"],
    openers: &["<｜DSML｜tool_calls>"],
    unmarked_starts: &["<｜DSML｜invoke"],
    list_brackets: Some(["", "\n</｜DSML｜tool_calls>"]),
    separator: Some(""),
    call: &[
        Text("\n<｜DSML｜invoke name=\""),
        Name('"'),
        Text("\">"),
        Element::TaggedArguments(ArgumentTags {
            before_key: "\n<｜DSML｜parameter name=\"",
            before_value: "\" string=\"true\">",
            before_json: Some("\" string=\"false\">"),
            after_value: "</｜DSML｜parameter>",
            end: "\n</｜DSML｜invoke>",
            verbatim: None,
        }),
    ],
    ..HERMES
};

/// A template has the first of these formats whose markers it contains, so the more specific ones come first.
#[rustfmt::skip]
pub static FORMATS: &[Format] = &[
    Format {
        name: "gpt-oss",
        template_markers: &[channel::HEADER, channel::BODY],
        thinking: ["<|channel|>analysis<|message|>", channel::END],
        openers: &["<|channel|>commentary to=functions.", "to=functions."],
        separator: None,
        call: &[Name('<'), ChannelHeader, JsonArguments],
        content_wrappers: &[channel::START, channel::END],
        has_channels: true,
        ..HERMES
    },
    Format {
        name: "Gemma 4",
        template_markers: &["<|tool_call>"],
        thinking: ["<|channel>thought", "<channel|>"],
        has_reserved_markers: true,
        openers: &["<|tool_call>"],
        separator: Some(""),
        call: &[Text("call:"), Name('{'), GemmaArguments, Closing("<tool_call|>")],
        ..HERMES
    },
    Format {
        name: "DeepSeek V3.2",
        template_markers: &["｜DSML｜", "function_calls"],
        openers: &["<｜DSML｜function_calls>"],
        list_brackets: Some(["", "\n</｜DSML｜function_calls>"]),
        ..DSML
    },
    DSML,
    Format {
        name: "MiniMax-M2",
        template_markers: &["<minimax:tool_call>"],
        openers: &["<minimax:tool_call>"],
        unmarked_starts: &["<invoke name="],
        list_brackets: Some(["", "\n</minimax:tool_call>"]),
        separator: Some(""),
        call: &[Text("\n<invoke name=\""), Name('"'), Text("\">"),
            tagged(["\n<parameter name=\"", "\">", "</parameter>", "\n</invoke>"])],
        ..HERMES
    },
    Format {
        name: "GLM 4.5",
        template_markers: &["</arg_key>\n<arg_value>"],
        call: &[Name('<'), tagged(["\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"])],
        ..HERMES
    },
    Format {
        name: "GLM 4.7",
        template_markers: &["<arg_key>"],
        separator: Some(""),
        call: &[Name('<'), tagged(["<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"])],
        ..HERMES
    },
    Format {
        name: "Qwen XML",
        template_markers: &["<function=", "<parameter="],
        unmarked_starts: &["<function="],
        call: &[Text("\n<function="), Name('>'), Text(">"),
            tagged(["\n<parameter=", ">\n", "\n</parameter>", "\n</function>"]), Closing("\n</tool_call>")],
        ..HERMES
    },
    Format {
        name: "Kimi K2",
        template_markers: &["<|tool_calls_section_begin|>"],
        openers: &["<|tool_calls_section_begin|>"],
        unmarked_starts: &["<|tool_call_begin|>"],
        list_brackets: Some(["", "<|tool_calls_section_end|>"]),
        separator: Some(""),
        call: &[Text("<|tool_call_begin|>functions."), Name(':'), Id(":", ":[0-9]{1,4}"),
            Text("<|tool_call_argument_begin|>"), JsonArguments, Closing("<|tool_call_end|>")],
        ..HERMES
    },
    Format {
        name: "DeepSeek V3",
        template_markers: &["<｜tool▁calls▁begin｜>", "```json"],
        separator: Some("\n"),
        call: &[Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name('`'), Text("\n```json\n"), JsonArguments,
            Closing("\n```"), Closing("<｜tool▁call▁end｜>")],
        ..DEEPSEEK
    },
    DEEPSEEK,
    MISTRAL,
    Format {
        name: "Mistral list",
        template_markers: &["[TOOL_CALLS]"],
        thinking: MISTRAL.thinking,
        openers: MISTRAL.openers,
        ..GRANITE
    },
    Format {
        name: "Granite 3.3",
        template_markers: &["<|tool_call|>", "<response>"],
        content_wrappers: &["<response>", "</response>"],
        ..GRANITE
    },
    GRANITE,
    Format {
        name: "GigaChat 3.1",
        template_markers: &["<|role_sep|>", "<|function_call|>"],
        openers: &["<|function_call|>"],
        content_wrappers: &["<|message_sep|>\n\n"],
        separator: None,
        call: &[JsonCall("arguments")],
        ..HERMES
    },
    Format {
        name: "GigaChat 3",
        template_markers: &["<|role_sep|>", "function call"],
        openers: &["<|message_sep|>\n\nfunction call<|role_sep|>\n"],
        separator: None,
        call: &[JsonCall("arguments")],
        content_wrappers: &["<|message_sep|>\n\n"],
        ..HERMES
    },
    Format {
        name: "Apriel",
        template_markers: &["<tool_calls>[", "[BEGIN FINAL RESPONSE]"],
        thinking: ["Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"],
        openers: &["<tool_calls>"],
        list_brackets: Some(["[", "]</tool_calls>"]),
        content_wrappers: &["[END FINAL RESPONSE]"],
        ..GRANITE
    },
    Format {
        name: "FireFunction",
        template_markers: &["functools["],
        openers: &[" functools[", "functools["],
        list_brackets: Some(["", "]"]),
        ..GRANITE
    },
    Format {
        name: "MiniCPM5",
        template_markers: &["<function name=\"", "<param name=\""],
        openers: &[],
        unmarked_starts: &["<function name="],
        call: &[Text("<function name=\""), Name('"'), Text("\">"), Element::TaggedArguments(ArgumentTags {
            before_key: "<param name=\"", before_value: "\">", before_json: None, after_value: "</param>",
            end: "</function>", verbatim: Some(["<![CDATA[", "]]>"]),
        })],
        ..HERMES
    },
    Format {
        name: "Functionary 3.1",
        template_markers: &["<|start_header_id|>", "<function="],
        openers: &[],
        unmarked_starts: &["<function="],
        separator: Some(""),
        call: &[Text("<function="), Name('>'), Text(">"), JsonArguments, Closing("</function>")],
        ..HERMES
    },
    Format {
        name: "Llama 3",
        template_markers: &["<|start_header_id|>", "ipython"],
        openers: &[],
        unmarked_starts: &["{\"name\"", "{\"type\": \"function\""],
        separator: None,
        call: &[JsonCall("parameters")],
        ..HERMES
    },
];

impl Format {
    /// The format in which a chat template writes replies, and in which its model will therefore write them. If the
    /// template has the markers of no other format, this is Hermes's.
    pub fn detect(template_source: &str) -> &'static Self {
        let matches =
            |format: &&Self| format.template_markers.iter().all(|marker| template_source.contains(marker));
        FORMATS.iter().find(matches).unwrap_or(&HERMES)
    }

    /// Every text that marks reasoning or content.
    pub fn prose_markers(&self) -> Vec<&'static str> {
        let channels: &[&str] = if self.has_channels { &[channel::JSON_BODY] } else { &[] };
        [&self.thinking, self.content_wrappers, channels].concat()
    }

    /// The markers that follow a call's last argument, in their order, with the one that closes a list of calls.
    pub fn call_closers(&self) -> impl Iterator<Item = &'static str> {
        let own = self.call.iter().filter_map(|element| match element {
            Element::TaggedArguments(tags) => Some(tags.end),
            Closing(text) => Some(*text),
            _ => None,
        });
        own.chain(self.list_brackets.map(|[_, close]| close))
    }

    /// Every text that marks a part of a call.
    pub fn call_markers(&self) -> Vec<&'static str> {
        let mut markers = [self.openers, &self.list_brackets.unwrap_or_default()].concat();
        for element in self.call {
            match element {
                Text(text) | Closing(text) | Id(text, _) => markers.push(text),
                Element::TaggedArguments(tags) => {
                    markers.extend([tags.before_key, tags.before_value, tags.after_value, tags.end]);
                }
                GemmaArguments => markers.push(GEMMA_QUOTE),
                Name(_) | ChannelHeader | JsonArguments | JsonCall(_) => {}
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

    /// The shortest text that is detected as a template with this format and with reasoning.
    pub fn template(&self) -> String {
        [self.template_markers, &self.thinking].concat().join(" ")
    }
}
