//! Turns projections and gated networks into launches: those of decode for a few tokens, and tiled ones for more.

use super::kernels::*;
use super::queue::Queue;
use super::{FEW_TOKENS, SlabLayout};
use crate::backend::gpu::driver::Address;
use crate::backend::{Activation, Gated, MatrixShape};
use crate::ledger::Item;

/// The kernels of decode keep a token's quantized input in shared memory.
const MAX_WIDTH: usize = MAX_SHARED_BYTES / GROUP_BYTES * GROUP;
/// The rows of a matrix are cut into tiles along a grid's y, which has at most 65,535 blocks.
const MAX_ROWS: usize = u16::MAX as usize * TILE_ROWS;

/// Rows of activations, and the forms in which their matrices need them.
#[derive(Clone, Copy)]
pub struct Input {
    values: Address,
    pub tokens: usize,
    width: usize,
    as_floats: bool,
    as_groups: bool,
}

impl Input {
    pub fn new(values: Address, tokens: usize, matrices: impl Iterator<Item = MatrixShape>) -> Self {
        let mut input = Self { values, tokens, width: 0, as_floats: false, as_groups: false };
        for MatrixShape { kind, width, .. } in matrices {
            input.width = width;
            input.as_groups |= kind.is_quantized();
            input.as_floats |= !kind.is_quantized();
        }
        input
    }

    fn prologue(self) -> InputPrologue {
        let groups = if self.as_groups { self.width / GROUP } else { 0 };
        InputPrologue {
            input: self.values,
            floats: self.as_floats.into(),
            groups: groups as u32,
            ..Default::default()
        }
    }

    /// The shared memory that the kernels of decode need if they also normalize this input.
    pub fn shared_bytes_with_norm(self) -> usize {
        let norm = Norm { length: self.width as u32, ..Default::default() };
        InputPrologue { norm, ..self.prologue() }.shared_bytes()
    }

    /// All of its rows as tasks, and their count.
    fn tasks(self) -> (Tasks, usize) {
        (Tasks { list: 0, tokens: self.tokens as u32, unused: 0 }, self.tokens.div_ceil(TILE_TOKENS))
    }
}

/// The neighbouring operations that a projection of a few tokens takes over. The default is none.
#[derive(Default)]
pub struct Fusions {
    pub norm: Option<NormArguments>,
    pub add: FusedAdd,
    pub route: RouteArguments,
}

/// A gated network and its input.
pub struct Network {
    pub input: Input,
    matrices: Gated<Matrix>,
    down_is_quantized: bool,
    pub activation: Activation,
    /// Each is 0 if there are none, and otherwise has those of all experts, one after another.
    pub biases: Gated<Address>,
}

impl Network {
    /// A network with SiLU and no biases.
    pub fn new(shapes: Gated<MatrixShape>, offsets: Gated<u64>, input: Address, tokens: usize) -> Self {
        Self {
            input: Input::new(input, tokens, [shapes.gate, shapes.up].into_iter()),
            matrices: shapes.zip(offsets).map(|(shape, offset)| Matrix::new(shape, offset)),
            activation: Activation::SILU,
            biases: Gated::default(),
            down_is_quantized: shapes.down.kind.is_quantized(),
        }
    }
}

/// The scratch of multiplications. Each field is a size in bytes until it is committed, and then an offset.
#[derive(Clone, Copy, Default)]
pub struct Matmul {
    input_groups: u64,
    gates: u64,
    ups: u64,
    hidden_groups: u64,
}

fn group_bytes(matrix: MatrixShape, rows: usize) -> u64 {
    if matrix.kind.is_quantized() { (rows * matrix.width / GROUP * GROUP_BYTES) as u64 } else { 0 }
}

impl Matmul {
    /// This and the next method return, in words, any limit of the kernels that the matrices exceed.
    pub fn reserve_input(&mut self, matrix: MatrixShape, tokens: usize) -> Option<String> {
        self.input_groups = self.input_groups.max(group_bytes(matrix, tokens));
        (matrix.width > MAX_WIDTH || matrix.rows > MAX_ROWS)
            .then(|| format!("matrices of up to {MAX_WIDTH} by {MAX_ROWS}"))
    }

    pub fn reserve_network(
        &mut self,
        Gated { gate, up, down }: Gated<MatrixShape>,
        tokens: usize,
        per_token: usize,
    ) -> Option<String> {
        self.gates = self.gates.max((tokens * per_token * down.width * size_of::<f32>()) as u64);
        self.ups = self.ups.max(if tokens > FEW_TOKENS { self.gates } else { 0 });
        self.hidden_groups = self.hidden_groups.max(group_bytes(down, tokens * per_token));
        self.reserve_input(gate, tokens).or(self.reserve_input(up, tokens))
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        for field in [&mut self.input_groups, &mut self.gates, &mut self.ups, &mut self.hidden_groups] {
            *field = space.take(Item::Scratch, *field);
        }
    }

