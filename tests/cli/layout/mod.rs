//! The rules of `docs/architecture.md` about which part of the source may use or name what.
//!
//! A rule is a function that gives the numbers of the lines at which a file breaks it. Each has one test on the real
//! source, and one that shows it to catch made-up violations.

mod source;

use std::sync::LazyLock;

use regex_automata::meta::Regex;

use crate::support::bundle;
use crate::support::needs::Need;
use source::Source;

type Rule = fn(&Source) -> Vec<usize>;

/// A module of `src` may use itself and the modules in the rows below its own.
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
    &["ledger", "settings"],
    &["os"],
    &["error"],
    &["size", "timeline"],
];

const FRONT_ENDS: &[&str] = &["src/cli", "src/server", "src/api"];
const KERNEL_CRATES: &[&str] = &["kernels/cpu", "kernels/quant"];

/// A regular expression that is compiled once.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).unwrap());
        &*REGEX
    }};
}

/// The numbers, from 1, of the lines that break a rule.
fn numbers_where<T>(lines: impl IntoIterator<Item = T>, breaks_it: impl Fn(T) -> bool) -> Vec<usize> {
    (1..).zip(lines).filter_map(|(number, line)| breaks_it(line).then_some(number)).collect()
}

#[track_caller]
fn assert_the_source_keeps(rule: Rule) {
    if bundle().is_some() {
        return Need::Checkout.skip();
    }
    let sources = Source::all_under(&["src", "kernels", "benches", "examples"]);
    assert!(sources.len() > 200, "only {} files were found", sources.len());
    let mut violations = String::new();
    for source in &sources {
        for number in rule(source) {
            let line = source.text.lines().nth(number - 1).unwrap_or_default();
            violations += &format!("{}:{number}: {}\n", source.path, line.trim());
        }
    }
    assert!(violations.is_empty(), "these lines break the rule:\n{violations}");
}

/// Each case is a file's path and its text.
#[track_caller]
fn assert_judges(rule: Rule, forbidden: &[(&str, &str)], allowed: &[(&str, &str)]) {
    let lines_in = |path: &str, text: &str| rule(&Source { path: path.into(), text: text.into() });
    for (path, text) in forbidden {
        assert_eq!(lines_in(path, text), [text.lines().count()], "the last line of {path}: {text}");
    }
    for (path, text) in allowed {
        assert_eq!(lines_in(path, text), [0; 0], "{path}: {text}");
    }
}

fn uses_of_higher_modules(source: &Source) -> Vec<usize> {
    let path = source.path.strip_prefix("src/").and_then(|path| path.strip_suffix(".rs"));
    let Some(path) = path.filter(|path| !["lib", "main"].contains(path)) else { return Vec::new() };
    let modules: Vec<_> = path.trim_end_matches("/mod").split('/').collect();
    let row_of = |name: &str| ROWS.iter().position(|row| row.contains(&name));
    let Some(own_row) = row_of(modules[0]) else { return vec![1] };
    // Reaching the root by `super` would hide which module is used. So would `crate::{…}`, whose name is empty here.
    let way_to_the_root = "super::".repeat(modules.len());
    numbers_where(source.product_lines(), |line| {
        let is_forbidden = |rest: &str| {
            let name = rest.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap();
            name != modules[0] && row_of(name).is_none_or(|row| row <= own_row)
        };
        line.code.contains(&way_to_the_root) || line.code.split("crate::").skip(1).any(is_forbidden)
    })
}

#[test]
fn modules_depend_only_downward() {
    assert_the_source_keeps(uses_of_higher_modules);
}

