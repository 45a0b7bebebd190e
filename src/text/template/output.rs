//! A text buffer of limited size, so that a template cannot fill the memory with its output.

use std::io;

use crate::size::Size;

/// A write that would take it beyond its limit fails.
pub struct LimitedOutput {
    bytes: Vec<u8>,
    limit_bytes: u64,
}

impl LimitedOutput {
    pub fn new(limit_bytes: u64) -> Self {
        Self { bytes: Vec::new(), limit_bytes }
    }

    pub fn into_string(self) -> String {
        String::from_utf8(self.bytes).expect("only whole strings are written")
    }
}

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.bytes.len() + bytes.len()) as u64 > self.limit_bytes {
            return Err(io::Error::other(format!("more than {} of text", Size(self.limit_bytes))));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
