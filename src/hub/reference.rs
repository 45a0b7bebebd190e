//! A model's name on the hub, as users write it.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

/// The hub's own limit for a user's or a repository's name.
const MAX_NAME_BYTES: usize = 96;

/// What may stand before the hub's host, and the ways to write that host.
const SCHEMES: [&str; 2] = ["https://", "http://"];
const HOSTS: [&str; 5] = ["hf.co/", "huggingface.co/", "www.huggingface.co/", "hf://models/", "hf://"];

/// `USER/REPO[@REVISION][:QUANT]`, or an address on the hub. The names and the revision are safe in a URL and in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(super) user: String,
    pub(super) name: String,
    /// A branch, a tag or a commit, if it is not `main`.
    pub(super) revision: Option<String>,
    /// A quant such as `Q4_K_M`, or a file's or a folder's name. It is only compared with the repository's file names, and never
    /// becomes part of a URL or a path.
    pub(super) quant: Option<String>,
}

impl Reference {
    /// The same repository, with the file at this path in it chosen in place of a quant.
    pub fn with_file(self, path: &str) -> Self {
        Self { quant: Some(path.into()), ..self }
    }

    /// Whether it names a quant, a file or a folder, and not only a repository.
    pub(crate) fn has_quant(&self) -> bool {
        self.quant.is_some()
    }

    /// `USER/REPO`.
    pub(super) fn repository(&self) -> String {
        format!("{}/{}", self.user, self.name)
    }
}

/// Whether this can be a user's or a repository's name. It may not contain `--`, which stands for the slash in the
/// names of the cache's folders.
fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !name.starts_with(['-', '.'])
        && !name.ends_with(['-', '.'])
        && !name.contains("--")
        && !name.contains("..")
}

fn strip_any<'a>(text: &'a str, prefixes: &[&str]) -> Option<&'a str> {
    prefixes.iter().find_map(|prefix| {
        let (start, rest) = text.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    })
}

/// Rewrites what follows the host in an address as `USER/REPO[@REVISION][:QUANT]`. The address may be that of the
/// repository's page, of a folder's or a file's page, or of a download.
fn shorten_address(address: &str) -> String {
    let address = address.split('#').next().unwrap_or_default();
    let (path, query) = address.split_once('?').unwrap_or((address, ""));
    let parts = Vec::from_iter(path.trim_end_matches('/').split('/'));
    let short = match parts[..] {
        [_, name, ..] if name.contains(':') => path.to_owned(),
        [user, name, "resolve" | "blob" | "tree", revision] => format!("{user}/{name}@{revision}"),
        [user, name, "resolve" | "blob" | "tree", revision, ..] => {
            format!("{user}/{name}@{revision}:{}", parts[4..].join("/"))
        }
        [user, name, .., file] if file.ends_with(".gguf") => {
            format!("{user}/{name}:{}", parts[2..].join("/"))
        }
        _ => parts.join("/"),
    };
    // A click on a quant in a repository's page adds its file to the address.
    let shown = query.split('&').find_map(|parameter| parameter.strip_prefix("show_file_info="));
    let short = match shown {
        Some(file) => format!("{}:{file}", short.split(':').next().unwrap_or_default()),
        None => short,
    };
    percent_decode_str(&short).decode_utf8_lossy().into_owned()
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |why: &str| format!("{text:?} {why}; write USER/REPO or USER/REPO:QUANT");
        let text = text.trim();
        let short = match strip_any(strip_any(text, &SCHEMES).unwrap_or(text), &HOSTS) {
            Some(address) => shorten_address(address),
            None if text.contains("://") => {
                return Err(invalid("is not on the Hugging Face Hub (MODEL_ENDPOINT names a mirror)"));
            }
            None => text.to_owned(),
        };
        let (repository, quant) = split_optional(&short, ':');
        let (repository, revision) = split_optional(repository, '@');
        let (user, name) = repository.split_once('/').unwrap_or_default();
        if !is_valid_name(user) || !is_valid_name(name) {
            return Err(invalid("is not a repository's name"));
        }
        if revision.is_some_and(|revision| !revision.split('/').all(is_valid_name)) {
            return Err(invalid("names no valid branch, tag or commit"));
        }
        if quant.is_some_and(|quant| quant.is_empty() || quant.contains(|c: char| c.is_control() || c == ':'))
        {
            return Err(invalid("has no quant after its colon"));
        }
        Ok(Self {
            user: user.into(),
            name: name.into(),
            revision: revision.filter(|&revision| revision != "main").map(Into::into),
            // llama.cpp and Ollama write `:latest` for the default quant.
            quant: quant.filter(|quant| !quant.eq_ignore_ascii_case("latest")).map(Into::into),
        })
    }
}

/// The text before the first `separator`, and that after it if there is one.
fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.repository())?;
        if let Some(revision) = &self.revision {
            write!(out, "@{revision}")?;
        }
        if let Some(quant) = &self.quant {
            write!(out, ":{quant}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_what_it_parsed() {
        for text in ["a/b", "some-one/Model_3.1-GGUF:UD-Q4_K_XL", "a/b:Q8_0/model.gguf", "a/b@v2:Q8_0"] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
        assert_eq!("a/b:latest".parse::<Reference>(), "a/b".parse());
    }

    #[test]
    fn reads_addresses_as_people_paste_them() {
        for (text, expected) in [
            ("hf.co/a/b:UD-Q4_K_XL", "a/b:UD-Q4_K_XL"),
            ("HF.co/a/b:Q8_0/m.gguf", "a/b:Q8_0/m.gguf"),
            (" huggingface.co/a/b\r\n", "a/b"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("https://www.huggingface.co/a/b?local-app=llama.cpp#usage", "a/b"),
            ("https://huggingface.co/a/b/tree/main", "a/b"),
            ("https://huggingface.co/a/b/tree/main/UD-Q2_K_XL", "a/b:UD-Q2_K_XL"),
            ("https://huggingface.co/a/b/blob/main/Q8_0/m%20x.gguf", "a/b:Q8_0/m x.gguf"),
            ("https://hf.co/a/b/resolve/main/m.gguf?download=true", "a/b:m.gguf"),
            ("https://huggingface.co/a/b/resolve/refs%2Fpr%2F3/m.gguf", "a/b@refs/pr/3:m.gguf"),
            ("https://huggingface.co/a/b?show_file_info=Q8_0%2Fm.gguf", "a/b:Q8_0/m.gguf"),
            ("hf://a/b@v2/Q8_0/m.gguf", "a/b@v2:Q8_0/m.gguf"),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn refuses_what_is_no_reference() {
        let long = format!("a/{}", "b".repeat(MAX_NAME_BYTES + 1));
        let wrong =
            ["", "a", "a/", "/b", "a/b/c", "../b", "a/..", "a--b/c", "a/b c", "a/b?x", "a/b:", "a/b:c:d"];
        let addresses = [
            "https://example.org/a/b",
            "hf.co/a",
            "hf.co/datasets/a/b",
            "hf.co/a/b/tree/..%2Fx",
            "a/b@",
            "a/b/c.gguf",
        ];
        for text in wrong.into_iter().chain(addresses).chain([&*long]) {
            assert!(text.parse::<Reference>().unwrap_err().contains("write USER/REPO"), "{text}");
        }
    }
}
