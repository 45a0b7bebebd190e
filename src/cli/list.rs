//! `preheat list`: the models on this machine, and the disk that they take.

use serde::Serialize;

use super::terminal;
use crate::error::Result;
use crate::hub::{self, Hub, ollama};
use crate::size::Size;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a JSON list, with each one's path
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    kind: &'static str,
    bytes: u64,
    complete: bool,
    fault: Option<String>,
    path: String,
}

pub fn main(Arguments { json }: Arguments) -> Result<()> {
    let of_hub = Hub::new(hub::Settings::from_environment()?)?.stored().into_iter().map(|stored| Row {
        name: stored.reference.to_string(),
        kind: stored.kind_name(),
        bytes: stored.bytes(),
        complete: stored.is_complete(),
        path: stored.files[0].to_string_lossy().into(),
        fault: stored.fault,
    });
    let of_ollama = ollama::models().into_iter().map(|model| Row {
        name: model.name,
        kind: "ollama",
        bytes: model.size_bytes,
        complete: true,
        fault: None,
        path: model.path.to_string_lossy().into(),
    });
    let rows = Vec::from_iter(of_hub.chain(of_ollama));
    if json {
        return terminal::line(serde_json::json!(rows));
    }
    let Some(width) = rows.iter().map(|row| row.name.chars().count()).max() else {
        terminal::aside("There are no models yet; `preheat pull USER/REPO` downloads one.");
        return Ok(());
    };
    terminal::line(format_args!("{:width$}  {:>10}  KIND", "NAME", "SIZE"))?;
    for Row { name, kind, bytes, fault, .. } in rows {
        let fault = fault.map(|fault| format!(" ({fault})")).unwrap_or_default();
        terminal::line(format_args!("{name:width$}  {:>10}  {kind}{fault}", Size(bytes).to_string()))?;
    }
    Ok(())
}
