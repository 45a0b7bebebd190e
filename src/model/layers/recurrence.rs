//! What the delta nets and Mamba-2 have in common: the convolution, the recurrent state and its checkpoint.

use super::Graph;
use crate::backend::{Buffer, Checkpoint, DeltaNet, DeltaShape, Emit, Need, Op, Rows, SequenceOp, Vector};
use crate::error::Result;
use crate::model::caches::{CacheId, CacheKind};
use crate::model::{Caches, Loader};

/// [`DeltaNet`] describes the fields that it shares with this.
pub struct Recurrence {
    pub shape: DeltaShape,
    conv_weights: Vector,
    pub decay_weights: Option<[Vector; 2]>,
    pub mamba_weights: Option<[Vector; 2]>,
    pub is_grouped: bool,
    pub epsilon: f32,
    /// The layer fills these three.
    pub inputs: Rows,
    pub alphas: Rows,
    pub betas: Rows,
    convolved: Rows,
    output: Rows,
    state: CacheId,
    /// The checkpoint's state and inputs, if the model speculates.
    checkpoint: Option<[CacheId; 2]>,
}

impl Recurrence {
    pub fn read_taps(loader: &Loader) -> Result<usize> {
        let taps = loader.keys.size("ssm.conv_kernel", None)?;
        if taps > DeltaShape::MAX_TAPS {
            let why = format_args!("is above the limit of {}", DeltaShape::MAX_TAPS);
            return loader.keys.refuse("ssm.conv_kernel", why);
        }
        Ok(taps)
    }

    /// The shape that the `ssm` keys give.
    pub fn read_shape(loader: &Loader) -> Result<DeltaShape> {
        let size = |name: &str| loader.keys.size(&format!("ssm.{name}"), None);
        let key_heads = size("group_count")?;
        let value_heads = size("time_step_rank")?;
        let inner = size("inner_size")?;
        let key_width = size("state_size")?;
        let taps = Self::read_taps(loader)?;
        if inner % value_heads != 0 || value_heads % key_heads != 0 {
            let why = "must divide ssm.inner_size, and be a multiple of ssm.group_count";
            return loader.keys.refuse("ssm.time_step_rank", why);
        }
        Ok(DeltaShape { key_heads, value_heads, key_width, value_width: inner / value_heads, taps })
    }

    /// A delta net's recurrence. `conv_weights` are as in the file, with each channel's taps together.
    pub fn new(
        loader: &mut Loader,
        shape: DeltaShape,
        conv_weights: &[f32],
        alpha_width: usize,
    ) -> Result<Self> {
        Self::with_widths(loader, shape, conv_weights, [alpha_width, shape.value_heads])
    }

    /// The same with any number of alphas and of betas for each token.
    pub fn with_widths(
        loader: &mut Loader,
        shape: DeltaShape,
        conv_weights: &[f32],
        [alpha_width, beta_width]: [usize; 2],
    ) -> Result<Self> {
        let by_tap =
            (0..shape.taps).flat_map(|tap| conv_weights.iter().skip(tap).step_by(shape.taps).copied());
        let state = loader.request_cache(CacheKind::Recurrent(shape));
        let mut checkpoint = None;
        if loader.drafting.tokens > 0 {
            let token_floats = shape.channels() + alpha_width + beta_width;
            let inputs = CacheKind::InputCheckpoint((loader.drafting.tokens + 1) * token_floats);
            checkpoint =
                Some([CacheKind::StateCheckpoint(state), inputs].map(|kind| loader.request_cache(kind)));
        }
        loader.backend().reserve(Need::DeltaNet(shape));
        Ok(Self {
            shape,
            conv_weights: loader.vector_of(shape.taps * shape.channels(), by_tap.collect()),
            decay_weights: None,
            mamba_weights: None,
            is_grouped: false,
            epsilon: loader.keys.required("attention.layer_norm_rms_epsilon")?,
            inputs: loader.scratch(Buffer::Query, shape.channels()),
            alphas: loader.scratch(Buffer::Key, alpha_width),
            betas: loader.scratch(Buffer::Value, beta_width),
            convolved: loader.scratch(Buffer::Convolved, shape.channels()),
            output: loader.scratch(Buffer::Context, shape.value_heads * shape.value_width),
            state,
            checkpoint,
        })
    }

    /// Advances each sequence's state by its tokens, and returns the outputs of all `tokens` of the batch.
    pub fn record(&self, graph: &mut Graph, caches: &Caches, tokens: usize) -> Rows {
        graph.emit(Op::Sequence(SequenceOp::DeltaNet(self.op(caches, tokens))));
        self.output.take(tokens)
    }

    pub fn roll_back(&self, caches: &Caches) -> Op {
        Op::Sequence(SequenceOp::RollBack(self.op(caches, self.inputs.count)))
    }

    fn op(&self, caches: &Caches, tokens: usize) -> DeltaNet {
        let checkpoint = |[state, inputs]: [CacheId; 2]| Checkpoint {
            state: caches.state(state),
            inputs: caches.state(inputs),
        };
        DeltaNet {
            shape: self.shape,
            state: caches.state(self.state),
            checkpoint: self.checkpoint.map(checkpoint),
            conv_weights: self.conv_weights,
            decay_weights: self.decay_weights,
            mamba_weights: self.mamba_weights,
            is_grouped: self.is_grouped,
            epsilon: self.epsilon,
            inputs: self.inputs.take(tokens),
            alphas: self.alphas.take(tokens),
            betas: self.betas.take(tokens),
            convolved: self.convolved.take(tokens),
            output: self.output.take(tokens),
        }
    }
}
