//! The host's view of `kernels/gpu/`: each kernel's name and block size, and the structs that the kernels take. The
//! fields are described there.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::backend::gpu::driver::Address;
use crate::backend::{self, MatrixShape};

pub const WARP: usize = 32;
/// So many activations share a scale when they are quantized to 8 bits.
pub const GROUP: usize = 32;
/// The size of such a group.
pub const GROUP_BYTES: usize = 48;
pub const MAX_PRODUCTS: usize = 4;
pub const MAX_ROUTED_EXPERTS: usize = 1024;
pub const TILE_ROWS: usize = 128;
pub const TILE_TOKENS: usize = 64;
/// What a launch may ask for, beside the kernel's own shared memory and within any card's 48 KiB.
pub const MAX_SHARED_BYTES: usize = 43 * 1024;
/// Matrices and slots start at multiples of this.
pub const ALIGNMENT: u64 = 256;
/// The index of a [`Choice`] whose expert another device has run.
pub const ELSEWHERE: u32 = u32::MAX;

/// A struct that the host passes to kernels.
pub struct Layout {
    pub name: &'static str,
    pub bytes: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub rust_type: &'static str,
    pub offset: usize,
    pub bytes: usize,
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type),+
            }
        )+

        /// The kernels do not compile unless their structs have these layouts.
        pub const LAYOUTS: &[Layout] = &[$(Layout {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$(Field {
                name: stringify!($field),
                rust_type: stringify!($type),
                offset: std::mem::offset_of!($name, $field),
                bytes: size_of::<$type>(),
            }),+],
        }),+];
    };
}

