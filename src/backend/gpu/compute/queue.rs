//! A card's compute stream. It holds each launch back until the next, so that it can fuse a norm into the
//! projection after it, and a residual addition or the routing into the kernel before. In decode, the count of
//! launches sets the speed.

use std::sync::Arc;

use bytemuck::Pod;

use super::kernels::*;
use crate::backend::gpu::card::Card;
use crate::backend::gpu::driver::{Address, Stream};
use crate::error::{Error, Result};

/// Blocks of `project` for each multiprocessor: about as many as can run at once.
const BLOCKS_PER_MULTIPROCESSOR: usize = 3;

/// A launch, with the count of its runs or tokens.
#[allow(clippy::large_enum_variant)]
enum Held {
    Norm(NormArguments, usize),
    Project(ProjectArguments, usize),
    Down(NetworkArguments, usize),
    Add(AddArguments),
}

pub struct Queue {
    stream: Stream,
    pub card: Arc<Card>,
    /// The slab's start. Its first word is zero between launches, for `project` to count its blocks in.
    pub slab: Address,
    pub tensor_cores: bool,
    held: Option<Held>,
    /// The first failure. After one, nothing more is launched.
    failure: Option<String>,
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
            held: None,
            failure: None,
        })
    }

    /// The stream, with all that came before in it, unless something has failed.
    pub fn stream(&mut self) -> Result<&Stream> {
        self.release();
        self.failure.clone().map_or(Ok(&self.stream), |failure| Err(Error::Gpu(failure)))
    }

    /// Keeps the error of an operation that cannot return one.
    pub fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert_with(|| error.to_string());
        }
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

    fn hold(&mut self, launch: Held) {
        self.release();
        self.held = Some(launch);
    }

    fn release(&mut self) {
        let rows_per_block = |threads: usize| 2 * threads / WARP;
        match self.held.take() {
            None => {}
            Some(Held::Norm(arguments, runs)) => self.launch(RMS_NORM, [runs, 1, 1], 0, &arguments),
            Some(Held::Project(arguments, tokens)) => {
                let rows: usize = arguments.products.iter().map(|product| product.matrix.rows as usize).sum();
                let needed = rows.div_ceil(rows_per_block(PROJECT.threads));
                // Every block makes the same number of rounds.
                let rounds = needed.div_ceil(BLOCKS_PER_MULTIPROCESSOR * self.card.facts.multiprocessors);
                self.launch(
                    PROJECT,
                    [needed.div_ceil(rounds), tokens, 1],
                    arguments.staging.shared_bytes(),
                    &arguments,
                );
            }
            Some(Held::Down(arguments, tokens)) => {
                let blocks = (arguments.down.rows as usize).div_ceil(rows_per_block(PROJECT_DOWN.threads));
                self.launch(PROJECT_DOWN, [blocks, tokens, 1], 0, &arguments);
            }
            Some(Held::Add(arguments)) => {
                self.launch(ADD, [(arguments.length as usize).div_ceil(ADD.threads), 1, 1], 0, &arguments);
            }
        }
    }

    pub fn rms_norm(&mut self, arguments: NormArguments, runs: usize) {
        self.hold(Held::Norm(arguments, runs));
    }

    /// Matrices times a few tokens. `staging` says what they need, without a norm.
    pub fn project(&mut self, mut staging: Staging, products: &[Product], tokens: usize, heads: usize) {
        let tokens = tokens * heads;
        if let Some(Held::Norm(NormArguments { input, output, norm }, runs)) = self.held {
            let fused = Staging { input, norm, normed: output, ..staging };
            let is_its_input =
                (output, runs, norm.length) == (staging.input, tokens, products[0].matrix.width);
            let is_safe = input != output && products.iter().all(|product| product.output != input);
            if is_its_input && is_safe && fused.shared_bytes() <= MAX_SHARED_BYTES {
                (staging, self.held) = (fused, None);
            }
        }
        let mut arguments = ProjectArguments {
            slab: self.slab,
            finished: self.slab,
            staging,
            count: products.len() as u32,
            heads: heads as u32,
            ..Default::default()
        };
        arguments.products[..products.len()].copy_from_slice(products);
        self.hold(Held::Project(arguments, tokens));
    }

    /// A network, or the chosen experts, on a few tokens.
    pub fn network(&mut self, arguments: NetworkArguments, tokens: usize) {
        let grid = [(arguments.gate.rows as usize).div_ceil(GROUP), tokens * arguments.per_token as usize, 1];
        if arguments.per_token > 0 {
            self.launch(ACTIVATE, grid, arguments.staging.shared_bytes(), &arguments);
        }
        self.hold(Held::Down(arguments, tokens));
    }

    pub fn add(&mut self, add: AddArguments) {
        let before = match &mut self.held {
            // Other blocks may still be reading a projection's input while one stores its result.
            Some(Held::Project(
                ProjectArguments { count: 1, heads: 1, products: [product, ..], staging, onward, .. },
                tokens,
            )) if staging.input != add.sums => {
                Some((product.output, u64::from(product.matrix.rows) * *tokens as u64, onward))
            }
            Some(Held::Down(down, tokens)) => {
                Some((down.output, u64::from(down.down.rows) * *tokens as u64, &mut down.onward))
            }
            Some(Held::Add(earlier)) if earlier.values != add.sums => {
                Some((earlier.sums, earlier.length, &mut earlier.onward))
            }
            _ => None,
        };
        match before {
            Some((output, length, onward)) if (output, length, 1) == (add.values, add.length, add.parts) => {
                *onward = Onward { sums: add.sums, scale: add.scale, unused: 0 };
                self.release();
            }
            _ => self.hold(Held::Add(add)),
        }
    }

    pub fn route(&mut self, route: RouteArguments, tokens: usize) {
        match &mut self.held {
            Some(Held::Project(router, 1)) if tokens == 1 && router.products[0].output == route.scores => {
                router.route = route;
                self.release();
            }
            _ => self.launch(ROUTE, [tokens, 1, 1], 0, &route),
        }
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

    pub fn binary(&mut self, arguments: &BlendArguments) {
        let blocks = (arguments.rows as usize * arguments.width as usize).div_ceil(BLEND.threads);
        if blocks > 0 {
            self.launch(BLEND, [blocks, 1, 1], 0, arguments);
        }
    }
}
