//! Reads the fields of a JSON object in a request, so that every error names the field that it is about.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::server::failure::{Failure, Outcome, refuse};

const OTHER_SAMPLER: &str = "use temperature, top_k, top_p, min_p and the penalties";

/// The fields that preheat lacks and that would change the result. Each entry has their names, the values that are
/// harmless, and the remedy. Any other unknown field is ignored.
const UNSUPPORTED: &[(&str, &[&str], &str)] = &[
    ("n n_cmpl best_of", &["1"], "send a request for each answer"),
    ("echo", &["false"], "put the prompt before the answer yourself"),
    ("suffix", &["\"\""], "write the model's own tokens for filling in into the prompt"),
    ("functions function_call", &["[]"], "use tools and tool_choice"),
    ("grammar", &["\"\""], "use response_format with a JSON schema"),
    ("guided_json guided_regex guided_choice guided_grammar structured_outputs", &[], "use response_format"),
    ("modalities", &["[\"text\"]"], "only text is generated"),
    ("audio", &[], "only text is generated"),
    ("web_search_options mcp_servers container", &["[]"], "offer a tool, and run it in the client"),
    ("lora", &["[]"], "merge it into the model first"),
    ("chat_template", &[], "start the server with --chat-template"),
    ("min_tokens", &["0"], "use ignore_eos"),
    ("n_probs", &["0"], "use logprobs"),
    ("post_sampling_probs", &["false"], "logprobs are those before sampling"),
    ("stop_token_ids", &["[]"], "use stop"),
    ("mirostat dry_multiplier xtc_probability dynatemp_range top_a", &["0", "0.0"], OTHER_SAMPLER),
    ("typical_p tfs_z", &["1", "1.0"], OTHER_SAMPLER),
    ("top_n_sigma", &["-1", "-1.0", "0", "0.0"], OTHER_SAMPLER),
    ("samplers", &[], OTHER_SAMPLER),
];

pub struct Fields {
    /// Where the object is in the request, as in `messages[2].`.
    path: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Outcome<Self> {
        match serde_json::from_slice(body) {
            Ok(Value::Object(map)) => Ok(Self { path: String::new(), map }),
            Ok(_) => refuse!("the body must be a JSON object"),
            Err(cause) => refuse!("the body is not JSON: {cause}"),
        }
    }

    /// The full name of a field.
    pub fn name(&self, key: &str) -> String {
        format!("`{}{key}`", self.path)
    }

    /// Looks at a field without taking it. A null counts as absent.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Outcome<Option<T>> {
        let value = self.map.get_mut(key).map(Value::take).unwrap_or_default();
        serde_json::from_value(value)
            .map_err(|cause| Failure::bad_request(format!("{} is wrong: {cause}", self.name(key))))
    }

    /// Takes the first field that is present, of several names for the same thing.
    pub fn take_any<T: DeserializeOwned>(&mut self, keys: &[&str]) -> Outcome<Option<T>> {
        for key in keys {
            if let Some(value) = self.take(key)? {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Outcome<T> {
        self.take(key)?.ok_or_else(|| Failure::bad_request(format!("{} is missing", self.name(key))))
    }

    /// An inner object, which is empty if it is not given.
    pub fn object(&mut self, key: &str) -> Outcome<Self> {
        Ok(Self { map: self.take(key)?.unwrap_or_default(), path: format!("{}{key}.", self.path) })
    }

    /// The objects of a list.
    pub fn objects(&mut self, key: &str) -> Outcome<Vec<Self>> {
        let maps: Vec<Map<_, _>> = self.take(key)?.unwrap_or_default();
        let at = |(index, map)| Self { path: format!("{}{key}[{index}].", self.path), map };
        Ok(maps.into_iter().enumerate().map(at).collect())
    }

    /// Takes a list of content parts. A plain string counts as one part of the type `text`.
    pub fn parts(&mut self, key: &str) -> Outcome<Vec<Self>> {
        if let Some(text @ Value::String(_)) = self.map.get_mut(key) {
            let mut part = serde_json::json!([{ "type": "text" }]);
            part[0]["text"] = text.take();
            *text = part;
        }
        self.objects(key)
    }

    /// The text of this object, which is a content part.
    pub fn part_text(mut self) -> Outcome<String> {
        match &*self.require::<String>("type")? {
            kind @ ("text" | "refusal") => self.require(kind),
            other => refuse!("{} is {other:?}, and only text is supported; leave it out", self.name("type")),
        }
    }

    /// Takes a string or a list of content parts, and joins their texts with line breaks.
    pub fn text(&mut self, key: &str) -> Outcome<String> {
        Ok(self.parts(key)?.into_iter().map(Self::part_text).collect::<Outcome<Vec<_>>>()?.join("\n"))
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.map.insert(key.into(), value.into());
    }

    pub fn into_value(self) -> Value {
        self.map.into()
    }

    /// Refuses the request if it has any [`UNSUPPORTED`] fields, and names them all in one message.
    pub fn check_supported(&self) -> Outcome<()> {
        let mut refused = Vec::new();
        for (keys, harmless, remedy) in UNSUPPORTED {
            let matters =
                |key: &&str| self.peek(key).is_some_and(|value| !harmless.contains(&&*value.to_string()));
            refused.extend(keys.split(' ').filter(matters).map(|key| format!("`{key}` ({remedy})")));
        }
        if !refused.is_empty() {
            refuse!("these fields are not supported: {}", refused.join("; "));
        }
        Ok(())
    }
}