structs! {
    Norm { weights: Address, epsilon: f32, length: u32 }
    FusedAdd { sums: Address, scale: f32, unused: u32 }
    Activation { slope: f32, cubic: f32, limit: f32, up_offset: f32 }
    Choice { index: u32, weight: f32 }
    Matrix { offset: u64, kind: u32, width: u32, rows: u32, row_bytes: u32 }
    InputPrologue { input: Address, norm: Norm, normed: Address, floats: u32, groups: u32 }
    Product { matrix: Matrix, bias: Address, output: Address, scale: f32, stride: u32 }
    Task { offset: u64, first_row: u32, count: u16, expert: u16 }
    Tasks { list: Address, tokens: u32, unused: u32 }
    Pages { start: Address, list: Address, page_bytes: u32, count: u32 }
    Cache { codes: u64, scales: u64, width: u32, padded_width: u32, stored_width: u32, interleaved: u32 }
    Entries { pages: Pages, per_page: u32, entry_bytes: u32 }
    SparsePattern { window: u32, block_size: u32, top_k: u32, block_entries: u32 }
    RopeHeads { values: Address, norm: Norm, count: u32, width: u32, offset: u32, unused: u32 }

    RouteArguments {
        scores: Address, choices: Address, bias: Address, factors: Address, hashed: Address, experts: u32,
        top_k: u32, groups: u32, groups_used: u32, scale: f32, scoring: u32, normalizes: u32, unused: u32
    }
    ProjectArguments {
        slab: Address, prologue: InputPrologue, products: [Product; MAX_PRODUCTS], fused_add: FusedAdd,
        route: RouteArguments, finished: Address, count: u32, heads: u32
    }
    NetworkArguments {
        slab: Address, prologue: InputPrologue, gate: Matrix, up: Matrix, down: Matrix, activation: Activation,
        biases: [Address; 3], choices: Address, slots: Address, hidden: Address, hidden_groups: Address,
        output: Address, fused_add: FusedAdd, per_token: u32, unused: u32
    }
    PrepareArguments {
        tasks: Tasks, values: Address, ups: Address, activation: Activation, groups: Address, width: u32,
        unused: u32
    }
    MultiplyArguments {
        slab: Address, matrix: Matrix, tasks: Tasks, input_rows: Address, values: Address, groups: Address,
        bias: Address, output: Address, scale: f32, stride: u32
    }
    NormArguments { input: Address, output: Address, norm: Norm }
    LayerNormArguments { values: Address, norm: Norm, biases: Address }
    AddArguments { sums: Address, values: Address, fused_add: FusedAdd, length: u64, scale: f32, parts: u32 }
    CombineArguments { choices: Address, rows: Address, output: Address, width: u32, per_token: u32 }
    ElementwiseArguments {
        from: Address, to: Address, from_stride: u32, from_step: u32, to_stride: u32, rows: u32, width: u32,
        function: u32, constant: f32, unused: u32
    }
    RopeArguments { heads: [RopeHeads; 2], angles: Address, pairs: u32, adjacent: u32 }
    AttendArguments {
        queries: Address, keys: Address, values: Address, sinks: Address, output: Address, pages: Pages,
        key_cache: Cache, value_cache: Cache, local: Entries, blocks: Entries, pattern: SparsePattern, selected: Address,
        partials: Address, heads: u32, kv_heads: u32, length: u32, window: u32, start: u32, unused: u32,
        new_tokens: u32, tokens: u32, segments: u32, segment_positions: u32, scale: f32, appends: u32
    }
    PoolArguments {
        values: Address, gates: Address, biases: Address, output: Address, stride: u32, width: u32, block_size: u32,
        lead: u32
    }
    TopKArguments {
        keys: Entries, key_cache: Cache, pattern: SparsePattern, queries: Address, weights: Address, scores: Address,
        selected: Address, heads: u32, position: u32, score_stride: u32, unused: u32
    }
    SinkhornArguments {
        rows: Address, biases: Address, scales: [f32; 3], epsilon: f32, streams: u32, width: u32,
        iterations: u32, unused: u32
    }
    StreamArguments {
        streams: Address, single: Address, weights: Address, count: u32, width: u32, weight_stride: u32,
        has_matrix: u32
    }
    DeltaArguments {
        inputs: Address, alphas: Address, betas: Address, convolved: Address, output: Address,
        weights: Address, rates: Address, dt_biases: Address, history: Address, matrices: Address,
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

impl From<backend::SparsePattern> for SparsePattern {
    fn from(
        backend::SparsePattern { window, block_size, top_k, block_entries }: backend::SparsePattern,
    ) -> Self {
        let [block_size, top_k] = [block_size, top_k].map(|count| count.min(NO_WINDOW as usize) as u32);
        Self { window: window.unwrap_or(0) as u32, block_size, top_k, block_entries: block_entries as u32 }
    }
}

/// The `function` and the `constant` of [`ElementwiseArguments`]. The functions are numbered on from those
/// of [`backend::Binary`].
pub fn elementwise_function(unary: backend::Unary) -> (u32, f32) {
    use backend::Unary;
    match unary {
        Unary::Scale(scale) => (backend::Binary::Multiply as u32, scale),
        Unary::SoftCap(cap) => (4, cap),
        Unary::Sigmoid(factor) => (5, factor),
        Unary::Silu => (6, 0.0),
        Unary::Softplus => (7, 0.0),
        Unary::Exp => (8, 0.0),
        Unary::SignedRoot => (9, Unary::MIN_ROOT),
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
            hashed: 0,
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
    /// A product with no scale and no bias, into rows of its own width.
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

impl InputPrologue {
    pub fn shared_bytes(&self) -> usize {
        let floats = if self.floats == 0 { 0 } else { self.norm.length as usize };
        self.groups as usize * GROUP_BYTES + floats * size_of::<f32>()
    }
}

/// A kernel that takes `A`.
#[derive(Clone, Copy)]
pub struct Kernel<A> {
    /// An index into [`NAMES`].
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
    ROPE = c"rope", 256 threads, RopeArguments;
    APPEND = c"append", 128 threads, AttendArguments;
    ATTEND_8 = c"attend_8", 128 threads, AttendArguments;
    ATTEND_16 = c"attend_16", 128 threads, AttendArguments;
    MERGE = c"merge", 128 threads, AttendArguments;
    ELEMENTWISE = c"elementwise", 256 threads, ElementwiseArguments;
    CONVOLVE = c"convolve", 128 threads, DeltaArguments;
    DELTA_NET = c"delta_net", 128 threads, DeltaArguments;
    LAYER_NORM = c"layer_norm", 256 threads, LayerNormArguments;
    APPEND_ENTRIES = c"append_entries", 128 threads, AttendArguments;
    ATTEND_SPARSE = c"attend_sparse", 128 threads, AttendArguments;
    POOL = c"pool", 256 threads, PoolArguments;
    SCORE_BLOCKS = c"score_blocks", 256 threads, TopKArguments;
    TOP_K_BLOCKS = c"top_k_blocks", 256 threads, TopKArguments;
    SINKHORN = c"sinkhorn", 32 threads, SinkhornArguments;
    GATHER_STREAMS = c"gather_streams", 256 threads, StreamArguments;
    SCATTER_STREAMS = c"scatter_streams", 256 threads, StreamArguments;
}
