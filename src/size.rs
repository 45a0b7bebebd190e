//! Sizes in bytes, as users write and read them.

use std::fmt;
use std::str::FromStr;

/// 1,024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB.
pub const MIB: u64 = 1 << 20;
/// 1,024 MiB.
pub const GIB: u64 = 1 << 30;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A number of bytes. It parses from `512M`, `8g` or `1.5GiB`, all powers of 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    /// Parses a size in which a bare number means MiB, as it does in some of llama.cpp's flags.
    pub fn parse_or_mib(text: &str) -> Result<Self, String> {
        if text.parse::<f64>().is_ok() { format!("{text}M").parse() } else { text.parse() }
    }

    /// A short spelling that a user can type back. It is rounded up, so it parses to at least this size.
    pub fn as_flag(self) -> String {
        match self.0 {
            bytes if bytes < 16 * MIB => format!("{}K", bytes.div_ceil(KIB)),
            bytes if bytes < 64 * GIB => format!("{}M", bytes.div_ceil(MIB)),
            bytes => format!("{}G", bytes.div_ceil(GIB)),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = match power {
            0 => 0,
            _ if value < 10.0 => 2,
            _ => 1,
        };
        out.pad(&format!("{value:.decimals$} {}", UNITS[power]))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("`{text}` is not a size; write one as 512M, 8G or 1.5GiB");
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let (number, unit) = lower.split_at(digits);
        let power = match unit.trim_start() {
            "" | "b" => 0,
            "k" | "kb" | "kib" => 1,
            "m" | "mb" | "mib" => 2,
            "g" | "gb" | "gib" => 3,
            "t" | "tb" | "tib" => 4,
            _ => return Err(wrong()),
        };
        let bytes = number.parse::<f64>().map_err(|_| wrong())? * (1u64 << (10 * power)) as f64;
        if bytes > (1u64 << 60) as f64 {
            return Err(format!("`{text}` is more than any machine has"));
        }
        Ok(Size(bytes as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_every_spelling() {
        for (text, bytes) in [("512M", 512 * MIB), ("8g", 8 * GIB), ("1.5GiB", 1536 * MIB), ("4096", 4096)] {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for text in ["", "G", "-1G", "1.2.3M", "8X", "1e9", "nan", "99999999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn prints_for_people_and_for_flags() {
        assert_eq!(Size(0).to_string(), "0 B");
        assert_eq!(Size(1536 * MIB).to_string(), "1.50 GiB");
        assert_eq!(Size(100 * MIB + 1).as_flag(), "101M");
    }
}
