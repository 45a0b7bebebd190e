//! The host's view of `kernels/`: each kernel's name and block, and the structs that they take. The fields are
//! described there.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::backend::gpu::driver::Address;
use crate::backend::{self, MatrixShape};

pub const WARP: usize = 32;
/// Activations that share a scale, and the bytes that they take in 8 bits.
pub const GROUP: usize = 32;
pub const GROUP_BYTES: usize = 48;
pub const MAX_PRODUCTS: usize = 4;
pub const MAX_ROUTED_EXPERTS: usize = 1024;
pub const TILE_ROWS: usize = 128;
pub const TILE_TOKENS: usize = 64;
/// What a launch may ask for, beside the kernel's own shared memory and within any card's 48 KiB.
pub const MAX_SHARED_BYTES: usize = 43 * 1024;
/// Matrices and slots start at multiples of this.
pub const ALIGNMENT: u64 = 256;
/// In a [`Choice`] to combine: another device has that expert.
pub const ELSEWHERE: u32 = u32::MAX;

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type),+
            }
        )+

        /// The kernels do not compile unless their structs have these sizes.
        pub const ARGUMENT_SIZES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),+];
    };
}

structs! {
    Norm { weights: Address, epsilon: f32, length: u32 }
    Onward { sums: Address, scale: f32, unused: u32 }
    Activation { slope: f32, cubic: f32, limit: f32, up_offset: f32 }
    Choice { index: u32, weight: f32 }
    Matrix { offset: u64, kind: u32, width: u32, rows: u32, row_bytes: u32 }
    Staging { input: Address, norm: Norm, normed: Address, floats: u32, groups: u32 }
    Product { matrix: Matrix, bias: Address, output: Address, scale: f32, stride: u32 }
    Task { offset: u64, first_row: u32, count: u16, expert: u16 }
    Tasks { list: Address, tokens: u32, unused: u32 }
    Pages { start: Address, list: Address, page_bytes: u32, count: u32 }
    Cache { codes: u64, scales: u64, width: u32, padded_width: u32, stored_width: u32, interleaved: u32 }
    Lines { pages: Pages, per_page: u32, line_bytes: u32 }
    Sight { window: u32, ratio: u32, most: u32, spread: u32 }
    Heads { values: Address, norm: Norm, count: u32, width: u32, offset: u32, unused: u32 }

    RouteArguments {
        scores: Address, choices: Address, bias: Address, factors: Address, given: Address, experts: u32,
        top_k: u32, groups: u32, groups_used: u32, scale: f32, scoring: u32, normalizes: u32, unused: u32
    }
    ProjectArguments {
        slab: Address, staging: Staging, products: [Product; MAX_PRODUCTS], onward: Onward,
        route: RouteArguments, finished: Address, count: u32, heads: u32
    }
    NetworkArguments {
        slab: Address, staging: Staging, gate: Matrix, up: Matrix, down: Matrix, activation: Activation,
        biases: [Address; 3], choices: Address, slots: Address, hidden: Address, hidden_groups: Address,
        output: Address, onward: Onward, per_token: u32, unused: u32
    }
    PrepareArguments {
        tasks: Tasks, values: Address, ups: Address, activation: Activation, groups: Address, width: u32,
        unused: u32
    }
    MultiplyArguments {
        slab: Address, matrix: Matrix, tasks: Tasks, picks: Address, values: Address, groups: Address,
        bias: Address, output: Address, scale: f32, stride: u32
    }
    NormArguments { input: Address, output: Address, norm: Norm }
    LayerNormArguments { values: Address, norm: Norm, biases: Address }
    AddArguments { sums: Address, values: Address, onward: Onward, length: u64, scale: f32, parts: u32 }
    CombineArguments { choices: Address, rows: Address, output: Address, width: u32, per_token: u32 }
    BlendArguments {
        from: Address, to: Address, from_stride: u32, from_step: u32, to_stride: u32, rows: u32, width: u32,
        how: u32, constant: f32, unused: u32
    }
    RotateArguments { heads: [Heads; 2], angles: Address, pairs: u32, adjacent: u32 }
    AttendArguments {
        queries: Address, keys: Address, values: Address, sinks: Address, output: Address, pages: Pages,
        key_cache: Cache, value_cache: Cache, near: Lines, far: Lines, sight: Sight, picks: Address,
        partials: Address, heads: u32, kv_heads: u32, length: u32, window: u32, start: u32, unused: u32,
        new_tokens: u32, tokens: u32, segments: u32, segment_positions: u32, scale: f32, appends: u32
    }
    PoolArguments {
        values: Address, gates: Address, biases: Address, output: Address, stride: u32, width: u32, ratio: u32,
        lead: u32
    }
    PickArguments {
        keys: Lines, key_cache: Cache, sight: Sight, queries: Address, weights: Address, scores: Address,
        picks: Address, heads: u32, position: u32, merit_stride: u32, unused: u32
    }
    BalanceArguments {
        rows: Address, biases: Address, scales: [f32; 3], epsilon: f32, streams: u32, width: u32,
        iterations: u32, unused: u32
    }
    StreamArguments {
        streams: Address, single: Address, weights: Address, count: u32, width: u32, weight_stride: u32,
        has_square: u32
    }
    DeltaArguments {
        inputs: Address, steps: Address, strengths: Address, convolved: Address, output: Address,
        weights: Address, rates: Address, step_biases: Address, history: Address, matrices: Address,
        key_heads: u32, value_heads: u32, key_width: u32, value_width: u32, taps: u32, tokens: u32,
        is_start: u32, epsilon: f32
    }
}

