//! What the person who starts the server decides.

use std::net::TcpListener;
use std::time::Duration;

use axum::http::HeaderValue;

use super::Capacity;
use crate::error::{Error, Result};
use crate::session::RequestOptions;

pub struct Config {
    /// How many requests may run or wait, for all models together.
    pub requests: usize,
    pub access: Access,
    /// How long a client may send or read nothing, if not the usual time.
    pub timeout: Option<Duration>,
    /// Where clients may have models downloaded from, or why they cannot.
    pub hub: Result<crate::hub::Settings>,
    /// Tells the user where the server listens. It is called once the server is sure to start.
    pub announce: fn(&TcpListener) -> Result<()>,
}

/// How a server with several models shares the machine among them.
pub struct RouterConfig {
    /// The most models that are loaded at once.
    pub max_loaded: usize,
    /// Whether a request loads its model, unless it says otherwise.
    pub autoloads: bool,
    /// The cap on the resident memory of the server and all its models.
    pub ram_bytes: Option<u64>,
    /// As in [`ModelConfig`].
    pub explain: fn(&Error) -> String,
}

/// How one model is served.
pub struct ModelConfig {
    /// What the routes call the model.
    pub name: String,
    /// All the names that the model was given.
    pub aliases: Vec<String>,
    pub capacity: Capacity,
    /// Whether the model continues a last message that is the assistant's.
    pub prefill_assistant: bool,
    pub ping_interval: Duration,
    pub sleep_after: Duration,
    /// The options of a request that gives none.
    pub defaults: RequestOptions,
    /// Gives an error's message with the remedy for whoever started the server, such as a flag to add.
    pub explain: fn(&Error) -> String,
}

/// Who may call the server, and where.
pub struct Access {
    /// If there are any, a request must have one of them.
    pub keys: Vec<String>,
    /// The path under which all routes lie, such as `/llm`. It may be empty.
    pub prefix: String,
    /// Whether `/` serves the page.
    pub has_page: bool,
    /// The other sites whose pages may call the server. `*` is all, and `localhost` is this machine with any port.
    pub origins: Vec<String>,
    /// The methods that a preflight allows.
    pub methods: HeaderValue,
    /// The headers that a preflight allows. `None` is those that it asks for.
    pub headers: Option<HeaderValue>,
    /// Whether those pages may send cookies. `None` allows it unless `*` is what lets the page in.
    pub credentials: Option<bool>,
}
