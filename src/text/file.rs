//! The text of a prompt file, whichever editor saved it.

const REMEDY: &str = "save it as UTF-8 text";

/// Decodes UTF-8, or UTF-16 with a byte-order mark, and drops the mark. Line endings and whitespace are kept.
///
/// The error completes the sentence "FILE …" with the cause, its byte offset and the remedy.
pub fn decode_file(bytes: &[u8]) -> Result<String, String> {
    let decoded = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => {
            Err("is UTF-32, by the byte-order mark at byte 0".to_owned())
        }
        [0xFF, 0xFE, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] => decode_utf16(bytes, u16::from_be_bytes),
        _ => decode_utf8(bytes),
    };
    let mut text = decoded.map_err(|cause| format!("{cause}; {REMEDY}"))?;
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(text)
}

fn decode_utf8(bytes: &[u8]) -> Result<String, String> {
    // ASCII in UTF-16 is also valid UTF-8: only its zero bytes give it away.
    if let Some(offset) = bytes.iter().position(|&byte| byte == 0) {
        let kind = if looks_like_utf16(bytes) { "UTF-16 without a byte-order mark" } else { "binary data" };
        return Err(format!("looks like {kind}: byte {offset} is zero"));
    }
    str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
        let offset = error.valid_up_to();
        match error.error_len() {
            Some(_) => format!("is not UTF-8: byte {offset} is {:#04X}", bytes[offset]),
            None => format!("is not UTF-8, or is cut short: it ends in half a character at byte {offset}"),
        }
    })
}

/// In UTF-16, mostly Latin text has many zero bytes, nearly all at even offsets or nearly all at odd ones.
fn looks_like_utf16(bytes: &[u8]) -> bool {
    let count_zeros = |first| bytes.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let even = count_zeros(0);
    let odd = count_zeros(1);
    bytes.len().is_multiple_of(2) && even.max(odd) > 1 + 4 * even.min(odd)
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    let mut offset = 0;
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        match character {
            Ok('\0') => {
                return Err(format!("looks like binary data: the character at byte {offset} is zero"));
            }
            Ok(character) => {
                text.push(character);
                offset += 2 * character.len_utf16();
            }
            Err(_) => return Err(format!("is damaged UTF-16: it has a lone surrogate at byte {offset}")),
        }
    }
    if !rest.is_empty() {
        return Err(format!("is damaged UTF-16: it ends in half a character at byte {offset}"));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_the_mark_and_nothing_else() {
        let text = " é\r\n🦀\u{FEFF}\\n\n\n";
        let marked = format!("\u{FEFF}{text}");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        for bytes in [text.as_bytes(), marked.as_bytes(), &utf16(u16::to_le_bytes), &utf16(u16::to_be_bytes)]
        {
            assert_eq!(decode_file(bytes).unwrap(), text);
        }
        assert_eq!(decode_file(b"").unwrap(), "");
    }

    #[test]
    fn names_the_cause_and_the_offset() {
        let cases: [(&[u8], &str); 10] = [
            (b"caf\xE9 au lait", "not UTF-8: byte 3 is 0xE9"),
            (b"\xEF\xBB\xBFa\xFFb", "byte 4 is 0xFF"),
            (b"ab\xE2\x82", "half a character at byte 2"),
            (b"h\0i\0", "UTF-16 without a byte-order mark: byte 1"),
            (b"\0h\0\xE9", "UTF-16 without a byte-order mark: byte 0"),
            (b"GGUF\x03\0\0\0", "binary data: byte 5"),
            (b"\xFF\xFE\0\0a\0\0\0", "UTF-32"),
            (b"\xFF\xFE\x3E\xD8\x80\xDD\x3E\xD8a\0", "lone surrogate at byte 6"),
            (b"\xFF\xFEa\0b", "half a character at byte 4"),
            (b"\xFF\xFEa\0\0\0", "character at byte 4 is zero"),
        ];
        for (bytes, cause) in cases {
            let message = decode_file(bytes).unwrap_err();
            assert!(message.contains(cause) && message.ends_with(REMEDY), "{message}");
        }
    }
}
