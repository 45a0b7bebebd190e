//! The helpers that other tests rely on fail when they should.

use std::panic::catch_unwind;

use crate::support::needs::{self, Need};
use crate::support::sandbox::{VOCABULARY, assert_close};

#[test]
fn a_comparison_of_logits_rejects_one_wrong_value_a_nan_and_a_missing_token() {
    let zeros = vec![0f32.to_bits(); 2 * VOCABULARY];
    let ending_in = |last: f32| [&zeros[1..], &[last.to_bits()]].concat();
    let passes =
        |found: &[u32], expected: &[u32]| catch_unwind(|| assert_close(found, expected, 0.01, "")).is_ok();

    assert!(passes(&ending_in(0.009), &zeros));
    for wrong in [0.011, -0.011, f32::NAN, -f32::NAN, f32::INFINITY] {
        assert!(!passes(&ending_in(wrong), &zeros), "{wrong}");
        assert!(!passes(&zeros, &ending_in(wrong)), "{wrong}");
    }
    assert!(!passes(&ending_in(f32::NAN), &ending_in(f32::NAN)));
    assert!(!passes(&zeros[..VOCABULARY], &zeros));
    assert!(!passes(&[], &[]));
}

#[test]
fn a_skip_fails_where_its_need_is_expected_to_be_met() {
    let expected = needs::parse("c++, fixtures,");
    assert_eq!(expected, [Need::CxxCompiler, Need::Fixtures]);
    assert!(Need::Root.skip_line(&expected).starts_with("skipped harness::a_skip_fails"));
    assert!(catch_unwind(|| Need::Fixtures.skip_line(&expected)).is_err());
    assert!(catch_unwind(|| needs::parse("fixture")).is_err());
    // A misspelt name in this run's own list fails here, even if no test is skipped.
    needs::expected();
}
