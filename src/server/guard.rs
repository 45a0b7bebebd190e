//! Who may call: the key, and the rules that keep other sites' pages out.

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

/// The page holds no data, and a probe has no key.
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
    fn is_invited(&self, origin: &str) -> bool {
        self.server
            .config
            .origins
            .iter()
            .any(|invited| invited == "*" || invited.eq_ignore_ascii_case(origin))
    }

    /// A browser names the origin of every POST, also of a form's, which needs no preflight.
    fn check_site(&self, headers: &HeaderMap) -> Outcome<()> {
        let (config, host) = (&self.server.config, text(headers, header::HOST).unwrap_or("localhost"));
        let forbid = |message: &str| Err(Failure::new(StatusCode::FORBIDDEN, message));
        let is_named = config.origins.iter().any(|origin| origin == "*" || is_at(origin, host));
        if self.is_on_loopback && config.keys.is_empty() && !is_local(host) && !is_named {
            return forbid(
                "the Host header names another site; to serve behind a proxy, set --api-key or --cors-origins",
            );
        }
        match text(headers, header::ORIGIN) {
            Some(origin) if !is_at(origin, host) && !self.is_invited(origin) => {
                forbid("pages of other sites may not call this server; allow one with --cors-origins")
            }
            _ => Ok(()),
        }
    }

    /// Digests are compared, so that not even a key's length shows in the time.
    fn check_key(&self, headers: &HeaderMap) -> Outcome<()> {
        let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let (keys, mut is_known) = (&self.server.config.keys, Choice::from(0));
        for given in bearer.into_iter().chain(text(headers, "x-api-key")).map(Sha256::digest) {
            keys.iter().for_each(|key| is_known |= Sha256::digest(key)[..].ct_eq(&given[..]));
        }
        if keys.is_empty() || is_known.into() {
            return Ok(());
        }
        let message =
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }

    async fn respond(&self, request: Request, next: Next) -> Response {
        let (headers, is_preflight) = (request.headers(), request.method() == Method::OPTIONS);
        let is_open = is_preflight || OPEN_PATHS.contains(&request.uri().path());
        match self.check_site(headers).and_then(|()| if is_open { Ok(()) } else { self.check_key(headers) }) {
            Err(failure) => {
                limits::discard(request.into_body().into_data_stream()).await;
                failure.into_response()
            }
            Ok(()) if is_preflight => {
                let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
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

/// Around every route.
pub async fn around(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let invited = origin.filter(|origin| origin.to_str().is_ok_and(|origin| guard.is_invited(origin)));
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let mut response = guard.respond(request, next).await;
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        tracing::debug!("refused a request with {}: {:?}", failure.status, failure.message);
        if is_anthropic {
            *response.body_mut() = json_text(failure.for_anthropic()).into();
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
    }
    guard.server.metrics.count_response(response.status());
    let headers = response.headers_mut();
    headers.extend(invited.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
