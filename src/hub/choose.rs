//! Chooses which GGUF of a repository to use, from the names of its files alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::Regex;

use super::Reference;
use crate::error::{Result, fail};
use crate::gguf::{shard_name, split_shard_name};
use preheat_quant::TensorType;

/// The order of choice among quants that are equally usable: near four bits, then larger, then smaller.
const PREFERRED: &[&str] = &[
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K_L",
    "Q4_K",
    "Q4_K_S",
    "MXFP4_MOE",
    "MXFP4",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q5_K_M",
    "Q5_K_XL",
    "Q5_K_L",
    "Q5_K",
    "Q5_K_S",
    "Q6_K",
    "Q8_0",
    "Q3_K_M",
    "BF16",
    "F16",
    "F32",
];

/// Words in the names of draft models, which serve only for speculative decoding.
const DRAFT_WORDS: [&str; 4] = ["draft", "mtp", "eagle3", "dflash"];

/// The prefix of Unsloth's "dynamic" variant of a quant, as in `UD-Q4_K_XL`.
const VARIANT_PREFIX: &str = "UD-";

/// Finds a whole quant name, such as `Q4_K_M`, `UD-IQ2_XXS` or `BF16`, in upper-case text. The name is the first group.
static QUANT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"(?:^|[^A-Z0-9])((UD-)?([IT]?Q\d(_[A-Z0-9]{1,3})+|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?))($|[^A-Z0-9])";
    Regex::new(pattern).expect("the pattern is valid")
});

/// A model that could be chosen: one GGUF file, or one set of shards.
pub struct Candidate {
    /// Every file that it needs, in order.
    pub paths: Vec<String>,
    /// The path without the shard's number and `.gguf`.
    stem: String,
    /// The quant's name in upper case, if the path has one.
    quant: Option<String>,
    /// Whether all of `paths` exist.
    is_complete: bool,
}

/// The sort key of a [`Candidate`]. The lowest is the best, and earlier fields outweigh later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    is_unsupported: bool,
    is_unquantized: bool,
    preference: usize,
    /// Whether it is a `UD-` variant that was not asked for by its full name.
    is_unrequested_variant: bool,
}

impl Candidate {
    /// Where this model stands among those that match `reference`.
    pub fn rank(&self, reference: &Reference) -> Rank {
        let quant = self.base_quant();
        let type_name = if quant.starts_with("FP") { quant.replacen("FP", "F", 1) } else { quant.into() };
        let kind = TensorType::ALL.iter().find(|kind| type_name.starts_with(&kind.to_string())).copied();
        let preference = match PREFERRED.iter().position(|&name| name == type_name) {
            Some(position) => position,
            None => PREFERRED.len() + unlisted_preference(kind),
        };
        let full_quant = self.quant.as_deref().unwrap_or_default();
        let is_requested =
            reference.quant.as_ref().is_some_and(|requested| requested.eq_ignore_ascii_case(full_quant));
        Rank {
            is_unsupported: !kind.is_some_and(|kind| kind.is_supported()),
            is_unquantized: kind.is_some_and(|kind| !kind.is_quantized()),
            preference,
            is_unrequested_variant: full_quant.starts_with(VARIANT_PREFIX) && !is_requested,
        }
    }

    /// The quant's name without `UD-`, or nothing if there is none.
    fn base_quant(&self) -> &str {
        self.quant.as_deref().unwrap_or_default().trim_start_matches(VARIANT_PREFIX)
    }

    /// What a user can write after the colon to get this model.
    fn label(&self) -> &str {
        self.quant.as_deref().unwrap_or(&self.stem)
    }

    fn matches(&self, reference: &Reference) -> bool {
        let Some(requested) = &reference.quant else { return true };
        let names = [self.label(), self.base_quant(), &self.stem, file_name(&self.stem)];
        let files = self.paths.iter().flat_map(|path| [path.as_str(), file_name(path)]);
        names.into_iter().chain(files).any(|name| name.eq_ignore_ascii_case(requested))
    }

    /// Whether this is not a model but a file that goes with one: a vision projector, an importance matrix or a draft.
    fn is_auxiliary(&self, reference: &Reference) -> bool {
        has_word(&self.stem, "mmproj")
            || self.is_importance_matrix(reference)
            || DRAFT_WORDS.into_iter().any(|word| self.is_marked_as(word, reference))
    }

