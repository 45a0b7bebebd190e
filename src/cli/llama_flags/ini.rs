//! The syntax of llama.cpp's INI files.

use std::ffi::OsStr;

use super::meaning::shown;

#[derive(Debug, PartialEq)]
pub struct Pair {
    pub key: String,
    pub value: String,
    /// Whether a comment began with no space before it, so that it may have been meant as a part of the value.
    pub is_cut: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Ini {
    /// The pairs before the first section, and those of `[*]`.
    pub shared: Vec<Pair>,
    pub sections: Vec<(String, Vec<Pair>)>,
}

/// As in llama.cpp, `;` and `#` begin a comment anywhere. Unlike there, quotes around a value protect them.
fn value_of(key: &str, text: &str) -> Pair {
    let is_comment = |rest: &str| rest.is_empty() || rest.starts_with([';', '#']);
    let quoted = ['"', '\''].into_iter().find_map(|quote| {
        let (inside, rest) = text.strip_prefix(quote)?.split_once(quote)?;
        is_comment(rest.trim_start()).then_some(inside)
    });
    let bare = text.split([';', '#']).next().unwrap_or_default();
    let is_cut =
        quoted.is_none() && bare.len() < text.len() && bare.ends_with(|last: char| !last.is_whitespace());
    Pair { key: key.into(), value: quoted.unwrap_or(bare.trim_end()).into(), is_cut }
}

/// An error names the line and not its text, which may hold a key.
pub fn parse(text: &str) -> Result<Ini, String> {
    let mut ini = Ini::default();
    let mut current = None;
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r']).map(str::trim)) {
        if line.is_empty() || line.starts_with([';', '#']) {
            continue;
        }
        let header = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        match (header, line.split_once('=')) {
            (Some((name, rest)), _) if rest.trim_start().starts_with([';', '#']) || rest.is_empty() => {
                let name = name.trim();
                if ini.sections.iter().any(|(earlier, _)| earlier == name) {
                    let name = shown(OsStr::new(name));
                    return Err(format!("line {number} begins a second [{name}]; rename or remove one"));
                }
                current = (name != "*").then(|| {
                    ini.sections.push((name.into(), Vec::new()));
                    ini.sections.len() - 1
                });
            }
            (None, Some((key, value)))
                if !key.trim().is_empty() && !key.trim().contains(char::is_whitespace) =>
            {
                let pairs = current.map_or(&mut ini.shared, |index| &mut ini.sections[index].1);
                pairs.push(value_of(key.trim(), value.trim()));
            }
            _ => return Err(format!("line {number} is not `[name]`, `key = value` or a comment")),
        }
    }
    Ok(ini)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_spaces_and_comments_change_nothing() {
        let clean = parse("a=1\n[*]\nb=two words\n[x/y:Q4_0]\nc={\"k\": \"v\"}\n").unwrap();
        assert_eq!((clean.shared.len(), &*clean.sections[0].0), (2, "x/y:Q4_0"));
        assert_eq!(clean.sections[0].1[0].value, r#"{"k": "v"}"#);
        let messy =
            "; top\n\n  a = 1 # one\n[ * ] ; all\n\tb = 'two words'\t\n#[z]\n[x/y:Q4_0]\nc = {\"k\": \"v\"}";
        for end in ["\n", "\r\n", "\r"] {
            assert_eq!(parse(&messy.replace('\n', end)).unwrap(), clean);
        }
    }

    #[test]
    fn a_comment_begins_anywhere_outside_quotes() {
        let pairs = parse("a = top_k;min_p\nb = \"top_k;min_p\" ; why\nc = ; none").unwrap().shared;
        let values: Vec<_> = pairs.iter().map(|pair| (&*pair.value, pair.is_cut)).collect();
        assert_eq!(values, [("top_k", true), ("top_k;min_p", false), ("", false)]);
    }

    #[test]
    fn a_wrong_line_is_named_by_its_number() {
        for wrong in ["secret", "[open", "= 1", "[a] b", "two words = 1", "[first]"] {
            let message = parse(&format!("[first]\r\n\r\n{wrong}")).unwrap_err();
            assert!(message.starts_with("line 3 ") && !message.contains("secret"), "{message}");
        }
    }
}
