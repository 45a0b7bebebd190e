//! How much of the machine a run may use: memory, threads, NUMA nodes and GPUs.

use super::Cards;
use crate::os::{self, Machine, Node};
use crate::settings::{Numa, Settings};
use crate::size::{GIB, MIB, Size};

/// One part in so many of the available memory is left to the kernel and to other programs, within limits. A
/// machine too small for the least leaves twice that part.
const MARGIN_PARTS: u64 = 32;
const LEAST_MARGIN_BYTES: u64 = 512 * MIB;
const LARGEST_MARGIN_BYTES: u64 = 8 * GIB;
/// Addresses that are reserved and never touched: stacks, and the heaps of threads.
const ADDRESS_SLACK_BYTES: u64 = 256 * MIB;

#[derive(Clone, Debug)]
pub struct Resources {
    /// The cap on resident memory.
    pub budget_bytes: u64,
    /// Where the cap comes from, for people.
    pub budget_reason: String,
    pub threads: usize,
    /// The nodes that each hold and compute an equal share of every matrix. Empty if the kernel is to choose.
    pub nodes: Vec<Node>,
    pub cards: Cards,
    address_bytes: Option<u64>,
}

impl Resources {
    /// With `what_if`, `--ram` may describe a larger machine than this.
    pub fn new(machine: &Machine, cards: Cards, settings: &Settings, what_if: bool) -> Self {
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

        let mut available = (machine.memory.available_bytes, machine.memory.limited_by.to_string());
        let mut limit = |bytes: u64, reason: String| available = (bytes, reason).min(available.clone());
        if let Some(node) = nodes.iter().min_by_key(|node| node.available_bytes) {
            let reason =
                format!("{} x the {} of NUMA node {}", nodes.len(), Size(node.available_bytes), node.id);
            limit(node.available_bytes * nodes.len() as u64, reason);
        }
        let address_bytes =
            os::address_space_left_bytes().map(|bytes| bytes - ADDRESS_SLACK_BYTES.min(bytes / 2));
        if let Some(bytes) = address_bytes {
            limit(bytes, "the address-space limit (ulimit -v)".into());
        }

        let (available_bytes, reason) = available;
        let margin_bytes = (available_bytes / MARGIN_PARTS).clamp(LEAST_MARGIN_BYTES, LARGEST_MARGIN_BYTES);
        let margin_bytes = margin_bytes.min(available_bytes / (MARGIN_PARTS / 2));
        let (budget_bytes, budget_reason) = match settings.ram_bytes {
            Some(bytes) if what_if || bytes <= available_bytes => (bytes, "--ram".into()),
            given => {
                if let Some(bytes) = given {
                    tracing::warn!(
                        "--ram is {}, but there is only {} ({reason})",
                        Size(bytes),
                        Size(available_bytes)
                    );
                }
                (available_bytes - margin_bytes, format!("{reason}, less a margin of {}", Size(margin_bytes)))
            }
        };
        Self { budget_bytes, budget_reason, threads, nodes, cards, address_bytes }
    }

    /// Whether there are addresses enough to map the files whole.
    pub fn can_map(&self, file_bytes: u64) -> bool {
        self.address_bytes.is_none_or(|bytes| file_bytes <= bytes / 2)
    }
}
