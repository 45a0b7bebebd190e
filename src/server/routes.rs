//! The table of routes, and those that generate nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde::Serialize;
use serde_json::{Value, json};

use super::Server;
use super::answer::{Api, answer, new_id};
use super::anthropic::Anthropic;
use super::failure::{Failure, Outcome, json_response};
use super::fields::Fields;
use super::limits::too_large;
use super::openai::{Chat, Completion};
use super::question::{check_ids, spell};
use super::worker::{Phase, Status};
use crate::size::{MIB, Size};
use crate::text::Special;

/// The most text that is tokenized only to be counted or shown, and so is not bounded by the context.
const MAX_TEXT: Size = Size(2 * MIB);

type Shared = State<Arc<Server>>;

pub fn router(server: &Arc<Server>) -> Router {
    let missing = |status, message: &'static str| move || async move { Failure::new(status, message) };
    Router::new()
        .route("/", get(page))
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .route("/props", get(props))
        .route("/metrics", get(metrics))
        .route("/residency", get(residency))
        .route("/models", get(models))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(server): Shared| json_response(model(&server))))
        .route("/chat/completions", post(answer::<Chat>))
        .route("/v1/chat/completions", post(answer::<Chat>))
        .route("/v1/completions", post(answer::<Completion>))
        .route("/v1/messages", post(answer::<Anthropic>))
        .route("/v1/messages/count_tokens", about_text(count_tokens))
        .route("/apply-template", about_text(apply_template))
        .route("/tokenize", about_text(tokenize))
        .route("/detokenize", about_text(detokenize))
        .fallback(missing(StatusCode::NOT_FOUND, "there is no such route; chats go to /v1/chat/completions"))
        .method_not_allowed_fallback(missing(
            StatusCode::METHOD_NOT_ALLOWED,
            "this route takes another method",
        ))
        .with_state(Arc::clone(server))
}

/// A route that needs no weights, and so answers also while they load or sleep.
fn about_text(work: fn(&Arc<Server>, Fields) -> Outcome) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, body: Body| async move {
        let ((body, _held), shared) = (server.pools.receive(body).await?, Arc::clone(&server));
        server.pools.prepare(body, move |fields| work(&shared, fields)).await
    })
}

fn check_size(text: &str) -> Outcome<&str> {
    if text.len() as u64 > MAX_TEXT.0 {
        return Err(too_large(format!("the text is larger than this route's limit of {MAX_TEXT}; split it")));
    }
    Ok(text)
}

fn count_tokens(server: &Arc<Server>, fields: Fields) -> Outcome {
    let text = Anthropic::read(server, fields)?.1.text(server)?;
    Ok(json_response(json!({ "input_tokens": server.tokenizer.encode_prompt(check_size(&text)?)?.len() })))
}

fn apply_template(server: &Arc<Server>, fields: Fields) -> Outcome {
    Ok(json_response(json!({ "prompt": Chat::read(server, fields)?.1.text(server)? })))
}

fn tokenize(server: &Arc<Server>, mut fields: Fields) -> Outcome {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Token<'a> {
        Id(u32),
        Text { id: u32, piece: &'a str },
        Bytes { id: u32, piece: &'a [u8] },
    }
    /// Written one by one, since there may be millions.
    struct Tokens<'a>(&'a [u32], &'a dyn Fn(&u32) -> Token<'a>);
    impl Serialize for Tokens<'_> {
        fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
            out.collect_seq(self.0.iter().map(self.1))
        }
    }

    let (tokenizer, text) = (&server.tokenizer, fields.require::<String>("content")?);
    let special = if fields.take("parse_special")? == Some(false) { Special::AsText } else { Special::Parse };
    let mut ids = tokenizer.encode(check_size(&text)?, special)?;
    if fields.take("add_special")? == Some(true) && tokenizer.adds_bos() {
        ids.splice(..0, tokenizer.bos());
    }
    let with_pieces = fields.take("with_pieces")? == Some(true);
    let token = |&id: &u32| match str::from_utf8(tokenizer.spelling(id)) {
        _ if !with_pieces => Token::Id(id),
        Ok(piece) => Token::Text { id, piece },
        Err(_) => Token::Bytes { id, piece: tokenizer.spelling(id) },
    };
    Ok(json_response(std::collections::BTreeMap::from([("tokens", Tokens(&ids, &token))])))
}

