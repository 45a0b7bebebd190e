//! Which CPUs are worth a thread.
//!
//! A thread pool moves at the pace of its slowest worker, so by default it gets neither a core's second
//! hardware thread nor the slow cores of a hybrid processor.

use std::collections::HashSet;
use std::path::Path;

use super::cgroup;
use super::kernel_files::{field, parse_list, read_list, read_number, read_text};
use super::nodes;
use crate::os::machine::Cpus;

/// Boost clocks vary from core to core. In order of speed, two neighbours count as the same kind of core if the
/// slower has at least this share of the faster one's speed.
const SAME_KIND_SHARE: f64 = 0.9;
/// The slowest kind of core is left out if it has less than this share of the best core's speed.
const SLOW_SHARE: f64 = 0.8;
/// Replaces [`SLOW_SHARE`] where only one or two cores would remain, since so few seldom outrun all the rest.
const SLOW_SHARE_BESIDE_FEW: f64 = 0.5;

/// Ranks the `allowed` CPUs, or those that the files list if none are given, and groups them by NUMA node.
pub(super) fn read(root: &Path, allowed: &[usize], available_bytes: u64) -> Cpus {
    let allowed = if allowed.is_empty() { &listed_as_allowed(root) } else { allowed };
    let mut seen_cores = HashSet::new();
    let (cores, other_threads): (Vec<usize>, Vec<usize>) =
        allowed.iter().partition(|&&cpu| seen_cores.insert(core_of(root, cpu)));
    let slow_cores = slow_among(root, &cores);
    let fast_cores: Vec<usize> = cores.into_iter().filter(|cpu| !slow_cores.contains(cpu)).collect();

    let default_threads = fast_cores.len().min(cgroup::cpu_quota(root).unwrap_or(usize::MAX)).max(1);
    let ranked = [fast_cores, slow_cores, other_threads].concat();
    Cpus { default_threads, nodes: nodes::read(root, ranked, available_bytes) }
}

/// The allowed CPUs according to the files; at least one.
fn listed_as_allowed(root: &Path) -> Vec<usize> {
    let online = read_list(root.join("sys/devices/system/cpu/online"));
    let status = read_text(root.join("proc/self/status"));
    let mut allowed =
        field(&status, "Cpus_allowed_list").and_then(parse_list).unwrap_or_else(|| online.clone());
    // Unlike the system call, the file also lists CPUs that are offline or not plugged in.
    allowed.retain(|cpu| online.is_empty() || online.contains(cpu));
    if allowed.is_empty() { vec![0] } else { allowed }
}

