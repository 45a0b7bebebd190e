//! Says what a file is when it was given as a GGUF but does not begin with GGUF's magic number.

use std::path::Path;

use crate::error::{Error, FileCause};

const GGML_MAGICS: &[&[u8]] = &[b"lmgg", b"fmgg", b"tjgg"];
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// Those of gzip, Zstandard and xz.
const COMPRESSION_MAGICS: &[&[u8]] = &[b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"];

/// The error for the file at `path`, whose first bytes are `start`.
pub fn not_gguf(path: &Path, start: &[u8]) -> Error {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    if text.starts_with("version https://git-lfs") {
        return FileCause::GitLfsPointer(path.into()).into();
    }
    // A safetensors file begins with the 64-bit length of a JSON header. That length may look like `<` or `{`,
    // so this check comes before those for text.
    if start.get(4..10).is_some_and(|bytes| bytes == b"\0\0\0\0{\"") {
        return FileCause::Safetensors(path.into()).into();
    }
    if text.starts_with('<') {
        return FileCause::HtmlPage(path.into()).into();
    }
    let starts_with_any = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    let description = if start.is_empty() {
        "empty (0 bytes); download it again"
    } else if text.starts_with('{') {
        "JSON text (often a server's error message), not a model; download it again"
    } else if starts_with_any(GGML_MAGICS) {
        "in the GGML format that came before GGUF; download a GGUF of this model"
    } else if start.starts_with(ZIP_MAGIC) {
        "a zip archive or a PyTorch checkpoint, not a GGUF; unpack or convert it"
    } else if starts_with_any(COMPRESSION_MAGICS) {
        "compressed; unpack it first"
    } else if start.iter().all(|&byte| byte == 0) {
        "full of zeros where its header should be, as an unfinished download is; download it again"
    } else {
        "not a GGUF file: it does not begin with the letters GGUF; check the path"
    };
    Error::Model(format!("{} is {description}", path.display()))
}
