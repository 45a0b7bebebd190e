//! The shipped host code and kernels against the fake driver. Those in `any_card` also run on real ones.

mod any_card;
mod driver_counts;
mod faults;
mod placement;
mod promotion;
mod speed;

use crate::support::generated::Shape;
use crate::support::sandbox::{Sandbox, differences};

/// Leaves a test that cannot have its cards, which has said so.
macro_rules! or_skip {
    ($sandbox:expr) => {
        match $sandbox {
            Some(sandbox) => sandbox,
            None => return,
        }
    };
}
use or_skip;

/// 4 layers that use 3 of 12 experts each.
fn small_on(sizes: &str) -> Option<Sandbox> {
    Sandbox::new(&Shape::SMALL.model()).with_fake_cards(sizes)
}

/// Of each of the small model's experts.
const EXPERT_BYTES: u64 = 3 * 64 * 32 * 4;

/// For float weights, with which only the order of additions and the cache's rounding differ.
#[track_caller]
fn assert_agrees_with_the_cpu(sandbox: &Sandbox, flags: &str) {
    let expected = sandbox.logits("-dev none");
    let worst = differences(&sandbox.logits(flags), &expected).into_iter().max_by(f32::total_cmp).unwrap();
    assert!(worst < 0.005, "logits differ by {worst} with {flags}");
}
