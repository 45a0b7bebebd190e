//! Fake `/proc` and `/sys` trees for tests.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::size::{GIB, KIB};

/// A temporary folder that stands for `/`.
pub(super) struct Tree(TempDir);

impl Tree {
    pub(super) fn empty() -> Tree {
        Tree(TempDir::new().unwrap())
    }

    /// A machine with 64 GiB of memory, 48 of them available.
    pub(super) fn new() -> Tree {
        let tree = Tree::empty();
        tree.write("proc/meminfo", meminfo("", &[("MemTotal", 64), ("MemFree", 1), ("MemAvailable", 48)]));
        tree
    }

    pub(super) fn root(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file, ending it with a newline as the kernel does.
    pub(super) fn write(&self, path: impl AsRef<Path>, content: impl Display) -> &Tree {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
        self
    }
}

/// A table like `/proc/meminfo` from sizes in GiB, with `prefix` before each line.
pub(super) fn meminfo(prefix: &str, sizes_gib: &[(&str, u64)]) -> String {
    sizes_gib.iter().map(|(key, gib)| format!("{prefix}{key}: {:12} kB\n", gib * GIB / KIB)).collect()
}

/// A table like a cgroup's `memory.stat` from sizes in GiB.
pub(super) fn memory_stat(sizes_gib: &[(&str, u64)]) -> String {
    sizes_gib.iter().map(|(key, gib)| format!("{key} {}\n", gib * GIB)).collect()
}
