//! HTTP for the hub: redirects that keep the token at home, retries, and what each refusal means.

use std::io::Read;
use std::ops::Range;
use std::time::Duration;
use std::{fmt, thread};

use ureq::http::{HeaderMap, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::Settings;
use crate::error::{Error, Result, fail};
use crate::size::{MIB, Size};

const MAX_REDIRECTS: usize = 10;
/// A page of a thousand files takes under 1 MiB.
const MAX_REPLY_BYTES: u64 = 64 * MIB;
const MAX_QUOTED_CHARACTERS: usize = 300;
const MAX_PAUSE: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a request failed.
#[derive(Debug)]
pub enum Failure {
    /// The network or the server is out of order, so another try or the cache may help.
    Unavailable {
        /// The cause and the remedy.
        why: String,
        /// How long the server asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// Trying again would change nothing.
    Final(Error),
}

impl Failure {
    /// The hub's answer is a refusal, or makes no sense.
    pub fn refused(message: String) -> Self {
        Self::Final(Error::Hub(message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unavailable { why, .. } => Self::Hub(why),
            Failure::Final(error) => error,
        }
    }
}

/// Makes requests of one hub.
pub struct Client {
    agent: Agent,
    endpoint: Uri,
    token: Option<String>,
    offline: bool,
    retry_pause: Duration,
    request_bytes: u64,
}

impl Client {
    /// Checks the address and the token.
    pub fn new(settings: &Settings) -> Result<Self> {
        let Some(endpoint) = web_address(&settings.endpoint).filter(|uri| uri.query().is_none()) else {
            fail!(Input, "HF_ENDPOINT is {:?}; write it as https://HOST, or unset it", settings.endpoint);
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
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.stall_timeout))
            .timeout_per_write(Some(settings.stall_timeout))
            .build();
        let Settings { token, offline, retry_pause, request_bytes, .. } = settings.clone();
        Ok(Self { agent: config.new_agent(), endpoint, token, offline, retry_pause, request_bytes })
    }

    /// The address of `path`, which is percent-encoded already, on the hub.
    pub fn address(&self, path: &str) -> Result<Uri, Failure> {
        follow(&self.endpoint, &format!("{}/{path}", self.endpoint.path().trim_end_matches('/')))
    }

    /// One try at a successful response, which may hold only the start of `wanted`, or the whole file.
    /// Messages name `subject`.
    pub fn get(&self, address: &Uri, wanted: Range<u64>, subject: &str) -> Result<Response<Body>, Failure> {
        if self.offline {
            let why = "HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) forbids asking the hub; unset it to download"
                .into();
            return Err(Failure::Unavailable { why, retry_after: None });
        }
        let mut address = address.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&address).header("Accept-Encoding", "identity");
            if wanted.start > 0 || wanted.end > self.request_bytes {
                let last = wanted.end.min(wanted.start.saturating_add(self.request_bytes)) - 1;
                request = request.header("Range", format!("bytes={}-{last}", wanted.start));
            }
            let is_hub = origin(&address) == origin(&self.endpoint);
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| broken_connection(&address, error))?;
            match header(response.headers(), "location") {
                Some(location) if response.status().is_redirection() => address = follow(&address, location)?,
                _ if response.status().is_success() => return Ok(response),
                _ => return Err(self.explain(&response, &address, subject)),
            }
        }
        Err(Failure::refused(format!("the hub redirects {subject} in a circle; check HF_ENDPOINT")))
    }

    /// A whole small reply, in up to `attempts` tries.
    pub fn read(&self, address: &Uri, subject: &str, attempts: u32) -> Result<(HeaderMap, Vec<u8>), Failure> {
        let attempt = || {
            let (head, body) = self.get(address, 0..0, subject)?.into_parts();
            let mut bytes = Vec::new();
            let mut body = body.into_reader().take(MAX_REPLY_BYTES + 1);
            body.read_to_end(&mut bytes).map_err(|error| broken_connection(address, error))?;
            if bytes.len() as u64 > MAX_REPLY_BYTES {
                let limit = Size(MAX_REPLY_BYTES);
                return Err(Failure::refused(format!(
                    "the reply on {subject} is over {limit}; check HF_ENDPOINT"
                )));
            }
            Ok((head.headers, bytes))
        };
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(reply) => return Ok(reply),
                Err(failure) => {
                    failures += 1;
                    self.pause_or_give_up(failure, failures, attempts)?;
                }
            }
        }
    }

    /// Sleeps if another try is worth it after this many `failures` in a row, and otherwise returns the last.
    pub fn pause_or_give_up(&self, failure: Failure, failures: u32, attempts: u32) -> Result<(), Failure> {
        let Failure::Unavailable { why, retry_after } = &failure else { return Err(failure) };
        let pause = retry_after.unwrap_or((self.retry_pause * (1 << failures) / 2).min(MAX_PAUSE));
        if self.offline || failures >= attempts || pause > MAX_PAUSE {
            return Err(failure);
        }
        tracing::info!("trying again in {pause:.1?}: {why}");
        thread::sleep(pause);
        Ok(())
    }

    fn explain(&self, response: &Response<Body>, address: &Uri, subject: &str) -> Failure {
        let (status, headers) = (response.status().as_u16(), response.headers());
        let retry_after = seconds_to_wait(headers);
        let log_in = "set HF_TOKEN or run `hf auth login`";
        let remedy = match status {
            429 => {
                let wait = retry_after.map_or("a few minutes".into(), |seconds| format!("{seconds} seconds"));
                let more = if self.token.is_none() {
                    format!(", or {log_in} for a higher limit")
                } else {
                    "".into()
                };
                format!("too many requests were made; wait {wait}{more}")
            }
            408 | 500.. => "the server is in trouble; try again later".into(),
            _ if origin(address) != origin(&self.endpoint) => {
                "the hub redirected there; check that no proxy or firewall blocks that host".into()
            }
            401 | 403 if header(headers, "x-error-code") == Some("GatedRepo") => {
                format!("the repository is gated; accept its terms on its page, then {log_in}")
            }
            401 if self.token.is_some() => format!("the token is wrong or has expired; {log_in} anew"),
            401 => format!("it does not exist, or is private or gated; check the spelling, or {log_in}"),
            403 => format!(
                "access is denied; accept the model's terms, and {log_in} with a token that may read it"
            ),
            404 => {
                format!("it does not exist, or is private; check the spelling and HF_ENDPOINT, or {log_in}")
            }
            _ => "check HF_ENDPOINT and the proxy settings".into(),
        };
        let quote = header(headers, "x-error-message")
            .map_or(String::new(), |text| format!(" (\"{text:.MAX_QUOTED_CHARACTERS$}\")"));
        let why = format!("{} answered {status}{quote} for {subject}: {remedy}", origin(address).1);
        match status {
            408 | 429 | 500.. => {
                Failure::Unavailable { why, retry_after: retry_after.map(Duration::from_secs) }
            }
            _ => Failure::refused(why),
        }
    }
}

