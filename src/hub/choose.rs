//! Chooses which GGUF of a repository to use, from the names of its files alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::Regex;

use super::Reference;
use crate::error::Error;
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
const DRAFT_WORDS: [&str; 4] = ["draft", "eagle3", "dflash", "dspark"];

/// This word is in the names both of whole models that have an MTP head and of files with the head alone. Only the
/// header tells them apart.
const MTP: &str = "mtp";

/// Finds a whole quant name, such as `Q4_K_M`, `UD-IQ2_XXS` or `BF16`, in upper-case text. The name is the first group.
///
/// `UD-` marks Unsloth's dynamic variant of a quant, and `I1-` one made with an importance matrix. In
/// `MXFP4_MOE_BF16`, the float type is that of the tensors that are not experts.
static QUANT: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"[IT]?Q\d(_[A-Z0-9]{1,3})+|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?(_B?F16)?";
    Regex::new(&format!("(?:^|[^A-Z0-9])((UD-|I1-)?({name}))($|[^A-Z0-9])")).expect("the pattern is valid")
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
    fit: Option<Fit>,
    is_marked_as_mtp: bool,
    is_unsupported: bool,
    is_unquantized: bool,
    preference: usize,
    /// Whether it is a variant, such as `UD-`, that was not asked for by its full name.
    is_unrequested_variant: bool,
}

/// How a model fits what follows the colon, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// That is its path.
    Path,
    /// That is its file's name.
    FileName,
    /// That is its quant, its folder or its name without `.gguf`, or nothing was asked for.
    Label,
    /// That is a part of its path, as any tag may be for llama.cpp.
    Part,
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
            fit: self.fit(reference),
            is_marked_as_mtp: self.is_marked_as(MTP, reference),
            is_unsupported: !kind.is_some_and(|kind| kind.is_supported()),
            is_unquantized: kind.is_some_and(|kind| !kind.is_quantized()),
            preference,
            is_unrequested_variant: full_quant != quant && !is_requested,
        }
    }

    /// The quant's name without what marks a variant, or nothing if there is none.
    fn base_quant(&self) -> &str {
        let quant = self.quant.as_deref().unwrap_or_default();
        let quant = quant.split_once('-').map_or(quant, |(_, base)| base);
        quant.trim_end_matches("_BF16").trim_end_matches("_F16")
    }

    /// What a user can write after the colon to get this model.
    pub fn label(&self) -> &str {
        self.quant.as_deref().unwrap_or(&self.stem)
    }

    /// How this model fits `reference`, if it does.
    fn fit(&self, reference: &Reference) -> Option<Fit> {
        let Some(requested) = &reference.quant else { return Some(Fit::Label) };
        let is_requested = |name: &str| name.eq_ignore_ascii_case(requested);
        let folder = self.stem.rsplit_once('/').map_or("", |(folder, _)| folder);
        // In `Q8_0-f16` a float type is only that of the embedding, so it never counts as a part.
        let is_float = ["F16", "BF16", "FP16", "F32", "FP32"].into_iter().any(is_requested);
        if self.paths.iter().any(|path| is_requested(path)) {
            Some(Fit::Path)
        } else if self.paths.iter().any(|path| is_requested(file_name(path))) {
            Some(Fit::FileName)
        } else if [self.label(), self.base_quant(), folder, &self.stem, file_name(&self.stem)]
            .into_iter()
            .any(is_requested)
        {
            Some(Fit::Label)
        } else {
            (!is_float && has_part(&self.stem, requested)).then_some(Fit::Part)
        }
    }

    /// Whether its name leaves open that it is a draft model. Its header should then be read even if it is cached.
    pub fn may_be_draft(&self) -> bool {
        DRAFT_WORDS.into_iter().chain([MTP]).any(|word| has_word(&self.stem, word))
    }

    /// Whether this is not a model but a file that goes with one: a vision projector, an importance matrix or a draft.
    fn is_auxiliary(&self, reference: &Reference) -> bool {
        is_projector_or_imatrix(&self.stem)
            || DRAFT_WORDS.into_iter().any(|word| self.is_marked_as(word, reference))
    }

    /// Whether the path has `word` other than as a part of the repository's name. In the repository `NAME-DSpark`,
    /// the file `NAME-DSpark-Q8_0` may be the model itself, while `dspark-NAME-Q8_0` and `dspark/NAME-Q8_0` are drafts.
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

/// Whether `part` is in `stem` after a separator, and before one that is not `_`: `Q4_K` is no part of `Q4_K_M`.
fn has_part(stem: &str, part: &str) -> bool {
    let stem = stem.to_ascii_lowercase();
    stem.match_indices(&part.to_ascii_lowercase()).any(|(start, _)| {
        let after = stem[start + part.len()..].chars().next();
        !stem[..start].ends_with(char::is_alphanumeric) && after.is_none_or(|next| "-./".contains(next))
    })
}