    /// The word `imatrix` is not enough to tell: `NAME-Q4_K_M-imatrix` is a model that was quantized with one.
    fn is_importance_matrix(&self, reference: &Reference) -> bool {
        let is_quantized = self.quant.is_some() && !self.rank(reference).is_unquantized;
        starts_with_word(file_name(&self.stem), "imatrix")
            || (has_word(&self.stem, "imatrix") && !is_quantized)
    }

    /// Whether the path has `word` other than as a part of the repository's name. In the repository `NAME-MTP`, the
    /// file `NAME-MTP-Q8_0` is the model itself, while `mtp-NAME-Q8_0` and `MTP/NAME-Q8_0` are drafts.
    fn is_marked_as(&self, word: &str, reference: &Reference) -> bool {
        let starts_a_part = self.stem.split('/').any(|part| starts_with_word(part, word));
        (starts_a_part && !starts_with_word(&reference.name, word))
            || (has_word(&self.stem, word) && !has_word(&reference.name, word))
    }
}

/// Orders the quants that [`PREFERRED`] lacks as that list does: those of at least four bits a weight from the
/// smallest up, and then the others from the largest down.
fn unlisted_preference(kind: Option<TensorType>) -> usize {
    const WEIGHTS: usize = 256;
    const FOUR_BIT_BYTES: usize = WEIGHTS / 2;
    const ABOVE_ANY_TYPE_BYTES: usize = WEIGHTS * 16;
    let bytes = kind.map_or(0, |kind| kind.bytes_for(WEIGHTS));
    if bytes >= FOUR_BIT_BYTES { bytes } else { ABOVE_ANY_TYPE_BYTES - bytes }
}

fn has_word(text: &str, word: &str) -> bool {
    words(text).any(|found| found.eq_ignore_ascii_case(word))
}

fn starts_with_word(text: &str, word: &str) -> bool {
    words(text).next().is_some_and(|first| first.eq_ignore_ascii_case(word))
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

/// The models among `paths`, including those that lack a shard.
pub fn candidates<'a>(paths: impl Iterator<Item = &'a str>, reference: &Reference) -> Vec<Candidate> {
    // How many files there are for each stem and count of shards. A model in a single file has no such count.
    let mut file_counts = BTreeMap::<(&str, Option<usize>), usize>::new();
    for path in paths {
        if let Some((stem, _, shard_count)) = split_shard_name(path) {
            *file_counts.entry((stem, Some(shard_count))).or_default() += 1;
        } else if let Some(stem) = path.strip_suffix(".gguf") {
            *file_counts.entry((stem, None)).or_default() += 1;
        }
    }
    let mut candidates = Vec::new();
    for ((stem, shard_count), file_count) in file_counts {
        let paths: Vec<_> = match shard_count {
            Some(count) => (1..=count).map(|number| shard_name(stem, number, count)).collect(),
            None => vec![format!("{stem}.gguf")],
        };
        let is_complete = file_count == paths.len();
        let candidate = Candidate { paths, stem: stem.into(), quant: quant_in(stem), is_complete };
        if !candidate.is_auxiliary(reference) {
            candidates.push(candidate);
        }
    }
    candidates
}

/// The quant that a path names. If it names several, the last one counts, so that the file's name wins over its
/// folder's and over the model's own name. A float type counts only if there is no other: in `Q8_0-f16` it is the
/// type of the embedding alone.
fn quant_in(stem: &str) -> Option<String> {
    let upper = stem.to_ascii_uppercase();
    let mut groups = QUANT.create_captures();
    let mut last_float = None;
    let mut last_quantized = None;
    let mut start = 0;
    loop {
        QUANT.search_captures(&Input::new(&upper).range(start..), &mut groups);
        let Some(span) = groups.get_group(1) else { break };
        let name = &upper[span.range()];
        if name.starts_with(['F', 'B']) {
            last_float = Some(name);
        } else {
            last_quantized = Some(name);
        }
        // The next search starts at the end of the name, not of the match, since two names may share one separator.
        start = span.end;
    }
    last_quantized.or(last_float).map(String::from)
}

