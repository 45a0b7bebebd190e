//! Turns projections and networks into launches: those of decode for a few tokens, and tiled ones for more.

use super::kernels::*;
use super::queue::Queue;
use super::tiled::SplitRoom;
use super::{FEW_TOKENS, SlabLayout};
use crate::backend::gpu::driver::Address;
use crate::backend::{self, Gated, MatrixShape};
use crate::ledger::Item;

/// The kernels of decode keep a token's quantized input in shared memory.
const MAX_WIDTH: usize = MAX_SHARED_BYTES / GROUP_BYTES * GROUP;
/// The rows of a launch's matrices are cut into tiles along a grid's y, which has at most 65,535 blocks.
const MAX_ROWS: usize = u16::MAX as usize / MAX_PRODUCTS * TILE_ROWS;

/// Matrices times one input.
#[derive(Clone, Copy, Default)]
pub struct ProjectCall<'a> {
    pub prologue: InputPrologue,
    pub tokens: usize,
    /// Each token has a row for each of so many matrices of every product.
    pub heads: usize,
    pub products: &'a [Product],
    pub fused_add: FusedAdd,
    /// It is for one token only.
    pub route: RouteArguments,
}

/// The weights of a feed-forward network. An expert's offsets are 0, since its slot has them.
#[derive(Clone, Copy)]
pub struct Weights {
    pub shapes: Gated<MatrixShape>,
    pub offsets: Gated<u64>,
    pub activation: backend::Activation,
}

impl Weights {
    fn matrices(&self) -> Gated<Matrix> {
        self.shapes.zip(self.offsets).map(|(shape, offset)| Matrix::new(shape, offset))
    }
}

/// The chosen experts that a slot table lists.
#[derive(Clone, Copy)]
pub struct RoutedCall {
    pub weights: Weights,
    /// Each is 0 if there are none, and otherwise has those of all experts, one after another.
    pub biases: Gated<Address>,
    pub scaling: ExpertScaling,
    pub choices: Address,
    pub per_token: usize,
    pub slots: Address,
    /// The entries of the table, and the most of those that list a slot.
    pub experts: usize,
    pub listed: usize,
}

/// Routed experts, a dense network, or the sum of both.
#[derive(Clone, Copy, Default)]
pub struct NetworkCall {
    pub input: Address,
    pub tokens: usize,
    pub routed: Option<RoutedCall>,
    pub dense: Option<Weights>,
    /// Each is 0 if there is none. Only an ungated network has any.
    pub dense_biases: Gated<Address>,
    /// Beside routed experts, the sigmoid of this may weigh the dense network.
    pub dense_gates: Address,
    pub output: Address,
    /// Whether the result is added to what the output has. That is only for routed experts alone.
    pub accumulates: bool,
    pub fused_add: FusedAdd,
}

/// The scratch of multiplications. Each `u64` is a size in bytes until it is committed, and then an offset.
#[derive(Clone, Copy, Default)]
pub struct Matmul {
    input_groups: u64,
    gates: u64,
    /// With a few tokens, this and `dense_groups` have the hidden values of a dense network.
    ups: u64,
    hidden_groups: u64,
    dense_groups: u64,
    /// These four are for the experts of many tokens.
    tasks: u64,
    row_tokens: u64,
    choice_rows: u64,
    outputs: u64,
    splits: SplitRoom,
}

fn group_bytes(matrix: MatrixShape, rows: usize) -> usize {
    if matrix.kind.is_quantized() { rows * matrix.width / GROUP * GROUP_BYTES } else { 0 }
}

fn grow(size: &mut u64, bytes: usize) {
    *size = (*size).max(bytes as u64);
}

/// The most tasks that so many choices make among so many experts.
fn task_count(choices: usize, experts: usize) -> usize {
    choices.min(choices / TILE_TOKENS + experts)
}

impl Matmul {
    /// This and the next two methods return, in words, any limit of the kernels that the matrices exceed.
    pub fn reserve_input(&mut self, matrix: MatrixShape, tokens: usize) -> Option<String> {
        grow(&mut self.input_groups, group_bytes(matrix, tokens));
        if tokens > FEW_TOKENS {
            self.splits.reserve(matrix, tokens);
        }
        (matrix.width > MAX_WIDTH || matrix.rows > MAX_ROWS)
            .then(|| format!("matrices of up to {MAX_WIDTH} by {MAX_ROWS}"))
    }

    pub fn reserve_network(&mut self, matrices: Gated<MatrixShape>, tokens: usize) -> Option<String> {
        grow(&mut self.ups, tokens * matrices.down.width * size_of::<f32>());
        grow(&mut self.dense_groups, group_bytes(matrices.down, tokens.min(FEW_TOKENS)));
        self.reserve_hidden(matrices, tokens, 1)
    }

