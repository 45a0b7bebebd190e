//! Picks a model among a repository's file names.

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

/// Words that mark a small model for speculation.
const DRAFT_WORDS: [&str; 4] = ["draft", "mtp", "eagle3", "dflash"];

/// Marks Unsloth's variant of a quant.
const VARIANT_PREFIX: &str = "UD-";

/// A whole quant name in upper-case text, such as `Q4_K_M`, `UD-IQ2_XXS` or `BF16`, as the first group.
static QUANT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"(?:^|[^A-Z0-9])((UD-)?([IT]?Q\d(_[A-Z0-9]{1,3})+|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?))($|[^A-Z0-9])";
    Regex::new(pattern).expect("the pattern is valid")
});

/// One GGUF file, or one set of shards.
pub struct Model {
    /// Every file that it needs, in order.
    pub paths: Vec<String>,
    /// The path without the shard's number and `.gguf`.
    stem: String,
    /// In upper case, if the path has one.
    quant: Option<String>,
    is_complete: bool,
}

/// How well a model suits a reference. The least is the best, and the fields weigh in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    is_unknown: bool,
    is_unquantized: bool,
    preference: usize,
    is_unasked_variant: bool,
}

impl Model {
    /// Where this model stands among those that match `reference`.
    pub fn rank(&self, reference: &Reference) -> Rank {
        let quant = self.plain_quant();
        let type_name = if quant.starts_with("FP") { quant.replacen("FP", "F", 1) } else { quant.into() };
        let kind = TensorType::ALL.iter().find(|kind| type_name.starts_with(&kind.to_string()));
        let is_exact =
            |asked: &String| self.quant.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(asked));
        // By the bytes of 256 weights, in the same order as the list.
        let unlisted = match kind.map_or(0, |kind| kind.bytes_for(256)) {
            bytes @ 128.. => bytes,
            bytes => 4096 - bytes,
        };
        Rank {
            is_unknown: !kind.is_some_and(|kind| kind.is_supported()),
            is_unquantized: kind.is_some_and(|kind| !kind.is_quantized()),
            preference: PREFERRED
                .iter()
                .position(|&name| name == type_name)
                .unwrap_or(PREFERRED.len() + unlisted),
            is_unasked_variant: self.quant.as_ref().is_some_and(|own| own.starts_with(VARIANT_PREFIX))
                && !reference.quant.as_ref().is_some_and(is_exact),
        }
    }

    fn plain_quant(&self) -> &str {
        self.quant.as_deref().unwrap_or_default().trim_start_matches(VARIANT_PREFIX)
    }

    /// What a user can write after the colon to get this model.
    fn label(&self) -> &str {
        self.quant.as_deref().unwrap_or(&self.stem)
    }

    fn matches(&self, reference: &Reference) -> bool {
        let Some(asked) = &reference.quant else { return true };
        let names = [self.label(), self.plain_quant(), &self.stem, file_name(&self.stem)];
        let files = self.paths.iter().flat_map(|path| [path.as_str(), file_name(path)]);
        names.into_iter().chain(files).any(|name| name.eq_ignore_ascii_case(asked))
    }

    /// Whether this accompanies a model: a vision projector, an importance matrix or a draft.
    fn is_companion(&self, reference: &Reference) -> bool {
        let has = |text: &str, word: &str| words(text).any(|found| found.eq_ignore_ascii_case(word));
        let begins =
            |text: &str, word: &str| words(text).take(1).any(|found| found.eq_ignore_ascii_case(word));
        let leads =
            |word| self.stem.split('/').any(|part| begins(part, word)) && !begins(&reference.name, word);
        // `NAME-Q4_K_M-imatrix` is a model made with such a matrix, and `NAME-MTP-Q8_0` in the repository
        // `NAME-MTP` is the model itself.
        let is_matrix = begins(file_name(&self.stem), "imatrix")
            || has(&self.stem, "imatrix") && (self.quant.is_none() || self.rank(reference).is_unquantized);
        let is_draft = |word| leads(word) || has(&self.stem, word) && !has(&reference.name, word);
        has(&self.stem, "mmproj") || is_matrix || DRAFT_WORDS.into_iter().any(is_draft)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

/// The models among `paths`, including those that lack a shard.
pub fn models<'a>(paths: impl Iterator<Item = &'a str>, reference: &Reference) -> Vec<Model> {
    let mut found = BTreeMap::<_, usize>::new();
    for path in paths {
        let sharded = split_shard_name(path).map(|(stem, _, count)| (stem, Some(count)));
        if let Some(key) = sharded.or_else(|| Some((path.strip_suffix(".gguf")?, None))) {
            *found.entry(key).or_default() += 1;
        }
    }
    let model = |((stem, shards), present): ((&str, Option<usize>), usize)| {
        let paths: Vec<_> = match shards {
            Some(count) => (1..=count).map(|number| shard_name(stem, number, count)).collect(),
            None => vec![format!("{stem}.gguf")],
        };
        Model { is_complete: present == paths.len(), paths, stem: stem.into(), quant: quant_in(stem) }
    };
    found.into_iter().map(model).filter(|model| !model.is_companion(reference)).collect()
}

