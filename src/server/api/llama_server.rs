//! The routes that only llama-server has, and what it adds to OpenAI's answers.

mod completion;
mod slots;
mod tokens;

use std::sync::Arc;

use axum::extract::{Query, State};
pub use completion::NativeCompletion;
use serde_json::{Value, json};
pub use slots::slots;
pub use tokens::{detokenize, tokenize};

use super::openai::Chat;
use super::{Api, Fields};
use crate::engine::sampling::RANDOM_SEED;
use crate::server::failure::{Outcome, json_response};
use crate::server::model::Phase;
use crate::server::models::{Models, Wanted};
use crate::server::{Model, Server};
use crate::session::{Progress, RequestOptions, Usage};

const BUILD_INFO: &str = concat!("preheat ", env!("CARGO_PKG_VERSION"));

pub fn timings(usage: &Usage) -> Value {
    let prefill_ms = 1e3 * usage.prefill_time.as_secs_f64();
    let decode_ms = 1e3 * usage.decode_time.as_secs_f64();
    let mut timings = json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prefill_tokens(),
        "prompt_ms": prefill_ms,
        "prompt_per_token_ms": prefill_ms / usage.prefill_tokens().max(1) as f64,
        "prompt_per_second": usage.prefill_per_second(),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": decode_ms,
        "predicted_per_token_ms": decode_ms / usage.decode_tokens().max(1) as f64,
        "predicted_per_second": usage.decode_per_second(),
    });
    if usage.drafts.drafted > 0 {
        timings["draft_n"] = usage.drafts.drafted.into();
        timings["draft_n_accepted"] = usage.drafts.accepted.into();
    }
    timings
}

pub fn prompt_progress(progress: Progress) -> Value {
    json!({
        "total": progress.prompt_tokens,
        "cache": progress.cached_tokens,
        "processed": progress.done_tokens,
        "time_ms": progress.elapsed.as_millis() as u64,
    })
}

fn generation_settings(options: &RequestOptions) -> Value {
    let RequestOptions { sampling, chain, .. } = options;
    json!({
        "n_predict": i64::try_from(options.max_tokens).unwrap_or(-1),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": sampling.repeat_last_n,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_n_sigma": chain.top_n_sigma,
        "typical_p": chain.typical_p,
        "xtc_probability": chain.xtc_probability,
        "xtc_threshold": chain.xtc_threshold,
        "dry_multiplier": chain.dry.multiplier,
        "dry_base": chain.dry.base,
        "dry_allowed_length": chain.dry.allowed_length,
        "dry_penalty_last_n": chain.dry.penalty_last_n,
        "dry_sequence_breakers": *chain.dry.breakers,
        "samplers": chain.order.names(),
        "seed": sampling.seed.unwrap_or(RANDOM_SEED),
        "ignore_eos": options.ignore_eos,
        "n_probs": options.logprobs.unwrap_or(0),
        "stop": options.stops,
        "grammar": options.grammar.as_deref().unwrap_or_default(),
    })
}

pub fn apply_template(model: &Arc<Model>, fields: Fields) -> Outcome {
    let prompt = Chat::read(model, fields)?.1.render(model)?;
    Ok(json_response(json!({ "prompt": prompt })))
}

pub async fn props(State(server): State<Arc<Server>>, Query(wanted): Query<Wanted>) -> Outcome {
    if let (Models::Several(router), None) = (&server.models, &wanted.name) {
        let max_loaded = Some(router.config.max_loaded).filter(|&count| count < usize::MAX);
        return Ok(json_response(json!({
            "role": "router",
            "max_instances": max_loaded.unwrap_or(0),
            "models_autoload": router.config.autoloads,
            "build_info": BUILD_INFO,
        })));
    }
    let (model, _lease) = server.models.open(&wanted).await?;
    let config = &model.config;
    let params = generation_settings(&config.defaults);
    let status = model.status();
    Ok(json_response(json!({
        "default_generation_settings": { "n_ctx": status.context, "params": params },
        "total_slots": config.capacity.sequences,
        "model_alias": config.name,
        "chat_template": model.preprocessor.template_source(),
        "modalities": { "vision": false, "audio": false },
        "is_sleeping": status.phase == Phase::Sleeping,
        "build_info": BUILD_INFO,
        "plan": *status.plan,
    })))
}
