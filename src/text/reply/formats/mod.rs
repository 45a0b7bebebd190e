//! How each model family writes its reasoning and its tool calls. The parser and the grammars both follow the table in
//! [`families`].

mod families;

use Element::{
    ChannelHeader, Closing, GemmaArguments, Id, JsonArguments, JsonCall, Name, NestedArguments,
    PythonArguments, Text,
};
use families::{FORMATS, HERMES};

use super::schema::Types;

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
    /// The arguments in parentheses, as Python's keyword arguments.
    PythonArguments,
    /// The arguments in MiniMax-M3's syntax, which [`nested`] describes, and the tag that ends the call.
    NestedArguments,
}

/// The tags around each argument, as in `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`. A string value is
/// written without quotes or escapes, and any other value as JSON.
#[derive(Debug)]
pub struct ArgumentTags {
    pub before_key: &'static str,
    pub before_value: &'static str,
    /// In a format whose tags say whether a value is a string, these replace `before_value` for the other types.
    pub before_json: &'static [(&'static str, Types)],
    pub after_value: &'static str,
    /// The tag that follows the last argument.
    pub end: &'static str,
    /// The markers of a CDATA section, in a format that puts some strings in one.
    pub verbatim: Option<[&'static str; 2]>,
    /// The control tokens that the tags are made of. One of them in a value is what is left of a damaged tag.
    pub reserved: &'static [&'static str],
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

/// The markers of MiniMax-M3's arguments. Each is an XML element that has its key for a name. An object holds an
/// element for each member, and an array an `<item>` for each item. Any other value is bare text, so only the tool's
/// schema gives its type.
pub mod nested {
    /// The token that comes before every tag, and tells it from the text of a value.
    pub const PREFIX: &str = "]<]minimax[>[";
    pub const ITEM: &str = "item";
    /// The names of the element of one call, and of the one around all calls.
    pub const CALL: &str = "invoke";
    pub const CALLS: &str = "tool_call";
    pub const END: &str = "]<]minimax[>[</invoke>";
}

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
    /// Whether the model can reason although its template lacks those markers, because it joins them from parts.
    pub always_has_reasoning: bool,
    /// Whether a reply without reasoning starts with the closing marker alone.
    pub closes_absent_reasoning: bool,
    /// The marker that must follow the reasoning, in a format that has one.
    pub after_reasoning: Option<&'static str>,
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
    /// Other syntaxes of calls that the model also knows. The parser reads them, but no grammar allows them.
    pub other_calls: &'static [Format],
    /// Markers around the content, such as Granite's `<response>`, which the parser drops.
    pub content_wrappers: &'static [&'static str],
    /// Whether the model writes whitespace after its content, which the parser drops.
    pub pads_content: bool,
    /// Whether this is gpt-oss's format, which [`channel`] describes.
    pub has_channels: bool,
    /// Whether the reasoning's markers mean the same in the middle of content, where the model sometimes writes them.
    pub has_reserved_markers: bool,
}

impl Format {
    /// The format in which a chat template writes replies, and in which its model will therefore write them. If the
    /// template has the markers of no other format, this is Hermes's.
    pub fn detect(template_source: &str) -> &'static Self {
        // A template may write a line break as itself, or as an escape in a string.
        let source = template_source.replace("\\n", "\n");
        let matches = |format: &&Self| format.template_markers.iter().all(|marker| source.contains(marker));
        FORMATS.iter().find(matches).unwrap_or(&HERMES)
    }

    /// Whether a token of this text may be a marker or a part of one, if it is in the text of a marker.
    pub fn is_tag(token: &[u8]) -> bool {
        // GigaChat has control tokens that end with newlines.
        let token = token.trim_ascii_end();
        // DeepSeek and MiniMax have tokens that are only a part of a tag.
        matches!(token, [b'<', _, .., b'>'] | [b'[', _, .., b']'])
            || ["｜DSML｜", nested::PREFIX].iter().any(|part| token == part.as_bytes())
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
            NestedArguments => Some(nested::END),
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
                NestedArguments => markers.push(nested::END),
                Name(_) | ChannelHeader | JsonArguments | JsonCall(_) | PythonArguments => {}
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
