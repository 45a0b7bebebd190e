//! What goes on each GPU. Dense layers and their KV caches are split between the cards by their size, and what is
//! left of each card becomes slots for experts.

use super::cards::CardBudget;
use super::planner::{KV_CACHE_DIVISOR, PAGING_BATCH, SCRATCH_DIVISOR, largest};
use super::rules::Rules;
use super::{Layout, Planner, Price};
use crate::backend::Device;
use crate::backend::gpu::{ExpertRoom, FEW_TOKENS};
use crate::error::{BudgetCause, Cause, Error, Result};
use crate::ledger::{Item, Ledger};
use crate::model::Stage;
use crate::residency::{ExpertTable, HostRoom, LayerCards, SlotSize, Slots, VramSlots};
use crate::settings::USUAL_BATCH;
use crate::size::{MIB, Size};

/// Prefill streams experts through two buffers on a card. Each holds several experts, so that one launch has enough
/// work, but no more than this many, this many bytes, and the card's budget divided by the third number.
const MAX_STREAM_SLOTS: u64 = 8;
const MAX_STREAM_BUFFER_BYTES: u64 = 32 * MIB;
const STREAM_BUFFER_DIVISOR: u64 = 64;
/// Once the stages have their places, each buffer grows towards half a layer, so that the link stays busy during
/// attention. It may take the card's budget divided by the first of these, and what is left divided by the second.
const GROWN_BUFFER_DIVISORS: [u64; 2] = [32, 8];
/// Cards that together hold less than the model's size divided by this make little difference to its speed.
const NEGLIGIBLE_DIVISOR: u64 = 8;
/// The batch shrinks below this size only if the cards would otherwise get no work at all.
const SMALL_BATCH: usize = USUAL_BATCH / 4;

/// What a card does for routed experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role {
    /// Whether experts are promoted to it.
    pub has_slots: bool,
    /// How many experts each of its two streaming buffers holds.
    pub stream_slots: usize,
}

/// The GPUs' part of a layout. The default leaves everything on the CPU.
#[derive(Clone, Debug, Default)]
pub struct GpuLayout {
    /// The device of each stage.
    pub stages: Vec<Device>,
    /// The role of each card.
    pub roles: Vec<Role>,
    pub slots: VramSlots,
}

impl GpuLayout {
    pub fn has_work(&self, card: usize) -> bool {
        self.stages.contains(&Device::Gpu(card))
            || self.roles.get(card).is_some_and(|&role| role != Role::default())
    }

    pub(super) fn has_any_work(&self) -> bool {
        (0..self.roles.len()).any(|card| self.has_work(card))
    }

    fn stages_on_cpu(&self) -> usize {
        self.stages.iter().filter(|&&device| device == Device::Cpu).count()
    }

    pub(super) fn streaming_cards(&self) -> usize {
        self.roles.iter().filter(|role| role.stream_slots > 0).count()
    }

    /// What `card` has to set aside for experts.
    pub fn room(&self, card: usize, table: &ExpertTable) -> ExpertRoom {
        let Role { has_slots, stream_slots } = self.roles.get(card).copied().unwrap_or_default();
        let mut room = ExpertRoom {
            experts: table.grid.count(),
            per_layer: table.grid.per_layer,
            has_slots,
            is_in_place: self.slots.is_in_place(card),
            stream_slots,
            stream_slot_bytes: largest_slot_bytes(table),
            ..ExpertRoom::default()
        };
        if !room.is_in_place {
            room.slots = self.slots.classes_on(card).map(|(size, count)| (size.slot_bytes, count)).collect();
            room.expert_bytes = self.slots.expert_bytes_on(card);
        }
        room
    }
}

fn largest_slot_bytes(table: &ExpertTable) -> u64 {
    SlotSize::of_layers(table).iter().map(|size| size.slot_bytes).max().unwrap_or(0)
}

