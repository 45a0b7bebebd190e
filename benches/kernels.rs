//! Each type's speed on one thread, for each instruction set: `cargo bench --bench kernels [-- NAME...]`.
//!
//! Decode multiplies one token with weights that stream from memory, and prefill 128. Names choose among the types
//! and the instruction sets; without any, the scalar kernels are left out.

use preheat::unstable::{TensorType, instruction_sets, kernel_speed};

const PREFILL_TOKENS: usize = 128;

/// Those of `all` that `names` has, or if that is none, `usual`.
fn chosen<T: ToString + Copy>(all: &[T], usual: &[T], names: &[String]) -> Vec<T> {
    let named: Vec<_> = all
        .iter()
        .copied()
        .filter(|item| names.iter().any(|name| name.eq_ignore_ascii_case(&item.to_string())))
        .collect();
    if named.is_empty() { usual.to_vec() } else { named }
}

fn main() {
    let names: Vec<_> = std::env::args().skip(1).collect();
    let (sets, types): (_, Vec<_>) = (instruction_sets(), TensorType::supported().collect());
    println!("| Type | Kernels | Decode GB/s | Decode GMAC/s | Prefill GMAC/s |\n|---|---|--:|--:|--:|");
    for kind in chosen(&types, &types, &names) {
        for set in chosen(&sets, &sets[usize::from(sets.len() > 1)..], &names) {
            let [decode, prefill] =
                [1, PREFILL_TOKENS].map(|tokens| kernel_speed(set, kind, tokens).unwrap() / 1e9);
            let bytes = decode * kind.block().1 as f64 / kind.block().0 as f64;
            println!("| {kind} | {set} | {bytes:.1} | {decode:.1} | {prefill:.1} |");
        }
    }
}
