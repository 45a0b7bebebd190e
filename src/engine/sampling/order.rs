//! llama.cpp's lists of samplers, and whether one gives the same tokens as the one order that preheat has.

use super::Sampling;

/// The stages, in the order in which preheat applies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Penalties,
    TopK,
    TopP,
    MinP,
    Temperature,
}

/// llama.cpp's letter and names for each sampler. Those without a stage do nothing at their default settings.
const SAMPLERS: [(char, &[&str], Option<Stage>); 10] = [
    ('e', &["penalties"], Some(Stage::Penalties)),
    ('k', &["top_k"], Some(Stage::TopK)),
    ('p', &["top_p", "nucleus"], Some(Stage::TopP)),
    ('m', &["min_p"], Some(Stage::MinP)),
    ('t', &["temperature", "temp"], Some(Stage::Temperature)),
    ('d', &["dry"], None),
    ('s', &["top_n_sigma"], None),
    ('y', &["typ_p", "typ", "typical_p"], None),
    ('x', &["xtc"], None),
    ('a', &["adaptive_p"], None),
];

/// The samplers that are to run, in order.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplerOrder(Vec<Stage>);

impl SamplerOrder {
    /// preheat's order, as llama.cpp writes it.
    pub fn usual_list() -> String {
        let stages = SAMPLERS.iter().filter(|(.., stage)| stage.is_some());
        stages.map(|(_, names, _)| names[0]).collect::<Vec<_>>().join(";")
    }

    /// Letter case, hyphens and underscores do not matter in a name.
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let plain = |name: &str| name.trim().to_ascii_lowercase().replace(['_', '-'], "");
        let stage = |name: &str| {
            let sampler =
                SAMPLERS.iter().find(|(_, names, _)| names.iter().any(|own| plain(own) == plain(name)));
            sampler.map(|sampler| sampler.2).ok_or_else(|| Self::unknown(name))
        };
        Self::new(names.into_iter().filter(|name| !name.trim().is_empty()).map(stage))
    }

    /// Reads names between semicolons or commas.
    pub fn from_list(list: &str) -> Result<Self, String> {
        Self::from_names(list.split([';', ',']))
    }

    pub fn from_letters(letters: &str) -> Result<Self, String> {
        Self::new(letters.chars().map(|letter| {
            let sampler = SAMPLERS.iter().find(|sampler| sampler.0 == letter);
            sampler.map(|sampler| sampler.2).ok_or_else(|| Self::unknown(&letter.to_string()))
        }))
    }

    fn unknown(name: &str) -> String {
        let name: String = name.chars().take(32).collect();
        format!("preheat has no sampler {name:?}; it has {}", Self::usual_list())
    }

    fn new(samplers: impl Iterator<Item = Result<Option<Stage>, String>>) -> Result<Self, String> {
        let mut stages = Vec::new();
        for stage in samplers.filter_map(Result::transpose) {
            let stage = stage?;
            if stages.contains(&stage) {
                return Err("a sampler is named twice; name each once".into());
            }
            stages.push(stage);
        }
        Ok(Self(stages))
    }

    /// Turns off the stages that are not in the list.
    pub fn restrict(&self, sampling: Sampling) -> Sampling {
        let has = |stage| self.0.contains(&stage);
        Sampling {
            repeat_last_n: if has(Stage::Penalties) { sampling.repeat_last_n } else { 0 },
            top_k: if has(Stage::TopK) { sampling.top_k } else { 0 },
            top_p: if has(Stage::TopP) { sampling.top_p } else { 1.0 },
            min_p: if has(Stage::MinP) { sampling.min_p } else { 0.0 },
            temperature: if has(Stage::Temperature) { sampling.temperature } else { 1.0 },
            ..sampling
        }
    }

    /// Whether this order leaves the same probabilities as preheat's does, at these settings.
    pub fn is_usual_for(&self, sampling: &Sampling) -> bool {
        let is_on = |stage: &Stage| match stage {
            Stage::Penalties => sampling.penalizes(),
            Stage::TopK => sampling.top_k > 0,
            Stage::TopP => sampling.top_p < 1.0,
            Stage::MinP => sampling.min_p > 0.0,
            Stage::Temperature => sampling.temperature != 1.0,
        };
        // Only the penalties change which token is the best. Top-k needs only the ranks, and min-p only the best.
        let is_greedy = self.0.contains(&Stage::Temperature) && sampling.temperature <= 0.0;
        let may_swap = |first: Stage, second: Stage| match (first, second) {
            (Stage::Penalties, _) => false,
            (Stage::TopK, Stage::MinP | Stage::Temperature) => true,
            _ => is_greedy,
        };
        let stages: Vec<_> = self.0.iter().copied().filter(is_on).collect();
        (0..stages.len()).all(|index| {
            stages[..index].iter().all(|&earlier| earlier < stages[index] || may_swap(stages[index], earlier))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_usual_unless_it_swaps_stages_that_affect_each_other() {
        let usual = Sampling::default();
        let penalized = Sampling { repeat_penalty: 1.1, ..usual };
        for (letters, sampling, expected) in [
            ("edskypmxt", penalized, true),
            ("kpmtdyx", penalized, true),
            ("kpmte", usual, true),
            ("kpmte", penalized, false),
            ("mk", usual, true),
            ("tk", usual, true),
            ("pk", usual, false),
            ("mp", usual, false),
            ("tm", usual, false),
            ("tm", Sampling { temperature: 1.0, ..usual }, true),
            ("tmpk", Sampling { temperature: 0.0, ..usual }, true),
            ("te", Sampling { temperature: 0.0, ..penalized }, false),
        ] {
            let order = SamplerOrder::from_letters(letters).unwrap();
            assert_eq!(order.is_usual_for(&sampling), expected, "{letters}");
        }
    }

    #[test]
    fn a_list_turns_off_what_it_leaves_out() {
        let order = SamplerOrder::from_list("Min-P; dry;temp").unwrap();
        let expected = Sampling { top_k: 0, top_p: 1.0, repeat_last_n: 0, ..Sampling::default() };
        assert_eq!(order.restrict(Sampling::default()), expected);
        assert!(SamplerOrder::from_list("top_k;infill").unwrap_err().contains("\"infill\""));
        assert!(SamplerOrder::from_letters("tkt").unwrap_err().contains("twice"));
    }
}
