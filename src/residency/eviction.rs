//! The experts that may be evicted, lowest score first.
//!
//! Each pool of slots has a binary min-heap. Unlike the standard library's heap, any expert can be removed from it
//! in logarithmic time, which a lease needs.

use super::table::ExpertId;

/// The position of an expert that is in no heap.
const ABSENT: u32 = u32::MAX;

pub struct EvictionHeaps {
    heaps: Vec<Vec<(f64, ExpertId)>>,
    /// Each expert's index in its heap.
    positions: Vec<u32>,
}

impl EvictionHeaps {
    /// `capacities` has the number of slots in each pool.
    pub fn new(experts: usize, capacities: impl Iterator<Item = usize>) -> Self {
        Self { heaps: capacities.map(Vec::with_capacity).collect(), positions: vec![ABSENT; experts] }
    }

    /// The lowest score in a pool, and the expert that has it.
    pub fn coldest(&self, pool: usize) -> Option<(f64, ExpertId)> {
        self.heaps[pool].first().copied()
    }

    pub fn insert(&mut self, pool: usize, expert: ExpertId, score: f64) {
        self.heaps[pool].push((score, expert));
        self.sift(pool, self.heaps[pool].len() - 1);
    }

    /// Returns whether the expert was there.
    pub fn remove(&mut self, pool: usize, expert: ExpertId) -> bool {
        let position = std::mem::replace(&mut self.positions[expert.index()], ABSENT);
        if position == ABSENT {
            return false;
        }
        self.heaps[pool].swap_remove(position as usize);
        self.sift(pool, position as usize);
        true
    }

    /// Moves the entry at `position` up or down to where it belongs.
    fn sift(&mut self, pool: usize, mut position: usize) {
        let heap = &mut self.heaps[pool];
        let Some(&(score, expert)) = heap.get(position) else { return };
        while let Some(next) = neighbour_out_of_order(heap, position, score) {
            heap[position] = heap[next];
            self.positions[heap[position].1.index()] = position as u32;
            position = next;
        }
        heap[position] = (score, expert);
        self.positions[expert.index()] = position as u32;
    }
}

/// The parent of `position` if its score is above `score`, or else the colder child if its score is below.
fn neighbour_out_of_order(heap: &[(f64, ExpertId)], position: usize, score: f64) -> Option<usize> {
    if position > 0 && heap[(position - 1) / 2].0 > score {
        return Some((position - 1) / 2);
    }
    let children = 2 * position + 1..heap.len().min(2 * position + 3);
    children.min_by(|&a, &b| heap[a].0.total_cmp(&heap[b].0)).filter(|&child| heap[child].0 < score)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_coldest_is_that_of_a_plain_list(steps in prop::collection::vec((0u32..40, -9.0..9.0f64), 0..300)) {
            let mut heaps = EvictionHeaps::new(40, [40].into_iter());
            let mut list = [None; 40];
            for (expert, score) in steps {
                let removed = heaps.remove(0, ExpertId(expert));
                prop_assert_eq!(removed, list[expert as usize].take().is_some());
                if !removed {
                    heaps.insert(0, ExpertId(expert), score);
                    list[expert as usize] = Some(score);
                }
                let lowest = list.into_iter().flatten().min_by(f64::total_cmp);
                prop_assert_eq!(heaps.coldest(0).map(|(score, _)| score), lowest);
                prop_assert_eq!(heaps.coldest(0).and_then(|(_, expert)| list[expert.index()]), lowest);
            }
        }
    }
}
