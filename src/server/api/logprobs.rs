//! Log probabilities in OpenAI's shapes. An answer can have very many, and these types hold them in far less memory
//! than a [`Value`](serde_json::Value).

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::session::Logprob;
use crate::text::Tokenizer;

#[derive(Serialize)]
pub struct Token<'a> {
    id: u32,
    token: Cow<'a, str>,
    /// The first token of an echoed prompt has none.
    logprob: Option<f32>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Token<'a>>>,
}

#[derive(Serialize)]
pub struct Logprobs<'a> {
    content: Vec<Token<'a>>,
    /// OpenAI always sends this field, and here it is always null.
    refusal: (),
    #[serde(flatten)]
    lists: Option<Lists<'a>>,
}

/// Text completions have the same data again, as parallel lists.
#[derive(Default, Serialize)]
struct Lists<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<Cow<'a, str>, Option<f32>>>>,
    text_offset: Vec<usize>,
}

pub fn tokens<'a>(tokenizer: &'a Tokenizer, all: &[(Logprob, Vec<Logprob>)]) -> Vec<Token<'a>> {
    let token = |&(id, logprob): &Logprob| {
        let bytes = tokenizer.piece_with_special(id);
        // JSON has no infinity.
        let logprob = (!logprob.is_nan()).then(|| logprob.max(f32::MIN));
        Token { id, token: String::from_utf8_lossy(bytes), logprob, bytes, top_logprobs: None }
    };
    let with_best = |(chosen, best): &(Logprob, Vec<Logprob>)| Token {
        top_logprobs: Some(best.iter().map(token).collect()),
        ..token(chosen)
    };
    all.iter().map(with_best).collect()
}

impl<'a> Logprobs<'a> {
    /// A text completion gives its `offset`: how many characters its earlier tokens have had.
    pub fn new(
        tokenizer: &'a Tokenizer,
        all: &[(Logprob, Vec<Logprob>)],
        offset: Option<&mut usize>,
    ) -> Option<Self> {
        let content = tokens(tokenizer, all);
        let lists = offset.map(|offset| {
            let mut lists = Lists::default();
            for token in &content {
                // The likeliest is inserted last, so that it wins if two tokens have the same text.
                let mut best = BTreeMap::new();
                for other in token.top_logprobs.iter().flatten().rev() {
                    best.insert(other.token.clone(), other.logprob);
                }
                lists.tokens.push(token.token.clone());
                lists.token_logprobs.push(token.logprob);
                lists.top_logprobs.push(token.logprob.map(|_| best));
                lists.text_offset.push(*offset);
                *offset += token.token.chars().count();
            }
            lists
        });
        (!content.is_empty()).then_some(Self { content, refusal: (), lists })
    }
}
