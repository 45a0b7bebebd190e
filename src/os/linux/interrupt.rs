//! Ctrl-C, for a program that goes on after it.

use std::io;

use super::check;
use crate::os::interrupt::note_interrupt;

extern "C" fn handler(_signal: libc::c_int) {
    note_interrupt();
}

/// Has each Ctrl-C call [`note_interrupt`], in place of ending the process.
pub fn install_handler() -> io::Result<()> {
    // SAFETY: zeros are a valid `sigaction`, the call only reads it, and the handler only stores to an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as extern "C" fn(libc::c_int) as libc::sighandler_t;
        action.sa_flags = libc::SA_RESTART;
        check(libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut()))
    }
}
