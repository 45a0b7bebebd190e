//! Keeps a reply within a grammar, with llguidance.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::error::{Error, Result, fail};
use crate::text::Tokenizer;

/// A cause may quote the schema.
const MAX_CAUSE_BYTES: usize = 400;

/// The vocabulary as a trie, which every constraint shares.
pub struct Trie(ParserFactory);

impl Trie {
    /// To a grammar, the `markers` are their text. It never allows another control token, or an end token.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, markers: &[u32]) -> Result<Self, String> {
        let bytes = |token| match token {
            _ if tokenizer.end_tokens().contains(&token) => &[],
            _ if markers.contains(&token) => tokenizer.spelling(token),
            _ => tokenizer.piece(token),
        };
        let mut words = Vec::from_iter((0..vocabulary as u32).map(|token| bytes(token).to_vec()));
        // One more stands for all the end tokens, of which a file may have none.
        words.push(b"\xFF<end>".into());
        let build = || {
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, vocabulary as u32), &words);
            drop(words);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&environment)
        };
        // The trie asserts its limits, such as that on the length of a token.
        let mut factory = llguidance::panic_utils::catch_unwind(build).map_err(cause)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}

pub struct Constraint(Matcher);

impl Constraint {
    pub fn new(trie: &Trie, grammar: String) -> Result<Self> {
        let mut matcher = Matcher::new(trie.0.create_parser(TopLevelGrammar::from_lark(grammar)));
        // Some faults show only when the first token is chosen.
        matcher.compute_mask().map_err(refusal)?;
        Ok(Self(matcher))
    }

    /// Rules out the tokens that cannot come next.
    pub fn restrict(&mut self, logits: &mut [f32], tokenizer: &Tokenizer, markers: &[u32]) -> Result<()> {
        let mut allowed = self.0.compute_mask().map_err(refusal)?;
        if allowed.is_allowed(logits.len() as u32) {
            let ends = tokenizer.end_tokens().iter().filter(|&&end| (end as usize) < logits.len());
            ends.for_each(|&end| allowed.allow_token(end));
        } else {
            // A model that is made to write a marker might spell it out, which it has never seen done.
            let forced = self.0.compute_ff_bytes();
            let is_due = |&&marker: &&u32| forced.starts_with(tokenizer.spelling(marker));
            if let Some(&marker) = markers.iter().find(is_due) {
                allowed.set_all(false);
                allowed.allow_token(marker);
            }
        }
        if allowed.first_bit_set().is_none_or(|token| token >= logits.len()) {
            fail!(Input, "the model has no token with which to go on within the schema");
        }
        // Subtracting keeps a NaN, so that it is still reported.
        let ruled_out = logits.iter_mut().zip(0..).filter(|&(_, token)| !allowed.is_allowed(token));
        ruled_out.for_each(|(logit, _)| *logit -= f32::INFINITY);
        Ok(())
    }

    /// Takes a token other than an end token, and says whether nothing can follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(refusal)?;
        Ok(self.0.is_stopped())
    }
}

/// llguidance's message, without the lines of our grammar that it quotes.
fn cause(error: impl Display) -> String {
    let message = error.to_string();
    let line = message.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(line, |(_, rest)| rest);
    line[..line.floor_char_boundary(MAX_CAUSE_BYTES)].into()
}

fn refusal(error: impl Display) -> Error {
    Error::Input(format!("the schema cannot be enforced: {}; simplify it", cause(error)))
}
