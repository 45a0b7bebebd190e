//! The operations that layers are written over, and the devices that run them.
//!
//! A layer holds only typed [handles]. It describes its work as [`Op`]s, which say nothing of positions or
//! sequences. A device learns those from the [`Batch`], so one list of operations serves every batch of a shape.
//!
//! Operations run in order and cannot fail. A device reports a failure at the next call that exchanges data with
//! the host.

mod batch;
mod cache;
pub mod cpu;
mod devices;
mod experts;
pub mod gpu;
mod handles;
mod logits;
mod ops;
mod routing;
mod scratch;
mod sequence;
mod short_pass;
mod unit_format;

use bytemuck::Pod;

pub use batch::{Batch, Run};
pub use cache::{AttentionShape, CacheUnit, DeltaShape, EntryShape, Exchange, PAGE, PagedCache, Paging};
pub use devices::{BreakEven, Device, Devices};
pub use experts::{ExpertBatch, ExpertShape, ExpertVectors, ExpertWork, MAX_WAVE, Stage};
pub use handles::{Cache, Columns, Gated, Matrix, MatrixShape, Norm, Projection, Region, Rows, Vector};
pub use logits::{Candidate, Detail, Logits, TOP_LOGITS, TopLogits};
pub use ops::{Emit, FeedForward, MAX_STREAMS, Op, Project, Rope, RopeHeads, Sinkhorn};
pub use preheat_cpu::{Activation, ActivationKind, Binary, RopePairing, Unary, Window};
pub use routing::{DeviceChoice, Routing, RoutingRule, Scoring, Site};
pub use scratch::Buffer;
pub use sequence::{
    Attention, BidirectionalAttention, Checkpoint, Compress, DeltaNet, ExpandedAttention, History,
    IndexerTopK, PoolInput, Pooling, SequenceOp, Shift, SparseAttention, SparsePattern,
};
pub use short_pass::PassKey;
pub use unit_format::UnitFormat;

use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;

/// Work that a device will be given, from which it sizes its own scratch memory.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Projection {
        matrix: MatrixShape,
        tokens: usize,
    },
    /// A dense feed-forward network, or the experts of a layer.
    FeedForward {
        matrices: Gated<MatrixShape>,
        tokens: usize,
    },
    Attention {
        shape: AttentionShape,
        tokens: usize,
    },
    SparseAttention {
        shape: AttentionShape,
        tokens: usize,
    },
    /// Only the CPU has it. `matrices` are those of [`ExpandedAttention`].
    ExpandedAttention {
        shape: AttentionShape,
        matrices: [MatrixShape; 2],
        tokens: usize,
    },
    BidirectionalAttention {
        shape: AttentionShape,
        tokens: usize,
    },
    DeltaNet(DeltaShape),
    /// A copy of so many 32-bit values to or from the host. A card without this need has no work.
    Transfer {
        words: usize,
    },
}

/// A device. It is first told what it will hold and do, and then [committed](Self::commit). After that it never
/// allocates.
pub trait Backend: Send {
    /// Declares a matrix whose bytes are in the model's file.
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix;
    /// Declares a matrix that was computed at load. When a plan is only priced, `bytes` is empty.
    fn derived_matrix(&mut self, ledger: &mut Ledger, shape: MatrixShape, bytes: Vec<u8>) -> Matrix;
    /// Declares norm weights or a bias. When a plan is only priced, `values` is empty.
    fn vector(&mut self, ledger: &mut Ledger, length: usize, values: Vec<f32>) -> Vector;
    /// Makes the region's scratch buffer large enough to hold it.
    fn scratch(&mut self, region: Region);
    fn cache(&mut self, ledger: &mut Ledger, unit: CacheUnit, units: usize) -> Result<Cache>;
    fn reserve(&mut self, need: Need);
    fn commit(&mut self, ledger: &mut Ledger) -> Result<()>;

    /// Runs `ops` in order, on the sequences of `batch`.
    fn run(&mut self, ops: &[Op], batch: &Batch);

    /// Lets the host fill a region. [`HostAccess`] has the typed form of this and of the next method.
    fn write_region(&mut self, region: Region, fill: &mut dyn FnMut(&mut [u32]) -> Result<()>) -> Result<()>;
    /// Waits for all earlier operations, and returns a region's values.
    fn read_region(&mut self, region: Region) -> Result<&[u32]>;
    /// Saves or restores whole units of a cache from unit `first` on, after all earlier operations.
    fn exchange(&mut self, cache: Cache, first: usize, bytes: Exchange) -> Result<()>;
}

/// How the host writes and reads typed rows on any device.
pub trait HostAccess: Backend {
    fn write<T: Pod>(&mut self, rows: Rows<T>, mut fill: impl FnMut(&mut [T]) -> Result<()>) -> Result<()> {
        self.write_region(rows.region(), &mut |words| fill(bytemuck::cast_slice_mut(words)))
    }

    fn set<T: Pod>(&mut self, rows: Rows<T>, values: &[T]) -> Result<()> {
        self.write(rows, |cells| {
            cells.copy_from_slice(values);
            Ok(())
        })
    }

    fn clear(&mut self, rows: Rows) -> Result<()> {
        self.write(rows, |cells| {
            cells.fill(0.0);
            Ok(())
        })
    }

    fn read<T: Pod>(&mut self, rows: Rows<T>) -> Result<&[T]> {
        self.read_region(rows.region()).map(bytemuck::cast_slice)
    }
}

impl<B: Backend + ?Sized> HostAccess for B {}

/// A device runs an emitted operation at once. A [`SequenceOp`] needs a batch, and so goes through [`Backend::run`].
impl<B: Backend + ?Sized> Emit for B {
    fn emit(&mut self, op: Op) {
        assert!(!matches!(op, Op::Sequence(_)), "this operation needs a batch");
        self.run(&[op], &Batch::default());
    }
}
