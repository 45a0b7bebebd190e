//! The flags that place a model on GPUs, with llama.cpp's syntax.

use clap::{Args, ValueEnum};
use regex_automata::meta::Regex;

use super::flags::from_one_to;
use crate::backend::gpu::{PLATFORMS, Platform, parse_card_name};
use crate::settings::{CardName, GpuSettings, HandOff, Override};
use crate::size::Size;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SplitMode {
    /// Only the GPU that -mg names
    None,
    /// Whole layers go to each GPU
    #[value(alias = "row", alias = "tensor")]
    Layer,
}

/// A list that clap takes as one value, so that repeating the flag replaces the list and does not add to it.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

fn list<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<List<T>, String> {
    text.split([',', '/']).map(|part| parse(part.trim())).collect::<Result<_, _>>().map(List)
}

/// Whether a device name means the host: the CPU, or llama.cpp's name for page-locked memory.
fn is_host(device: &str) -> bool {
    let is_page_locked =
        |platform: &&dyn Platform| device.eq_ignore_ascii_case(&format!("{}_Host", platform.name()));
    device.eq_ignore_ascii_case("CPU") || PLATFORMS.iter().any(is_page_locked)
}

fn example_devices() -> String {
    PLATFORMS.map(|platform| format!("{}0", platform.name())).join(",")
}

/// The cards in a list of device names.
pub fn devices(text: &str) -> Result<Vec<CardName>, String> {
    let one = |name: &str| {
        parse_card_name(name).ok_or_else(|| {
            format!("name cards as in {}, which --list-devices shows, or use -dev none", example_devices())
        })
    };
    let cards = if text.eq_ignore_ascii_case("none") { Vec::new() } else { list(text, one)?.0 };
    match (1..cards.len()).find(|&at| cards[..at].contains(&cards[at])) {
        Some(at) => Err(format!("{} is named twice", cards[at])),
        None => Ok(cards),
    }
}

fn sizes(text: &str) -> Result<List<u64>, String> {
    list(text, |size| size.parse::<Size>().map(|size| size.0))
}

/// A bare number is MiB.
fn margins(text: &str) -> Result<List<u64>, String> {
    list(text, |size| Size::parse_or_mib(size).map(|size| size.0))
}

fn shares(text: &str) -> Result<List<f64>, String> {
    let is_share = |share: &f64| (0.0..1e18).contains(share);
    list(text, |share| {
        share.parse().ok().filter(is_share).ok_or(format!("`{share}` is not a share; write them as in 3,1"))
    })
}

pub fn layers(text: &str) -> Result<usize, String> {
    match text.parse::<i64>() {
        Ok(count) => Ok(count.try_into().unwrap_or(usize::MAX)),
        Err(_) if ["all", "auto"].contains(&text) => Ok(usize::MAX),
        Err(_) => Err("give a number of layers, or all".into()),
    }
}

/// Parses rules of the form `PATTERN=DEVICE`. Only a comma after a device ends a rule, so a pattern may hold commas.
fn overrides(mut text: &str) -> Result<List<Override>, String> {
    let example = format!("{}0", PLATFORMS[0].name());
    let mut rules = Vec::new();
    while !text.is_empty() {
        let (pattern, rest) = text
            .split_once('=')
            .ok_or(format!("`{text}` names no device; write PATTERN=CPU or PATTERN={example}"))?;
        let (device, rest) = rest.split_once(',').unwrap_or((rest, ""));
        let card = parse_card_name(device);
        if card.is_none() && !is_host(device) {
            return Err(format!("`{device}` is not a device; use CPU, or a card as in {example}"));
        }
        let compiled = Regex::new(pattern).map_err(|error| {
            let cause = error.syntax_error().map_or(error.to_string(), ToString::to_string);
            format!("`{pattern}` is not a pattern that preheat reads: {cause}")
        })?;
        rules.push(Override { text: format!("{pattern}={device}"), pattern: compiled, card });
        text = rest;
    }
    Ok(List(rules))
}

fn device_help() -> String {
    format!(
        "The GPUs to use, as in {}, or none; --list-devices shows them (also -dev) [default: all]",
        example_devices()
    )
}

#[derive(Args)]
#[command(next_help_heading = "GPUs")]
pub struct GpuFlags {
    #[arg(long, value_name = "LIST", help = device_help(), value_parser = |text: &str| devices(text).map(List))]
    device: Option<List<CardName>>,
    /// A hard cap on what is allocated on each GPU [default: what is free, less a margin]
    #[arg(long, value_name = "SIZE[,SIZE…]", value_parser = sizes)]
    vram: Option<List<u64>>,
    /// A cap on the routed experts alone
    #[arg(long, value_name = "SIZE[,SIZE…]", value_parser = sizes)]
    expert_vram: Option<List<u64>>,
    /// The margin to leave free on each GPU (also -fitt) [default: a tenth, up to 1024]
    #[arg(long, value_name = "MiB[,MiB…]", value_parser = margins)]
    fit_target: Option<List<u64>>,
    /// The most layers whose dense weights go on GPUs, the head included (also -ngl) [default: all that fit]
    #[arg(long, value_name = "N", value_parser = layers, allow_negative_numbers = true)]
    gpu_layers: Option<usize>,
    /// Each GPU's share of their bytes, as in 3,1 (also -ts) [default: by memory]
    #[arg(long, value_name = "LIST", value_parser = shares)]
    tensor_split: Option<List<f64>>,
    /// The GPU that gets the head and the last layers (also -mg)
    #[arg(long, value_name = "INDEX")]
    main_gpu: Option<usize>,
    /// Whether to use several GPUs (also -sm)
    #[arg(long, value_name = "MODE", default_value = "layer")]
    split_mode: SplitMode,
    /// Put the experts or the layers with a matching tensor on a device; the earlier wins (also -ot)
    #[arg(long, value_name = "PATTERN=DEVICE[,…]", value_parser = overrides)]
    override_tensor: Vec<List<Override>>,
    /// Keep all experts off the GPUs (also -cmoe)
    #[arg(long)]
    cpu_moe: bool,
    /// Keep the experts of the first N layers off the GPUs (also -ncmoe)
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    n_cpu_moe: usize,
    /// In prefill, upload an expert that has so many tokens [default: from the measured speeds]
    #[arg(long, value_name = "N", value_parser = from_one_to(u32::MAX.into()))]
    upload_tokens: Option<usize>,
    /// Launch each kernel by itself, and replay no graphs
    #[arg(long)]
    no_gpu_graphs: bool,
    /// How the GPUs and the CPU signal each other within a token
    #[arg(long, value_name = "HOW", default_value = "auto")]
    gpu_hand_off: HandOff,
}

impl GpuFlags {
    pub fn settings(&self) -> GpuSettings {
        fn items<T: Clone>(list: &Option<List<T>>) -> Vec<T> {
            list.clone().map_or(Vec::new(), |list| list.0)
        }
        GpuSettings {
            cards: self.device.clone().map(|list| list.0),
            vram_bytes: items(&self.vram),
            expert_vram_bytes: items(&self.expert_vram),
            margin_bytes: items(&self.fit_target),
            layers: self.gpu_layers,
            shares: items(&self.tensor_split),
            main: self.main_gpu,
            single: self.split_mode == SplitMode::None,
            overrides: self.override_tensor.iter().flat_map(|rules| rules.0.clone()).collect(),
            cpu_expert_layers: if self.cpu_moe { usize::MAX } else { self.n_cpu_moe },
            upload_tokens: self.upload_tokens,
            no_graphs: self.no_gpu_graphs,
            hand_off: self.gpu_hand_off,
        }
    }
}
