//! The program on a pseudo-terminal, at which a test types.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};

use super::process::TIMEOUT;
use super::system;

/// The line editor turns on bracketed paste once it takes keys.
const EDITOR_IS_READY: &str = "\x1b[?2004h";

/// The program is killed when this is dropped.
pub struct Terminal {
    child: Child,
    keyboard: File,
    /// It has no buffer, so the program cannot write far ahead of what the test has waited for.
    screen: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    pub(super) fn start(mut command: Command) -> Self {
        let keyboard = system::attach_terminal(&mut command);
        let mut output = keyboard.try_clone().unwrap();
        let (sender, screen) = sync_channel(0);
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes)
                && sender.send(bytes[..count].to_vec()).is_ok()
            {}
        });
        Self { child: command.spawn().unwrap(), keyboard, screen, unread: String::new() }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until `part` is written, and returns all that came before it.
    #[track_caller]
    pub fn wait_for(&mut self, part: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(part) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            match self.screen.recv_timeout(TIMEOUT) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(why) => panic!("{part:?} never came ({why}), after {:?}", self.unread),
            }
        }
    }

    #[track_caller]
    pub fn wait_for_prompt(&mut self) -> String {
        self.wait_for(EDITOR_IS_READY)
    }

    /// Presses keys that end a line, and returns what is written until the next prompt.
    #[track_caller]
    pub fn enter(&mut self, keys: &str) -> String {
        self.press(keys);
        self.wait_for_prompt()
    }

    /// Presses keys that end the program, and asserts that it succeeds.
    #[track_caller]
    pub fn leave(mut self, keys: &str) {
        self.press(keys);
        loop {
            match self.screen.recv_timeout(TIMEOUT) {
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => panic!("it does not end"),
                Err(_) => return assert!(self.child.wait().unwrap().success()),
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
