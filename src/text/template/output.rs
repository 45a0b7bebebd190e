//! A text buffer of limited size, so that a template cannot fill the memory with its output.

use std::io;

use crate::size::{MIB, Size};

pub const MAX_OUTPUT_BYTES: u64 = 64 * MIB;

/// A write that would take it beyond [`MAX_OUTPUT_BYTES`] fails.
#[derive(Default)]
pub struct LimitedOutput(Vec<u8>);

impl LimitedOutput {
    pub fn into_string(self) -> String {
        String::from_utf8(self.0).expect("only whole strings are written")
    }
}

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.0.len() + bytes.len()) as u64 > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!("more than {} of text", Size(MAX_OUTPUT_BYTES))));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
