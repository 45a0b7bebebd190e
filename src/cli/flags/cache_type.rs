//! The value of a flag that names the type of a KV cache.

use std::sync::OnceLock;

use crate::settings::CacheType;

/// llama.cpp's types that preheat lacks, and the type that takes the place of each.
const STAND_INS: [(&str, CacheType); 5] = [
    ("f32", CacheType::F16),
    ("q4_1", CacheType::Q8_0),
    ("iq4_nl", CacheType::Q8_0),
    ("q5_0", CacheType::Q8_0),
    ("q5_1", CacheType::Q8_0),
];

#[derive(Clone)]
pub struct NamedCacheType {
    used: CacheType,
    /// The type that was asked for, if preheat lacks it.
    replaced: Option<&'static str>,
    notice: OnceLock<()>,
}

impl NamedCacheType {
    pub fn parse(text: &str) -> Result<Self, String> {
        let own = CacheType::from_name(text).map(|used| (None, used));
        let stand_in =
            STAND_INS.iter().find(|(name, _)| *name == text).map(|&(name, used)| (Some(name), used));
        match own.or(stand_in) {
            Some((replaced, used)) => Ok(Self { used, replaced, notice: OnceLock::new() }),
            None => Err(format!("use {}", CacheType::ALL.map(CacheType::name).join(" or "))),
        }
    }

    /// Returns the type to use, with a notice if it is not the one that `flag` asked for.
    pub fn resolve(&self, flag: &str) -> CacheType {
        // A check of the flags that logs nothing must not use up the one notice.
        if let Some(replaced) = self.replaced.filter(|_| tracing::enabled!(tracing::Level::WARN)) {
            self.notice.get_or_init(|| tracing::warn!("{flag} {replaced} is taken as {}", self.used.name()));
        }
        self.used
    }
}
