//! NUMA nodes: which of the allowed CPUs each has, how much memory, and whether this process may take that memory.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use super::kernel_files::{field, field_bytes, parse_list, read_list, read_text};
use super::memory::free_and_reclaimable_bytes;
use crate::os::Node;
use crate::os::machine::{Limit, Memory};

const FOLDER: &str = "sys/devices/system/node";

/// The online nodes from which this process may take memory.
struct AllowedNodes {
    ids: Vec<usize>,
    /// What forbids the other nodes, if there are any.
    chosen_by: Option<&'static str>,
}

impl AllowedNodes {
    fn read(root: &Path) -> Self {
        let status = read_text(root.join("proc/self/status"));
        let cpuset = field(&status, "Mems_allowed_list").and_then(parse_list);
        let mut allowed = Self { ids: read_list(root.join(FOLDER).join("online")), chosen_by: None };
        for (name, list) in [("the cpuset", cpuset), ("the memory policy", bound_nodes(root))] {
            let Some(list) = list else { continue };
            let ids: Vec<_> = allowed.ids.iter().copied().filter(|id| list.contains(id)).collect();
            // If the two have no node in common, the cpuset wins.
            if !ids.is_empty() && ids != allowed.ids {
                allowed = Self { ids, chosen_by: Some(name) };
            }
        }
        allowed
    }
}

/// The nodes of the process's memory policy, if that is `MPOL_BIND`. Every other policy falls back on any node.
///
/// Containers often deny get_mempolicy(2), so it comes from `numa_maps`, which shows it for each mapping that has no
/// policy of its own. Only the first line is read, since the kernel walks a mapping's page tables to make its line.
fn bound_nodes(root: &Path) -> Option<Vec<usize>> {
    let file = File::open(root.join("proc/self/numa_maps")).ok()?;
    let line = BufReader::new(file).split(b'\n').next()?.ok()?;
    let line = String::from_utf8_lossy(&line);
    // The second word is as in `bind:0-1`, or with flags, `bind=static:0-1`.
    let (mode, nodes) = line.split_whitespace().nth(1)?.split_once(':')?;
    if mode.split('=').next() == Some("bind") { parse_list(nodes) } else { None }
}

/// A node's table of memory, in the form of `/proc/meminfo`.
fn meminfo_of(root: &Path, id: usize) -> String {
    read_text(root.join(FOLDER).join(format!("node{id}/meminfo"))).replace(&format!("Node {id} "), "")
}

/// Lowers `memory` to that of the nodes which the cpuset and the memory policy allow. Both hold for the page cache too.
pub(super) fn keep_to_allowed(root: &Path, memory: &mut Memory) {
    let AllowedNodes { ids, chosen_by: Some(chosen_by) } = AllowedNodes::read(root) else { return };
    let tables: Vec<_> = ids.iter().map(|&id| meminfo_of(root, id)).collect();
    let sum = |bytes_of: fn(&str) -> Option<u64>| {
        tables.iter().try_fold(0, |sum: u64, table| sum.checked_add(bytes_of(table)?))
    };
    if let Some(bytes) = sum(free_and_reclaimable_bytes) {
        memory.lower_to(bytes, Limit::Nodes { chosen_by });
    }
    if let Some(bytes) = sum(|table| field_bytes(table, "MemTotal")) {
        memory.total_bytes = memory.total_bytes.min(bytes);
    }
}

