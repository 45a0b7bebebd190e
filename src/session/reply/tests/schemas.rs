//! Which keywords of a schema are enforced, and what happens to the others.

use super::constrained::at_random;
use super::*;

fn strictly(schema: &Value) -> RequestOptions {
    RequestOptions { schema: Some(schema.clone()), is_schema_strict: true, ..greedy() }
}

/// Whether a model that wants to write `text` gets to.
fn allows(factory: &ReplyFactory, options: RequestOptions, text: &str) -> bool {
    let max_tokens = factory.ids(text).len() + 1;
    let found = factory.follow_prompt(RequestOptions { max_tokens, ..options }, None, &factory.ids(text));
    found.content == text && found.finish == Some(FinishReason::End)
}

#[test]
fn keywords_are_enforced() {
    let factory = factory("Hermes", false);
    let kind =
        |name| json!({"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]});
    let two = json!({"a": {"type": "integer"}, "b": {"type": "integer"}});
    // Each schema comes with texts that fit it, and then with texts that do not. They are separated by `;`.
    for (schema, fitting, others) in [
        (json!({"propertyNames": {"pattern": "^x"}}), r#"{"xa":1};{}"#, r#"{"a":1}"#),
        (json!({"propertyNames": {"enum": ["a"]}, "properties": two}), r#"{"a":1}"#, r#"{"b":1};{"c":1}"#),
        (json!({"patternProperties": {"^n": {"type": "null"}}}), r#"{"no":null, "a":1}"#, r#"{"no":1}"#),
        (
            json!({"patternProperties": {"a": {"minimum": 2}}, "properties": two}),
            r#"{"a":2,"b":1}"#,
            r#"{"a":1}"#,
        ),
        (
            json!({"properties": two, "additionalProperties": {"type": "null"}}),
            r#"{"a":1,"c":null}"#,
            r#"{"a":null};{"c":1}"#,
        ),
        (json!({"allOf": [{"properties": two}], "unevaluatedProperties": false}), r#"{"b":1}"#, r#"{"c":1}"#),
        (
            json!({"properties": two, "minProperties": 1, "maxProperties": 1}),
            r#"{"b":1};{"c":1}"#,
            r#"{};{"a":1,"b":1}"#,
        ),
        (
            json!({"properties": two, "dependentRequired": {"a": ["b"]}}),
            r#"{"a":1,"b":1};{"b":1}"#,
            r#"{"a":1}"#,
        ),
        (
            json!({"properties": two, "dependencies": {"a": {"required": ["b"]}}}),
            r#"{"a":1,"b":1}"#,
            r#"{"a":1}"#,
        ),
        (
            json!({"properties": two, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
            r#"{"a":1};{"b":1}"#,
            r#"{"a":1,"b":1};{}"#,
        ),
        (json!({"oneOf": [kind("x"), kind("y")]}), r#"{"kind":"y"}"#, r#"{"kind":"z"}"#),
        (
            json!({"if": kind("x"), "then": {"required": ["a"]}}),
            r#"{"kind":"x","a":1};{"kind":"y"};{}"#,
            r#"{"kind":"x"}"#,
        ),
        (json!({"not": {"enum": ["a", 2, null]}}), r#""ab";1;3;true"#, r#""a";2;2.0;null"#),
        (json!({"not": {"type": ["string", "integer"]}}), "1.5;[]", r#""a";1"#),
        (json!({"items": {"enum": [1, 2, 3]}, "uniqueItems": true}), "[3,1];[]", "[1,2,1]"),
        (json!({"items": [{"type": "null"}], "additionalItems": false}), "[null];[]", "[1];[null,1]"),
        (
            json!({"prefixItems": [{"type": "null"}], "items": {"const": 1}, "minItems": 2, "maxItems": 3}),
            "[null,1];[null,1,1]",
            "[null];[null,1,1,1]",
        ),
        (
            json!({"minimum": 1, "exclusiveMinimum": true, "maximum": 10.25}),
            "1.001;9;10.25;10.2",
            "1;1.0;10.251;11;-2;100",
        ),
        (json!({"type": "integer", "minimum": -15, "exclusiveMaximum": -2}), "-15;-3;-9", "-16;-2;0;3;-3.5"),
        (json!({"exclusiveMinimum": 0, "maximum": 1.7e308}), "0.0001;12345678901234567890", "0;0.0;-0"),
        (
            json!({"type": "number", "multipleOf": 0.25, "minimum": 0.3, "maximum": 2}),
            "0.50;2;1.75",
            "0.25;0.6;2.25",
        ),
        (json!({"type": "integer", "multipleOf": 7}), "0;-14;700", "8"),
        (json!({"pattern": r"^(?=.*\d)(?!.*\.\.)[\w-.]{3,}$"}), r#""a.1-""#, r#""abc";"a..1";"a1""#),
        (json!({"pattern": "\"\n|/$", "maxLength": 3}), r#""a\"\n";"a/""#, r#""/a";"abc/""#),
        (json!({"format": "date-time"}), r#""2024-02-29T23:59:59.5Z""#, r#""2023-02-29T00:00:00Z""#),
        (json!({"format": "uri"}), r#""https://a.b:80/c?d=%20#e";"urn:a:b""#, r#""a b";"/a""#),
        (json!({"type": "string", "enum": ["a", "bb", 1], "minLength": 2}), r#""bb""#, r#""a";1"#),
        (json!({"type": "STRING", "nullable": true}), r#"null;"a""#, "1"),
        (
            json!({"$ref": "#/definitions/a%20b", "definitions": {"a b": {"$ref": "#c"}, "c": {"$anchor": "c", "const": 1}}}),
            "1",
            "2",
        ),
    ] {
        for (texts, fits) in [(fitting, true), (others, false)] {
            for text in texts.split(';') {
                assert_eq!(allows(&factory, strictly(&schema), text), fits, "{schema}: {text}");
            }
        }
    }
}

#[test]
fn a_long_string_is_counted_exactly() {
    let factory = factory("Hermes", false);
    for (max, length) in
        [(512, 511), (512, 512), (512, 513), (1100, 1023), (1100, 1024), (1100, 1100), (1100, 1101)]
    {
        let options = strictly(&json!({"type": "string", "maxLength": max}));
        assert_eq!(
            allows(&factory, options, &json!("a".repeat(length)).to_string()),
            length <= max,
            "{length} of {max}"
        );
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_only_if_strict() {
    let factories = ["Hermes", "Qwen XML", "Gemma 4"].map(|format| factory(format, true));
    for (part, keyword) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "array", "contains": {"const": 1}}), "contains"),
        (json!({"type": "string", "format": "path"}), "format"),
        (json!({"type": "string", "pattern": "a(?=b)"}), "pattern"),
        (json!({"type": "string", "pattern": r"(a)\1"}), "pattern"),
        (json!({"type": "string", "pattern": "("}), "pattern"),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "oneOf"),
        (json!({"type": "text"}), "type"),
        (json!({"$ref": "#/$defs/absent"}), "$ref"),
        (json!({"$ref": "other.json"}), "$ref"),
    ] {
        let schema = json!({"properties": {"a/b": part, "c": {"const": 1}}, "required": ["c"]});
        let expected = format!("is strict, but its `{keyword}` at #/properties/a~1b cannot be enforced");
        let message = factories[0].refusal(strictly(&schema));
        assert!(message.starts_with(&format!("the schema {expected}")), "{message}");
        let lenient = RequestOptions { is_schema_strict: false, ..strictly(&schema) };
        assert!(
            allows(&factories[0], lenient.clone(), r#"{"c":1}"#)
                && !allows(&factories[0], lenient, r#"{"c":2}"#)
        );

        for factory in &factories {
            let tools =
                |strict| vec![json!({"function": {"name": "f", "parameters": schema, "strict": strict}})];
            let required =
                RequestOptions { tools: tools(false), tool_choice: ToolChoice::Required, ..greedy() };
            assert!(factory.start(required.clone(), &[], chat("")).is_ok());
            let message = factory.refusal(RequestOptions { tools: tools(true), ..required });
            assert!(message.contains(&format!("the tool \"f\" {expected}")), "{message}");
        }
    }
}

#[test]
fn a_model_that_wants_only_digits_ends() {
    let factory = factory("Hermes", false);
    for (schema, start) in [
        (json!({"type": "integer"}), "1"),
        (json!({"type": "integer", "minimum": 5}), "1"),
        (json!({"type": "integer", "multipleOf": 5}), "1"),
        (json!({"type": "number", "multipleOf": 0.5}), "1."),
        (json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1}), "0."),
        (json!({}), "1."),
        (json!({}), "1e"),
    ] {
        let script = factory.ids(&(start.to_owned() + &"0".repeat(200)));
        let found = factory.follow_prompt(strictly(&schema), None, &script);
        assert!(
            found.content.len() < 42 && found.content.parse::<f64>().unwrap() > 0.0,
            "{schema}: {found:?}"
        );
    }
}

#[test]
fn patterns_and_unions_of_arguments_are_enforced_in_every_format() {
    let branch = |key: &str, schema| json!({"properties": {key: schema}, "required": [key]});
    let day = branch("day", json!({"type": "string", "format": "date"}));
    let parameters = json!({"anyOf": [day, branch("count", json!({"type": "integer"}))]});
    let fits = regex_automata::meta::Regex::new(r#"^\{("day":"\d{4}-\d\d-\d\d"|"count":-?[\d.e+]{1,24})\}$"#)
        .unwrap();
    for format in Format::all() {
        let factory = factory(format.name, true);
        for seed in 0..4 {
            let tools = vec![json!({"function": {"name": "f", "parameters": parameters, "strict": true}})];
            let found = at_random(
                &factory,
                RequestOptions { tools, tool_choice: ToolChoice::Named("f".into()), ..greedy() },
                seed,
            );
            assert!(fits.is_match(&found.arguments[0].to_string()), "{}: {found:?}", format.name);
        }
    }
}

/// `scripts/check_schemas.py` runs this, and judges the results with a validator.
#[test]
#[ignore = "needs SCHEMA_CASES, a file that scripts/check_schemas.py writes"]
fn write_values_for_outside_schemas() {
    let path = std::env::var("SCHEMA_CASES").unwrap();
    let mut cases: Vec<Value> = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let factory = factory("Hermes", false);
    for case in &mut cases {
        let options = strictly(&case["schema"]);
        let lenient = RequestOptions { is_schema_strict: false, ..options.clone() };
        for (key, options) in [("strict_refusal", &options), ("refusal", &lenient)] {
            case[key] = factory.start(options.clone(), &[], None).err().map(|error| error.to_string()).into();
        }
        if case["strict_refusal"].is_null() {
            let texts =
                Vec::from_iter(case["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()));
            case["allowed"] = texts.iter().map(|text| allows(&factory, options.clone(), text)).collect();
            let logit_bias = Vec::from(["\"", "]", "}"].map(|text| (factory.ids(text)[0], 0.1)));
            let options = RequestOptions { logit_bias, ..options };
            let found = (0..8).map(|seed| at_random(&factory, options.clone(), seed));
            case["written"] = found
                .filter(|found| found.finish == Some(FinishReason::End))
                .map(|found| found.content)
                .collect();
        }
    }
    std::fs::write(path, Value::from(cases).to_string()).unwrap();
}
