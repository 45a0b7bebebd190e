//! Whether a draft model's token ids mean what the model's do. The limits are llama.cpp's.

use crate::error::{Result, fail};
use crate::gguf::{Gguf, Strings};

/// Models of one family pad their vocabularies to different sizes.
const MAX_SIZE_DIFFERENCE: usize = 128;
/// They also rename the control tokens that have the first ids.
const FIRST_COMPARED_TOKEN: usize = 5;

pub fn check(model: &Gguf, draft: &Gguf) -> Result<()> {
    const KEY: &str = "tokenizer.ggml.tokens";
    let Some(difference) = difference(model.metadata.require(KEY)?, draft.metadata.require(KEY)?) else {
        return Ok(());
    };
    fail!(
        Input,
        "{} cannot draft for this model, since its vocabulary is another: {difference}; use a smaller model of the \
         same family",
        draft.path().display()
    )
}

fn difference(model: &Strings, draft: &Strings) -> Option<String> {
    if model.len().abs_diff(draft.len()) > MAX_SIZE_DIFFERENCE {
        return Some(format!("it has {} tokens, and the model has {}", draft.len(), model.len()));
    }
    let mut pairs = draft.iter().zip(model.iter()).enumerate().skip(FIRST_COMPARED_TOKEN);
    let (id, (own, expected)) = pairs.find(|(_, (own, expected))| own != expected)?;
    let [own, expected] = [own, expected].map(String::from_utf8_lossy);
    Some(format!("its token {id} is {own:?}, and the model's is {expected:?}"))
}
