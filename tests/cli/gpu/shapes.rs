//! The shapes of large published models on a card.

use super::or_skip;
use crate::support::sandbox::{Sandbox, assert_close, varied_tokens};
use crate::support::shaped::{SHAPES, Shaped};

#[test]
fn each_shape_agrees_with_the_cpu() {
    for name in SHAPES {
        let model = Shaped::narrow(name).blocks(4).experts(16).model().dequantized();
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M"));
        sandbox.write_tokens(&varied_tokens(12));
        assert_close(&sandbox.logits("-ub 1"), &sandbox.logits("-dev none"), super::FLOAT_TOLERANCE, name);
    }
}