/// Which cards may have slots for which layers' experts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SlotRules {
    /// Those that the user's rules and the cards' roles allow.
    Applied,
    /// The same, as if no card were short of room.
    AppliedWithRoom,
    /// Any card for any layer. This is only for telling users what their rules cost.
    Ignored,
}

pub struct GpuPlanner<'a> {
    planner: &'a Planner<'a>,
    cards: &'a [CardBudget],
    rules: Rules,
}

impl<'a> GpuPlanner<'a> {
    pub fn new(planner: &'a Planner<'a>, layout: &Layout) -> Result<Self> {
        let cards = &planner.resources.cards;
        let stages = (planner.price)(layout)?.stages;
        let rules = Rules::new(planner.settings, cards, planner.gguf, planner.table, &stages)?;
        Ok(Self { planner, cards: &cards.budgets, rules })
    }

    /// Takes a layout that has everything on the CPU, and chooses its context, its batch size and the device of each
    /// stage. The cards get their slots later, from [`add_slots`](Self::add_slots).
    pub fn place_stages(&self, layout: &mut Layout) -> Result<()> {
        let settings = self.planner.settings;
        if settings.context.is_none() {
            *layout = layout.with_context(self.choose_context(layout)?);
        }

        let (gpus, price) = self.split(layout, false)?;
        let streams = !self.holds_all_experts(gpus, &layout.slots, &price);
        // Uploading an expert pays only if enough tokens use it, so streaming calls for a larger batch.
        let preferred_batch = if streams { PAGING_BATCH } else { USUAL_BATCH };
        let mut batch = self.planner.batch_up_to(preferred_batch, layout.context);
        let tolerable_batch = layout.batch.min(SMALL_BATCH);
        loop {
            let (gpus, price) = self.split(&Layout { batch, ..layout.clone() }, streams)?;
            let can_shrink = settings.batch.is_none() && batch > 1;
            let has_work = gpus.has_any_work();
            let is_better_without = if has_work {
                batch < tolerable_batch && self.is_negligible(&gpus, &layout.slots, &price)
            } else {
                !can_shrink
            };
            if is_better_without {
                layout.gpus = gpus;
                layout.gpus.stages.fill(Device::Cpu);
                layout.gpus.roles.fill(Role::default());
                return Ok(());
            }
            if has_work && (self.suits_every_card(&gpus, &price) || !can_shrink || batch <= SMALL_BATCH) {
                layout.batch = batch;
                layout.gpus = gpus;
                return Ok(());
            }
            batch = batch.next_power_of_two() / 2;
        }
    }

    /// The longest context whose KV cache pushes no layer off the GPUs, and either keeps to its share of all memory
    /// or displaces no expert.
    fn choose_context(&self, layout: &Layout) -> Result<usize> {
        let resources = self.planner.resources;
        let floor = self.planner.smallest_context(layout);
        let (at_floor, _) = self.split(&layout.with_context(floor), false)?;
        let all_memory_bytes = resources.allocatable_bytes.saturating_add(resources.cards.total_bytes());
        self.planner.largest_context(layout, floor, |candidate| {
            let (gpus, price) = self.split(candidate, false)?;
            // The host's price includes the cards that read in place.
            let others = price.gpus.iter().zip(self.cards).filter(|(_, card)| !card.reads_in_place);
            let kv_bytes: u64 =
                others.map(|(ledger, _)| ledger).chain([&price.host]).map(Ledger::context_bytes).sum();
            Ok(gpus.stages_on_cpu() <= at_floor.stages_on_cpu()
                && (kv_bytes <= all_memory_bytes / KV_CACHE_DIVISOR
                    || self.holds_all_experts(gpus, &layout.slots, &price)))
        })
    }

    fn holds_all_experts(&self, gpus: GpuLayout, host: &Slots, price: &Price) -> bool {
        self.with_slots(gpus, host, price).slots.count() == self.planner.table.grid.count()
    }

