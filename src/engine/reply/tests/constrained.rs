//! Schemas and required calls.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// Every value that fits is short, so that a random model ends.
pub fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 4},
            "count": {"type": "integer", "minimum": 1, "maximum": 20},
            "unit": {"enum": ["1", "10", "a b"]},
            "spot": {"anyOf": [{"$ref": "#/$defs/spot"}, {"type": "null"}]},
            "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        },
        "required": ["name", "count"],
        "additionalProperties": false,
        "$defs": {"spot": {
            "type": "object",
            "properties": {"x": {"const": 2}},
            "required": ["x"],
            "additionalProperties": false,
        }},
    })
}

pub fn fits(value: &Value) -> bool {
    let member_fits = |(key, value): (&String, &Value)| match &key[..] {
        "name" => value.as_str().is_some_and(|name| name.chars().count() <= 4),
        "count" => value.as_u64().is_some_and(|count| (1..=20).contains(&count)),
        "unit" => ["1", "10", "a b"].iter().any(|unit| value == unit),
        "spot" => value.is_null() || *value == json!({"x": 2}),
        "flags" => value
            .as_array()
            .is_some_and(|all| (1..=3).contains(&all.len()) && all.iter().all(Value::is_boolean)),
        _ => false,
    };
    value["name"].is_string() && value["count"].is_u64() && value.as_object().unwrap().iter().all(member_fits)
}

pub fn tools() -> Vec<Value> {
    ["get", "get_all"].map(|name| json!({"function": {"name": name, "parameters": schema()}})).into()
}

pub fn at_random(replier: &Replier, options: ReplyOptions, seed: u64) -> Outcome {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let reply = replier.start(ReplyOptions { reasoning_budget: Some(5), ..options }, &[], "").unwrap();
    run(reply, |_| (0..replier.vocabulary).map(|_| random.random()).collect())
}

#[test]
fn a_random_model_makes_valid_calls_and_json_in_every_format() {
    for (format, has_tags) in Format::all().flat_map(|format| [(format, false), (format, true)]) {
        let replier = replier(format.name, has_tags);
        let mut kinds = [0, 0];
        for seed in 0..48 {
            let choices = [ToolChoice::Required, ToolChoice::Named("get".into()), ToolChoice::None];
            let tool_choice = choices.get(seed as usize % 6).cloned().unwrap_or_default();
            let options = ReplyOptions { tools: tools(), schema: Some(schema()), ..greedy() };
            let found =
                at_random(&replier, ReplyOptions { tool_choice: tool_choice.clone(), ..options }, seed);
            let is_call = found.finish == Some(Finish::ToolCalls);
            let is_valid = if is_call {
                found.content.is_empty() && found.arguments.iter().all(fits)
            } else {
                found.finish == Some(Finish::End)
                    && serde_json::from_str(&found.content).is_ok_and(|json| fits(&json))
            };
            let is_as_chosen = match tool_choice {
                ToolChoice::Required => {
                    is_call && found.names.iter().all(|name| name == "get" || name == "get_all")
                }
                ToolChoice::Named(name) => found.names == [name],
                ToolChoice::None => !is_call,
                ToolChoice::Auto => {
                    kinds[usize::from(is_call)] += 1;
                    true
                }
            };
            assert!(is_valid && is_as_chosen, "{}, seed {seed}: {found:?}", format.name);
        }
        // Llama's call starts as this content does, and no random model spells a tool's name.
        assert!(!kinds.contains(&0) || format.name == "Llama 3", "{}: {kinds:?}", format.name);
    }
}

