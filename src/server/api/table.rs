//! The fields of OpenAI's, Anthropic's and llama-server's APIs that preheat lacks and that would change the result.
//!
//! `docs/api.md` has this table, beside those of the fields that work or are ignored, and `tests/clients/fields.py`
//! checks that the three cover the APIs. In the path of a field, `[]` stands for each item of a list.

use serde_json::Value;

use super::Fields;
use crate::server::failure::{Outcome, refuse};

/// The values of a refused field that ask for nothing, and so are accepted. Null always is.
#[derive(Clone, Copy)]
enum Neutral {
    Never,
    /// Each is JSON.
    OneOf(&'static [&'static str]),
    AtMost(f64),
    AtLeast(f64),
    Negative,
    KnownToolType,
}

use Neutral::{AtLeast, AtMost, KnownToolType, Negative, Never, OneOf};

const FALSE: Neutral = OneOf(&["false"]);
const EMPTY: Neutral = OneOf(&["\"\"", "[]"]);
const ZERO: Neutral = OneOf(&["0"]);
const ONE: Neutral = OneOf(&["1"]);

/// Each row has a remedy, and the fields that it is for.
const REFUSED: &[(&str, &[(&str, Neutral)])] = &[
    (
        "use temperature, min_p, top_n_sigma, XTC or DRY",
        &[
            ("mirostat mirostat_mode dynatemp_range top_a smoothing_factor", ZERO),
            ("tfs_z tfs", AtLeast(1.0)),
            ("adaptive_target", Negative),
            ("min_keep", AtMost(1.0)),
            ("guidance_scale", ONE),
        ],
    ),
    ("use n, and choose in the client", &[("best_of", ONE), ("use_beam_search", FALSE)]),
    (
        "use grammar, which applies from the start, or response_format with a JSON schema",
        &[
            ("grammar_triggers", EMPTY),
            ("grammar_lazy", FALSE),
            ("guided_json guided_regex guided_choice guided_grammar structured_outputs", Never),
        ],
    ),
    (
        "use stop, max_tokens and ignore_eos",
        &[
            ("min_tokens n_indent t_max_predict_ms", AtMost(0.0)),
            ("stop_token_ids", EMPTY),
            ("include_stop_str_in_output", FALSE),
            ("output_config.task_budget", Never),
        ],
    ),
    ("use logit_bias", &[("bad_words banned_strings", EMPTY)]),
    (
        "use logprobs, which are those before sampling, and echo for those of the prompt",
        &[("post_sampling_probs", FALSE), ("prompt_logprobs", Never)],
    ),
    ("write the model's own tokens for filling in into the prompt", &[("suffix", EMPTY)]),
    ("ask for it in the prompt", &[("verbosity", OneOf(&["\"medium\""]))]),
    (
        "only text is read and generated",
        &[
            ("modalities", OneOf(&["[\"text\"]", "[]"])),
            ("audio", Never),
            ("prompt.multimodal_data prompt[].multimodal_data", EMPTY),
        ],
    ),
    (
        "offer a function with a schema, and run it in the client",
        &[
            ("tools[].type", KnownToolType),
            ("tools[].custom tool_choice.custom web_search_options", Never),
            ("mcp_servers container", EMPTY),
        ],
    ),
    (
        "the server keeps no chat; send all that the model is to read",
        &[
            ("previous_response_id conversation prompt.id", Never),
            ("compaction thread.previous_message_id resumption.token truncate_prompt_tokens", Never),
        ],
    ),
    ("stream the answer, or wait for it", &[("background", FALSE)]),
    ("do it in the client", &[("moderation", Never), ("response_fields", EMPTY)]),
    ("merge it into the model first", &[("lora", EMPTY)]),
    ("start the server with --chat-template", &[("chat_template", Never)]),
    (
        "replies are always read in the format of the chat template; /v1/completions gives raw text",
        &[
            ("reasoning_format", OneOf(&["\"auto\"", "\"deepseek\""])),
            ("parse_tool_calls", OneOf(&["true"])),
            ("chat_format", ZERO),
            ("chat_parser generation_prompt preserved_tokens", EMPTY),
            ("reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags", EMPTY),
        ],
    ),
];