    /// Makes `input` the one that tiled multiplications read.
    pub fn prepare(&self, queue: &mut Queue, input: Input) {
        let (tasks, count) = input.tasks();
        let groups = queue.slab + self.input_groups;
        if input.as_groups {
            queue.prepare(
                &PrepareArguments {
                    tasks,
                    values: input.values,
                    groups,
                    width: input.width as u32,
                    ..Default::default()
                },
                count,
            );
        }
    }

    /// The rows of `input` go in turn to `heads` matrices of each product.
    pub fn project(
        &self,
        queue: &mut Queue,
        input: Input,
        products: &[Product],
        heads: usize,
        fusions: &Fusions,
    ) {
        let tokens = input.tokens / heads;
        if tokens <= FEW_TOKENS {
            let mut arguments = ProjectArguments {
                slab: queue.slab,
                finished: queue.slab,
                prologue: input.prologue(),
                fused_add: fusions.add,
                route: fusions.route,
                count: products.len() as u32,
                heads: heads as u32,
                ..Default::default()
            };
            arguments.products[..products.len()].copy_from_slice(products);
            if let Some(NormArguments { input, output, norm }) = fusions.norm {
                arguments.prologue = InputPrologue { input, norm, normed: output, ..arguments.prologue };
            }
            return queue.project(&arguments, input.tokens);
        }
        self.prepare(queue, input);
        let (tasks, count) = Input { tokens, ..input }.tasks();
        let slab = queue.slab;
        let values = input.values;
        for &Product { matrix, bias, output, scale, stride } in products {
            let groups = slab + self.input_groups;
            let arguments = MultiplyArguments {
                slab,
                matrix,
                tasks,
                input_rows: 0,
                values,
                groups,
                bias,
                output,
                scale,
                stride,
            };
            queue.multiply(&arguments, count, heads);
        }
    }

    /// With a few tokens, it also adds its output to the rows that `fused_add` names, if any.
    pub fn feed_forward(&self, queue: &mut Queue, network: &Network, output: Address, fused_add: FusedAdd) {
        if network.input.tokens <= FEW_TOKENS {
            let arguments = NetworkArguments { fused_add, ..self.decode(queue, network, output) };
            return queue.network(arguments, network.input.tokens);
        }
        self.prepare(queue, network.input);
        self.run_tasks(queue, network, network.input.tasks(), 0, output);
    }

    /// The arguments for a dense network on a few tokens.
    pub fn decode(&self, queue: &Queue, network: &Network, output: Address) -> NetworkArguments {
        let Gated { gate, up, down } = network.matrices;
        let slab = queue.slab;
        NetworkArguments {
            slab,
            prologue: network.input.prologue(),
            gate,
            up,
            down,
            activation: network.activation.into(),
            biases: network.biases.into_array(),
            hidden: slab + self.gates,
            hidden_groups: if network.down_is_quantized { slab + self.hidden_groups } else { 0 },
            output,
            per_token: 1,
            ..Default::default()
        }
    }

    /// Runs tasks through a network whose input is prepared.
    pub fn run_tasks(
        &self,
        queue: &mut Queue,
        network: &Network,
        (tasks, count): (Tasks, usize),
        input_rows: Address,
        output: Address,
    ) {
        let Gated { gate, up, down } = network.matrices;
        let slab = queue.slab;
        let gates = slab + self.gates;
        let ups = slab + self.ups;
        let hidden_groups = if network.down_is_quantized { slab + self.hidden_groups } else { 0 };
        let values = network.input.values;
        let groups = slab + self.input_groups;
        let first =
            MultiplyArguments { slab, tasks, input_rows, values, groups, scale: 1.0, ..Default::default() };
        let of = |matrix: Matrix, bias, output| MultiplyArguments {
            matrix,
            bias,
            output,
            stride: matrix.rows,
            ..first
        };
        queue.multiply(&of(gate, network.biases.gate, gates), count, 1);
        queue.multiply(&of(up, network.biases.up, ups), count, 1);
        let activation = network.activation.into();
        let groups = hidden_groups;
        queue.prepare(
            &PrepareArguments { tasks, values: gates, ups, activation, groups, width: down.width, unused: 0 },
            count,
        );
        queue.multiply(
            &MultiplyArguments {
                input_rows: 0,
                values: gates,
                groups,
                ..of(down, network.biases.down, output)
            },
            count,
            1,
        );
    }
}
