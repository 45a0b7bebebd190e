//! The formats of a KV cache.

/// How the KV cache stores a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    #[default]
    F16,
    /// A byte, with an f16 scale for each 32
    Q8_0,
}

impl CacheType {
    pub const ALL: [Self; 2] = [Self::F16, Self::Q8_0];

    /// The type that llama.cpp calls `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        if self == Self::F16 { "f16" } else { "q8_0" }
    }

    #[inline]
    pub fn bytes_for(self, values: usize) -> usize {
        if self == Self::F16 { 2 * values } else { 34 * values.div_ceil(32) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheTypes {
    pub keys: CacheType,
    pub values: CacheType,
}
