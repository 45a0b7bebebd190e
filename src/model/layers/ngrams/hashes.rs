//! The hashes that turn a token and those before it into rows of the n-gram table.

use super::TABLE;
use crate::error::Result;
use crate::ledger::Item;
use crate::model::Loader;

const MAX_NGRAM_SIZE: usize = 16;

pub struct Hashes {
    /// One for the token itself, and one for each token before it in the longest n-gram.
    multipliers: Vec<u64>,
    /// Each head's first row in the table, and its number of rows. The heads of bigrams come first, then those of
    /// trigrams.
    heads: Vec<(u64, u64)>,
    /// This token pads an n-gram that is cut short.
    padding: u32,
    /// An n-gram does not reach past this token.
    end_token: Option<u32>,
    /// For each token, the number that is hashed in its place. It is the same for tokens that differ only in such
    /// things as case.
    token_map: Option<Vec<u32>>,
}

impl Hashes {
    /// Those of a layer whose n-grams end at the end of a text.
    pub fn within_texts(loader: &Loader, table_rows: u64) -> Result<Self> {
        let end_token = loader.keys.required("ple.eos_token_id")?;
        Ok(Self { end_token: Some(end_token), ..Self::read(loader, table_rows, 0, end_token)? })
    }

    /// Those of the Engram layer with this index. Each has its own part of the metadata's lists.
    pub fn of_engram(loader: &mut Loader, table_rows: u64, index: usize) -> Result<Self> {
        let padding = loader.keys.required("engram.pad_token_id")?;
        let token_map: Vec<u32> = loader.keys.required("engram.token_map")?;
        if token_map.len() < loader.rows_of("token_embd", loader.width)?
            || token_map.len() <= padding as usize
        {
            return loader
                .keys
                .refuse("engram.token_map", "must have an entry for each token, and for the padding");
        }
        loader.ledger.count(Item::LookupTables, size_of_val(&token_map[..]) as u64);
        Ok(Self { token_map: Some(token_map), ..Self::read(loader, table_rows, index, padding)? })
    }

    fn read(loader: &Loader, table_rows: u64, index: usize, padding: u32) -> Result<Self> {
        let keys = &loader.keys;
        let ngram_size = keys.size("ple.ngram_size", None)?;
        let heads_per_ngram = keys.size("ple.heads_per_ngram", None)?;
        if !(2..=MAX_NGRAM_SIZE).contains(&ngram_size) {
            return keys.refuse("ple.ngram_size", format_args!("must be from 2 to {MAX_NGRAM_SIZE}"));
        }
        let list = |key: &str, count: usize| {
            let end = (index + 1) * count;
            match keys.required::<Vec<usize>>(key)?.get(end - count..end) {
                Some(own) => Ok(own.iter().map(|&entry| entry as u64).collect::<Vec<_>>()),
                None => keys.refuse(key, format_args!("has fewer than {end} entries")),
            }
        };
        let head_count = (ngram_size - 1) * heads_per_ngram;
        let offsets = list("ple.head_offsets", head_count)?;
        let sizes = list("ple.head_vocab_sizes", head_count)?;
        let heads: Vec<_> = offsets.into_iter().zip(sizes).collect();
        if heads.iter().any(|&(first, rows)| rows == 0 || first.saturating_add(rows) > table_rows) {
            let why = format_args!("must lie within the {table_rows} rows of {TABLE}");
            return keys.refuse("ple.head_vocab_sizes", why);
        }
        let multipliers = list("ple.layer_multipliers", ngram_size)?;
        Ok(Self { multipliers, heads, padding, end_token: None, token_map: None })
    }

    pub fn ngram_size(&self) -> usize {
        self.multipliers.len()
    }

    pub fn head_count(&self) -> usize {
        self.heads.len()
    }

    /// The table's row for each head. `earlier` gives the tokens before `token`, the nearest first.
    pub fn rows(&self, token: u32, earlier: impl Iterator<Item = u32>) -> impl Iterator<Item = u64> {
        let earlier = earlier.take_while(|&token| Some(token) != self.end_token);
        let ngram = [token].into_iter().chain(earlier).chain(std::iter::repeat(self.padding));
        let ngram = ngram.map(|token| self.token_map.as_ref().map_or(token, |map| map[token as usize]));
        let hashes = ngram.zip(&self.multipliers).scan(0, |hash, (token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        // The first hash is that of the token alone, which has no heads.
        let heads_by_size = self.heads.chunks(self.heads.len() / (self.ngram_size() - 1));
        let hashes = hashes.skip(1).zip(heads_by_size);
        hashes.flat_map(|(hash, heads)| heads.iter().map(move |(first, rows)| first + hash % rows))
    }
}
