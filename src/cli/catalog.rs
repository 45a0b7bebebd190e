//! Lists the models that a server offers: those that have been downloaded, those in a folder, and a preset's sections.
//!
//! Each model is loaded by the server's own command line, with the flags added that choose its file and its section.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::FromArgMatches;

use super::llama_flags::{self, SHARED_SECTION, Section, Translated};
use super::model_files::{downloads, file_bytes, models_in};
use super::{Arguments, Command, model_flags, remedy};
use crate::error::{Error, Result, fail};
use crate::server::{Offer, Recipe};

pub struct Sources {
    pub folder: Option<PathBuf>,
    pub preset: Option<PathBuf>,
}

impl Sources {
    /// Where two have the same name, a section's own model wins over the folder's, and that over a download.
    pub fn offers(&self) -> Result<Vec<Offer>> {
        let sections = self.sections()?;
        let lists_downloads = self.folder.is_none() && sections.is_empty();
        let in_folder = self.folder.as_deref().map(models_in).transpose()?.unwrap_or_default();
        let names_in_folder = Vec::from_iter(in_folder.keys().cloned());
        let mut files = downloads();
        files.extend(in_folder);
        let mut offers = Vec::new();
        for section in sections {
            let named = files.keys().find(|name| section.is_named(name)).cloned();
            let file = named.and_then(|name| files.remove(&name)).filter(|_| !section.has_model());
            let mut flags = vec![flag("preset", &section.name)];
            flags.extend(file.as_ref().map(|file| flag("model", &file.argument)));
            let repository = section.repository.as_deref().unwrap_or(&section.name).parse().ok();
            let downloaded = || model_flags::optional_path(None, repository.as_ref()).ok().flatten();
            let path = file.map(|file| file.path).or(section.model).or_else(downloaded);
            let offer = offer(section.name, path, flags);
            offers.push(Offer { aliases: section.aliases, loads_at_start: section.loads_at_start, ..offer });
        }
        for (name, file) in files {
            let mut flags = vec![flag("model", &file.argument)];
            flags.extend(self.preset.as_ref().map(|_| flag("preset", SHARED_SECTION)));
            let is_listed = lists_downloads || names_in_folder.contains(&name);
            offers.push(Offer { is_listed, ..offer(name, Some(file.path), flags) });
        }
        Ok(offers)
    }

    fn sections(&self) -> Result<Vec<Section>> {
        let Some(path) = &self.preset else { return Ok(Vec::new()) };
        let sections = llama_flags::sections(&super::root_command(), path);
        sections.map_err(|remedy| Error::Input(format!("cannot use {}: {remedy}", path.display())))
    }

    /// Warns at the start of what a section has wrong, and of its keys that are ignored. The other models still work.
    pub fn report_on_sections(&self) -> Result<()> {
        let shared_notices = Vec::from_iter(translate(&[]).notices());
        let sections = self.sections()?;
        for offer in self.offers()?.iter().filter(|offer| sections.iter().any(|each| each.name == offer.name))
        {
            let translated = translate(&[flag("preset", &offer.name)]);
            for notice in translated.notices().filter(|notice| !shared_notices.contains(notice)) {
                tracing::warn!("for {}, {notice}", offer.name);
            }
            if let Err(error) = (offer.recipe)() {
                tracing::warn!("the model {:?} cannot be loaded: {}", offer.name, remedy::explain(&error));
            }
        }
        Ok(())
    }
}

fn flag(name: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

fn offer(name: String, path: Option<PathBuf>, flags: Vec<OsString>) -> Offer {
    Offer {
        name,
        aliases: Vec::new(),
        file_bytes: path.as_deref().map_or(0, file_bytes),
        path,
        loads_at_start: false,
        is_listed: true,
        recipe: Arc::new(move || recipe(&flags)),
    }
}

/// The server's own command line with these flags before it.
fn translate(flags: &[OsString]) -> Translated {
    let mut words = std::env::args_os();
    let program = words.next();
    let words = program.into_iter().chain(flags.iter().cloned()).chain(words);
    llama_flags::translate(&super::root_command(), words, std::env::vars_os())
}

fn recipe(flags: &[OsString]) -> Result<Box<dyn Recipe>> {
    let translated = translate(flags);
    if let Some(refusal) = translated.refusal() {
        return Err(Error::Input(refusal));
    }
    let matches = super::root_command().try_get_matches_from(&translated.arguments);
    match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(Arguments { command: Command::Serve(arguments), .. }) if arguments.has_model() => {
            arguments.check()?;
            Ok(arguments)
        }
        Ok(_) => fail!(Input, "its section names no model; add `model = PATH` or `hf-repo = USER/REPO`"),
        Err(error) => {
            let message = error.to_string();
            fail!(Input, "{}", message.lines().next().unwrap_or_default().trim_start_matches("error: "))
        }
    }
}
