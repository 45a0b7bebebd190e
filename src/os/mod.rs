//! What the machine has and allows: memory, cores, NUMA nodes and the limits on this process.
//!
//! A file that is missing or makes no sense never stops the program: each reading has a fallback.

mod cgroup;
mod cpus;
mod kernel_files;
#[cfg(test)]
mod made_up;
mod memory;
mod nodes;
mod pci;
mod process;

use std::path::{Path, PathBuf};

pub use cpus::Cpus;
pub use memory::Memory;
pub use nodes::Node;
pub use pci::{Vendor, gpu_vendors};
pub use process::{
    OWN_PROGRAM, address_space_left_bytes, allow_many_files, confine, lockable_bytes, pin_current_thread,
    resident_bytes, return_freed_memory, seconds_since_process_start,
};

/// The memory and processors that this process may use, at the moment they were read.
#[derive(Clone, Debug)]
pub struct Machine {
    /// How much memory there is, and what bounds it.
    pub memory: Memory,
    /// Which CPUs are allowed, and which of them are worth using.
    pub cpus: Cpus,
}

fn made_up_root() -> Option<PathBuf> {
    std::env::var_os("PREHEAT_SYSROOT").filter(|root| !root.is_empty()).map(PathBuf::from)
}

impl Machine {
    /// Reads this machine, or the made-up one whose `proc` and `sys` are under `$PREHEAT_SYSROOT`.
    ///
    /// Call it before pinning the calling thread, whose affinity gives the allowed CPUs.
    pub fn detect() -> Machine {
        match made_up_root() {
            Some(root) => Machine::read(&root, &[]),
            None => Machine::read(Path::new("/"), &process::affinity().unwrap_or_default()),
        }
    }

    /// Reads `proc` and `sys` under `root`. If `allowed_cpus` is empty, `proc/self/status` gives them.
    pub fn read(root: &Path, allowed_cpus: &[usize]) -> Machine {
        let memory = Memory::read(root);
        let cpus = Cpus::read(root, allowed_cpus, memory.available_bytes);
        Machine { memory, cpus }
    }
}

#[cfg(test)]
mod tests {
    use super::made_up::Tree;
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
        assert_usable(&Machine::read(Tree::empty().root(), &[]));
        for garbage in ["", "\0", ": - :\n- -", "0-18446744073709551615", "MemTotal: 18446744073709551615 kB"]
        {
            let tree = Tree::new();
            for path in [
                "proc/meminfo",
                "proc/self/cgroup",
                "proc/self/limits",
                "proc/self/mountinfo",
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
            assert_usable(&Machine::read(tree.root(), &[]));
        }
    }
}