/// The last quant in a path, so that the file's name wins over its folder's and over the model's own name.
/// `Q8_0-f16` names the experts' type and then the embedding's, so a float counts only where it stands alone.
fn quant_in(stem: &str) -> Option<String> {
    let upper = stem.to_ascii_uppercase();
    let (mut groups, mut start) = (QUANT.create_captures(), 0);
    // Each search starts where the last name ended, since two names may share the separator between them.
    let found = std::iter::from_fn(|| {
        QUANT.search_captures(&Input::new(&upper).range(start..), &mut groups);
        let name = groups.get_group(1)?;
        start = name.end;
        Some(&upper[name.range()])
    });
    found.max_by_key(|name| !name.starts_with(['F', 'B'])).map(Into::into)
}

/// The complete models that suit `reference` best, the one with the plainest name first.
pub fn best<'a>(models: &'a [Model], reference: &Reference) -> Vec<&'a Model> {
    let mut best: Vec<_> =
        models.iter().filter(|model| model.is_complete && model.matches(reference)).collect();
    let rank = best.iter().map(|model| model.rank(reference)).min();
    best.retain(|model| Some(model.rank(reference)) == rank);
    best.sort_by_key(|model| model.stem.len());
    best
}

/// The model to download. One that lacks a shard is returned only if nothing else matches.
pub fn one<'a>(models: &'a [Model], reference: &Reference) -> Result<&'a Model> {
    let repository = reference.repository();
    let best = best(models, reference);
    let Some(model) = best.first().copied().or_else(|| models.iter().find(|model| model.matches(reference)))
    else {
        let labels = Vec::from_iter(models.iter().map(Model::label).collect::<BTreeSet<_>>());
        let (Some(asked), Some(example)) = (&reference.quant, labels.first()) else {
            fail!(
                Hub,
                "{repository} has no model in GGUF or safetensors form; look for a GGUF conversion of it"
            );
        };
        let labels = labels.join(", ");
        fail!(Hub, "{repository} has no {asked}, only {labels}; choose one, as in {repository}:{example}");
    };
    if let Some(other) = best.iter().find(|other| other.stem != model.stem) {
        let (chosen, other) = (&model.stem, &other.stem);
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
        let models = models(paths.split(' '), &reference);
        one(&models, &reference).map_or_else(|error| error.to_string(), |model| model.paths[0].clone())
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
    fn never_picks_a_companion() {
        let companions = "mmproj-F16.gguf m.mmproj-Q8_0.gguf imatrix.gguf m-f16.imatrix.gguf mtp-m-Q4_K_M.gguf \
                          MTP/m-Q8_0.gguf m-draft-Q4_K_M.gguf";
        assert!(pick("a/m-MTP", companions).contains("has no model"));
        assert_eq!(pick("a/m-MTP", "m-MTP-Q8_0.gguf"), "m-MTP-Q8_0.gguf");
        assert_eq!(pick("a/m", "m-Q4_K_M-imatrix.gguf"), "m-Q4_K_M-imatrix.gguf");
    }
}
