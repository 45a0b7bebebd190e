//! Turns a llama.cpp command line, its environment variables and its presets into arguments that clap can parse.
//!
//! [`rows`] says what becomes of each flag. One that preheat lacks is dropped with a notice if that cannot change the
//! result, and refused if it can. All refusals, unknown flags and wrong values come in one message.

mod environment;
mod ini;
mod line;
mod meaning;
mod preset;
mod rows;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::Command;

use meaning::{Action, Setting, Subcommand};
pub use preset::{SHARED_SECTION, Section, sections};

#[derive(Default)]
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// The flags that were dropped, grouped by the reason.
    ignored: BTreeMap<String, Vec<String>>,
    /// The flags that were refused, each with its remedy.
    refused: Vec<String>,
}

impl Translated {
    /// One message for all the refused flags.
    pub fn refusal(&self) -> Option<String> {
        let flags = self.refused.join("; ");
        (!self.refused.is_empty()).then(|| format!("these flags are not supported as given: {flags}"))
    }

    /// One warning for each reason for which flags were dropped.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        self.ignored.iter().map(|(reason, flags)| format!("ignoring {}: {reason}", flags.join(", ")))
    }

    fn refuse(&mut self, flag: &str, remedy: &str) {
        self.refused.push(format!("{flag} ({remedy})"));
    }

    fn ignore(&mut self, flag: &str, reason: &str) {
        self.ignored.entry(reason.into()).or_default().push(flag.into());
    }

    fn accept(&mut self, setting: &Setting) {
        match (setting.fault(), setting.meaning.action) {
            (Some(remedy), _) => self.refuse(&setting.describe(), &remedy),
            (None, Action::Ignore(reason)) => self.ignore(&setting.name, reason),
            (None, _) => self.arguments.extend(setting.argument()),
        }
    }
}

/// Translates a whole command line, whose first argument is the program's name. `root` describes the subcommands and
/// their own flags. As in llama-server, the line wins over a preset, and a preset over the variables.
pub fn translate(
    root: &Command,
    arguments: impl Iterator<Item = OsString>,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Translated {
    let mut words: Vec<_> = arguments.collect();
    let Some((position, command)) = find_subcommand(root, &words) else {
        // A query such as `-cl` needs no subcommand, and clap knows only one of its spellings.
        if let Some(query) = words.get(1).and_then(|word| line::query_of(word.to_str()?)) {
            words[1] = query.flag.into();
        }
        return Translated { arguments: words, ..Translated::default() };
    };
    let start = [words.remove(position), words.remove(0)];
    let mut out = Translated { arguments: start.into_iter().rev().collect(), ..Translated::default() };
    let subcommand = Subcommand { root, command };

    let line = line::read(subcommand, words, &mut out);
    if let Some(query) = line.query {
        out.arguments.truncate(if query.is_of_subcommand { 2 } else { 1 });
        out.arguments.push(query.flag.into());
        return Translated { arguments: out.arguments, ..Translated::default() };
    }
    let mut environment = environment::read(subcommand, variables, &mut out);
    drop_displaced(subcommand, &mut environment, &line.settings);
    let given: Vec<_> = environment.iter().chain(&line.settings).collect();
    let mut preset = preset::read(subcommand, &given, &mut out);
    drop_displaced(subcommand, &mut preset, &line.settings);
    drop_displaced(subcommand, &mut environment, &preset);

    for setting in &environment {
        match setting.fault() {
            // The variable may be meant for a server on the same machine.
            Some(remedy) if !subcommand.is("run") && !subcommand.is("serve") => {
                out.ignore(&setting.describe(), &remedy)
            }
            _ => out.accept(setting),
        }
    }
    preset.iter().chain(&line.settings).for_each(|setting| out.accept(setting));
    if !line.positionals.is_empty() {
        out.arguments.push("--".into());
        out.arguments.extend(line.positionals);
    }
    out
}

/// The subcommand and its position. Only flags may stand before it.
fn find_subcommand<'a>(root: &'a Command, words: &[OsString]) -> Option<(usize, &'a Command)> {
    let begins_with_flag = words.get(1)?.as_encoded_bytes().starts_with(b"-");
    let mut candidates = words.iter().enumerate().skip(1).take(if begins_with_flag { usize::MAX } else { 1 });
    candidates.find_map(|(position, word)| Some((position, root.find_subcommand(word)?)))
}

fn drop_displaced(subcommand: Subcommand, settings: &mut Vec<Setting>, winners: &[Setting]) {
    settings.retain(|setting| !winners.iter().any(|winner| subcommand.displaces(winner, setting)));
}
