//! The arithmetic of an estimate, on the shapes and the machine's speeds that `docs/performance.md` gives.

use preheat_quant::TensorType::{F32, Q4_K, Q6_K};

use super::*;
use crate::engine::estimate::gauge::{CardSpeeds, KernelSpeeds};

/// The Ice Lake: its memory, its large matrices, and its microkernel with the unpacking.
fn ice_lake(disk: f64) -> Speeds {
    let kernel = KernelSpeeds { bytes_per_second: 27e9, products_per_second: 375e9 };
    let card = CardSpeeds::IMAGINED;
    Speeds { memory: 33e9, cpu_kernels: vec![(Q4_K, kernel)], disk: Some(disk), cards: vec![card] }
}

/// Qwen3-30B-A3B's shape as Q4_K_M, with Granite's vocabulary.
fn sparse(layers: usize, resident_share: f64, home: Device, vram_share: f64) -> Work {
    let matrix = |kind, width, rows| MatrixShape { kind, width, rows };
    let stage = |matrices, experts| StageWork { device: home, is_head: false, matrices, experts };
    let mut stages = vec![StageWork { is_head: true, ..stage(vec![matrix(Q6_K, 2048, 49155)], None) }];
    for mixed in [Q4_K, Q6_K].into_iter().cycle().take(layers) {
        let attention =
            vec![matrix(Q4_K, 2048, 4096 + 512), matrix(mixed, 2048, 512), matrix(Q4_K, 4096, 2048)];
        let experts =
            ExpertWork { matrices: vec![matrix(Q4_K, 2048, 2 * 768), matrix(mixed, 768, 2048)], vram_share };
        stages.extend([stage(attention, None), stage(vec![matrix(F32, 2048, 128)], Some(experts))]);
    }
    Work {
        stages,
        grid: Grid { layers, per_layer: 128, top_k: 8 },
        resident_share,
        expert_cards: Vec::from_iter((vram_share > 0.0).then_some((0, 1.0))),
        upload_card: home.card().map(|card| (card, false)),
        cache_bytes: Vec::new(),
        batch: 512,
        long_batch: 512,
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() < tolerance, "{found} is not {expected}");
}

#[test]
fn a_model_in_ram_gets_the_speeds_that_were_measured() {
    let work = sparse(24, 1.0, Device::Cpu, 0.0);
    let decode = work.decode(&ice_lake(1.0), |share| share);
    let prefill = work.prefill(&ice_lake(1.0), 512);
    assert_near(1.0 / decode.seconds(), 28.4, 0.1);
    assert_near(512.0 / prefill.seconds(), 196.0, 0.1);
    assert_eq!([decode.limit(), prefill.limit()], [Limit::Memory, Limit::Cpu]);
}

#[test]
fn a_slow_disk_takes_the_time_of_the_bytes_that_miss() {
    const DISK: f64 = 1e6;
    let work = sparse(2, 0.25, Device::Cpu, 0.0);
    let expert_bytes = (2048.0 * 768.0 / 256.0) * (5.0 * 144.0 + 210.0);
    for (time, experts) in
        [(work.decode(&ice_lake(DISK), |share| share), 6.0), (work.prefill(&ice_lake(DISK), 512), 96.0)]
    {
        assert_near(time.seconds(), experts * expert_bytes / DISK, 0.001);
        assert_eq!(time.limit(), Limit::Disk);
    }
}

#[test]
fn each_step_towards_vram_is_faster_and_changes_the_limit() {
    let speeds = ice_lake(2e9);
    let card = Device::Gpu(0);
    let works = [
        sparse(24, 1.0, Device::Cpu, 0.0),
        sparse(24, 1.0, card, 0.0),
        sparse(24, 1.0, card, 0.5),
        sparse(24, 1.0, card, 1.0),
    ];
    let decode = works.each_ref().map(|work| work.decode(&speeds, |share| share));
    let prefill = works.each_ref().map(|work| work.prefill(&speeds, 512));
    assert!([decode, prefill].iter().all(|times| times.is_sorted_by(|a, b| a.seconds() > b.seconds())));
    assert_eq!(decode.map(Time::limit), [Limit::Memory, Limit::Memory, Limit::Memory, Limit::Gpu]);
    assert_eq!(prefill.map(Time::limit), [Limit::Cpu, Limit::Link, Limit::Link, Limit::Gpu]);
}

#[test]
fn the_chances_of_all_numbers_of_misses_add_up() {
    for (trials, chance) in [(8, 0.0), (8, 0.3), (1, 1.0), (256, 1.0), (4096, 0.5)] {
        assert_near(binomial(trials, chance).sum(), 1.0, 1e-6);
        let mean: f64 = binomial(trials, chance).zip(0..).map(|(term, count)| term * f64::from(count)).sum();
        assert_near(1.0 + mean, 1.0 + trials as f64 * chance, 1e-6);
    }
}
