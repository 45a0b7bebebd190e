//! `preheat doctor`: what the machine has and allows, how fast it is, and how to mend what is amiss.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::gpu_flags::{List, devices};
use super::model_flags::optional_path;
use super::remedy::{explain, more_memory_hint};
use super::terminal;
use crate::backend::cpu;
use crate::backend::gpu::{Card, KernelSpeed, KernelTypes, PLATFORMS, Platform, Survey, Trial, platform_of};
use crate::engine;
use crate::error::{HostCause, Result, fail};
use crate::hub::Reference;
use crate::os::{self, Machine};
use crate::settings::{CardName, Settings};
use crate::size::{GIB, MIB, Size};
use crate::storage::{self, Files};

/// Speeds in bytes a second. Below these, something is probably amiss.
const SLOW_DISK: u64 = 500 * MIB;
const SLOW_LINK: u64 = 5 * GIB;
/// The size of the file that measures a disk without a model.
const SAMPLE_BYTES: u64 = 256 * MIB;

#[derive(clap::Args)]
pub struct Arguments {
    /// The GPUs to test (also -dev) [default: all but software ones]
    #[arg(long, value_name = "LIST", value_parser = |text: &str| devices(text).map(List))]
    device: Option<List<CardName>>,
    /// A model whose disk to measure [default: a temporary file in the cache folder]
    #[arg(short, long, value_name = "PATH")]
    model: Option<PathBuf>,
    /// The same, as a repository that has been downloaded (also -hf)
    #[arg(long, value_name = "USER/REPO[:QUANT]", conflicts_with = "model")]
    hf_repo: Option<Reference>,
    /// Also measure each GPU kernel, beside the card's peak
    #[arg(long)]
    kernels: bool,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// preheat runs, but not as well as it could.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: String,
    verdict: Verdict,
    /// Unless all is well, it ends with the remedy.
    finding: String,
}

struct Doctor {
    json: bool,
    checks: Vec<Check>,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let model = optional_path(arguments.model.as_deref(), arguments.hf_repo.as_ref())?;
    let model = model.as_deref().map(Files::open).transpose()?;
    let mut doctor = Doctor { json: arguments.json, checks: Vec::new() };
    doctor.examine_host()?;
    doctor.examine_disk(model)?;
    doctor.examine_gpus(&arguments.device.map_or(Vec::new(), |list| list.0), arguments.kernels)?;
    if arguments.json {
        terminal::line(serde_json::json!({ "checks": doctor.checks }))?;
    }
    match doctor.checks.iter().find(|check| check.verdict == Verdict::Failed) {
        Some(check) => fail!(Gpu, "{}", check.finding),
        None => Ok(()),
    }
}

impl Doctor {
    fn say(&mut self, verdict: Verdict, name: &str, finding: String) -> Result<()> {
        let mark = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        if !self.json {
            terminal::line(format_args!("{mark:<8}{name:<16} {finding}"))?;
        }
        self.checks.push(Check { name: name.into(), verdict, finding });
        Ok(())
    }

    fn check(&mut self, name: &str, finding: String, is_well: bool, remedy: &str) -> Result<()> {
        if is_well {
            self.say(Verdict::Ok, name, finding)
        } else {
            self.say(Verdict::Warning, name, format!("{finding}; {remedy}"))
        }
    }

