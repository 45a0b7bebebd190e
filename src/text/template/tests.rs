//! Templates against what `transformers` rendered, and their limits.

use serde_json::json;

use super::*;
use crate::text::recorded;

fn tokenizer() -> Tokenizer {
    Tokenizer::from_metadata(&recorded::vocabulary("characters.gguf")).unwrap()
}

fn render(source: &str, messages: &[Json]) -> Result<String> {
    ChatTemplate::from_source(source, &tokenizer())?.prompt(messages)
}

#[test]
fn renders_as_transformers_does() {
    let (messages, cases): (Vec<Json>, Vec<(String, String)>) = recorded::json("templates.json");
    assert!(cases.len() > 10);
    for (source, expected) in cases {
        assert_eq!(render(&source, &messages).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_file_without_a_template_gets_chatml() {
    let template = ChatTemplate::choose(None, &Metadata::default(), &tokenizer()).unwrap();
    let text = template.prompt(&[json!({"role": "user", "content": "Hi"})]).unwrap();
    assert_eq!(text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}

#[test]
fn a_chat_has_one_bos_whether_or_not_the_template_writes_it() {
    let (tokenizer, mut metadata) = (tokenizer(), Metadata::default());
    for source in ["{{ bos_token + eos_token }}", "{{ eos_token if add_generation_prompt }}"] {
        metadata.set("tokenizer.chat_template", source);
        let template = ChatTemplate::choose(None, &metadata, &tokenizer).unwrap();
        assert_eq!(tokenizer.encode_prompt(&template.prompt(&[]).unwrap()).unwrap(), [1, 2]);
    }
}

#[test]
fn a_refusal_is_the_chats_fault_even_from_a_macro() {
    let source =
        "{% macro check() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ check() }}";
    let error = render(source, &[]).unwrap_err();
    assert!(matches!(&error, Error::Input(text) if text.ends_with(": Roles must alternate")), "{error}");
}

#[test]
fn broken_and_endless_templates_are_errors() {
    let cases = [
        ("\n{% if %}", "template:2"),
        ("{{ strftime_now('%Q') }}", "%Q"),
        ("{{ 1 | tojson(colour=1) }}", "colour"),
        ("{% set ns = namespace() %}{% set ns.inner = ns %}{{ ns | tojson }}", "nested more than"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% set text = 'a' * 99999 %}{% for a in range(99999) %}{{ text }}{% endfor %}", "wrote more than"),
        (&"a".repeat(2 * MIB as usize), "larger than"),
    ];
    for (source, cause) in cases {
        let message = render(source, &[]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
