//! `preheat pull`: downloads a model, and prints its path.

use clap::builder::{ValueParser, ValueParserFactory};

use super::model_flags::HubFlags;
use super::terminal;
use crate::error::Result;
use crate::hub::{Freshness, Reference};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["repository", "hf_repo"]))]
pub struct Arguments {
    /// A Hugging Face repository
    #[arg(value_name = "USER/REPO[:QUANT]")]
    repository: Option<Reference>,
    /// The same, as the other commands take it (also -hf)
    #[arg(long, value_name = "USER/REPO[:QUANT]")]
    hf_repo: Option<Reference>,
    #[command(flatten)]
    hub: HubFlags,
}

/// Makes every flag that takes a repository point to `-m` when it is given a file instead.
impl ValueParserFactory for Reference {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        ValueParser::new(|text: &str| match text.parse::<Self>() {
            Err(why) if text.ends_with(".gguf") => Err(format!("{why} (a local file takes -m)")),
            result => result,
        })
    }
}

pub fn main(Arguments { repository, hf_repo, hub }: Arguments) -> Result<()> {
    let reference = repository.or(hf_repo).expect("the parser requires one");
    terminal::line(hub.download(&reference, Freshness::Latest)?.display())
}
