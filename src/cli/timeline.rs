//! `--timeline`: a thread that writes the trace while a command runs.

use std::path::Path;
use std::sync::mpsc::channel;

use crate::error::{IoContext, Result, fail};
use crate::gguf;
use crate::storage::write_atomically;
use crate::timeline::Recording;

/// Runs `command`, and leaves its timeline in `path` even if it fails.
pub fn record(path: &Path, command: impl FnOnce() -> Result<()>) -> Result<()> {
    if gguf::has_magic(path) {
        fail!(Input, "{} is a model; give --timeline another file to write", path.display());
    }
    let action = || format!("write {}", path.display());
    std::thread::scope(|scope| {
        let (opened, has_opened) = channel();
        let write = move || {
            write_atomically(path, |out| {
                let recording = Recording::start();
                _ = opened.send(());
                match recording.write(out).doing(action)? {
                    0 => {}
                    lost => tracing::warn!(
                        "the timeline lacks {lost} spans; record a shorter run, or fewer threads"
                    ),
                }
                Ok(())
            })
        };
        let writer = std::thread::Builder::new().spawn_scoped(scope, write).doing(action)?;
        let result = match has_opened.recv() {
            Ok(()) => {
                let _stop = StopRecording;
                command()
            }
            // The writer has failed, and says why.
            Err(_) => Ok(()),
        };
        result.and(writer.join().expect("the writer does not panic"))
    })
}

/// It ends the writer however the command ends.
struct StopRecording;

impl Drop for StopRecording {
    fn drop(&mut self) {
        Recording::stop();
    }
}
