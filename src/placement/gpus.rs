//! What goes on each GPU. Dense layers and their KV caches are split by bytes, and what is left of each card
//! becomes slots for experts.

use super::cards::CardBudget;
use super::rules::Rules;
use super::{KV_CACHE_PARTS, Layout, PAGING_BATCH, Planner, Price, SCRATCH_PARTS, cache_bytes, largest};
use crate::backend::Device;
use crate::backend::gpu::{ExpertRoom, FEW_TOKENS};
use crate::error::{Result, fail};
use crate::ledger::{Item, Ledger};
use crate::model::Stage;
use crate::residency::{ExpertTable, LayerCards, SlotSize, VramSlots};
use crate::settings::USUAL_BATCH;
use crate::size::{MIB, Size};

/// A streaming buffer holds several experts, so that one launch has enough work, within these limits.
const MOST_STREAM_SLOTS: u64 = 8;
const STREAM_BUFFER_BYTES: u64 = 32 * MIB;
const STREAM_BUFFER_PARTS: u64 = 64;
/// Cards that hold less than one part in so many of a model make little difference.
const TRIFLING_PARTS: u64 = 8;

/// What a card does for experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role {
    pub has_slots: bool,
    /// In each of its two buffers for prefill.
    pub stream_slots: usize,
}

/// The default leaves everything on the CPU.
#[derive(Clone, Debug, Default)]
pub struct GpuLayout {
    /// The device of each stage.
    pub stages: Vec<Device>,
    /// By card.
    pub roles: Vec<Role>,
    pub slots: VramSlots,
}

impl GpuLayout {
    pub fn has_work(&self, card: usize) -> bool {
        self.stages.contains(&Device::Gpu(card))
            || self.roles.get(card).is_some_and(|&role| role != Role::default())
    }

    pub fn room(&self, card: usize, table: &ExpertTable) -> ExpertRoom {
        let Role { has_slots, stream_slots } = self.roles.get(card).copied().unwrap_or_default();
        let SlotSize { expert_bytes, slot_bytes } = self.slots.size_on(card);
        ExpertRoom {
            experts: table.grid.count(),
            has_slots,
            slot_bytes,
            expert_bytes,
            stream_slots,
            stream_slot_bytes: largest_slot_bytes(table),
        }
    }
}

fn largest_slot_bytes(table: &ExpertTable) -> u64 {
    SlotSize::of_layers(table).iter().map(|size| size.slot_bytes).max().unwrap_or(0)
}

pub struct GpuPlanner<'a> {
    planner: &'a Planner<'a>,
    cards: &'a [CardBudget],
    rules: Rules,
}

impl<'a> GpuPlanner<'a> {
    pub fn new(planner: &'a Planner<'a>, layout: &Layout) -> Result<Self> {
        let (cards, stages) = (&planner.resources.cards, (planner.price)(layout)?.stages);
        let rules = Rules::new(planner.settings, cards, planner.gguf, planner.table, &stages)?;
        Ok(Self { planner, cards: &cards.budgets, rules })
    }

