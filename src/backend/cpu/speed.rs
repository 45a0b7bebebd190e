//! Measures how fast the CPU multiplies in prefill.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::Cpu;
use super::kernels::inputs::{Inputs, SPAN, Span};
use super::kernels::{TILE_ROWS, Weights};
use crate::quant::TensorType;

const DURATION: Duration = Duration::from_millis(50);
const KIND: TensorType = TensorType::Q4_K;
const WIDTH: usize = 2048;
/// About where an upload starts to pay.
const TOKENS: usize = 32;
const TILES_PER_THREAD: usize = 16;

impl Cpu {
    /// Products of a weight and an activation in a second, over all threads.
    pub fn measure_speed(&mut self) -> f64 {
        let (bytes, spans) =
            (vec![0; KIND.bytes_for(TILE_ROWS * WIDTH)], vec![Span::zeroed(); TOKENS * WIDTH / SPAN]);
        let picks: Vec<_> = (0..TOKENS as u32).collect();
        let (weights, inputs) = (
            Weights { kind: KIND, width: WIDTH, bytes: &bytes },
            Inputs { floats: &[], spans: &spans, width: WIDTH, picks: &picks },
        );
        let (kernels, tiles) = (self.crew.kernels, TILES_PER_THREAD * self.threads.count);
        let (start, mut done) = (Instant::now(), 0);
        while start.elapsed() < DURATION {
            self.crew.each_task(tiles, |_, workspace| {
                kernels.multiply(weights, inputs, &mut workspace.as_chunks_mut().0[..TOKENS])
            });
            done += tiles;
        }
        (done * TILE_ROWS * WIDTH * TOKENS) as f64 / start.elapsed().as_secs_f64()
    }
}