/// Anthropic's tool search finds the tools that are not shown yet. It is not needed, since with it all are shown.
pub fn is_tool_search(kind: &str) -> bool {
    kind.starts_with("tool_search_tool_")
}

impl Neutral {
    fn includes(self, value: &Value) -> bool {
        let number = value.as_f64();
        let equals = |json: &&str| match number {
            Some(number) => json.parse() == Ok(number),
            None => serde_json::from_str::<Value>(json).is_ok_and(|neutral| neutral == *value),
        };
        match self {
            _ if value.is_null() => true,
            Never => false,
            OneOf(values) => values.iter().any(equals),
            AtMost(limit) => number.is_some_and(|number| number <= limit),
            AtLeast(limit) => number.is_some_and(|number| number >= limit),
            Negative => number.is_some_and(|number| number < 0.0),
            KnownToolType => value
                .as_str()
                .is_some_and(|kind| matches!(kind, "function" | "custom") || is_tool_search(kind)),
        }
    }
}

/// The first value at `path` that is not neutral.
fn find<'a>(fields: &'a Fields, path: &str, neutral: Neutral) -> Option<&'a Value> {
    fn within<'a>(value: &'a Value, path: &str, neutral: Neutral) -> Option<&'a Value> {
        if let Some(rest) = path.strip_prefix("[]") {
            return value.as_array()?.iter().find_map(|item| within(item, rest, neutral));
        }
        let Some(path) = path.strip_prefix('.') else { return (!neutral.includes(value)).then_some(value) };
        let (key, rest) = split_key(path);
        within(value.get(key)?, rest, neutral)
    }
    let (key, rest) = split_key(path);
    within(fields.peek(key)?, rest, neutral)
}

fn split_key(path: &str) -> (&str, &str) {
    path.split_at(path.find(['.', '[']).unwrap_or(path.len()))
}

/// Refuses a request that has any of the [`REFUSED`] fields, and names them all in one message.
pub fn check(fields: &Fields) -> Outcome<()> {
    let mut refusals = Vec::new();
    for (remedy, rows) in REFUSED {
        let mut names = Vec::new();
        for &(paths, neutral) in *rows {
            for path in paths.split(' ') {
                match find(fields, path, neutral) {
                    // The value tells which item of the list it is.
                    Some(Value::String(text)) if path.contains("[]") => {
                        names.push(format!("`{path}` {text:?}"))
                    }
                    Some(_) => names.push(format!("`{path}`")),
                    None => {}
                }
            }
        }
        if !names.is_empty() {
            refusals.push(format!("{} ({remedy})", names.join(", ")));
        }
    }
    if !refusals.is_empty() {
        refuse!("these fields are not supported: {}", refusals.join("; "));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quoted<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
        words.into_iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn the_manual_lists_the_refused_fields() {
        let mut table = String::from("| Refused | Unless it is | Remedy |\n|---|---|---|\n");
        for (remedy, rows) in REFUSED {
            for (index, &(paths, neutral)) in rows.iter().enumerate() {
                let neutral = match neutral {
                    Never => "null".into(),
                    OneOf(values) => quoted(values.iter().copied()),
                    AtMost(limit) => format!("{limit} or less"),
                    AtLeast(limit) => format!("{limit} or more"),
                    Negative => "negative".into(),
                    KnownToolType => "a function, Anthropic's `custom`, or its tool search".into(),
                };
                let remedy = if index == 0 { remedy } else { "the same" };
                table += &format!("| {} | {neutral} | {remedy} |\n", quoted(paths.split(' ')));
            }
        }
        let manual = include_str!("../../../docs/api.md");
        assert!(manual.contains(&format!("\n{table}\n")), "docs/api.md must have this table:\n{table}");
    }
}
