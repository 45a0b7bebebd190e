//! The options of a request that all protocols write in the same way.

use serde_json::{Map, Value, json};

use super::{Fields, check_text_size, reasoning};
use crate::engine::sampling::{Chain, DrySettings, RANDOM_SEED, SamplerOrder, Sampling};
use crate::server::Model;
use crate::server::failure::{Outcome, refuse};
use crate::session::RequestOptions;
use crate::text::Special;

const MAX_TOP_LOGPROBS: usize = 64;

/// The server's defaults, changed by the fields that the request gives.
pub fn read(model: &Model, fields: &mut Fields) -> Outcome<RequestOptions> {
    let mut options = model.config.defaults.clone();
    options.sampling = sampling(fields, options.sampling)?;
    options.chain = chain(fields, options.chain)?;
    options.sampling.check().and_then(|()| options.chain.check()).map_err(|error| model.refusal(error))?;
    // A negative number means that there is no limit.
    if let Some(tokens) = fields.take_any::<i64>(&["max_completion_tokens", "max_tokens", "n_predict"])? {
        options.max_tokens = tokens.try_into().unwrap_or(usize::MAX);
    }
    options.ignore_eos = fields.take("ignore_eos")?.unwrap_or(options.ignore_eos);
    options.cache_prompt = fields.take("cache_prompt")?.unwrap_or(options.cache_prompt);
    options.logit_bias = logit_bias(model, fields)?.unwrap_or(options.logit_bias);
    options.stops = stops(fields)?.unwrap_or(options.stops);
    options.logprobs = top_logprobs(fields)?;
    read_constraint(fields, &mut options)?;
    options.template_variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    reasoning::read(fields, &mut options)?;
    Ok(options)
}

fn sampling(fields: &mut Fields, defaults: Sampling) -> Outcome<Sampling> {
    let repeat_penalty = fields.take_any(&["repeat_penalty", "repetition_penalty"])?;
    let seed = match fields.take::<i128>("seed")? {
        None => defaults.seed,
        Some(seed) if seed == -1 || seed == i128::from(RANDOM_SEED) => None,
        // OpenAI's clients send other negative numbers as seeds.
        Some(seed) => Some(seed as u64),
    };
    Ok(Sampling {
        temperature: fields.take("temperature")?.unwrap_or(defaults.temperature),
        top_k: fields.take("top_k")?.unwrap_or(defaults.top_k),
        top_p: fields.take("top_p")?.unwrap_or(defaults.top_p),
        min_p: fields.take("min_p")?.unwrap_or(defaults.min_p),
        repeat_penalty: repeat_penalty.unwrap_or(defaults.repeat_penalty),
        repeat_last_n: fields.take("repeat_last_n")?.unwrap_or(defaults.repeat_last_n),
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(defaults.presence_penalty),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(defaults.frequency_penalty),
        seed,
    })
}

fn chain(fields: &mut Fields, defaults: Chain) -> Outcome<Chain> {
    Ok(Chain {
        order: sampler_order(fields)?.unwrap_or(defaults.order),
        dry: dry(fields, defaults.dry)?,
        top_n_sigma: fields.take("top_n_sigma")?.unwrap_or(defaults.top_n_sigma),
        typical_p: fields.take_any(&["typical_p", "typ_p"])?.unwrap_or(defaults.typical_p),
        xtc_probability: fields.take("xtc_probability")?.unwrap_or(defaults.xtc_probability),
        xtc_threshold: fields.take("xtc_threshold")?.unwrap_or(defaults.xtc_threshold),
    })
}

fn dry(fields: &mut Fields, defaults: DrySettings) -> Outcome<DrySettings> {
    const BREAKERS: &str = "dry_sequence_breakers";
    // Some clients write the list as a text of JSON. Any other text is one breaker.
    if let Some(text) = fields.peek(BREAKERS).and_then(Value::as_str) {
        let list: Vec<String> = serde_json::from_str(text).unwrap_or_else(|_| vec![text.into()]);
        fields.set(BREAKERS, list);
    }
    Ok(DrySettings {
        multiplier: fields.take("dry_multiplier")?.unwrap_or(defaults.multiplier),
        base: defaults.base_or(fields.take("dry_base")?),
        allowed_length: fields.take("dry_allowed_length")?.unwrap_or(defaults.allowed_length),
        penalty_last_n: fields.take("dry_penalty_last_n")?.unwrap_or(defaults.penalty_last_n),
        breakers: fields.take::<Vec<String>>(BREAKERS)?.map_or(defaults.breakers, Into::into),
    })
}

