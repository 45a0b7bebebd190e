//! Checks of preheat's readers of untrusted input, for `cargo fuzz`. `docs/testing.md` says how to run them.
//!
//! There is one function for each target. It panics if the reader accepts an input and gives a wrong result.

mod text;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use clap::{CommandFactory, Parser as _};
use preheat::unstable::{
    ExpertTable, Files, Format, Gguf, LoadFlags, Parser, Part, Profile, ProfilePath, SamplingFlags, Tool,
    Trace, read_uint16, translate,
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
pub use text::{chat, gbnf, schema, tokenizer};

/// A header is padded to this size, which is enough for the recorded models whose headers seed the corpus.
const PADDED_BYTES: u64 = 1 << 26;

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn model_of(header: &[u8]) -> NamedTempFile {
    let file = file_of(header);
    file.as_file().set_len(PADDED_BYTES).unwrap();
    file
}

/// A header that opens has its tensors, and its experts, inside the file.
pub fn gguf(bytes: &[u8]) {
    let Ok(gguf) = Gguf::open(model_of(bytes).path()) else { return };
    assert!(gguf.tensors().iter().all(|tensor| tensor.extent.end() <= PADDED_BYTES));
    // Printing a value, as `preheat inspect` does, must not panic.
    for (_, value) in gguf.metadata.iter() {
        _ = value.to_string();
    }
    let Ok(table) = ExpertTable::read(&gguf) else { return };
    for expert in table.grid.ids() {
        assert_eq!(table.all_of(expert, |extent| Some(extent.end() <= PADDED_BYTES)), Some(true));
    }
}

/// Any profile gives counts that fit the model.
pub fn profile(bytes: &[u8]) {
    static MODEL: LazyLock<(Files, ExpertTable)> = LazyLock::new(|| {
        let model = model_of(include_bytes!("../../tests/data/models/granitemoe/header.gguf"));
        let files = Files::open(model.path()).unwrap();
        let table = ExpertTable::read(&files.gguf).unwrap();
        (files, table)
    });
    let (files, table) = &*MODEL;
    let file = file_of(bytes);
    let (_, counts) = Profile::open(&ProfilePath::At(file.path().into()), files, table).unwrap();
    assert_eq!(counts.uses.len(), table.grid.count());
    assert!(counts.uses.iter().all(|&uses| uses <= counts.tokens));
}

/// A trace that is accepted can be played, and no eviction order beats the optimum.
pub fn trace(bytes: &[u8]) {
    let Ok((shape, choices)) = read_uint16(bytes) else { return };
    let Ok(trace) = Trace::new(&shape, choices, None) else { return };
    let total = trace.grid().count();
    let slots = (total / 4).max(2).min(total);
    assert!(trace.lru_hit_rate(slots) <= trace.optimal_hit_rate(slots));
    // The first use of an expert is always a miss.
    assert!(trace.hit_rate(slots) < 1.0);
    assert!(trace.in_vram(&[slots]).hit_rate() < 1.0);
}

/// The input, split at spaces, is a command line, in which a word like `LLAMA_X=1` is a variable. What follows a zero
/// byte is a preset. It is refused with a message, or becomes settings.
pub fn flags(bytes: &[u8]) {
    #[derive(clap::Parser)]
    #[command(args_override_self = true)]
    enum Arguments {
        Serve {
            #[command(flatten)]
            load: LoadFlags,
            #[command(flatten)]
            sampling: SamplingFlags,
        },
    }
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let (line, preset) = (parts.next().unwrap_or_default(), parts.next().map(file_of));
    // The only file that may be read is the preset that was just written.
    if String::from_utf8_lossy(line).to_lowercase().replace('_', "-").contains("models-preset") {
        return;
    }
    let text = |bytes: &[u8]| OsString::from_vec(bytes.into());
    let mut words = Vec::from(["preheat", "serve", "-m", "model.gguf"].map(OsString::from));
    words.extend(preset.iter().flat_map(|file| ["--models-preset".into(), file.path().into()]));
    let mut variables = Vec::new();
    for word in line.split(|&byte| byte == b' ') {
        match word.iter().position(|&byte| byte == b'=').filter(|_| word.starts_with(b"LLAMA_")) {
            Some(equals) => variables.push((text(&word[..equals]), text(&word[equals + 1..]))),
            None => words.push(text(word)),
        }
    }
    let translated = translate(&Arguments::command(), words.into_iter(), variables.into_iter());
    _ = translated.refusal();
    _ = translated.notices().count();
    match Arguments::try_parse_from(&translated.arguments) {
        Ok(Arguments::Serve { load, sampling }) => {
            _ = load.settings();
            _ = sampling.over(preheat::Sampling::default()).validate();
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

/// The input is a chat template, a zero byte and a reply. The reply parses to the same parts whether it arrives
/// whole or a character at a time, and the arguments of its tool calls are JSON objects.
pub fn reply(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Some((template, reply)) = text.split_once('\0') else { return };
    let characters = reply.split_inclusive(|_| true);
    assert_eq!(parse_reply(template, [reply]), parse_reply(template, characters));
}

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    /// The name and the arguments of each tool call.
    calls: Vec<(String, String)>,
}

fn parse_reply<'a>(template: &str, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
    let format = Format::detect(template);
    let parameters = json!({"properties": {"line": {"type": "integer"}}});
    let tool = Tool::new(&json!({"function": {"name": "write", "parameters": parameters}})).unwrap();
    let mut parser = Parser::new(format, format.thinking_after(template), vec![tool], false);
    let mut parts = Vec::new();
    for piece in pieces {
        parser.push(piece, false, &mut parts);
    }
    parser.push("", true, &mut parts);

    let mut reply = Reply::default();
    for part in parts {
        match part {
            Part::Reasoning(text) => reply.reasoning += &text,
            Part::Content(text) => reply.content += &text,
            Part::CallStart(_) | Part::Arguments(_) => {}
            Part::Call(call) => {
                assert!(serde_json::from_str::<Value>(&call.arguments).unwrap().is_object());
                reply.calls.push((call.name, call.arguments));
            }
        }
    }
    reply
}
