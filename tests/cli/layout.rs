//! Which module may use what.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{bundle, project_path, skip};

/// A module may use those in the rows below its own.
const ROWS: &[&[&str]] = &[
    &["cli", "api"],
    &["server"],
    &["session"],
    &["engine"],
    &["placement", "hub"],
    &["model"],
    &["moe"],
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