    fn examine_host(&mut self) -> Result<()> {
        let Machine { memory, cpus } = Machine::detect();
        let sets = cpu::instruction_sets();
        let finding =
            format!("{} threads by default; kernels for {}", cpus.default_threads(), sets.join(", "));
        self.check(
            "CPU",
            finding,
            sets.len() > 1,
            "that is slow, so pass the CPU's vector features to the virtual machine, or use another CPU",
        )?;
        let nodes = cpus.nodes().len();
        self.check("NUMA", format!("nodes: {nodes}"), nodes <= 1, "run with --numa distribute")?;
        let finding = format!(
            "{} of {} available ({})",
            Size(memory.available_bytes),
            Size(memory.total_bytes),
            memory.limited_by
        );
        self.check(
            "memory",
            finding,
            memory.available_bytes >= GIB,
            "close other programs, or raise the limit",
        )?;
        if let Some(hint) = more_memory_hint() {
            self.say(Verdict::Ok, "memory cap", format!("{}; {hint}", Size(memory.total_bytes)))?;
        }
        let peaks = engine::measure_peaks(&Settings::default())?;
        self.say(Verdict::Ok, "memory speed", format!("{}/s", Size(peaks.bytes_per_second as u64)))?;
        self.say(Verdict::Ok, "int8 peak", format!("{:.0} GMAC/s", peaks.products_per_second / 1e9))?;

        let limit = |bytes: Option<u64>| bytes.map_or("unlimited".into(), |bytes| Size(bytes).to_string());
        let is_ample = |bytes: Option<u64>| bytes.is_none_or(|bytes| bytes >= memory.available_bytes);
        let lockable = os::lockable_bytes();
        let addresses = os::address_space_left_bytes();
        self.check(
            "lockable memory",
            limit(lockable),
            is_ample(lockable),
            &format!("only --mlock needs more: {}", os::LOCK_LIMIT_HINT),
        )?;
        self.check("address space", limit(addresses), is_ample(addresses), os::ADDRESS_SPACE_HINT)?;
        let refusal = os::try_async_reads().err();
        let finding = refusal.as_ref().map_or("available".into(), |cause| format!("refused ({cause})"));
        self.check(os::ASYNC_READS_NAME, finding, refusal.is_none(), os::ASYNC_READS_HINT)
    }

    fn examine_disk(&mut self, model: Option<Files>) -> Result<()> {
        let folder = storage::cache_folder();
        let place = model.as_ref().map(|files| files.gguf.path()).or(folder.as_deref());
        if let Some(path) = place.filter(|path| os::is_on_windows_drive(path)) {
            let cause = HostCause::OnWindowsDrive { path: path.into() };
            self.say(Verdict::Warning, "file system", explain(&cause.into()))?;
        }
        let files = match (model, &folder) {
            (Some(files), _) => Ok(files),
            (None, Some(folder)) => storage::sample_file(folder, SAMPLE_BYTES),
            (None, None) => {
                return self.say(
                    Verdict::Warning,
                    "disk speed",
                    "there is no home folder; set PREHEAT_CACHE, or give a model with -m".into(),
                );
            }
        };
        match files.map(Arc::new).and_then(|files| Ok((storage::measure_disk_speed(&files)?, files))) {
            Ok((speed, files)) => {
                // The model's path may be a bare name, or a link to another disk.
                let path = files.gguf.path().canonicalize().unwrap_or_else(|_| files.gguf.path().into());
                let place = path.parent().unwrap_or(&path).display();
                self.check(
                    "disk speed",
                    format!("{speed}/s in {place}"),
                    speed.0 >= SLOW_DISK,
                    "keep a model that is larger than RAM on an NVMe drive",
                )
            }
            Err(error) => self.say(
                Verdict::Warning,
                "disk speed",
                format!("{error}; choose another folder with PREHEAT_CACHE, or give a model with -m"),
            ),
        }
    }

