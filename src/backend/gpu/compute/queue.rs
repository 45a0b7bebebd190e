//! A card's compute stream, and the grids with which the commonest kernels are launched on it.

use std::sync::Arc;

use bytemuck::Pod;

use super::kernels::*;
use crate::backend::gpu::card::Card;
use crate::backend::gpu::driver::{Address, Stream};
use crate::error::{Cause, Error, Result};

/// An error in a form that can be reported again.
enum Failure {
    Caused(Cause),
    Message(String),
}

pub struct Queue {
    stream: Stream,
    pub card: Arc<Card>,
    /// The slab's start. Its first word is zero between launches, for `project` to count its blocks in.
    pub slab: Address,
    pub tensor_cores: bool,
    /// The first failure. After one, nothing more is launched.
    failure: Option<Failure>,
}

impl Queue {
    pub fn new(card: &Arc<Card>, slab: Address) -> Result<Self> {
        let stream = Stream::new(&card.context)?;
        stream.set_words(slab, 0, 1)?;
        Ok(Self {
            stream,
            card: Arc::clone(card),
            slab,
            tensor_cores: card.has_tensor_cores(),
            failure: None,
        })
    }

    /// The stream, unless something has failed.
    pub fn stream(&self) -> Result<&Stream> {
        match &self.failure {
            None => Ok(&self.stream),
            Some(Failure::Caused(cause)) => Err(Error::Caused(cause.clone())),
            Some(Failure::Message(message)) => Err(Error::Gpu(message.clone())),
        }
    }

    /// Keeps the error of an operation that cannot return one.
    fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert_with(|| match error {
                Error::Caused(cause) => Failure::Caused(cause),
                other => Failure::Message(other.to_string()),
            });
        }
    }

    /// Sets `count` 32-bit words to `value`.
    pub fn fill(&mut self, address: Address, value: u32, count: usize) {
        let result = self.stream().and_then(|stream| stream.set_words(address, value, count));
        self.note(result);
    }

    pub fn launch<A: Pod>(
        &mut self,
        kernel: Kernel<A>,
        grid: [usize; 3],
        shared_bytes: usize,
        arguments: &A,
    ) {
        let function = self.card.functions[kernel.index];
        // SAFETY: the kernel's type says what it takes.
        let result = self.stream().and_then(|stream| unsafe {
            stream.launch(function, grid, kernel.threads, shared_bytes, arguments)
        });
        self.note(result);
    }

    /// Normalizes `count` parts, each as long as the weights.
    pub fn rms_norm(&mut self, arguments: NormArguments, count: usize) {
        self.launch(RMS_NORM, [count, 1, 1], 0, &arguments);
    }

    /// Multiplies matrices with a few rows of inputs.
    pub fn project(&mut self, arguments: &ProjectArguments, input_rows: usize) {
        let shared_bytes = arguments.prologue.shared_bytes();
        let rows: usize = arguments.products.iter().map(|product| product.matrix.rows as usize).sum();
        let needed_blocks = rows.div_ceil(rows_per_block(PROJECT.threads));
        // No more blocks are launched than can be resident at once, and each makes the same number of rounds.
        let occupancy = self.card.blocks_per_multiprocessor(PROJECT.index, PROJECT.threads, shared_bytes);
        let rounds = needed_blocks.div_ceil(occupancy * self.card.facts.multiprocessors);
        self.launch(PROJECT, [needed_blocks.div_ceil(rounds), input_rows, 1], shared_bytes, arguments);
    }

    /// Runs a dense network, or the chosen experts, on a few tokens.
    pub fn network(&mut self, arguments: NetworkArguments, tokens: usize) {
        if arguments.per_token > 0 {
            let grid =
                [(arguments.gate.rows as usize).div_ceil(GROUP), tokens * arguments.per_token as usize, 1];
            self.launch(ACTIVATE, grid, arguments.prologue.shared_bytes(), &arguments);
        }
        let blocks = (arguments.down.rows as usize).div_ceil(rows_per_block(PROJECT_DOWN.threads));
        self.launch(PROJECT_DOWN, [blocks, tokens, 1], 0, &arguments);
    }

    pub fn add(&mut self, arguments: AddArguments) {
        self.launch(ADD, [(arguments.length as usize).div_ceil(ADD.threads), 1, 1], 0, &arguments);
    }

    pub fn route(&mut self, arguments: RouteArguments, tokens: usize) {
        self.launch(ROUTE, [tokens, 1, 1], 0, &arguments);
    }

    /// Quantizes or activates the rows of `tasks` tasks.
    pub fn prepare(&mut self, arguments: &PrepareArguments, tasks: usize) {
        let rows =
            if arguments.tasks.list == 0 { arguments.tasks.tokens as usize } else { tasks * TILE_TOKENS };
        self.launch(PREPARE, [rows, 1, 1], 0, arguments);
    }

    pub fn multiply(&mut self, arguments: &MultiplyArguments, tasks: usize, heads: usize) {
        let kernel = if self.tensor_cores { MULTIPLY_TENSOR } else { MULTIPLY_PLAIN };
        self.launch(
            kernel,
            [tasks, (arguments.matrix.rows as usize).div_ceil(TILE_ROWS), heads],
            0,
            arguments,
        );
    }

    pub fn binary(&mut self, arguments: &ElementwiseArguments) {
        let blocks = (arguments.rows as usize * arguments.width as usize).div_ceil(ELEMENTWISE.threads);
        if blocks > 0 {
            self.launch(ELEMENTWISE, [blocks, 1, 1], 0, arguments);
        }
    }
}

/// In the matrix-vector kernels, each warp takes two rows at a time.
fn rows_per_block(threads: usize) -> usize {
    2 * threads / WARP
}