#[test]
fn an_upward_or_hidden_dependency_is_caught() {
    assert_judges(
        uses_of_higher_modules,
        &[
            ("src/moe/mod.rs", "use crate::residency::Pager;\nuse crate::model::Model;"),
            ("src/engine/load.rs", "fn f() { crate::session::open() }"),
            ("src/hub/mod.rs", "use crate::placement::Plan;"),
            ("src/os/mod.rs", "use crate::{cli, size};"),
            ("src/os/mod.rs", "use crate::Sampling;"),
            ("src/gguf/header.rs", "use super::super::cli;"),
            ("src/unlisted.rs", "fn f() {}"),
        ],
        &[
            ("src/session/mod.rs", "use crate::engine::Engine;\nuse crate::session::Event;"),
            ("src/gguf/header.rs", "use super::Gguf; // not crate::cli"),
            ("src/gguf/tests.rs", "use crate::storage::Files;"),
        ],
    );
}

fn io_or_preheat_in_kernel_crates(source: &Source) -> Vec<usize> {
    const DEPENDENCIES: [&str; 3] = ["bytemuck", "half", "preheat-quant"];
    // These only make the random weights of the `samples` modules.
    const SAMPLE_DEPENDENCIES: [&str; 2] = ["rand", "rand_chacha"];
    if !source.is_under(KERNEL_CRATES) {
        return Vec::new();
    }
    if source.path.ends_with("Cargo.toml") {
        let mut section = "";
        let lines = source.text.lines().map(|line| {
            if line.starts_with('[') {
                section = line;
            }
            (section, line.split([' ', '.', '=']).next().unwrap())
        });
        return numbers_where(lines, |(section, name)| {
            let is_entry = name.starts_with(char::is_alphabetic) && section.contains("dependencies");
            let is_allowed = match section {
                "[dev-dependencies]" => name != "preheat",
                _ => DEPENDENCIES.contains(&name) || SAMPLE_DEPENDENCIES.contains(&name),
            };
            is_entry && !is_allowed
        });
    }
    let io =
        regex!(r"std::(\{|\{.*, )?(env|fs|io|net|os|process|thread)(?-u:\b)|(print|println|dbg)!|#\[path");
    numbers_where(source.product_lines(), |line| io.is_match(&line.code))
}

#[test]
fn the_kernel_crates_do_no_io_and_use_nothing_of_preheat() {
    assert_the_source_keeps(io_or_preheat_in_kernel_crates);
}

