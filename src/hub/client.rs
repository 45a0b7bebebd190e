//! The HTTP client for the hub. It follows redirects without leaking the token to other hosts, retries with
//! exponential backoff, and turns each error status into a message with a remedy.

use std::io::Read;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use chrono::{DateTime, Utc};
use ureq::http::{HeaderMap, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::Settings;
use crate::error::{Error, Result, fail};
use crate::size::{MIB, Size};

const MAX_REDIRECTS: usize = 10;
/// The limit on an API response. A listing's page of a thousand files takes under 1 MiB.
const MAX_REPLY_BYTES: u64 = 64 * MIB;
/// How much of the server's own error message is quoted.
const MAX_QUOTED_CHARACTERS: usize = 300;
/// The longest pause before a retry, unless the server asks for one.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// If the server asks for a longer wait, the request fails instead. The hub's rate limits end within five minutes.
const MAX_WAIT_SECONDS: u64 = 60 * 60;
/// How long to wait for a rate limit whose end the server does not give.
const DEFAULT_WAIT_SECONDS: u64 = 45;
/// How many tries in a row may meet a request to wait. With the default wait, they outlast the hub's limits.
const WAITED_ATTEMPTS: u32 = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The variables that choose the hub, for messages.
pub const ENDPOINT: &str = "HF_ENDPOINT or MODEL_ENDPOINT";
const LOG_IN: &str = "set HF_TOKEN or run `hf auth login`";

/// Why a request failed.
#[derive(Debug)]
pub enum Failure {
    /// The network or the server is down or overloaded, so a retry may succeed, and a cached model may stand in.
    Transient {
        /// The cause and the remedy.
        why: String,
        /// How many seconds the server wants the client to wait before it tries again.
        retry_after: Option<u64>,
    },
    /// Trying again would change nothing.
    Permanent(Error),
}

impl Failure {
    /// The hub refused the request, or its response is invalid.
    pub fn permanent(message: String) -> Self {
        Self::Permanent(Error::Hub(message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Transient { why, .. } => Self::Hub(why),
            Failure::Permanent(error) => error,
        }
    }
}

/// Sends requests to one hub.
pub struct Client {
    agent: Agent,
    endpoint: Uri,
    token: Option<String>,
    offline: bool,
    retry_pause: Duration,
    second: Duration,
    /// When the last wait that was announced ends. Parallel requests meet the same limit, and it is announced once.
    announced_until: Mutex<Instant>,
}

impl Client {
    /// Checks that the endpoint and the token are well formed.
    pub fn new(settings: &Settings) -> Result<Self> {
        let Some(endpoint) = parse_http_url(&settings.endpoint).filter(|uri| uri.query().is_none()) else {
            fail!(Input, "{ENDPOINT} is {:?}; write it as https://HOST, or unset it", settings.endpoint);
        };
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            fail!(
                Input,
                "the hub token holds a space or an odd character; mend HF_TOKEN or run `hf auth login`"
            );
        }
        let config = Agent::config_builder()
            .user_agent(concat!("preheat/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(settings.use_proxy_variables.then(Proxy::try_from_env).flatten())
            .http_status_as_error(false)
            // ureq's own redirects would pass the token to another port of the same host.
            .max_redirects(0)
            .max_idle_connections_per_host(settings.connections)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.stall_timeout))
            .timeout_per_write(Some(settings.stall_timeout))
            .build();
        let Settings { token, offline, retry_pause, second, .. } = settings.clone();
        let announced_until = Mutex::new(Instant::now());
        Ok(Self { agent: config.new_agent(), endpoint, token, offline, retry_pause, second, announced_until })
    }

    /// The URL of `path` on the hub. `path` must already be percent-encoded.
    pub fn url(&self, path: &str) -> Result<Uri, Failure> {
        resolve_link(&self.endpoint, &format!("{}/{path}", self.endpoint.path().trim_end_matches('/')))
    }

    /// Sends one GET request, follows its redirects, and returns the response if it is a success.
    ///
    /// `wanted` is a byte range, or `None` for all. The response may hold only the start of that
    /// range, or the whole file if the server ignores ranges. `subject` is what an error says was requested.
    pub fn get(
        &self,
        url: &Uri,
        wanted: Option<&Range<u64>>,
        subject: &str,
    ) -> Result<Response<Body>, Failure> {
        if self.offline {
            let why =
                "offline mode (HF_HUB_OFFLINE or the like) forbids asking the hub; turn it off to download"
                    .into();
            return Err(Failure::Transient { why, retry_after: None });
        }
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("Accept-Encoding", "identity");
            if let Some(Range { start, end }) = wanted {
                request = request.header("Range", format!("bytes={start}-{}", end - 1));
            }
            let is_hub = origin(&url) == origin(&self.endpoint);
            if is_hub && let Some(token) = &self.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| connection_failure(&url, error))?;
            match header(response.headers(), "location") {
                Some(location) if response.status().is_redirection() => url = resolve_link(&url, location)?,
                _ if response.status().is_success() => return Ok(response),
                _ => return Err(self.failure_for_status(&response, &url, subject)),
            }
        }
        Err(Failure::permanent(format!("the hub redirects {subject} in a circle; check {ENDPOINT}")))
    }

    /// The headers and the whole body of an API response, in up to `attempts` tries.
    pub fn read(&self, url: &Uri, subject: &str, attempts: u32) -> Result<(HeaderMap, Vec<u8>), Failure> {
        let attempt = || {
            let (head, body) = self.get(url, None, subject)?.into_parts();
            let mut bytes = Vec::new();
            let mut body = body.into_reader().take(MAX_REPLY_BYTES + 1);
            body.read_to_end(&mut bytes).map_err(|error| connection_failure(url, error))?;
            if bytes.len() as u64 > MAX_REPLY_BYTES {
                let limit = Size(MAX_REPLY_BYTES);
                return Err(Failure::permanent(format!(
                    "the reply on {subject} is over {limit}; check {ENDPOINT}"
                )));
            }
            Ok((head.headers, bytes))
        };
        self.retry(attempts, attempt)
    }

    /// Calls `attempt` until it succeeds, at most `attempts` times unless the server asks for a wait.
    pub fn retry<T>(
        &self,
        attempts: u32,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(result) => return Ok(result),
                Err(failure) => {
                    failures += 1;
                    thread::sleep(self.pause_after(failure, failures, attempts)?);
                }
            }
        }
    }

    /// Announces and returns the pause before the next try, or returns `failure` if there should be none. `failures`
    /// is the number of tries in a row that have failed, and `attempts` is the most that are allowed.
    pub fn pause_after(&self, failure: Failure, failures: u32, attempts: u32) -> Result<Duration, Failure> {
        let Failure::Transient { why, retry_after } = &failure else { return Err(failure) };
        let pause = match *retry_after {
            // The server rounds its seconds down, so one more is added.
            Some(seconds @ ..=MAX_WAIT_SECONDS) if failures < WAITED_ATTEMPTS => {
                self.second * (seconds as u32 + 1)
            }
            None if failures < attempts && !self.offline => {
                (self.retry_pause * (1 << failures) / 2).min(MAX_PAUSE)
            }
            _ => return Err(failure),
        };
        let mut announced_until = self.announced_until.lock().unwrap_or_else(PoisonError::into_inner);
        if Instant::now() + pause / 2 >= *announced_until {
            *announced_until = Instant::now() + pause;
            tracing::info!("waiting {pause:.0?} to try again: {why}");
        }
        Ok(pause)
    }

    fn failure_for_status(&self, response: &Response<Body>, url: &Uri, subject: &str) -> Failure {
        let status = response.status().as_u16();
        let headers = response.headers();
        let retry_after = seconds_to_wait(headers);
        let remedy = match status {
            429 => {
                let mut remedy = match retry_after {
                    Some(seconds) => format!("too many requests were made; wait {seconds} seconds"),
                    None => "too many requests were made; wait a few minutes".to_owned(),
                };
                if self.token.is_none() {
                    remedy += &format!(", or {LOG_IN} for a higher limit");
                }
                remedy
            }
            408 | 500.. => "the server is in trouble; try again later".into(),
            _ if origin(url) != origin(&self.endpoint) => {
                "the hub redirected there; check that no proxy or firewall blocks that host".into()
            }
            401 | 403 if header(headers, "x-error-code") == Some("GatedRepo") => {
                format!("the repository is gated; accept its terms on its page, then {LOG_IN}")
            }
            401 if self.token.is_some() => format!("the token is wrong or has expired; {LOG_IN} anew"),
            401 => format!("it does not exist, or is private or gated; check the spelling, or {LOG_IN}"),
            403 => format!(
                "access is denied; accept the model's terms, and {LOG_IN} with a token that may read it"
            ),
            404 => {
                format!("it does not exist, or is private; check the spelling and {ENDPOINT}, or {LOG_IN}")
            }
            _ => format!("check {ENDPOINT}, and the proxy settings"),
        };
        let quote = match header(headers, "x-error-message") {
            Some(text) => format!(" (\"{text:.MAX_QUOTED_CHARACTERS$}\")"),
            None => String::new(),
        };
        let why = format!("{} answered {status}{quote} for {subject}: {remedy}", origin(url).host);
        match status {
            429 => Failure::Transient { why, retry_after: retry_after.or(Some(DEFAULT_WAIT_SECONDS)) },
            408 | 500.. => Failure::Transient { why, retry_after },
            _ => Failure::permanent(why),
        }
    }
}

