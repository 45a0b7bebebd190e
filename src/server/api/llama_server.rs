//! The routes that only llama-server has, and the `timings` that it adds to OpenAI's answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};

use super::openai::Chat;
use super::{Api, Fields, check_text_size};
use crate::server::Server;
use crate::server::failure::{Outcome, json_response};
use crate::server::worker::Phase;
use crate::session::Usage;
use crate::text::{Special, Tokenizer};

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

pub fn apply_template(server: &Arc<Server>, fields: Fields) -> Outcome {
    let (_, request) = Chat::read(server, fields)?;
    let prompt = server.preprocessor.render(&request).map_err(|error| server.refusal(error))?;
    Ok(json_response(json!({ "prompt": prompt })))
}

/// The answer of `/tokenize`. It is serialized token by token, since there may be millions.
struct Tokens<'a> {
    tokenizer: &'a Tokenizer,
    ids: &'a [u32],
    with_pieces: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Token<'a> {
    Id(u32),
    Text { id: u32, piece: &'a str },
    Bytes { id: u32, piece: &'a [u8] },
}

impl Serialize for Tokens<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.ids.iter().map(|&id| {
            let bytes = self.tokenizer.piece_with_special(id);
            match str::from_utf8(bytes) {
                _ if !self.with_pieces => Token::Id(id),
                Ok(piece) => Token::Text { id, piece },
                Err(_) => Token::Bytes { id, piece: bytes },
            }
        }))
    }
}

pub fn tokenize(server: &Arc<Server>, mut fields: Fields) -> Outcome {
    let tokenizer = server.preprocessor.tokenizer();
    let text: String = fields.require("content")?;
    let special = if fields.take("parse_special")? == Some(false) { Special::AsText } else { Special::Parse };
    check_text_size(&text)?;
    let mut ids = tokenizer.encode(&text, special).map_err(|error| server.refusal(error))?;
    if fields.take("add_special")? == Some(true) && tokenizer.adds_bos() {
        ids.splice(..0, tokenizer.bos());
    }
    let with_pieces = fields.take("with_pieces")? == Some(true);
    Ok(json_response(BTreeMap::from([("tokens", Tokens { tokenizer, ids: &ids, with_pieces })])))
}

pub fn detokenize(server: &Arc<Server>, mut fields: Fields) -> Outcome {
    let tokens: Vec<u32> = fields.require("tokens")?;
    let text = server.preprocessor.detokenize(&tokens).map_err(|error| server.refusal(error))?;
    Ok(json_response(json!({ "content": text })))
}

pub async fn props(State(server): State<Arc<Server>>) -> Response {
    let config = &server.config;
    let sampling = config.defaults.sampling;
    let params = json!({
        "n_predict": i64::try_from(config.defaults.max_tokens).unwrap_or(-1),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": sampling.repeat_last_n,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    });
    let status = server.status();
    json_response(json!({
        "default_generation_settings": { "n_ctx": status.context, "params": params },
        "total_slots": config.capacity.sequences,
        "model_alias": config.name,
        "chat_template": server.preprocessor.template_source(),
        "modalities": { "vision": false, "audio": false },
        "is_sleeping": status.phase == Phase::Sleeping,
        "build_info": concat!("preheat ", env!("CARGO_PKG_VERSION")),
        "plan": *status.plan,
    }))
}
