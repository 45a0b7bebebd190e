//! The tests' own view of the page cache, against which the program's reports are checked.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use preheat::unstable::{Extent, Gguf};

use super::needs::Need;
use super::system::{self, lacks_linux, page_bytes};

pub struct PageCache {
    /// A mapping of the file for `mincore`. Reading it would bring pages into the cache.
    map: Mmap,
    /// Each expert's matrices.
    experts: Vec<[Extent; 3]>,
    /// The file's whole pages, aligned for a direct write.
    contents: MmapMut,
    direct: File,
}

fn count_cached(map: &Mmap, first_page: usize) -> usize {
    system::cached_pages(map).into_iter().skip(first_page).filter(|&is_cached| is_cached).count()
}

/// How many pages of any file are cached.
pub fn cached_pages(path: &Path) -> usize {
    // SAFETY: the mapping is never read, so a change to the file cannot be observed through it.
    count_cached(&unsafe { Mmap::map(&File::open(path).unwrap()) }.unwrap(), 0)
}

impl PageCache {
    /// Evicts a model of one file from the page cache. Where that cannot be done, it reports a skip and
    /// returns `None`.
    pub fn cold(path: &Path) -> Option<Self> {
        if lacks_linux() {
            return None;
        }
        let gguf = Gguf::open(path).unwrap();
        let file = File::open(path).unwrap();
        let mut experts = Vec::new();
        for down in gguf.tensors().iter().filter(|tensor| tensor.name.ends_with("down_exps.weight")) {
            let count = down.shape[2];
            let find = |part| gguf.tensor(&down.name.replace("down", part));
            // Gate and up may be fused, and an ungated expert has only up.
            let tensors = ["gate", "up", "down"]
                .map(|part| find(part).or(find("gate_up")).or(find("up")).unwrap().extent);
            let expert = |index| tensors.map(|all| all.part(index * all.bytes / count, all.bytes / count));
            experts.extend((0..count).map(expert));
        }
        // SAFETY: the mapping is never read, so a change to the file cannot be observed through it.
        let map = unsafe { Mmap::map(&file) }.unwrap();
        let mut contents = MmapMut::map_anon(map.len() / page_bytes() * page_bytes()).unwrap();
        (&file).read_exact(&mut contents).unwrap();

        let direct = system::open_for_direct_writes(path);
        let cache = direct.map(|direct| Self { map, experts, contents, direct });
        let cache = cache.filter(|cache| cache.evict() == 0);
        if cache.is_none() {
            Need::DirectIo.skip();
        }
        cache
    }

    /// Overwrites the file with its own bytes by direct I/O, which evicts even the pages that a process has
    /// mapped. Returns how many experts are still cached.
    ///
    /// The file keeps its time of modification. So a running program takes this for an eviction and not for a change,
    /// provided that it is paused meanwhile and was denied `inotify_init1`.
    pub fn evict(&self) -> usize {
        let modified = self.direct.metadata().unwrap().modified().unwrap();
        system::at(&self.direct, 0).write_all(&self.contents).unwrap();
        self.direct.set_modified(modified).unwrap();
        self.resident_experts().len()
    }

    pub fn resident_bytes_from(&self, offset: u64) -> u64 {
        (count_cached(&self.map, offset as usize / page_bytes()) * page_bytes()) as u64
    }

    /// The experts that are wholly cached, numbered through all layers.
    pub fn resident_experts(&self) -> Vec<usize> {
        let page_bytes = page_bytes();
        let flags = system::cached_pages(&self.map);
        let is_cached = |extent: &Extent| {
            let pages = extent.offset as usize / page_bytes..(extent.end() as usize).div_ceil(page_bytes);
            flags[pages].iter().all(|&is_cached| is_cached)
        };
        (0..self.experts.len()).filter(|&expert| self.experts[expert].iter().all(is_cached)).collect()
    }
}
