//! NUMA nodes: which of the allowed CPUs each has, and how much memory.

use std::path::Path;

use super::kernel_files::{field, parse_list, read_list, read_text};
use super::memory::free_and_reclaimable_bytes;
use crate::os::Node;

/// Divides `ranked_cpus` among their nodes, keeping their order. If the topology is incomplete, all are on node 0.
pub(super) fn read(root: &Path, ranked_cpus: Vec<usize>, available_bytes: u64) -> Vec<Node> {
    let folder = root.join("sys/devices/system/node");
    let online = read_list(folder.join("online"));
    // A cpuset can allow a node's CPUs and forbid its memory.
    let allowed_memory =
        field(&read_text(root.join("proc/self/status")), "Mems_allowed_list").and_then(parse_list);
    let read_node = |&id: &usize| {
        let members = read_list(folder.join(format!("node{id}/cpulist")));
        let cpus = ranked_cpus.iter().copied().filter(|cpu| members.contains(cpu)).collect();
        let own_bytes = if allowed_memory.as_ref().is_some_and(|allowed| !allowed.contains(&id)) {
            0
        } else if online.len() == 1 {
            available_bytes
        } else {
            let meminfo = read_text(folder.join(format!("node{id}/meminfo")));
            free_and_reclaimable_bytes(&meminfo.replace(&format!("Node {id} "), ""))
                .unwrap_or(available_bytes / online.len() as u64)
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
            let sizes =
                [("MemFree", id), ("FilePages", 9), ("Active(file)", 1), ("Inactive(file)", 2), ("Shmem", 6)];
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
    fn a_single_missing_or_partial_topology_is_one_node_with_all_the_memory() {
        assert_eq!(read(Tree::new().root(), vec![3, 5], 48 * GIB), [node(0, &[3, 5], 48)]);
        let tree = server();
        assert_eq!(read(tree.root(), vec![2, 99], 48 * GIB), [node(0, &[2, 99], 48)]);
        tree.write("sys/devices/system/node/online", "1");
        assert_eq!(read(tree.root(), vec![2, 3], 48 * GIB), [node(1, &[2, 3], 48)]);
    }
}