    /// Whether every card that has a budget has work, and spends no more than its share on scratch.
    fn suits_every_card(&self, gpus: &GpuLayout, price: &Price) -> bool {
        self.cards.iter().enumerate().all(|(index, card)| {
            let scratch_is_small =
                price.gpus[index].bytes(Item::Scratch) <= card.budget_bytes / SCRATCH_DIVISOR;
            scratch_is_small && (gpus.has_work(index) || card.budget_bytes == 0)
        })
    }

    /// Whether the cards hold too little to be worth what a tiny batch would cost the CPU.
    fn is_negligible(&self, gpus: &GpuLayout, host: &Slots, price: &Price) -> bool {
        let slots = self.with_slots(gpus.clone(), host, price).slots;
        let weight_bytes =
            |(card, ledger): (usize, &Ledger)| ledger.bytes(Item::DenseWeights) + slots.expert_bytes_on(card);
        let held_bytes: u64 = price.gpus.iter().enumerate().map(weight_bytes).sum();
        let is_asked_for = self.rules.stages.iter().flatten().any(|device| device.card().is_some());
        held_bytes < self.planner.file_bytes / NEGLIGIBLE_DIVISOR && !is_asked_for
    }

    /// How many experts the cards would hold if they had room for all that the user's rules and caps allow.
    pub fn most_slots(&self, layout: &Layout) -> Result<usize> {
        let price = (self.planner.price)(layout)?;
        Ok(self.slots(&layout.gpus, &layout.slots, &price, SlotRules::AppliedWithRoom).count())
    }

    /// Places the stages of a layout whose context has grown. It is `None` if a stage would leave the GPUs, a card
    /// would stop streaming, or fewer than `slots` experts would fit.
    pub fn place_again(&self, layout: &Layout, slots: usize) -> Result<Option<GpuLayout>> {
        if !layout.gpus.has_any_work() {
            return Ok(Some(layout.gpus.clone()));
        }
        let streaming_cards = layout.gpus.streaming_cards();
        let (gpus, price) = match self.split(layout, streaming_cards > 0) {
            Err(Error::Caused(Cause::Budget(BudgetCause::OverridesTooLarge { .. }))) => return Ok(None),
            result => result?,
        };
        let loses_nothing = gpus.stages_on_cpu() <= layout.gpus.stages_on_cpu()
            && gpus.streaming_cards() >= streaming_cards
            && self.slots(&gpus, &layout.slots, &price, SlotRules::Applied).count() >= slots;
        Ok(loses_nothing.then_some(gpus))
    }

    /// Whether the cards would have a slot for every expert.
    pub fn hold_all_experts(&self, layout: &Layout) -> Result<bool> {
        Ok(self.holds_all_experts(layout.gpus.clone(), &layout.slots, &(self.planner.price)(layout)?))
    }

    fn grow_stream_buffers(&self, layout: &mut Layout) -> Result<()> {
        let price = (self.planner.price)(layout)?;
        let table = self.planner.table;
        let roles = layout.gpus.roles.clone();
        let [slots, wanted] = [SlotRules::Applied, SlotRules::AppliedWithRoom]
            .map(|rules| self.slots(&layout.gpus, &layout.slots, &price, rules).count());
        for ((role, card), ledger) in layout.gpus.roles.iter_mut().zip(self.cards).zip(&price.gpus) {
            let left_bytes = card.budget_bytes.saturating_sub(ledger.total_bytes());
            let buffer_bytes =
                (card.budget_bytes / GROWN_BUFFER_DIVISORS[0]).min(left_bytes / GROWN_BUFFER_DIVISORS[1]);
            // Both buffers lie in one allocation, with room to spare.
            let largest_bytes =
                card.card.as_ref().map_or(u64::MAX, |card| card.facts.largest_allocation_bytes / 3);
            // A card that reads in place needs its buffers only for what the driver refuses to lock.
            if role.stream_slots > 0 && !card.reads_in_place {
                let affordable =
                    (buffer_bytes.min(largest_bytes) / largest_slot_bytes(table).max(1)) as usize;
                role.stream_slots = affordable.min(table.grid.per_layer.div_ceil(2)).max(role.stream_slots);
            }
        }
        // If every expert that may be on a card has a slot, none gives way to a buffer.
        if slots == wanted
            && self
                .slots(&layout.gpus, &layout.slots, &(self.planner.price)(layout)?, SlotRules::Applied)
                .count()
                < slots
        {
            layout.gpus.roles = roles;
        }
        Ok(())
    }

