//! Seeded damage to each kind of input. The program answers or refuses; it never crashes or runs away.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use super::shell;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

/// Limits a run to 1 GiB of address space and 5 s of CPU time.
const LIMITS: &str = "ulimit -v 1048576; ulimit -t 5;";
const RUN: &str = "$preheat run -m model.gguf --raw -p hello -n 2 -t 1 --temp 0";
const NUMBERS: [&str; 10] =
    ["0", "1", "3", "-1", "0.5", "nan", "1e39", "65535", "4294967295", "18446744073709551615"];

fn check<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let config = ProptestConfig {
        cases: crate::support::needs::sample_count(cases),
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..ProptestConfig::default()
    };
    let run = |input| {
        test(input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, run).unwrap();
}

/// The file with one or two bytes replaced, by another byte or by the text of a number, and perhaps cut short.
fn damaged(whole: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let patch = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        (b'0'..=b'9').prop_map(|digit| vec![digit]),
        select(&NUMBERS[..]).prop_map(|number| number.as_bytes().to_vec()),
    ];
    (vec((0..whole.len(), patch), 1..3), prop::option::weighted(0.1, any::<Index>())).prop_map(
        move |(patches, cut)| {
            let mut bytes = whole.clone();
            for (at, patch) in patches {
                bytes.splice(at..=at, patch);
            }
            bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
            bytes
        },
    )
}

#[test]
fn a_damaged_header_is_run_or_refused() {
    let sandbox = Sandbox::new(&Model::small());
    let whole = sandbox.read("model.gguf");
    let header_bytes = preheat::unstable::Gguf::open(&sandbox.model()).unwrap().tensors()[0].extent.offset;
    check(150, vec((0..header_bytes as usize, any::<u8>()), 1..3), |patches| {
        let mut bytes = whole.clone();
        for (at, byte) in patches {
            bytes[at] = byte;
        }
        sandbox.write("model.gguf", bytes);
        shell(&sandbox, &format!("{LIMITS} {RUN} --no-profile")).exits_with(&[0, 1]);
    });
}

#[test]
fn a_damaged_profile_never_changes_the_answer() {
    let sandbox = Sandbox::new(&Model::small());
    let run =
        || shell(&sandbox, &format!("{LIMITS} {RUN} --expert-ram 200K --profile heat.json")).exits_with(&[0]);
    let expected = run().stdout;
    assert!(!expected.trim().is_empty());
    check(60, damaged(sandbox.read("heat.json")), |bytes| {
        sandbox.write("heat.json", bytes);
        assert_eq!(run().stdout, expected);
    });
}

#[test]
fn a_damaged_trace_is_played_or_refused() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.generate("--trace whole.npy").succeeds();
    let whole = sandbox.read("whole.npy");
    check(80, (damaged(whole), any::<bool>()), |(bytes, has_model)| {
        sandbox.write("trace.npy", bytes);
        let model = if has_model { "-m model.gguf --disk-speed 1G --memory-speed 9G" } else { "" };
        let output =
            shell(&sandbox, &format!("{LIMITS} $preheat replay trace.npy {model}")).exits_with(&[0, 1]);
        assert!(output.status == 0 || output.stderr.contains("trace.npy"), "{}", output.stderr);
    });
}

#[test]
fn any_values_of_any_flags_are_taken_or_refused() {
    let sandbox = Sandbox::new(&Model::small());
    let help = sandbox.preheat("run --help").succeeds().stdout;
    let words: Vec<_> = help.split_whitespace().collect();
    // No value here is a repository's name, so nothing is downloaded.
    let flags = words.windows(2).filter(|pair| pair[0].starts_with("--") && pair[1].starts_with('<'));
    let flags: Vec<_> = flags.map(|pair| pair[0].to_owned()).collect();
    assert!(flags.len() > 20, "{help}");
    let values = [&NUMBERS[..], &["", "é,", "1M", "1048576T", "2,1", "on", "CUDA0", "(=CPU"]].concat();
    check(250, vec((select(flags), select(values)), 1..3), |pairs| {
        let flags: String = pairs.iter().map(|(flag, value)| format!(" '{flag}={value}'")).collect();
        // Later flags win, and these two bound the work.
        shell(&sandbox, &format!("{LIMITS} {RUN} {flags} -n 2 -t 1")).exits_with(&[0, 1, 2]);
    });
}