fn detokenize(server: &Arc<Server>, mut fields: Fields) -> Outcome {
    let tokens: Vec<u32> = fields.require("tokens")?;
    check_ids(&server.tokenizer, &tokens)?;
    Ok(json_response(json!({ "content": spell(&server.tokenizer, &tokens) })))
}

/// The page's own script and style run, by a nonce, and nothing else does or is fetched.
async fn page() -> Response {
    let nonce = [new_id(), new_id(), new_id()].concat();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    );
    let headers =
        [(header::CONTENT_TYPE, "text/html; charset=utf-8"), (header::CONTENT_SECURITY_POLICY, &policy)];
    (headers, include_str!("page.html").replace("NONCE", &nonce)).into_response()
}

fn progress(Status { meter, .. }: &Status) -> Value {
    let total_bytes = meter.total_bytes.load(Relaxed);
    json!({
        "bytes": meter.bytes.load(Relaxed).min(total_bytes),
        "total_bytes": total_bytes,
        "experts": meter.experts.load(Relaxed),
        "total_experts": meter.total_experts.load(Relaxed),
    })
}

/// A server that sleeps or wakes is healthy: it is requests that wake it, and they wait for that.
async fn health(State(server): Shared) -> Response {
    let status = server.status();
    if status.phase != Phase::Loading {
        return json_response(json!({ "status": "ok", "state": status.phase }));
    }
    let mut body = Failure::unavailable("the model is loading and warming").for_openai();
    (body["state"], body["progress"]) = (json!(status.phase), progress(&status));
    (StatusCode::SERVICE_UNAVAILABLE, json_response(body)).into_response()
}

fn model(server: &Server) -> Value {
    let meta = json!({ "n_ctx": server.status().context, "n_vocab": server.tokenizer.len() });
    json!({ "id": server.config.name, "object": "model", "created": 0, "owned_by": "preheat", "meta": meta })
}

async fn models(State(server): Shared) -> Response {
    json_response(json!({ "object": "list", "data": [model(&server)] }))
}

async fn props(State(server): Shared) -> Response {
    let (status, config) = (server.status(), &server.config);
    let (sampling, most_tokens) = (config.defaults.sampling, config.defaults.most_tokens);
    let params = json!({
        "n_predict": i64::try_from(most_tokens).unwrap_or(-1),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": sampling.repeat_last_n,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    });
    json_response(json!({
        "default_generation_settings": { "n_ctx": status.context, "params": params },
        "total_slots": config.capacity.sequences,
        "model_alias": config.name,
        "chat_template": server.template.source(),
        "modalities": { "vision": false, "audio": false },
        "is_sleeping": status.phase == Phase::Sleeping,
        "build_info": concat!("preheat ", env!("CARGO_PKG_VERSION")),
        "plan": *status.plan,
    }))
}

/// The status, with the requests that came during the present batch counted as waiting.
fn present(server: &Server) -> Status {
    let mut status = server.status().clone();
    status.load.waiting += server.commands.len();
    status
}

async fn metrics(State(server): Shared) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], server.metrics.text(&present(&server))).into_response()
}

async fn residency(State(server): Shared) -> Response {
    #[derive(Serialize)]
    struct WithLayers<T> {
        #[serde(flatten)]
        rest: Value,
        layers: T,
    }
    let status @ Status { experts, load, tally, .. } = &present(&server);
    let tiers = experts
        .totals()
        .map(|(name, count, bytes)| json!({ "name": name, "experts": count, "bytes": bytes }));
    let rest = json!({
        "state": status.phase,
        "progress": progress(status),
        "tiers": tiers.collect::<Vec<_>>(),
        "uses": tally.uses,
        "hits": tally.hits,
        "disk_bytes": tally.disk_bytes,
        "running": load.running,
        "waiting": load.waiting,
        "timings": status.last_usage.map(|usage| usage.timings()),
    });
    json_response(WithLayers { rest, layers: &experts.layers })
}