/// Divides `ranked_cpus` among their nodes, keeping their order. If the topology is incomplete, all are on node 0.
pub(super) fn read(root: &Path, ranked_cpus: Vec<usize>, available_bytes: u64) -> Vec<Node> {
    let folder = root.join(FOLDER);
    let online = read_list(folder.join("online"));
    // A node's CPUs can be allowed while its memory is forbidden.
    let allowed = AllowedNodes::read(root);
    let read_node = |&id: &usize| {
        let members = read_list(folder.join(format!("node{id}/cpulist")));
        let cpus = ranked_cpus.iter().copied().filter(|cpu| members.contains(cpu)).collect();
        let own_bytes = if !allowed.ids.contains(&id) {
            0
        } else if online.len() == 1 {
            available_bytes
        } else {
            free_and_reclaimable_bytes(&meminfo_of(root, id)).unwrap_or(available_bytes / online.len() as u64)
        };
        Node { id, cpus, available_bytes: own_bytes.min(available_bytes) }
    };
    let nodes: Vec<Node> = online.iter().map(read_node).filter(|node| !node.cpus.is_empty()).collect();
    if nodes.iter().map(|node| node.cpus.len()).sum::<usize>() == ranked_cpus.len() {
        nodes
    } else {
        vec![Node { id: 0, cpus: ranked_cpus, available_bytes }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::linux::fake_root::{Tree, meminfo};
    use crate::size::GIB;

    /// Four nodes of two cores with two threads each, and a fifth with memory only.
    fn server() -> Tree {
        let tree = Tree::new();
        tree.write("sys/devices/system/node/online", "0-2,8-9");
        for (id, cpus) in [(0, "0-1,8-9"), (1, "2-3,10-11"), (2, "4-5,12-13"), (8, "6-7,14-15"), (9, "")] {
            let sizes = [
                ("MemTotal", 12),
                ("MemFree", id),
                ("FilePages", 9),
                ("Active(file)", 1),
                ("Inactive(file)", 2),
                ("Shmem", 6),
            ];
            tree.write(format!("sys/devices/system/node/node{id}/cpulist"), cpus).write(
                format!("sys/devices/system/node/node{id}/meminfo"),
                meminfo(&format!("Node {id} "), &sizes),
            );
        }
        tree
    }

    fn node(id: usize, cpus: &[usize], available_gib: u64) -> Node {
        Node { id, cpus: cpus.to_vec(), available_bytes: available_gib * GIB }
    }

    #[test]
    fn each_node_has_its_own_cpus_and_counts_its_page_cache() {
        assert_eq!(
            read(server().root(), vec![1, 0, 2, 4, 6, 8, 15], 48 * GIB),
            [node(0, &[1, 0, 8], 3), node(1, &[2], 4), node(2, &[4], 5), node(8, &[6, 15], 11)]
        );
    }

    #[test]
    fn nodes_keep_to_what_the_process_is_allowed() {
        let tree = server();
        tree.write("proc/self/status", "Mems_allowed:\t00000101\nMems_allowed_list:\t0,8");
        assert_eq!(read(tree.root(), vec![2, 6], 7 * GIB), [node(1, &[2], 0), node(8, &[6], 7)]);
    }

    #[test]
    fn the_memory_is_that_of_the_nodes_which_the_cpuset_and_the_policy_both_allow() {
        const UNBOUND: &str = "available memory";
        const CPUSET: &str = "available memory on the NUMA nodes of the cpuset";
        const POLICY: &str = "available memory on the NUMA nodes of the memory policy";
        for (cpuset, policy, total_gib, available_gib, limit) in [
            ("0-2,8-9", "default", 64, 48, UNBOUND),
            ("0-2,8-9", "bind:0-2,8-9", 64, 48, UNBOUND),
            ("0-2,8-9", "prefer:1", 64, 48, UNBOUND),
            ("0-2,8-9", "prefer (many):1-2", 64, 48, UNBOUND),
            ("0-2,8-9", "interleave:1-2", 64, 48, UNBOUND),
            ("0-2,8-9", "weighted interleave:1-2", 64, 48, UNBOUND),
            ("0-2,8-9", "bind:1", 12, 4, POLICY),
            ("0-2,8-9", "bind=static|balancing:1,9", 24, 16, POLICY),
            ("0,8", "default", 24, 14, CPUSET),
            ("0,8", "bind=static:1", 24, 14, CPUSET),
            ("0,8", "bind=static:2,8", 12, 11, POLICY),
        ] {
            let tree = server();
            let maps = format!("55d0c000 {policy} file=/opt/bind:2 mapped=2 N0=2\n55d0e000 bind:0 anon=1");
            tree.write("proc/self/status", format!("Mems_allowed_list:\t{cpuset}"));
            tree.write("proc/self/numa_maps", maps);
            let memory = crate::os::linux::memory::read(tree.root());
            assert_eq!(
                (memory.total_bytes, memory.available_bytes, &*memory.limited_by.to_string()),
                (total_gib * GIB, available_gib * GIB, limit),
                "{cpuset} and {policy}"
            );
        }
    }

    #[test]
    fn a_single_missing_or_partial_topology_is_one_node_with_all_the_memory() {
        assert_eq!(read(Tree::new().root(), vec![3, 5], 48 * GIB), [node(0, &[3, 5], 48)]);
        let tree = server();
        assert_eq!(read(tree.root(), vec![2, 99], 48 * GIB), [node(0, &[2, 99], 48)]);
        tree.write("sys/devices/system/node/online", "1");
        assert_eq!(read(tree.root(), vec![2, 3], 48 * GIB), [node(1, &[2, 3], 48)]);
    }
}
