//! One function for each target. Each panics where a reader breaks its promise.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use clap::{CommandFactory, Parser as _};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::cli::flags::{LoadFlags, SamplingFlags};
use crate::cli::{llama_flags, npy};
use crate::gguf::Gguf;
use crate::residency::{ExpertTable, Profile, Trace};
use crate::settings::ProfilePath;
use crate::storage::Files;
use crate::text::reply::{Format, Parser, Part, Tool};

/// Longer than the recorded models, whose headers are the first inputs.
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
    gguf.metadata.iter().for_each(|(_, value)| drop(value.to_string()));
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
    let ((files, table), file) = (&*MODEL, file_of(bytes));
    let (_, counts) = Profile::open(&ProfilePath::At(file.path().into()), files, table).unwrap();
    assert_eq!(counts.uses.len(), table.grid.count());
    assert!(counts.uses.iter().all(|&uses| uses <= counts.tokens));
}

/// A trace that is accepted can be played, and no eviction order beats the optimum.
pub fn trace(bytes: &[u8]) {
    let Ok((shape, choices)) = npy::read_uint16(bytes) else { return };
    let Ok(trace) = Trace::new(&shape, choices, None) else { return };
    let total = trace.grid().count();
    let slots = (total / 4).max(2).min(total);
    assert!(trace.lru_hit_rate(slots) <= trace.optimal_hit_rate(slots));
    assert!(trace.hit_rate(slots) < 1.0 && trace.in_vram(&[slots]).hit_rate() < 1.0);
}

/// Words between spaces are refused, or become settings.
pub fn flags(bytes: &[u8]) {
    #[derive(clap::Parser)]
    #[command(args_override_self = true)]
    struct Arguments {
        #[command(flatten)]
        load: LoadFlags,
        #[command(flatten)]
        sampling: SamplingFlags,
    }
    let line = [b"preheat -m model.gguf ", bytes].concat();
    let words = line.split(|&byte| byte == b' ').map(|word| OsString::from_vec(word.into()));
    let translated = llama_flags::translate(&Arguments::command(), words);
    _ = (translated.refusal(), translated.notices().count());
    match Arguments::try_parse_from(&translated.arguments) {
        Ok(Arguments { load, sampling }) => _ = (load.settings(), sampling.sampling().validate()),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

/// What comes before a zero byte stands for the template. The rest is the same reply whole or a character at a time,
/// and the arguments of its calls are objects.
pub fn reply(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Some((template, text)) = text.split_once('\0') else { return };
    let (format, schema) = (Format::detect(template), json!({"properties": {"line": {"type": "integer"}}}));
    let read = |pieces: &mut dyn Iterator<Item = &str>| {
        let tool = Tool { name: "write".into(), parameters: schema.clone() };
        let mut parser = Parser::new(format, format.thinking_after(template), vec![tool], false);
        let (mut parts, mut reasoning, mut content, mut calls) =
            (vec![], String::new(), String::new(), vec![]);
        pieces.for_each(|piece| parser.push(piece, false, &mut parts));
        parser.push("", true, &mut parts);
        for part in parts {
            match part {
                Part::Reasoning(text) => reasoning += &text,
                Part::Content(text) => content += &text,
                Part::Call(call) => {
                    assert!(serde_json::from_str::<Value>(&call.arguments).unwrap().is_object());
                    calls.push((call.name, call.arguments));
                }
            }
        }
        (reasoning, content, calls)
    };
    assert_eq!(read(&mut [text].into_iter()), read(&mut text.split_inclusive(|_| true)));
}
