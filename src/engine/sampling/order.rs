//! llama.cpp's lists of samplers, which say which stages run and in what order.

use super::Sampling;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    Typical,
    TopP,
    MinP,
    Xtc,
    Temperature,
}

/// llama.cpp's letter and names for each sampler, in its usual order. One without a stage does nothing at its default
/// settings.
const SAMPLERS: [(char, &[&str], Option<Stage>); 10] = [
    ('e', &["penalties"], Some(Stage::Penalties)),
    ('d', &["dry"], Some(Stage::Dry)),
    ('s', &["top_n_sigma"], Some(Stage::TopNSigma)),
    ('k', &["top_k"], Some(Stage::TopK)),
    ('y', &["typ_p", "typ", "typical_p", "typical"], Some(Stage::Typical)),
    ('p', &["top_p", "nucleus"], Some(Stage::TopP)),
    ('m', &["min_p"], Some(Stage::MinP)),
    ('x', &["xtc"], Some(Stage::Xtc)),
    ('t', &["temperature", "temp"], Some(Stage::Temperature)),
    ('a', &["adaptive_p"], None),
];

/// The samplers that are to run, in order.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplerOrder(pub(super) Vec<Stage>);

impl Default for SamplerOrder {
    fn default() -> Self {
        Self(SAMPLERS.iter().filter_map(|sampler| sampler.2).collect())
    }
}

impl SamplerOrder {
    /// The samplers as llama.cpp names them.
    pub fn names(&self) -> Vec<&'static str> {
        let find = |&stage: &Stage| SAMPLERS.iter().find(|sampler| sampler.2 == Some(stage));
        self.0.iter().filter_map(find).map(|(_, names, _)| names[0]).collect()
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
        format!("preheat has no sampler {name:?}; it has {}", Self::default().names().join(";"))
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_turns_off_what_it_leaves_out() {
        let order = SamplerOrder::from_list("Min-P; dry;temp").unwrap();
        assert_eq!(order.names(), ["min_p", "dry", "temperature"]);
        let expected = Sampling { top_k: 0, top_p: 1.0, repeat_last_n: 0, ..Sampling::default() };
        assert_eq!(order.restrict(Sampling::default()), expected);
        assert!(SamplerOrder::from_list("top_k;infill").unwrap_err().contains("\"infill\""));
        assert!(SamplerOrder::from_letters("tkt").unwrap_err().contains("twice"));
    }
}