#[test]
fn content_and_a_call_may_start_alike() {
    let replier = replier("Llama 3", false);
    let options = ReplyOptions { tools: tools(), schema: Some(schema()), ..greedy() };
    let content = r#"{"name": "get", "count": 1}"#;
    assert_eq!(replier.say(options.clone(), content).content, content);
    assert_eq!(
        replier.say(options, &format!(r#"{{"name": "get", "parameters": {content}}}"#)).names,
        ["get"]
    );
}

#[test]
fn a_required_call_may_be_written_as_the_template_writes_it() {
    let recorded = recorded();
    // In their history these put the recipient first and an id last, which the grammars leave out.
    let is_comparable = |format: &str| !["gpt-oss", "Mistral list"].contains(&format);
    for sample in
        recorded.samples.iter().filter(|sample| sample.arguments.len() == 2 || sample.format == "Llama 3")
    {
        if sample.arguments.is_empty() || !is_comparable(&sample.format) {
            continue;
        }
        // A constrained reply has no prose, a raw value cannot hold its closing tag, and JSON is not Python.
        let text = sample.text.replace(&format!("\n{}\n", sample.content), "\n").replace(&sample.content, "");
        let text = text.replace("</parameter> </arg_value> ", "").replace("True", "true");
        let text = text.replace("\n\n\n<tool_call>", "\n\n<tool_call>");
        let text = text.strip_prefix("\n\n").unwrap_or(&text);
        for has_tags in [false, true] {
            let replier = replier(&sample.format, has_tags);
            let options = ReplyOptions { tools: vec![recorded.tool.clone()], ..greedy() };
            let script = replier.ids(text);
            let free = replier.follow(options.clone(), &sample.prompt, &script);
            let required = ReplyOptions { tool_choice: ToolChoice::Required, ..options };
            let bound = replier.follow(required, &sample.prompt, &script);
            assert_eq!(bound.arguments.len(), sample.arguments.len(), "{}: {bound:?}", sample.template);
            assert_eq!(
                (bound.reasoning, bound.arguments),
                (free.reasoning, free.arguments),
                "{}",
                sample.template
            );
        }
    }
}

#[test]
fn a_marker_that_is_due_is_written_as_its_token() {
    let replier = replier("Granite 3", true);
    let options = ReplyOptions { tools: tools(), tool_choice: ToolChoice::Required, ..greedy() };
    let found = replier.follow(options, "</think>", &replier.ids("<"));
    assert_eq!(found.tokens[..1], replier.ids("<|tool_call|>"));
}

#[test]
fn open_schemas_allow_any_json_and_markers_in_it() {
    let (replier, text) = (replier("Granite 3.3", true), r#"{"a": ["</response><think>", 1.5], "b":{}}"#);
    for schema in [json!({}), json!(true), json!({"type": "object"})] {
        for is_chat in [true, false] {
            let options =
                ReplyOptions { schema: Some(schema.clone()), is_chat, ignore_eos: true, ..greedy() };
            let found = replier.say(options, text);
            assert_eq!((&*found.content, found.finish), (text, Some(Finish::End)));
        }
    }
    let number = replier.say(ReplyOptions { schema: Some(json!({})), ..greedy() }, "12");
    assert_eq!((&*number.content, number.finish), ("12", Some(Finish::End)));
}

#[test]
fn a_model_that_wants_only_whitespace_ends() {
    let replier = replier("Hermes", false);
    let schema = json!({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2});
    let options = ReplyOptions { schema: Some(schema), ..greedy() };
    assert_eq!(replier.follow(options, "</think>", &replier.ids(" ").repeat(99)).content, "[null, null]");
}

#[test]
fn tools_with_open_or_recursive_schemas_can_be_required() {
    let tree = json!({"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}});
    let recursive = json!({"properties": {"a": {"$ref": "#/$defs/tree"}, "b": {}}, "$defs": {"tree": tree}});
    for format in Format::all() {
        let replier = replier(format.name, true);
        for parameters in [json!(null), json!({}), json!({"type": "object"}), recursive.clone()] {
            let tools = vec![json!({"function": {"name": "f", "parameters": parameters}})];
            let options = ReplyOptions {
                tools,
                tool_choice: ToolChoice::Named("f".into()),
                most_tokens: 200,
                ..greedy()
            };
            // A random exponent is out of range.
            let logit_bias = ["e", "E"].map(|letter| (replier.ids(letter)[0], -5.0)).into();
            let found = at_random(&replier, ReplyOptions { logit_bias, ..options }, 1);
            let may_go_on = !parameters.is_null() && found.finish == Some(Finish::Length);
            assert!(found.names == ["f"] || may_go_on, "{}: {found:?}", format.name);
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_the_cause() {
    let replier = replier("Qwen XML", false);
    let deep = (0..200).fold(json!({}), |inner, _| json!({"type": "array", "items": inner}));
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "text"}), "text"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "#/$defs/absent"}), "not found"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"const": "a".repeat(1 << 20)}), "more than"),
        (deep, "recursion"),
        (json!([]), "must be an object"),
    ] {
        let message = replier.refusal(ReplyOptions { schema: Some(schema), ..greedy() });
        assert!(message.contains(cause) && message.len() < 500, "{message}");
    }
    for (tools, tool_choice, cause) in [
        (vec![], ToolChoice::Required, "no tools"),
        (tools(), ToolChoice::Named("put".into()), "put"),
        (vec![json!({})], ToolChoice::Auto, "no name"),
        (vec![json!({"function": {"name": "a>b"}})], ToolChoice::Required, "a>b"),
    ] {
        let message = replier.refusal(ReplyOptions { tools, tool_choice, ..greedy() });
        assert!(message.contains(cause), "{message}");
    }
}
