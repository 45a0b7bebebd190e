//! `preheat rm`: removes downloads and imports.

use super::terminal;
use crate::error::{Error, Result, fail};
use crate::hub::{self, Hub, Reference, ollama};
use crate::size::Size;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name that `preheat list` shows. USER/REPO is enough if the repository has only one
    #[arg(value_name = "USER/REPO[:QUANT]", required = true)]
    names: Vec<String>,
}

pub fn main(Arguments { names }: Arguments) -> Result<()> {
    let hub = Hub::new(hub::Settings::from_environment()?)?;
    // Every name is checked before anything is removed.
    let mut chosen = Vec::new();
    for name in &names {
        let found = name.parse::<Reference>().map_err(Error::Input).and_then(|it| hub.to_remove(&it));
        if found.is_err() && is_in_ollama(name) {
            fail!(Input, "{name} is in Ollama's store, which preheat only reads; use `ollama rm {name}`");
        }
        chosen.extend(found?);
    }
    let mut removed = Vec::new();
    for stored in &chosen {
        if removed.contains(&&stored.files) {
            continue;
        }
        let size = Size(stored.bytes());
        let shared = match hub.remove(stored)? {
            0 => String::new(),
            bytes => format!(", of which {} stays for another model", Size(bytes)),
        };
        terminal::line(format_args!("removed {} ({size}{shared})", stored.reference))?;
        removed.push(&stored.files);
    }
    Ok(())
}

fn is_in_ollama(name: &str) -> bool {
    ollama::Name::parse(name).is_some_and(|name| matches!(ollama::find(&name), Ok(Some(_))))
}
