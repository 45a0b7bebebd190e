//! Ctrl-C, for a program that goes on after it.

use std::io;

use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::core::BOOL;

use crate::os::interrupt::note_interrupt;

/// Any other event goes on to the default handler, which ends the process.
extern "system" fn handler(event: u32) -> BOOL {
    if event == CTRL_C_EVENT {
        note_interrupt();
    }
    (event == CTRL_C_EVENT).into()
}

/// Has each Ctrl-C call [`note_interrupt`], in place of ending the process.
pub fn install_handler() -> io::Result<()> {
    // SAFETY: the handler has the signature that is asked for, and lives as long as the process.
    match unsafe { SetConsoleCtrlHandler(Some(handler), 1) } {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
