//! The ways in which llama.cpp writes the values of flags.

/// Reads llama.cpp's words for true and false, in any letter case, and `yes` and `no`.
pub fn boolean(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "on" | "enabled" | "true" | "1" | "yes" | "y" | "t" => Some(true),
        "off" | "disabled" | "false" | "0" | "no" | "n" | "f" => Some(false),
        _ => None,
    }
}

pub fn on_or_off(text: &str) -> Result<bool, &'static str> {
    boolean(text).ok_or("write on or off")
}

/// On, off, or `None` for auto.
#[derive(Clone, Copy)]
pub struct Tristate(pub Option<bool>);

pub fn tristate(text: &str) -> Result<Tristate, &'static str> {
    match boolean(text) {
        None if !text.eq_ignore_ascii_case("auto") && text != "-1" => Err("write on, off or auto"),
        choice => Ok(Tristate(choice)),
    }
}

/// Splits a list at its commas. An item in double quotes may hold commas, and `""` for a quote.
pub fn csv(text: &str) -> Vec<String> {
    let mut items = Vec::new();
    let mut item = String::new();
    let mut is_quoted = false;
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if is_quoted && characters.next_if_eq(&'"').is_some() => item.push('"'),
            '"' if is_quoted || item.is_empty() => is_quoted = !is_quoted,
            ',' if !is_quoted => items.push(std::mem::take(&mut item)),
            other => item.push(other),
        }
    }
    items.push(item);
    items
}

/// Replaces `\n`, `\r`, `\t`, `\'`, `\"`, `\\` and `\xHH`. Any other backslash stays.
pub fn unescape(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    while let [first, ..] = rest {
        let (byte, length) = match rest {
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\'' | b'"' | b'\\'), ..] => (*quoted, 2),
            [b'\\', b'x', high, low, ..] => match (digit(high), digit(low)) {
                (Some(high), Some(low)) => ((16 * high + low) as u8, 4),
                _ => (*first, 1),
            },
            _ => (*first, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_protect_commas_in_a_list() {
        assert_eq!(csv(r#"a,"b, c","d ""e""",f"g,"#), ["a", "b, c", r#"d "e""#, r#"f"g"#, ""]);
    }

    #[test]
    fn only_known_escapes_are_replaced() {
        assert_eq!(unescape(r"a\n\t\\n\xC3\xa9\xZZ\q é\"), "a\n\t\\né\\xZZ\\q é\\");
    }
}
