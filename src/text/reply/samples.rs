//! The replies that `scripts/record_replies.py` recorded from real templates.

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Recorded {
    /// Its name is `write`.
    pub tool: Value,
    pub samples: Vec<Sample>,
}

#[derive(Deserialize)]
pub struct Sample {
    pub template: String,
    pub format: String,
    /// Its end only.
    pub prompt: String,
    pub text: String,
    pub reasoning: String,
    pub content: String,
    /// Of each call.
    pub arguments: Vec<Value>,
}

pub fn recorded() -> Recorded {
    serde_json::from_str(include_str!("../../../tests/data/replies.json")).unwrap()
}
