// TRANSITIONAL: the whole file.

impl super::DenseWeights {
    pub fn add_made(&mut self, bytes: Vec<u8>) -> usize {
        self.add_rearranged(bytes)
    }
}
