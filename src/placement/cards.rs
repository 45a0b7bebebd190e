//! Which GPUs a run uses, and how much of each.

use std::sync::Arc;

use crate::backend::gpu::{Card, KernelTypes, PLATFORM};
use crate::error::{Cause, Error, GpuCause, Result, notice};
use crate::os;
use crate::settings::{GpuSettings, MAX_GPUS};
use crate::size::{GIB, MIB, Size};

/// By default a tenth of a card is left free for other programs, up to a limit.
const MARGIN_PARTS: u64 = 10;
const MARGIN_LIMIT_BYTES: u64 = GIB;
/// A cap may reach into that margin, but not into this smaller one. The driver rounds an allocation up, and needs
/// memory of its own for streams and page tables, so what it calls free cannot all be allocated.
const LEAST_MARGIN_PARTS: u64 = 32;
const LEAST_MARGIN_LIMIT_BYTES: u64 = 256 * MIB;
/// How the plan says that a budget is the cap which was given.
const CAP_REASON: &str = "the cap that was given";
/// What the driver is taken to need on the host for a card that is only imagined.
const IMAGINED_DRIVER_BYTES: u64 = 256 * MIB;
/// What a real driver is allowed on the host for the threads and the queues that it makes later.
const DRIVER_SLACK_BYTES: u64 = 8 * MIB;

#[derive(Clone, Debug)]
pub struct CardBudget {
    /// The number in its device name.
    pub ordinal: usize,
    /// `None` if it is imagined, or could not be opened.
    pub card: Option<Arc<Card>>,
    pub budget_bytes: u64,
    /// Where the budget comes from, as the plan shows it.
    pub budget_reason: String,
    pub expert_cap_bytes: u64,
}

impl CardBudget {
    /// The name by which users know the card and choose it.
    pub fn device_name(&self) -> String {
        PLATFORM.device_name(self.ordinal)
    }

