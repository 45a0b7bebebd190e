//! A model's name on the hub, as users write it.

use std::fmt;
use std::str::FromStr;

/// The hub's own limit for a user's or a repository's name.
const MAX_NAME_BYTES: usize = 96;

/// `USER/REPO[:QUANT]`. Both names are safe in a URL and in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(super) user: String,
    pub(super) name: String,
    /// A quant such as `Q4_K_M`, or a file's name. It is only compared with the repository's file names, and never
    /// becomes part of a URL or a path.
    pub(super) quant: Option<String>,
}

impl Reference {
    /// The same repository, with the file at this path in it chosen in place of a quant.
    pub fn with_file(self, path: &str) -> Self {
        Self { quant: Some(path.into()), ..self }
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

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |why: &str| format!("{text:?} {why}; write USER/REPO or USER/REPO:QUANT");
        if text.contains("://") {
            return Err(invalid("is a web address"));
        }
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        let (user, name) = repository.split_once('/').unwrap_or_default();
        if !is_valid_name(user) || !is_valid_name(name) {
            return Err(invalid("is not a repository's name"));
        }
        if quant.is_some_and(|quant| quant.is_empty() || quant.contains(|c: char| c.is_control() || c == ':'))
        {
            return Err(invalid("has no quant after its colon"));
        }
        // llama.cpp and Ollama write `:latest` for the default quant.
        let quant = quant.filter(|quant| !quant.eq_ignore_ascii_case("latest"));
        Ok(Self { user: user.into(), name: name.into(), quant: quant.map(Into::into) })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.repository())?;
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
        for text in ["a/b", "some-one/Model_3.1-GGUF:UD-Q4_K_XL", "a/b:Q8_0/model.gguf"] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
        assert_eq!("a/b:latest".parse::<Reference>(), "a/b".parse());
    }

    #[test]
    fn refuses_what_is_no_reference() {
        let long = format!("a/{}", "b".repeat(MAX_NAME_BYTES + 1));
        let wrong =
            ["", "a", "a/", "/b", "a/b/c", "../b", "a/..", "a--b/c", "a/b c", "a/b?x", "a/b:", "a/b:c:d"];
        for text in wrong.into_iter().chain([&*long, "https://example.org/a/b"]) {
            assert!(text.parse::<Reference>().unwrap_err().contains("write USER/REPO"), "{text}");
        }
    }
}
