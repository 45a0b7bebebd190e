//! Calls that are written as in Python.

use super::*;

/// The arguments of each call in a list.
fn calls(list: &str) -> Vec<Value> {
    let properties = json!({"n": {"type": "integer"}, "tags": {"type": "array"}, "s": {"type": "string"}});
    let tool = json!({"function": {"name": "f", "parameters": {"properties": properties}}});
    let found = parse_with("LFM2", "", &tool, &format!("<|tool_call_start|>{list}<|tool_call_end|>"));
    assert_eq!(found.calls, parse_with("Llama 4", "", &tool, list).calls, "{list}");
    found.arguments()
}

#[test]
fn literals_have_the_values_that_python_gives_them() {
    for (literal, value) in [
        ("None", json!(null)),
        ("-1.5e3", json!(-1500.0)),
        ("''", json!("")),
        (r#"'a"\'\\\n'"#, json!("a\"'\\\n")),
        (r#""\x41\u00e9\U0001F980""#, json!("Aé🦀")),
        (r"'\d+\.'", json!(r"\d+\.")),
        ("'a\\\nb'", json!("ab")),
        ("'''a\n'b' '''", json!("a\n'b' ")),
        ("[1, (2,), (), (True, 'x)'),]", json!([1, [2], [], [true, "x)"]])),
        ("{'a' : {\"b\": [False]},\n}", json!({"a": {"b": [false]}})),
    ] {
        assert_eq!(
            calls(&format!("[f(a={literal}), f(\n  b = {literal},\n),]")),
            [json!({"a": value}), json!({"b": value})]
        );
    }
}

#[test]
fn a_quote_ends_an_argument_only_where_the_call_goes_on() {
    for text in ["it's", "say 'hi', please", "print('a', 'b')", "g('a'), h('b')", "[g('a')]", "<\"&'>\n"] {
        assert_eq!(calls(&format!("[f(a='{text}', b='{text}')]")), [json!({"a": text, "b": text})]);
    }
}

#[test]
fn a_value_in_quotes_gets_the_type_that_the_schema_demands() {
    let found = calls(r#"[f(n="3", tags="['a', None]", s="4", other="5"), f(n="many", tags="1")]"#);
    assert_eq!(
        found,
        [json!({"n": 3, "tags": ["a", null], "s": "4", "other": "5"}), json!({"n": "many", "tags": "1"})]
    );
}

#[test]
fn what_is_not_a_call_with_literals_stays_text() {
    for list in [
        "[f(1)]",
        "[f(a='x', 2)]",
        "[f(a='x', 'y')]",
        "[f(a=x)]",
        "[f(a=(1))]",
        "[f(a=1 + 2)]",
        "[f(a='x' + 'y')]",
        "[f(a='x, b='y')]",
        "[f(a='x' b='y')]",
        "[f(a=1), b=2)]",
        "[f(a={1: 2})]",
        "[f(a=[1)]",
        "[f(a=1]",
    ] {
        assert!(calls(list).is_empty(), "{list}");
    }
    for text in ["[f](url)", "[g(a=1)]", "a[f(x)] {f}", "[1, 2]"] {
        assert_eq!(parse("Llama 4", text), message("", text, &[]));
    }
}
