//! What some tests need from the machine, and what happens where it is missing.
//!
//! Rust's test harness counts a test that returns early as passed. So such a test calls [`Need::skip`], which prints
//! the need, and fails if `PREHEAT_TEST_EXPECT` lists it as one that this machine meets.
//!
//! The library's unit tests include this file too, so it uses only the standard library.

#![allow(dead_code, reason = "each test binary uses only some of the needs")]

use std::io::Write;
use std::path::PathBuf;

/// Lists the needs that the machine is expected to meet, by name and with commas between them.
const EXPECT_VARIABLE: &str = "PREHEAT_TEST_EXPECT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Fixtures,
    CxxCompiler,
    Nvrtc,
    Hiprtc,
    Vulkan,
    Root,
    UtilLinux,
    IoUring,
    DirectIo,
    TmpdirDirectIo,
    UnnamedFiles,
    Tmpfs,
    Checkout,
    Linux,
    SymbolicLinks,
    NoWine,
    Thorough,
}

/// Each need, its name in the variable, and its description.
const NEEDS: [(Need, &str, &str); 17] = [
    (Need::Fixtures, "fixtures", "PREHEAT_FIXTURES to name the folder of fixtures"),
    (Need::CxxCompiler, "c++", "a C++20 compiler, to build the fake GPU driver"),
    (Need::Nvrtc, "nvrtc", "the real NVRTC, installed or named by PREHEAT_NVRTC"),
    (Need::Hiprtc, "hiprtc", "AMD's hiprtc, installed or named by PREHEAT_HIPRTC"),
    (
        Need::Vulkan,
        "vulkan",
        "PREHEAT_TEST_VULKAN to name an installation of lavapipe, the validation layers and glslang",
    ),
    (Need::Root, "root", "root, to run the program as another user"),
    (Need::UtilLinux, "util-linux", "setpriv and prlimit in /usr/bin"),
    (Need::IoUring, "io-uring", "a kernel that allows io_uring"),
    (Need::DirectIo, "direct-io", "a build folder where direct I/O works and evicts cached pages"),
    (Need::TmpdirDirectIo, "tmpdir-direct-io", "a temporary folder (TMPDIR) where direct I/O works"),
    (Need::UnnamedFiles, "o-tmpfile", "a build folder whose file system has O_TMPFILE"),
    (Need::Tmpfs, "tmpfs", "a /dev/shm that it may write to"),
    (Need::Checkout, "checkout", "a checkout of the project, not the bundle of scripts/gpu-check"),
    (Need::Linux, "linux", "Linux"),
    (Need::SymbolicLinks, "symlinks", "the right to make symbolic links"),
    (Need::NoWine, "no-wine", "a real system, not Wine"),
    (Need::Thorough, "thorough", "PREHEAT_TEST_THOROUGH=1 to run in full"),
];

impl Need {
    /// Reports that the running test leaves something unchecked, because this need is not met.
    ///
    /// # Panics
    ///
    /// If the machine is expected to meet the need.
    #[track_caller]
    pub fn skip(self) {
        let line = self.skip_line(&expected());
        // The harness hides what a passing test prints with `eprintln`, but not a direct write.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }

    /// The line that [`Need::skip`] prints on a machine that is expected to meet `expected`.
    #[track_caller]
    pub fn skip_line(self, expected: &[Need]) -> String {
        let (_, name, description) = NEEDS.iter().find(|(need, ..)| *need == self).unwrap();
        assert!(
            !expected.contains(&self),
            "this test needs {description}; that is missing, though {EXPECT_VARIABLE} lists `{name}`"
        );
        let thread = std::thread::current();
        format!("skipped {}: it needs {description} [{name}]\n", thread.name().unwrap_or("a test"))
    }
}

/// The needs that this machine is expected to meet.
pub fn expected() -> Vec<Need> {
    parse(&std::env::var(EXPECT_VARIABLE).unwrap_or_default())
}

/// Reads a list of names. It panics at an unknown one, since a misspelt name would let a skip pass.
pub fn parse(list: &str) -> Vec<Need> {
    let mut needs = Vec::new();
    for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
        match NEEDS.iter().find(|(_, name, _)| *name == word) {
            Some(&(need, ..)) => needs.push(need),
            None => {
                let names = NEEDS.map(|(_, name, _)| name).join(", ");
                panic!("{EXPECT_VARIABLE} lists `{word}`, which is not one of {names}");
            }
        }
    }
    needs
}

/// The folder that `PREHEAT_FIXTURES` names. Without one, this reports the skip and returns `None`.
#[track_caller]
pub fn fixtures_folder() -> Option<PathBuf> {
    let folder = std::env::var_os("PREHEAT_FIXTURES").filter(|folder| !folder.is_empty());
    if folder.is_none() {
        Need::Fixtures.skip();
    }
    folder.map(PathBuf::from)
}

/// Whether slow tests are to run in full, as they do in CI. If not, this reports the skip.
#[track_caller]
pub fn is_thorough() -> bool {
    let is_thorough = std::env::var_os("PREHEAT_TEST_THOROUGH").is_some_and(|value| value == "1");
    if !is_thorough {
        Need::Thorough.skip();
    }
    is_thorough
}

/// All of a slow test's cases in a thorough run, and otherwise every seventh.
#[track_caller]
pub fn sample<Cases: IntoIterator>(cases: Cases) -> impl Iterator<Item = Cases::Item> {
    cases.into_iter().step_by(if is_thorough() { 1 } else { 7 })
}

/// How many of a property test's cases to run: as many as [`sample`] takes.
#[track_caller]
pub fn sample_count(cases: u32) -> u32 {
    sample(0..cases).count() as u32
}