    /// Settles the context, the batch and the dense layers of a layout that has everything on the CPU.
    pub fn place(&self, layout: &mut Layout) -> Result<()> {
        let Planner { settings, table, resources, .. } = self.planner;
        let holds_all = |gpus: &GpuLayout| gpus.slots.count() == table.grid.count();
        let on_cpu = |gpus: &GpuLayout| gpus.stages.iter().filter(|&&device| device == Device::Cpu).count();
        let scratch_is_modest = |price: &Price| {
            price
                .gpus
                .iter()
                .zip(self.cards)
                .all(|(ledger, card)| ledger.bytes(Item::Scratch) <= card.budget_bytes / SCRATCH_PARTS)
        };

        if settings.context.is_none() {
            // The cache may push no layer off the GPUs, and take only its share of the memory from the experts.
            let floor = self.planner.smallest_context(layout);
            let fewest_on_cpu = on_cpu(&self.split(&layout.with_context(floor), false)?.0);
            let kv_limit =
                resources.budget_bytes.saturating_add(resources.cards.total_bytes()) / KV_CACHE_PARTS;
            let context = self.planner.largest_context(layout, floor, |candidate| {
                let (gpus, price) = self.split(candidate, false)?;
                let kv_bytes: u64 = price.gpus.iter().chain([&price.host]).map(cache_bytes).sum();
                Ok(on_cpu(&gpus) <= fewest_on_cpu
                    && (kv_bytes <= kv_limit || holds_all(&self.with_slots(gpus, &price))))
            })?;
            *layout = layout.with_context(context);
        }

        let (gpus, price) = self.split(layout, false)?;
        // An upload pays only with enough tokens an expert.
        let streams = !holds_all(&self.with_slots(gpus, &price));
        let floor = layout.batch.min(USUAL_BATCH / 4);
        let mut batch =
            self.planner.batch_up_to(if streams { PAGING_BATCH } else { USUAL_BATCH }, layout.context);
        loop {
            let (gpus, price) = self.split(&Layout { batch, ..layout.clone() }, streams)?;
            let has_work = (0..self.cards.len()).any(|card| gpus.has_work(card));
            let is_last = batch == 1 || settings.batch.is_some();
            if !has_work && is_last || has_work && batch < floor && self.is_trifling(&gpus, &price) {
                let (stages, roles) =
                    (vec![Device::Cpu; gpus.stages.len()], vec![Role::default(); gpus.roles.len()]);
                layout.gpus = GpuLayout { stages, roles, ..gpus };
                return Ok(());
            }
            let is_usable = |card: usize| gpus.has_work(card) || self.cards[card].budget_bytes == 0;
            let is_good = scratch_is_modest(&price) && (0..self.cards.len()).all(is_usable);
            if has_work && (is_good || is_last || batch <= USUAL_BATCH / 4) {
                (layout.batch, layout.gpus) = (batch, gpus);
                return Ok(());
            }
            batch = batch.next_power_of_two() / 2;
        }
    }

    /// Whether the cards hold too little to be worth what a tiny batch would cost the CPU.
    fn is_trifling(&self, gpus: &GpuLayout, price: &Price) -> bool {
        let slots = self.with_slots(gpus.clone(), price).slots;
        let held = |(card, ledger): (usize, &Ledger)| {
            ledger.bytes(Item::DenseWeights) + slots.size_on(card).expert_bytes
        };
        let is_asked_for = self.rules.stages.iter().flatten().any(|device| device.card().is_some());
        price.gpus.iter().enumerate().map(held).sum::<u64>() < self.planner.file_bytes / TRIFLING_PARTS
            && !is_asked_for
    }

    /// Gives the cards their slots, once the host has had its say on the context and the batch.
    pub fn finish(&self, layout: &mut Layout) -> Result<()> {
        let price = (self.planner.price)(layout)?;
        layout.gpus = self.with_slots(std::mem::take(&mut layout.gpus), &price);

        let (gpus, total) = (&layout.gpus, self.planner.table.grid.count());
        for (index, CardBudget { ordinal, budget_bytes, budget_reason, card, .. }) in
            self.cards.iter().enumerate()
        {
            if !gpus.has_work(index) && (card.is_some() || *budget_bytes > 0) {
                tracing::warn!(
                    "leaving CUDA{ordinal} out: nothing is placed in its {} ({budget_reason})",
                    Size(*budget_bytes)
                );
            }
        }
        let pushed_off = gpus
            .stages
            .iter()
            .zip(&self.rules.stages)
            .filter(|&(&device, rule)| device == Device::Cpu && rule.is_none());
        if let count @ 1.. = pushed_off.count() {
            tracing::info!(
                "{count} of {} dense layers run on the CPU, since they do not fit on the GPUs; a smaller -c makes room",
                gpus.stages.len()
            );
        }
        if let count @ 1.. = self.rules.expert_cards.iter().filter(|&&cards| cards == 0).count() {
            let unrestricted = self.slots(gpus, &price, |_| u32::MAX, true).count();
            tracing::info!(
                "the flags keep the experts of {count} layers off the GPUs, so they are never promoted. Without those \
                 flags, VRAM would hold the hottest {unrestricted} of all {total} experts, and not {} of the other layers'",
                gpus.slots.count()
            );
        }
        Ok(())
    }

