//! How much memory this process can take without swapping, being throttled or being killed.

use std::fmt;
use std::path::Path;

use super::kernel_files::{field, field_bytes, read_text, sum_bytes};
use super::{cgroup, process};
use crate::size::Size;

/// The machine's memory, as far as this process may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What is installed, or the lowest cgroup limit if that is less.
    pub total_bytes: u64,
    /// What the process can still take, counting caches that the kernel would give up for it.
    pub available_bytes: u64,
    /// What sets `available_bytes`.
    pub limited_by: Limit,
}

/// What bounds the available memory. It prints as a phrase that can follow "limited by".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// What other programs have left of the machine's memory.
    Available,
    /// The limit of the process's control group, or of one above it.
    Cgroup(Size),
    /// `RLIMIT_DATA`.
    DataSize(Size),
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Limit::Available => write!(out, "available memory"),
            Limit::Cgroup(size) => write!(out, "the cgroup's limit of {size}"),
            Limit::DataSize(size) => write!(out, "the data-size limit (ulimit -d) of {size}"),
        }
    }
}

impl Memory {
    pub(super) fn read(root: &Path) -> Memory {
        let mut memory = Memory::of_whole_machine(root);
        for group in cgroup::memory_limits(root) {
            memory.total_bytes = memory.total_bytes.min(group.limit_bytes);
            memory.lower_to(group.available_bytes, Limit::Cgroup(Size(group.limit_bytes)));
        }
        if let Some(limit_bytes) = field_bytes(&read_text(root.join("proc/self/limits")), "Max data size") {
            let used_bytes = field_bytes(&read_text(root.join("proc/self/status")), "VmData").unwrap_or(0);
            memory.lower_to(limit_bytes.saturating_sub(used_bytes), Limit::DataSize(Size(limit_bytes)));
        }
        memory
    }

    fn of_whole_machine(root: &Path) -> Memory {
        let path = root.join("proc/meminfo");
        let meminfo = read_text(&path);
        let total_bytes = field_bytes(&meminfo, "MemTotal").unwrap_or_else(process::installed_bytes);
        let available_bytes = field_bytes(&meminfo, "MemAvailable")
            .or_else(|| free_and_reclaimable_bytes(&meminfo))
            .unwrap_or_else(|| {
                tracing::warn!(
                    "{} does not say how much memory is free, so half is assumed; --ram sets the amount",
                    path.display()
                );
                total_bytes / 2
            });
        let available_bytes = available_bytes.saturating_add(reclaimable_arc_bytes(root)).min(total_bytes);
        Memory { total_bytes, available_bytes, limited_by: Limit::Available }
    }

    fn lower_to(&mut self, available_bytes: u64, limit: Limit) {
        if available_bytes < self.available_bytes {
            self.available_bytes = available_bytes;
            self.limited_by = limit;
        }
    }
}

/// An estimate of `MemAvailable` for a table that lacks it, as a NUMA node's does.
pub(super) fn free_and_reclaimable_bytes(meminfo: &str) -> Option<u64> {
    let reclaimable_bytes = sum_bytes(meminfo, &["Active(file)", "Inactive(file)", "SReclaimable"]);
    Some(field_bytes(meminfo, "MemFree")?.saturating_add(reclaimable_bytes))
}

