//! The twin of `rope.cuh`: how heads are normalized and rotated.

use super::{Address, Norm};

structs! {
    RopeHeads { source: Address, values: Address, norm: Norm, count: u32, width: u32, offset: u32, source_stride: u32 }
    Rotation { angles: Address, pairs: u32, adjacent: u32 }
}