    fn with_slots(&self, mut gpus: GpuLayout, price: &Price) -> GpuLayout {
        gpus.slots = self.slots(&gpus, price, |layer| self.rules.expert_cards[layer], false);
        for (card, role) in gpus.roles.iter_mut().enumerate() {
            role.has_slots = gpus.slots.count_on(card) > 0;
        }
        gpus
    }

    /// `price` is that of `gpus` without slots.
    fn slots(
        &self,
        gpus: &GpuLayout,
        price: &Price,
        allowed: impl Fn(usize) -> u32,
        on_any_card: bool,
    ) -> VramSlots {
        let table = self.planner.table;
        let routed = price.stages.iter().filter_map(|stage| Some((stage.routed_layer?, stage.device)));
        let layers = routed.map(|(layer, device)| LayerCards { own: device.card(), allowed: allowed(layer) });
        let budget = |(index, card): (usize, &CardBudget)| match on_any_card || gpus.roles[index].has_slots {
            true => SlotSize {
                expert_bytes: card.expert_cap_bytes,
                slot_bytes: card.budget_bytes.saturating_sub(price.gpus[index].total_bytes()),
            },
            false => SlotSize::default(),
        };
        let budgets: Vec<_> = self.cards.iter().enumerate().map(budget).collect();
        VramSlots::new(table.grid, &SlotSize::of_layers(table), layers.collect(), &budgets)
    }

    /// Places the stages so that every card keeps its budget, and returns that with its price.
    fn split(&self, layout: &Layout, streams: bool) -> Result<(GpuLayout, Price)> {
        let stages = (self.planner.price)(&Layout { gpus: GpuLayout::default(), ..layout.clone() })?.stages;
        let slot_bytes = largest_slot_bytes(self.planner.table).max(1);
        let wish = |(index, card): (usize, &CardBudget)| {
            let buffer_bytes = STREAM_BUFFER_BYTES.min(card.budget_bytes / STREAM_BUFFER_PARTS);
            let stream_slots = (buffer_bytes / slot_bytes).clamp(1, MOST_STREAM_SLOTS) as usize;
            let is_allowed = self.rules.expert_cards.iter().any(|cards| cards >> index & 1 == 1);
            Role {
                has_slots: is_allowed && card.expert_cap_bytes > 0,
                stream_slots: if streams && layout.batch > FEW_TOKENS { stream_slots } else { 0 },
            }
        };
        let mut wishes: Vec<_> = self.cards.iter().enumerate().map(wish).collect();
        let mut rooms: Vec<_> = self.cards.iter().map(|card| card.budget_bytes).collect();

        loop {
            let devices = self.assign(&stages, &rooms);
            // A layer streams through its own card, and one on the CPU through the first that can.
            let is_home = |card: usize| {
                stages
                    .iter()
                    .zip(&devices)
                    .any(|(stage, &device)| stage.routed_layer.is_some() && device == Device::Gpu(card))
            };
            let fallback = (0..wishes.len())
                .filter(|&card| wishes[card].stream_slots > 0)
                .max_by_key(|&card| (is_home(card), self.cards[card].budget_bytes));
            let role = |(card, &wish): (usize, &Role)| {
                if is_home(card) || Some(card) == fallback { wish } else { Role { stream_slots: 0, ..wish } }
            };
            let gpus = GpuLayout {
                roles: wishes.iter().enumerate().map(role).collect(),
                stages: devices,
                slots: VramSlots::default(),
            };
            let price = (self.planner.price)(&Layout { gpus: gpus.clone(), ..layout.clone() })?;

            let excess =
                |card: usize| price.gpus[card].total_bytes().saturating_sub(self.cards[card].budget_bytes);
            let Some(card) = (0..rooms.len()).find(|&card| excess(card) > 0) else {
                return Ok((gpus, price));
            };
            let is_movable = |&index: &usize| {
                gpus.stages[index] == Device::Gpu(card) && self.rules.stages[index].is_none()
            };
            let movable_bytes: u64 =
                (0..stages.len()).filter(is_movable).map(|index| stages[index].bytes).sum();
            let fixed_bytes: u64 = (0..stages.len())
                .filter(|&index| self.rules.stages[index] == Some(Device::Gpu(card)))
                .map(|index| stages[index].bytes)
                .sum();
            if movable_bytes > 0 {
                rooms[card] = fixed_bytes + movable_bytes.saturating_sub(excess(card));
            } else if wishes[card].stream_slots > 0 {
                wishes[card].stream_slots = 0;
            } else if !std::mem::take(&mut wishes[card].has_slots) {
                let ordinal = self.cards[card].ordinal;
                fail!(
                    Memory,
                    "what -ot puts on CUDA{ordinal} is {} too large for it; put less there, or lower -c",
                    Size(excess(card))
                );
            }
        }
    }

