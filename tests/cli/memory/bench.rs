//! `bench` predicts `run`.

use super::{large_model, plan, ram_flag};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

#[test]
fn bench_plans_as_run_does_and_has_room_for_its_longest_test() {
    crate::only_if_thorough!();
    let sandbox = Sandbox::new(&large_model());
    let ram = ram_flag(24);
    let expected = plan(&sandbox, &ram);
    let bench = |flags: &str| sandbox.on_model(&format!("bench -r 1 -o json {flags}")).json()[0].take();
    let row = bench(&format!("{ram} -p 0 -n 16"));
    assert!(expected["host"]["experts"].as_u64() < Some(192));
    assert_eq!(
        (&row["n_ctx"], &row["expert_bytes"]),
        (&expected["context"], &expected["host"]["expert_bytes"])
    );

    let sandbox = Sandbox::new(&Model::small());
    let bench = |flags: &str| sandbox.on_model(&format!("bench -r 1 -o json {flags}")).json()[0].take();
    assert_eq!(bench("-p 520 -n 0")["n_ctx"], 520);
}

#[test]
fn bench_feeds_text_where_routing_decides_the_speed() {
    crate::only_if_thorough!();
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("sample.txt", include_str!("../../../src/cli/bench/sample.txt").trim_end());
    sandbox.write("other.txt", "aaaa");
    let row = |flags: &str| {
        sandbox.on_model(&format!("bench -p 0 -n 100 -r 1 -o json --no-profile --no-prefetch {flags}")).json()
            [0]
        .take()
    };
    let [sample, same, other] =
        ["", "-f sample.txt", "-f other.txt"].map(|file| row(&format!("--expert-ram 200K {file}")));
    assert_eq!([&sample["tokens"], &same["tokens"], &row("")["tokens"]], ["text", "text", "random"]);
    assert_eq!(sample["hit_rate"], same["hit_rate"]);
    assert_ne!(sample["hit_rate"], other["hit_rate"]);
}
