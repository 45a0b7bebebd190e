//! What goes where in memory: the plan, and where the experts are now.

use std::path::Path;

use super::{Options, Result};
use crate::engine::{ExpertMap, Source};
use crate::ledger::{Item, Ledger};
use crate::placement;

/// The memory that a model takes on each device. All of it is reserved at load.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The most tokens in a prompt and its answer together.
    pub context: usize,
    /// The most tokens in one forward pass.
    pub batch: usize,
    /// The threads that compute on the CPU.
    pub threads: usize,
    /// What goes in RAM.
    pub host: DevicePlan,
    /// What goes on each GPU.
    pub gpus: Vec<DevicePlan>,
}

/// One device's part of a [`Plan`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DevicePlan {
    /// `RAM`, or the name by which the command knows a GPU.
    pub name: String,
    /// What the model may take here.
    pub budget_bytes: u64,
    /// What it does take.
    pub total_bytes: u64,
    /// The part of that which holds routed experts.
    pub expert_bytes: u64,
    /// How many routed experts fit in that part.
    pub experts: usize,
    /// The name and the bytes of each part of the total, as `preheat plan` lists them.
    pub items: Vec<(String, u64)>,
}

impl Plan {
    /// Plans a model without loading it or reading any weights. [`Options::ram_bytes`] may describe a larger machine.
    ///
    /// # Errors
    ///
    /// If the model cannot run, or does not fit.
    pub fn new(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let settings = options.settings()?;
        Ok(Self::describe(&Source::open(path.as_ref())?.plan(&settings, true)?))
    }

    pub(super) fn describe(plan: &placement::Plan) -> Self {
        let placement::Plan { layout, resources, price, .. } = plan;
        let gpus = resources.cards.budgets.iter().enumerate().map(|(index, gpu)| {
            let experts = layout.gpus.slots.count_on(index);
            DevicePlan::new(gpu.device_name(), gpu.budget_bytes, experts, &price.gpus[index])
        });
        Self {
            context: layout.context,
            batch: layout.batch,
            threads: resources.threads,
            host: DevicePlan::new("RAM".into(), resources.budget_bytes, layout.slots.count(), &price.host),
            gpus: gpus.collect(),
        }
    }
}

impl DevicePlan {
    fn new(name: String, budget_bytes: u64, experts: usize, ledger: &Ledger) -> Self {
        Self {
            name,
            budget_bytes,
            total_bytes: ledger.total_bytes(),
            expert_bytes: ledger.bytes(Item::Experts),
            experts,
            items: ledger.lines().map(|(item, bytes)| (item.name().into(), bytes)).collect(),
        }
    }
}

/// Where the routed experts are. An expert counts in the fastest tier that has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Residency {
    /// The disk, RAM, and then each GPU.
    pub tiers: Vec<TierResidency>,
    /// The layers that have routed experts.
    pub layers: Vec<LayerResidency>,
}

/// The experts in one tier.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TierResidency {
    /// `disk`, `RAM`, or the name of a GPU.
    pub name: String,
    /// How many experts it has.
    pub experts: usize,
    /// Their size.
    pub bytes: u64,
}

/// The experts of one layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerResidency {
    /// The layer's number, which is the `N` of `blk.N` in the names of its tensors.
    pub block: usize,
    /// For each expert, its tier as an index into [`Residency::tiers`].
    pub tiers: Vec<usize>,
    /// For each expert, a count of its uses in which older ones weigh less.
    pub heat: Vec<f32>,
}

impl Residency {
    pub(super) fn describe(map: ExpertMap) -> Self {
        let tiers = map
            .totals()
            .map(|(name, experts, bytes)| TierResidency {
                name: name.into(),
                experts: experts as usize,
                bytes,
            })
            .collect();
        let layers = map.layers.into_iter().map(|layer| LayerResidency {
            block: layer.block,
            tiers: layer.tiers.into_iter().map(usize::from).collect(),
            heat: layer.heat,
        });
        Self { tiers, layers: layers.collect() }
    }
}
