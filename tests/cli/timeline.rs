//! `--timeline` on the CPU.

use serde_json::Value;

use crate::support::model::Model;
use crate::support::number;
use crate::support::sandbox::Sandbox;

#[test]
fn a_timeline_has_nested_spans_of_passes_operations_and_waits() {
    let sandbox = Sandbox::new(&Model::with_large_experts(8));
    let flags = "-t 2 --expert-ram 1M --no-mmap --no-warmup";
    let expected = sandbox.generate(flags).json()["text"].clone();
    assert_eq!(sandbox.generate(&format!("{flags} --timeline trace.json")).json()["text"], expected);

    let trace: Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let end = |span: &Value| number(&span["ts"]) + number(&span["dur"]);
    assert_eq!(named("pass").filter(|pass| pass["args"]["n"] == 1).count(), 23);
    assert_eq!(named("sample").count(), 24);
    for name in ["attention", "projection", "routed layer", "experts"] {
        let is_in_a_pass = |span: &Value| {
            let holds = |pass: &Value| number(&pass["ts"]) <= number(&span["ts"]) && end(span) <= end(pass);
            named("pass").any(|pass| pass["tid"] == span["tid"] && holds(pass))
        };
        assert!(named(name).count() >= 3 * 24 && named(name).all(is_in_a_pass), "{name}");
    }
    assert!(named("wait for the disk").count() > 0);
    assert!(named("tasks").all(|span| named("thread_name").any(|thread| thread["tid"] == span["tid"])));
}

#[test]
fn a_timeline_that_cannot_be_written_is_refused_at_once() {
    let sandbox = Sandbox::new(&Model::small());
    let model = sandbox.read("model.gguf");
    for (path, cause) in [("model.gguf", "is a model"), ("no/folder.json", "no/folder.json")] {
        sandbox.generate(&format!("--timeline {path}")).fails(&[cause]);
    }
    assert_eq!(sandbox.read("model.gguf"), model);
}
