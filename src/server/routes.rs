//! The table of routes, and preheat's own ones, which show how the server is doing.

pub mod page;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::answer::answer;
use super::api::Fields;
use super::api::anthropic::{self, Anthropic};
use super::api::llama_server::{self, NativeCompletion};
use super::api::openai::{self, Chat, Completion};
use super::api::responses::{self, Responses};
use super::api::{embeddings, model_list, ollama, rerank};
use super::failure::{Failure, Outcome, json_response};
use super::model::{Phase, Status};
use super::models::{Models, Wanted};
use super::{Model, Server};
use crate::os;
use crate::timeline::{Resource, TimeSplit};

type Shared = State<Arc<Server>>;

/// The routes of other servers that preheat lacks, each with what to do instead. A route may begin with `/v1`, and may
/// have more after it.
const LACKING: &[(&[&str], &str)] = &[
    (&["responses/compact"], "have the model summarize the chat in an ordinary request"),
    (&["responses"], "responses are not stored, so keep each answer in the client"),
    (
        &["api/create", "api/blobs", "api/copy"],
        "do that with Ollama, whose models are used in place, or give a model its names and defaults in --models-preset",
    ),
    (
        &["api/delete"],
        "remove the model with `ollama rm` on Ollama's own server or with `hf cache rm`, or delete its file",
    ),
    (&["api/push"], "upload the model with Ollama or `hf upload`"),
    (&["models/sse"], "poll /models"),
    (&["infill"], "send /completion a prompt with the model's own tokens for filling in"),
    (&["audio"], "only text is read and generated; use another server for this"),
    (
        &["slots"],
        "prompts are cached without saving, restoring or erasing slots, and --cache-disk keeps them over a restart",
    ),
    (&["lora-adapters"], "merge the adapter into the model first"),
    (&["chat/completions/control"], "limit the reasoning with reasoning_budget_tokens"),
    (&["stream", "streams"], "a stream ends with its connection, so send the request again"),
    (&["tools", "cors-proxy"], "run tools in the client"),
];

pub fn router(server: &Arc<Server>) -> Router {
    let wrong_method =
        || async { Failure::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method") };
    page::routes()
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .route("/props", get(llama_server::props))
        .route("/slots", get(llama_server::slots))
        .route("/metrics", get(metrics))
        .route("/residency", get(residency))
        .route("/models", get(model_list::models))
        .route("/models/load", post(model_list::load))
        .route("/models/unload", post(model_list::unload))
        .route("/v1/models", get(model_list::models))
        .route("/v1/models/{*name}", get(model_list::model))
        .route("/chat/completions", post(answer::<Chat>))
        .route("/v1/chat/completions", post(answer::<Chat>))
        .route("/chat/completions/input_tokens", text_route(openai::input_tokens))
        .route("/v1/chat/completions/input_tokens", text_route(openai::input_tokens))
        .route("/v1/completions", post(answer::<Completion>))
        .route("/completion", post(answer::<NativeCompletion>))
        .route("/completions", post(answer::<NativeCompletion>))
        .route("/responses", post(answer::<Responses>))
        .route("/v1/responses", post(answer::<Responses>))
        .route("/responses/input_tokens", text_route(responses::input_tokens))
        .route("/v1/responses/input_tokens", text_route(responses::input_tokens))
        .route("/v1/messages", post(answer::<Anthropic>))
        .route("/v1/messages/count_tokens", text_route(anthropic::count_tokens))
        .route("/v1/embeddings", post(embeddings::openai))
        .route("/embedding", post(embeddings::native))
        .route("/embeddings", post(embeddings::native))
        .route("/rerank", post(rerank::rerank))
        .route("/reranking", post(rerank::rerank))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v1/reranking", post(rerank::rerank))
        .route("/apply-template", text_route(llama_server::apply_template))
        .route("/tokenize", text_route(llama_server::tokenize))
        .route("/detokenize", text_route(llama_server::detokenize))
        .route("/api/chat", post(ollama::answer::<true>))
        .route("/api/generate", post(ollama::answer::<false>))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embeddings))
        .route("/api/tags", get(ollama::tags))
        .route("/api/ps", get(ollama::ps))
        .route("/api/show", post(ollama::show))
        .route("/api/pull", post(ollama::pull))
        .route("/api/version", get(ollama::version))
        .fallback(missing)
        .method_not_allowed_fallback(wrong_method)
        .with_state(Arc::clone(server))
}