    /// Turns what is left of each card into slots. It comes last, since the host may have lowered the context or the
    /// batch size.
    pub fn add_slots(&self, layout: &mut Layout) -> Result<()> {
        if layout.gpus.streaming_cards() > 0 {
            self.grow_stream_buffers(layout)?;
        }
        let price = (self.planner.price)(layout)?;
        layout.gpus = self.with_slots(std::mem::take(&mut layout.gpus), &layout.slots, &price);
        self.report_what_stays_on_the_host(layout, &price);
        Ok(())
    }

    fn report_what_stays_on_the_host(&self, layout: &Layout, price: &Price) {
        let gpus = &layout.gpus;
        for (index, card) in self.cards.iter().enumerate() {
            let has_draft = price.gpus[index].bytes(Item::DraftWeights) > 0;
            if !gpus.has_work(index) && !has_draft && (card.card.is_some() || card.budget_bytes > 0) {
                tracing::warn!(
                    "leaving {} out: nothing is placed in its {} ({})",
                    card.device_name(),
                    Size(card.budget_bytes),
                    card.budget_reason
                );
            }
        }
        let stages = gpus.stages.iter().zip(&self.rules.stages);
        let count = stages.filter(|&(&device, rule)| device == Device::Cpu && rule.is_none()).count();
        if count > 0 {
            BudgetCause::DenseLayersOnCpu { count, total: gpus.stages.len() }.inform();
        }
        let layers = self.rules.expert_cards.iter().filter(|&&cards| cards == 0).count();
        if layers > 0 {
            let cause = BudgetCause::ExpertsKeptOffGpus {
                layers,
                experts: self.planner.table.grid.count(),
                slots: gpus.slots.count(),
                unrestricted_slots: self.slots(gpus, &layout.slots, price, SlotRules::Ignored).count(),
            };
            cause.inform();
        }
    }

    fn with_slots(&self, mut gpus: GpuLayout, host: &Slots, price: &Price) -> GpuLayout {
        gpus.slots = self.slots(&gpus, host, price, SlotRules::Applied);
        for (card, role) in gpus.roles.iter_mut().enumerate() {
            role.has_slots = gpus.slots.count_on(card) + gpus.slots.lent_on(card) > 0;
        }
        gpus
    }

    /// The slots that fit in what the cards have left, or among the `host`'s. `price` is that of `gpus` without slots.
    fn slots(&self, gpus: &GpuLayout, host: &Slots, price: &Price, rules: SlotRules) -> VramSlots {
        let table = self.planner.table;
        let layer_cards = |stage: &Stage| {
            let layer = stage.routed_layer?;
            let allowed = if rules == SlotRules::Ignored { u32::MAX } else { self.rules.expert_cards[layer] };
            Some(LayerCards { own: stage.device.card(), allowed })
        };
        let layers: Vec<_> = price.stages.iter().filter_map(layer_cards).collect();
        let in_place =
            self.in_place_cards(|card| rules == SlotRules::Ignored || gpus.roles[card] != Role::default());
        let host_room = HostRoom::new(in_place, host, &layers);
        let budget = |(index, card): (usize, &CardBudget)| {
            if rules != SlotRules::Ignored && !gpus.roles[index].has_slots {
                return SlotSize::default();
            }
            let left_bytes = card.budget_bytes.saturating_sub(price.gpus[index].total_bytes());
            let slot_bytes = if rules == SlotRules::AppliedWithRoom { u64::MAX } else { left_bytes };
            SlotSize { expert_bytes: card.expert_cap_bytes, slot_bytes }
        };
        let budgets: Vec<_> = self.cards.iter().enumerate().map(budget).collect();
        let pools = price.gpus.iter().map(|ledger| ledger.page_pool).collect();
        VramSlots::with_pools(table.grid, &SlotSize::of_layers(table), layers, &budgets, pools, host_room)
    }