/// ZFS's cache shrinks to `c_min` on demand, but `MemAvailable` misses it: it is not in the page cache.
fn reclaimable_arc_bytes(root: &Path) -> u64 {
    let stats = read_text(root.join("proc/spl/kstat/zfs/arcstats"));
    // The columns are name, type and value.
    let value = |name| field(&stats, name)?.split_whitespace().nth(1)?.parse::<u64>().ok();
    value("size").zip(value("c_min")).map_or(0, |(size, minimum)| size.saturating_sub(minimum))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::made_up::{Tree, meminfo, memory_stat};
    use crate::size::GIB;

    #[track_caller]
    fn assert_memory(tree: &Tree, total_gib: u64, available_gib: u64, limited_by: &str) {
        let memory = Memory::read(tree.root());
        assert_eq!((memory.total_bytes, memory.available_bytes), (total_gib * GIB, available_gib * GIB));
        assert_eq!(memory.limited_by.to_string(), limited_by);
    }

    #[test]
    fn takes_the_kernels_estimate_or_makes_one() {
        let tree = Tree::new();
        assert_memory(&tree, 64, 48, "available memory");
        let sizes =
            [("MemTotal", 64), ("MemFree", 1), ("Cached", 30), ("Active(file)", 2), ("Inactive(file)", 4)];
        assert_memory(tree.write("proc/meminfo", meminfo("", &sizes)), 64, 7, "available memory");
        assert_memory(tree.write("proc/meminfo", meminfo("", &sizes[..1])), 64, 32, "available memory");
    }

    #[test]
    fn the_arc_is_available_down_to_its_minimum() {
        let tree = Tree::new();
        for (size_gib, available_gib) in [(10, 56), (1, 48), (60, 64)] {
            let stats = format!("name  type data\nc_min  4    {}\nsize   4    {}", 2 * GIB, size_gib * GIB);
            assert_memory(
                tree.write("proc/spl/kstat/zfs/arcstats", stats),
                64,
                available_gib,
                "available memory",
            );
        }
    }

    #[test]
    fn a_full_container_can_reuse_its_cache_but_not_its_shared_memory() {
        let tree = Tree::new();
        let stat =
            [("file", 12), ("shmem", 3), ("inactive_file", 5), ("active_file", 4), ("slab_reclaimable", 1)];
        tree.write("proc/self/cgroup", "0::/")
            .write("sys/fs/cgroup/memory.max", 16 * GIB)
            .write("sys/fs/cgroup/memory.high", "max")
            .write("sys/fs/cgroup/memory.current", 16 * GIB)
            .write("sys/fs/cgroup/memory.stat", memory_stat(&stat));
        assert_memory(&tree, 16, 10, "the cgroup's limit of 16.0 GiB");
        assert_memory(
            tree.write("sys/fs/cgroup/memory.high", 8 * GIB),
            8,
            2,
            "the cgroup's limit of 8.00 GiB",
        );
        assert_memory(
            tree.write("sys/fs/cgroup/memory.high", 4 * GIB),
            4,
            0,
            "the cgroup's limit of 4.00 GiB",
        );
    }

    #[test]
    fn a_parent_that_siblings_have_filled_is_tighter_than_a_lower_limit() {
        let tree = Tree::new();
        tree.write("proc/self/cgroup", "0::/slice/job")
            .write("sys/fs/cgroup/slice/job/memory.max", 8 * GIB)
            .write("sys/fs/cgroup/slice/job/memory.current", GIB)
            .write("sys/fs/cgroup/slice/memory.max", 32 * GIB)
            .write("sys/fs/cgroup/slice/memory.current", 29 * GIB);
        assert_memory(&tree, 8, 3, "the cgroup's limit of 32.0 GiB");
    }

    #[test]
    fn a_busy_machine_is_tighter_than_a_generous_limit() {
        assert_memory(Tree::new().write("sys/fs/cgroup/memory.max", 60 * GIB), 60, 48, "available memory");
    }

    #[test]
    fn version_one_counts_descendants_and_hidden_ancestors() {
        let tree = Tree::new();
        let stat =
            [("inactive_file", 0), ("total_inactive_file", 2), ("total_active_file", 1), ("total_cache", 4)];
        tree.write("proc/self/cgroup", "4:memory:/job\n0::/")
            .write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", 9_223_372_036_854_771_712_u64)
            .write("sys/fs/cgroup/memory/memory.usage_in_bytes", 5 * GIB)
            .write("sys/fs/cgroup/memory/memory.stat", memory_stat(&stat));
        assert_memory(&tree, 64, 48, "available memory");
        tree.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 8 * GIB);
        assert_memory(&tree, 8, 6, "the cgroup's limit of 8.00 GiB");
        tree.write("sys/fs/cgroup/memory/job/memory.stat", memory_stat(&[("hierarchical_memory_limit", 4)]));
        assert_memory(&tree, 4, 4, "the cgroup's limit of 4.00 GiB");
    }

    #[test]
    fn the_soft_data_limit_counts_and_the_address_space_limit_does_not() {
        let tree = Tree::new();
        let limits =
            |data: &str| format!("Max data size   {data}  unlimited  bytes\nMax address space  1  1  bytes");
        tree.write("proc/self/status", meminfo("", &[("VmData", 1)]));
        assert_memory(tree.write("proc/self/limits", limits("unlimited")), 64, 48, "available memory");
        tree.write("proc/self/limits", limits("4294967296"));
        assert_memory(&tree, 64, 3, "the data-size limit (ulimit -d) of 4.00 GiB");
    }
}
