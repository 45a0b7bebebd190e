//! The host's view of `kernels/`: each kernel's name and block, and the structs that they take. The fields are
//! described there.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::backend::MatrixShape;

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
    Choice { index: u32, weight: f32 }
    Matrix { offset: u64, kind: u32, width: u32, rows: u32, row_bytes: u32 }
    Staging { input: Address, norm: Norm, normed: Address, floats: u32, groups: u32 }
    Product { matrix: Matrix, bias: Address, output: Address, scale: f32, unused: u32 }
    Task { offset: u64, first_row: u32, count: u32 }
    Tasks { list: Address, tokens: u32, unused: u32 }
    Cache { codes: Address, scales: Address, width: u32, padded_width: u32, capacity: u32, interleaved: u32 }
    Heads { values: Address, norm: Norm, count: u32, unused: u32 }

    RouteArguments { scores: Address, choices: Address, experts: u32, top_k: u32, scale: f32, unused: u32 }
    ProjectArguments {
        slab: Address, staging: Staging, products: [Product; MAX_PRODUCTS], onward: Onward,
        route: RouteArguments, finished: Address, count: u32, unused: u32
    }
    NetworkArguments {
        slab: Address, staging: Staging, gate: Matrix, up: Matrix, down: Matrix, choices: Address,
        slots: Address, hidden: Address, hidden_groups: Address, output: Address, onward: Onward,
        per_token: u32, unused: u32
    }
    PrepareArguments { tasks: Tasks, values: Address, ups: Address, groups: Address, width: u32, unused: u32 }
    MultiplyArguments {
        slab: Address, matrix: Matrix, tasks: Tasks, picks: Address, values: Address, groups: Address,
        bias: Address, output: Address, scale: f32, unused: u32
    }
    NormArguments { input: Address, output: Address, norm: Norm }
    AddArguments { sums: Address, values: Address, onward: Onward, length: u64, scale: f32, parts: u32 }
    CombineArguments { choices: Address, rows: Address, output: Address, width: u32, per_token: u32 }
    RotateArguments {
        heads: [Heads; 2], angles: Address, head_width: u32, pairs: u32, adjacent: u32, unused: u32
    }
    AttendArguments {
        queries: Address, keys: Address, values: Address, output: Address, key_cache: Cache,
        value_cache: Cache, partials: Address, heads: u32, kv_heads: u32, length: u32, unused: u32,
        new_tokens: u32, tokens: u32, segments: u32, segment_positions: u32, scale: f32, appends: u32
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
}
