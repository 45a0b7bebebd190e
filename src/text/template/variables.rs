//! The variables by which a template is told about reasoning, with llama-server's defaults.

use serde_json::{Map, Value};

use super::job::Compiled;

/// The names by which templates are told to keep past reasoning, each with the value that says so.
const PRESERVE_NAMES: [(&str, bool); 5] = [
    ("preserve_reasoning", true),
    ("preserve_thinking", true),
    ("clear_thinking", false),
    ("truncate_history_thinking", false),
    ("drop_thinking", false),
];

const EFFORT: &str = "reasoning_effort";
/// Other names for the same.
const EFFORT_ALIASES: [&str; 2] = ["reasoning_strength", "thinking_effort"];
/// The levels of effort that APIs have, from the lowest up.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Adds what a request leaves unsaid: a model that can reason does, and past reasoning is kept.
pub fn with_defaults(given: &Map<String, Value>, template: &Compiled) -> Map<String, Value> {
    let mut variables = given.clone();
    let flag = |name: &str| given.get(name)?.as_bool();
    if template.can_reason {
        variables.entry("enable_thinking").or_insert(true.into());
    }
    // Kimi's templates from K2.5 on know only this name.
    if flag("enable_thinking") == Some(false) {
        variables.entry("thinking").or_insert(false.into());
    }
    let preserves =
        PRESERVE_NAMES.iter().find_map(|&(name, keeps)| Some(flag(name)? == keeps)).unwrap_or(true);
    for (name, keeps) in PRESERVE_NAMES {
        variables.entry(name).or_insert((preserves == keeps).into());
    }
    if let Some(effort) = given.get(EFFORT) {
        for name in EFFORT_ALIASES {
            variables.entry(name).or_insert(effort.clone());
        }
    }
    translate_switch(flag("enable_thinking"), template.format.name, &mut variables);
    variables
}

/// Tells the families that ignore `enable_thinking` what a request has said with it.
fn translate_switch(is_enabled: Option<bool>, family: &str, variables: &mut Map<String, Value>) {
    let is_off = is_enabled == Some(false) || variables.get(EFFORT).is_some_and(|effort| effort == "none");
    match family {
        "MiniMax-M3" if is_off => _ = variables.entry("thinking_mode").or_insert("disabled".into()),
        "Hy3" | "Hy3 preview" if is_off => _ = variables.insert(EFFORT.into(), "no_think".into()),
        "Hy3" | "Hy3 preview" if is_enabled.is_some() => _ = variables.entry(EFFORT).or_insert("high".into()),
        _ => {}
    }
}

/// What to try if a template refuses the reasoning effort: the other levels from the nearest on, and then no level.
pub fn with_other_efforts(variables: &Map<String, Value>) -> impl Iterator<Item = Map<String, Value>> {
    let mut levels: Vec<Option<usize>> = Vec::new();
    if let Some(effort) = variables.get(EFFORT) {
        if let Some(asked) = LEVELS.iter().position(|level| effort == level) {
            // Of two that are equally near, the higher comes first.
            levels.extend((0..LEVELS.len()).rev().filter(|&level| level != asked).map(Some));
            levels.sort_by_key(|level| level.map(|level| level.abs_diff(asked)));
        }
        levels.push(None);
    }
    levels.into_iter().map(|level| {
        let mut variables = variables.clone();
        for name in EFFORT_ALIASES.into_iter().chain([EFFORT]) {
            match level {
                Some(level) => variables.insert(name.into(), LEVELS[level].into()),
                None => variables.shift_remove(name),
            };
        }
        variables
    })
}
