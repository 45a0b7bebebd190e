//! The syntax of replies: a streaming parser that splits one into reasoning, content and tool calls, and the grammars
//! that constrain one.

mod calls;
mod formats;
mod grammar;
mod header;
mod parser;
#[cfg(test)]
pub mod samples;
mod schema;
mod start;
mod stops;
#[cfg(test)]
mod tests;
mod tools;

pub use calls::Ending;
pub use formats::{Element, Format, GEMMA_QUOTE, channel, nested};
pub use grammar::{Gbnf, Grammar, GrammarSpec};
pub use parser::{Parser, Part};
pub use schema::Types;
pub use start::Thinking;
pub use stops::Stops;
pub use tools::Tool;