fn starts_with_word(text: &str, word: &str) -> bool {
    words(text).next().is_some_and(|first| first.eq_ignore_ascii_case(word))
}

pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

/// The models among `paths`, including those that lack a shard. An auxiliary file is one only if it is asked for by
/// its name.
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
        if !candidate.is_auxiliary(reference)
            || matches!(candidate.fit(reference), Some(Fit::Path | Fit::FileName))
        {
            candidates.push(candidate);
        }
    }
    candidates
}

/// Whether a path without `.gguf` names a vision projector or an importance matrix.
///
/// The word `imatrix` is not enough to tell: `NAME-Q4_K_M-imatrix` is a model that was quantized with one.
pub fn is_projector_or_imatrix(stem: &str) -> bool {
    let is_quantized = quant_in(stem).is_some_and(|quant| !is_float(&quant));
    stem.to_lowercase().contains("mmproj")
        || starts_with_word(file_name(stem), "imatrix")
        || (has_word(stem, "imatrix") && !is_quantized)
}

fn is_float(quant: &str) -> bool {
    quant.starts_with(['F', 'B'])
}

/// The quant that a path names. If it names several, the last one counts, so that the file's name wins over its
/// folder's and over the model's own name. A float type counts only if there is no other: in `Q8_0-f16` it is the
/// type of the embedding alone.
pub fn quant_in(stem: &str) -> Option<String> {
    let upper = stem.to_ascii_uppercase();
    let mut groups = QUANT.create_captures();
    let mut last_float = None;
    let mut last_quantized = None;
    let mut start = 0;
    loop {
        QUANT.search_captures(&Input::new(&upper).range(start..), &mut groups);
        let Some(span) = groups.get_group(1) else { break };
        let name = &upper[span.range()];
        if is_float(name) {
            last_float = Some(name);
        } else {
            last_quantized = Some(name);
        }
        // The next search starts at the end of the name, not of the match, since two names may share one separator.
        start = span.end;
    }
    last_quantized.or(last_float).map(String::from)
}

/// The complete models that match `reference`, from the best to the worst. Among equals, the shortest name is first.
pub fn ranked<'a>(candidates: &'a [Candidate], reference: &Reference) -> Vec<&'a Candidate> {
    let mut models: Vec<_> =
        candidates.iter().filter(|model| model.is_complete && model.fit(reference).is_some()).collect();
    models.sort_by_cached_key(|model| (model.rank(reference), model.stem.len()));
    models
}

/// The model to download. One that lacks a shard is returned only if nothing else matches.
pub fn select<'a>(candidates: &'a [Candidate], reference: &Reference) -> Option<&'a Candidate> {
    let incomplete = || candidates.iter().find(|model| model.fit(reference).is_some());
    ranked(candidates, reference).first().copied().or_else(incomplete)
}

/// Warns if another model matches `reference` as well as the one that was chosen.
pub fn warn_of_a_tie(chosen: &Candidate, candidates: &[Candidate], reference: &Reference) {
    let is_tied =
        |other: &&Candidate| other.stem != chosen.stem && other.rank(reference) == chosen.rank(reference);
    if let Some(other) = ranked(candidates, reference).into_iter().find(is_tied) {
        let repository = reference.repository();
        let chosen = &chosen.stem;
        let other = &other.stem;
        tracing::warn!("several files match, so {chosen} is used; name another as in {repository}:{other}");
    }
}