    /// From the head backwards, each card takes a run of stages, up to its share of their bytes and its room.
    fn assign(&self, stages: &[Stage], rooms: &[u64]) -> Vec<Device> {
        const FULL: u64 = 1 << 50;
        let settings = &self.planner.settings.gpus;
        let share_of = |card: usize| match settings.shares.iter().any(|&share| share > 0.0) {
            true => settings.shares.get(card).copied().unwrap_or(0.0),
            false => self.cards[card].budget_bytes as f64,
        };
        let all_shares = (0..rooms.len()).map(share_of).sum::<f64>().max(f64::MIN_POSITIVE);
        let mut order: Vec<_> = (0..rooms.len()).rev().collect();
        order.sort_by_key(|&card| Some(card) != settings.main);

        let assign_up_to = |total_bytes: u64| {
            let mut left: Vec<_> = (0..rooms.len())
                .map(|card| rooms[card].min((total_bytes as f64 * share_of(card) / all_shares) as u64))
                .collect();
            for (stage, card) in stages
                .iter()
                .zip(&self.rules.stages)
                .filter_map(|(stage, rule)| Some((stage, (*rule)?.card()?)))
            {
                left[card] = left[card].saturating_sub(stage.bytes);
            }
            let (mut devices, mut turn) = (Vec::new(), 0);
            for (stage, &rule) in stages.iter().zip(&self.rules.stages).rev() {
                // A stage too large for every card left is passed over, since smaller ones may follow.
                let taker = (turn..order.len()).find(|&turn| stage.bytes <= left[order[turn]]);
                devices.push(rule.or_else(|| {
                    turn = taker?;
                    left[order[turn]] -= stage.bytes;
                    Some(Device::Gpu(order[turn]))
                }));
            }
            devices.into_iter().rev().map(Option::unwrap_or_default).collect::<Vec<_>>()
        };
        let placed_bytes = |total_bytes| -> u64 {
            stages
                .iter()
                .zip(assign_up_to(total_bytes))
                .filter(|(_, device)| *device != Device::Cpu)
                .map(|(stage, _)| stage.bytes)
                .sum()
        };
        // The shares are of the least total that places as much as any.
        let most = placed_bytes(FULL);
        let too_little = largest(0, FULL, |total_bytes| Ok(placed_bytes(total_bytes) < most)).unwrap_or(FULL);
        let enough = too_little + too_little / 1000 + 2;
        assign_up_to(if placed_bytes(enough) >= most { enough } else { FULL })
    }
}
