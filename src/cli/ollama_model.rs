//! A model of Ollama's that `-m` names: finding it, and taking defaults from its Modelfile.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::sampling_flags::fixed_seed;
use crate::engine::sampling::{Chain, Sampling};
use crate::error::{Result, fail};
use crate::hub::ollama::{self, Model, Name};
use crate::session::RequestOptions;

/// The parameters that preheat has. The others size Ollama's own runner, or tune samplers that preheat lacks.
#[derive(Default, Deserialize)]
pub struct Parameters {
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_last_n: Option<i32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<i64>,
    num_predict: Option<i64>,
    stop: Option<Vec<String>>,
}

impl Parameters {
    pub fn chain_over(&self, defaults: Chain) -> Chain {
        Chain { typical_p: self.typical_p.unwrap_or(defaults.typical_p), ..defaults }
    }

    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(defaults.repeat_penalty),
            repeat_last_n: self.repeat_last_n.unwrap_or(defaults.repeat_last_n),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            seed: self.seed.and_then(fixed_seed),
        }
    }
}

/// Ollama's model of this name, unless a file has the name too.
pub fn find(path: &Path) -> Result<Option<Model>> {
    let name = path.to_str().filter(|_| path.symlink_metadata().is_err()).and_then(Name::parse);
    let Some(name) = name else { return Ok(None) };
    if let Some(model) = ollama::find(&name)? {
        return Ok(Some(model));
    }
    let text = path.to_string_lossy();
    if text.to_ascii_lowercase().ends_with(".gguf") {
        return Ok(None);
    }
    let names = ollama::models().into_iter().map(|model| model.name);
    let others =
        Vec::from_iter(names.filter(|other| Name::parse(other).is_some_and(|it| it.is_same_model(&name))));
    if !others.is_empty() {
        fail!(Input, "Ollama has not downloaded {name}; it has {}", others.join(", "));
    }
    if let Some(folder) = ollama::forbidden_folder() {
        let folder = folder.display();
        fail!(
            Input,
            "there is no file {text}, and Ollama's {folder} may not be read; join the group `ollama`"
        );
    }
    if text.contains(':') {
        fail!(
            Input,
            "there is no file {text}, and Ollama has no such model; get it with `ollama pull {text}`, set \
             OLLAMA_MODELS to Ollama's folder, or name a Hugging Face repository with -hf"
        );
    }
    Ok(None)
}

/// Puts the Modelfile's settings in place of those that no flag has set, but for its sampling, which it returns.
pub fn apply_modelfile(model: &Model, options: &mut RequestOptions) -> Result<Parameters> {
    let modelfile = &model.modelfile;
    let parameters = match Parameters::deserialize(&modelfile.parameters) {
        Ok(parameters) => parameters,
        Err(cause) => {
            fail!(Model, "a parameter of Ollama's {} is wrong: {cause}; create it again", model.name)
        }
    };
    if options.stops.is_empty() {
        options.stops = parameters.stop.clone().unwrap_or_default();
        options.stops.retain(|stop| !stop.is_empty());
    }
    if let Some(tokens @ 1..) = parameters.num_predict
        && options.max_tokens == usize::MAX
    {
        options.max_tokens = tokens as usize;
    }
    if !modelfile.system.is_empty() {
        options.preset_messages.push(json!({ "role": "system", "content": modelfile.system }));
    }
    options.preset_messages.extend(modelfile.messages.iter().cloned());
    Ok(parameters)
}
