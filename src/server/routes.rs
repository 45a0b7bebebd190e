//! The table of routes, and preheat's own ones, which show how the server is doing.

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
use super::answer::answer;
use super::api::anthropic::{self, Anthropic};
use super::api::openai::{self, Chat, Completion};
use super::api::{Fields, llama_server};
use super::failure::{Failure, Outcome, json_response};
use super::worker::{Phase, Status};
use crate::session::random_id;

type Shared = State<Arc<Server>>;

pub fn router(server: &Arc<Server>) -> Router {
    let missing = |status, message: &'static str| move || async move { Failure::new(status, message) };
    Router::new()
        .route("/", get(page))
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .route("/props", get(llama_server::props))
        .route("/metrics", get(metrics))
        .route("/residency", get(residency))
        .route("/models", get(openai::models))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/chat/completions", post(answer::<Chat>))
        .route("/v1/chat/completions", post(answer::<Chat>))
        .route("/v1/completions", post(answer::<Completion>))
        .route("/v1/messages", post(answer::<Anthropic>))
        .route("/v1/messages/count_tokens", text_route(anthropic::count_tokens))
        .route("/apply-template", text_route(llama_server::apply_template))
        .route("/tokenize", text_route(llama_server::tokenize))
        .route("/detokenize", text_route(llama_server::detokenize))
        .fallback(missing(StatusCode::NOT_FOUND, "there is no such route; chats go to /v1/chat/completions"))
        .method_not_allowed_fallback(missing(
            StatusCode::METHOD_NOT_ALLOWED,
            "this route takes another method",
        ))
        .with_state(Arc::clone(server))
}

/// A route that needs no weights, and so answers also while they load or sleep.
fn text_route(work: fn(&Arc<Server>, Fields) -> Outcome) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, body: Body| async move {
        let (body, _memory) = server.pools.receive(body).await?;
        let shared = Arc::clone(&server);
        server.pools.prepare(body, move |fields| work(&shared, fields)).await
    })
}

/// The dashboard. Its content security policy allows only its own script and style, which a nonce identifies.
async fn page() -> Response {
    let nonce = [random_id(), random_id(), random_id()].concat();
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

/// A server that is sleeping or waking counts as healthy, because a request wakes it and then waits until it is ready.
async fn health(State(server): Shared) -> Response {
    if let Err(failure) = server.check_files() {
        return failure.into_response();
    }
    let status = server.status();
    if status.phase != Phase::Loading {
        return json_response(json!({ "status": "ok", "state": status.phase }));
    }
    let mut body = Failure::unavailable("the model is loading and warming").for_openai();
    body["state"] = json!(status.phase);
    body["progress"] = progress(&status);
    (StatusCode::SERVICE_UNAVAILABLE, json_response(body)).into_response()
}

/// The status, with the requests that came during the present batch counted as waiting.
fn current_status(server: &Server) -> Status {
    let mut status = server.status().clone();
    status.scheduler.waiting += server.commands.len();
    status
}

async fn metrics(State(server): Shared) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], server.metrics.text(&current_status(&server))).into_response()
}

async fn residency(State(server): Shared) -> Response {
    #[derive(Serialize)]
    struct WithLayers<T> {
        #[serde(flatten)]
        rest: Value,
        layers: T,
    }
    let status = &current_status(&server);
    let Status { experts, scheduler, pager, .. } = status;
    let tiers = experts
        .totals()
        .map(|(name, count, bytes)| json!({ "name": name, "experts": count, "bytes": bytes }));
    let rest = json!({
        "state": status.phase,
        "progress": progress(status),
        "tiers": tiers.collect::<Vec<_>>(),
        "uses": pager.uses,
        "hits": pager.hits,
        "disk_bytes": pager.disk_bytes,
        "running": scheduler.running,
        "waiting": scheduler.waiting,
        "timings": status.last_usage.as_ref().map(llama_server::timings),
    });
    json_response(WithLayers { rest, layers: &experts.layers })
}
