//! Whole engines on a small model: two on one ledger, and a file that changes.

use preheat_quant::TensorType;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::engine::Reach;
use crate::error::{Cause, Error};
use crate::gguf::{Metadata, TensorSpec};
use crate::ledger::{Pool, SharedLedger};
use crate::settings::{GpuSettings, ProfilePath};
use crate::size::MIB;
use crate::storage::simulated::TestFile;

const EXPERTS: u64 = 32;
const WIDTH: u64 = 64;

/// A Mixtral of one block, with random weights.
fn model_file() -> TestFile {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    for (key, value) in [
        ("context_length", 128),
        ("block_count", 1),
        ("embedding_length", WIDTH),
        ("feed_forward_length", WIDTH),
        ("attention.head_count", 2),
        ("expert_count", EXPERTS),
        ("expert_used_count", 2),
    ] {
        metadata.set(&format!("llama.{key}"), value as u32);
    }
    let shapes: [(&[&str], &[u64]); 4] = [
        (&["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], &[WIDTH]),
        (
            &["token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.attn_output"],
            &[WIDTH, WIDTH],
        ),
        (&["blk.0.ffn_gate_inp"], &[WIDTH, EXPERTS]),
        (&["blk.0.ffn_gate_exps", "blk.0.ffn_up_exps", "blk.0.ffn_down_exps"], &[WIDTH, WIDTH, EXPERTS]),
    ];
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut tensors = Vec::new();
    for (names, shape) in shapes {
        for name in names {
            let spec =
                TensorSpec { name: format!("{name}.weight"), kind: TensorType::F32, shape: shape.to_vec() };
            let values = (0..shape.iter().product()).map(|_: u64| random.random_range(-0.3..0.3f32));
            tensors.push((spec, values.flat_map(f32::to_le_bytes).collect()));
        }
    }
    TestFile::new(&metadata, tensors)
}

fn on_the_cpu(ram_bytes: Option<u64>) -> Settings {
    Settings {
        ram_bytes,
        tier: Some(Tier::Pinned),
        batch: Some(8),
        threads: Some(1),
        profile: ProfilePath::Nowhere,
        gpus: GpuSettings { cards: Some(Vec::new()), ..GpuSettings::default() },
        ..Settings::default()
    }
}

fn load(source: &Source, ledger: &SharedLedger, settings: &Settings) -> Result<Engine> {
    let plan = source.plan_on(ledger, settings, false)?;
    Engine::load(source.clone(), settings, plan, &Meter::default())
}

/// The logits after a fixed prompt, as bits so that they compare exactly.
fn logits(engine: &mut Engine) -> Vec<u32> {
    engine.warm(Reach::Budget, &Meter::default()).unwrap();
    let mut logits = Vec::new();
    let keep = |_, row: &[f32]| {
        logits = row.to_vec();
        Ok(())
    };
    engine.teacher_force(0, &Vec::from_iter(0..40), 39, keep).unwrap();
    assert_eq!(logits.len(), WIDTH as usize);
    assert!(logits.iter().all(|logit| logit.is_finite()));
    logits.iter().map(|logit| logit.to_bits()).collect()
}

#[test]
fn a_second_engine_gets_what_the_first_leaves_and_a_dropped_one_gives_its_bytes_back() {
    let file = model_file();
    let source = Source::open(file.files.gguf.path()).unwrap();
    let alone = source.plan(&on_the_cpu(None), false).unwrap().price.host;
    // The process has room for the model twice, but for half of one model's experts.
    let budget_bytes = 2 * alone.total_bytes() - source.table.total_bytes() / 2;
    let settings = on_the_cpu(Some(budget_bytes));
    let ledger = SharedLedger::default();
    let held = || ledger.usage(&Pool::Host).map(|usage| usage.held);

    let mut first = load(&source, &ledger, &settings).unwrap();
    assert!(first.plan().layout.slots.holds_all());
    assert_eq!(held(), Some(alone.balance()));

    let mut second = load(&source, &ledger, &settings).unwrap();
    assert!((12..=20).contains(&second.plan().layout.slots.count()));
    let second_balance = second.plan().price.host.balance();
    let both = held().unwrap();
    assert_eq!(both.reserved_bytes(), alone.balance().reserved_bytes() + second_balance.reserved_bytes());
    assert_eq!(
        both.reclaimable_bytes(),
        alone.balance().reclaimable_bytes() + second_balance.reclaimable_bytes()
    );
    assert!(both.total_bytes() <= budget_bytes);
    let expected = logits(&mut first);
    assert_eq!(logits(&mut second), expected);

    let refusal = load(&source, &ledger, &settings).err().unwrap();
    assert!(matches!(refusal, Error::Caused(Cause::Budget(BudgetCause::DoesNotFit { .. }))), "{refusal}");
    assert!(refusal.to_string().contains("in other models"), "{refusal}");

    drop(first);
    assert_eq!(held(), Some(second_balance));
    let mut third = load(&source, &ledger, &settings).unwrap();
    assert!(third.plan().layout.slots.holds_all());
    assert_eq!(logits(&mut third), expected);
    drop(second);
    drop(third);
    assert_eq!(held(), None);
}

#[test]
fn a_plan_whose_room_has_been_taken_is_refused_at_load() {
    let file = model_file();
    let source = Source::open(file.files.gguf.path()).unwrap();
    let alone_bytes = source.plan(&on_the_cpu(None), false).unwrap().price.host.total_bytes();
    let settings = on_the_cpu(Some(2 * alone_bytes - 1));
    let ledger = SharedLedger::default();
    let early_plan = source.plan_on(&ledger, &settings, false).unwrap();
    let _engine = load(&source, &ledger, &settings).unwrap();

    let refusal = Engine::load(source.clone(), &settings, early_plan, &Meter::default()).err().unwrap();
    assert!(
        matches!(refusal, Error::Caused(Cause::Budget(BudgetCause::TakenByOtherModels { .. }))),
        "{refusal}"
    );
    assert_eq!(ledger.usage(&Pool::Host).unwrap().held.total_bytes(), alone_bytes);
}

#[test]
fn a_load_that_fails_leaves_nothing_on_the_ledger() {
    let file = model_file();
    let source = Source::open(file.files.gguf.path()).unwrap();
    let settings = on_the_cpu(None);
    let ledger = SharedLedger::default();
    let plan = source.plan_on(&ledger, &settings, false).unwrap();
    std::fs::write(file.files.gguf.path(), "").unwrap();
    assert!(Engine::load(source, &settings, plan, &Meter::default()).is_err());
    assert_eq!(ledger.usage(&Pool::Host), None);
}

#[test]
fn a_second_plan_gets_what_the_first_leaves_of_each_card() {
    let file = model_file();
    let source = Source::open(file.files.gguf.path()).unwrap();
    let vram_bytes = [16 * MIB, 8 * MIB];
    let gpus = GpuSettings { vram_bytes: vram_bytes.to_vec(), ..GpuSettings::default() };
    let settings = Settings { gpus, ..on_the_cpu(Some(1 << 40)) };
    let ledger = SharedLedger::default();
    let budgets = || {
        let plan = source.plan_on(&ledger, &settings, true).unwrap();
        Vec::from_iter(plan.resources.cards.budgets.iter().map(|card| card.budget_bytes))
    };

    let first = source.plan_on(&ledger, &settings, true).unwrap();
    let account = first.open_account().unwrap();
    let taken_bytes = [0, 1].map(|card| first.price.gpus[card].total_bytes());
    assert!(!taken_bytes.contains(&0), "{taken_bytes:?}");
    assert_eq!(budgets(), [0, 1].map(|card| vram_bytes[card] - taken_bytes[card]));
    drop(account);
    assert_eq!(budgets(), vram_bytes);
}

#[test]
fn a_file_that_changes_under_an_arena_fails_the_warmup_and_the_upkeep() {
    let file = model_file();
    let source = Source::open(file.files.gguf.path()).unwrap();
    let mut engine = load(&source, &SharedLedger::default(), &on_the_cpu(None)).unwrap();
    engine.warm(Reach::Budget, &Meter::default()).unwrap();
    assert_eq!(engine.keep_warm(0).unwrap(), 0);
    // Every expert has been read by now, so no read meets the missing end.
    let writer = std::fs::File::options().write(true).open(file.files.gguf.path()).unwrap();
    writer.set_len(source.files.total_bytes() - 1).unwrap();
    assert!(engine.keep_warm(1).is_err());
    assert!(engine.warm(Reach::Budget, &Meter::default()).is_err());
}
