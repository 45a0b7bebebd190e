//! The readers of vocabularies, chats, schemas and grammars.

use std::path::Path;
use std::sync::LazyLock;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use preheat::unstable::{
    Chat, ChatTemplate, Format, Gbnf, Gguf, Grammar, GrammarSpec, Special, Thinking, Tokenizer, Tool,
};
use serde_json::{Map, Value, json};

use crate::model_of;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/text");
/// The text follows this in an input of `tokenizer`.
const TEXT_MARKER: &[u8] = b"\0TEXT\0";

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    Tokenizer::from_metadata(&Gguf::open(&Path::new(DATA).join("bytes.gguf")).unwrap().metadata).unwrap()
});

/// The input is a GGUF header, the marker and a text. A vocabulary that loads gives only ids that it has.
pub fn tokenizer(bytes: &[u8]) {
    let Some(end) = bytes.windows(TEXT_MARKER.len()).rposition(|window| window == TEXT_MARKER) else {
        return;
    };
    let Ok(gguf) = Gguf::open(model_of(&bytes[..end]).path()) else { return };
    let Ok(tokenizer) = Tokenizer::from_metadata(&gguf.metadata) else { return };
    for id in tokenizer.encode_prompt(&String::from_utf8_lossy(&bytes[end..])).unwrap() {
        assert!((id as usize) < tokenizer.len());
        _ = tokenizer.piece_with_special(id);
    }
}

/// The first byte chooses a template, and the rest is JSON with `messages`, `tools` and `variables`. The chat is
/// refused with a message, or becomes a prompt that can be tokenized.
pub fn chat(bytes: &[u8]) {
    static TEMPLATES: LazyLock<Vec<ChatTemplate>> = LazyLock::new(|| {
        let entries = Path::new(DATA).join("templates").read_dir().unwrap();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.sort();
        let sources = paths.iter().map(|path| std::fs::read_to_string(path).unwrap());
        sources.map(|source| ChatTemplate::from_source(&source, &TOKENIZER).unwrap()).collect()
    });
    let Some((&choice, json)) = bytes.split_first() else { return };
    let Ok(request) = serde_json::from_slice::<Value>(json) else { return };
    let list = |key| request[key].as_array().map_or(&[][..], Vec::as_slice);
    let variables = request["variables"].as_object().cloned().unwrap_or_else(Map::new);
    let chat = Chat { messages: list("messages"), tools: list("tools"), variables: &variables };
    let template = &TEMPLATES[usize::from(choice) % TEMPLATES.len()];
    if let Ok(prompt) = template.render_chat(&chat, true) {
        TOKENIZER.encode(&prompt, Special::Parse).unwrap();
    }
    if let Ok((prompt, prefill_start)) = template.render_prefill(&chat) {
        assert!(prompt.is_char_boundary(prefill_start));
    }
}

/// The input is GBNF. It is refused with a message, or becomes a grammar whose syntax llguidance accepts.
pub fn gbnf(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Ok(parsed) = Gbnf::parse(&text) else { return };
    for tries_one_lexeme in [true, false] {
        if let Ok(grammar) = parsed.build(&TOKENIZER, TOKENIZER.len(), None, tries_one_lexeme) {
            assert_is_lark(grammar);
        }
    }
}

/// The input is a chat template, a zero byte and a JSON schema. As that of the answer and as a tool's parameters, the
/// schema is refused with a message, or becomes a grammar whose syntax llguidance accepts.
pub fn schema(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Some((template, json)) = text.split_once('\0') else { return };
    let Ok(schema) = serde_json::from_str::<Value>(json) else { return };
    let tool = json!({"function": {"name": "write", "parameters": schema}});
    let tools = Vec::from_iter(Tool::new(&tool).ok().map(|_| &tool));
    let spec = GrammarSpec {
        schema: Some(&schema),
        is_schema_strict: template.contains("strict"),
        tools: &tools,
        parallel_calls: true,
        format: Some(Format::detect(template)),
        thinking: Thinking::Over,
    };
    if let Ok(grammar) = spec.build() {
        assert_is_lark(grammar);
    }
}

/// llguidance may find a grammar too large. An error of syntax means that it was written wrongly.
fn assert_is_lark(grammar: Grammar) {
    static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
        let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        factory.quiet();
        factory
    });
    // Larger ones take so long to compile that few inputs would be tried.
    if grammar.text.len() > 4096 {
        return;
    }
    if let Err(error) = FACTORY.create_parser(TopLevelGrammar::from_lark(grammar.text.clone())) {
        let message = error.to_string();
        assert!(
            !message.contains("Expected") && !message.contains("lexer error"),
            "{message}\n{}",
            grammar.text
        );
    }
}
