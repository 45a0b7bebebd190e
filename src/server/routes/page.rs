//! The page: a chat beside the map of the experts. Its files are in the binary, and it asks no other site for anything.

use axum::Router;
use axum::http::{HeaderMap, Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::server::api::ollama;
use crate::session::random_id;

/// Where the page's files are served.
pub const FOLDER: &str = "/page/";

/// Pairs the name of each of these files in `server/page/` with its text.
macro_rules! files {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../page/", $name)))),+]
    };
}

const FILES: &[(&str, &str)] = files![
    "chat.js",
    "dom.js",
    "history.js",
    "inline.js",
    "main.js",
    "map.js",
    "markdown.js",
    "messages.js",
    "panel.js",
    "server.js",
    "status.js",
    "style.css",
];

/// Whether a path is that of the page or of one of its files.
pub fn has_path(path: &str) -> bool {
    path == "/" || FILES.iter().any(|&(name, _)| path.strip_prefix(FOLDER) == Some(name))
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new().route("/", get(index)), |router, &(name, text)| {
        let kind =
            if name.ends_with(".css") { "text/css; charset=utf-8" } else { "text/javascript; charset=utf-8" };
        // A browser must not mix the files of two versions after an upgrade.
        let headers = [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")];
        router.route(&format!("{FOLDER}{name}"), get(move || async move { (headers, text) }))
    })
}

/// Its content security policy allows only its own script and style, which a nonce identifies. It also makes the browser
/// refuse to parse any string as HTML.
async fn index(method: Method, headers: HeaderMap) -> Response {
    if ollama::is_heartbeat(&method, &headers) {
        // Clients compare these words.
        return "Ollama is running".into_response();
    }
    let nonce = [random_id(), random_id(), random_id()].concat();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'"
    );
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::CONTENT_SECURITY_POLICY, &policy),
    ];
    (headers, include_str!("../page/index.html").replace("NONCE", &nonce)).into_response()
}
