//! The parameters of the elementwise kernels, which every back end shares.

/// How a gated network joins gate and up. With `g` the gate held below `limit`, and `u` the up held within it, that
/// is `g * sigmoid(slope * g + cubic * g³) * (u + up_offset)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub slope: f32,
    pub cubic: f32,
    pub limit: f32,
    pub up_offset: f32,
}

impl Activation {
    pub const SILU: Self = Self { slope: 1.0, cubic: 0.0, limit: f32::INFINITY, up_offset: 0.0 };
    /// In its approximation by a tanh, whose argument is half of ours. The slope is twice the root of 2 / π.
    pub const GELU: Self = Self { slope: 1.595_769, cubic: 1.595_769 * 0.044_715, ..Self::SILU };
}

/// What becomes of a value `to`, given its partner `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Copy,
    Multiply,
    /// `to * sigmoid(from)`.
    Sigmoid,
    /// `to * silu(from)`.
    Silu,
}

/// What becomes of each value.
#[derive(Clone, Copy, Debug)]
pub enum Unary {
    Scale(f32),
    /// `cap * tanh(value / cap)`.
    SoftCap(f32),
    /// A factor times the sigmoid.
    Sigmoid(f32),
    Silu,
    Softplus,
    Exp,
    /// The root of the magnitude, which is at least [`Unary::LEAST_ROOT`], with the sign.
    SignedRoot,
}

impl Unary {
    pub const LEAST_ROOT: f32 = 1e-3;
}

/// Which two values of a head turn together under the rotary embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n/2`.
    Halves,
}
