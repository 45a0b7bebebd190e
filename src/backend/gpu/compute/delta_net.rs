//! The launches of the gated delta net.

use super::kernels::{CONVOLVE, DELTA_NET, DeltaArguments, WARP};
use super::queue::Queue;
use crate::backend::DeltaShape;
use crate::backend::gpu::driver::Address;

/// A column of a head's matrix lies in the registers of so many lanes.
const COLUMN_LANES: usize = 4;
const MAX_KEY_WIDTH: usize = 128;

fn history_bytes(shape: DeltaShape) -> usize {
    (shape.taps - 1) * shape.channels() * size_of::<f32>()
}

pub fn state_bytes(shape: DeltaShape) -> usize {
    let floats = shape.value_heads * shape.key_width.next_multiple_of(COLUMN_LANES) * shape.value_width;
    history_bytes(shape) + floats * size_of::<f32>()
}

/// The limit that the shape exceeds, if any.
pub fn limit(shape: DeltaShape) -> Option<String> {
    (shape.key_width > MAX_KEY_WIDTH).then(|| format!("delta nets with keys of up to {MAX_KEY_WIDTH}"))
}

/// `call` lacks only the shape and the state.
pub fn launch(queue: &mut Queue, shape: DeltaShape, state: Address, call: DeltaArguments) {
    let DeltaShape { key_heads, value_heads, key_width, value_width, taps } = shape;
    let arguments = DeltaArguments {
        history: state,
        matrices: state + history_bytes(shape) as u64,
        key_heads: key_heads as u32,
        value_heads: value_heads as u32,
        key_width: key_width as u32,
        value_width: value_width as u32,
        taps: taps as u32,
        ..call
    };
    let head_runs = (2 * key_heads + value_heads).div_ceil(CONVOLVE.threads / WARP);
    queue.launch(CONVOLVE, [call.tokens as usize, head_runs, 1], 0, &arguments);
    queue.launch(
        DELTA_NET,
        [value_heads, (value_width * COLUMN_LANES).div_ceil(DELTA_NET.threads), 1],
        0,
        &arguments,
    );
}
