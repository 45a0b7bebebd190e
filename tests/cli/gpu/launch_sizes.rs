//! How the work of a batch is divided: what its kernels read, and how many blocks they have.

use super::or_skip;
use crate::support::sandbox::{Sandbox, varied_tokens};
use crate::support::shaped::{SHAPES, Shaped};

#[test]
fn a_few_tokens_read_each_weight_once() {
    crate::only_if_thorough!();
    for name in SHAPES {
        // Every token takes every expert, so one token already reads all weights.
        let model = Shaped::narrow(name).blocks(4).experts(16).model().with_all_experts_used();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M"));
        let loaded = |tokens: usize, batch: usize| {
            sandbox.write_tokens(&varied_tokens(tokens));
            sandbox.logits(&format!("-ub {batch} -c 16"));
            sandbox.report().by_card("loaded_bytes")[0]
        };
        let [one, two, five, eight] =
            [1, 2, 5, 8].map(|batch| loaded(2 * batch, batch) - loaded(batch, batch));
        assert!(
            one > model.expert_bytes() && [two, five, eight].iter().all(|&bytes| bytes <= one),
            "{name}: {one} {two} {five} {eight}"
        );
    }
}

/// A line of the fake driver's log.
#[derive(Debug)]
struct Launch {
    kernel: String,
    grid: [u64; 3],
}

fn launches(sandbox: &Sandbox, command: &str) -> Vec<Launch> {
    sandbox
        .on_model(&format!("{command} --upload-tokens 50 --no-profile FAKE_CUDA_LAUNCH_LOG=launches.txt"))
        .succeeds();
    let parse = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        Launch { kernel: words[1].into(), grid: [2, 3, 4].map(|index| words[index].parse().unwrap()) }
    };
    String::from_utf8(sandbox.read("launches.txt")).unwrap().lines().map(parse).collect()
}

#[test]
fn batches_of_any_size_fill_the_largest_card_where_the_work_allows() {
    crate::only_if_thorough!();
    const MULTIPROCESSORS: u64 = 132;
    const EXPERTS: u32 = 16;
    const TILE_COLUMNS: u64 = 128;
    let card = format!("FAKE_CUDA_MULTIPROCESSORS={MULTIPROCESSORS}");
    // These are on both sides of each size at which the kernels or their tiles change.
    let sizes = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257, 384, 385, 512];
    let sizes = sizes.map(|tokens| tokens.to_string()).join(",");
    for (name, blocks) in SHAPES.into_iter().zip([4, 2, 4]) {
        // Only the self-test is run, whose launches depend on the tensor types. They end with the best logits.
        let narrow =
            or_skip!(Sandbox::new(&Shaped::narrow(name).blocks(blocks).model()).with_fake_cards("256M"));
        let start = launches(&narrow, &format!("run --raw -p a -n 0 --no-warmup {card}"));
        let self_test = start.iter().position(|launch| launch.kernel == "top_logits").unwrap() + 2;

        let model = Shaped::wide(name).blocks(blocks).experts(EXPERTS).vocabulary(4096).model();
        let widths: Vec<_> = model.tensors.iter().map(|(spec, _)| spec.shape[0]).collect();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("4G"));
        drop(model);
        let command =
            format!("bench -p {sizes} -n 0 -r 1 -c 8192 -ub 512 {card} FAKE_CUDA_RUN_ONLY={self_test}");
        let all = launches(&sandbox, &command);
        let mut checked = 0;
        for launch @ Launch { kernel, grid } in &all[self_test..] {
            let is_divided_fully = match kernel.split('_').next().unwrap() {
                // Only a router has so few rows. A block takes at least two.
                "project" => grid[0] <= u64::from(EXPERTS / 2 + 1),
                // Each block has a single tile.
                "multiply" => widths.iter().any(|width| width / TILE_COLUMNS == grid[2]),
                "attend" => false,
                "activate" if kernel != "activate_rows" => false,
                _ => continue,
            };
            assert!(
                grid.iter().product::<u64>() >= MULTIPROCESSORS || is_divided_fully,
                "{name}: {launch:?}"
            );
            checked += 1;
        }
        assert!(checked > 100 * blocks, "{name}: {checked}");
    }
}
