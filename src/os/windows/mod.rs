//! Windows 10 and later. Its file cache is called the page cache here too, and a process's page table is its working
//! set.

pub mod async_reads;
mod cpus;
pub mod files;
pub mod gpu;
mod handles;
#[cfg(feature = "cli")]
pub mod interrupt;
mod job;
mod locking;
pub mod mapping;
mod memory;
pub mod page_cache;
pub mod pages;
pub mod pci;
mod private;
pub mod process;
#[cfg(feature = "server")]
pub mod server;
pub mod subprocess;
mod threads;

use std::ffi::OsStr;
use std::io;
use std::os::windows::ffi::OsStrExt;

use windows_sys::Win32::Foundation::WIN32_ERROR;
use windows_sys::core::BOOL;

use super::Machine;

pub fn detect_machine() -> Machine {
    let memory = memory::read();
    Machine { memory, cpus: cpus::read(memory.available_bytes) }
}

/// Turns the result of a call that reports failure as zero, with `GetLastError`, into a `Result`.
fn check(status: BOOL) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether `error` is Windows' error with one of these codes.
fn has_code(error: &io::Error, codes: &[WIN32_ERROR]) -> bool {
    error.raw_os_error().is_some_and(|code| codes.contains(&(code as u32)))
}

/// Text as Windows takes it: in UTF-16, and ending in a zero.
fn wide(text: impl AsRef<OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// A test that changes its whole process calls this first. In the test's own process, it runs the test again in a new
/// one, and returns that one's output. In the new process it returns `None`.
#[cfg(test)]
fn in_own_process() -> Option<std::process::Output> {
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names a test's thread");
    let run = || super::subprocess_command(test).arg(test).output().unwrap();
    (!super::is_subprocess(test)).then(run)
}
