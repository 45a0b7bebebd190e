//! The format of each family.
//!
//! The texts here have the whitespace that the family's template writes. A grammar enforces exactly that whitespace,
//! while the parser accepts any.

use super::Element::{
    ChannelHeader, Closing, GemmaArguments, Id, JsonArguments, JsonCall, Name, NestedArguments,
    PythonArguments, Text,
};
use super::{ArgumentTags, Element, Format, channel, nested};
use crate::text::reply::schema::Types;

pub const HERMES: Format = Format {
    name: "Hermes",
    template_markers: &[],
    thinking: ["<think>", "</think>"],
    always_has_reasoning: false,
    closes_absent_reasoning: false,
    after_reasoning: None,
    openers: &["<tool_call>"],
    unmarked_starts: &[],
    list_brackets: None,
    separator: Some("\n"),
    call: &[Text("\n"), JsonCall("arguments"), Closing("\n</tool_call>")],
    other_calls: &[],
    content_wrappers: &[],
    pads_content: false,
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

const fn tags([before_key, before_value, after_value, end]: [&'static str; 4]) -> ArgumentTags {
    ArgumentTags {
        before_key,
        before_value,
        before_json: &[],
        after_value,
        end,
        verbatim: None,
        reserved: &[],
    }
}

const fn tagged(texts: [&'static str; 4]) -> Element {
    Element::TaggedArguments(tags(texts))
}

/// The markup of DeepSeek from V3.2 on, in which `｜DSML｜` is one token. The versions differ in what each tag's name
/// starts with, and in the name of the list of calls.
macro_rules! dsml {
    ($name:literal, $markers:expr, $start:literal, $list:literal) => {
        Format {
            name: $name,
            template_markers: $markers,
            openers: &[concat!("<", $start, $list, ">")],
            unmarked_starts: &[concat!("<", $start, "invoke")],
            list_brackets: Some(["", concat!("\n</", $start, $list, ">")]),
            separator: Some(""),
            call: &[
                Text(concat!("\n<", $start, "invoke name=\"")),
                Name('"'),
                Text("\">"),
                Element::TaggedArguments(ArgumentTags {
                    before_json: &[("\" string=\"false\">", Types::ALL.without(Types::STRING))],
                    ..tags([
                        concat!("\n<", $start, "parameter name=\""),
                        "\" string=\"true\">",
                        concat!("</", $start, "parameter>"),
                        concat!("\n</", $start, "invoke>"),
                    ])
                }),
            ],
            ..HERMES
        }
    };
}

/// The markup of Tencent's Hy3, whose release has a suffix on each tag's name and whose preview has none.
macro_rules! hy3 {
    ($name:literal, $markers:expr, $suffix:literal) => {
        Format {
            name: $name,
            template_markers: $markers,
            thinking: [concat!("<think", $suffix, ">"), concat!("</think", $suffix, ">")],
            always_has_reasoning: true,
            openers: &[concat!("<tool_calls", $suffix, ">")],
            unmarked_starts: &[concat!("<tool_call", $suffix, ">")],
            list_brackets: Some(["", concat!("\n</tool_calls", $suffix, ">")]),
            separator: Some(""),
            call: &[
                Text(concat!("\n<tool_call", $suffix, ">")),
                Name('<'),
                Text(concat!("<tool_sep", $suffix, ">")),
                tagged([
                    concat!("\n<arg_key", $suffix, ">"),
                    concat!("</arg_key", $suffix, ">\n<arg_value", $suffix, ">"),
                    concat!("</arg_value", $suffix, ">"),
                    concat!("\n</tool_call", $suffix, ">"),
                ]),
            ],
            ..HERMES
        }
    };
}

const GLM_4_5: Format = Format {
    name: "GLM 4.5",
    template_markers: &["</arg_key>\n<arg_value>"],
    call: &[Name('<'), tagged(["\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"])],
    ..HERMES
};

const KIMI_RESPONSE: &str = "<|open|>response<|sep|>";

/// Every tag of Kimi K3 is made of three control tokens and ordinary text.
const KIMI_K3: Format = Format {
    name: "Kimi K3",
    template_markers: &["<|open|>", "<|close|>", "<|end_of_msg|>"],
    thinking: ["<|open|>think<|sep|>", "<|close|>think<|sep|>"],
    always_has_reasoning: true,
    after_reasoning: Some(KIMI_RESPONSE),
    openers: &["<|close|>response<|sep|><|open|>tools<|sep|>", "<|open|>tools<|sep|>"],
    unmarked_starts: &["<|open|>call tool="],
    list_brackets: Some(["", "<|close|>tools<|sep|><|close|>message<|sep|>"]),
    separator: Some(""),
    call: &[
        Text("<|open|>call tool=\""),
        Name('"'),
        Id("\" index=\"", "\" index=\"[0-9]{1,4}"),
        Text("\"<|sep|>"),
        Element::TaggedArguments(ArgumentTags {
            before_json: &[
                ("\" type=\"number\"<|sep|>", Types::NUMBER),
                ("\" type=\"boolean\"<|sep|>", Types::BOOLEAN),
                ("\" type=\"null\"<|sep|>", Types::NULL),
                ("\" type=\"object\"<|sep|>", Types::OBJECT),
                ("\" type=\"array\"<|sep|>", Types::ARRAY),
            ],
            reserved: &["<|open|>", "<|close|>", "<|sep|>"],
            ..tags([
                "<|open|>argument key=\"",
                "\" type=\"string\"<|sep|>",
                "<|close|>argument<|sep|>",
                "<|close|>call<|sep|>",
            ])
        }),
    ],
    content_wrappers: &[
        KIMI_RESPONSE,
        "<|close|>response<|sep|>",
        "<|close|>tools<|sep|>",
        "<|close|>message<|sep|>",
    ],
    ..HERMES
};

/// A list of calls as Python writes them.
const PYTHON_LIST: Format = Format {
    openers: &[],
    unmarked_starts: &["["],
    list_brackets: Some(["[", "]"]),
    separator: Some(", "),
    call: &[Name('('), PythonArguments],
    ..HERMES
};

const JSON_LIST: Format = Format { unmarked_starts: &["[{"], call: &[JsonCall("parameters")], ..PYTHON_LIST };

const LLAMA_4: Format = Format {
    name: "Llama 4",
    template_markers: &["<|header_start|>"],
    openers: &[],
    unmarked_starts: &["{"],
    separator: Some(""),
    call: &[JsonCall("parameters")],
    content_wrappers: &["<|python_start|>", "<|python_end|>"],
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
    dsml!("DeepSeek V4.1", &["｜DSML｜", " calls>"], "｜DSML｜ ", "calls"),
    dsml!("DeepSeek V3.2", &["｜DSML｜", "function_calls"], "｜DSML｜", "function_calls"),
    dsml!("DeepSeek V4", &["｜DSML｜"], "｜DSML｜", "tool_calls"),
    KIMI_K3,
    hy3!("Hy3", &["<tool_sep", ":opensource"], ":opensource"),
    hy3!("Hy3 preview", &["<tool_sep", "<arg_key"], ""),
    Format {
        name: "MiniMax-M3",
        template_markers: &[nested::PREFIX],
        thinking: ["<mm:think>", "</mm:think>"],
        closes_absent_reasoning: true,
        openers: &["]<]minimax[>[<tool_call>"],
        unmarked_starts: &["]<]minimax[>[<invoke name="],
        list_brackets: Some(["", "\n]<]minimax[>[</tool_call>"]),
        separator: Some(""),
        call: &[Text("\n]<]minimax[>[<invoke name=\""), Name('"'), Text("\">"), NestedArguments],
        ..HERMES
    },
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
        name: "Laguna XS.2",
        template_markers: &["</assistant>", "</arg_key>\n<arg_value>"],
        pads_content: true,
        ..GLM_4_5
    },
    GLM_4_5,
    Format {
        name: "GLM 4.7",
        template_markers: &["<arg_key>"],
        separator: Some(""),
        call: &[Name('<'), tagged(["<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"])],
        ..HERMES
    },
    Format {
        name: "MiMo V2.6",
        template_markers: &["'<tool_call><function='", "<parameter="],
        unmarked_starts: &["<function="],
        separator: Some(""),
        call: &[Text("<function="), Name('>'), Text(">"),
            tagged(["<parameter=", ">", "</parameter>", "</function>"]), Closing("</tool_call>")],
        ..HERMES
    },
    Format {
        name: "MiMo V2",
        template_markers: &["<function=", "_1>value_1</parameter>"],
        unmarked_starts: &["<function="],
        call: &[Text("\n<function="), Name('>'), Text(">"),
            tagged(["\n<parameter=", ">", "</parameter>", "\n</function>"]), Closing("\n</tool_call>")],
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
            verbatim: Some(["<![CDATA[", "]]>"]), ..tags(["<param name=\"", "\">", "</param>", "</function>"])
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
    Format {
        name: "Llama 4 Python",
        template_markers: &["<|header_start|>", "[func_name1("],
        other_calls: &[LLAMA_4, JSON_LIST],
        content_wrappers: LLAMA_4.content_wrappers,
        ..PYTHON_LIST
    },
    Format { other_calls: &[PYTHON_LIST, JSON_LIST], ..LLAMA_4 },
    Format {
        name: "LFM2",
        template_markers: &["<|im_start|>", "List of tools: "],
        openers: &["<|tool_call_start|>"],
        list_brackets: Some(["[", "]<|tool_call_end|>"]),
        // The model writes JSON if the system message asks for that.
        other_calls: &[Format {
            unmarked_starts: &["<|tool_call_start|>[{"],
            list_brackets: Some(["<|tool_call_start|>[", "]<|tool_call_end|>"]),
            ..JSON_LIST
        }],
        ..PYTHON_LIST
    },
    Format {
        name: "ERNIE 4.5",
        template_markers: &["<response>", "<tool_output>"],
        content_wrappers: &["<response>\n", "<response>", "</response>"],
        pads_content: true,
        ..HERMES
    },
];
