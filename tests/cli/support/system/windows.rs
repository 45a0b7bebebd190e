//! Windows, or Wine.

use std::fs::File;
use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::ptr::{null, null_mut, without_provenance};

use windows_sys::Win32::Foundation::STATUS_CONTROL_C_EXIT;
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleW, GetProcAddress};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Threading::{CreateRemoteThread, DETACHED_PROCESS, LPTHREAD_START_ROUTINE};
use windows_sys::{s, w};

use super::{Call, Memory, Resource, Signal};
use crate::support::needs::Need;

/// How the program names its asynchronous reads.
pub const ASYNC_READS: &str = "overlapped I/O";

fn only_on_linux() -> ! {
    panic!("Windows cannot do this; begin the test with `if lacks_linux() {{ return }}`")
}

/// A command that starts `program` with none of the user's variables, and with no console.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    // Sockets and temporary files need these.
    let needed =
        ["SystemRoot", "TEMP", "TMP"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.env_clear().envs(needed).creation_flags(DETACHED_PROCESS);
    command
}

/// There is no shell here, so the script may only be `$preheat` with words that may be in single quotes. Any `ulimit`
/// before that is left out.
pub fn script(program: &Path, script: &str) -> Command {
    let (set_up, line) = script.split_once("$preheat").unwrap_or_else(|| only_on_linux());
    if !set_up.split(';').map(str::trim).all(|step| step.is_empty() || step.starts_with("ulimit -")) {
        only_on_linux();
    }
    let mut command = command(program);
    for (index, part) in line.split('\'').enumerate() {
        if index % 2 == 1 {
            command.arg(part)
        } else {
            command.args(part.split_whitespace())
        };
    }
    command
}

pub fn is_root() -> bool {
    false
}

pub fn give_up_root(_command: &mut Command) {}

pub fn limit(_command: &mut Command, _resource: Resource, _value: u64) {
    only_on_linux()
}

pub fn deny(_command: &mut Command, _call: Call) {
    only_on_linux()
}

pub fn restore_interrupt(_command: &mut Command) {}

/// Does what a console does for a key: it starts a thread in the process, at the function that calls its handlers.
pub fn send(child: &Child, signal: Signal) {
    let event = if signal == Signal::Interrupt { CTRL_C_EVENT } else { CTRL_BREAK_EVENT };
    // SAFETY: the function is a thread's start routine that takes a number, and has one address in all processes. The
    // process is our own child, and nothing else owns the thread's handle.
    unsafe {
        let routine = GetProcAddress(GetModuleHandleW(w!("kernel32")), s!("CtrlRoutine")).unwrap();
        let routine =
            std::mem::transmute::<unsafe extern "system" fn() -> isize, LPTHREAD_START_ROUTINE>(routine);
        let event = without_provenance(event as usize);
        let thread = CreateRemoteThread(child.as_raw_handle(), null(), 0, routine, event, 0, null_mut());
        assert!(!thread.is_null(), "{}", io::Error::last_os_error());
        drop(OwnedHandle::from_raw_handle(thread));
    }
}

/// Whether the process ended of a signal that it did not handle. Wine then gives it the status 0.
pub fn was_ended_by(status: ExitStatus, _signal: Signal) -> bool {
    status.code() == Some(STATUS_CONTROL_C_EXIT) || is_wine() && status.success()
}

pub fn was_ended_by_file_size_limit(_shell_status: i32) -> bool {
    only_on_linux()
}

pub fn is_wine() -> bool {
    // SAFETY: both names end in a zero.
    unsafe { GetProcAddress(GetModuleHandleW(w!("ntdll")), s!("wine_get_version")) }.is_some()
}

pub fn pause(_child: &Child) {
    only_on_linux()
}

pub fn resume(_child: &Child) {
    only_on_linux()
}

pub fn memory_bytes(child: &Child, measure: Memory) -> u64 {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let bytes = size_of_val(&counters) as u32;
    // SAFETY: the call writes at most `bytes`.
    assert_ne!(unsafe { K32GetProcessMemoryInfo(child.as_raw_handle(), &mut counters, bytes) }, 0);
    match measure {
        // Wine's peak includes some 50 MiB of its own, and pages that Windows would take out of the working set.
        Memory::Peak if is_wine() => {
            Need::NoWine.skip();
            0
        }
        Memory::Peak => counters.PeakWorkingSetSize as u64,
        Memory::Resident | Memory::Anonymous => counters.WorkingSetSize as u64,
        // Windows counts them in the working set.
        Memory::PageTables => 0,
        Memory::Shared => only_on_linux(),
    }
}

pub fn major_faults(_child: &Child) -> u64 {
    only_on_linux()
}

pub fn has_async_reads() -> bool {
    true
}

pub fn has_unnamed_files(_folder: &Path) -> bool {
    false
}

/// Other users' rights are not tested here.
pub fn set_mode(_path: &Path, _mode: u32) {}

pub fn mode(_path: &Path) -> u32 {
    only_on_linux()
}

/// Makes a symbolic link. If this user may not, it reports the skip and returns false.
#[track_caller]
pub fn symlink(target: impl AsRef<Path>, link: impl AsRef<Path>) -> bool {
    let link = link.as_ref();
    let target = std::path::PathBuf::from_iter(target.as_ref().components());
    _ = if link.with_file_name(&target).is_dir() {
        std::os::windows::fs::symlink_dir(target, link)
    } else {
        std::os::windows::fs::symlink_file(target, link)
    };
    if !link.is_symlink() {
        Need::SymbolicLinks.skip();
    }
    link.is_symlink()
}

/// `None`, since no write takes a page out of Windows' cache.
pub fn open_for_direct_writes(_path: &Path) -> Option<File> {
    None
}

pub fn page_bytes() -> usize {
    4096
}

pub fn cached_pages(_map: &[u8]) -> Vec<bool> {
    only_on_linux()
}

pub fn attach_terminal(_command: &mut Command) -> File {
    only_on_linux()
}
