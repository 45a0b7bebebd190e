//! Bad input and bad conditions: damaged input, full disks, kills, odd paths and users without rights.

mod damage;
mod limits;
mod ordinary;
mod writes;

use std::process::Command;

use crate::support::bundle;
use crate::support::sandbox::Sandbox;

struct ShellOutput {
    /// The exit status. After a kill, the shell gives 128 plus the signal's number.
    status: i32,
    stdout: String,
    stderr: String,
}

/// Runs a shell script in the sandbox, for tests that need `ulimit` or quoting. In it, `$preheat` names the program
/// by a descriptor, which works for any user.
fn shell(sandbox: &Sandbox, script: &str) -> ShellOutput {
    let program = bundle().map_or(env!("CARGO_BIN_EXE_preheat").into(), |bundle| bundle.join("preheat"));
    let output = Command::new("/bin/sh")
        .args(["-c", &format!("exec 9<\"$0\"; preheat=/proc/self/fd/9; ulimit -c 0; {script}\nexit $?")])
        .arg(program)
        .current_dir(sandbox.folder())
        .env_clear()
        .envs([("PATH", "/usr/bin:/bin"), ("PREHEAT_CACHE", "cache"), ("CUDA_VISIBLE_DEVICES", "")])
        // glibc otherwise takes address space in proportion to the cores.
        .env("MALLOC_ARENA_MAX", "2")
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    ShellOutput { status: output.status.code().unwrap(), stdout, stderr }
}

impl ShellOutput {
    /// Asserts that the exit status is one of these, and that a failure came with an error message.
    #[track_caller]
    fn exits_with(self, statuses: &[i32]) -> Self {
        assert!(statuses.contains(&self.status), "status {}: {}", self.status, self.stderr);
        assert!(!(1..=2).contains(&self.status) || self.stderr.contains("error: "), "{}", self.stderr);
        self
    }
}
