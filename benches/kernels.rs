//! Each type's speed on one thread, for each instruction set: `cargo bench --bench kernels [-- NAME...]`.
//!
//! Decode multiplies one token with weights that stream from memory, and prefill 128. Names choose among the types
//! and the instruction sets; without any, the scalar kernels are left out.

use preheat::unstable::{TensorType, instruction_sets, kernel_speed};

const PREFILL_TOKENS: usize = 128;

/// The items of `all` that are named in `names`, or `default` if none is.
fn chosen<T: ToString + Copy>(all: &[T], default: &[T], names: &[String]) -> Vec<T> {
    let named: Vec<_> = all
        .iter()
        .copied()
        .filter(|item| names.iter().any(|name| name.eq_ignore_ascii_case(&item.to_string())))
        .collect();
    if named.is_empty() { default.to_vec() } else { named }
}

fn main() {
    let names: Vec<_> = std::env::args().skip(1).collect();
    let types: Vec<_> = TensorType::supported().collect();
    let sets = instruction_sets();
    // The scalar kernels come first. They are measured by default only if the CPU has no others.
    let default_sets = if sets.len() > 1 { &sets[1..] } else { &sets[..] };
    println!("| Type | Kernels | Decode GB/s | Decode GMAC/s | Prefill GMAC/s |\n|---|---|--:|--:|--:|");
    for kind in chosen(&types, &types, &names) {
        for set in chosen(&sets, default_sets, &names) {
            let decode = kernel_speed(set, kind, 1).unwrap() / 1e9;
            let prefill = kernel_speed(set, kind, PREFILL_TOKENS).unwrap() / 1e9;
            let (block_weights, block_bytes) = kind.block();
            let bytes = decode * block_bytes as f64 / block_weights as f64;
            println!("| {kind} | {set} | {bytes:.1} | {decode:.1} | {prefill:.1} |");
        }
    }
}
