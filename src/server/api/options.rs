//! The parts of a request that all protocols write in the same way.

use serde_json::{Map, Value};

use super::Fields;
use crate::engine::sampling::Sampling;
use crate::server::Server;
use crate::server::failure::{Failure, Outcome, refuse};
use crate::session::{Prompt, RequestOptions};

/// Makes a prompt of messages in OpenAI's shape. If the last is the assistant's, the model continues it.
pub fn chat_prompt(messages: Vec<Value>) -> Outcome<Prompt> {
    let Some(last) = messages.last() else { refuse!("`messages` is missing or empty; send at least one") };
    let has_calls = last["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
    Ok(if last["role"] == "assistant" && !has_calls {
        Prompt::OpenChat(messages)
    } else {
        Prompt::Chat(messages)
    })
}

/// The server's defaults, changed by the fields that the request gives.
pub fn read(server: &Server, fields: &mut Fields) -> Outcome<RequestOptions> {
    fields.check_supported()?;
    let mut options = server.config.defaults.clone();
    options.sampling = sampling(fields, options.sampling)?;
    options.sampling.check().map_err(|error| server.refusal(error))?;
    // For both limits, a negative number means that there is none.
    if let Some(tokens) = fields.take_any::<i64>(&["max_completion_tokens", "max_tokens", "n_predict"])? {
        options.max_tokens = tokens.try_into().unwrap_or(usize::MAX);
    }
    if let Some(tokens) = fields.take_any::<i64>(&["reasoning_budget_tokens", "thinking_budget_tokens"])? {
        options.reasoning_budget = tokens.try_into().ok();
    }
    options.ignore_eos = fields.take("ignore_eos")?.unwrap_or(options.ignore_eos);
    options.cache_prompt = fields.take("cache_prompt")?.unwrap_or(options.cache_prompt);
    options.logit_bias = logit_bias(fields)?;
    options.stops = stops(fields)?;
    options.schema = fields.take("json_schema")?.or(options.schema);
    options.template_variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    Ok(options)
}

fn sampling(fields: &mut Fields, defaults: Sampling) -> Outcome<Sampling> {
    let repeat_penalty = fields.take_any(&["repeat_penalty", "repetition_penalty"])?;
    let seed = match fields.take::<i128>("seed")? {
        None => defaults.seed,
        // Only -1 asks for a random seed. OpenAI's clients send other negative numbers as seeds.
        Some(-1) => None,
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

fn stops(fields: &mut Fields) -> Outcome<Vec<String>> {
    Ok(match fields.peek("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take_any(&["stop", "stop_sequences"])?.unwrap_or_default(),
    })
}

/// Reads OpenAI's object from ids to numbers, or llama-server's list of pairs, in which `false` bans a token.
fn logit_bias(fields: &mut Fields) -> Outcome<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match fields.peek("logit_bias") {
        Some(Value::Object(_)) => {
            let biases: Map<_, _> = fields.require("logit_bias")?;
            biases.into_iter().map(|(id, bias)| (id.parse::<u32>().ok().into(), bias)).collect()
        }
        _ => fields.take("logit_bias")?.unwrap_or_default(),
    };
    let read_pair = |(id, bias): (Value, Value)| {
        let token = u32::try_from(id.as_u64()?).ok()?;
        if bias == false {
            return Some((token, f32::NEG_INFINITY));
        }
        let bias = bias.as_f64()? as f32;
        bias.is_finite().then_some((token, bias))
    };
    let biases = pairs.into_iter().map(read_pair).collect::<Option<_>>();
    biases.ok_or_else(|| Failure::bad_request("`logit_bias` is wrong: write it as in {\"50256\": -100}"))
}
