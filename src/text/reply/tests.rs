//! The parser against what real templates write, and on odd, cut and random text.

mod nested;
mod python;
mod slips;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::samples::recorded;
use super::*;

#[derive(Debug, Default, PartialEq)]
struct Message {
    reasoning: String,
    content: String,
    /// Each call's name and arguments.
    calls: Vec<(String, String)>,
}

impl Message {
    fn arguments(&self) -> Vec<Value> {
        self.calls.iter().map(|(_, arguments)| serde_json::from_str(arguments).unwrap()).collect()
    }
}

fn parse_pieces<'a>(
    format: &str,
    prompt: &str,
    tool: &Value,
    pieces: impl Iterator<Item = &'a str>,
    ending: Ending,
) -> Message {
    let format = Format::named(format);
    let mut parser =
        Parser::new(format, format.thinking_after(prompt), vec![Tool::new(tool).unwrap()], false);
    let mut parts = Vec::new();
    for piece in pieces {
        parser.push(piece, false, &mut parts);
    }
    parser.read("", ending, &mut parts);
    let mut message = Message::default();
    let mut streamed = None;
    for part in parts {
        match part {
            Part::Reasoning(text) => message.reasoning += &text,
            Part::Content(text) => message.content += &text,
            Part::CallStart(name) => assert_is_unusable(streamed.replace((name, String::new()))),
            Part::Arguments(text) => streamed.as_mut().unwrap().1 += &text,
            Part::Call(call) => {
                message.calls.push((call.name, call.arguments));
                assert_eq!(streamed.take().as_ref(), message.calls.last());
            }
        }
    }
    assert_is_unusable(streamed);
    message
}

/// A client must not be able to run a call that was begun but never completed.
fn assert_is_unusable(abandoned: Option<(String, String)>) {
    if let Some((_, arguments)) = abandoned {
        assert!(serde_json::from_str::<Value>(&arguments).is_err(), "{arguments}");
    }
}

/// Parses a text whole and character by character, which must give the same.
fn parse_with(format: &str, prompt: &str, tool: &Value, text: &str) -> Message {
    let whole = parse_pieces(format, prompt, tool, [text].into_iter(), Ending::Done);
    assert_eq!(
        parse_pieces(format, prompt, tool, text.split_inclusive(|_| true), Ending::Done),
        whole,
        "{format}: {text}"
    );
    whole
}

fn parse(format: &str, text: &str) -> Message {
    parse_with(format, "", &json!({"function": {"name": "f"}}), text)
}

/// A message with one call of the tool `f` for each item of `arguments`.
fn message(reasoning: &str, content: &str, arguments: &[&str]) -> Message {
    let calls = arguments.iter().map(|&arguments| ("f".into(), arguments.into())).collect();
    Message { reasoning: reasoning.into(), content: content.into(), calls }
}

