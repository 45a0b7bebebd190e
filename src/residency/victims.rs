//! The experts that may be evicted, coldest first: a binary heap for each size class, in flat arrays, from
//! which any expert can be taken out.

use super::table::ExpertId;

const ABSENT: u32 = u32::MAX;

pub struct Victims {
    heaps: Vec<Vec<(f64, ExpertId)>>,
    /// Each expert's index in its heap.
    positions: Vec<u32>,
}

impl Victims {
    pub fn new(experts: usize, capacities: impl Iterator<Item = usize>) -> Self {
        Self { heaps: capacities.map(Vec::with_capacity).collect(), positions: vec![ABSENT; experts] }
    }

    /// The coldest expert of a class, with its level of heat.
    pub fn coldest(&self, class: usize) -> Option<(f64, ExpertId)> {
        self.heaps[class].first().copied()
    }

    pub fn insert(&mut self, class: usize, expert: ExpertId, level: f64) {
        self.heaps[class].push((level, expert));
        self.settle(class, self.heaps[class].len() - 1);
    }

    /// Returns whether the expert was there.
    pub fn remove(&mut self, class: usize, expert: ExpertId) -> bool {
        let position = std::mem::replace(&mut self.positions[expert.index()], ABSENT);
        if position != ABSENT {
            self.heaps[class].swap_remove(position as usize);
            self.settle(class, position as usize);
        }
        position != ABSENT
    }

    /// Moves the entry at `position` up or down to where it belongs.
    fn settle(&mut self, class: usize, mut position: usize) {
        let heap = &mut self.heaps[class];
        let Some(&entry) = heap.get(position) else { return };
        loop {
            let parent =
                position.checked_sub(1).map(|before| before / 2).filter(|&parent| heap[parent].0 > entry.0);
            let children = 2 * position + 1..heap.len().min(2 * position + 3);
            let child = || {
                children
                    .min_by(|&a, &b| heap[a].0.total_cmp(&heap[b].0))
                    .filter(|&child| heap[child].0 < entry.0)
            };
            let Some(next) = parent.or_else(child) else { break };
            heap[position] = heap[next];
            self.positions[heap[position].1.index()] = position as u32;
            position = next;
        }
        heap[position] = entry;
        self.positions[entry.1.index()] = position as u32;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_coldest_is_that_of_a_plain_list(steps in prop::collection::vec((0u32..40, -9.0..9.0f64), 0..300)) {
            let (mut victims, mut list) = (Victims::new(40, [40].into_iter()), [None; 40]);
            for (expert, level) in steps {
                let removed = victims.remove(0, ExpertId(expert));
                prop_assert_eq!(removed, list[expert as usize].take().is_some());
                if !removed {
                    victims.insert(0, ExpertId(expert), level);
                    list[expert as usize] = Some(level);
                }
                prop_assert_eq!(victims.coldest(0).map(|entry| entry.0), list.into_iter().flatten().reduce(f64::min));
            }
        }
    }
}
