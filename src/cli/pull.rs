//! `preheat pull`: downloads a model, and prints its path.

use super::{load, terminal};
use crate::error::Result;
use crate::hub::{Freshness, Reference};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Arguments {
    /// A Hugging Face repository
    #[arg(value_name = "USER/REPO[:QUANT]")]
    repository: Option<Reference>,
    /// The same, as the other commands take it (also -hf)
    #[arg(long, value_name = "USER/REPO[:QUANT]")]
    hf_repo: Option<Reference>,
}

pub fn main(Arguments { repository, hf_repo }: Arguments) -> Result<()> {
    let reference = repository.or(hf_repo).expect("the parser requires one");
    terminal::line(load::download(&reference, Freshness::Latest)?.display())
}