/// Says what the repository with these `paths` has, when [`select`] has found nothing in it.
pub fn no_match<'a>(
    candidates: &[Candidate],
    paths: impl Iterator<Item = &'a str>,
    reference: &Reference,
) -> Error {
    let repository = reference.repository();
    let mut stems_of_parts = paths.filter_map(|path| Some(path.split_once(".gguf.part1of")?.0));
    let is_requested = |stem: &&str| reference.quant.as_ref().is_none_or(|quant| has_part(stem, quant));
    if let Some(stem) = stems_of_parts.find(is_requested) {
        return Error::Hub(format!(
            "{repository} has {stem}.gguf only cut into pieces that are not shards; \
             download the files {stem}.gguf.part*, and join them with `cat`"
        ));
    }
    let is_doubtful = |model: &Candidate| model.rank(reference).is_marked_as_mtp;
    let are_all_doubtful = candidates.iter().all(is_doubtful);
    let models = candidates.iter().filter(|model| are_all_doubtful || !is_doubtful(model));
    let labels = Vec::from_iter(models.map(Candidate::label).collect::<BTreeSet<_>>());
    Error::Hub(match (&reference.quant, labels.first()) {
        (Some(requested), Some(example)) => {
            let labels = labels.join(", ");
            format!(
                "{repository} has no {requested}, only {labels}; choose one, as in {repository}:{example}"
            )
        }
        _ => {
            format!("{repository} has no model in GGUF or safetensors form; look for a GGUF conversion of it")
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first file chosen from `paths`, which are separated by spaces, or the message.
    fn pick(reference: &str, paths: &str) -> String {
        let reference = reference.parse().unwrap();
        let candidates = candidates(paths.split(' '), &reference);
        match select(&candidates, &reference) {
            Some(model) => model.paths[0].clone(),
            None => no_match(&candidates, paths.split(' '), &reference).to_string(),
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
    fn matches_the_tags_of_each_publisher() {
        let imatrix =
            "m.i1-IQ4_XS.gguf m.i1-Q4_K_M.gguf m.i1-Q4_K_S.gguf m.imatrix.gguf m.i1-Q6_K.gguf.part1of2";
        let mxfp4 = "m-MXFP4_MOE_BF16.gguf m-MXFP4_MOE_F16.gguf m-MXFP4_MOE.gguf mmproj-BF16.gguf";
        let free = "m-APEX-I-Compact.gguf m-APEX-Compact.gguf m-IQ4_XS-4.15bpw.gguf m-IQ4_XS-3.93bpw.gguf \
                    m-NVFP4-Q8_0.gguf old/v1/x.gguf x.gguf";
        for (tag, paths, expected) in [
            ("i1-Q4_K_M", imatrix, "m.i1-Q4_K_M.gguf"),
            ("Q4_K_S", imatrix, "m.i1-Q4_K_S.gguf"),
            ("latest", imatrix, "m.i1-Q4_K_M.gguf"),
            ("MXFP4_MOE_BF16", mxfp4, "m-MXFP4_MOE_BF16.gguf"),
            ("mxfp4_moe_f16", mxfp4, "m-MXFP4_MOE_F16.gguf"),
            ("MXFP4_MOE", mxfp4, "m-MXFP4_MOE.gguf"),
            ("MXFP4_MOE", "m-MXFP4_MOE_BF16.gguf", "m-MXFP4_MOE_BF16.gguf"),
            ("I-Compact", free, "m-APEX-I-Compact.gguf"),
            ("Compact", free, "m-APEX-Compact.gguf"),
            ("IQ4_XS-4.15bpw", free, "m-IQ4_XS-4.15bpw.gguf"),
            ("NVFP4", free, "m-NVFP4-Q8_0.gguf"),
            ("old/v1", free, "old/v1/x.gguf"),
            ("x.gguf", free, "x.gguf"),
        ] {
            assert_eq!(pick(&format!("a/b:{tag}"), paths), expected);
        }
        assert!(pick("a/b:BF16", mxfp4).contains("only MXFP4_MOE, MXFP4_MOE_BF16, MXFP4_MOE_F16;"));
        assert!(pick("a/b:Q6_K", imatrix).contains("m.i1-Q6_K.gguf.part*, and join them"));
    }

    #[test]
    fn picks_an_auxiliary_file_only_by_its_name() {
        let auxiliary = "mmproj-F16.gguf m.mmproj-Q8_0.gguf imatrix.gguf m-f16.imatrix.gguf m-draft-Q4_K_M.gguf \
                         dspark-m-Q8_0.gguf dspark/m-BF16.gguf dflash-m-Q8_0.gguf eagle3-m-Q8_0.gguf m-DSpark-Q4_0.gguf";
        assert!(pick("a/m", auxiliary).contains("has no model"));
        assert_eq!(pick("a/m", &format!("{auxiliary} m-UD-IQ1_S.gguf")), "m-UD-IQ1_S.gguf");
        assert_eq!(pick("a/m:m-draft-Q4_K_M.gguf", auxiliary), "m-draft-Q4_K_M.gguf");
        assert_eq!(pick("a/m", "m-Q4_K_M-imatrix.gguf"), "m-Q4_K_M-imatrix.gguf");
    }

    #[test]
    fn tries_files_that_are_marked_as_mtp_last() {
        assert_eq!(pick("a/m", "m-MTP-Q8_0.gguf m-MTP-Q4_K_M.gguf"), "m-MTP-Q4_K_M.gguf");
        assert_eq!(
            pick("a/m", "mtp-m-Q4_K_M.gguf MTP/m-Q4_K_M.gguf m-mtp-Q4_K_M.gguf m-BF16.gguf"),
            "m-BF16.gguf"
        );
        assert_eq!(pick("a/m-MTP", "mtp-m-Q4_K_M.gguf m-MTP-Q8_0.gguf m-BF16.gguf"), "m-MTP-Q8_0.gguf");
    }
}