/// The status is 404 and not 501, because clients repeat a request after a 5xx, and try another route after a 404.
async fn missing(uri: Uri) -> Failure {
    let path = uri.path().strip_prefix("/v1").unwrap_or(uri.path());
    let path = format!("{path}/");
    let mut all = LACKING.iter().flat_map(|(routes, remedy)| routes.iter().map(move |route| (route, remedy)));
    let message = match all.find(|(route, _)| path.starts_with(&format!("/{route}/"))) {
        Some((_, remedy)) => format!("preheat does not have the route {}; {remedy}", uri.path()),
        None => "there is no such route; chats go to /v1/chat/completions".into(),
    };
    Failure::new(StatusCode::NOT_FOUND, message)
}

/// A route that needs no weights.
fn text_route(work: fn(&Arc<Model>, Fields) -> Outcome) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, body: Body| async move {
        let (body, _memory) = server.pools.receive(body).await?;
        let (model, _lease) = server.models.open(&Wanted::in_body(&body)).await?;
        server.pools.prepare(body, move |fields| work(&model, fields)).await
    })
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

/// A server that is sleeping or waking counts as healthy, because a request wakes it and then waits until it is ready.
/// So does one with several models.
async fn health(State(server): Shared) -> Response {
    let Models::One(model) = &server.models else { return json_response(json!({ "status": "ok" })) };
    if let Err(failure) = model.check_files() {
        return failure.into_response();
    }
    let status = model.status();
    if status.phase != Phase::Loading {
        return json_response(json!({ "status": "ok", "state": status.phase }));
    }
    let mut body = Failure::unavailable("the model is loading and warming").for_openai();
    body["state"] = json!(status.phase);
    body["progress"] = progress(&status);
    (StatusCode::SERVICE_UNAVAILABLE, json_response(body)).into_response()
}

async fn metrics(State(server): Shared, Query(wanted): Query<Wanted>) -> Outcome {
    let listings = match wanted.name {
        Some(_) => vec![server.models.find(&wanted).await?],
        None => server.models.list().await,
    };
    let text = server.metrics.text(listings.iter().map(|listing| (&*listing.metrics, listing.status())));
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], text).into_response())
}

fn seconds(TimeSplit { elapsed, waits }: TimeSplit) -> Value {
    let on = |resource| waits.of(resource).as_secs_f64();
    json!({
        "total": elapsed.as_secs_f64(),
        "cpu": on(Resource::Cpu),
        "gpu": on(Resource::Card),
        "link": on(Resource::Link),
        "disk": on(Resource::Disk),
    })
}

#[derive(Deserialize)]
struct Detail {
    /// With `false`, the layers are left out. They take some 7 bytes for each expert.
    layers: Option<bool>,
}

async fn residency(
    State(server): Shared,
    Query(wanted): Query<Wanted>,
    Query(detail): Query<Detail>,
) -> Outcome {
    #[derive(Serialize)]
    struct WithLayers<T> {
        #[serde(flatten)]
        rest: Value,
        #[serde(skip_serializing_if = "Option::is_none")]
        layers: Option<T>,
    }
    let status = &server.models.find(&wanted).await?.status();
    let Status { experts, scheduler, pager, .. } = status;
    let tiers = experts
        .totals()
        .map(|(name, count, bytes)| json!({ "name": name, "experts": count, "bytes": bytes }));
    let rest = json!({
        "state": status.phase,
        "load_id": status.load_id.as_deref(),
        "progress": progress(status),
        "tiers": tiers.collect::<Vec<_>>(),
        "uses": pager.uses,
        "hits": pager.hits,
        "disk_bytes": pager.disk_bytes,
        "running": scheduler.running,
        "waiting": scheduler.waiting,
        "timings": status.last_usage.as_ref().map(llama_server::timings),
        "seconds": status.last_work.map(seconds),
        "resident_bytes": os::resident_bytes(),
    });
    Ok(json_response(WithLayers { rest, layers: detail.layers.unwrap_or(true).then_some(&experts.layers) }))
}
