//! System calls about this process: its console, its use of memory and time, and its age.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;
use std::time::{Duration, SystemTime};

use windows_sys::Win32::Foundation::{ERROR_TOO_MANY_OPEN_FILES, FILETIME, HANDLE};
use windows_sys::Win32::Networking::WinSock::WSAEMFILE;
use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_DISK, FILE_TYPE_PIPE, GetFileSizeEx, GetFileType};
use windows_sys::Win32::System::Console::{
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleMode, SetConsoleMode,
};
use windows_sys::Win32::System::Memory::{HeapOptimizeResources, HeapSetInformation};
use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemServices::{
    HEAP_OPTIMIZE_RESOURCES_CURRENT_VERSION, HEAP_OPTIMIZE_RESOURCES_INFORMATION,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetProcessTimes, PROCESS_POWER_THROTTLING_CURRENT_VERSION,
    PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE, ProcessPowerThrottling,
    SetProcessInformation, TerminateProcess,
};

use super::has_code;
pub use super::locking::{LOCK_LIMIT_HINT, lockable_bytes};
pub use super::threads::{pin_current_thread, request_amx, spread_current_thread, with_main_stack};

/// What users call the limit behind [`address_space_left_bytes`].
pub const ADDRESS_SPACE_LIMIT_NAME: &str = "the address space";
/// How a user raises [`address_space_left_bytes`].
pub const ADDRESS_SPACE_HINT: &str = "use a 64-bit build";
/// How a user raises [`spare_files`].
pub const FILE_LIMIT_HINT: &str = "close other programs";
/// Windows' count of a process's reads includes those from the cache, and leaves out page faults.
pub const COUNTS_DISK_READS: bool = false;

/// Windows counts time in steps of 100 ns.
pub(super) const TICKS_PER_SECOND: u64 = 10_000_000;
/// Its clock starts in 1601.
const TICKS_BEFORE_1970: u64 = 11_644_473_600 * TICKS_PER_SECOND;

pub(super) fn own_process() -> HANDLE {
    // SAFETY: the call has no preconditions, and its result need not be closed.
    unsafe { GetCurrentProcess() }
}

/// Settings for the whole process, which a program may choose and a library may not.
pub fn prepare_process() {
    allow_colours();
    refuse_power_throttling();
}

/// Makes the console obey escape sequences. Text needs nothing: the standard library gives a console UTF-16.
fn allow_colours() {
    for console in [io::stdout().as_raw_handle(), io::stderr().as_raw_handle()] {
        let mut mode = 0;
        // SAFETY: the first call writes only `mode`, and fails for a handle that is not a console.
        unsafe {
            if GetConsoleMode(console, &mut mode) != 0 {
                SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
            }
        }
    }
}

/// Windows otherwise moves a process whose window is not in front, as a server's seldom is, to the slowest cores.
fn refuse_power_throttling() {
    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let bytes = size_of_val(&state) as u32;
    // SAFETY: the structure is the one of its class, and the call only reads it. A refusal costs only speed.
    unsafe { SetProcessInformation(own_process(), ProcessPowerThrottling, (&raw const state).cast(), bytes) };
}

/// Ends the process at once. Unlike `exit`, it runs no library's clean-up, which could wait for another thread.
pub(super) fn end_process(code: u32) -> ! {
    // SAFETY: the call takes no pointer.
    unsafe { TerminateProcess(own_process(), code) };
    std::process::abort()
}

/// Always `None`, since a process may have millions of handles.
pub fn spare_files() -> Option<u64> {
    None
}

/// Whether something failed because the process has as many files open as it may.
pub fn is_file_limit(error: &io::Error) -> bool {
    has_code(error, &[ERROR_TOO_MANY_OPEN_FILES, WSAEMFILE as u32])
}

/// Whether standard input is a pipe or a file with bytes that can be read at once. It takes none of them.
pub fn has_waiting_input() -> bool {
    let input = io::stdin().as_raw_handle();
    let mut pipe_bytes = 0;
    let mut file_bytes = 0;
    // SAFETY: the calls write only the two counts, and leave them at 0 if they fail.
    unsafe {
        match GetFileType(input) {
            FILE_TYPE_PIPE => {
                _ = PeekNamedPipe(input, null_mut(), 0, null_mut(), &mut pipe_bytes, null_mut())
            }
            FILE_TYPE_DISK => _ = GetFileSizeEx(input, &mut file_bytes),
            _ => {}
        }
    }
    pipe_bytes > 0 || file_bytes > 0
}

/// Always `None`, since Windows has no such limit.
pub fn address_space_left_bytes() -> Option<u64> {
    None
}

/// Always 0. See [`COUNTS_DISK_READS`].
pub fn bytes_read_from_disk() -> u64 {
    0
}

#[derive(Clone, Copy)]
pub(super) struct MemoryUse {
    pub resident_bytes: u64,
    pub committed_bytes: u64,
}

pub(super) fn memory_use() -> MemoryUse {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the call writes at most the given number of bytes.
    unsafe { K32GetProcessMemoryInfo(own_process(), &mut counters, size_of_val(&counters) as u32) };
    MemoryUse {
        resident_bytes: counters.WorkingSetSize as u64,
        committed_bytes: counters.PagefileUsage as u64,
    }
}

/// What the process has in memory now.
pub fn resident_bytes() -> u64 {
    memory_use().resident_bytes
}

/// Gives the heaps' free pages back to the system.
pub fn return_freed_memory() {
    let request =
        HEAP_OPTIMIZE_RESOURCES_INFORMATION { Version: HEAP_OPTIMIZE_RESOURCES_CURRENT_VERSION, Flags: 0 };
    // SAFETY: the structure is the one of its class, and no heap means all of them.
    unsafe {
        HeapSetInformation(
            null_mut(),
            HeapOptimizeResources,
            (&raw const request).cast(),
            size_of_val(&request),
        )
    };
}

/// A time on Windows' clock. One before 1970 becomes the start of that year.
pub(super) fn system_time(ticks: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + duration(ticks.saturating_sub(TICKS_BEFORE_1970))
}

fn duration(ticks: u64) -> Duration {
    Duration::new(ticks / TICKS_PER_SECOND, (ticks % TICKS_PER_SECOND) as u32 * 100)
}

/// When the process was created, and the processor time that it has used.
pub(super) fn start_and_cpu_time() -> (SystemTime, Duration) {
    let [mut creation, mut exit, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the call writes only the four times.
    unsafe { GetProcessTimes(own_process(), &mut creation, &mut exit, &mut kernel, &mut user) };
    let ticks = |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    (system_time(ticks(creation)), duration(ticks(kernel) + ticks(user)))
}

/// The time since the process was created.
pub fn seconds_since_process_start() -> f64 {
    start_and_cpu_time().0.elapsed().unwrap_or_default().as_secs_f64()
}
