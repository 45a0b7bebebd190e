//! Where each named run of scratch rows lies in a device's one block of them.

use std::ops::Range;

use super::Rows;

/// In floats: a buffer starts on a cache line, and where a GPU's widest load can.
const ALIGNMENT: usize = 16;

struct Buffer {
    name: &'static str,
    start: usize,
    length: usize,
}

#[derive(Default)]
pub struct Scratch {
    buffers: Vec<Buffer>,
}

impl Scratch {
    /// Rows with one name share their memory, which grows to the largest.
    pub fn declare(&mut self, name: &'static str, count: usize, width: usize) -> Rows {
        let buffer = self.buffers.iter().position(|buffer| buffer.name == name).unwrap_or_else(|| {
            self.buffers.push(Buffer { name, start: 0, length: 0 });
            self.buffers.len() - 1
        });
        self.buffers[buffer].length = self.buffers[buffer].length.max(count * width);
        Rows { buffer, first: 0, count, width }
    }

    /// Lays the buffers out, and returns the floats that they take.
    pub fn settle(&mut self) -> usize {
        self.buffers.iter_mut().fold(0, |start, buffer| {
            buffer.start = start;
            start + buffer.length.next_multiple_of(ALIGNMENT)
        })
    }

    pub fn name(&self, rows: Rows) -> &'static str {
        self.buffers[rows.buffer].name
    }

    /// In floats.
    pub fn range(&self, rows: Rows) -> Range<usize> {
        let Buffer { name, start, length } = self.buffers[rows.buffer];
        let (first, end) = (rows.first * rows.width, (rows.first + rows.count) * rows.width);
        assert!(end <= length, "{name} was not declared so large on this device");
        start + first..start + end
    }
}
