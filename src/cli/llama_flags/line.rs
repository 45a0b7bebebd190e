//! Reads the arguments after the subcommand.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::Translated;
use super::meaning::{Meaning, Setting, Subcommand, shown};
use super::table::{self, Arity, Handling, Query};
use crate::hub::Reference;
use crate::os;

#[derive(Default)]
pub struct Line<'a> {
    pub settings: Vec<Setting<'a>>,
    /// The subcommand's own positional arguments.
    pub positionals: Vec<OsString>,
    /// If the line has one, nothing else counts.
    pub query: Option<Query>,
}

pub fn read<'a>(subcommand: Subcommand<'a>, words: Vec<OsString>, out: &mut Translated) -> Line<'a> {
    let mut reader = Reader { subcommand, words: words.into(), line: Line::default(), out };
    let mut bare_words = Vec::new();
    while let Some(word) = reader.words.pop_front() {
        match word.to_str() {
            Some("--") => bare_words.extend(reader.words.drain(..)),
            Some(text) if query_of(text).is_some() => reader.line.query = query_of(text),
            Some(text) if is_like_a_flag(&word) => reader.flag(text),
            None if is_like_a_flag(&word) => reader.flag_with_raw_value(&word),
            _ => bare_words.push(word),
        }
    }
    for word in bare_words {
        reader.bare_word(word);
    }
    reader.line
}

pub fn query_of(name: &str) -> Option<Query> {
    let Handling::Query(query) = table::find(name)?.form.handling else { return None };
    // The short spelling gives a shorter help.
    Some(if name == "-h" { Query { flag: "-h", ..query } } else { query })
}

struct Reader<'a, 'b> {
    subcommand: Subcommand<'a>,
    words: VecDeque<OsString>,
    line: Line<'a>,
    out: &'b mut Translated,
}

/// A negative number is not a flag, and neither is the `-` that stands for standard input.
fn is_like_a_flag(word: &OsStr) -> bool {
    matches!(word.as_encoded_bytes(), [b'-', next, ..] if !next.is_ascii_digit() && *next != b'.')
}

fn is_like_a_model(word: &OsStr) -> bool {
    let word = word.to_string_lossy().to_ascii_lowercase();
    word.ends_with(".gguf") || word.contains(std::path::is_separator)
}

/// Whether a bare word names a repository. A file of that name wins, and so does a folder with the user's name.
fn is_repository(word: &OsStr) -> bool {
    let Some(text) = word.to_str() else { return false };
    let first_part = text.split('/').next().unwrap_or_default();
    let is_like_a_file = text.to_ascii_lowercase().ends_with(".gguf") && !text.contains(':');
    let is_local = Path::new(text).exists() || (Path::new(first_part).is_dir() && !text.contains(':'));
    !is_like_a_file && !is_local && text.parse::<Reference>().is_ok()
}

/// llama.cpp takes underscores for the hyphens of a long name.
fn with_hyphens(name: &str) -> String {
    if name.starts_with("--") { name.replace('_', "-") } else { name.into() }
}

impl<'a> Reader<'a, '_> {
    /// Reads one flag, which may have its value attached.
    fn flag(&mut self, text: &str) {
        let (name, attached) = text.split_once('=').map_or((text, None), |pair| (pair.0, Some(pair.1)));
        let setting = match (self.subcommand.meaning(&with_hyphens(name)), attached) {
            (Some(meaning), Some(value)) => Some(self.subcommand.assign(name, meaning, value.into())),
            (Some(meaning), None) => self.with_values(name, meaning),
            (None, _) => self.short_flag_with_value(text).or_else(|| {
                self.refuse_unknown(name, attached.is_some());
                None
            }),
        };
        if let Some(setting) = setting {
            self.line.settings.retain(|earlier| setting.accumulates() || earlier.id() != setting.id());
            self.line.settings.push(setting);
        }
    }

    /// Reads `--flag=value` where the value, which may be a path, is not Unicode.
    fn flag_with_raw_value(&mut self, word: &OsStr) {
        let text = word.to_string_lossy();
        let name = text.split('=').next().unwrap_or_default();
        match word.as_encoded_bytes().strip_prefix(format!("{name}=").as_bytes()) {
            Some(value) => {
                self.words.push_front(os::path_from_bytes(value.into()).into());
                self.flag(name);
            }
            None => self.refuse_unknown(name, true),
        }
    }

    fn with_values(&mut self, name: &str, meaning: Meaning<'a>) -> Option<Setting<'a>> {
        let mut values = Vec::new();
        match meaning.arity {
            Arity::Optional => {
                values.extend(self.words.pop_front_if(|next| !is_like_a_flag(next) && !is_like_a_model(next)))
            }
            Arity::Exactly(count) => {
                // Only free text may be the name of a flag. Elsewhere a value is missing, as after `--api-key $UNSET`.
                let takes_any_text = meaning.flag().is_some_and(|flag| flag.is_allow_hyphen_values_set());
                let subcommand = self.subcommand;
                let is_flag =
                    |word: &OsStr| subcommand.meaning(&with_hyphens(&word.to_string_lossy())).is_some();
                for _ in 0..count {
                    values.extend(self.words.pop_front_if(|next| takes_any_text || !is_flag(next)));
                }
                if values.len() < count {
                    self.out.refuse(name, if count == 1 { "give it a value" } else { "give it two values" });
                    return None;
                }
            }
        }
        Some(Setting { name: name.into(), meaning, values })
    }

    /// Reads `-t8` as `-t 8`. A word of small letters, such as `-top`, is more likely a flag that preheat lacks.
    fn short_flag_with_value(&self, text: &str) -> Option<Setting<'a>> {
        let (name, value) = text.split_at_checked(2)?;
        let meaning = self.subcommand.own_flag(name).and(self.subcommand.meaning(name))?;
        let is_word = value.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
        let takes_it = meaning.arity == Arity::Exactly(1) && !is_word;
        takes_it.then(|| Setting { name: name.into(), meaning, values: vec![value.into()] })
    }

    /// Whatever follows an unknown flag may be its values, which are not shown, since one could be a key.
    fn refuse_unknown(&mut self, name: &str, has_value: bool) {
        while !has_value && self.words.pop_front_if(|next| !is_like_a_flag(next)).is_some() {}
        self.out.refuse(&shown(name.as_ref()), &self.subcommand.remedy_for_unknown(&with_hyphens(name)));
    }

    /// A word without a flag is the model, unless the subcommand has a positional argument of its own for it.
    fn bare_word(&mut self, word: OsString) {
        let own = Vec::from_iter(self.subcommand.command.get_positionals());
        let takes_many = own.iter().any(|argument| matches!(argument.get_action(), clap::ArgAction::Append));
        if takes_many || self.line.positionals.len() < own.len() {
            return self.line.positionals.push(word);
        }
        let name = if is_repository(&word) { "--hf-repo" } else { "--model" };
        let has_model = self.line.settings.iter().any(|setting| setting.is("model") || setting.is("hf-repo"));
        match self.subcommand.meaning(name).filter(|meaning| meaning.flag().is_some() && !has_model) {
            Some(meaning) => {
                self.line.settings.push(Setting { name: name.into(), meaning, values: vec![word] })
            }
            None if self.subcommand.is("run") => {
                self.out.refuse(&shown(&word), "it belongs to no flag; give a prompt with -p")
            }
            None => self.out.refuse(&shown(&word), "it belongs to no flag"),
        }
    }
}
