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

pub fn at_random(factory: &ReplyFactory, options: RequestOptions, seed: u64) -> Outcome {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let reply =
        factory.start(RequestOptions { reasoning_budget: Some(5), ..options }, &[], chat("")).unwrap();
    run(reply, |_| (0..factory.vocabulary).map(|_| random.random()).collect())
}

#[test]
fn a_random_model_makes_valid_calls_and_json_in_every_format() {
    for format in crate::needs::sample(Format::all()) {
        let factories = [false, true].map(|has_tags| factory(format.name, has_tags));
        let mut kinds = [0, 0];
        for seed in 0..24 {
            let factory = &factories[seed as usize / 12];
            let choices = [ToolChoice::Required, ToolChoice::Named("get".into()), ToolChoice::None];
            let tool_choice = choices.get(seed as usize % 6).cloned().unwrap_or_default();
            let options = RequestOptions { tools: tools(), schema: Some(schema()), ..greedy() };
            let found =
                at_random(factory, RequestOptions { tool_choice: tool_choice.clone(), ..options }, seed);
            let is_call = found.finish == Some(FinishReason::ToolCalls);
            let is_valid = if is_call {
                found.content.is_empty() && !found.arguments.is_empty() && found.arguments.iter().all(fits)
            } else {
                found.finish == Some(FinishReason::End)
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
        assert!(
            !kinds.contains(&0) || ["Llama 3", "Llama 4"].contains(&format.name),
            "{}: {kinds:?}",
            format.name
        );
    }
}

#[test]
fn unions_free_keys_and_constants_survive_the_formats_that_have_no_json() {
    let digit = json!({"type": "integer", "minimum": 0, "maximum": 9});
    let properties = json!({
        "union": {"type": ["string", "array"], "maxLength": 1, "items": digit, "minItems": 1, "maxItems": 1},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1,
            "propertyNames": {"maxLength": 3}},
        "set": {"type": "array", "items": {"enum": ["1", "2"]}, "uniqueItems": true, "minItems": 2},
        "constant": {"const": {"a": ["x", true]}},
        "quotes": {"type": "string", "pattern": "^['\"]{2}$"},
    });
    let required = Vec::from_iter(properties.as_object().unwrap().keys());
    let tool =
        json!({"function": {"name": "f", "parameters": {"properties": properties, "required": required}}});
    let fits = |value: &Value| {
        let (union, quotes) = (&value["union"], value["quotes"].as_str().unwrap_or_default());
        (union.as_str().is_some_and(|text| text.chars().count() <= 1) || union[0].is_u64())
            && value["map"].as_object().is_some_and(|map| map.values().all(Value::is_boolean))
            && [json!(["1", "2"]), json!(["2", "1"])].contains(&value["set"])
            && value["constant"] == properties["constant"]["const"]
            && (quotes.len(), quotes.trim_matches(['\'', '"'])) == (2, "")
    };
    for format in ["MiniMax-M3", "Kimi K3", "LFM2"] {
        let factory = factory(format, true);
        for seed in 0..6 {
            let tool_choice = ToolChoice::Named("f".into());
            let found = at_random(
                &factory,
                RequestOptions { tools: vec![tool.clone()], tool_choice, ..greedy() },
                seed,
            );
            assert!(found.arguments.first().is_some_and(fits), "{format}: {found:?}");
        }
    }
}

#[test]
fn a_strict_tool_is_enforced_from_where_the_model_begins_a_call() {
    let strict = json!({"function": {"name": "get", "parameters": schema(), "strict": true}});
    let options = |tools| RequestOptions { tools, parallel_tool_calls: false, ..greedy() };
    for format in crate::needs::sample(Format::all()) {
        let factory = factory(format.name, true);
        let required = RequestOptions { tool_choice: ToolChoice::Required, ..options(vec![strict.clone()]) };
        let call = at_random(&factory, required, 0);
        let pieces = call.tokens.iter().flat_map(|&token| factory.tokenizer.piece_with_special(token));
        let text = String::from_utf8_lossy(&pieces.copied().collect::<Vec<_>>()).into_owned();
        let name_end = text.find("get").unwrap() + "get".len();
        // The model names the tool, writes what the format has next, and then goes on at random.
        let arguments = text[name_end..].find("name").unwrap();
        let script = factory.ids(&text[..name_end + arguments]);
        for seed in 0..4 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let reply = factory.start(options(vec![strict.clone()]), &[], chat("")).unwrap();
            let found = run(reply, |tokens| match script.get(tokens.len()) {
                Some(token) => factory.wanting(Some(token)),
                None => (0..factory.vocabulary).map(|_| random.random()).collect(),
            });
            assert!(found.names == ["get"] && fits(&found.arguments[0]), "{}: {found:?}", format.name);
        }
        assert_eq!(factory.say(options(vec![strict.clone()]), "No call.").content, "No call.");
    }

    let loose = json!({"function": {"name": "put", "parameters": {"$ref": "#/nowhere"}}});
    let text = "Well.<tool_call>\n{\"name\": \"put\", \"arguments\": {\"any\": 1}}\n</tool_call>";
    let found = factory("Hermes", true).say(options(vec![strict, loose]), text);
    assert_eq!((&*found.content, found.arguments), ("Well.", vec![json!({"any": 1})]));
}

