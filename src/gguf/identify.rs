//! Says what a file is when it is not the GGUF that it was taken for.

/// Completes "FILE is …" from the file's first bytes, with the remedy.
pub fn describe(start: &[u8]) -> &'static str {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let starts = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    if start.is_empty() {
        "empty (0 bytes); download it again"
    } else if text.starts_with("version https://git-lfs") {
        "a Git LFS pointer, not the model; run `git lfs pull`, or download it with `preheat pull`"
    } else if start.get(4..10).is_some_and(|bytes| bytes == b"\0\0\0\0{\"") {
        "a safetensors file, not a GGUF; pass its repository with -hf, or convert it to GGUF"
    } else if text.starts_with('<') {
        "an HTML page, not a model; download from the file's /resolve/ link, or use `preheat pull`"
    } else if text.starts_with('{') {
        "JSON text (often a server's error message), not a model; download it again"
    } else if starts(&[b"lmgg", b"fmgg", b"tjgg"]) {
        "in the GGML format that came before GGUF; download a GGUF of this model"
    } else if starts(&[b"PK\x03\x04"]) {
        "a zip archive or a PyTorch checkpoint, not a GGUF; unpack or convert it"
    } else if starts(&[b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"]) {
        "compressed; unpack it first"
    } else if start.iter().all(|&byte| byte == 0) {
        "full of zeros where its header should be, as an unfinished download is; download it again"
    } else {
        "not a GGUF file: it does not begin with the letters GGUF; check the path"
    }
}
