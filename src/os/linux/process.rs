//! System calls about this process: its affinity, resource limits and age. They ignore `PREHEAT_SYSROOT`.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::time::Instant;

use libc::c_ulong;

use super::check;
use super::kernel_files::{MAX_CPUS, field_bytes, read_text};

/// How a user raises [`lockable_bytes`].
pub const LOCK_LIMIT_HINT: &str = "raise it with `ulimit -l` or LimitMEMLOCK=";
/// What users call the limit behind [`address_space_left_bytes`].
pub const ADDRESS_SPACE_LIMIT_NAME: &str = "the address-space limit (ulimit -v)";
/// How a user raises [`address_space_left_bytes`].
pub const ADDRESS_SPACE_HINT: &str = "raise it with `ulimit -v`";
/// How a user raises [`spare_files`].
pub const FILE_LIMIT_HINT: &str = "raise the limit on open files with `ulimit -n` or LimitNOFILE=";
/// Whether [`bytes_read_from_disk`] counts anything.
pub const COUNTS_DISK_READS: bool = true;

const WORD_BITS: usize = c_ulong::BITS as usize;

/// Settings for the whole process, which a program may choose and a library may not. It must be called before any thread
/// is started.
pub fn prepare_process() {
    allow_many_files();
    keep_heap_small();
}

/// Calls `main` with a stack of 8 MiB, which is what the main thread usually has.
pub fn with_main_stack<T: Send>(main: fn() -> T) -> T {
    main()
}

/// Raises the limit on open files as far as the user may: each shard takes two, and each connection one.
fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the first call writes only to `limit`, and the second only reads its argument. If either is refused,
    // the old limit stays.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

/// How many more files and sockets the process may open, or `None` if that is unlimited or unknown.
pub fn spare_files() -> Option<u64> {
    let limit = soft_limit(libc::RLIMIT_NOFILE as _)?;
    match std::fs::read_dir("/proc/self/fd") {
        // The list includes the descriptor that reads it.
        Ok(open) => Some((limit + 1).saturating_sub(open.count() as u64)),
        Err(error) => is_file_limit(&error).then_some(0),
    }
}

/// Whether something failed because the process has as many files open as it may.
pub fn is_file_limit(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

/// Whether standard input is a pipe or a file with bytes that can be read at once. It takes none of them.
pub fn has_waiting_input() -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    let status = unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &mut bytes) };
    status == 0 && bytes > 0 && !io::stdin().is_terminal()
}

/// Makes the allocator's use of memory follow the program's.
///
/// glibc otherwise gives each thread a heap of its own, which takes 64 MiB of address space and keeps what that thread
/// has freed. It also learns to keep blocks of up to 32 MiB. A forward pass allocates nothing, so one heap is enough.
fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take no pointer, and a setting that is refused changes nothing.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
    }
}

/// A set of CPUs as the kernel takes it. The C library's `cpu_set_t` ends at 1,024.
struct CpuMask([c_ulong; MAX_CPUS / WORD_BITS]);

impl CpuMask {
    fn of(cpus: &[usize]) -> CpuMask {
        let mut words = [0; MAX_CPUS / WORD_BITS];
        for cpu in cpus.iter().filter(|&&cpu| cpu < MAX_CPUS) {
            words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
        }
        CpuMask(words)
    }