    /// For up to `tokens` tokens, each of which chooses `top_k` of `experts`.
    pub fn reserve_experts(
        &mut self,
        matrices: Gated<MatrixShape>,
        tokens: usize,
        experts: usize,
        top_k: usize,
    ) -> Option<String> {
        if tokens > FEW_TOKENS {
            let choices = tokens * top_k;
            grow(&mut self.ups, choices * matrices.down.width * size_of::<f32>());
            grow(&mut self.tasks, task_count(choices, experts) * size_of::<Task>());
            grow(&mut self.row_tokens, choices * size_of::<u32>());
            grow(&mut self.choice_rows, choices * size_of::<u32>());
            grow(&mut self.outputs, choices * matrices.down.rows * size_of::<f32>());
        }
        let routing = (experts > MAX_ROUTED_EXPERTS || top_k > WARP)
            .then(|| format!("up to {WARP} of {MAX_ROUTED_EXPERTS} experts a layer"));
        routing.or(self.reserve_hidden(matrices, tokens, top_k))
    }

    fn reserve_hidden(
        &mut self,
        Gated { gate, up, down }: Gated<MatrixShape>,
        tokens: usize,
        per_token: usize,
    ) -> Option<String> {
        grow(&mut self.gates, tokens * per_token * down.width * size_of::<f32>());
        grow(&mut self.hidden_groups, group_bytes(down, tokens * per_token));
        if tokens > FEW_TOKENS {
            self.splits.reserve(down, tokens);
        }
        self.reserve_input(gate, tokens).or(self.reserve_input(up, tokens))
    }

    /// Gives up the room for splitting a matrix's columns among blocks, which only costs speed.
    pub fn forgo_splits(&mut self) {
        self.splits = SplitRoom::default();
    }

    pub fn commit(&mut self, space: &mut SlabLayout) {
        let hidden = [&mut self.gates, &mut self.ups, &mut self.hidden_groups, &mut self.dense_groups];
        let grouped = [&mut self.tasks, &mut self.row_tokens, &mut self.choice_rows, &mut self.outputs];
        for field in [&mut self.input_groups].into_iter().chain(hidden).chain(grouped) {
            *field = space.take(Item::Scratch, *field);
        }
        self.splits.commit(space);
    }

    /// Runs a prologue that is not fused, if it has anything to do.
    fn prepare(&self, queue: &mut Queue, prologue: InputPrologue, rows: usize) {
        if prologue.needs_groups != 0 || prologue.changes_values() {
            let groups = queue.address(self.input_groups);
            queue.launch(PREPARE, [rows, 1, 1], 0, &PrepareArguments { prologue, groups });
        }
    }

    /// The arguments of a tiled multiplication of the input that has been prepared.
    fn of_input(&self, queue: &Queue, prologue: &InputPrologue, tokens: usize) -> MultiplyArguments {
        MultiplyArguments {
            values: if prologue.changes_values() { prologue.result } else { prologue.input },
            groups: queue.address(self.input_groups),
            tokens: tokens as u32,
            heads: 1,
            ..Default::default()
        }
    }

    pub fn project(&self, queue: &mut Queue, call: ProjectCall) {
        let ProjectCall { prologue, tokens, heads, products, fused_add, route } = call;
        if !queue.fuses(&prologue, tokens) {
            self.prepare(queue, prologue, tokens * heads);
        }
        if tokens > FEW_TOKENS {
            let arguments = MultiplyArguments {
                fused_add,
                heads: heads as u32,
                ..self.of_input(queue, &prologue, tokens)
            };
            return queue.multiply(arguments, products, tokens.div_ceil(TILE_TOKENS), self.splits);
        }
        let mut arguments = ProjectArguments {
            slab: queue.slab,
            prologue,
            groups: queue.address(self.input_groups),
            fused_add,
            route,
            counter: queue.slab,
            count: products.len() as u32,
            tokens: tokens as u32,
            ..Default::default()
        };
        arguments.products[..products.len()].copy_from_slice(products);
        queue.project(arguments, heads);
    }

    pub fn network(&self, queue: &mut Queue, call: &NetworkCall) {
        let networks = [call.routed.map(|routed| routed.weights), call.dense].into_iter().flatten();
        // Only models that embed have biases in dense networks, and they do not decode. So only the tiled kernels add those.
        let is_tiled = call.tokens > FEW_TOKENS || call.dense_biases != Gated::default();
        let prologue = InputPrologue::new(
            call.input,
            networks.flat_map(|weights| [weights.shapes.gate, weights.shapes.up]),
        );
        if is_tiled || !queue.fuses(&prologue, call.tokens) {
            self.prepare(queue, prologue, call.tokens);
        }
        if !is_tiled {
            return queue.network(self.for_few_tokens(queue, prologue, call));
        }
        let input = self.of_input(queue, &prologue, call.tokens);
        if let Some(weights) = call.dense {
            let fused_add = if call.routed.is_some() { FusedAdd::default() } else { call.fused_add };
            let tasks = call.tokens.div_ceil(TILE_TOKENS);
            let rows = TiledRows { tasks, count: call.tokens, ..TiledRows::default() };
            self.run_tiled(
                queue,
                MultiplyArguments { fused_add, ..input },
                rows,
                (weights, call.dense_biases),
                call.output,
            );
        }
        if let Some(routed) = call.routed {
            self.run_grouped(queue, input, &routed, call);
        }
    }

