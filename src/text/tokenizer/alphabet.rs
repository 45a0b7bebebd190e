//! How a vocabulary spells text.

/// SentencePiece's sign for a space.
const SPACE_SIGN: &str = "▁";

/// The character for each byte: itself if it is visible in Latin-1, else the next free one from U+0100.
const CHARACTERS: [char; 256] = {
    let mut characters = ['\0'; 256];
    let (mut byte, mut spare) = (0, 0x100);
    while byte < 256 {
        if matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            characters[byte] = byte as u8 as char;
        } else {
            characters[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    characters
};

/// The inverse of [`CHARACTERS`], by code point.
const BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHARACTERS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// The characters in which ordinary tokens and merges are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one visible character for each byte.
    Bytes,
    /// SentencePiece's: the text itself with a sign for each space, and tokens such as `<0x0A>` for the rest.
    Characters,
}

impl Alphabet {
    /// Appends the spelling of `text`.
    pub fn spell(self, text: &str, out: &mut String) {
        match self {
            Self::Bytes => out.extend(text.bytes().map(|byte| CHARACTERS[usize::from(byte)])),
            Self::Characters => out.push_str(&text.replace(' ', SPACE_SIGN)),
        }
    }

    /// Appends the bytes that `spelling` stands for. What is not in the alphabet stands for itself.
    pub fn read(self, spelling: &[u8], out: &mut Vec<u8>) {
        for chunk in spelling.utf8_chunks() {
            for character in chunk.valid().chars() {
                let byte = match self {
                    Self::Bytes => BYTES.get(character as usize).copied().flatten(),
                    Self::Characters => SPACE_SIGN.starts_with(character).then_some(b' '),
                };
                match byte {
                    Some(byte) => out.push(byte),
                    None => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                }
            }
            out.extend_from_slice(chunk.invalid());
        }
    }
}

/// The byte that a token such as `<0x0A>` stands for.
pub fn byte_of_token(spelling: &[u8]) -> Option<u8> {
    let digits = spelling.strip_prefix(b"<0x")?.strip_suffix(b">")?;
    u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
