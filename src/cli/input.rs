//! Reads the files that flags name. The path `-` is standard input.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, IoContext, Result, fail};
use crate::size::{MIB, Size};
use crate::text;

/// The largest prompt, text or trace that is read.
const MAX_INPUT_BYTES: u64 = 1024 * MIB;

pub fn is_standard_input(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn name(path: &Path) -> String {
    if is_standard_input(path) { "standard input".into() } else { path.display().to_string() }
}

fn read_at_most(path: &Path, limit_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match is_standard_input(path) {
        true => std::io::stdin().take(limit_bytes + 1).read_to_end(&mut bytes),
        false => File::open(path).and_then(|file| file.take(limit_bytes + 1).read_to_end(&mut bytes)),
    };
    if read.doing(|| format!("read {}", name(path)))? as u64 > limit_bytes {
        fail!(Input, "{} is larger than the limit of {}; use a part of it", name(path), Size(limit_bytes));
    }
    Ok(bytes)
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_INPUT_BYTES)
}

pub fn read_text(path: &Path) -> Result<String> {
    read_small_text(path, MAX_INPUT_BYTES)
}

pub fn read_small_text(path: &Path, limit_bytes: u64) -> Result<String> {
    let bytes = read_at_most(path, limit_bytes)?;
    text::decode_file(&bytes).map_err(|why| Error::Input(format!("{} {why}", name(path))))
}

/// Reads a file as a prompt. Line ends become `\n`, and the last one is dropped, as in llama.cpp.
pub fn read_prompt(path: &Path) -> Result<String> {
    let text = read_text(path)?.replace("\r\n", "\n").replace('\r', "\n");
    if text.trim().is_empty() {
        fail!(Input, "{} is empty; write the prompt in it", name(path));
    }
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