    /// A bit for each card that reads in place and passes `test`.
    fn in_place_cards(&self, test: impl Fn(usize) -> bool) -> u32 {
        let cards = (0..self.cards.len()).filter(|&card| self.cards[card].reads_in_place && test(card));
        cards.fold(0, |mask, card| mask | 1 << card)
    }

    /// Places the stages so that every card keeps its budget, and returns that placement with its price. With
    /// `streams`, cards also get the buffers through which prefill streams experts.
    fn split(&self, layout: &Layout, streams: bool) -> Result<(GpuLayout, Price)> {
        let stages = (self.planner.price)(&Layout { gpus: GpuLayout::default(), ..layout.clone() })?.stages;
        let mut wanted_roles = self.wanted_roles(streams && layout.batch > FEW_TOKENS);
        let mut room_bytes: Vec<_> = self.cards.iter().map(|card| card.budget_bytes).collect();
        loop {
            let devices = self.assign(&stages, &room_bytes);
            let roles = self.needed_roles(&wanted_roles, &stages, &devices);
            let gpus =
                GpuLayout { stages: devices, roles, slots: VramSlots::none(self.in_place_cards(|_| true)) };
            let price = (self.planner.price)(&Layout { gpus: gpus.clone(), ..layout.clone() })?;

            let is_over_budget =
                |&card: &usize| price.gpus[card].total_bytes() > self.cards[card].budget_bytes;
            let Some(card) = (0..self.cards.len()).find(is_over_budget) else {
                return Ok((gpus, price));
            };
            let excess_bytes = price.gpus[card].total_bytes() - self.cards[card].budget_bytes;
            let mut fixed_bytes = 0;
            let mut movable_bytes = 0;
            for (index, stage) in stages.iter().enumerate() {
                match self.rules.stages[index] {
                    Some(device) if device == Device::Gpu(card) => fixed_bytes += stage.bytes,
                    None if gpus.stages[index] == Device::Gpu(card) => movable_bytes += stage.bytes,
                    _ => {}
                }
            }

            // The card gives up stages first, then streaming, and then its slots.
            if movable_bytes > 0 {
                room_bytes[card] = fixed_bytes + movable_bytes.saturating_sub(excess_bytes);
            } else if wanted_roles[card].stream_slots > 0 {
                wanted_roles[card].stream_slots = 0;
            } else if wanted_roles[card].has_slots {
                wanted_roles[card].has_slots = false;
            } else {
                let device = self.cards[card].device_name();
                return Err(BudgetCause::OverridesTooLarge { device, excess_bytes }.into());
            }
        }
    }

    /// The role that each card would take if it had room.
    fn wanted_roles(&self, streams: bool) -> Vec<Role> {
        let slot_bytes = largest_slot_bytes(self.planner.table).max(1);
        let role = |(index, card): (usize, &CardBudget)| {
            let buffer_bytes = MAX_STREAM_BUFFER_BYTES.min(card.budget_bytes / STREAM_BUFFER_DIVISOR);
            let stream_slots = (buffer_bytes / slot_bytes).clamp(1, MAX_STREAM_SLOTS) as usize;
            let may_hold_experts = self.rules.expert_cards.iter().any(|cards| cards >> index & 1 == 1);
            Role {
                has_slots: may_hold_experts && card.expert_cap_bytes > 0,
                stream_slots: if streams { stream_slots } else { 0 },
            }
        };
        self.cards.iter().enumerate().map(role).collect()
    }

