//! Long-term heat, saved per model so that the next start warms the right experts first.
//!
//! A profile is only a hint. Whatever is wrong with one ends in a notice, never in an error.

use std::path::{Path, PathBuf};
use std::sync::Once;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::heat::Counts;
use super::table::{ExpertTable, Grid, RoutedLayer};
use crate::error::{BudgetCause, Result, notice};
use crate::settings::ProfilePath;
use crate::size::MIB;
use crate::storage::{self, Files};

const FORMAT: &str = "preheat-profile";
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 64 * MIB;
/// Beyond this many tokens the counts are halved, so that the profile follows a change in how the model is used.
const MAX_TOKENS: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct ProfileFile {
    format: String,
    version: u32,
    model: String,
    tokens: u64,
    /// The count of uses, indexed by routed layer and then by expert.
    uses: Vec<Vec<u64>>,
    /// The same for the MTP block, if it was loaded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    draft_uses: Vec<Vec<u64>>,
}

/// The part of the format that every version has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

pub struct Profile {
    /// `None` if there is nowhere to save it.
    path: Option<PathBuf>,
    /// The model's [`fingerprint`].
    model: String,
    grid: Grid,
    own_layers: usize,
    unsaved_notice: Once,
}

impl Profile {
    /// Opens the model's profile, and returns it with the counts that it has so far.
    pub fn open(choice: &ProfilePath, files: &Files, table: &ExpertTable) -> Result<(Self, Counts)> {
        let model = fingerprint(files, table)?;
        let grid = table.grid;
        let path = match choice {
            _ if grid.count() == 0 => None,
            ProfilePath::Nowhere => None,
            ProfilePath::At(path) => Some(path.clone()),
            ProfilePath::Automatic => {
                profile_folder().map(|folder| folder.join(format!("profiles/{model}.json")))
            }
        };
        let own_layers = table.own_layers().len();
        let mut profile = Self { path, model, grid, own_layers, unsaved_notice: Once::new() };
        let mut counts = None;
        if let Some(path) = &profile.path {
            match profile.read(path) {
                Ok(stored) => counts = stored,
                Err(problem) => {
                    let must_keep_file = problem.report(path, choice);
                    if must_keep_file {
                        profile.path = None;
                    }
                }
            }
        }
        Ok((profile, counts.unwrap_or_else(|| Counts::new(grid))))
    }

    fn read(&self, path: &Path) -> Result<Option<Counts>, Problem> {
        match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            Ok(metadata) if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES => {
                return Err(Problem::Foreign);
            }
            _ => {}
        }
        let bytes = std::fs::read(path).map_err(Problem::Unreadable)?;
        // A file that was cut short within this opening counts as damaged, and not as foreign.
        let opening = format!("{{\"format\":\"{FORMAT}\"");
        if !bytes.iter().zip(opening.as_bytes()).all(|(found, expected)| found == expected) {
            return Err(Problem::Foreign);
        }
        match serde_json::from_slice(&bytes).map_err(|_| Problem::Damaged)? {
            Versioned { version: VERSION } => {}
            Versioned { version } => return Err(Problem::OtherVersion(version)),
        }
        let ProfileFile { model, tokens, uses, draft_uses, .. } =
            serde_json::from_slice(&bytes).map_err(|_| Problem::Damaged)?;
        let fits =
            |layer: &Vec<u64>| layer.len() == self.grid.per_layer && layer.iter().all(|&uses| uses <= tokens);
        if model != self.model {
            return Err(Problem::Stale);
        } else if tokens > MAX_TOKENS
            || uses.len() != self.own_layers
            || !uses.iter().chain(&draft_uses).all(fits)
        {
            return Err(Problem::Damaged);
        }
        let mut uses = [uses.concat(), draft_uses.concat()].concat();
        uses.resize(self.grid.count(), 0);
        Ok(Some(Counts { tokens, uses }))
    }

    pub fn save(&self, counts: &Counts) {
        let Some(path) = &self.path else { return };
        let halvings = counts.tokens.div_ceil(MAX_TOKENS).next_power_of_two().ilog2();
        let aged = |layer: &[u64]| layer.iter().map(|uses| uses.min(&counts.tokens) >> halvings).collect();
        let (uses, draft_uses) = counts.uses.split_at(self.own_layers * self.grid.per_layer);
        let file = ProfileFile {
            format: FORMAT.into(),
            version: VERSION,
            model: self.model.clone(),
            tokens: counts.tokens >> halvings,
            uses: uses.chunks(self.grid.per_layer).map(aged).collect(),
            draft_uses: draft_uses.chunks(self.grid.per_layer).map(aged).collect(),
        };
        if let Err(error) = storage::save(path, |out| Ok(serde_json::to_writer(out, &file)?)) {
            // A chat saves after each answer, and should not repeat the warning each time.
            self.unsaved_notice
                .call_once(|| notice(BudgetCause::ProfileNotSaved { cause: error.to_string() }));
        }
    }
}

/// Why a profile cannot be used.
enum Problem {
    Unreadable(std::io::Error),
    /// The file is not one that preheat wrote.
    Foreign,
    OtherVersion(u32),
    Damaged,
    /// It is the profile of another model.
    Stale,
}

impl Problem {
    /// Gives notice, and returns whether the file must be kept because it may be of value to someone.
    fn report(self, path: &Path, choice: &ProfilePath) -> bool {
        let (problem, keep) = match self {
            Self::Unreadable(cause) => (format!("cannot be read ({cause})"), true),
            Self::Foreign if *choice != ProfilePath::Automatic => {
                ("is damaged, or not a profile at all".into(), true)
            }
            Self::OtherVersion(version) => {
                (format!("has version {version}, and this release reads {VERSION}"), true)
            }
            Self::Foreign | Self::Damaged => ("is damaged".into(), false),
            Self::Stale => ("belongs to another model".into(), false),
        };
        let outcome = if keep { "it is left alone, and no heat is saved" } else { "starting a new one" };
        tracing::warn!("the profile {} {problem}; {outcome}", path.display());
        keep
    }
}

fn profile_folder() -> Option<PathBuf> {
    let folder = storage::cache_folder();
    if folder.is_none() {
        notice(BudgetCause::NoProfileFolder);
    }
    folder
}

/// A hash that identifies a model by its experts' shapes and the start of its first router, which tells two
/// fine-tunes apart. Renaming, splitting or moving the files does not change it.
fn fingerprint(files: &Files, table: &ExpertTable) -> Result<String> {
    const ROUTER_BYTES: u64 = 1024;
    let mut hash = Sha256::new();
    for layer in table.own_layers() {
        let sizes = [layer.block as u64, table.grid.per_layer as u64, layer.expert_bytes()];
        for size in sizes {
            hash.update(size.to_le_bytes());
        }
    }
    let router = |layer: &RoutedLayer| files.gguf.tensor(&format!("blk.{}.ffn_gate_inp.weight", layer.block));
    if let Some(router) = table.own_layers().iter().find_map(router) {
        let mut bytes = vec![0; router.extent.bytes.min(ROUTER_BYTES) as usize];
        files.gguf.read(router.extent, &mut bytes)?;
        hash.update(bytes);
    }
    Ok(hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}