    fn cpus(&self) -> Vec<usize> {
        (0..MAX_CPUS).filter(|cpu| self.0[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1).collect()
    }
}

/// The CPUs on which the calling thread may run.
pub(super) fn affinity() -> io::Result<Vec<usize>> {
    let mut mask = CpuMask::of(&[]);
    // SAFETY: the call writes at most the given number of bytes, which is the mask's size.
    check(unsafe { libc::sched_getaffinity(0, size_of_val(&mask.0), mask.0.as_mut_ptr().cast()) })?;
    Ok(mask.cpus())
}

/// Keeps the calling thread, and those that it starts later, on `cpus`. Fails if it may use none of them.
pub fn pin_current_thread(cpus: &[usize]) -> io::Result<()> {
    let mask = CpuMask::of(cpus);
    // SAFETY: the call reads at most the given number of bytes, which is the mask's size.
    check(unsafe { libc::sched_setaffinity(0, size_of_val(&mask.0), mask.0.as_ptr().cast()) })
}

/// Asks for the use of AMX's tile registers in all threads, and returns whether it was granted.
pub fn request_amx() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
        const XFEATURE_XTILEDATA: usize = 18;
        // SAFETY: the call takes only numbers.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Lets a compute thread that is not pinned reach all CPUs, as every thread does here already.
pub fn spread_current_thread() {}

/// How much the process may lock in memory (`RLIMIT_MEMLOCK`), or `None` if there is no limit.
///
/// A process with `CAP_IPC_LOCK` may exceed it, so use this to explain a failure and not to predict one.
pub fn lockable_bytes() -> Option<u64> {
    soft_limit(libc::RLIMIT_MEMLOCK as _)
}

/// How much more the process may map, files included (`RLIMIT_AS`), or `None` if there is no limit.
pub fn address_space_left_bytes() -> Option<u64> {
    let limit_bytes = soft_limit(libc::RLIMIT_AS as _)?;
    Some(limit_bytes.saturating_sub(field_bytes(&read_text("/proc/self/status"), "VmSize").unwrap_or(0)))
}

/// What this process has read from block devices so far, by the kernel's count.
pub fn bytes_read_from_disk() -> u64 {
    const SECTOR_BYTES: u64 = 512;
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_inblock as u64 * SECTOR_BYTES
}

/// What the process has in memory now, or 0 without `/proc`.
pub fn resident_bytes() -> u64 {
    field_bytes(&read_text("/proc/self/status"), "VmRSS").unwrap_or(0)
}

/// Gives the heap's free pages back to the kernel. glibc would otherwise keep them in each thread's heap.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The time since the process was forked, which may be up to 10 ms too long. Without `/proc`, it is the time
/// since the first call.
pub fn seconds_since_process_start() -> f64 {
    static FIRST_CALL: LazyLock<Instant> = LazyLock::new(Instant::now);
    age_seconds().unwrap_or_else(|| FIRST_CALL.elapsed().as_secs_f64())
}

fn age_seconds() -> Option<f64> {
    let start_ticks = start_ticks(&read_text("/proc/self/stat"))?;
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place for the answer.
    check(unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) }).ok()?;
    let start_seconds = start_ticks as f64 / system_value(libc::_SC_CLK_TCK)? as f64;
    Some(now.tv_sec as f64 + now.tv_nsec as f64 / 1e9 - start_seconds).filter(|&age| age >= 0.0)
}

/// The start time, which is field 22 of `stat`. Counting starts after field 2, the program's name, which may hold spaces and brackets.
fn start_ticks(stat: &str) -> Option<u64> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(22 - 3)?.parse().ok()
}

/// The machine's memory, for when `/proc` does not say.
pub(super) fn installed_bytes() -> u64 {
    system_value(libc::_SC_PHYS_PAGES).unwrap_or(0).saturating_mul(super::pages::page_bytes())
}

pub(super) fn system_value(name: libc::c_int) -> Option<u64> {
    // SAFETY: the call takes no pointer, and answers an unknown name with -1.
    unsafe { libc::sysconf(name) }.try_into().ok()
}

/// The soft limit on `resource`, or `None` if there is none. C libraries disagree on the type of `resource`,
/// hence the casts.
pub(super) fn soft_limit(resource: libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the answer.
    check(unsafe { libc::getrlimit(resource as _, &mut limit) }).ok()?;
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::*;
    use crate::os::linux::kernel_files::field;
    use crate::size::{GIB, KIB};

    #[test]
    fn masks_reach_past_1024_cpus() {
        assert_eq!(CpuMask::of(&[0, 63, 64, 1024, 8191, usize::MAX]).cpus(), [0, 63, 64, 1024, 8191]);
    }

    #[test]
    fn pinning_moves_only_the_calling_thread() {
        let before = affinity().unwrap();
        let last = *before.last().unwrap();
        let pinned = std::thread::spawn(move || {
            assert!(pin_current_thread(&[]).is_err());
            assert!(pin_current_thread(&[MAX_CPUS - 1]).is_err());
            pin_current_thread(&[last, MAX_CPUS - 1]).unwrap();
            read_text("/proc/thread-self/status")
        });
        assert_eq!(field(&pinned.join().unwrap(), "Cpus_allowed_list"), Some(&*last.to_string()));
        assert_eq!(affinity().unwrap(), before);
    }

    /// Limits hold for a whole process, so this test runs itself again under lower ones.
    #[test]
    fn reports_the_limits_that_a_shell_sets() {
        if std::env::var_os("UNDER_LOWER_LIMITS").is_some() {
            assert_eq!(lockable_bytes(), Some(32 * KIB));
            assert!((GIB..4 * GIB).contains(&address_space_left_bytes().unwrap()));
            return;
        }
        let output = Command::new("sh")
            .args(["-c", r#"ulimit -S -l 32 && ulimit -S -v 4194304 && exec "$0" limits_that_a_shell_sets"#])
            .arg(std::env::current_exe().unwrap())
            .env("UNDER_LOWER_LIMITS", "1")
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }

    #[test]
    fn the_age_counts_from_before_the_first_call() {
        std::thread::sleep(Duration::from_millis(50));
        assert!((0.05..3600.0).contains(&seconds_since_process_start()));
        assert_eq!(start_ticks("1 (a) b) S 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23"), Some(22));
    }
}
