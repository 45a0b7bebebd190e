//! The host's view of `kernels/gpu/`: each kernel's name and block size, and the structs that the kernels take. The
//! fields are described there.
//!
//! The kernels are compiled in *modules*, each by itself. A module has one source file there, and one file here.

use std::ffi::CStr;
use std::marker::PhantomData;

use crate::backend;
use crate::backend::gpu::driver::Address;

pub const WARP: usize = 32;
/// So many activations share a scale when they are quantized to 8 bits.
pub const GROUP: usize = 32;
/// The size of such a group.
pub const GROUP_BYTES: usize = 48;
/// What a launch may ask for, beside the kernel's own shared memory and within any card's 48 KiB.
pub const MAX_SHARED_BYTES: usize = 43 * 1024;
/// Matrices and slots start at multiples of this.
pub const ALIGNMENT: u64 = 256;
/// The words at the start of a slab in which kernels count their blocks. They are zero between launches.
pub const COUNTERS: usize = 1024;

/// A struct that the host passes to kernels.
pub struct Layout {
    pub name: &'static str,
    pub bytes: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    /// As the source writes it.
    pub rust_type: &'static str,
    pub offset: usize,
    pub bytes: usize,
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type),+
            }
        )+

        /// The kernels do not compile unless their structs have these layouts.
        pub(super) const LAYOUTS: &[$crate::backend::gpu::compute::kernels::Layout] = &[$($crate::backend::gpu::compute::kernels::Layout {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$($crate::backend::gpu::compute::kernels::Field {
                name: stringify!($field),
                rust_type: stringify!($type),
                offset: std::mem::offset_of!($name, $field),
                bytes: size_of::<$type>(),
            }),+],
        }),+];
    };
}

/// How a module's code depends on the tensor types of the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TypeUse {
    None,
    All,
    /// It is also compiled for each of the main types by itself, so that no other type sets its registers.
    AllAndEachMain,
}

/// Kernels that are compiled together.
pub struct Module {
    /// Its file in `kernels/gpu/cpp` and in `kernels/gpu/vulkan`, without the extension.
    pub name: &'static str,
    pub types: TypeUse,
    /// The structs that it shares with the host.
    pub layouts: &'static [&'static [Layout]],
    pub kernels: &'static [&'static CStr],
}

/// A kernel that takes `A`.
#[derive(Clone, Copy)]
pub struct Kernel<A> {
    pub module: ModuleId,
    /// An index into its module's kernels.
    pub index: usize,
    /// An index into the variants of its module. The first takes every type.
    pub variant: usize,
    pub threads: usize,
    arguments: PhantomData<A>,
}

macro_rules! kernels {
    (in $module:ident; $($constant:ident = $name:literal, $threads:literal threads, $arguments:ty;)+) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Index { $($constant),+ }

        const NAMES: &[&std::ffi::CStr] = &[$($name),+];
        $(
            pub const $constant: super::Kernel<$arguments> = super::Kernel {
                module: super::ModuleId::$module,
                index: Index::$constant as usize,
                variant: 0,
                threads: $threads,
                arguments: std::marker::PhantomData,
            };
        )+
    };
}

macro_rules! modules {
    ($($id:ident in $file:ident,)+) => {
        /// An index into [`MODULES`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ModuleId { $($id),+ }

        pub const MODULES: &[Module] = &[$($file::MODULE),+];
        $(pub use $file::*;)+
    };
}

mod attention;
mod cache;
mod delta;
mod formats;
mod grouping;
mod history;
mod indexer;
mod mailbox;
mod matvec;
mod prologue;
mod rope;
mod route;
mod rows;
mod streams;
mod tiled;
mod top_logits;

pub use cache::*;
pub use formats::*;
pub use history::*;
pub use prologue::*;
pub use rope::*;
pub use route::*;

modules! {
    Attention in attention,
    Delta in delta,
    Grouping in grouping,
    Indexer in indexer,
    Mailbox in mailbox,
    Matvec in matvec,
    Rows in rows,
    Streams in streams,
    Tiled in tiled,
    TopLogits in top_logits,
}

structs! {
    Norm { weights: Address, epsilon: f32, length: u32 }
    FusedAdd { sums: Address, scale: f32, unused: u32 }
    Activation {
        kind: u32, slope: f32, cubic: f32, gate_limit: f32, up_limit: f32, up_offset: f32, scales: [f32; 3], unused: u32
    }
    ExpertScaling { scales: Address, weighs_input: u32, unused: u32 }
    Choice { expert: u32, weight: f32 }
    RunPlace { sequence: u32, position: u32, first_row: u32, tokens: u32, may_roll_back: u32, lists_pages: u32 }
    BatchView { runs: Address, count: u32, unused: u32 }
}

impl From<backend::Activation> for Activation {
    fn from(activation: backend::Activation) -> Self {
        let backend::Activation { kind, slope, cubic, gate_limit, up_limit, up_offset, scales } = activation;
        Self { kind: kind as u32, slope, cubic, gate_limit, up_limit, up_offset, scales, unused: 0 }
    }
}