/// A header's value, if it is plain text.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// How long the server asks the client to wait. That is in `Retry-After`, as seconds or a date, or in the hub's own
/// header `RateLimit: "api";r=0;t=55`, where `r` is the requests that remain and `t` the seconds until the limit resets.
fn seconds_to_wait(headers: &HeaderMap) -> Option<u64> {
    let until_date = |text| {
        let seconds =
            DateTime::parse_from_rfc2822(text).ok()?.signed_duration_since(Utc::now()).num_seconds();
        Some(seconds.max(0) as u64)
    };
    let until_reset = |limit: &str| {
        let parameter = |name| {
            let mut pairs = limit.split(';').filter_map(|parameter| parameter.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
        };
        parameter("t").filter(|_| parameter("r") == Some(0))
    };
    let retry_after =
        header(headers, "retry-after").and_then(|text| text.parse().ok().or_else(|| until_date(text)));
    retry_after.or_else(|| header(headers, "ratelimit")?.split(',').filter_map(until_reset).max())
}

/// The failure for a connection that could not be made or broke. Its message names only the host, because the rest
/// of a URL may hold a password or a signature.
pub fn connection_failure(url: &Uri, cause: impl fmt::Display) -> Failure {
    let cause = cause.to_string();
    // The TLS library's errors arrive wrapped in I/O errors, so only their text shows what kind they are.
    let remedy = if cause.to_ascii_lowercase().contains("certificate") {
        "add the issuer to the system's certificates, or name its file in SSL_CERT_FILE".into()
    } else {
        format!("check the network, HTTPS_PROXY, and {ENDPOINT}")
    };
    let why = format!("the connection to {} failed ({cause}); {remedy}", origin(url).host);
    Failure::Transient { why, retry_after: None }
}

/// Resolves a `link` that may be relative to `base`. A link from HTTPS to plain HTTP is refused.
pub fn resolve_link(base: &Uri, link: &str) -> Result<Uri, Failure> {
    let Origin { is_https, host, .. } = origin(base);
    let scheme = if is_https { "https" } else { "http" };
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let has_scheme = link.split(['/', '?']).next().is_some_and(|start| start.ends_with(':'));
    let absolute = match link.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{link}"),
        [b'/', ..] => format!("{scheme}://{authority}{link}"),
        [b'?', ..] => format!("{scheme}://{authority}{}{link}", base.path()),
        _ if has_scheme => link.into(),
        _ => {
            let (folder, _) = base.path().rsplit_once('/').unwrap_or_default();
            format!("{scheme}://{authority}{folder}/{link}")
        }
    };
    match parse_http_url(&absolute) {
        Some(url) if origin(&url).is_https || !is_https => Ok(url),
        _ => Err(Failure::permanent(format!(
            "{host} points to a malformed or unencrypted address; check {ENDPOINT}"
        ))),
    }
}

