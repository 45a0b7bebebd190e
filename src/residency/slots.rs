//! How a budget becomes slots. Experts differ in size between layers, so slots come in size classes.

use super::table::{ExpertTable, Grid};
use crate::ledger::PAGE_BYTES;

/// One expert in use, and one in flight.
const FEWEST_SLOTS: usize = 2;
/// A class with fewer slots than this could hardly keep anything hot, and joins its neighbour.
const USEFUL_SLOTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeClass {
    pub layers: Vec<usize>,
    /// Of its largest expert.
    pub expert_bytes: u64,
    /// With room to align each matrix for a direct read.
    pub slot_bytes: u64,
    pub slots: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    pub grid: Grid,
    /// From the smallest experts to the largest.
    pub classes: Vec<SizeClass>,
}

impl Slots {
    /// The least that the experts can run in.
    pub fn smallest_budget(table: &ExpertTable) -> u64 {
        let largest = table.layers.iter().map(|layer| layer.expert_bytes()).max().unwrap_or(0);
        table.total_bytes().min(FEWEST_SLOTS as u64 * largest)
    }

    /// Gives each class the same share of its experts, within a budget of at least the smallest.
    pub fn new(table: &ExpertTable, budget_bytes: u64) -> Self {
        let class_of = |(layer, sizes): (usize, [u64; 3])| SizeClass {
            layers: vec![layer],
            expert_bytes: sizes.iter().sum(),
            slot_bytes: sizes.iter().map(|bytes| bytes.next_multiple_of(PAGE_BYTES) + PAGE_BYTES).sum(),
            slots: 0,
        };
        let classes = table.layers.iter().map(|layer| layer.matrix_bytes()).enumerate().map(class_of);
        Self::from_classes(table.grid, classes.collect(), budget_bytes)
    }

    /// `slots` slots for experts that are all of one size.
    pub fn uniform(grid: Grid, slots: usize) -> Self {
        let class =
            SizeClass { layers: (0..grid.layers).collect(), expert_bytes: 1, slot_bytes: 1, slots: 0 };
        Self::from_classes(grid, vec![class], slots.max(FEWEST_SLOTS) as u64)
    }

    fn from_classes(grid: Grid, mut classes: Vec<SizeClass>, budget_bytes: u64) -> Self {
        classes.sort_by_key(|class| class.expert_bytes);
        classes.dedup_by(|later, earlier| {
            let same = later.expert_bytes == earlier.expert_bytes;
            if same {
                earlier.absorb(later);
            }
            same
        });
        let mut plan = Self { grid, classes };
        loop {
            plan.share_out(budget_bytes);
            let starved = |class: &SizeClass| class.slots < USEFUL_SLOTS.min(plan.experts_in(class));
            match plan.classes.iter().position(starved) {
                Some(index) if plan.classes.len() > 1 => {
                    let smaller = index.min(plan.classes.len() - 2);
                    let mut class = plan.classes.remove(smaller);
                    plan.classes[smaller].absorb(&mut class);
                }
                _ => return plan,
            }
        }
    }

    fn share_out(&mut self, budget_bytes: u64) {
        let per_layer = self.grid.per_layer;
        let bytes_of =
            |class: &SizeClass| u128::from(class.expert_bytes) * (class.layers.len() * per_layer) as u128;
        let (mut wanted, mut left): (u128, u128) =
            (self.classes.iter().map(bytes_of).sum(), budget_bytes.into());
        // What rounding leaves over in one class goes to the next, which has smaller experts.
        for class in self.classes.iter_mut().rev() {
            let experts = (class.layers.len() * per_layer) as u128;
            class.slots = (experts * left.min(wanted) / wanted) as usize;
            left -= class.slots as u128 * u128::from(class.expert_bytes);
            wanted -= bytes_of(class);
        }
    }

    fn experts_in(&self, class: &SizeClass) -> usize {
        class.layers.len() * self.grid.per_layer
    }

    pub fn count(&self) -> usize {
        self.classes.iter().map(|class| class.slots).sum()
    }

    pub fn holds_all(&self) -> bool {
        self.count() == self.grid.count()
    }

    /// What the experts in the slots take at most.
    pub fn expert_bytes(&self) -> u64 {
        self.classes.iter().map(|class| class.slots as u64 * class.expert_bytes).sum()
    }

    /// The index of each layer's class.
    pub fn class_by_layer(&self) -> Vec<usize> {
        let mut indices = vec![0; self.grid.layers];
        for (index, class) in self.classes.iter().enumerate() {
            class.layers.iter().for_each(|&layer| indices[layer] = index);
        }
        indices
    }
}

impl SizeClass {
    fn absorb(&mut self, other: &mut Self) {
        self.layers.append(&mut other.layers);
        self.expert_bytes = self.expert_bytes.max(other.expert_bytes);
        self.slot_bytes = self.slot_bytes.max(other.slot_bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_budget_from_the_smallest_is_kept_and_can_run(
            sizes in prop::collection::vec(1u64..6, 1..12),
            per_layer in 2usize..70,
            share in 0.0..1.2f64,
        ) {
            let grid = Grid { layers: sizes.len(), per_layer, top_k: 1 };
            let class = |(layer, &size)| SizeClass { layers: vec![layer], expert_bytes: size, slot_bytes: size, slots: 0 };
            let total = sizes.iter().sum::<u64>() * per_layer as u64;
            let budget = ((total as f64 * share) as u64).max(2 * sizes.iter().max().unwrap());
            let plan = Slots::from_classes(grid, sizes.iter().enumerate().map(class).collect(), budget);
            prop_assert!(plan.expert_bytes() <= budget);
            prop_assert_eq!(plan.holds_all(), budget >= total);
            for (layer, class) in plan.class_by_layer().into_iter().enumerate() {
                prop_assert!(plan.classes[class].slots >= 2 && plan.classes[class].expert_bytes >= sizes[layer]);
            }
        }
    }
}
