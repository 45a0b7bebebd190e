//! The histories that clients send. Every template must take each of them, and show all of its text.

use std::path::PathBuf;

use regex_automata::meta::Regex;

use super::*;
use crate::text::reply::Format;

pub fn turn(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

fn call(id: &str, name: &str, arguments: &str) -> Json {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// A chat with a message for each letter. Each text in it has a word of its own, such as `w3x`, numbered in order.
///
/// - `S`, `D`, `U` and `A` are the system, the developer, the user and the assistant; in lower case they are empty.
/// - `C` is a call with reasoning, `P` the same with content, and `T` two calls with content.
/// - `B` is a call that was cut short, `L` one with a list for arguments, and `N` one with no arguments.
/// - `R` answers the next open call, or none if there is none, and `r` does so with no text.
pub fn history(letters: &str) -> Vec<Json> {
    let mut count = 0;
    let mut word = || {
        count += 1;
        format!("w{count}x")
    };
    let mut open_calls = std::collections::VecDeque::new();
    let mut messages = Vec::new();
    for (index, letter) in letters.chars().enumerate() {
        let text = if "SDUAPTR".contains(letter) { format!("Say \"{}\".", word()) } else { String::new() };
        let arguments = match letter {
            'C' | 'P' => vec![json!({"plant": word(), "items": [1], "get": null}).to_string()],
            'T' => vec![json!({"plant": word()}).to_string(), json!({"plant": word()}).to_string()],
            'B' => vec![format!("{{\"plant\": \"{}", word())],
            'L' => vec![json!([word()]).to_string()],
            'N' => vec![String::new()],
            _ => Vec::new(),
        };
        messages.push(match letter.to_ascii_uppercase() {
            'S' => turn("system", &text),
            'D' => turn("developer", &text),
            'U' => turn("user", &text),
            'A' => turn("assistant", &text),
            'R' => json!({"role": "tool", "tool_call_id": open_calls.pop_front(), "content": text}),
            _ => {
                open_calls = (0..arguments.len()).map(|number| format!("call_{index}_{number}")).collect();
                let calls: Vec<Json> =
                    open_calls.iter().zip(&arguments).map(|(id, it)| call(id, "water", it)).collect();
                json!({"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": calls})
            }
        });
    }
    messages
}

/// A plain chat, a tool round trip, a system message in mid-chat and two user turns in a row come first.
#[rustfmt::skip]
const HISTORIES: [&str; 45] = [
    "SUAU", "SUCRAU", "SUASU", "SUU", "U", "SUCR", "SUCRCR", "SSU", "SDU", "DU", "SUS", "SUADU", "SUSAUS",
    "SUCRS", "SUCRSU", "SUCRSCRS", "SUCSR", "SUCRU", "SUAAU", "SUAPR", "AU", "SAU", "S", "SCR", "R", "UR",
    "UAR", "UCRR", "UC", "UCU", "UCAU", "UTR", "UTRR", "UTRRAU", "UPR", "UPRPRAU", "UBR", "ULR", "UNR", "UaU",
    "suAU", "UCr", "UAsU", "UCUR", "SNRU",
];

/// Parameters as agents and MCP servers declare them. The word in each must reach the model.
pub fn schemas() -> Vec<Json> {
    let properties = [
        json!({"type": "integer", "enum": [1, 2], "default": 1}),
        json!({"type": "string", "enum": ["a", null], "default": null, "description": null}),
        json!({"oneOf": [{"type": "string"}, {"type": "boolean"}], "default": false}),
        json!({"description": "Of any type"}),
        json!({"type": ["string", "null"]}),
        json!({"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}], "default": null}),
        json!({"$ref": "#/$defs/Place"}),
        json!({"type": "object"}),
        json!({"type": "object", "additionalProperties": true, "required": true, "properties": {"a": true}}),
        json!({"type": "object", "properties": {"items": {"type": "array"}, "get": {}, "keys": false}}),
        json!({"type": "array", "items": true}),
        json!({"type": "array", "items": [{"type": "number"}, {"const": 1}]}),
        json!(true),
    ];
    let defs = json!({"Place": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Place"}}}});
    let with_property = |property| json!({"type": "object", "properties": {"w0x": property}, "$defs": defs});
    let mut schemas = properties.map(with_property).to_vec();
    let described = json!({"type": "string", "description": "w0x"});
    schemas.extend(
        ["description", "type", "items"]
            .map(|name| json!({"type": "object", "properties": {name: described}})),
    );
    schemas.extend([json!({"type": "object"}), json!({}), json!(null)]);
    schemas
}

pub fn tool(parameters: Json) -> Json {
    json!({"type": "function", "function": {"name": "water", "description": "Waters w00x", "parameters": parameters}})
}

pub fn tools() -> [Json; 1] {
    [tool(json!({"type": "object", "properties": {"plant": {"type": "string", "description": "Which"}}}))]
}

pub fn text_of(
    template: &ChatTemplate,
    messages: &[Json],
    tools: &[Json],
    variables: Json,
) -> Result<String> {
    template.render_chat(&Chat { messages, tools, variables: variables.as_object().unwrap() }, true)
}

pub fn prefilled(
    template: &ChatTemplate,
    letters: &str,
    mut prefill: Json,
    variables: Json,
) -> Result<String> {
    prefill["role"] = "assistant".into();
    let messages = [history(letters), vec![prefill]].concat();
    let chat = Chat { messages: &messages, tools: &[], variables: variables.as_object().unwrap() };
    let (text, start) = template.render_prefill(&chat)?;
    assert!(
        !text[..start].contains("Let me")
            && !text[..start].contains("It is")
            && !text[start..].contains("w2x")
    );
    Ok(text)
}

/// All that is wrong with a template's prompts for the histories, the schemas and the prefills.
fn faults(template: &ChatTemplate) -> Vec<String> {
    let words = Regex::new(r"w\d+x").unwrap();
    let words_in =
        |text: &str| -> Vec<String> { words.find_iter(text).map(|it| text[it.range()].into()).collect() };
    let mut faults = Vec::new();
    let mut check = |case: String, given: Json, text: Result<String>| match text {
        Err(error) => faults.push(format!("{case}: {error}")),
        Ok(text) => {
            let lost = words_in(&given.to_string()).into_iter().filter(|word| !text.contains(word));
            faults.extend(lost.map(|word| format!("{case}: {word} is lost")));
        }
    };
    for letters in HISTORIES {
        for tools in [&tools()[..], &[]] {
            let messages = history(letters);
            let text = text_of(template, &messages, tools, json!({}));
            check(format!("{letters} with {} tools", tools.len()), json!([messages, tools]), text);
        }
    }
    for schema in schemas() {
        let tools = [tool(schema.clone())];
        check(schema.to_string(), json!(tools), text_of(template, &history("U"), &tools, json!({})));
    }
    for effort in ["none", "minimal", "high", "max", "other"] {
        let text = text_of(template, &history("U"), &[], json!({"reasoning_effort": effort}));
        check(format!("the effort {effort}"), json!("w1x"), text);
    }

    // A later system message stays in its place. It changes the text before it no more than a user message does.
    for letters in ["SUASU", "SUADU", "SUAUS", "SUCRS", "SUCRAUSU"] {
        let place = letters.rfind(['S', 'D']).unwrap();
        let text =
            |letters: &str| text_of(template, &history(letters), &tools(), json!({})).unwrap_or_default();
        let earlier = words_in(&json!(history(&letters[..place])).to_string()).pop().unwrap();
        let prefix = |text: &str| text.split_once(&earlier).map(|(prefix, _)| prefix.to_owned());
        let wanted =
            [&letters[..place], &format!("{}U", &letters[..place])].map(|letters| prefix(&text(letters)));
        if !wanted.contains(&prefix(&text(letters))) {
            faults.push(format!("{letters}: the prefix changes"));
        }
    }
    faults.extend(prefill_faults(template));
    faults
}

fn prefill_faults(template: &ChatTemplate) -> Vec<String> {
    let format = Format::detect(template.source());
    let [open, close] = format.thinking;
    let end = format.end_of_thinking(false);
    // Each case has the prefill, the text that the prompt ends with, and whether that text is reasoning.
    let cases = [
        (json!({"content": "It is \n"}), "It is \n", false),
        (json!({"content": "", "reasoning_content": "Let me "}), "Let me ", true),
        (json!({"content": "It is ", "reasoning_content": "Let me"}), "It is ", false),
        (json!({"content": format!("{open}\nLet me ")}), "Let me ", true),
        (json!({"content": format!("{open}\nLet me{end}It is ")}), "It is ", false),
    ];
    let mut faults = Vec::new();
    for (prefill, ending, is_reasoning) in cases {
        for (letters, thinks) in [("SU", true), ("SU", false), ("SUCR", true), ("SUA", true)] {
            let text = prefilled(template, letters, prefill.clone(), json!({"enable_thinking": thinks}));
            let text = text.unwrap_or_else(|error| error.to_string());
            let last_word = if letters == "SUCR" { "w4x" } else { "w2x" };
            let turn = text.rsplit_once(last_word).map_or("", |(_, turn)| turn);
            let has_reasoning = prefill.to_string().contains("Let me");
            let follows_opener =
                turn.split_once("Let me").is_some_and(|(before, _)| before.trim_end().ends_with(open));
            let is_right = text.contains("w1x")
                && turn.ends_with(ending)
                && (turn.rfind(open) > turn.rfind(close)) == is_reasoning
                && follows_opener == has_reasoning
                && (letters == "SUA" || turn.matches(open).count() <= 1);
            if !is_right {
                faults.push(format!("{letters} and {prefill}, thinking {thinks}: {turn:?}"));
            }
        }
    }
    faults
}

fn files_in(folder: &Path) -> Vec<(String, String)> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<PathBuf> =
        paths.filter(|path| path.extension().is_some_and(|it| it == "jinja")).collect();
    paths.sort();
    paths.iter().map(|path| (path.display().to_string(), std::fs::read_to_string(path).unwrap())).collect()
}

/// Each template is given as a name and a source.
fn assert_no_faults(templates: Vec<(String, String)>) {
    let tokenizer = tokenizer();
    let mut faulty = 0;
    for (name, source) in &templates {
        let faults = match ChatTemplate::from_source(source, &tokenizer) {
            Ok(template) => faults(&template),
            Err(error) => vec![error.to_string()],
        };
        faults.iter().for_each(|fault| println!("{name}: {fault}"));
        faulty += usize::from(!faults.is_empty());
    }
    println!("{} templates, of which {faulty} have faults", templates.len());
    assert!(faulty == 0 && templates.len() > 10);
}

#[test]
fn small_templates_lose_no_text() {
    assert_no_faults(files_in(&recorded::path("templates")));
}

#[test]
fn built_in_templates_lose_no_text() {
    let families = builtin::FAMILIES.map(|(family, _, source)| (family.to_owned(), source.to_owned()));
    assert_no_faults(
        builtin::names().map(|name| (name.into(), builtin::source(name).unwrap())).chain(families).collect(),
    );
}

#[test]
#[ignore = "needs LLAMA_CPP_MODELS, the models folder of llama.cpp's source"]
fn real_templates_lose_no_text() {
    // Those for speech and for translation take no chats, and K2 Horizon's needs reasoning in every past reply.
    let is_for_chats =
        |name: &str| !["-tts", "translategemma", "K2-Horizon"].iter().any(|part| name.contains(part));
    assert_no_faults(
        files_in(&real_templates()).into_iter().filter(|(name, _)| is_for_chats(name)).collect(),
    );
}

#[test]
#[ignore = "needs LLAMA_CPP_MODELS, the models folder of llama.cpp's source"]
fn real_templates_agree_with_those_built_in_for_their_families() {
    let files = ["google-gemma-4-31B-it", "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512"];
    for ((family, _, source), file) in builtin::FAMILIES.into_iter().zip(files) {
        let real = std::fs::read_to_string(real_templates().join(format!("{file}.jinja"))).unwrap();
        let templates =
            [source, &real].map(|source| ChatTemplate::from_source(source, &tokenizer()).unwrap());
        for (letters, thinks) in
            [("SU", false), ("SUAU", true), ("SUNrNr", true), ("SUNrAU", true), ("SUNr", false)]
        {
            // The maker's template for gpt-oss writes a result as JSON, which Harmony does not.
            let [ours, makers] = templates.each_ref().map(|template| {
                let text = text_of(template, &history(letters), &tools(), json!({"enable_thinking": thinks}));
                text.unwrap().replace("<|message|>\"\"", "<|message|>")
            });
            assert_eq!(ours, makers, "{family}, {letters}");
        }
    }
}
