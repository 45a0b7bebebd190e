//! A grammar of tool calls that applies only once the model has begun a call, as llama.cpp's lazy grammars do.

use super::constraint::Constraint;
use super::transcript::Transcript;
use crate::error::Result;

pub struct LazyConstraint {
    pub constraint: Constraint,
    /// Whether the grammar has been tried on the call that is being written.
    has_tried: bool,
}

impl LazyConstraint {
    pub fn new(constraint: Constraint) -> Self {
        Self { constraint, has_tried: false }
    }

    /// Whether the reply has just begun a call that the grammar can continue. If so, the grammar has taken that start.
    pub fn is_triggered(&mut self, transcript: &Transcript) -> Result<bool> {
        let Some(call) = transcript.unfinished_call() else {
            self.has_tried = false;
            return Ok(false);
        };
        Ok(!std::mem::replace(&mut self.has_tried, true) && self.constraint.start_with(&call)?)
    }
}
