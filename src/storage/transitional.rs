// TRANSITIONAL: the whole file.
#![allow(dead_code, unused_imports)]

pub use crate::os::bytes_read_from_disk;

impl super::DenseWeights {
    pub fn add_made(&mut self, bytes: Vec<u8>) -> usize {
        self.add_rearranged(bytes)
    }
}
