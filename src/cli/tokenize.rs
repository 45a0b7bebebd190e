//! `preheat tokenize`: a text's token ids, with no BOS added.

use std::path::PathBuf;

use super::model_flags::ModelFlags;
use super::{input, terminal};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::text::{Special, Tokenizer};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file that holds the text
    #[arg(short, long, value_name = "PATH", required_unless_present = "prompt")]
    file: Option<PathBuf>,
    /// The text itself
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "file")]
    prompt: Option<String>,
    /// Read the names of control tokens as plain text
    #[arg(long)]
    no_parse_special: bool,
    /// The output is JSON either way
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let text = match &arguments.file {
        Some(path) => input::read_text(path)?,
        None => arguments.prompt.unwrap_or_default(),
    };
    let gguf = Gguf::open(&arguments.model.path()?)?;
    let tokenizer = Tokenizer::from_metadata(&gguf.metadata)?;
    let special = if arguments.no_parse_special { Special::AsText } else { Special::Parse };
    terminal::line(serde_json::Value::from(tokenizer.encode(&text, special)?))
}