#[test]
fn what_real_templates_write_gives_the_message_back() {
    let recorded = recorded();
    for sample in &recorded.samples {
        let found = parse_with(&sample.format, &sample.prompt, &recorded.tool, &sample.text);
        assert_eq!(found.reasoning, sample.reasoning, "{}", sample.template);
        assert_eq!(found.content, sample.content, "{}", sample.template);
        assert_eq!(found.arguments(), sample.arguments, "{}", sample.template);
        assert!(found.calls.iter().all(|(name, _)| name == "write"), "{}", sample.template);
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_MODELS, the models folder of llama.cpp's source"]
fn real_templates_show_their_format() {
    let folder = std::env::var("LLAMA_CPP_MODELS").unwrap();
    let mut count = 0;
    for sample in recorded().samples {
        match std::fs::read_to_string(format!("{folder}/templates/{}.jinja", sample.template)) {
            Ok(source) => {
                assert_eq!(Format::detect(&source).name, sample.format, "{}", sample.template);
                count += 1;
            }
            Err(error) => println!("skipped {}: {error}", sample.template),
        }
    }
    assert!(count > 60, "{count}");
}

#[test]
fn no_format_hides_another() {
    for format in Format::all() {
        assert_eq!(Format::detect(&format.template()).name, format.name);
    }
}

#[test]
fn a_truncated_call_is_content() {
    let recorded = recorded();
    let mut cuts_inside_argument = 0;
    for sample in recorded.samples.iter().filter(|sample| !sample.arguments.is_empty()) {
        for (cut, _) in sample.text.char_indices() {
            let text = &sample.text[..cut];
            let found =
                parse_pieces(&sample.format, &sample.prompt, &recorded.tool, [text].into_iter(), Ending::Cut);
            assert!(sample.arguments.starts_with(&found.arguments()), "{text}");
            // The recorded calls have this text in the middle of an argument.
            if text.ends_with("&amp;") {
                cuts_inside_argument += 1;
                assert!(found.calls.is_empty(), "{text}");
                assert!(found.content.contains("write"), "{text}");
                assert!(found.content.ends_with("&amp;"), "{text}");
            }
        }
    }
    assert!(cuts_inside_argument > 0);
}

#[test]
fn arguments_come_while_they_are_written() {
    let recorded = recorded();
    for sample in recorded.samples.iter().filter(|sample| !sample.arguments.is_empty()) {
        let format = Format::named(&sample.format);
        let tools = vec![Tool::new(&recorded.tool).unwrap()];
        let mut parser = Parser::new(format, format.thinking_after(&sample.prompt), tools, false);
        let mut arguments = String::new();
        for (at, next) in sample.text.char_indices() {
            let mut parts = Vec::new();
            parser.push(&next.to_string(), false, &mut parts);
            for part in parts {
                if let Part::Arguments(text) = part {
                    arguments += &text;
                }
            }
            // These end in the middle of an object and of a string.
            for part in ["1.5, \"wh", "&amp;"]
                .iter()
                .filter(|part| sample.text[..at + next.len_utf8()].ends_with(*part))
            {
                assert!(arguments.ends_with(part), "{}: {arguments}", sample.template);
            }
        }
        assert!(arguments.contains("&amp;"), "{}", sample.template);
    }
}

#[test]
fn calls_are_found_wherever_they_stand() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"n": 1.10}}</tool_call>"#;
    let arguments = r#"{"n": 1.10}"#;
    for (text, expected) in [
        (format!("<think>Hm.\n{call}"), message("Hm.", "", &[arguments])),
        (format!("So:\n{call}\n{call}\nDone."), message("", "So:\nDone.", &[arguments; 2])),
        (call.replace("</tool_call>", "").repeat(2), message("", "", &[arguments; 2])),
        (format!("<think>Use <tool_call>.</think>{call}"), message("Use <tool_call>.", "", &[arguments])),
        (format!("<tool_call>{{no}} {call}"), message("", "<tool_call>{no}", &[arguments])),
        (r#"<tool_call>{"arguments": "{\"n\": 1.10}", "name": "f"}"#.into(), message("", "", &[arguments])),
        (r#"<tool_call>{"name": "f"}</tool_"#.into(), message("", "", &["{}"])),
    ] {
        assert_eq!(parse("Hermes", &text), expected, "{text}");
    }
}

#[test]
fn text_that_only_looks_like_markers_stays() {
    for text in
        ["  a <think>b</think> \n", "<thin", "x <tool_call>", r#"<tool_call>{"name": "f", "arguments": 1}"#]
    {
        assert_eq!(parse("Hermes", text), message("", text, &[]));
    }
    for text in [r#"{"name": "f"}"#, r#"{"name": "Ann", "parameters": {}}"#] {
        assert_eq!(parse("Llama 3", text), message("", text, &[]));
    }
}

#[test]
fn the_prompt_may_open_or_close_the_reasoning() {
    let tool = json!({"function": {"name": "f"}});
    assert_eq!(parse_with("Hermes", "<think>\n", &tool, "a\n</think>\n\nb"), message("a", "b", &[]));
    assert_eq!(parse_with("Hermes", "<think>\n", &tool, "<think>\na"), message("a", "", &[]));
    assert_eq!(parse_with("Hermes", "<think>\n\n</think>\n\n", &tool, "b"), message("", "b", &[]));
}

#[test]
fn forms_that_models_write_and_templates_do_not() {
    let analysis = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
    let preamble = "<|channel|>commentary<|message|>b<|end|><|start|>assistant";
    let call = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}";
    let list = r#"[{"name": "f", "arguments": {}}, {"arguments": {}, "name": "f"}]"#;
    for (format, text, expected) in [
        ("gpt-oss", &*[analysis, preamble, analysis, call].concat(), message("aa", "b", &["{}"])),
        ("gpt-oss", "<|channel|>final <|constrain|>JSON<|message|>{}", message("", "{}", &[])),
        ("Granite 3", &format!("<|tool_call|>{list}"), message("", "", &["{}"; 2])),
        ("Granite 3", &format!("<tool_call>{list}"), message("", "", &["{}"; 2])),
        ("Granite 3", &format!("<|tool_call|>{}", &list[..38]), message("", r#", {"arg"#, &["{}"])),
        ("Granite 3.3", "<think>a</think><response>b</response>", message("a", "b", &[])),
        ("Qwen XML", "b\n<function=f>\n</function>\n</tool_call>", message("", "b", &["{}"])),
        ("GLM 4.7", "<tool_call>f</tool_call>", message("", "", &["{}"])),
        ("Llama 3", r#"{"type": "function", "name": "f", "parameters": {}}"#, message("", "", &["{}"])),
        ("Llama 4", "{\n    \"name\": \"f\",\n    \"parameters\": {}\n}", message("", "", &["{}"])),
        ("Llama 4", "So [1]: [f(), f()]", message("", "So [1]:", &["{}"; 2])),
        ("Llama 4", list, message("", "", &["{}"; 2])),
        ("Llama 4 Python", r#"{"name": "f", "parameters": {}}"#, message("", "", &["{}"])),
        ("LFM2", &format!("<|tool_call_start|>{list}<|tool_call_end|>"), message("", "", &["{}"; 2])),
        ("LFM2", "[f()]", message("", "", &["{}"])),
        ("MiniMax-M3", "</mm:think>b", message("", "b", &[])),
        ("Kimi K3", "<|open|>think<|sep|>a<|open|>response<|sep|>b", message("a", "b", &[])),
        ("Kimi K3", "<|open|>call tool=\"f\"<|sep|><|close|>call<|sep|>", message("", "", &["{}"])),
        ("Hy3 preview", "<tool_calls><tool_call>f<tool_sep></tool_call>", message("", "", &["{}"])),
        (
            "MiMo V2.6",
            "<tool_call><function=f><parameter=k>\nv\n</parameter></function></tool_call>",
            message("", "", &[r#"{"k":"\nv\n"}"#]),
        ),
    ] {
        assert_eq!(parse(format, text), expected, "{text}");
    }
}

#[test]
fn arguments_in_tags_get_their_types_from_the_schema() {
    for (schema, text, expected) in [
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
        (json!({"type": "integer"}), " 12 ", json!(12)),
        (json!({"type": "integer"}), "many", json!("many")),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "12", json!("12")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/word"}), "[1]", json!("[1]")),
        (json!({"$ref": "#/$defs/loop"}), "1", json!("1")),
        (json!(null), "[1]", json!([1])),
    ] {
        let definitions = json!({"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}});
        let parameters = json!({"properties": {"k": schema}, "$defs": definitions});
        let tool = json!({"function": {"name": "f", "parameters": parameters}});
        let text = format!("<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>");
        assert_eq!(parse_with("GLM 4.7", "", &tool, &text).arguments(), [json!({"k": expected})], "{schema}");
    }
}

#[test]
fn dsml_says_itself_which_arguments_are_strings() {
    for (is_string, text, expected) in [
        (true, "12", r#"{"k":"12"}"#),
        (false, "12", r#"{"k":12}"#),
        (false, "\"a\"", r#"{"k":"a"}"#),
        (false, "many", r#"{"k":"many"}"#),
        (true, "\n</｜DSML｜parameter>x\n", r#"{"k":"\n</｜DSML｜parameter>x\n"}"#),
    ] {
        let pair = format!("<｜DSML｜parameter name=\"k\" string=\"{is_string}\">{text}</｜DSML｜parameter>");
        let calls =
            [&*pair, ""].map(|pairs| format!("<｜DSML｜invoke name=\"f\">\n{pairs}\n</｜DSML｜invoke>\n"));
        let text = format!("<think>Hm.\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", calls.concat());
        assert_eq!(parse("DeepSeek V4", &text), message("Hm.", "", &[expected, "{}"]));
    }
}

#[test]
fn long_and_deeply_nested_text_stays_text() {
    for (format, start, repeated) in [
        ("Hermes", r#"<tool_call>{"name": "f", "arguments": {"a": ""#, "</tool_call>"),
        ("Hermes", "", "<tool_call>"),
        ("Hermes", "<tool_call>", "    "),
        ("Hermes", r#"<tool_call>{"a":"#, "[[[["),
        ("Gemma 4", "<|tool_call>call:f{a:", "[[[["),
        ("Qwen XML", "", "<tool_call><function=f><parameter=a></parameter>x"),
        ("Qwen XML", "<function=f><parameter=a>", "[[[["),
        ("DeepSeek V4", "<｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"a\" string=\"false\">", "[[[["),
        ("Qwen XML", "", "<function="),
        ("Llama 4", "", "[[{{"),
        ("LFM2", "[f(a=", "[[[["),
        ("LFM2", "[f(a='", "b', c"),
        ("MiniMax-M3", "]<]minimax[>[<invoke name=\"f\">", "]<]minimax[>[<a>"),
        ("Hermes", "", " \n\n "),
    ] {
        let text = start.to_owned() + &repeated.repeat(100_000 / repeated.len());
        assert!(parse(format, &text) == message("", &text, &[]), "{format}: {repeated}");
    }
}

/// The text that gets through these stop strings, and the one that ended it.
fn stopped<'a>(stops: &[String], pieces: impl IntoIterator<Item = &'a str>) -> (String, Option<String>) {
    let mut stops = Stops::new(stops.to_vec()).unwrap();
    let mut shown = String::new();
    for piece in pieces {
        let (text, stop) = stops.push(piece);
        shown += &text;
        if stop.is_some() {
            return (shown, stop);
        }
    }
    (shown + &stops.flush(), None)
}

#[test]
fn stop_strings_cut_exactly() {
    let stops = ["STOP".to_owned(), String::new()];
    assert_eq!(stopped(&stops, ["a bS", "TO", "Pc"]), ("a b".into(), Some("STOP".into())));
    assert_eq!(stopped(&stops, ["ST", "ST", "OP"]), ("ST".into(), Some("STOP".into())));
    assert_eq!(stopped(&stops, ["a S", "TO"]), ("a STO".into(), None));
    assert!(Stops::new(vec!["a".repeat(1025)]).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_reply_is_the_same_however_it_is_cut(
        sample: Index,
        edits in vec((any::<Index>(), 0..12usize, any::<Index>()), 0..5),
        widths in vec(1..9usize, 1..9),
    ) {
        let recorded = recorded();
        let sample = sample.get(&recorded.samples);
        let format = Format::named(&sample.format);
        let noise = vec!["", " ", "\n", "\"", "\\", "{", "}", "[", "]", ",", "é", "1e999", "\\ud83e", &sample.text];
        let noise = [noise, format.prose_markers(), format.call_markers()].concat();
        let mut text = sample.text.clone();
        for (at, length, insert) in edits {
            let at = text.floor_char_boundary(at.index(text.len() + 1));
            text.replace_range(at..text.floor_char_boundary(at + length), insert.get::<&str>(&noise));
        }
        let mut pieces = Vec::new();
        let mut rest = &text[..];
        for &width in widths.iter().cycle() {
            if rest.is_empty() {
                break;
            }
            let (piece, after) = rest.split_at(rest.ceil_char_boundary(width));
            pieces.push(piece);
            rest = after;
        }
        let whole = parse_with(&sample.format, &sample.prompt, &recorded.tool, &text);
        prop_assert!(whole.arguments().iter().all(Value::is_object));
        prop_assert_eq!(parse_pieces(&sample.format, &sample.prompt, &recorded.tool, pieces.into_iter(), Ending::Done), whole);
    }

    #[test]
    fn stops_are_the_same_however_the_text_is_cut(stops in vec("[abé]{1,4}", 1..4), pieces in vec("[abé]{0,3}", 0..9)) {
        let whole = pieces.concat();
        let (shown, stop) = stopped(&stops, pieces.iter().map(String::as_str));
        prop_assert!(stops.iter().all(|stop| !shown.contains(stop)));
        match &stop {
            Some(stop) => prop_assert!(whole.starts_with(&(shown.clone() + stop))),
            None => prop_assert_eq!(&shown, &whole),
        }
        prop_assert_eq!((shown, stop), stopped(&stops, [&whole[..]]));
    }
}