    /// Takes the streaming buffers from the cards that would never use them. A routed layer streams through its own
    /// card, and all layers on the CPU stream through one card: the largest, of those with a routed layer if any.
    fn needed_roles(&self, wanted: &[Role], stages: &[Stage], devices: &[Device]) -> Vec<Role> {
        let has_routed_layer = |card: usize| {
            let mut placed = stages.iter().zip(devices);
            placed.any(|(stage, &device)| stage.routed_layer.is_some() && device == Device::Gpu(card))
        };
        let card_for_cpu_layers = (0..wanted.len())
            .filter(|&card| wanted[card].stream_slots > 0)
            .max_by_key(|&card| (has_routed_layer(card), self.cards[card].budget_bytes));
        let mut roles = wanted.to_vec();
        for (card, role) in roles.iter_mut().enumerate() {
            if !has_routed_layer(card) && Some(card) != card_for_cpu_layers {
                role.stream_slots = 0;
            }
        }
        roles
    }

    /// Gives each stage a device, so that as many bytes as possible are on the cards, divided by the cards' shares.
    fn assign(&self, stages: &[Stage], room_bytes: &[u64]) -> Vec<Device> {
        const UNLIMITED_BYTES: u64 = 1 << 50;
        let placed_bytes = |total_bytes| -> u64 {
            let placed = stages.iter().zip(self.assign_up_to(stages, room_bytes, total_bytes));
            placed.filter(|&(_, device)| device != Device::Cpu).map(|(stage, _)| stage.bytes).sum()
        };
        // With no limit, the first card would fill up before the next gets anything. So the shares are taken of
        // the smallest total that places as many bytes as no limit does.
        let most_bytes = placed_bytes(UNLIMITED_BYTES);
        let too_little =
            largest(0, UNLIMITED_BYTES, |total_bytes| Ok(placed_bytes(total_bytes) < most_bytes))
                .unwrap_or(UNLIMITED_BYTES);
        let enough = too_little + too_little / 1000 + 2;
        let total_bytes = if placed_bytes(enough) >= most_bytes { enough } else { UNLIMITED_BYTES };
        self.assign_up_to(stages, room_bytes, total_bytes)
    }

    /// From the head backwards, each card takes a run of stages, up to its share of `total_bytes` and its room.
    fn assign_up_to(&self, stages: &[Stage], room_bytes: &[u64], total_bytes: u64) -> Vec<Device> {
        let settings = &self.planner.settings.gpus;
        let cards = 0..self.cards.len();
        let has_shares = settings.shares.iter().any(|&share| share > 0.0);
        let share_of = |card: usize| {
            if has_shares {
                settings.shares.get(card).copied().unwrap_or(0.0)
            } else {
                self.cards[card].budget_bytes as f64
            }
        };
        let all_shares = cards.clone().map(share_of).sum::<f64>().max(f64::MIN_POSITIVE);
        let limit_of =
            |card: usize| room_bytes[card].min((total_bytes as f64 * share_of(card) / all_shares) as u64);
        let mut left_bytes: Vec<_> = cards.clone().map(limit_of).collect();
        for (stage, rule) in stages.iter().zip(&self.rules.stages) {
            if let Some(Device::Gpu(card)) = *rule {
                left_bytes[card] = left_bytes[card].saturating_sub(stage.bytes);
            }
        }

        // The main GPU takes the head, and the others follow from the last to the first.
        let mut order: Vec<_> = cards.rev().collect();
        order.sort_by_key(|&card| Some(card) != settings.main);
        let mut open_cards = &order[..];
        let mut devices = vec![Device::Cpu; stages.len()];
        for (index, stage) in stages.iter().enumerate().rev() {
            if let Some(device) = self.rules.stages[index] {
                devices[index] = device;
                continue;
            }
            // A stage that is too large for every open card stays on the CPU, and smaller ones may still follow.
            if let Some(position) = open_cards.iter().position(|&card| stage.bytes <= left_bytes[card]) {
                open_cards = &open_cards[position..];
                left_bytes[open_cards[0]] -= stage.bytes;
                devices[index] = Device::Gpu(open_cards[0]);
            }
        }
        devices
    }
}
