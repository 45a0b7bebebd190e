//! How much of the machine a model may use: memory, threads, NUMA nodes and GPUs.

use std::fmt;

use super::Cards;
use crate::error::{BudgetCause, notice};
use crate::ledger::{Pool, SharedLedger};
use crate::os::{self, Machine, Node};
use crate::settings::{Numa, Settings};
use crate::size::{GIB, MIB, Size};

/// The available memory divided by this is left to the kernel and to other programs, within the two limits below.
const MARGIN_DIVISOR: u64 = 32;
const SMALLEST_MARGIN_BYTES: u64 = 512 * MIB;
const LARGEST_MARGIN_BYTES: u64 = 8 * GIB;
/// Address space that is mapped and never touched: stacks, and the heaps of threads.
const ADDRESS_SLACK_BYTES: u64 = 256 * MIB;
/// At most the machine's memory divided by this is page-locked for the GPUs. The kernel can neither move nor swap
/// such pages, so locking most of RAM starves it and every other program.
const PAGE_LOCK_DIVISOR: u64 = 2;

/// Where the host's budget comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BudgetOrigin {
    /// The settings give it.
    Asked,
    /// It is what the machine or the other models leave. The text explains that to people.
    Available(String),
}

impl fmt::Display for BudgetOrigin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asked => out.write_str("as asked"),
            Self::Available(explanation) => out.write_str(explanation),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Resources {
    /// The cap on resident memory.
    pub budget_bytes: u64,
    pub budget_origin: BudgetOrigin,
    /// The cap on how much of the expert arena is page-locked for the GPUs.
    pub page_lock_bytes: u64,
    pub threads: usize,
    /// The nodes that each hold and compute an equal share of every matrix. Empty if the kernel is to choose.
    pub nodes: Vec<Node>,
    pub cards: Cards,
    /// The ledger on which the model will open its account.
    pub ledger: SharedLedger,
    /// The address space that is left, if it is limited.
    address_bytes: Option<u64>,
}

impl Resources {
    /// With `what_if`, the settings may give more RAM than this machine has.
    pub fn new(
        machine: &Machine,
        cards: Cards,
        ledger: &SharedLedger,
        settings: &Settings,
        what_if: bool,
    ) -> Self {
        let (threads, nodes) = threads_and_nodes(machine, settings);
        let address_bytes =
            os::address_space_left_bytes().map(|bytes| bytes - ADDRESS_SLACK_BYTES.min(bytes / 2));
        let (available_bytes, limit) = available_memory(machine, &nodes, address_bytes);
        let (budget_bytes, budget_origin) = match settings.ram_bytes {
            Some(cap_bytes) if what_if || cap_bytes <= available_bytes => (cap_bytes, BudgetOrigin::Asked),
            cap => {
                if let Some(cap_bytes) = cap {
                    notice(BudgetCause::RamCapTooHigh { cap_bytes, available_bytes, limit: limit.clone() });
                }
                let margin_bytes = margin_bytes(available_bytes);
                let explanation = format!("{limit}, less a margin of {}", Size(margin_bytes));
                (available_bytes - margin_bytes, BudgetOrigin::Available(explanation))
            }
        };
        let mut resources = Self {
            budget_bytes,
            budget_origin,
            page_lock_bytes: machine.memory.total_bytes / PAGE_LOCK_DIVISOR,
            threads,
            nodes,
            cards,
            ledger: ledger.clone(),
            address_bytes,
        };
        resources.leave_room_for_other_models();
        resources
    }

    /// Lowers each budget to what the ledger has free. The system cannot tell us this, since it does not count the
    /// memory that other models have reserved and not yet touched.
    fn leave_room_for_other_models(&mut self) {
        if let Some(usage) = self.ledger.usage(&Pool::Host)
            && usage.free_bytes() < self.budget_bytes
        {
            self.budget_bytes = usage.free_bytes();
            self.budget_origin = BudgetOrigin::Available(usage.to_string());
        }
        for card in &mut self.cards.budgets {
            if let Some(usage) = self.ledger.usage(&Pool::Card(card.device_name()))
                && usage.free_bytes() < card.budget_bytes
            {
                card.budget_bytes = usage.free_bytes();
                card.budget_reason = usage.to_string();
            }
        }
    }

    /// Whether there is enough address space to map the files whole.
    pub fn can_map(&self, file_bytes: u64) -> bool {
        self.address_bytes.is_none_or(|bytes| file_bytes <= bytes / 2)
    }
}

/// The number of compute threads, and the NUMA nodes over which the weights are split.
fn threads_and_nodes(machine: &Machine, settings: &Settings) -> (usize, Vec<Node>) {
    let all_nodes = machine.cpus.nodes();
    let mut nodes: Vec<_> = all_nodes.iter().filter(|node| node.available_bytes > 0).cloned().collect();
    let mut threads = settings.threads.unwrap_or(machine.cpus.default_threads());
    match settings.numa.filter(|_| all_nodes.len() > 1) {
        Some(Numa::Distribute) => nodes.truncate(threads),
        Some(Numa::Isolate) => {
            nodes.truncate(1);
            threads = settings.threads.unwrap_or(threads.div_ceil(all_nodes.len()));
        }
        Some(Numa::Numactl) | None => nodes.clear(),
    }
    (threads, nodes)
}

/// The lowest of the limits on the process's memory, with its description.
fn available_memory(machine: &Machine, nodes: &[Node], address_bytes: Option<u64>) -> (u64, String) {
    let mut lowest = (machine.memory.available_bytes, machine.memory.limited_by.to_string());
    // Every node holds an equal share, so the fullest one limits them all.
    if let Some(node) = nodes.iter().min_by_key(|node| node.available_bytes) {
        let limit = format!("{} x the {} of NUMA node {}", nodes.len(), Size(node.available_bytes), node.id);
        lowest = lowest.min((node.available_bytes * nodes.len() as u64, limit));
    }
    if let Some(bytes) = address_bytes {
        lowest = lowest.min((bytes, os::ADDRESS_SPACE_LIMIT_NAME.into()));
    }
    lowest
}

fn margin_bytes(available_bytes: u64) -> u64 {
    let usual = (available_bytes / MARGIN_DIVISOR).clamp(SMALLEST_MARGIN_BYTES, LARGEST_MARGIN_BYTES);
    // On a small machine the smallest margin would take too much, so it is capped at twice the usual share.
    usual.min(available_bytes / (MARGIN_DIVISOR / 2))
}
