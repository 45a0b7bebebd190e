//! The twin of `streams.cuh`: hyper-connections.

use super::{Address, Module, Norm};

pub(super) const MODULE: Module = Module {
    name: "streams",
    types: super::TypeUse::None,
    layouts: &[super::LAYOUTS, LAYOUTS],
    kernels: NAMES,
};

structs! {
    SinkhornArguments {
        rows: Address, biases: Address, scales: [f32; 3], epsilon: f32, streams: u32, width: u32,
        iterations: u32, unused: u32
    }
    WeighArguments { streams: Address, weights: Address, norm: Norm, count: u32, all_streams: u32 }
    StreamArguments {
        streams: Address, single: Address, weights: Address, count: u32, width: u32, weight_stride: u32,
        has_matrix: u32
    }
}

kernels! {
    in Streams;
    SINKHORN = c"sinkhorn", 32 threads, SinkhornArguments;
    WEIGH_STREAMS = c"weigh_streams", 256 threads, WeighArguments;
    GATHER_STREAMS = c"gather_streams", 256 threads, StreamArguments;
    SCATTER_STREAMS = c"scatter_streams", 256 threads, StreamArguments;
}