#[test]
fn io_and_new_dependencies_in_a_kernel_crate_are_caught() {
    assert_judges(
        io_or_preheat_in_kernel_crates,
        &[
            ("kernels/cpu/src/lib.rs", "use std::fs::File;"),
            ("kernels/cpu/src/lib.rs", "use std::{env, fmt};"),
            ("kernels/quant/src/lib.rs", r#"fn f() { eprintln!("a") }"#),
            ("kernels/cpu/src/lib.rs", r#"#[path = "../../../src/size.rs"]"#),
            ("kernels/cpu/Cargo.toml", "[dependencies]\nhalf = \"2\"\ntracing.workspace = true"),
            ("kernels/cpu/Cargo.toml", "[dev-dependencies]\npreheat = { path = \"../..\" }"),
        ],
        &[
            ("kernels/cpu/src/tests.rs", "use std::io::Write;"),
            ("kernels/cpu/src/lib.rs", "use std::{fmt, ops};"),
            ("src/os/mod.rs", "use std::fs::File;"),
        ],
    );
}

fn mentions_of_cuda(source: &Source) -> Vec<usize> {
    if source.is_under(&["src/backend/gpu/cuda", "src/backend/gpu/mod.rs", "kernels/gpu/cuda"]) {
        return Vec::new();
    }
    numbers_where(source.text.lines(), |line| regex!("(?i-u)cuda|nvrtc|nvidia").is_match(line))
}

#[test]
fn cuda_is_named_only_by_its_back_end_and_where_a_back_end_is_chosen() {
    assert_the_source_keeps(mentions_of_cuda);
}

#[test]
fn a_mention_of_cuda_is_caught_in_any_case() {
    assert_judges(
        mentions_of_cuda,
        &[
            ("src/moe/mod.rs", "use cudarc::driver;"),
            ("src/backend/gpu/card.rs", "fn f() {}\n// Nvrtc builds it."),
            ("src/cli/doctor.rs", r#"const NAME: &str = "CUDA0";"#),
            ("src/server/page.html", "<p>NVIDIA</p>"),
            ("src/backend/gpu/cuda_like.rs", "struct Cuda;"),
        ],
        &[("src/backend/gpu/cuda/driver.rs", "use cudarc::driver;"), ("src/backend/gpu/mod.rs", "mod cuda;")],
    );
}

fn system_specifics(source: &Source) -> Vec<usize> {
    if source.is_under(&["src/os"]) {
        return Vec::new();
    }
    let specific = regex!(
        r#"(?-u:\blibc\b)|io_uring|target_os|std::os::|cfg\((unix|windows)|signal::unix|["`\s]/(proc|sys)/"#
    );
    numbers_where(source.text.lines(), |line| specific.is_match(line))
}

#[test]
fn only_the_os_module_knows_the_operating_system() {
    assert_the_source_keeps(system_specifics);
}

#[test]
fn a_system_call_or_a_condition_on_the_system_is_caught() {
    assert_judges(
        system_specifics,
        &[
            ("src/ledger.rs", "unsafe { libc::munmap(start, length) };"),
            ("src/storage/tests.rs", "use io_uring::IoUring;"),
            ("src/cli/doctor.rs", r#"row("io_uring", "yes");"#),
            ("kernels/cpu/src/lib.rs", r#"#[cfg(target_os = "linux")]"#),
            ("src/cli/replay.rs", "use std::os::unix::ffi::OsStrExt;"),
            ("benches/policy.rs", r#"read("/proc/meminfo")"#),
        ],
        &[("src/os/memory.rs", "use libc::mmap;"), ("src/ledger.rs", "// As glibc does.")],
    );
}

fn flags_in_strings(source: &Source) -> Vec<usize> {
    if !source.is_under(&["src"]) || source.is_under(FRONT_ENDS) {
        return Vec::new();
    }
    // A back end passes its compiler options such as `--std=c++17`, each as a string of its own.
    let is_back_end = source.is_under(&["src/backend/gpu/cuda", "src/backend/gpu/hip"]);
    let flag = match is_back_end {
        true => regex!(r"[\s(`'/]--?[a-z]"),
        false => regex!(r#"[\s(`'/"]--[a-z]|[\s(`'"]-[a-z]+(["\s,;.)`']|$)"#),
    };
    // The flags of other programs, here the shell's and Docker's, are the same for every front end.
    let without_others = |text: &str| text.replace("ulimit -", "").replace("--gpus all", "");
    numbers_where(source.product_lines(), |line| flag.is_match(&without_others(&line.strings)))
}

#[test]
fn only_the_front_ends_name_flags() {
    assert_the_source_keeps(flags_in_strings);
}

#[test]
fn a_flag_in_a_string_is_caught() {
    assert_judges(
        flags_in_strings,
        &[
            ("src/engine/load.rs", r#"fail!(Memory, "it does not fit; raise --ram");"#),
            ("src/engine/load.rs", r#"let flag = "--temp";"#),
            ("src/placement/mod.rs", r#"warn!("the \"context\" is full; raise -c");"#),
            ("src/model/mod.rs", "let quote = '\"';\nlet text = r#\"a \"b\"\n  or --no-mmap\"#;"),
            ("src/hub/mod.rs", r#"let text = "see http://hub.test, or use --offline";"#),
            ("src/backend/gpu/cuda/driver.rs", r#"let text = "run without it with -dev none";"#),
        ],
        &[
            ("src/cli/remedy/budget.rs", r#"let text = "raise --ram";"#),
            ("src/settings.rs", "/// As \"--ram\" sets it.\nlet rest = total -used;"),
            ("src/os/memory.rs", r#"let name = "the data-size limit (ulimit -d)";"#),
            ("src/hub/cache.rs", r#"format!("models--{user}--x-{index}-of-{count}")"#),
            ("src/backend/gpu/cuda/cubin.rs", r#"let options = ["--std=c++17"];"#),
        ],
    );
}
