//! Which GPUs a run uses, and how much of each.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::backend::gpu::cuda::{Absence, Card, Driver, Nvrtc};
use crate::error::{Result, fail};
use crate::os;
use crate::settings::{GpuSettings, MAX_GPUS};
use crate::size::{GIB, MIB, Size};
use preheat_quant::TensorType;

/// One part in so many of a card is left free, up to a limit.
const MARGIN_PARTS: u64 = 10;
const LARGEST_MARGIN_BYTES: u64 = GIB;
/// What the driver is taken to need on the host for a card that is only imagined.
const IMAGINED_DRIVER_BYTES: u64 = 256 * MIB;
/// For the threads and the queues that it makes later.
const DRIVER_SLACK_BYTES: u64 = 8 * MIB;

#[derive(Clone, Debug)]
pub struct CardBudget {
    /// The `N` of `CUDAN`.
    pub ordinal: usize,
    /// `None` if it is imagined, or could not be opened.
    pub card: Option<Arc<Card>>,
    pub budget_bytes: u64,
    /// Where that comes from, for people.
    pub budget_reason: String,
    pub expert_cap_bytes: u64,
}

impl CardBudget {
    pub fn name(&self) -> &str {
        self.card
            .as_ref()
            .map_or(if self.budget_bytes > 0 { "what-if" } else { "not opened" }, |card| &card.facts.name)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Cards {
    pub budgets: Vec<CardBudget>,
    /// What the driver takes of the host's memory.
    pub driver_bytes: u64,
}

impl Cards {
    /// Opens the cards with kernels for `types`. With `what_if`, `--vram` may describe cards that are not there.
    pub fn open(settings: &GpuSettings, types: &BTreeSet<TensorType>, what_if: bool) -> Result<Self> {
        if settings.ordinals.as_ref().is_some_and(Vec::is_empty) {
            return Ok(Self::default());
        }
        let (before, caps) = (os::resident_bytes(), &settings.vram_bytes);
        let can_imagine = what_if && !caps.is_empty();
        let present = Driver::get().map_or(0, |driver| driver.cards);
        let count = settings.ordinals.as_ref().map_or(present, Vec::len);
        if can_imagine && (present == 0 || caps.len() > 1 && caps.len() != count) {
            return Self::imagine(settings);
        }
        let driver = match Driver::get() {
            Ok(driver) => driver,
            Err(absence) if settings.ordinals.is_some() => fail!(Gpu, "-dev names a GPU, but {absence}"),
            Err(absence) => {
                let is_expected = match absence {
                    Absence::NoLibrary => os::gpu_vendors().contains(&os::Vendor::Nvidia),
                    Absence::NoCard => false,
                    Absence::Broken(_) => true,
                };
                if is_expected || settings.expect_one() {
                    tracing::warn!("running on the CPU, since {absence}");
                }
                return Ok(Self::default());
            }
        };

        let ordinals = settings.ordinals.clone().unwrap_or_else(|| (0..present.min(MAX_GPUS)).collect());
        if let Some(ordinal) = ordinals.iter().find(|&&ordinal| ordinal >= present) {
            fail!(
                Input,
                "there is no CUDA{ordinal}: the last card is CUDA{}; choose another with -dev",
                present - 1
            );
        }
        check_lists(settings, ordinals.len())?;
        let nvrtc = match Nvrtc::find(driver.version / 1000) {
            Ok(nvrtc) => nvrtc,
            Err(_) if can_imagine => return Self::imagine(settings),
            Err(error) => {
                tracing::warn!("running on the CPU, since {error}");
                return Ok(Self::default());
            }
        };
        let open = |(index, &ordinal): (usize, &usize)| {
            let is_wanted = settings.uses(index);
            let card = is_wanted.then(|| Card::open(driver, ordinal, &nvrtc, types)).and_then(|card| {
                card.inspect_err(|error| tracing::warn!("leaving CUDA{ordinal} out: {error}")).ok()
            });
            budget(settings, index, ordinal, card.map(Arc::new), what_if)
        };
        let budgets = ordinals.iter().enumerate().map(open).collect();
        drop(nvrtc);
        Ok(Self { budgets, driver_bytes: os::resident_bytes().saturating_sub(before) + DRIVER_SLACK_BYTES })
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

fn check_lists(settings: &GpuSettings, cards: usize) -> Result<()> {
    let sizes = [
        ("--vram", &settings.vram_bytes),
        ("--expert-vram", &settings.expert_vram_bytes),
        ("--fit-target", &settings.margin_bytes),
    ];
    if cards > MAX_GPUS {
        fail!(Input, "the limit is {MAX_GPUS} GPUs; choose some with -dev");
    } else if let Some((flag, list)) = sizes.iter().find(|(_, list)| list.len() > 1 && list.len() != cards) {
        fail!(
            Input,
            "{flag} gives {} sizes for {cards} GPUs; give one for each or one for all, or choose GPUs with -dev",
            list.len()
        );
    } else if settings.shares.iter().skip(cards).any(|&share| share > 0.0) {
        fail!(Input, "-ts gives {} shares for {cards} GPUs; give one for each", settings.shares.len());
    } else if let Some(main) = settings.main.filter(|&main| main >= cards) {
        fail!(Input, "-mg is {main}, but the GPUs are numbered from 0 to {}", cards - 1);
    }
    Ok(())
}

fn budget(
    settings: &GpuSettings,
    index: usize,
    ordinal: usize,
    card: Option<Arc<Card>>,
    what_if: bool,
) -> CardBudget {
    let entry = |list: &[u64]| list.get(index).or(list.first()).copied();
    let is_wanted = settings.uses(index);
    let (budget_bytes, budget_reason) = match (&card, entry(&settings.vram_bytes)) {
        _ if !is_wanted => (0, "--split-mode none".into()),
        (_, Some(cap)) if what_if => (cap, "--vram".into()),
        (Some(card), Some(cap))
            if cap.saturating_add(entry(&settings.margin_bytes).unwrap_or(0)) <= card.free_bytes =>
        {
            (cap, "--vram".into())
        }
        (None, _) => (0, "it cannot be used".into()),
        (Some(card), cap) => {
            let margin = entry(&settings.margin_bytes)
                .unwrap_or((card.total_bytes / MARGIN_PARTS).min(LARGEST_MARGIN_BYTES));
            let reason = format!("{} free, less a margin of {}", Size(card.free_bytes), Size(margin));
            if let Some(cap) = cap {
                tracing::info!("--vram is {}, but CUDA{ordinal} has only {reason}", Size(cap));
            }
            (card.free_bytes.saturating_sub(margin).min(cap.unwrap_or(u64::MAX)), reason)
        }
    };
    CardBudget {
        ordinal,
        card,
        budget_bytes,
        budget_reason,
        expert_cap_bytes: entry(&settings.expert_vram_bytes).unwrap_or(u64::MAX),
    }
}
