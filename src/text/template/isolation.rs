//! Runs a template in a process of its own.
//!
//! The engine's count of steps does not see a value that contains itself, or one that doubles with each level, and
//! neither a stack overflow nor a failed allocation can be caught. So each job goes to a new copy of this program,
//! which the kernel ends if it takes too much.

use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use super::REMEDY;
use super::job::{Job, Outcome};
use crate::os;
use crate::size::MIB;

/// The name under which the program is started to do a job.
const WORKER: &str = "preheat-template";
/// Of the processor, so that a busy machine does not fail a chat.
const MAX_SECONDS: u64 = 10;
/// Beside a multiple of the job's own size.
const MAX_MEMORY_BYTES: u64 = 512 * MIB;
const MEMORY_PER_JOB_BYTE: u64 = 32;

static IS_ISOLATED: AtomicBool = AtomicBool::new(false);

/// From now on, templates run in copies of this program. It must be the first call of `main`: in such a copy it
/// does the job and exits.
pub fn isolate_templates() {
    if std::env::args_os().next().is_some_and(|name| name == WORKER) {
        std::process::exit(work().is_err().into());
    }
    IS_ISOLATED.store(true, Ordering::Relaxed);
}

fn work() -> io::Result<()> {
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    os::confine(MAX_SECONDS, MAX_MEMORY_BYTES + MEMORY_PER_JOB_BYTE * input.len() as u64);
    let job = serde_json::from_slice::<Job>(&input);
    let outcome = job.map_err(|error| format!("the chat is too deep for a template ({error}); flatten it"));
    let mut output = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer(&mut output, &outcome.and_then(|job| job.run()))?;
    output.flush()
}

pub fn run(job: &Job) -> Outcome {
    static WARNING: Once = Once::new();
    if !IS_ISOLATED.load(Ordering::Relaxed) {
        return job.run();
    }
    delegate(job).unwrap_or_else(|cause| {
        WARNING.call_once(|| {
            tracing::warn!("cannot start a process for the chat template ({cause}); it runs without one");
        });
        job.run()
    })
}

fn delegate(job: &Job) -> io::Result<Outcome> {
    let input = serde_json::to_vec(job)?;
    let mut worker = Command::new(os::OWN_PROGRAM)
        .arg0(WORKER)
        // Ctrl-C is for the parent, which may still want the answer.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    // It reads all before it writes. If it has ended instead, its output shows that.
    _ = worker.stdin.take().expect("it is piped").write_all(&input);
    let output = worker.wait_with_output()?;
    Ok(serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
        Err(match output.status.signal() {
            Some(libc::SIGXCPU) => {
                format!("the chat template did not finish within {MAX_SECONDS} s; {REMEDY}")
            }
            _ => format!("the chat template ran out of memory or stack ({}); {REMEDY}", output.status),
        })
    }))
}
