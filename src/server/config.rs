//! What the person who starts the server decides.

use std::time::Duration;

use super::Capacity;
use crate::error::Error;
use crate::session::RequestOptions;

pub struct Config {
    /// What the routes call the model.
    pub name: String,
    /// All the names that the model was given.
    pub aliases: Vec<String>,
    pub capacity: Capacity,
    /// If there are any, a request must have one of them.
    pub keys: Vec<String>,
    /// The other sites whose pages may call the server. `*` is all.
    pub origins: Vec<String>,
    pub ping_interval: Duration,
    pub sleep_after: Duration,
    /// The options of a request that gives none.
    pub defaults: RequestOptions,
    /// Gives an error's message with the remedy for whoever started the server, such as a flag to add.
    pub explain: fn(&Error) -> String,
}
