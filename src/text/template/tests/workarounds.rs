//! The exact form of each workaround, of the variables' defaults and of prefills, with small templates.

use super::histories::{history, prefilled, schemas, text_of, tool, tools, turn};
use super::*;

fn small(name: &str) -> ChatTemplate {
    let source = std::fs::read_to_string(recorded::path(&format!("templates/{name}.jinja"))).unwrap();
    ChatTemplate::from_source(&source, &tokenizer()).unwrap()
}

/// A small template's prompt for a history without tools, on one line and with each text cut to its word.
fn brief(name: &str, letters: &str) -> String {
    let text = text_of(&small(name), &history(letters), &[], json!({})).unwrap();
    let noise = ["Say \\\"", "\\\".", "Say \"", "\".", ", \"items\": [1], \"get\": null", "\n"];
    noise.iter().fold(text, |text, noise| text.replace(noise, ""))
}

#[test]
fn a_later_system_message_stays_in_its_place() {
    assert_eq!(
        brief("hoisting", "SSUASU"),
        "w1x w2x<user>w3x<assistant>w4x<user><system>w5x</system><user>w6x<assistant><think>"
    );
    assert_eq!(
        brief("alternating", "SDUASU"),
        "[SYSTEM]w1xw2x[user]w3x[assistant]w4x[user]<system>w5x</system>w6x"
    );
    // As a user message, it would make this template drop the reasoning before it.
    let text = brief("last-query", "UCRS");
    assert!(
        text.contains("Hm.") && text.ends_with("<tool>w3x<system>w4x</system><assistant><think>"),
        "{text}"
    );
}

#[test]
fn turns_are_made_to_alternate() {
    assert_eq!(brief("alternating", "AAUaU"), "[user][assistant]w1xw2x[user]w3xw4x");
    let call = r#"[user]w1x[TOOL_CALLS]water[ARGS]{"plant": "w2x"}"#;
    assert_eq!(brief("alternating", "UCU"), format!("{call}[RESULT][no result][assistant]OK.[user]w3x"));
}

#[test]
fn each_call_of_a_message_is_followed_by_its_result() {
    let round = |plant: &str, result: &str| {
        format!(
            "<|start|>assistant to=functions.water<|channel|>commentary<|message|>{{\"plant\": \"{plant}\"}}\
             <|start|>functions.water<|message|>\"{result}\"<|end|>"
        )
    };
    let start = "<|start|>user<|message|>w1x<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>\
        <|start|>assistant<|channel|>commentary<|message|>w2x<|end|>";
    let rounds = round("w3x", "w5x") + &round("w4x", "w6x");
    assert_eq!(brief("channels", "UTRR"), format!("{start}{rounds}<|start|>assistant"));
}

#[test]
fn what_a_template_leaves_out_is_written_in_its_reply_format() {
    let call = r#"<|tool_call|>[{"name": "water", "arguments": {"plant": "w3x"}}]"#;
    let result = "<user><tool_response>w4x</tool_response>";
    assert_eq!(brief("no-system", "SUCR"), format!("<user>w1xw2x<assistant>{call}{result}<assistant>"));
    let text = text_of(&small("hoisting"), &history("U"), &tools(), json!({})).unwrap();
    let example = "<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{\"parameter_name\": \"value\"}";
    assert!(text.contains(&json::to_text(&tools()[0]["function"])) && text.contains(example), "{text}");
}

#[test]
fn an_integer_default_beside_an_enum_keeps_the_templates_own_list_of_tools() {
    let tools = [tool(schemas()[0].clone())];
    let text = text_of(&small("channels"), &history("U"), &tools, json!({})).unwrap();
    assert!(text.starts_with("Waters w00xwaterw0x:  = 1;;<|start|>user"), "{text}");
}

#[test]
fn a_past_reply_may_hold_channel_headers() {
    let whole =
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Use <|channel|>";
    let text = prompt(&small("channels"), &[turn("user", "?"), turn("assistant", whole), turn("user", "!")])
        .unwrap();
    assert!(text.contains("assistant<|channel|>final<|message|>Use <|channel |><|end|>"), "{text}");
}

#[test]
fn a_message_that_cannot_be_shown_is_refused_by_name() {
    let error = prompt(&small("hoisting"), &[turn("user", "Hi"), turn("narrator", "Later")]).unwrap_err();
    assert_eq!(error.kind(), Kind::Input);
    assert!(error.to_string().contains("leaves out messages[1], which has the role \"narrator\""), "{error}");
    // Reasoning that the template removes on purpose is not a loss.
    let answer = turn("assistant", "<think>A long line of thought</think>No");
    assert!(
        !prompt(&small("last-query"), &[turn("user", "?"), answer, turn("user", "!")])
            .unwrap()
            .contains("long")
    );
}

#[test]
fn a_refused_effort_becomes_the_nearest_one() {
    for (asked, used) in
        [("minimal", "Effort: low"), ("high", "Effort: xhigh"), ("medium", "Effort: medium"), ("?", "")]
    {
        let text =
            text_of(&small("last-query"), &history("U"), &[], json!({"reasoning_effort": asked})).unwrap();
        assert_eq!(text.lines().next(), Some(used));
    }
}

#[test]
fn models_think_and_keep_past_reasoning_unless_told_not_to() {
    let shown = |variables: Json| {
        let text = text_of(&small("hoisting"), &history("UCRAU"), &[], variables).unwrap();
        (text.ends_with("<think>"), text.contains("Hm."))
    };
    assert_eq!(shown(json!({})), (true, true));
    assert_eq!(shown(json!({"enable_thinking": false})), (false, true));
    assert_eq!(shown(json!({"preserve_reasoning": false})), (true, false));
    assert_eq!(shown(json!({"clear_thinking": true})), (true, false));
}

#[test]
fn a_prefill_has_the_whitespace_that_the_template_writes() {
    let turn = |prefill: Json| {
        let text = prefilled(&small("last-query"), "U", prefill, json!({"enable_thinking": false})).unwrap();
        text.split_once("<assistant>").unwrap().1.to_owned()
    };
    assert_eq!(turn(json!({"content": " No, "})), "<think>\n\n</think>\n\nNo, ");
    assert_eq!(turn(json!({"reasoning_content": "Hm\n"})), "<think>\nHm\n");
    assert_eq!(turn(json!({"reasoning_content": "Hm\n", "content": "No"})), "<think>\nHm\n</think>\n\nNo");
    assert_eq!(turn(json!({"reasoning_content": "Hm", "continue": "content"})), "<think>\nHm\n</think>\n\n");
    assert_eq!(turn(json!({"content": "Hm</think>No"})), "<think>\nHm</think>No");
}

#[test]
fn no_depth_of_a_schema_overflows_a_small_stack() {
    let template = small("channels");
    let endless = "{% macro again(x) %}{{ again(x) }}{% endmacro %}{{ again(tools) if tools }}";
    let endless = ChatTemplate::from_source(endless, &tokenizer()).unwrap();
    let nested = |levels| (0..levels).fold(json!({}), |inner, _| json!({"properties": {"a": inner}}));
    let (deep, too_deep) = ([tool(nested(55))], [tool(nested(200))]);
    let check = || {
        assert!(text_of(&template, &history("U"), &deep, json!({})).unwrap().contains(&"a: ".repeat(55)));
        let error = text_of(&endless, &history("U"), &deep, json!({})).unwrap_err();
        assert!(error.to_string().contains("recursion"), "{error}");
        let error = text_of(&template, &history("U"), &too_deep, json!({})).unwrap_err();
        assert!(error.to_string().contains("120 levels"), "{error}");
    };
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, check).unwrap())
    });
}
