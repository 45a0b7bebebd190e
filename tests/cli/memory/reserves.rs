//! What the server and the context take from the experts is in plain sight.

use super::{large_model, line_bytes, plan};
use crate::support::hollow::write_hollow;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{MIB, assert_mentions, number};

#[test]
fn the_servers_reserves_are_lines_of_their_own() {
    let sandbox = Sandbox::new(&Model::small());
    let [alone, one, four] =
        ["", "-np 1", "-np 4"].map(|flags| plan(&sandbox, &format!("--ram 640M {flags}")));
    let bytes = |name| [&alone, &one, &four].map(|plan| line_bytes(&plan["host"], name));
    assert_eq!(bytes("program"), [bytes("program")[0]; 3]);
    assert_eq!(bytes("prompt cache"), [0, 20 * MIB, 20 * MIB]);
    assert!(matches!(bytes("requests"), [0, one, four] if one > 0 && one == four), "{four}");
    assert!(matches!(bytes("samplers"), [0, one, four] if one > 0 && one < four), "{four}");
}

#[test]
fn the_plan_names_what_leaves_few_experts_and_the_flags_that_give_more() {
    let sandbox = Sandbox::new(&Model::small());
    let (file, _) = write_hollow(&sandbox, "qwen3.6-35b-a3b", 1);
    let flags = format!("-m {file} --ram 8G -np 16 --cache-ram 2G -c 65536");
    let tight = plan(&sandbox, &flags);
    let advice = tight["advice"].as_str().unwrap();
    let count = format!("only {} of 10240 experts", tight["host"]["experts"]);
    assert_mentions(
        advice,
        &[&count, "prompt cache 2.00 GiB", "requests", "lower --cache-ram or -c or -np", "--ram"],
    );
    assert_mentions(&sandbox.on_model(&format!("plan {flags}")).succeeds().stdout, &[advice]);

    let roomy = plan(&sandbox, &format!("-m {file} --ram 8G -np 1 --cache-ram 0 -c 8192"));
    assert!(number(&roomy["host"]["experts"]) > 2.0 * number(&tight["host"]["experts"]));
    assert!(roomy["advice"].is_null(), "{roomy}");
    // Here the experts are as few as was asked for.
    assert!(plan(&sandbox, &format!("{flags} --expert-ram 100M"))["advice"].is_null());
}

#[test]
fn a_load_warns_of_a_context_that_leaves_few_experts() {
    let output = Sandbox::new(&large_model()).generate("--ram 64M -c 40000").succeeds();
    assert_mentions(output.warning("RAM has room for only"), &["of 192 experts", "KV cache", "lower -c"]);
}
