//! What the machine has and allows: memory, cores and NUMA nodes.
//!
//! Detection never fails. Where the system does not answer, or its answer makes no sense, there is a fallback.

use std::fmt;

use crate::size::Size;

/// The memory and processors that this process may use, at the moment they were read.
#[derive(Clone, Debug)]
pub struct Machine {
    /// How much memory there is, and what bounds it.
    pub memory: Memory,
    /// Which CPUs are allowed, and which of them are worth using.
    pub cpus: Cpus,
}

impl Machine {
    /// Asks the system. Call it before pinning the calling thread, whose affinity gives the allowed CPUs.
    pub fn detect() -> Machine {
        super::system::detect_machine()
    }
}

/// The machine's memory, as far as this process may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What is installed, or the container's limit or the allowed NUMA nodes' memory if that is less.
    pub total_bytes: u64,
    /// What the process can still take, counting caches that the kernel would give up for it.
    pub available_bytes: u64,
    /// What sets `available_bytes`.
    pub limited_by: Limit,
}

impl Memory {
    /// Applies `limit`, which leaves `available_bytes`, if it is tighter than all before it.
    pub(super) fn lower_to(&mut self, available_bytes: u64, limit: Limit) {
        if available_bytes < self.available_bytes {
            self.available_bytes = available_bytes;
            self.limited_by = limit;
        }
    }
}

/// What bounds the available memory. It prints as a phrase that can follow "limited by".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// What other programs have left of the machine's memory.
    Available,
    /// A limit that the system sets on this process or its container, under the name that the system's users know.
    Named { name: &'static str, size: Size },
    /// What other programs have left of some NUMA nodes' memory. `chosen_by` names what keeps this process to them.
    Nodes { chosen_by: &'static str },
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Limit::Available => write!(out, "available memory"),
            Limit::Named { name, size } => write!(out, "{name} of {size}"),
            Limit::Nodes { chosen_by } => write!(out, "available memory on the NUMA nodes of {chosen_by}"),
        }
    }
}

/// The CPUs that this process may use.
#[derive(Clone, Debug)]
pub struct Cpus {
    pub(super) default_threads: usize,
    pub(super) nodes: Vec<Node>,
}

impl Cpus {
    /// One thread for each fast physical core, within the affinity mask and the CPU quota; at least 1.
    pub fn default_threads(&self) -> usize {
        self.default_threads
    }

    /// The NUMA nodes that have allowed CPUs; at least one.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }
}

/// A NUMA node on which this process may run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The kernel's number for it.
    pub id: usize,
    /// Its allowed CPUs, best first: one for each fast core, then each slow core, then their other threads.
    pub cpus: Vec<usize>,
    /// Its free and reclaimable memory. No node has more than the process may take, but together they can.
    pub available_bytes: u64,
}
