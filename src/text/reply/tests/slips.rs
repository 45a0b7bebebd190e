//! The mistakes that models make in their own formats. Each gives the call that was meant or none, and never another.

use super::*;

/// The recorded calls, with or without the text in them that looks like markers.
fn samples_with_calls(has_markers_in_values: bool) -> Vec<samples::Sample> {
    let markers = " </tool_call> </parameter> </arg_value> </think>";
    let mut samples = recorded().samples;
    samples.retain(|sample| !sample.arguments.is_empty());
    samples.dedup_by(|sample, other| sample.format == other.format);
    for sample in samples.iter_mut().filter(|_| !has_markers_in_values) {
        sample.text = sample.text.replace(markers, "");
        let text = &mut sample.arguments[0]["text"];
        *text = text.as_str().unwrap().replace(markers, "").into();
    }
    samples
}

#[test]
fn a_deleted_doubled_or_truncated_marker_gives_the_meant_calls_or_none() {
    let tool = recorded().tool;
    let (mut count, mut mended, mut wrong) = (0, 0, Vec::new());
    for sample in [samples_with_calls(false), samples_with_calls(true)].into_iter().flatten() {
        let format = Format::named(&sample.format);
        let own = [format.prose_markers(), format.call_markers()].concat();
        // Markers that are several tags also count tag by tag.
        let tags = own.iter().flat_map(|marker| marker.split_inclusive('>').map(str::trim));
        let mut markers = Vec::from_iter(
            own.iter().map(|marker| marker.trim()).chain(tags).filter(|marker| marker.len() > 3),
        );
        markers.sort();
        markers.dedup();
        let values = sample.text.find("&amp;").unwrap()..sample.text.find("&amp;").unwrap() + 60;
        for (at, marker) in markers.iter().flat_map(|marker| sample.text.match_indices(marker)) {
            let (before, after) = (&sample.text[..at], &sample.text[at + marker.len()..]);
            if values.contains(&at) && sample.text.contains("&amp; </") {
                continue;
            }
            let after_line = if before.ends_with('\n') && format.name == "Qwen XML" {
                &after[after.len().min(1)..]
            } else {
                after
            };
            let mut texts =
                vec![[before, if marker.starts_with("</") { after_line } else { after }].concat()];
            // What follows `">` is the value, so a second one cannot be told from its start.
            if marker.starts_with(['<', '[']) {
                texts.push([before, marker, marker, after].concat());
            }
            let cuts = [1, marker.len() / 2, marker.len() - 1].map(|cut| marker.floor_char_boundary(cut));
            texts.extend(cuts.map(|cut| [before, &marker[..cut], after].concat()));
            for text in texts {
                let found = parse_pieces(
                    &sample.format,
                    &sample.prompt,
                    &tool,
                    [&text[..]].into_iter(),
                    Ending::Done,
                );
                let mut meant = sample.arguments.iter();
                let are_meant = found.arguments().iter().all(|arguments| meant.any(|one| one == arguments));
                if !are_meant || found.calls.iter().any(|(name, _)| name != "write") {
                    wrong.push(format!(
                        "{}: {:?} as {:?}: {:?}",
                        format.name,
                        marker,
                        &text[at..text.floor_char_boundary(at + 2 * marker.len() + 10)],
                        found.calls
                    ));
                }
                count += 1;
                mended += usize::from(found.calls.len() == sample.arguments.len());
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(count > 2000 && mended > count / 4, "{mended} of {count}");
}

#[test]
fn a_missing_closing_tag_gives_the_meant_calls_in_every_format_with_tags() {
    let tool = recorded().tool;
    let mut count = 0;
    for sample in samples_with_calls(false) {
        for element in Format::named(&sample.format).call {
            let Element::TaggedArguments(tags) = element else { continue };
            for (at, marker) in
                [tags.after_value, tags.end].iter().flat_map(|marker| sample.text.match_indices(marker))
            {
                let text = [&sample.text[..at], &sample.text[at + marker.len()..]].concat();
                // A reply that ends without its last tag may have been meant to go on.
                if at + marker.len() < sample.text.trim_end().len() {
                    let found = parse_with(&sample.format, &sample.prompt, &tool, &text);
                    assert_eq!(
                        (found.arguments(), &found.content),
                        (sample.arguments.clone(), &sample.content),
                        "{text}"
                    );
                    count += 1;
                }
            }
        }
    }
    assert!(count > 50, "{count}");
}

fn qwen(text: &str) -> Vec<Value> {
    let properties = json!({"a": {"type": "string"}, "b": {"type": "string"}, "html": {"type": "string"}});
    let tool = json!({"function": {"name": "f", "parameters": {"properties": properties}}});
    parse_with("Qwen XML", "", &tool, &format!("<tool_call>\n<function=f>\n{text}")).arguments()
}

#[test]
fn slips_that_were_reported_for_qwen() {
    let end = "\n</function>\n</tool_call>";
    for closing in ["", "\n</parameter", "\n</parameter/>", "\n</parameter1>", "\n</param>", "\n</a>"] {
        let text = format!("<parameter=a>\n1{closing}\n<parameter=b>\n2\n</parameter>{end}");
        assert_eq!(qwen(&text), [json!({"a": "1", "b": "2"})], "{text}");
    }
    let next = format!("\n<tool_call>\n<function=f>\n<parameter=a>\n2\n</parameter>{end}");
    for ending in [end, "\n</tool_call>", "\n</function>", "", "\n</parameter_function>\n</tool_call>"] {
        assert_eq!(
            qwen(&format!("<parameter=a>\n1{ending}{next}")),
            [json!({"a": "1"}), json!({"a": "2"})],
            "{ending}"
        );
    }
    for (text, expected) in [
        (format!("<parameter=a>1<parameter=b>2</parameter>{end}"), vec![json!({"a": "1", "b": "2"})]),
        (
            format!("<parameter=a>\n1\n<parameter=new>\nx\n</parameter>{end}"),
            vec![json!({"a": "1", "new": "x"})],
        ),
        (format!("<parameter=a>\n1{end}\nDone."), vec![json!({"a": "1"})]),
        (format!("<parameter=html>\n<html></html>{end}"), vec![json!({"html": "<html></html>"})]),
        (format!("<parameter=a>\n<p>1</p>{end}"), vec![json!({"a": "<p>1</p>"})]),
        (format!("<parameter=a>\n1\n</parameter>\n<parameter name=\"b\">\n2\n</parameter>{end}"), vec![]),
        (format!("<parameter=a>\n1\n</parameter>\n<parameter=a>\n2\n</parameter>{end}"), vec![]),
        (format!("<parameter=a: 1\n</parameter>{end}"), vec![]),
        (format!("<parameter=\necho 1\n</parameter>{end}"), vec![]),
        ("<parameter=a>\n1\n</parameter>".into(), vec![]),
    ] {
        assert_eq!(qwen(&text), expected, "{text}");
    }
}

#[test]
fn a_value_may_hold_the_format_itself() {
    for value in [
        "Write <parameter=b> and </parameter> around it, and then </function>.",
        "<tool_call>\n<function=f>\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
        "It ends with\n</function>\n</tool_call>\nand that is all.",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
    ] {
        let text = format!("<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>");
        assert_eq!(qwen(&text), [json!({"a": value})]);
    }
}

#[test]
fn slips_in_json() {
    let hermes = |json: &str| format!("<tool_call>{json}</tool_call>");
    for (format, text, expected) in [
        ("Hermes", hermes("{\"name\": \"f\", \"arguments\": {\"a\": \"1\n2\"}}"), &[r#"{"a": "1\n2"}"#][..]),
        ("Hermes", hermes(r#"{"name": "functions.f", "arguments": {}}}"#), &["{}"]),
        ("Hermes", hermes(r#"{"name": "f", "a": 1}"#), &[]),
        ("Hermes", hermes(r#"{"name": "f", "arguments": {"a": 1}, "b": 2}"#), &[]),
        ("Hermes", hermes(r#"{"name": "f", "arguments": {"a": {"b": 1, "c": 2}}"#), &[]),
        ("Mistral", r#"[TOOL_CALLS]f[ARGS]{'a': ['"\'', None]}"#.into(), &[r#"{"a": ["\"'", null]}"#]),
        ("Mistral", r#"[TOOL_CALLS]f[ARGS]{"a": 1}, "b": 2}"#.into(), &[]),
        ("Gemma 4", r#"<|tool_call>call:f{"a":"x"}<tool_call|>"#.into(), &[r#"{"a":"x"}"#]),
        ("Kimi K2", "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}".repeat(2), &["{}"; 2]),
    ] {
        assert_eq!(parse(format, &text).calls, message("", "", expected).calls, "{text}");
    }
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_block_never_closes() {
    let tool = recorded().tool;
    for sample in samples_with_calls(false) {
        let format = Format::named(&sample.format);
        let Some(at) = format.openers.first().and_then(|opener| sample.text.find(opener)) else { continue };
        let calls = sample.text[at..]
            .trim_end()
            .trim_end_matches(&sample.content)
            .trim_end_matches("<|message_sep|>");
        let [open, close] = format.thinking;
        let parse = |text: &str| parse_with(format.name, open, &tool, text);
        let draft = format!("I could write {calls}");
        for reasoning in [
            &draft,
            &format!("{draft}\nBut no."),
            &draft[..draft.find("&amp;").unwrap()].trim_end().to_owned(),
        ] {
            assert_eq!(
                parse(&format!("{reasoning}\n{close}No.")),
                message(reasoning, "No.", &[]),
                "{}",
                format.name
            );
            let found = parse(&format!("{reasoning}{close}{calls}"));
            assert_eq!((&found.reasoning, found.arguments()), (reasoning, sample.arguments.clone()));
        }
        let found = parse(&draft);
        assert_eq!((&*found.reasoning, found.arguments()), ("I could write", sample.arguments.clone()));
        let cut = parse_pieces(format.name, open, &tool, [&draft[..]].into_iter(), Ending::Cut);
        assert_eq!(cut, message(&draft, "", &[]));
    }
}

#[test]
fn gpt_oss_is_read_after_a_bad_header() {
    let reasoning = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
    let call = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}";
    for bad in [
        "hm<|end|>",
        "??<|end|>",
        "commentary?commentary?<|end|>",
        "commentary 2?",
        "<|end|>",
        "We need to look<|end|>",
    ] {
        let text = format!("<|channel|>{bad}<|start|>assistant{reasoning}{call}");
        assert_eq!(parse("gpt-oss", &text), message("a", "", &["{}"]), "{text}");
    }
    for (text, expected) in [
        (
            format!("<|channel|>commentary to=assistant{reasoning}<|channel|>final<|message|>b"),
            message("a", "b", &[]),
        ),
        (format!("<|channel|>hm<|end|>{reasoning}{call}"), message("a", "", &["{}"])),
        (format!("<|channel|>analysis<|message|>a{call}"), message("a", "", &["{}"])),
        (
            "<|channel|>analysis<|message|>a<|start|>assistant<|channel|>final<|message|>b".into(),
            message("a", "b", &[]),
        ),
        ("<|channel|>analysis?<|message|>a<|end|><|channel|>final b".into(), message("a", "b", &[])),
        (
            format!("{reasoning}<|channel|>analysis to=functions.f code<|message|>\n{{}}"),
            message("a", "", &["{}"]),
        ),
        ("<|channel|>commentary  to=f<|channel|>commentary<|message|>{}".into(), message("", "", &["{}"])),
        (" to=functions.fcommentary<|message|>{}".into(), message("", "", &["{}"])),
        (
            "<|channel|>commentary to=python <|constrain|>code<|message|>print(1)".into(),
            message("print(1)", "", &[]),
        ),
        ("<|channel|>final<|message|>Use to=functions.f".into(), message("", "Use to=functions.f", &[])),
    ] {
        assert_eq!(parse("gpt-oss", &text), expected, "{text}");
    }
}

#[test]
fn gemmas_stray_markers_do_not_show() {
    let empty = "<|channel>thought\n<channel|>";
    for text in
        [format!("{empty}b<channel|>"), format!("{empty}b{empty}<channel|>"), format!("<|channel>{empty}b")]
    {
        assert_eq!(parse("Gemma 4", &text), message("", "b", &[]), "{text}");
    }
}
