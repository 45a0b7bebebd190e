//! The formats of a KV cache.

/// How the KV cache stores a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// A half-precision float.
    #[default]
    F16,
    /// A signed byte, with an f16 scale for each 32 values.
    Q8_0,
}

impl CacheType {
    /// Every cache type.
    pub const ALL: [Self; 2] = [Self::F16, Self::Q8_0];

    /// The type that llama.cpp calls `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// The name that llama.cpp gives this type.
    pub fn name(self) -> &'static str {
        if self == Self::F16 { "f16" } else { "q8_0" }
    }

    /// The size in bytes of this many values, rounded up to whole blocks.
    #[inline]
    pub fn bytes_for(self, values: usize) -> usize {
        if self == Self::F16 { 2 * values } else { 34 * values.div_ceil(32) }
    }
}

/// The types of both halves of a KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheTypes {
    /// How keys are stored.
    pub keys: CacheType,
    /// How values are stored.
    pub values: CacheType,
}
