//! Linux: signals, resource limits, seccomp filters, `/proc` and `mincore`.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::OnceLock;

use super::{Call, Memory, Resource, Signal};
use crate::support::between;

/// How the program names its asynchronous reads.
pub const ASYNC_READS: &str = "io_uring";
const NOBODY: u32 = 65534;

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A command that starts `program`, which is always the same, with none of the user's variables.
///
/// It is started through its descriptor, since another user may not be able to reach its path.
pub fn command(program: &Path) -> Command {
    static PROGRAM: OnceLock<File> = OnceLock::new();
    let descriptor = PROGRAM.get_or_init(|| File::open(program).unwrap()).as_raw_fd();
    let mut command = Command::new(format!("/proc/self/fd/{descriptor}"));
    command.arg0("preheat").env_clear();
    command
}

/// A command that runs a shell script. In it, `$preheat` names `program` by a descriptor, which works for any user.
pub fn script(program: &Path, script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("exec 9<\"$0\"; preheat=/proc/self/fd/9; ulimit -c 0; {script}\nexit $?")]);
    // glibc otherwise takes address space in proportion to the cores.
    command.arg(program).env_clear().envs([("PATH", "/usr/bin:/bin"), ("MALLOC_ARENA_MAX", "2")]);
    command
}

/// `step` runs between fork and exec, so it must not allocate.
fn before_start(command: &mut Command, step: impl FnMut() -> io::Result<()> + Send + Sync + 'static) {
    // SAFETY: every step in this file makes only plain system calls.
    unsafe { command.pre_exec(step) };
}

pub fn is_root() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Makes the command run as the user `nobody`. `Command::uid` would give up root before entering the folder.
pub fn give_up_root(command: &mut Command) {
    // SAFETY: the only pointer is to an empty list.
    before_start(command, || unsafe {
        check(libc::setgroups(0, std::ptr::null()))?;
        check(libc::setgid(NOBODY))?;
        check(libc::setuid(NOBODY))
    });
}

/// Sets the soft and the hard limit on a resource.
pub fn limit(command: &mut Command, resource: Resource, value: u64) {
    let resource = match resource {
        Resource::OpenFiles => libc::RLIMIT_NOFILE,
        Resource::LockedBytes => libc::RLIMIT_MEMLOCK,
        Resource::AddressSpace => libc::RLIMIT_AS,
        Resource::FileBytes => libc::RLIMIT_FSIZE,
        Resource::CoreBytes => libc::RLIMIT_CORE,
    };
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: the call only reads `limit`.
    before_start(command, move || check(unsafe { libc::setrlimit(resource, &limit) }));
}

/// Makes a call fail: with EPERM as a container does, or as a file system does.
pub fn deny(command: &mut Command, call: Call) {
    let number = match call {
        Call::IoUringSetup => libc::SYS_io_uring_setup,
        Call::IoUringEnter => libc::SYS_io_uring_enter,
        Call::InotifyInit => libc::SYS_inotify_init1,
        Call::Mbind => libc::SYS_mbind,
        Call::SetMempolicy => libc::SYS_set_mempolicy,
        Call::MovePages => libc::SYS_move_pages,
        Call::SetAffinity => libc::SYS_sched_setaffinity,
        Call::OpenDirect => return fail_call(command, libc::SYS_openat, Some(libc::O_DIRECT), libc::EINVAL),
        Call::WriteBlocks => return fail_call(command, libc::SYS_pwrite64, Some(!0xfff), libc::ENOSPC),
    };
    fail_call(command, number, None, libc::EPERM);
}

