//! The replies that `scripts/record_replies.py` recorded from real templates.

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Recorded {
    /// The tool that every call in the samples uses. Its name is `write`.
    pub tool: Value,
    pub samples: Vec<Sample>,
}

#[derive(Deserialize)]
pub struct Sample {
    pub template: String,
    pub format: String,
    /// The last part of the prompt, which shows whether it opens the reasoning.
    pub prompt: String,
    /// The reply as the template writes it. The fields below are what the parser must get from it.
    pub text: String,
    pub reasoning: String,
    pub content: String,
    /// The arguments of each call, in order.
    pub arguments: Vec<Value>,
}

pub fn recorded() -> Recorded {
    let recorded: Recorded = serde_json::from_str(include_str!("../../../tests/data/replies.json")).unwrap();
    assert!(!recorded.samples.is_empty());
    recorded
}
