//! Turns the content parts of a message, OpenAI's and Anthropic's, into text.
//!
//! A client sends its whole history again with each turn, so refusing one part would end the chat for good. Whatever
//! text a part has is therefore used, and a note stands for what the model cannot read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::Fields;
use crate::server::failure::Outcome;

/// The fields in which the blocks of Anthropic's own tools, and unknown ones, have their text, in the order of reading.
const TEXT_FIELDS: [&str; 9] =
    ["title", "url", "source", "file_id", "error_code", "error_message", "text", "stdout", "stderr"];
/// The fields in which they have other blocks, or text.
const BLOCK_FIELDS: [&str; 3] = ["content", "tool_references", "lines"];

/// A tool call of an earlier turn, in OpenAI's shape.
pub fn tool_call(id: &str, name: &str, arguments: Value) -> Value {
    let mut call = json!({ "id": id, "type": "function", "function": { "name": name } });
    // The macro would copy them.
    call["function"]["arguments"] = arguments;
    call
}

/// What the parts of one message say.
#[derive(Default)]
pub struct Content {
    texts: Vec<String>,
    thoughts: Vec<String>,
    /// The names of the tools that it refers to, which Anthropic's API shows the model from then on.
    pub tool_references: Vec<String>,
}

impl Content {
    /// Takes a string or a list of parts.
    pub fn read(fields: &mut Fields, key: &str) -> Outcome<Self> {
        let mut content = Self::default();
        content.add_all(fields, key)?;
        Ok(content)
    }

    pub fn text(&self) -> String {
        self.texts.join("\n")
    }

    pub fn reasoning(&self) -> Option<String> {
        Some(self.thoughts.join("\n")).filter(|reasoning| !reasoning.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty() && self.thoughts.is_empty()
    }

    pub fn add_text(&mut self, text: impl Into<String>) {
        self.texts.push(text.into());
    }

    pub fn add_reasoning(&mut self, text: String) {
        self.thoughts.push(text);
    }

    /// A message in OpenAI's shape, with this content and these tool calls.
    pub fn into_message(self, role: &str, calls: Vec<Value>) -> Value {
        let mut message = json!({ "role": role, "content": self.text() });
        if let Some(reasoning) = self.reasoning() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    pub fn add_note(&mut self, what: &str) {
        self.add_text(format!("[{what} is left out here, since the model reads only text.]"));
    }

    pub fn add_all(&mut self, fields: &mut Fields, key: &str) -> Outcome<()> {
        fields.parts(key)?.into_iter().try_for_each(|part| self.add(part))
    }

    pub fn add(&mut self, mut part: Fields) -> Outcome<()> {
        let kind = part.take::<String>("type")?.unwrap_or_else(|| "text".into());
        match &*kind {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.add_text(part.require::<String>("text")?)
            }
            "refusal" => self.add_text(part.require::<String>("refusal")?),
            "thinking" | "reasoning" => {
                let key = if part.peek(&kind).is_some() { &kind } else { "text" };
                self.thoughts.push(Self::read(&mut part, key)?.text());
            }
            "redacted_thinking" => self.thoughts.push("[Encrypted reasoning is left out here.]".into()),
            "image" | "image_url" | "input_image" => self.add_note("An image"),
            "audio" | "audio_url" | "input_audio" => self.add_note("Audio"),
            "video" | "video_url" | "input_video" => self.add_note("A video"),
            "document" => self.add_document(part)?,
            "file" if part.peek("file").is_some() => self.add_file(part.object("file")?)?,
            "file" | "input_file" => self.add_file(part)?,
            "tool_reference" => {
                let name: String = part.take_any(&["tool_name", "name"])?.unwrap_or_default();
                self.add_text(format!("[The tool {name} can now be called.]"));
                self.tool_references.push(name);
            }
            "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                let name: String = part.take("name")?.unwrap_or_default();
                self.add_text(format!("[The tool {name} was called with {}.]", part.take_raw("input")));
            }
            // It only marks where another model took over.
            "fallback" => {}
            _ => self.add_other(&kind, part),
        }
        Ok(())
    }

    /// Anthropic's block.
    fn add_document(&mut self, mut document: Fields) -> Outcome<()> {
        for key in ["title", "context"] {
            self.texts.extend(document.take::<String>(key)?);
        }
        let mut source = document.object("source")?;
        let media_type: String = source.take("media_type")?.unwrap_or_default();
        match source.kind() {
            Some("text") => self.add_text(source.require::<String>("data")?),
            Some("content") => self.add_all(&mut source, "content")?,
            Some("base64") => self.add_base64(&media_type, &source.require::<String>("data")?),
            _ => {
                self.texts.extend(source.take::<String>("url")?);
                self.add_note("A document");
            }
        }
        Ok(())
    }

    /// OpenAI's part. Its data is base64, bare or in a `data:` URL.
    fn add_file(&mut self, mut file: Fields) -> Outcome<()> {
        self.texts.extend(file.take::<String>("filename")?);
        let data: String = file.take("file_data")?.unwrap_or_default();
        let (header, base64) =
            data.strip_prefix("data:").and_then(|url| url.split_once(',')).unwrap_or(("", &data));
        self.add_base64(header.split(';').next().unwrap_or_default(), base64);
        Ok(())
    }

    /// Clients give source code all kinds of media types, so a file counts as text if its bytes are. A PDF may be
    /// ASCII, and is no more readable for that.
    fn add_base64(&mut self, media_type: &str, base64: &str) {
        let bytes = STANDARD.decode(base64.replace(['\r', '\n'], "")).unwrap_or_default();
        let is_text = !(bytes.is_empty() || bytes.starts_with(b"%PDF-") || bytes.contains(&0));
        match String::from_utf8(bytes) {
            Ok(text) if is_text => self.add_text(text),
            Err(error) if is_text && media_type.starts_with("text/") => {
                self.add_text(String::from_utf8_lossy(error.as_bytes()));
            }
            _ if media_type.is_empty() => self.add_note("A file"),
            _ => self.add_note(&format!("A file of the type {media_type}")),
        }
    }

    /// A search result, the result of a tool that Anthropic's servers ran, or a block of an unknown type. Nothing is
    /// known of what such a block must have, so nothing in it is an error.
    fn add_other(&mut self, kind: &str, mut part: Fields) {
        let before = self.texts.len();
        for key in TEXT_FIELDS {
            if let Value::String(text) = part.take_raw(key)
                && !text.is_empty()
            {
                self.add_text(text);
            }
        }
        for key in BLOCK_FIELDS {
            _ = self.add_all(&mut part, key);
        }
        if self.texts.len() == before {
            self.add_note(&format!("A block of the type {kind}"));
        }
    }
}