/// A window that no context fills.
pub const NO_WINDOW: u32 = 1 << 30;

impl From<backend::Activation> for Activation {
    fn from(backend::Activation { slope, cubic, limit, up_offset }: backend::Activation) -> Self {
        Self { slope, cubic, limit, up_offset }
    }
}

impl From<backend::SparsePattern> for Sight {
    fn from(
        backend::SparsePattern { window, block_size: ratio, top_k: most, block_entries: spread }: backend::SparsePattern,
    ) -> Self {
        let [ratio, most] = [ratio, most].map(|count| count.min(NO_WINDOW as usize) as u32);
        Self { window: window.unwrap_or(0) as u32, ratio, most, spread: spread as u32 }
    }
}

/// The `how` and the `constant` of [`BlendArguments`]. The former go on from those of [`backend::Binary`].
pub fn blend_of(map: backend::Unary) -> (u32, f32) {
    use backend::Unary;
    match map {
        Unary::Scale(scale) => (backend::Binary::Multiply as u32, scale),
        Unary::SoftCap(cap) => (4, cap),
        Unary::Sigmoid(factor) => (5, factor),
        Unary::Silu => (6, 0.0),
        Unary::Softplus => (7, 0.0),
        Unary::Exp => (8, 0.0),
        Unary::SignedRoot => (9, Unary::LEAST_ROOT),
    }
}

impl RouteArguments {
    pub fn new(
        scores: Address,
        experts: usize,
        rule: backend::RoutingRule<Address>,
        choices: Address,
    ) -> Self {
        Self {
            scores,
            choices,
            bias: rule.bias.unwrap_or(0),
            factors: rule.factors.unwrap_or(0),
            given: 0,
            experts: experts as u32,
            top_k: rule.top_k as u32,
            groups: rule.groups as u32,
            groups_used: rule.groups_used as u32,
            scale: rule.scale,
            scoring: rule.scoring as u32,
            normalizes: rule.normalize.into(),
            unused: 0,
        }
    }
}

impl Product {
    /// With no scale and no bias, into rows of its own width.
    pub fn new(matrix: Matrix, output: Address) -> Self {
        Self { matrix, bias: 0, output, scale: 1.0, stride: matrix.rows }
    }
}

impl Matrix {
    pub fn new(MatrixShape { kind, width, rows }: MatrixShape, offset: u64) -> Self {
        Self {
            offset,
            kind: kind as u32,
            width: width as u32,
            rows: rows as u32,
            row_bytes: kind.bytes_for(width) as u32,
        }
    }
}

impl Staging {
    pub fn shared_bytes(&self) -> usize {
        let floats = if self.floats == 0 { 0 } else { self.norm.length as usize };
        self.groups as usize * GROUP_BYTES + floats * size_of::<f32>()
    }
}

/// A kernel that takes `A`.
#[derive(Clone, Copy)]
pub struct Kernel<A> {
    /// Into [`NAMES`].
    pub index: usize,
    pub threads: usize,
    arguments: std::marker::PhantomData<A>,
}

macro_rules! kernels {
    ($($constant:ident = $name:literal, $threads:literal threads, $arguments:ty;)+) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Index { $($constant),+ }

        pub const NAMES: &[&CStr] = &[$($name),+];
        $(
            pub const $constant: Kernel<$arguments> =
                Kernel { index: Index::$constant as usize, threads: $threads, arguments: std::marker::PhantomData };
        )+
    };
}

kernels! {
    PROJECT = c"project", 256 threads, ProjectArguments;
    ACTIVATE = c"activate", 512 threads, NetworkArguments;
    PROJECT_DOWN = c"project_down", 128 threads, NetworkArguments;
    ROUTE = c"route", 32 threads, RouteArguments;
    PREPARE = c"prepare", 128 threads, PrepareArguments;
    MULTIPLY_TENSOR = c"multiply_tensor", 256 threads, MultiplyArguments;
    MULTIPLY_PLAIN = c"multiply_plain", 256 threads, MultiplyArguments;
    RMS_NORM = c"rms_norm", 256 threads, NormArguments;
    ADD = c"add", 256 threads, AddArguments;
    COMBINE = c"combine", 256 threads, CombineArguments;
    ROTATE = c"rotate", 256 threads, RotateArguments;
    APPEND = c"append", 128 threads, AttendArguments;
    ATTEND_8 = c"attend_8", 128 threads, AttendArguments;
    ATTEND_16 = c"attend_16", 128 threads, AttendArguments;
    MERGE = c"merge", 128 threads, AttendArguments;
    BLEND = c"blend", 256 threads, BlendArguments;
    CONVOLVE = c"convolve", 128 threads, DeltaArguments;
    RECUR = c"recur", 128 threads, DeltaArguments;
    LAYER_NORM = c"layer_norm", 256 threads, LayerNormArguments;
    APPEND_LINES = c"append_lines", 128 threads, AttendArguments;
    ATTEND_PICKED = c"attend_picked", 128 threads, AttendArguments;
    POOL = c"pool", 256 threads, PoolArguments;
    SCORE_BLOCKS = c"score_blocks", 256 threads, PickArguments;
    PICK_BLOCKS = c"pick_blocks", 256 threads, PickArguments;
    BALANCE = c"balance", 32 threads, BalanceArguments;
    GATHER_STREAMS = c"gather_streams", 256 threads, StreamArguments;
    SCATTER_STREAMS = c"scatter_streams", 256 threads, StreamArguments;
}
