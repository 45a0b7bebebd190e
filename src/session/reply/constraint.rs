//! Keeps a reply within a grammar, with llguidance.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::error::{Error, Result, fail};
use crate::text::Tokenizer;

/// The peak memory of the [`Trie`], for each token of the vocabulary. Four real vocabularies took from 391 to 438.
pub const GRAMMAR_BYTES_PER_TOKEN: u64 = 480;
/// llguidance's messages may quote the whole schema, so they are cut to this length.
const MAX_CAUSE_BYTES: usize = 400;

/// The vocabulary as a trie, which every constraint shares.
pub struct Trie(ParserFactory);

impl Trie {
    /// A grammar can match the `markers` by their text. Other control tokens and the end tokens match nothing.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, markers: &[u32]) -> Result<Self, String> {
        let bytes = |token| match token {
            _ if tokenizer.end_tokens().contains(&token) => &[],
            _ if markers.contains(&token) => tokenizer.piece_with_special(token),
            _ => tokenizer.piece(token),
        };
        let mut pieces = Vec::from_iter((0..vocabulary as u32).map(|token| bytes(token).to_vec()));
        // llguidance needs exactly one end token, and a file may have several or none. An extra token stands for them.
        pieces.push(b"\xFF<end>".into());
        let build = || {
            let trie = TokTrie::from(&TokRxInfo::new(pieces.len() as u32, vocabulary as u32), &pieces);
            drop(pieces);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&environment)
        };
        // The trie panics if the vocabulary exceeds one of its limits, such as that on the length of a token.
        let mut factory = llguidance::panic_utils::catch_unwind(build).map_err(cause)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}

pub struct Constraint(Matcher);

impl Constraint {
    pub fn new(trie: &Trie, grammar: String) -> Result<Self> {
        let mut matcher = Matcher::new(trie.0.create_parser(TopLevelGrammar::from_lark(grammar)));
        // llguidance finds some faults of a grammar only when it computes the first mask.
        matcher.compute_mask().map_err(refusal)?;
        Ok(Self(matcher))
    }

    /// Rules out the tokens that cannot come next.
    pub fn restrict(&mut self, logits: &mut [f32], tokenizer: &Tokenizer, markers: &[u32]) -> Result<()> {
        let mut allowed = self.0.compute_mask().map_err(refusal)?;
        if allowed.is_allowed(logits.len() as u32) {
            // The grammar allows the extra token that stands for the end tokens.
            for &end in tokenizer.end_tokens().iter().filter(|&&end| (end as usize) < logits.len()) {
                allowed.allow_token(end);
            }
        } else {
            // If the grammar forces a marker next, only the marker's own token is allowed. The model could otherwise
            // write it in several tokens, which it has never seen in training.
            let forced = self.0.compute_ff_bytes();
            let is_due = |&&marker: &&u32| forced.starts_with(tokenizer.piece_with_special(marker));
            if let Some(&marker) = markers.iter().find(is_due) {
                allowed.set_all(false);
                allowed.allow_token(marker);
            }
        }
        if allowed.first_bit_set().is_none_or(|token| token >= logits.len()) {
            fail!(Input, "the model has no token with which to go on within the schema");
        }
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) {
                // Unlike assigning, subtracting keeps a NaN, so that it is still reported.
                *logit -= f32::INFINITY;
            }
        }
        Ok(())
    }

    /// Advances the grammar by a token that is not an end token. Returns whether the grammar is now complete.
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