/// The complete models that match `reference` and have the best rank, the one with the shortest name first.
pub fn best<'a>(candidates: &'a [Candidate], reference: &Reference) -> Vec<&'a Candidate> {
    let mut best: Vec<_> =
        candidates.iter().filter(|model| model.is_complete && model.matches(reference)).collect();
    let rank = best.iter().map(|model| model.rank(reference)).min();
    best.retain(|model| Some(model.rank(reference)) == rank);
    best.sort_by_key(|model| model.stem.len());
    best
}

/// The model to download. One that lacks a shard is returned only if nothing else matches.
pub fn select<'a>(candidates: &'a [Candidate], reference: &Reference) -> Result<&'a Candidate> {
    let repository = reference.repository();
    let best = best(candidates, reference);
    let Some(model) =
        best.first().copied().or_else(|| candidates.iter().find(|model| model.matches(reference)))
    else {
        let labels = Vec::from_iter(candidates.iter().map(Candidate::label).collect::<BTreeSet<_>>());
        if let Some(requested) = &reference.quant
            && let Some(example) = labels.first()
        {
            let labels = labels.join(", ");
            fail!(
                Hub,
                "{repository} has no {requested}, only {labels}; choose one, as in {repository}:{example}"
            );
        }
        fail!(Hub, "{repository} has no model in GGUF or safetensors form; look for a GGUF conversion of it");
    };
    if let Some(other) = best.iter().find(|other| other.stem != model.stem) {
        let chosen = &model.stem;
        let other = &other.stem;
        tracing::warn!("several files match, so {chosen} is used; name another as in {repository}:{other}");
    }
    Ok(model)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first file chosen from `paths`, which are separated by spaces, or the message.
    fn pick(reference: &str, paths: &str) -> String {
        let reference = reference.parse().unwrap();
        let candidates = candidates(paths.split(' '), &reference);
        match select(&candidates, &reference) {
            Ok(model) => model.paths[0].clone(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn matches_whole_quant_names_in_any_case() {
        let paths = "m-IQ4_XS.gguf m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m.q4_k.gguf m_q4_0.gguf m-BF16.gguf \
                     UD-Q2_K_XL/m-00002-of-00002.gguf UD-Q2_K_XL/m-00001-of-00002.gguf m-Q8_0-f16.gguf tiny.gguf";
        for (quant, expected) in [
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
            ("Q4_K", "m.q4_k.gguf"),
            ("Q4_0", "m_q4_0.gguf"),
            ("Q8_0", "m-Q8_0-f16.gguf"),
            ("Q2_K_XL", "UD-Q2_K_XL/m-00001-of-00002.gguf"),
            ("tiny", "tiny.gguf"),
            ("m-BF16.gguf", "m-BF16.gguf"),
        ] {
            assert_eq!(pick(&format!("a/b:{quant}"), paths), expected);
        }
        for quant in ["Q4_XS", "IQ4", "Q4", "F16", "Q2_K"] {
            let message = pick(&format!("a/b:{quant}"), paths);
            assert!(message.contains("only BF16, IQ4_XS, Q4_0, Q4_K, Q4_K_M, Q8_0, UD-Q2_K_XL"), "{message}");
        }
    }

    #[test]
    fn defaults_to_q4_k_m_and_then_to_what_can_run() {
        let order = ["Q4_K_M", "UD-Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "Q6_K_L", "TQ1_0", "fp16"];
        for (skipped, quant) in order.iter().enumerate() {
            let paths: Vec<_> = order[skipped..].iter().map(|quant| format!("m-{quant}.gguf")).collect();
            assert_eq!(pick("a/b", &paths.join(" ")), format!("m-{quant}.gguf"));
        }
        assert_eq!(pick("a/b", "m-Q4_K_M-00001-of-00002.gguf m-Q8_0.gguf"), "m-Q8_0.gguf");
    }

    #[test]
    fn never_picks_an_auxiliary_file() {
        let auxiliary = "mmproj-F16.gguf m.mmproj-Q8_0.gguf imatrix.gguf m-f16.imatrix.gguf mtp-m-Q4_K_M.gguf \
                          MTP/m-Q8_0.gguf m-draft-Q4_K_M.gguf";
        assert!(pick("a/m-MTP", auxiliary).contains("has no model"));
        assert_eq!(pick("a/m-MTP", "m-MTP-Q8_0.gguf"), "m-MTP-Q8_0.gguf");
        assert_eq!(pick("a/m", "m-Q4_K_M-imatrix.gguf"), "m-Q4_K_M-imatrix.gguf");
    }
}
