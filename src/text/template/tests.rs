//! Templates against what `transformers` rendered, and their limits.

mod histories;
mod workarounds;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::json;

use super::*;
use crate::error::Kind;
use crate::gguf::Strings;
use crate::text::recorded;

fn tokenizer() -> Tokenizer {
    Tokenizer::from_metadata(&recorded::vocabulary("characters.gguf")).unwrap()
}

/// The text that asks for the assistant's next turn, in a chat without tools.
fn prompt(template: &ChatTemplate, messages: &[Json]) -> Result<String> {
    template.render_chat(&Chat { messages, tools: &[], variables: &Map::new() }, true)
}

fn render(source: &str, messages: &[Json]) -> Result<String> {
    prompt(&ChatTemplate::from_source(source, &tokenizer())?, messages)
}

#[test]
fn renders_as_transformers_does() {
    let (messages, cases): (Vec<Json>, Vec<(String, String)>) = recorded::json("templates.json");
    assert!(cases.len() > 10);
    for (source, expected) in cases {
        assert_eq!(render(&source, &messages).unwrap(), expected, "{source}");
    }
}

#[derive(Deserialize)]
struct RecordedChat {
    messages: Vec<Json>,
    tools: Vec<Json>,
    variables: Map<String, Json>,
    #[serde(rename = "opens")]
    add_generation_prompt: bool,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Text(String),
    /// Python fails, or the template refuses the chat or leaves out a part of it. There is nothing to compare with.
    Failure(String),
}

/// What `scripts/render_chats.py` prints: the chats, and each file's outcomes.
type Rendered = (Vec<RecordedChat>, Vec<(String, Vec<Outcome>)>);

/// Renders each chat with each template in `folder`, and asserts that the outcome is Python's. Returns how many
/// outcomes were compared.
fn compare(folder: &Path, (chats, files): Rendered) -> usize {
    let tokenizer = tokenizer();
    let mut equal = 0;
    let mut different = 0;
    for (file, outcomes) in &files {
        assert_eq!(outcomes.len(), chats.len(), "{file}");
        let source = std::fs::read_to_string(folder.join(file)).unwrap();
        let template = ChatTemplate::from_source(&source, &tokenizer).unwrap();
        for (index, (chat, outcome)) in chats.iter().zip(outcomes).enumerate() {
            let RecordedChat { messages, tools, variables, add_generation_prompt } = chat;
            let result = template.render_chat(&Chat { messages, tools, variables }, *add_generation_prompt);
            match (result, outcome) {
                (Ok(text), Outcome::Text(wanted)) if text == *wanted => equal += 1,
                (Ok(_), Outcome::Failure(why)) => println!("{file}, chat {index}: Python fails ({why})"),
                (result, _) => {
                    println!("{file}, chat {index}: DIFFERENT\n{result:?}\n{outcome:?}");
                    different += 1;
                }
            }
        }
    }
    println!("{} templates, {equal} equal outcomes", files.len());
    assert_eq!(different, 0);
    equal
}

#[test]
fn each_template_gets_messages_in_the_form_that_it_expects() {
    assert_eq!(compare(&recorded::path("templates"), recorded::json("chats.json")), 52);
}

fn real_templates() -> PathBuf {
    Path::new(&std::env::var("LLAMA_CPP_MODELS").expect("LLAMA_CPP_MODELS is set")).join("templates")
}

