//! Access control: API keys, CORS, the check of `Host` against DNS rebinding, and the prefix of all paths.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use serde_json::Value;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::api::ollama;
use super::config::Access;
use super::failure::{Failure, Outcome, json_text};
use super::routes::page;
use super::{Server, limits};

/// These need no key, because a health probe cannot send one.
const OPEN_PATHS: [&str; 2] = ["/health", "/v1/health"];

pub struct Guard {
    pub server: Arc<Server>,
    pub is_on_loopback: bool,
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// The name or address in `HOST[:PORT]`.
fn name_of(authority: &str) -> Option<String> {
    let authority = authority.parse::<Authority>().ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

/// Whether a `Host` is one that no other site can point at this machine. Containers reach their host by names such as
/// `host.docker.internal`, and `.internal` is reserved, so no public name server answers for it.
fn is_local(host: &str) -> bool {
    name_of(host).is_some_and(|name| {
        matches!(name.rsplit('.').next(), Some("localhost" | "internal")) || name.parse::<IpAddr>().is_ok()
    })
}

/// Whether a page was served by the machine that its browser runs on.
fn is_on_localhost(origin: &str) -> bool {
    let name = origin.split_once("://").and_then(|(_, authority)| name_of(authority));
    matches!(name.as_deref(), Some("localhost" | "127.0.0.1" | "::1"))
}

fn is_at(origin: &str, host: &str) -> bool {
    origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host))
}

impl Access {
    fn names_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| match allowed.eq_ignore_ascii_case("localhost") {
            true => is_on_localhost(origin),
            false => allowed.eq_ignore_ascii_case(origin),
        })
    }

    fn allows_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == "*") || self.names_origin(origin)
    }

    /// The headers that let a page from `origin` read a response.
    fn cors_headers(&self, origin: Option<&HeaderValue>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(origin) = origin
            && let Ok(text) = origin.to_str()
            && self.allows_origin(text)
        {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            if self.credentials.unwrap_or_else(|| self.names_origin(text)) {
                headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
            }
        }
        headers
    }

    fn preflight(&self, request: &Request) -> Response {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        let headers = self.headers.as_ref().or(asked).cloned().unwrap_or(HeaderValue::from_static("*"));
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, self.methods.clone()),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, headers),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    }

    /// The address without the prefix, or `None` if it does not lie under it.
    fn strip_prefix(&self, uri: &Uri) -> Option<Uri> {
        let rest = uri.path_and_query()?.as_str().strip_prefix(&self.prefix)?;
        rest.parse().ok().filter(|_| rest.starts_with('/'))
    }
}

impl Guard {
    fn access(&self) -> &Access {
        &self.server.config.access
    }

    /// Refuses a request from another site's page. CORS alone would not stop a form's POST, which has no preflight, but
    /// a browser sends `Origin` with every POST.
    fn check_site(&self, headers: &HeaderMap) -> Outcome<()> {
        let access = self.access();
        let host = text(headers, header::HOST).unwrap_or("localhost");
        let forbid = |message: &str| Err(Failure::new(StatusCode::FORBIDDEN, message));
        let is_named = access.origins.iter().any(|origin| origin == "*" || is_at(origin, host));
        if self.is_on_loopback && access.keys.is_empty() && !is_local(host) && !is_named {
            return forbid(
                "the Host header names another site; to serve behind a proxy, set --api-key or --cors-origins",
            );
        }
        match text(headers, header::ORIGIN) {
            Some(origin) if !is_at(origin, host) && !access.allows_origin(origin) => {
                forbid("pages of other sites may not call this server; allow one with --cors-origins")
            }
            _ => Ok(()),
        }
    }

    /// It compares digests in constant time, so that the timing does not even reveal the length of a key.
    fn check_key(&self, headers: &HeaderMap) -> Outcome<()> {
        let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, key)| key.trim_start());
        let keys = &self.access().keys;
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

    /// `path` is the request's without the prefix, if it has that.
    fn check(&self, request: &Request, path: Option<&str>) -> Outcome<()> {
        self.check_site(request.headers())?;
        let Access { prefix, has_page, .. } = self.access();
        let missing = |message: &str| Err(Failure::new(StatusCode::NOT_FOUND, message));
        match path {
            None => missing(&format!("there is no such route; all lie under {prefix}/")),
            Some("/") if ollama::is_heartbeat(request.method(), request.headers()) => Ok(()),
            // The page holds no data, so it needs no key either.
            Some(path) if page::has_path(path) => match has_page {
                true => Ok(()),
                false => missing("this server has no page; chats go to /v1/chat/completions"),
            },
            Some(path) if request.method() == Method::OPTIONS || OPEN_PATHS.contains(&path) => Ok(()),
            Some(_) => self.check_key(request.headers()),
        }
    }

    async fn respond(&self, mut request: Request, route: Option<Uri>, next: Next) -> Response {
        let prefix = &self.access().prefix;
        // The page's links are relative, so its address must end with a slash.
        if !prefix.is_empty() && request.uri().path() == prefix {
            return Redirect::temporary(&format!("{prefix}/")).into_response();
        }
        match self.check(&request, route.as_ref().map(Uri::path)) {
            Err(failure) => {
                limits::discard(request.into_body().into_data_stream()).await;
                failure.into_response()
            }
            Ok(()) if request.method() == Method::OPTIONS => self.access().preflight(&request),
            Ok(()) => {
                *request.uri_mut() = route.unwrap_or_default();
                next.run(request).await
            }
        }
    }
}

/// The middleware around every route. It checks access, gives errors their protocol's shape, and counts responses.
pub async fn around(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let cors_headers = guard.access().cors_headers(request.headers().get(header::ORIGIN));
    let route = guard.access().strip_prefix(request.uri());
    let error_shape: Option<fn(&Failure) -> Value> = match route.as_ref().unwrap_or(request.uri()).path() {
        path if path.starts_with("/v1/messages") => Some(Failure::for_anthropic),
        path if path.starts_with("/api/") => Some(Failure::for_ollama),
        _ => None,
    };
    let mut response = guard.respond(request, route, next).await;
    if let Some((shape, failure)) = error_shape.zip(response.extensions().get::<Failure>()) {
        *response.body_mut() = json_text(shape(failure)).into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    guard.server.metrics.count_response(response.status());
    let headers = response.headers_mut();
    headers.extend(cors_headers);
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
