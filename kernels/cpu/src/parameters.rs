//! The parameters of the elementwise kernels, which every back end shares.

/// The activation of a gated feed-forward network, in terms of the gate projection `g` and the up projection `u`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    /// Which function it is.
    pub kind: ActivationKind,
    /// The coefficient of the gate within the sigmoid.
    pub slope: f32,
    /// The coefficient of the gate's cube within the sigmoid.
    pub cubic: f32,
    /// The upper limit of the gate.
    pub gate_limit: f32,
    /// The limit of the up projection's magnitude.
    pub up_limit: f32,
    /// What is added to the up projection after it is limited.
    pub up_offset: f32,
    /// The scales of the gate, up and down matrices. The first two multiply `g` and `u`, and the last the result.
    pub scales: [f32; 3],
}

/// The functions that an [`Activation`] can be. Each is multiplied by `u + up_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivationKind {
    /// `g * sigmoid(slope * g + cubic * g³)`, once `g` and `u` are clamped to their limits.
    Sigmoid,
    /// Kimi's SiTU: the same with the limits as soft caps, which the argument of the sigmoid does not get.
    SoftCapped,
    /// `max(g, 0)²`.
    SquaredRelu,
}

impl Activation {
    /// SwiGLU, without clamps.
    pub const SILU: Self = Self {
        kind: ActivationKind::Sigmoid,
        slope: 1.0,
        cubic: 0.0,
        gate_limit: f32::INFINITY,
        up_limit: f32::INFINITY,
        up_offset: 0.0,
        scales: [1.0; 3],
    };
    /// GeGLU with the tanh approximation. `1 + tanh(x)` is `2 * sigmoid(2 * x)`, so the slope is `2 * sqrt(2 / π)`.
    pub const GELU: Self = Self { slope: 1.595_769, cubic: 1.595_769 * 0.044_715, ..Self::SILU };
    /// The SwiGLU of gpt-oss.
    pub const SWIGLU_OAI: Self = Self { slope: 1.702, up_offset: 1.0, ..Self::SILU }.clamped(7.0);
    /// The square of the ReLU.
    pub const SQUARED_RELU: Self = Self { kind: ActivationKind::SquaredRelu, ..Self::SILU };

    /// The same function with one limit for the gate and the up projection.
    pub const fn clamped(self, limit: f32) -> Self {
        Self { gate_limit: limit, up_limit: limit, ..self }
    }

    /// The same function for a network without a gate, whose one projection counts as the gate, with an up projection
    /// of 0.
    pub const fn ungated(self) -> Self {
        Self { up_offset: 1.0, ..self }
    }
}

/// An elementwise operation that replaces a value `to`, given a second value `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `from`.
    Copy,
    /// `to * from`.
    Multiply,
    /// `to * sigmoid(from)`.
    Sigmoid,
    /// `to * silu(from)`.
    Silu,
    /// `to * gelu(from)`, with the tanh approximation.
    Gelu,
    /// `to + from`.
    Add,
}

/// An elementwise function of one value.
#[derive(Clone, Copy, Debug)]
pub enum Unary {
    /// A factor times the value.
    Scale(f32),
    /// `cap * tanh(value / cap)`.
    SoftCap(f32),
    /// A factor times the sigmoid.
    Sigmoid(f32),
    /// `value * sigmoid(value)`.
    Silu,
    /// `ln(1 + exp(value))`.
    Softplus,
    /// The exponential.
    Exp,
    /// The square root of the magnitude, raised to at least [`Unary::MIN_ROOT`], with the value's sign. 0 stays 0.
    SignedRoot,
}

impl Unary {
    /// The smallest magnitude that [`Unary::SignedRoot`] gives for a value other than 0.
    pub const MIN_ROOT: f32 = 1e-3;
}

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairing {
    /// `2i` and `2i + 1`, which is llama.cpp's normal mode.
    Adjacent,
    /// `i` and `i + n/2`, as in GPT-NeoX.
    Halves,
}

/// The positions that a token attends to, which end with its own.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// The most of them.
    pub length: usize,
    /// Whether the context is cut into chunks of that length, and a token sees only its own. Otherwise it slides.
    pub is_chunked: bool,
}

impl Window {
    /// The whole context.
    pub const ALL: Self = Self::sliding(usize::MAX);

    /// A sliding window.
    pub const fn sliding(length: usize) -> Self {
        Self { length, is_chunked: false }
    }

    /// The first position that the last token of a context of length `end` sees.
    #[inline(always)]
    pub fn start(self, end: usize) -> usize {
        if self.is_chunked { (end - 1) / self.length * self.length } else { end.saturating_sub(self.length) }
    }
}
