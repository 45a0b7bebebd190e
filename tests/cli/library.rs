//! The crate as a library, and its modules' order.

use std::fs;
use std::path::{Path, PathBuf};

use preheat::{Error, Message, Options, Sampling};
use serde_json::json;

use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{bundle, project_path, skip};

/// A module may use those in the rows below its own.
const ROWS: &[&[&str]] = &[
    &["cli", "api"],
    &["server"],
    &["engine"],
    &["placement", "hub"],
    &["model"],
    &["residency"],
    &["backend"],
    &["storage", "text"],
    &["gguf"],
    &["os", "ledger", "settings"],
    &["error", "size"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.to_owned())),
    }
}

#[test]
fn modules_depend_only_downward() {
    if bundle().is_some() {
        return skip("the source is not in the bundle");
    }
    let (root, mut uses) = (project_path("src"), 0);
    let row_of = |name: &str| ROWS.iter().position(|row| row.contains(&name));
    for path in sources(&root) {
        let inner = path.strip_prefix(&root).unwrap().with_extension("");
        let parts: Vec<_> = inner.iter().map(|part| part.to_str().unwrap()).collect();
        if ["lib", "main"].contains(&parts[0]) || parts.contains(&"tests") {
            continue;
        }
        let own = row_of(parts[0]).unwrap_or_else(|| panic!("{} is in no row", parts[0]));
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let depth = parts.len() - usize::from(parts.ends_with(&["mod"]));
        assert!(!code.contains(&"super::".repeat(depth)), "{inner:?} reaches the root without `crate::`");
        for rest in code.split("crate::").skip(1) {
            let name = rest.split(|letter: char| !letter.is_alphanumeric()).next().unwrap();
            assert!(name == parts[0] || row_of(name) > Some(own), "{inner:?} uses `crate::{name}`");
            uses += 1;
        }
    }
    assert!(uses > 100);
}

#[test]
fn the_library_loads_warms_and_answers_as_the_command_does() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let mut options = Options::default();
    (options.context, options.threads, options.cpu_only, options.no_profile) =
        (Some(256), Some(1), true, true);
    let mut model = preheat::Model::load(sandbox.model(), &options).unwrap();
    let expected = sandbox.on_model("run -sys Hush -p hello -n 12 -s 4 --json").json();
    let sampling = Sampling { seed: Some(4), ..Sampling::default() };
    // The second reuses the first, and the third comes after a warmup has overwritten it.
    for warms in [true, false, true] {
        if warms {
            let report = model.warm().unwrap();
            assert!(report.experts_run == report.experts_total && report.experts_total > 0);
        }
        let (chat, mut streamed) = ([Message::System("Hush"), Message::User("hello")], String::new());
        let answer = model.generate(&chat, sampling, 12, |text| streamed += text).unwrap();
        assert_eq!(json!([answer.tokens, answer.content]), json!([expected["tokens"], expected["content"]]));
        assert!(streamed == answer.content && !answer.is_complete);
    }

    let long = model.generate(&[Message::User(&"#".repeat(300))], sampling, 1, |_| ());
    assert!(matches!(long, Err(Error::Input(why)) if why.contains("the context holds 256")));
    options.ram_bytes = Some(1 << 20);
    assert!(matches!(preheat::Model::load(sandbox.model(), &options), Err(Error::Memory(_))));
    options.threads = Some(0);
    assert!(matches!(preheat::Model::load(sandbox.model(), &options), Err(Error::Input(_))));
}
