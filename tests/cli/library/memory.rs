//! The library's view of the plan, and of where the experts are.

use preheat::{Message, Plan, Request};

use super::options;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

#[test]
fn the_plan_is_known_without_loading_and_is_the_one_that_is_loaded() {
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    let mut options = options();
    options.ram_bytes = Some(1 << 30);
    let plan = Plan::new(sandbox.model(), &options).unwrap();
    assert_eq!(preheat::Model::load(sandbox.model(), &options).unwrap().plan(), plan);
    assert_eq!([plan.context, plan.threads, plan.gpus.len()], [256, 1, 0]);
    assert_eq!(plan.host.budget_bytes, 1 << 30);
    assert_eq!(plan.host.expert_bytes, model.expert_bytes());
    assert_eq!(plan.host.experts as u64, model.expert_count());
    assert_eq!(plan.host.items.iter().map(|(_, bytes)| bytes).sum::<u64>(), plan.host.total_bytes);

    // A plan may be for a larger machine than this one, but a load takes no more than there is.
    options.ram_bytes = Some(1 << 50);
    assert_eq!(Plan::new(sandbox.model(), &options).unwrap().host.budget_bytes, 1 << 50);
    assert!(preheat::Model::load(sandbox.model(), &options).unwrap().plan().host.budget_bytes < 1 << 50);
}

#[test]
fn residency_shows_which_experts_are_in_ram_and_which_were_used() {
    let file = Model::small();
    let sandbox = Sandbox::new(&file);
    let mut options = options();
    options.expert_ram_bytes = Some(file.expert_bytes() / 2);
    let mut model = preheat::Model::load(sandbox.model(), &options).unwrap();
    let counts =
        |model: &preheat::Model| Vec::from_iter(model.residency().tiers.iter().map(|tier| tier.experts));
    let total = file.expert_count() as usize;
    assert_eq!(counts(&model), [total, 0]);
    model.warm().unwrap();
    let slots = model.plan().host.experts;
    assert!(0 < slots && slots <= total / 2);
    assert_eq!(counts(&model), [total - slots, slots]);

    let mut request = Request::new([Message::User("hello")]);
    request.max_tokens = Some(4);
    model.answer(&request).unwrap();
    let residency = model.residency();
    assert_eq!(Vec::from_iter(residency.tiers.iter().map(|tier| &tier.name)), ["disk", "RAM"]);
    assert_eq!(residency.tiers.iter().map(|tier| tier.bytes).sum::<u64>(), file.expert_bytes());
    assert_eq!(Vec::from_iter(residency.layers.iter().map(|layer| layer.block)), [0, 1, 2]);
    let in_ram = residency.layers.iter().flat_map(|layer| &layer.tiers).filter(|&&tier| tier == 1);
    assert_eq!(in_ram.count(), residency.tiers[1].experts);
    assert!(residency.layers.iter().all(|layer| layer.heat.iter().any(|&heat| heat > 0.0)));
}
