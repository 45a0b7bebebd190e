//! Linux. The machine is read from `/proc` and `/sys`, for which tests can substitute a tree of their own.

pub mod async_reads;
mod cgroup;
mod cpus;
#[cfg(test)]
mod fake_root;
pub mod files;
pub mod gpu;
#[cfg(feature = "cli")]
pub mod interrupt;
mod kernel_files;
pub mod mapping;
mod memory;
mod mounts;
mod nodes;
pub mod page_cache;
pub mod pages;
pub mod pci;
pub mod process;
#[cfg(feature = "server")]
pub mod server;
pub mod subprocess;
pub mod wsl;

use std::io;
use std::path::{Path, PathBuf};

use super::{Machine, path_variable};

/// The folder whose `proc` and `sys` describe a fake machine, if one was given.
fn sysroot() -> Option<PathBuf> {
    path_variable("PREHEAT_SYSROOT")
}

pub fn detect_machine() -> Machine {
    match sysroot() {
        Some(root) => read_machine(&root, &[]),
        None => read_machine(Path::new("/"), &process::affinity().unwrap_or_default()),
    }
}

/// Reads `proc` and `sys` under `root`. If `allowed_cpus` is empty, `proc/self/status` gives them.
fn read_machine(root: &Path, allowed_cpus: &[usize]) -> Machine {
    let memory = memory::read(root);
    let cpus = cpus::read(root, allowed_cpus, memory.available_bytes);
    Machine { memory, cpus }
}

/// Turns the result of a system call that reports failure as a negative number, with `errno`, into a `Result`.
fn check(status: impl Into<i64>) -> io::Result<()> {
    if status.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::fake_root::Tree;
    use super::*;

    fn assert_usable(machine: &Machine) {
        assert!((1..=machine.memory.total_bytes).contains(&machine.memory.available_bytes), "{machine:?}");
        let allowed: usize = machine.cpus.nodes().iter().map(|node| node.cpus.len()).sum();
        assert!((1..=allowed).contains(&machine.cpus.default_threads()), "{machine:?}");
    }

    #[test]
    fn this_machine_agrees_with_the_standard_library() {
        let machine = Machine::detect();
        assert_usable(&machine);
        assert!(machine.cpus.default_threads() <= std::thread::available_parallelism().unwrap().get());
    }

    #[test]
    fn missing_and_garbled_files_leave_a_usable_machine() {
        assert_usable(&read_machine(Tree::empty().root(), &[]));
        for garbage in ["", "\0", ": - :\n- -", "0-18446744073709551615", "MemTotal: 18446744073709551615 kB"]
        {
            let tree = Tree::new();
            for path in [
                "proc/meminfo",
                "proc/self/cgroup",
                "proc/self/limits",
                "proc/self/mountinfo",
                "proc/self/numa_maps",
                "proc/self/status",
                "proc/spl/kstat/zfs/arcstats",
                "sys/devices/cpu_core/cpus",
                "sys/devices/system/cpu/online",
                "sys/devices/system/cpu/cpu0/cpu_capacity",
                "sys/devices/system/cpu/cpu0/topology/thread_siblings_list",
                "sys/devices/system/node/online",
            ] {
                tree.write(path, garbage);
            }
            assert_usable(&read_machine(tree.root(), &[]));
        }
    }
}
