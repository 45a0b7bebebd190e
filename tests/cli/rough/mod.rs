//! Rough use: damaged input, full disks, kills, odd paths and users without rights.

mod damage;
mod limits;
mod ordinary;
mod writes;

use std::process::Command;

use crate::support::bundle;
use crate::support::sandbox::Sandbox;

struct Ended {
    /// As a shell gives it: 128 and a signal's number after a kill.
    status: i32,
    stdout: String,
    stderr: String,
}

/// Runs shell commands in the sandbox, for limits, quoting and jobs. `$preheat` is the program, for any user.
fn shell(sandbox: &Sandbox, script: &str) -> Ended {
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
    Ended { status: output.status.code().unwrap(), stdout, stderr }
}

impl Ended {
    /// It has one of these statuses, and a failure has its message.
    #[track_caller]
    fn with(self, statuses: &[i32]) -> Self {
        assert!(statuses.contains(&self.status), "status {}: {}", self.status, self.stderr);
        assert!(!(1..=2).contains(&self.status) || self.stderr.contains("error: "), "{}", self.stderr);
        self
    }
}