#[test]
#[ignore = "needs LLAMA_CPP_MODELS, the models folder of llama.cpp's source, and a python3 with transformers"]
fn real_templates_render_as_transformers_does() {
    let folder = real_templates();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/render_chats.py");
    let output = Command::new(script).arg(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(compare(&folder, serde_json::from_slice(&output.stdout).unwrap()) > 200);
}

#[test]
fn each_name_gives_llama_cpps_text() {
    let (messages, cases): (Vec<Json>, Vec<(String, [String; 2])>) = recorded::json("named.json");
    assert!(builtin::names().eq(cases.iter().map(|(name, _)| name)));
    let chat = Chat { messages: &messages, tools: &[], variables: &Map::new() };
    for (name, texts) in cases {
        let template = ChatTemplate::choose(Some(&name), &Metadata::default(), &tokenizer()).unwrap();
        // The recording has a tool result and a later system message, for which some names need workarounds.
        let compiled =
            job::Compiled::new(&Job { template: Cow::Borrowed(&template.template), chat: None }).unwrap();
        let rendered =
            [false, true].map(|add_generation_prompt| compiled.run(&chat, add_generation_prompt).ok());
        assert_eq!(rendered, texts.map(Some), "{name}");
    }
}

#[test]
fn replies_under_the_name_gpt_oss_are_read_by_channel() {
    assert!(crate::text::reply::Format::detect(&builtin::source("gpt-oss").unwrap()).has_channels);
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let error = ChatTemplate::choose(Some("deepseek9"), &Metadata::default(), &tokenizer()).unwrap_err();
    assert!(
        ["\"deepseek9\"", "deepseek3, gemma"].iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
}

#[test]
fn variables_do_not_replace_the_chat() {
    let template =
        ChatTemplate::from_source("{{ messages }} {{ tools }} {{ documents }}", &tokenizer()).unwrap();
    let variables = json!({"messages": 1, "tools": 2, "documents": 3});
    let chat = Chat { messages: &[], tools: &[], variables: variables.as_object().unwrap() };
    assert_eq!(template.render_chat(&chat, true).unwrap(), "[] None 3");
}

#[test]
fn the_switch_for_reasoning_reaches_the_families_that_have_their_own() {
    let hy3 = "{# <tool_sep :opensource #}{{ reasoning_effort }}";
    let minimax = "{# ]<]minimax[>[ #}{{ thinking_mode }}";
    for (source, variables, expected) in [
        (hy3, json!({}), ""),
        (hy3, json!({"enable_thinking": true}), "high"),
        (hy3, json!({"enable_thinking": true, "reasoning_effort": "low"}), "low"),
        (hy3, json!({"enable_thinking": false, "reasoning_effort": "low"}), "no_think"),
        (minimax, json!({}), ""),
        (minimax, json!({"enable_thinking": false}), "disabled"),
        ("{{ thinking_mode }}", json!({"enable_thinking": false}), ""),
        ("{{ thinking_effort }}", json!({"reasoning_effort": "low"}), "low"),
    ] {
        let template = ChatTemplate::from_source(source, &tokenizer()).unwrap();
        let chat = Chat { messages: &[], tools: &[], variables: variables.as_object().unwrap() };
        assert_eq!(template.render_chat(&chat, true).unwrap(), expected, "{source} with {variables}");
    }
}

#[test]
fn calls_that_are_written_for_a_template_are_read_back_in_every_format() {
    use crate::text::reply::{Format, Parser, Part, Thinking, Tool, samples};
    let recorded = samples::recorded();
    let arguments = &recorded.samples.iter().find(|sample| sample.arguments.len() == 2).unwrap().arguments[0];
    let call = json!({"function": {"name": "write", "arguments": arguments}});
    for format in Format::all() {
        let mut parser = Parser::new(format, Thinking::Over, vec![Tool::new(&recorded.tool).unwrap()], false);
        let mut parts = Vec::new();
        parser.push(&calls::write(std::slice::from_ref(&call), format), true, &mut parts);
        let Some(Part::Call(found)) = parts.last() else { panic!("{}: {parts:?}", format.name) };
        assert_eq!(serde_json::from_str::<Json>(&found.arguments).unwrap(), *arguments, "{}", format.name);
    }
}

#[test]
fn a_truncated_call_is_wrapped_only_if_the_template_needs_an_object() {
    let chat =
        [json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a"}}]})];
    let render_call = |arguments| {
        let call = format!(
            "{{% for c in m.tool_calls %}}{{{{ c.function.name ~ {arguments} | tojson }}}}{{% endfor %}}"
        );
        render(&format!("{{% for m in messages %}}{{{{ m.content }}}}{call}{{% endfor %}}"), &chat).unwrap()
    };
    assert_eq!(render_call("c.function.arguments"), r#"f"{\"a""#);
    assert_eq!(render_call("c.function.arguments.items() | list"), r#"f[["invalid_arguments", "{\"a"]]"#);
}

#[test]
fn llama_cpps_further_filters_and_methods_work() {
    let cases = [
        (r#"('{"a": [1]}' | from_json).a[0]"#, "1"),
        ("'a.b.c'.rsplit('.', 1)", "['a.b', 'c']"),
        ("' a b  c '.rsplit(none, 1) ~ ' a b '.rsplit()", "[' a b', 'c']['a', 'b']"),
        ("'aba'.removeprefix('a') ~ 'aba'.removesuffix('a')", "baab"),
        ("'xax' | lstrip('x') ~ ' b ' | strip ~ {'k': 1} | get('k')", "axb1"),
        ("tools | length", "0"),
    ];
    for (expression, expected) in cases {
        assert_eq!(render(&format!("{{{{ {expression} }}}}"), &[]).unwrap(), expected, "{expression}");
    }
}

#[test]
fn results_come_in_the_order_of_their_calls() {
    let call = |id: &str| json!({"id": id, "function": {"name": "f"}});
    let calls = |ids: [&str; 2]| json!({"role": "assistant", "tool_calls": ids.map(call)});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": id});
    // The last result matches no call, so the second turn's results stay as they are.
    let chat = [calls(["b", "a"]), result("a"), result("b"), calls(["c", "d"]), result("d"), result("x")];
    let source = "{% for m in messages if m.role == 'tool' %}{{ m.content }}{% endfor %}";
    assert_eq!(render(source, &chat).unwrap(), "badx");
    // A call without a result gets one, or the next result would seem to be its own.
    assert_eq!(render(source, &[calls(["a", "b"]), result("b")]).unwrap(), "[no result]b");
}

#[test]
fn a_developer_s_message_is_not_lost_to_a_template_that_only_names_the_role() {
    let source = "{% for m in messages if m.role != 'developer' %}{{ m.role }}: {{ m.content }}{% endfor %}";
    assert_eq!(render(source, &[json!({"role": "developer", "content": "Hi"})]).unwrap(), "system: Hi");
}

#[test]
fn printing_a_value_whole_is_right_for_tools_but_not_for_content() {
    let source = "{{ tools }}{% for m in messages %} {{ m.content if m.content is string else m.content | tojson }}\
        {% endfor %}";
    let messages = [
        json!({"role": "user", "content": [{"type": "text", "text": "Hi"}]}),
        json!({"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}),
    ];
    let chat =
        Chat { messages: &messages, tools: &[json!({"function": {"name": "f"}})], variables: &Map::new() };
    let text = ChatTemplate::from_source(source, &tokenizer()).unwrap().render_chat(&chat, false).unwrap();
    assert_eq!(text, "[{'function': {'name': 'f'}}] Hi Yes");
}

#[test]
fn malformed_messages_are_refused_with_their_place() {
    let cases = [
        (json!("Hi"), "with a role"),
        (json!({"role": "user", "content": 1}), "content must be text"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "\"image_url\""),
        (json!({"role": "user", "content": ["Hi"]}), "the type \"text\""),
        (json!({"role": "assistant", "tool_calls": [1]}), "function.name"),
        (json!({"role": "assistant", "tool_calls": {}}), "function.name"),
    ];
    for (message, cause) in cases {
        let error = render("{{ 1 }}", &[json!({"role": "user"}), message]).unwrap_err();
        assert_eq!(error.kind(), Kind::Input, "{error}");
        assert!(error.to_string().contains("messages[1]"), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_file_without_a_template_gets_chatml() {
    let template = ChatTemplate::choose(None, &Metadata::default(), &tokenizer()).unwrap();
    let text = prompt(&template, &[json!({"role": "user", "content": "Hi"})]).unwrap();
    assert_eq!(text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}

#[test]
fn a_file_without_a_template_gets_its_familys_if_it_has_the_tokens() {
    let mut metadata = recorded::vocabulary("bytes.gguf");
    metadata.set("general.architecture", "gpt-oss");
    let source = |metadata: &Metadata| {
        let tokenizer = Tokenizer::from_metadata(metadata).unwrap();
        ChatTemplate::choose(None, metadata, &tokenizer).unwrap().source().to_owned()
    };
    assert!(source(&metadata).contains("<|im_start|>"));
    let mut tokens = metadata.require::<&Strings>("tokenizer.ggml.tokens").unwrap().clone();
    let mut kinds: Vec<u32> = metadata.require("tokenizer.ggml.token_type").unwrap();
    tokens.push(b"<|channel|>");
    kinds.push(3);
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    assert!(source(&metadata).contains("Harmony"));
}

#[test]
fn a_chat_has_one_bos_whether_or_not_the_template_writes_it() {
    let tokenizer = tokenizer();
    let mut metadata = Metadata::default();
    for source in ["{{ bos_token + eos_token }}", "{{ eos_token if add_generation_prompt }}"] {
        metadata.set("tokenizer.chat_template", source);
        let template = ChatTemplate::choose(None, &metadata, &tokenizer).unwrap();
        assert_eq!(tokenizer.encode_prompt(&prompt(&template, &[]).unwrap()).unwrap(), [1, 2]);
    }
}

#[test]
fn a_raised_exception_is_an_input_error_even_from_a_macro() {
    let source =
        "{% macro check() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ check() }}";
    let error = render(source, &[]).unwrap_err();
    assert_eq!(error.kind(), Kind::Input, "{error}");
    assert!(error.to_string().ends_with(": Roles must alternate"), "{error}");
}

#[test]
fn a_template_that_cannot_load_is_the_models_fault() {
    for source in ["{% if %}", &"a".repeat(2 * MIB as usize)] {
        assert_eq!(ChatTemplate::from_source(source, &tokenizer()).unwrap_err().kind(), Kind::Model);
    }
}

#[test]
fn broken_and_endless_templates_are_errors() {
    let cases = [
        ("\n{% if %}", "template:2"),
        ("{{ strftime_now('%Q') }}", "%Q"),
        ("{{ 1 | tojson(colour=1) }}", "colour"),
        ("{% set ns = namespace() %}{% set ns.inner = ns %}{{ ns | tojson }}", "nested more than"),
        ("{% set ns = namespace(list=[]) %}{{ ns.list.append(ns.list) }}", "append takes"),
        ("{% set ns = namespace(list=[]) %}{{ ns.list.pop() }}", "no such item"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% set text = 'a' * 99999 %}{% for a in range(99999) %}{{ text }}{% endfor %}", "wrote more than"),
        (&"a".repeat(2 * MIB as usize), "larger than"),
    ];
    for (source, cause) in cases {
        let message = render(source, &[]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert!(!message.contains("--"), "only the command line may name a flag: {message}");
    }
}
