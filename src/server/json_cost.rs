//! Estimates the memory that working on a request's JSON takes, without parsing it.

use super::failure::{Outcome, refuse};

const MAX_DEPTH: usize = 64;
/// The cost of each byte of text, each value and each object or list, including the copies for the template.
pub const BYTES_PER_TEXT_BYTE: usize = 6;
const BYTES_PER_VALUE: usize = 160;
const BYTES_PER_OBJECT: usize = 640;

/// It refuses JSON that nests too deeply.
pub fn parsed_bytes(json: &[u8]) -> Outcome<usize> {
    let mut bytes = json.len() * BYTES_PER_TEXT_BYTE;
    let mut depth = 0usize;
    let mut in_string = false;
    let mut rest = json.iter();
    while let Some(byte) = rest.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = rest.next(),
            (b',', false) => bytes += BYTES_PER_VALUE,
            (b'[' | b'{', false) => {
                bytes += BYTES_PER_OBJECT;
                depth += 1;
            }
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            refuse!("the JSON nests deeper than the limit of {MAX_DEPTH} levels; flatten it");
        }
    }
    Ok(bytes)
}