#[test]
fn content_and_a_call_may_start_alike() {
    let factory = factory("Llama 3", false);
    let options = RequestOptions { tools: tools(), schema: Some(schema()), ..greedy() };
    let content = r#"{"name": "get", "count": 1}"#;
    assert_eq!(factory.say(options.clone(), content).content, content);
    assert_eq!(
        factory.say(options, &format!(r#"{{"name": "get", "parameters": {content}}}"#)).names,
        ["get"]
    );
}

#[test]
fn a_required_call_may_be_written_as_the_template_writes_it() {
    let recorded = recorded();
    // In their history these put the recipient first, an id last, or Python's lists, which the grammars leave out.
    let is_comparable = |format: &str| !["gpt-oss", "Mistral list", "MiniCPM5"].contains(&format);
    let mut compared = 0;
    for sample in
        recorded.samples.iter().filter(|sample| sample.arguments.len() == 2 || sample.format == "Llama 3")
    {
        if sample.arguments.is_empty() || !is_comparable(&sample.format) {
            continue;
        }
        // A constrained reply has no prose, a raw value cannot hold its closing tag, and JSON is not Python.
        let text = sample.text.replace(&format!("\n{}\n", sample.content), "\n").replace(&sample.content, "");
        let text = text.replace("</parameter> </arg_value> ", "").replace("<response>\n</response>\n", "");
        let text = text.replace("<|python_start|><|python_end|>", "");
        let text = if sample.format == "LFM2" { text } else { text.replace("True", "true") };
        let text = text.replace("\n\n\n<tool_call>", "\n\n<tool_call>");
        let text = text.strip_prefix("\n\n").unwrap_or(&text);
        for has_tags in [false, true] {
            let factory = factory(&sample.format, has_tags);
            let options = RequestOptions { tools: vec![recorded.tool.clone()], ..greedy() };
            let script = factory.ids(text);
            let free = factory.follow(options.clone(), &sample.prompt, &script);
            let required = RequestOptions { tool_choice: ToolChoice::Required, ..options };
            let bound = factory.follow(required, &sample.prompt, &script);
            assert_eq!(bound.arguments.len(), sample.arguments.len(), "{}: {bound:?}", sample.template);
            assert_eq!(
                (bound.reasoning, bound.arguments),
                (free.reasoning, free.arguments),
                "{}",
                sample.template
            );
            compared += 1;
        }
    }
    assert!(compared > 10, "{compared}");
}

#[test]
fn a_marker_that_is_due_is_written_as_its_token() {
    let factory = factory("Granite 3", true);
    let options = RequestOptions { tools: tools(), tool_choice: ToolChoice::Required, ..greedy() };
    let found = factory.follow(options, "</think>", &factory.ids("<"));
    assert_eq!(found.tokens[..1], factory.ids("<|tool_call|>"));
}

#[test]
fn open_schemas_allow_any_json_and_markers_in_it() {
    let factory = factory("Granite 3.3", true);
    let text = r#"{"a": ["</response><think>", 1.5], "b":{}}"#;
    for schema in [json!({}), json!(true), json!({"type": "object"})] {
        for chat_text in [Some(""), None] {
            let options = RequestOptions { schema: Some(schema.clone()), ignore_eos: true, ..greedy() };
            let found = factory.follow_prompt(options, chat_text, &factory.ids(text));
            assert_eq!((&*found.content, found.finish), (text, Some(FinishReason::End)));
        }
    }
    let number = factory.say(RequestOptions { schema: Some(json!({})), ..greedy() }, "12");
    assert_eq!((&*number.content, number.finish), ("12", Some(FinishReason::End)));
}

#[test]
fn a_model_that_wants_only_whitespace_ends() {
    let factory = factory("Hermes", false);
    let schema = json!({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2});
    let options = RequestOptions { schema: Some(schema), ..greedy() };
    assert_eq!(factory.follow(options, "</think>", &factory.ids(" ").repeat(99)).content, "[null, null]");
}

#[test]
fn tools_with_open_or_recursive_schemas_can_be_required() {
    let tree = json!({"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}});
    let recursive = json!({"properties": {"a": {"$ref": "#/$defs/tree"}, "b": {}}, "$defs": {"tree": tree}});
    for format in Format::all() {
        let factory = factory(format.name, true);
        for parameters in [json!(null), json!({}), json!({"type": "object"}), recursive.clone()] {
            let tools = vec![json!({"function": {"name": "f", "parameters": parameters}})];
            let options = RequestOptions {
                tools,
                tool_choice: ToolChoice::Named("f".into()),
                max_tokens: 200,
                ..greedy()
            };
            let found = at_random(&factory, options, 1);
            let may_go_on = !parameters.is_null() && found.finish == Some(FinishReason::Length);
            assert!(found.names == ["f"] || may_go_on, "{}: {found:?}", format.name);
        }
    }
}

#[test]
fn impossible_requests_are_refused_with_the_cause() {
    let factory = factory("Qwen XML", false);
    let deep = (0..200).fold(json!({}), |inner, _| json!({"type": "array", "items": inner}));
    for (schema, cause) in [
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "no value fits"),
        (json!({"$ref": "#"}), "no value fits"),
        (json!({"const": "a".repeat(1 << 20)}), "more than 20"),
        (deep, "128 levels"),
        (json!([]), "must be an object"),
    ] {
        let message = factory.refusal(RequestOptions { schema: Some(schema), ..greedy() });
        assert!(message.contains(cause) && message.len() < 500, "{message}");
    }
    for (tools, tool_choice, cause) in [
        (vec![], ToolChoice::Required, "no tools"),
        (tools(), ToolChoice::Named("put".into()), "put"),
        (vec![json!({})], ToolChoice::Auto, "no name"),
        (vec![json!({"function": {"name": "a>b"}})], ToolChoice::Required, "a>b"),
    ] {
        let message = factory.refusal(RequestOptions { tools, tool_choice, ..greedy() });
        assert!(message.contains(cause), "{message}");
    }
}