/// Parses a URL that has the scheme `http` or `https`, and a host.
fn parse_http_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    let is_http = matches!(url.scheme_str()?, "http" | "https");
    (is_http && !url.host()?.is_empty()).then_some(url)
}

/// A URL's scheme, host and port. The token is sent only where all three are the hub's.
#[derive(PartialEq, Eq)]
struct Origin {
    is_https: bool,
    host: String,
    port: u16,
}

fn origin(url: &Uri) -> Origin {
    let is_https = url.scheme_str() == Some("https");
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    let port = url.port_u16().unwrap_or(if is_https { 443 } else { 80 });
    Origin { is_https, host, port }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_how_long_to_wait() {
        let wait = |name: &'static str, value: &str| {
            seconds_to_wait(&HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]))
        };
        assert_eq!(wait("retry-after", "120"), Some(120));
        assert_eq!(wait("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"), Some(0));
        assert!(wait("retry-after", "Fri, 01 Jan 2500 00:00:00 GMT") > Some(MAX_WAIT_SECONDS));
        assert_eq!(wait("retry-after", "soon"), None);
        assert_eq!(wait("ratelimit", r#""api";r=5;t=9, "resolvers"; t = 255; r = 0"#), Some(255));
        assert_eq!(wait("ratelimit", r#""api";r=5;t=9"#), None);
    }

    #[test]
    fn resolves_links_but_never_to_plain_http() {
        let base = parse_http_url("https://hub.test/a/b?c").unwrap();
        for (link, expected) in [
            ("https://cdn.test/x?y=%2F", "https://cdn.test/x?y=%2F"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?to=https://y", "https://hub.test/x?to=https://y"),
            ("?page=2", "https://hub.test/a/b?page=2"),
            ("x", "https://hub.test/a/x"),
        ] {
            assert_eq!(resolve_link(&base, link).unwrap(), expected);
        }
        for link in ["http://hub.test/a", "ftp://hub.test/a", "/a b"] {
            assert!(resolve_link(&base, link).is_err(), "{link}");
        }
    }
}
