//! The launches that multiply matrices with a few tokens.

use preheat_quant::TensorType;

use super::kernels::*;
use super::queue::Queue;

const SMALLEST_TEAM_BITS: u32 = 2;
const LARGEST_TEAM_BITS: u32 = PROJECT_ONE.threads.ilog2();
/// Teams grow until there are so many tiles for each multiprocessor.
const TILES_PER_MULTIPROCESSOR: usize = 2;
/// The floats that a thread takes at once. Of a quantized type it takes a group.
const UNIT_FLOATS: usize = 8;

fn units_of(matrix: &Matrix) -> usize {
    let floats = [TensorType::F32, TensorType::F16, TensorType::BF16].map(|kind| kind as u32);
    (matrix.width as usize).div_ceil(if floats.contains(&matrix.kind) { UNIT_FLOATS } else { GROUP })
}

impl Queue {
    /// Whether every block runs the prologue for itself. Otherwise `prepare` has to come first.
    pub fn fuses(&self, prologue: &InputPrologue, tokens: usize) -> bool {
        tokens == 1 && prologue.shared_bytes() <= self.card.facts.shared_bytes
    }

    /// Chooses the size of teams for matrices with these rows, each of `units`. Returns its bits, and the blocks of
    /// each head, of which no more are launched than can be resident at once.
    fn divide<A: Copy>(
        &self,
        (kernel, shared_bytes): (Kernel<A>, usize),
        rows: impl Iterator<Item = u32> + Clone,
        units: usize,
        heads: usize,
    ) -> (u32, usize) {
        let tiles = |bits: u32| -> usize {
            rows.clone().map(|rows| (rows as usize).div_ceil(2 * (kernel.threads >> bits))).sum()
        };
        let mut bits = units.next_power_of_two().ilog2().clamp(SMALLEST_TEAM_BITS, WARP.ilog2());
        while tiles(bits) * heads < TILES_PER_MULTIPROCESSOR * self.multiprocessors()
            && bits < LARGEST_TEAM_BITS
            && units > 1 << bits
        {
            bits += 1;
        }
        let resident = self.card.blocks_per_multiprocessor(kernel, shared_bytes) * self.multiprocessors();
        (bits, tiles(bits).min(resident.div_ceil(heads)))
    }

    /// Multiplies matrices with a few tokens, each of which has a row for each of `heads`.
    pub fn project(&mut self, mut arguments: ProjectArguments, heads: usize) {
        let matrices = arguments.products[..arguments.count as usize].iter().map(|product| product.matrix);
        let is_fused = self.fuses(&arguments.prologue, arguments.tokens as usize);
        let (kernel, shared_bytes) =
            if is_fused { (PROJECT_ONE, arguments.prologue.shared_bytes()) } else { (PROJECT_FEW, 0) };
        let kernel = self.card.for_types(kernel, matrices.clone().map(|matrix| matrix.kind));
        let largest = matrices.clone().max_by_key(|matrix| matrix.rows).expect("a projection has a matrix");
        let rows = matrices.map(|matrix| matrix.rows);
        let (team_bits, blocks) = self.divide((kernel, shared_bytes), rows, units_of(&largest), heads);
        arguments.team_bits = team_bits;
        self.launch(kernel, [blocks, heads, 1], shared_bytes, &arguments);
        if !is_fused && arguments.route.choices != 0 {
            self.launch(ROUTE, [1; 3], 0, &arguments.route);
        }
    }

    /// Runs the chosen experts, a dense network, or both, on a few tokens.
    pub fn network(&mut self, mut arguments: NetworkArguments) {
        let [routed, dense] = arguments.networks;
        let choices = (arguments.tokens * arguments.per_token) as usize;
        let is_fused = self.fuses(&arguments.prologue, arguments.tokens as usize);
        let (activate, shared_bytes) =
            if is_fused { (ACTIVATE_ONE, arguments.prologue.shared_bytes()) } else { (ACTIVATE_FEW, 0) };
        let down = if arguments.tokens == 1 { PROJECT_DOWN_ONE } else { PROJECT_DOWN_FEW };
        let networks = choices + usize::from(dense.gate.rows > 0);
        if networks > 0 {
            let kinds = [routed.gate, routed.up, dense.gate, dense.up].map(|matrix| matrix.kind);
            let groups = (routed.gate.rows.max(dense.gate.rows) as usize).div_ceil(GROUP);
            self.launch(
                self.card.for_types(activate, kinds),
                [groups, networks, 1],
                shared_bytes,
                &arguments,
            );
        }

        let down = self.card.for_types(down, [routed.down.kind, dense.down.kind]);
        let units = (arguments.per_token as usize * units_of(&routed.down)).max(units_of(&dense.down));
        let rows = std::iter::once(routed.down.rows.max(dense.down.rows));
        let (team_bits, blocks) = self.divide((down, 0), rows, units, 1);
        arguments.team_bits = team_bits;
        self.launch(down, [blocks, 1, 1], 0, &arguments);
    }
}
