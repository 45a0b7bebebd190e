//! Reads llama.cpp's environment variables.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Translated;
use super::meaning::{Action, Setting, Subcommand};
use super::table::{self, Scope};

/// As with llama-bench, the environment does not change a benchmark. The others do not load the server's model.
const WITHOUT_VARIABLES: [&str; 5] = ["bench", "completions", "doctor", "pull", "replay"];

/// The settings that the variables give to this subcommand. Those that are meant for another are left out.
pub fn read<'a>(
    subcommand: Subcommand<'a>,
    variables: impl Iterator<Item = (OsString, OsString)>,
    out: &mut Translated,
) -> Vec<Setting<'a>> {
    if WITHOUT_VARIABLES.iter().any(|name| subcommand.is(name)) {
        return Vec::new();
    }
    // This leaves out HF_TOKEN, which the hub reads with Hugging Face's other variables.
    let variables = variables.filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let variables: BTreeMap<_, _> = variables.filter(|(name, _)| name.starts_with("LLAMA_")).collect();
    let (is_run, is_serve) = (subcommand.is("run"), subcommand.is("serve"));
    for name in variables.keys() {
        if is_serve && name.starts_with("LLAMA_ARG_") && table::find_variable(name).is_none() {
            out.ignore(name, "preheat knows no such variable");
        }
    }

    let mut settings = Vec::new();
    for entry in table::flags() {
        let is_in_scope = match entry.scope {
            Scope::All => true,
            Scope::RunAndServe => is_run || is_serve,
            Scope::Run => is_run,
            Scope::Serve => is_serve,
        };
        for (name, is_positive) in entry.flag.variables().filter(|_| is_in_scope) {
            let Some(value) = variables.get(&name) else { continue };
            // A file of variables that was saved on Windows leaves a carriage return after each.
            let value = value.to_str().map_or(&**value, |text| text.trim_end_matches('\r').as_ref());
            let meaning = subcommand.listed_meaning(entry);
            // Container files leave a variable empty to unset it. That must not open a server which was to have keys.
            if is_positive && value.is_empty() && entry.flag.id() != "--api-key-file" {
                continue;
            }
            // In llama.cpp a LLAMA_ARG_NO_ variable counts whatever its value is.
            let value = if is_positive { value.to_owned() } else { "off".into() };
            let setting = subcommand.assign(&name, meaning, value);
            let is_of_use = match setting.meaning.action {
                Action::Pass(..) | Action::Nothing => true,
                Action::Ignore(_) => is_serve,
                Action::Refuse(..) => subcommand.own_flag("--ctx-size").is_some(),
            };
            settings.extend(is_of_use.then_some(setting));
            break;
        }
    }
    settings
}
