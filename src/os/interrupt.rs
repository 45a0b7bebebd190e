//! Turns Ctrl-C into a flag.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

static INTERRUPTED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// From now on, Ctrl-C sets the flag that is returned, and no longer ends the process. The caller clears the flag.
pub fn catch_interrupts() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::clone(INTERRUPTED.get_or_init(Arc::default));
    super::system::interrupt::install_handler().map(|()| flag)
}

/// This runs in a signal handler, so it neither locks nor allocates.
pub(super) fn note_interrupt() {
    if let Some(flag) = INTERRUPTED.get() {
        flag.store(true, Ordering::Relaxed);
    }
}
