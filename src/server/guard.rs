//! Access control: API keys, CORS, and the check of `Host` against DNS rebinding.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::failure::{Failure, Outcome, json_text};
use super::{Server, limits};

/// These need no key. The dashboard's page holds no data, and a health probe cannot send a key.
const OPEN_PATHS: [&str; 3] = ["/", "/health", "/v1/health"];

pub struct Guard {
    pub server: Arc<Server>,
    pub is_on_loopback: bool,
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Whether a `Host` is one that no other site can point at this machine.
fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
        name == "localhost" || name.ends_with(".localhost") || name.parse::<IpAddr>().is_ok()
    })
}

fn is_at(origin: &str, host: &str) -> bool {
    origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host))
}

impl Guard {
    fn is_allowed_origin(&self, origin: &str) -> bool {
        self.server
            .config
            .origins
            .iter()
            .any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin))
    }

    /// Refuses a request from another site's page. CORS alone would not stop a form's POST, which has no preflight, but
    /// a browser sends `Origin` with every POST.
    fn check_site(&self, headers: &HeaderMap) -> Outcome<()> {
        let config = &self.server.config;
        let host = text(headers, header::HOST).unwrap_or("localhost");
        let forbid = |message: &str| Err(Failure::new(StatusCode::FORBIDDEN, message));
        let is_named = config.origins.iter().any(|origin| origin == "*" || is_at(origin, host));
        if self.is_on_loopback && config.keys.is_empty() && !is_local(host) && !is_named {
            return forbid(
                "the Host header names another site; to serve behind a proxy, set --api-key or --cors-origins",
            );
        }
        match text(headers, header::ORIGIN) {
            Some(origin) if !is_at(origin, host) && !self.is_allowed_origin(origin) => {
                forbid("pages of other sites may not call this server; allow one with --cors-origins")
            }
            _ => Ok(()),
        }
    }

    /// It compares digests in constant time, so that the timing does not even reveal the length of a key.
    fn check_key(&self, headers: &HeaderMap) -> Outcome<()> {
        let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let keys = &self.server.config.keys;
        let mut is_known = Choice::from(0);
        for given in bearer.into_iter().chain(text(headers, "x-api-key")).map(Sha256::digest) {
            for key in keys {
                is_known |= Sha256::digest(key)[..].ct_eq(&given[..]);
            }
        }
        if keys.is_empty() || is_known.into() {
            return Ok(());
        }
        let message =
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }

    fn check(&self, request: &Request) -> Outcome<()> {
        self.check_site(request.headers())?;
        if request.method() == Method::OPTIONS || OPEN_PATHS.contains(&request.uri().path()) {
            return Ok(());
        }
        self.check_key(request.headers())
    }

    async fn respond(&self, request: Request, next: Next) -> Response {
        match self.check(&request) {
            Err(failure) => {
                limits::discard(request.into_body().into_data_stream()).await;
                failure.into_response()
            }
            Ok(()) if request.method() == Method::OPTIONS => {
                let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
                let allowed = [
                    (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
                    (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static("*"))),
                ];
                (StatusCode::NO_CONTENT, allowed).into_response()
            }
            Ok(()) => next.run(request).await,
        }
    }
}

/// The middleware around every route. It checks access, gives errors their protocol's shape, and counts responses.
pub async fn around(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let allowed = origin.filter(|origin| origin.to_str().is_ok_and(|origin| guard.is_allowed_origin(origin)));
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let mut response = guard.respond(request, next).await;
    if is_anthropic && let Some(failure) = response.extensions().get::<Failure>() {
        *response.body_mut() = json_text(failure.for_anthropic()).into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    guard.server.metrics.count_response(response.status());
    let headers = response.headers_mut();
    headers.extend(allowed.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