/// Installs a seccomp filter that makes `call` fail with `error`. With a `flag`, only the calls whose third argument
/// has that flag fail.
fn fail_call(command: &mut Command, call: libc::c_long, flag: Option<i32>, error: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
    const THIRD_ARGUMENT: usize = std::mem::offset_of!(libc::seccomp_data, args) + 2 * size_of::<u64>();
    let step =
        |code: u32, k, steps_if_false| libc::sock_filter { code: code as u16, jt: 0, jf: steps_if_false, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, THIRD_ARGUMENT as u32, 0),
        step(BPF_JMP | BPF_JSET, flag.unwrap_or(0) as u32, flag.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    before_start(command, move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` and its filter outlive the call, which copies them.
        unsafe {
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize))?;
            check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program))
        }
    });
}

/// A shell's background job inherits an ignored SIGINT.
pub fn restore_interrupt(command: &mut Command) {
    before_start(command, || {
        // SAFETY: restoring the default action installs no handler.
        check((unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) } == libc::SIG_ERR).into())
    });
}

fn number(signal: Signal) -> i32 {
    match signal {
        Signal::Interrupt => libc::SIGINT,
        Signal::Terminate => libc::SIGTERM,
    }
}

fn kill(child: &Child, signal: i32) {
    // SAFETY: the call takes no pointer, and the id is that of our own child.
    check(unsafe { libc::kill(child.id() as i32, signal) }).unwrap();
}

pub fn send(child: &Child, signal: Signal) {
    kill(child, number(signal));
}

/// Whether the process ended of a signal that it did not handle.
pub fn was_ended_by(status: ExitStatus, signal: Signal) -> bool {
    status.signal() == Some(number(signal))
}

/// After a kill, the shell gives 128 plus the signal's number.
pub fn was_ended_by_file_size_limit(shell_status: i32) -> bool {
    shell_status == 128 + libc::SIGXFSZ
}

pub fn is_wine() -> bool {
    false
}

pub fn pause(child: &Child) {
    kill(child, libc::SIGSTOP);
    // SAFETY: `waitpid` accepts a null pointer for the status.
    assert!(unsafe { libc::waitpid(child.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) } > 0);
}

pub fn resume(child: &Child) {
    kill(child, libc::SIGCONT);
}

pub fn memory_bytes(child: &Child, measure: Memory) -> u64 {
    let key = match measure {
        Memory::Peak => "VmHWM:",
        Memory::Resident => "VmRSS:",
        Memory::Anonymous => "RssAnon:",
        Memory::Shared => "RssShmem:",
        Memory::PageTables => "VmPTE:",
    };
    between(&proc_file(child, "status"), key, "kB").trim().parse::<u64>().unwrap() * 1024
}

pub fn major_faults(child: &Child) -> u64 {
    between(&proc_file(child, "stat"), ") ", "\n").split(' ').nth(9).unwrap().parse().unwrap()
}

fn proc_file(child: &Child, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{name}", child.id())).unwrap()
}

pub fn has_async_reads() -> bool {
    io_uring::IoUring::new(1).is_ok()
}

pub fn has_unnamed_files(folder: &Path) -> bool {
    File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).is_ok()
}

pub fn set_mode(path: &Path, mode: u32) {
    std::fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

/// Makes a symbolic link, and returns true.
pub fn symlink(target: impl AsRef<Path>, link: impl AsRef<Path>) -> bool {
    std::os::unix::fs::symlink(target, link).unwrap();
    true
}

pub fn open_for_direct_writes(path: &Path) -> Option<File> {
    File::options().write(true).custom_flags(libc::O_DIRECT).open(path).ok()
}

pub fn page_bytes() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// For each page of a mapped file, whether it is cached.
pub fn cached_pages(map: &[u8]) -> Vec<bool> {
    let mut flags = vec![0u8; map.len().div_ceil(page_bytes())];
    // SAFETY: `flags` has a byte for each page of the mapping.
    assert_eq!(unsafe { libc::mincore(map.as_ptr() as _, map.len(), flags.as_mut_ptr()) }, 0);
    flags.iter().map(|flag| flag & 1 == 1).collect()
}

/// Gives the command a new pseudo-terminal, as its controlling terminal and its three streams. Returns the other end.
pub fn attach_terminal(command: &mut Command) -> File {
    let open = |path: &str| File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    let master = open("/dev/ptmx").unwrap();
    let mut number: libc::c_uint = 0;
    // SAFETY: the descriptor is open, and the request writes one `unsigned int`.
    unsafe {
        check(libc::unlockpt(master.as_raw_fd())).unwrap();
        check(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTN, &mut number)).unwrap();
    }
    let slave = || open(&format!("/dev/pts/{number}")).unwrap();
    command.stdin(slave()).stdout(slave()).stderr(slave());
    // SAFETY: the calls take no pointer.
    before_start(command, || unsafe {
        libc::setsid();
        check(libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0))
    });
    master
}
