//! MiniMax-M3's arguments, which are nested elements.

use super::*;
use crate::text::reply::formats::nested::PREFIX;

/// The arguments of a call with these elements, in which `~` stands for the prefix of a tag.
fn calls(properties: &Value, elements: &str) -> Vec<Value> {
    let node = json!({"properties": {"id": {"type": "string"}, "next": {"$ref": "#/$defs/node"}}});
    let parameters = json!({"properties": properties, "$defs": {"node": node}});
    let tool = json!({"function": {"name": "f", "parameters": parameters}});
    let text = format!("~<tool_call>\n~<invoke name=\"f\">{elements}~</invoke>\n~</tool_call>");
    parse_with("MiniMax-M3", "", &tool, &text.replace('~', PREFIX)).arguments()
}

#[test]
fn values_get_their_types_from_the_schema_at_any_depth() {
    let string = json!({"type": "string"});
    let pair = "~<item>1~</item>~<item>2~</item>";
    for (schema, elements, value) in [
        (json!({"type": "array", "items": string}), pair, json!(["1", "2"])),
        (json!({"prefixItems": [string], "items": {"type": "integer"}}), pair, json!(["1", 2])),
        (json!({}), pair, json!([1, 2])),
        (json!({"properties": {"item": string}}), "~<item>1~</item>", json!({"item": "1"})),
        (json!({"additionalProperties": string}), "\n~<a>1~</a>\n", json!({"a": "1"})),
        (
            json!({"$ref": "#/$defs/node"}),
            "~<next>~<next>~<id>1~</id>~</next>~</next>",
            json!({"next": {"next": {"id": "1"}}}),
        ),
        (json!({"type": "array"}), "", json!([])),
        (json!({"type": "object"}), "\n", json!({})),
        (json!({"type": "object"}), r#"{"a": 1}"#, json!({"a": 1})),
        (string.clone(), " <k>1</k>\n", json!(" <k>1</k>\n")),
    ] {
        assert_eq!(calls(&json!({"k": schema}), &format!("~<k>{elements}~</k>")), [json!({"k": value})]);
    }
}

#[test]
fn slips_give_the_meant_call_or_none() {
    let properties = json!({"a": {"type": "string"}, "b": {"type": "array"}});
    let b = "~<b>~<item>2~</item>~</b>";
    for closing in ["", "~</a>~</a>", "~~</a>", "~</parameter>", "~</a>\n"] {
        assert_eq!(
            calls(&properties, &format!("~<a>1{closing}{b}")),
            [json!({"a": "1", "b": [2]})],
            "{closing}"
        );
    }
    for elements in [
        "~<a>1</a>~<b>~</b>",
        "~<a>1~</a><b>~</b>",
        "~<a>12~</b>",
        "~<a>1~</a>~<a>2~</a>",
        "~1~</a>",
        "~<b><item>2~</item>~</b>",
        "~<b>~<item>2~</item>~<a>1~</a>",
    ] {
        assert!(calls(&properties, elements).is_empty(), "{elements}");
    }
}