/// Names a CPU's physical core by its first hardware thread, since `core_id` repeats from socket to socket.
fn core_of(root: &Path, cpu: usize) -> usize {
    let siblings =
        read_list(root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")));
    siblings.first().copied().unwrap_or(cpu)
}

/// Those of `cores` that would hold the others back, judged by the best evidence that the kernel has. At least
/// one core always remains.
fn slow_among(root: &Path, cores: &[usize]) -> Vec<usize> {
    // Only Intel's hybrid processors have this list.
    let performance_cpus = read_list(root.join("sys/devices/cpu_core/cpus"));
    if cores.iter().any(|cpu| performance_cpus.contains(cpu)) {
        return cores.iter().copied().filter(|cpu| !performance_cpus.contains(cpu)).collect();
    }
    // Equal capacities say nothing: x86 kernels report 1,024 for cores that they have not rated.
    let speeds = ["cpu_capacity", "cpufreq/cpuinfo_max_freq"].into_iter().find_map(|file| {
        let speed = |cpu| read_number(root.join(format!("sys/devices/system/cpu/cpu{cpu}/{file}")));
        let speeds: Vec<u64> = cores.iter().map(speed).collect::<Option<_>>()?;
        speeds.windows(2).any(|pair| pair[0] != pair[1]).then_some(speeds)
    });
    let speeds = speeds.unwrap_or_default();
    let Some(slow_speed) = top_slow_speed(speeds.clone()) else { return Vec::new() };
    cores.iter().zip(speeds).filter(|&(_, speed)| speed <= slow_speed).map(|(&cpu, _)| cpu).collect()
}

/// The highest speed within the slowest kind of core, if that kind is to be left out. Middle kinds stay.
fn top_slow_speed(mut speeds: Vec<u64>) -> Option<u64> {
    let is_below = |speed: u64, share: f64, other: u64| (speed as f64) < share * other as f64;
    speeds.sort_unstable();
    let last_slow = speeds.windows(2).position(|pair| is_below(pair[0], SAME_KIND_SHARE, pair[1]))?;
    let slow_speed = speeds[last_slow];
    let faster = &speeds[last_slow + 1..];
    let share = if faster.len() > 2 { SLOW_SHARE } else { SLOW_SHARE_BESIDE_FEW };
    is_below(slow_speed, share, *faster.last()?).then_some(slow_speed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::linux::fake_root::Tree;

    const CAPACITY: &str = "cpu_capacity";
    const FREQUENCY: &str = "cpufreq/cpuinfo_max_freq";
    const SIBLINGS: &str = "topology/thread_siblings_list";

    /// Gives each CPU, from 0 on, its value in `file`, and puts those CPUs online.
    fn describe(tree: &Tree, file: &str, values: impl IntoIterator<Item = impl std::fmt::Display>) {
        for (cpu, value) in values.into_iter().enumerate() {
            tree.write(format!("sys/devices/system/cpu/cpu{cpu}/{file}"), value);
            tree.write("sys/devices/system/cpu/online", format!("0-{cpu}"));
        }
    }

    fn threads_and_order(tree: &Tree, allowed: &[usize]) -> (usize, Vec<usize>) {
        let cpus = read(tree.root(), allowed, 0);
        (cpus.default_threads(), cpus.nodes()[0].cpus.clone())
    }

    #[test]
    fn a_core_with_two_hardware_threads_counts_once() {
        let tree = Tree::new();
        describe(&tree, SIBLINGS, (0..16).map(|cpu| format!("{},{}", cpu % 8, cpu % 8 + 8)));
        assert_eq!(threads_and_order(&tree, &[]), (8, (0..16).collect()));
        assert_eq!(threads_and_order(&tree, &[0, 8, 9]), (2, vec![0, 9, 8]));
    }

    #[test]
    fn intel_efficiency_cores_come_second_unless_they_are_all_there_is() {
        let tree = Tree::new();
        let siblings = |cpu| if cpu < 16 { format!("{}-{}", cpu & !1, cpu | 1) } else { format!("{cpu}") };
        describe(&tree, SIBLINGS, (0..28).map(siblings));
        tree.write("sys/devices/cpu_core/cpus", "0-15").write("sys/devices/cpu_atom/cpus", "16-27");
        let order = (0..16).step_by(2).chain(16..28).chain((1..16).step_by(2)).collect();
        assert_eq!(threads_and_order(&tree, &[]), (8, order));
        assert_eq!(threads_and_order(&tree, &[20, 21, 22]), (3, vec![20, 21, 22]));
    }

    #[test]
    fn only_a_clearly_slower_kind_is_left_out() {
        type CountAndSpeed = (usize, u64);
        let cases: [(&str, &[CountAndSpeed], usize); 9] = [
            (CAPACITY, &[(4, 260), (3, 790), (1, 1024)], 4),
            (CAPACITY, &[(4, 160), (2, 500), (2, 1024)], 4),
            (CAPACITY, &[(6, 380), (2, 1024)], 2),
            (CAPACITY, &[(6, 760), (2, 1024)], 8),
            (FREQUENCY, &[(4, 2000), (3, 2420), (1, 3200)], 4),
            (FREQUENCY, &[(6, 5500), (2, 5600), (12, 4300)], 8),
            (FREQUENCY, &[(8, 4300), (2, 4900)], 10),
            (FREQUENCY, &[(8, 5000), (8, 5750)], 16),
            (FREQUENCY, &[(2, 4500), (2, 4900), (2, 5300), (2, 5700)], 8),
        ];
        for (file, kinds, threads) in cases {
            let tree = Tree::new();
            let speeds: Vec<u64> = kinds.iter().flat_map(|&(count, speed)| vec![speed; count]).collect();
            describe(&tree, CAPACITY, speeds.iter().map(|_| 1024));
            describe(&tree, file, &speeds);
            let (default_threads, order) = threads_and_order(&tree, &[]);
            assert_eq!(default_threads, threads, "{kinds:?}");
            assert_eq!(order.len(), speeds.len(), "{kinds:?}");
            let (used, spare) = order.split_at(threads);
            assert!(
                used.iter().all(|&fast| spare.iter().all(|&slow| speeds[slow] < speeds[fast])),
                "{kinds:?}"
            );
        }
    }

    #[test]
    fn the_quota_and_the_affinity_bound_the_default() {
        let tree = Tree::new();
        describe(&tree, SIBLINGS, 0..64);
        for (quota, threads) in [("max", 64), ("150000", 1), ("20000", 1), ("400000", 4), ("9900000", 64)] {
            tree.write("sys/fs/cgroup/cpu.max", format!("{quota} 100000"));
            assert_eq!(threads_and_order(&tree, &[]).0, threads, "{quota}");
        }
        tree.write("proc/self/status", "Cpus_allowed:\tffffffff\nCpus_allowed_list:\t3,62-127");
        assert_eq!(threads_and_order(&tree, &[]), (3, vec![3, 62, 63]));
    }
}