    fn for_few_tokens(&self, queue: &Queue, prologue: InputPrologue, call: &NetworkCall) -> NetworkArguments {
        let network = |weights: Weights, hidden: u64, groups: u64| {
            let Gated { gate, up, down } = weights.matrices();
            let hidden_groups =
                if weights.shapes.down.kind.is_quantized() { queue.address(groups) } else { 0 };
            Network {
                gate,
                up,
                down,
                activation: weights.activation.into(),
                hidden: queue.address(hidden),
                hidden_groups,
            }
        };
        let mut arguments = NetworkArguments {
            slab: queue.slab,
            prologue,
            groups: queue.address(self.input_groups),
            dense_gates: call.dense_gates,
            output: call.output,
            fused_add: call.fused_add,
            tokens: call.tokens as u32,
            accumulates: call.accumulates.into(),
            ..Default::default()
        };
        if let Some(routed) = call.routed {
            arguments.networks[0] = network(routed.weights, self.gates, self.hidden_groups);
            arguments.biases = routed.biases.into_array();
            arguments.scaling = routed.scaling;
            arguments.choices = routed.choices;
            arguments.slots = routed.slots;
            arguments.per_token = routed.per_token as u32;
        }
        if let Some(dense) = call.dense {
            arguments.networks[1] = network(dense, self.ups, self.dense_groups);
        }
        arguments
    }

    /// Groups the choices by expert, runs them, and adds up each token's outputs with that of any dense network.
    fn run_grouped(
        &self,
        queue: &mut Queue,
        input: MultiplyArguments,
        routed: &RoutedCall,
        call: &NetworkCall,
    ) {
        let [tasks, row_tokens, choice_rows, outputs] =
            [self.tasks, self.row_tokens, self.choice_rows, self.outputs].map(|offset| queue.address(offset));
        let choices = call.tokens * routed.per_token;
        let most_tasks = routed.listed * call.tokens.div_ceil(TILE_TOKENS);
        let rows = TiledRows {
            tasks: task_count(choices, routed.listed).min(most_tasks),
            count: choices,
            choice_rows,
            choices: routed.choices,
            scaling: routed.scaling,
        };
        let grouping = GroupArguments {
            choices: routed.choices,
            slots: routed.slots,
            tasks,
            row_tokens,
            choice_rows,
            choice_count: choices as u32,
            per_token: routed.per_token as u32,
            experts: routed.experts as u32,
            task_count: rows.tasks as u32,
        };
        queue.launch(GROUP_CHOICES, [1; 3], 0, &grouping);
        if rows.tasks > 0 {
            let input = MultiplyArguments { tasks, slots: routed.slots, input_rows: row_tokens, ..input };
            self.run_tiled(queue, input, rows, (routed.weights, routed.biases), outputs);
        }

        let width = routed.weights.shapes.down.rows;
        let arguments = CombineArguments {
            choices: routed.choices,
            choice_rows,
            rows: outputs,
            gates: call.dense_gates,
            output: call.output,
            fused_add: call.fused_add,
            width: width as u32,
            per_token: routed.per_token as u32,
            accumulates: (call.accumulates || call.dense.is_some()).into(),
            unused: 0,
        };
        queue.launch(COMBINE, [call.tokens, width.div_ceil(COMBINE.threads), 1], 0, &arguments);
    }

    /// Runs rows through a network. The fused addition of `input` is for the last multiplication.
    fn run_tiled(
        &self,
        queue: &mut Queue,
        input: MultiplyArguments,
        rows: TiledRows,
        (weights, biases): (Weights, Gated<Address>),
        output: Address,
    ) {
        let [gates, ups] = [self.gates, self.ups].map(|offset| queue.address(offset));
        let outputs = Gated { gate: gates, up: ups, down: output };
        let products = (weights.matrices().zip(biases).zip(outputs))
            .map(|((matrix, bias), output)| Product { bias, ..Product::new(matrix, output) });
        let first = MultiplyArguments { fused_add: FusedAdd::default(), ..input };
        let is_gated = !weights.shapes.is_ungated();
        let first_products = if is_gated { &[products.gate, products.up][..] } else { &[products.gate] };
        queue.multiply(first, first_products, rows.tasks, self.splits);

        let down = weights.shapes.down;
        let groups = if down.kind.is_quantized() { queue.address(self.hidden_groups) } else { 0 };
        let activation = ActivateRowsArguments {
            choice_rows: rows.choice_rows,
            choices: rows.choices,
            scaling: rows.scaling,
            gates,
            ups: if is_gated { ups } else { 0 },
            activation: weights.activation.into(),
            groups,
            width: down.width as u32,
            unused: 0,
        };
        queue.launch(ACTIVATE_ROWS, [rows.count, 1, 1], 0, &activation);
        let last = MultiplyArguments { input_rows: 0, values: gates, groups, first_matrix: 2, ..input };
        queue.multiply(last, &[products.down], rows.tasks, self.splits);
    }
}

/// The rows that go through a tiled network: tokens, or with `choice_rows`, choices.
#[derive(Clone, Copy, Default)]
struct TiledRows {
    tasks: usize,
    count: usize,
    choice_rows: Address,
    choices: Address,
    scaling: ExpertScaling,
}
