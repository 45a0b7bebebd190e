//! The self-test that a card passes before it is given work. It multiplies random blocks of each of the model's
//! types on every path and compares with the scalar decoders, and it runs every other kernel on a known case.

mod attention;
mod matrices;
mod rows;
mod state;
mod top_logits;

use super::SlabLayout;
use super::queue::Queue;
use crate::backend::gpu::driver::Address;
use crate::backend::gpu::uploader::Uploader;
use crate::error::{GpuCause, Result};

/// The start of the slab that the test uses.
pub const SELF_TEST_BYTES: u64 = 48 * 1024;
/// Fails if the card computes wrongly. If only its tensor cores do, it turns them off with a warning.
pub fn self_test(queue: &mut Queue, uploader: &mut Uploader) -> Result<()> {
    matrices::test_each_type(queue, uploader)?;
    let cases = [matrices::test_experts, rows::test, attention::test, state::test, top_logits::test];
    cases.into_iter().try_for_each(|case| case(&mut Rig::new(queue, uploader)?))
}

fn failure<T>(queue: &Queue, subject: impl std::fmt::Display) -> Result<T> {
    Err(GpuCause::SelfTest { device: queue.card.name().into(), subject: subject.to_string() }.into())
}

fn download(queue: &mut Queue, uploader: &mut Uploader, from: Address, count: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; count];
    queue.stream()?.drain()?;
    uploader.download(from, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

/// The floats in each of a rig's buffers.
const FLOATS: usize = 1032;

/// Room on the card for a known case. Every input is all ones, and each kernel's output is the next one's input
/// where it can be.
struct Rig<'a> {
    queue: &'a mut Queue,
    uploader: &'a mut Uploader,
    /// A case may take more of it.
    space: SlabLayout,
    ones: Address,
    output: Address,
    spare: Address,
}

impl<'a> Rig<'a> {
    fn new(queue: &'a mut Queue, uploader: &'a mut Uploader) -> Result<Self> {
        let mut space = SlabLayout::new();
        let [ones, output, spare] = [(); 3].map(|()| queue.slab + space.floats(FLOATS));
        queue.stream()?.set_words(ones, 1f32.to_bits(), FLOATS)?;
        Ok(Self { queue, uploader, space, ones, output, spare })
    }

    /// Fails unless the output starts with these values.
    fn expect(&mut self, subject: &str, expected: &[f32]) -> Result<()> {
        assert!(self.space.end <= SELF_TEST_BYTES);
        let found = download(self.queue, self.uploader, self.output, expected.len())?;
        let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-3 * expected.max(1.0);
        if found.iter().zip(expected).all(is_close) { Ok(()) } else { failure(self.queue, subject) }
    }
}

fn sigmoid_of_one() -> f32 {
    1.0 / (1.0 + (-1f32).exp())
}
