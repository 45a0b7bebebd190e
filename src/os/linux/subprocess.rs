//! Copies of this program that do one untrusted job, under limits on their time and memory.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use super::process::soft_limit;

/// This process's program, even after its file was replaced.
const OWN_PROGRAM: &str = "/proc/self/exe";

/// A command that starts a copy of this program, in which [`is_subprocess`] holds for `role`.
///
/// Ctrl-C does not reach the copy, because its parent may still want the result.
pub fn subprocess_command(role: &str) -> Command {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0(role).process_group(0);
    command
}

/// Whether [`subprocess_command`] started this process for `role`.
pub fn is_subprocess(role: &str) -> bool {
    std::env::args_os().next().is_some_and(|name| name == role)
}

/// Has the system end this process, with no core dump, once it has used `cpu_seconds`, and refuse it more than
/// `memory_bytes`. A limit that is lower already stays.
pub fn limit_own_resources(cpu_seconds: u64, memory_bytes: u64) {
    // The soft limit raises SIGXCPU. The hard one ends a process that inherited that signal as ignored.
    lower_limit(libc::RLIMIT_CPU as _, cpu_seconds, cpu_seconds + 1);
    lower_limit(libc::RLIMIT_DATA as _, memory_bytes, memory_bytes);
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0usize) };
}

fn lower_limit(resource: libc::c_int, soft: u64, hard: u64) {
    let current = soft_limit(resource).unwrap_or(u64::MAX);
    let limit = libc::rlimit { rlim_cur: soft.min(current), rlim_max: hard.min(current) };
    // SAFETY: the call only reads `limit`. Lowering a limit cannot fail.
    unsafe { libc::setrlimit(resource as _, &limit) };
}

/// Whether a process ended because it used up the time that [`limit_own_resources`] gave it.
pub fn exceeded_time_limit(status: ExitStatus) -> bool {
    status.signal() == Some(libc::SIGXCPU)
}

/// Whether a process was killed for writing past its limit on the size of a file.
#[cfg(all(test, feature = "hub"))]
pub fn exceeded_file_size_limit(status: ExitStatus) -> bool {
    status.signal() == Some(libc::SIGXFSZ)
}