    fn examine_gpus(&mut self, named: &[CardName], kernels: bool) -> Result<()> {
        let cards = Survey::cards_to_test(named)?;
        let usable = Survey::default_cards().concat();
        if usable.is_empty() && named.is_empty() {
            let is_amiss = PLATFORMS.iter().any(|platform| platform.machine_has_a_card());
            let absence = Survey::absence();
            let verdict = if is_amiss || absence.is_surprising { Verdict::Warning } else { Verdict::Ok };
            self.say(verdict, "GPU driver", format!("CPU only, since {absence}"))?;
        }
        for platform in PLATFORMS {
            match platform.driver() {
                Ok(driver) => {
                    self.say(
                        Verdict::Ok,
                        "GPU driver",
                        format!("for {}; cards: {}", driver.version, driver.cards.len()),
                    )?;
                    let own = cards.iter().copied().filter(|card| card.platform == platform.name());
                    self.examine_platform(platform, own.collect(), kernels)?;
                }
                Err(absence) if platform.machine_has_a_card() => {
                    let verdict = if usable.is_empty() { Verdict::Warning } else { Verdict::Ok };
                    self.say(verdict, platform.name(), format!("not used, since {absence}"))?;
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn examine_platform(
        &mut self,
        platform: &dyn Platform,
        cards: Vec<CardName>,
        kernels: bool,
    ) -> Result<()> {
        let runtime = match platform.runtime() {
            Ok(runtime) => runtime,
            Err(error) => return self.say(Verdict::Warning, platform.compiler_name(), explain(&error)),
        };
        for compiler in runtime.compilers() {
            self.say(Verdict::Ok, platform.compiler_name(), compiler)?;
        }
        let types = KernelTypes::supported();
        for name in cards {
            match Card::open(&*runtime, name, &types) {
                Ok(card) => {
                    if let Err(error) = self.examine_card(&Arc::new(card), kernels) {
                        self.say(Verdict::Failed, &name.to_string(), explain(&error))?;
                    }
                }
                Err(error) => self.say(Verdict::Warning, &name.to_string(), explain(&error))?,
            }
        }
        Ok(())
    }

    fn examine_card(&mut self, card: &Arc<Card>, kernels: bool) -> Result<()> {
        let name = card.name();
        let facts = &card.facts;
        let platform = platform_of(card.id);
        let free = Size(card.free_bytes);
        let total = Size(card.total_bytes);
        let finding = format!("{}, {}, {free} of {total} free", facts.listing.name, facts.architecture);
        let remedy = format!("{} shows what holds the rest", platform.monitor());
        self.check(name, finding, free.0 >= total.0 / 2, &remedy)?;
        if facts.is_wddm {
            let budgets = facts.budgets();
            let finding = budgets.map_or("Windows does not give it".into(), |budgets| {
                let local = Size(budgets.local.total_bytes);
                let non_local = Size(budgets.non_local.total_bytes);
                format!("Windows grants {local} of its memory, and {non_local} of page-locked RAM")
            });
            let remedy = "if Task Manager shows its own memory full, raise --fit-target";
            self.check(&format!("{name} budget"), finding, budgets.is_some(), remedy)?;
        }
        let mut trial = Trial::new(card)?;
        let finding =
            format!("passed, {} tensor cores", if trial.uses_tensor_cores() { "with" } else { "without" });
        self.check(
            &format!("{name} self-test"),
            finding,
            trial.uses_tensor_cores() == card.has_tensor_cores(),
            &format!("they give wrong results, so update the driver and {}", platform.compiler_name()),
        )?;
        let link = Size(trial.link_speed()? as u64);
        self.check(
            &format!("{name} link"),
            format!("{link}/s from the host"),
            link.0 >= SLOW_LINK || card.shares_host_memory(),
            "see that the card is in a slot with 8 or 16 lanes",
        )?;

        if !kernels {
            return Ok(());
        }
        for KernelSpeed { name: kernel, bytes_per_second, products_per_second } in trial.kernel_speeds()? {
            let speed = match bytes_per_second {
                Some(speed) if facts.peak_speed == 0.0 => format!("{:.1} GB/s", speed / 1e9),
                Some(speed) => format!(
                    "{:.1} GB/s, {} of the peak of {:.0}",
                    speed / 1e9,
                    terminal::percent(speed / facts.peak_speed),
                    facts.peak_speed / 1e9
                ),
                None => format!("{:.1} GMAC/s", products_per_second.unwrap_or_default() / 1e9),
            };
            self.say(Verdict::Ok, &format!("{name} kernel"), format!("{kernel}: {speed}"))?;
        }
        Ok(())
    }
}