    /// The product's name, or why it is not known.
    pub fn name(&self) -> &str {
        match &self.card {
            Some(card) => &card.facts.name,
            None if self.budget_bytes > 0 => "what-if",
            None => "not opened",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Cards {
    pub budgets: Vec<CardBudget>,
    /// What the driver takes of the host's memory.
    pub driver_bytes: u64,
}

impl Cards {
    /// Opens the cards, with kernels for weights of these types. With `what_if`, the caps on memory may describe cards
    /// that are not there.
    pub fn open(settings: &GpuSettings, types: &KernelTypes, what_if: bool) -> Result<Self> {
        if settings.ordinals.as_ref().is_some_and(Vec::is_empty) {
            return Ok(Self::default());
        }
        let resident_before = os::resident_bytes();
        let driver = PLATFORM.driver();
        let present = driver.as_ref().map_or(0, |driver| driver.cards);
        let caps = settings.vram_bytes.len();
        let caps_match_the_cards = caps == 1 || caps == settings.ordinals.as_ref().map_or(present, Vec::len);
        let can_imagine = what_if && caps > 0;
        if can_imagine && (present == 0 || !caps_match_the_cards) {
            return Self::imagine(settings);
        }
        if let Err(absence) = driver {
            if settings.ordinals.is_some() {
                return Err(GpuCause::NoDriver { reason: absence.reason }.into());
            }
            if absence.is_surprising || settings.expect_one() {
                tracing::warn!("running on the CPU, since {absence}");
            }
            return Ok(Self::default());
        }

        let ordinals = settings.ordinals.clone().unwrap_or_else(|| (0..present.min(MAX_GPUS)).collect());
        if let Some(&ordinal) = ordinals.iter().find(|&&ordinal| ordinal >= present) {
            let device = PLATFORM.device_name(ordinal);
            return Err(GpuCause::NoSuchCard { device, last: PLATFORM.device_name(present - 1) }.into());
        }
        check_lists(settings, ordinals.len())?;
        let runtime = match PLATFORM.runtime() {
            Ok(runtime) => runtime,
            Err(_) if can_imagine => return Self::imagine(settings),
            Err(error) => {
                tracing::warn!("running on the CPU, since {error}");
                return Ok(Self::default());
            }
        };
        let mut budgets = Vec::new();
        for (index, &ordinal) in ordinals.iter().enumerate() {
            let mut card = None;
            if settings.uses(index) {
                match Card::open(&*runtime, ordinal, types) {
                    Ok(opened) => card = Some(Arc::new(opened)),
                    Err(error) => warn_left_out(ordinal, error),
                }
            }
            budgets.push(budget(settings, index, ordinal, card, what_if));
        }
        // The compiler's memory is given back, and must not count as the driver's.
        drop(runtime);
        let driver_bytes = os::resident_bytes().saturating_sub(resident_before) + DRIVER_SLACK_BYTES;
        Ok(Self { budgets, driver_bytes })
    }

    fn imagine(settings: &GpuSettings) -> Result<Self> {
        let ordinals = settings.ordinals.clone().unwrap_or_else(|| (0..settings.vram_bytes.len()).collect());
        check_lists(settings, ordinals.len())?;
        let imagine = |(index, &ordinal): (usize, &usize)| budget(settings, index, ordinal, None, true);
        let budgets = ordinals.iter().enumerate().map(imagine).collect();
        Ok(Self { budgets, driver_bytes: ordinals.len() as u64 * IMAGINED_DRIVER_BYTES })
    }

    pub fn total_bytes(&self) -> u64 {
        self.budgets.iter().fold(0, |sum, card| sum.saturating_add(card.budget_bytes))
    }
}

fn warn_left_out(ordinal: usize, error: Error) {
    let device = PLATFORM.device_name(ordinal);
    match error {
        Error::Caused(Cause::Gpu(cause)) => notice(GpuCause::LeftOut { device, cause: Box::new(cause) }),
        error => tracing::warn!("leaving {device} out: {error}"),
    }
}

/// Checks that the settings which have an entry for each card agree with the number of cards in use.
fn check_lists(settings: &GpuSettings, cards: usize) -> Result<(), GpuCause> {
    let is_misfit = |sizes: &[u64]| sizes.len() > 1 && sizes.len() != cards;
    if cards > MAX_GPUS {
        Err(GpuCause::TooManyCards { limit: MAX_GPUS })
    } else if is_misfit(&settings.vram_bytes) {
        Err(GpuCause::CapCount { sizes: settings.vram_bytes.len(), cards })
    } else if is_misfit(&settings.expert_vram_bytes) {
        Err(GpuCause::ExpertCapCount { sizes: settings.expert_vram_bytes.len(), cards })
    } else if is_misfit(&settings.margin_bytes) {
        Err(GpuCause::MarginCount { sizes: settings.margin_bytes.len(), cards })
    } else if settings.shares.iter().skip(cards).any(|&share| share > 0.0) {
        Err(GpuCause::ShareCount { shares: settings.shares.len(), cards })
    } else if let Some(main) = settings.main.filter(|&main| main >= cards) {
        Err(GpuCause::NoSuchMainCard { main, last: cards - 1 })
    } else {
        Ok(())
    }
}

/// The budget of the card that is at `index` among those in use.
fn budget(
    settings: &GpuSettings,
    index: usize,
    ordinal: usize,
    card: Option<Arc<Card>>,
    what_if: bool,
) -> CardBudget {
    let entry = |list: &[u64]| list.get(index).or(list.first()).copied();
    let (budget_bytes, budget_reason) = match (&card, entry(&settings.vram_bytes)) {
        _ if !settings.uses(index) => (0, "only the main GPU is used".into()),
        (_, Some(cap)) if what_if => (cap, CAP_REASON.into()),
        (Some(card), cap) => budget_of_open_card(card, cap, entry(&settings.margin_bytes)),
        (None, _) => (0, "it cannot be used".into()),
    };
    let expert_cap_bytes = entry(&settings.expert_vram_bytes).unwrap_or(u64::MAX);
    CardBudget { ordinal, card, budget_bytes, budget_reason, expert_cap_bytes }
}

/// The cap if the card has room for it, and else the card's free memory less a margin. The reason comes with it.
fn budget_of_open_card(card: &Card, cap: Option<u64>, given_margin: Option<u64>) -> (u64, String) {
    let least_margin = (card.total_bytes / LEAST_MARGIN_PARTS).min(LEAST_MARGIN_LIMIT_BYTES);
    if let Some(cap) = cap
        && cap.saturating_add(given_margin.unwrap_or(least_margin)) <= card.free_bytes
    {
        return (cap, CAP_REASON.into());
    }
    let margin = given_margin.unwrap_or((card.total_bytes / MARGIN_PARTS).min(MARGIN_LIMIT_BYTES));
    let reason = format!("{} free, less a margin of {}", Size(card.free_bytes), Size(margin));
    if let Some(cap) = cap {
        let cap = Size(cap).to_string();
        notice(GpuCause::CapLowered { device: card.name().into(), cap, available: reason.clone() });
    }
    (card.free_bytes.saturating_sub(margin), reason)
}
