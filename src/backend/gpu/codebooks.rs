//! The tables of the quantized types, in the form in which kernels read them.

use preheat_quant::codebooks::*;

/// The name and the sixteen bytes of each table of values.
pub fn value_tables() -> [(&'static str, [u32; 4]); 2] {
    [("IQ4_VALUES", bytemuck::cast(IQ4_VALUES)), ("FP4_VALUES", bytemuck::cast(FP4_VALUES))]
}

/// An entry is its weights' magnitudes, a byte each.
pub struct Codebook {
    pub name: &'static str,
    pub entry_words: usize,
    pub words: Vec<u32>,
}

pub fn codebooks() -> [Codebook; 6] {
    let books = [
        ("IQ1_BOOK", IQ1.as_flattened(), [0, 8, 16, 0, 0, 0, 0, 0], 2),
        ("IQ2_XXS_BOOK", IQ2_XXS.as_flattened(), IQ2_MAGNITUDES, 2),
        ("IQ2_XS_BOOK", IQ2_XS.as_flattened(), IQ2_MAGNITUDES, 2),
        ("IQ2_S_BOOK", IQ2_S.as_flattened(), IQ2_MAGNITUDES, 2),
        ("IQ3_XXS_BOOK", IQ3_XXS.as_flattened(), IQ3_XXS_MAGNITUDES, 1),
        ("IQ3_S_BOOK", IQ3_S.as_flattened(), IQ3_S_MAGNITUDES, 1),
    ];
    books.map(|(name, levels, magnitudes, entry_words)| {
        let word = |levels: &[u8; 4]| u32::from_le_bytes(levels.map(|level| magnitudes[usize::from(level)]));
        Codebook { name, entry_words, words: levels.as_chunks().0.iter().map(word).collect() }
    })
}

/// The words with commas between them, as both C++ and GLSL write them.
pub fn literals(words: &[u32]) -> String {
    words.iter().map(|word| format!("{word}u")).collect::<Vec<_>>().join(",")
}