/// A header's value, if it is plain text.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// From `Retry-After`, or from the hub's `RateLimit: "api";r=0;t=55`: requests left, and seconds until there are more.
fn seconds_to_wait(headers: &HeaderMap) -> Option<u64> {
    let until_reset = || {
        let mut parameters = header(headers, "ratelimit")?.split([';', ',']).map(str::trim);
        parameters.find(|&parameter| parameter == "r=0")?;
        parameters.next()?.strip_prefix("t=")?.parse().ok()
    };
    header(headers, "retry-after").and_then(|seconds| seconds.parse().ok()).or_else(until_reset)
}

/// Names only the host, since the rest of an address may hold a password or a signature.
pub fn broken_connection(address: &Uri, cause: impl fmt::Display) -> Failure {
    let cause = cause.to_string();
    let remedy = if cause.contains("ertificate") {
        "add the issuer to the system's certificates, or name its file in SSL_CERT_FILE"
    } else {
        "check the network, HTTPS_PROXY and HF_ENDPOINT"
    };
    let why = format!("the connection to {} failed ({cause}); {remedy}", origin(address).1);
    Failure::Unavailable { why, retry_after: None }
}

/// Where a `link` in the reply from `base` leads. It may not lead from HTTPS to HTTP.
pub fn follow(base: &Uri, link: &str) -> Result<Uri, Failure> {
    let (is_secure, host, _) = origin(base);
    let scheme = if is_secure { "https" } else { "http" };
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let absolute = match link.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{link}"),
        [b'/', ..] => format!("{scheme}://{authority}{link}"),
        [b'?', ..] => format!("{scheme}://{authority}{}{link}", base.path()),
        _ if link.split(['/', '?']).next().is_some_and(|start| start.ends_with(':')) => link.into(),
        _ => format!(
            "{scheme}://{authority}{}/{link}",
            base.path().rsplit_once('/').map_or("", |parts| parts.0)
        ),
    };
    web_address(&absolute).filter(|next| origin(next).0 || !is_secure).ok_or_else(|| {
        Failure::refused(format!("{host} points to a malformed or unencrypted address; check HF_ENDPOINT"))
    })
}

fn web_address(text: &str) -> Option<Uri> {
    let uri: Uri = text.parse().ok()?;
    (matches!(uri.scheme_str()?, "http" | "https") && !uri.host()?.is_empty()).then_some(uri)
}

/// Whether the address is encrypted, its host and its port.
fn origin(address: &Uri) -> (bool, String, u16) {
    let is_secure = address.scheme_str() == Some("https");
    let host = address.host().unwrap_or_default().to_ascii_lowercase();
    (is_secure, host, address.port_u16().unwrap_or(if is_secure { 443 } else { 80 }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_links_but_never_to_plain_http() {
        let base = web_address("https://hub.test/a/b?c").unwrap();
        for (link, expected) in [
            ("https://cdn.test/x?y=%2F", "https://cdn.test/x?y=%2F"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?to=https://y", "https://hub.test/x?to=https://y"),
            ("?page=2", "https://hub.test/a/b?page=2"),
            ("x", "https://hub.test/a/x"),
        ] {
            assert_eq!(follow(&base, link).unwrap(), expected);
        }
        for link in ["http://hub.test/a", "ftp://hub.test/a", "/a b"] {
            assert!(follow(&base, link).is_err(), "{link}");
        }
    }
}