/// Reads llama-server's `samplers`, which is a list of names or a string of letters.
fn sampler_order(fields: &mut Fields) -> Outcome<Option<SamplerOrder>> {
    let order = match fields.peek("samplers") {
        None => return Ok(None),
        Some(Value::String(letters)) => SamplerOrder::from_letters(letters),
        Some(_) => {
            let names: Vec<String> = fields.require("samplers")?;
            // llama.cpp has dropped this sampler, and older presets still list it.
            SamplerOrder::from_names(names.iter().map(String::as_str).filter(|&name| name != "tfs_z"))
        }
    };
    match order {
        Ok(order) => Ok(Some(order)),
        Err(cause) => refuse!("`samplers` is wrong: {cause}"),
    }
}

/// As in llama-server, an empty list leaves the server's own stop strings in place.
fn stops(fields: &mut Fields) -> Outcome<Option<Vec<String>>> {
    let mut stops: Vec<String> = match fields.peek("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take_any(&["stop", "stop_sequences"])?.unwrap_or_default(),
    };
    stops.retain(|stop| !stop.is_empty());
    Ok((!stops.is_empty()).then_some(stops))
}

/// Reads OpenAI's object from ids to numbers, or llama-server's list of pairs. As in llama-server, `false` bans a
/// token, and a text stands for each of its tokens.
fn logit_bias(model: &Model, fields: &mut Fields) -> Outcome<Option<Vec<(u32, f32)>>> {
    let pairs: Vec<(Value, Value)> = match fields.peek("logit_bias") {
        None => return Ok(None),
        Some(Value::Object(_)) => {
            let biases: Map<_, _> = fields.require("logit_bias")?;
            let id_or_text = |key: String| key.parse::<i64>().map_or_else(|_| key.into(), Value::from);
            biases.into_iter().map(|(key, bias)| (id_or_text(key), bias)).collect()
        }
        Some(_) => fields.require("logit_bias")?,
    };
    let mut biases = Vec::new();
    for (target, bias) in pairs {
        let bias = match bias {
            Value::Bool(false) => Some(f32::NEG_INFINITY),
            bias => bias.as_f64().map(|bias| bias as f32).filter(|bias| bias.is_finite()),
        };
        let tokens = match target {
            Value::String(text) => {
                check_text_size(&text)?;
                let tokens = model.preprocessor.tokenizer().encode(&text, Special::AsText);
                Some(tokens.map_err(|error| model.refusal(error))?)
            }
            id => serde_json::from_value(id).ok().map(|token| vec![token]),
        };
        let Some((tokens, bias)) = tokens.zip(bias) else {
            refuse!("`logit_bias` is wrong: write it as in {{\"50256\": -100}}")
        };
        biases.extend(tokens.into_iter().map(|token| (token, bias)));
    }
    Ok(Some(biases))
}

/// If log probabilities are wanted, the number of alternatives to report for each token.
fn top_logprobs(fields: &mut Fields) -> Outcome<Option<usize>> {
    let alternatives = fields.take_any(&["top_logprobs", "n_probs"])?.filter(|&count| count > 0);
    let count = if fields.peek("logprobs").is_some_and(Value::is_number) {
        fields.take("logprobs")?
    } else {
        match fields.take("logprobs")? {
            Some(true) => alternatives.or(Some(0)),
            Some(false) => None,
            None => alternatives,
        }
    };
    if let Some(count) = count.filter(|&count| count > MAX_TOP_LOGPROBS) {
        refuse!("`logprobs` asks for {count} alternatives, and the limit is {MAX_TOP_LOGPROBS}");
    }
    Ok(count)
}

/// A request's schema replaces the server's grammar, and its grammar the server's schema.
fn read_constraint(fields: &mut Fields, options: &mut RequestOptions) -> Outcome<()> {
    let schema = schema(fields, options)?;
    let grammar = fields.take::<String>("grammar")?.filter(|text| !text.trim().is_empty());
    if schema.is_some() || grammar.is_some() {
        options.schema = schema;
        options.grammar = grammar;
    }
    Ok(())
}

/// Reads llama-server's `json_schema`, and OpenAI's `response_format`, which overrides it if it has a schema.
fn schema(fields: &mut Fields, options: &mut RequestOptions) -> Outcome<Option<Value>> {
    let mut schema = fields.take::<Value>("json_schema")?;
    let mut format = fields.object("response_format")?;
    match format.take::<String>("type")?.as_deref() {
        None | Some("text") => {}
        Some("json_object" | "json_schema") => {
            let mut wrapper = format.object("json_schema")?;
            options.is_schema_strict = wrapper.take("strict")?.or(format.take("strict")?) == Some(true);
            schema = wrapper.take("schema")?.or(format.take("schema")?).or(schema).or(Some(json!({})));
        }
        Some(other) => {
            refuse!("`response_format.type` is {other:?} but must be text, json_object or json_schema")
        }
    }
    // As in llama-server, an empty schema means any object.
    Ok(schema.map(|schema| if schema == json!({}) { json!({ "type": "object" }) } else { schema }))
}
