//! The part of `plan` that says how fast it would run, and what would make it faster.

use serde_json::{Value, json};

use crate::cli::{remedy, terminal};
use crate::engine::Source;
use crate::engine::estimate::{
    Disk, Estimate, Estimator, Gauge, Limit, PROMPT_TOKENS, Resource, Routing, Speed, Speeds, Upgrade,
};
use crate::error::Result;
use crate::os::Machine;
use crate::placement::Plan;
use crate::settings::Settings;
use crate::size::Size;

#[derive(clap::Args)]
pub struct EstimateFlags {
    /// Measure the machine's speeds again, and do not take them from the cache folder
    #[arg(long, overrides_with = "no_estimate")]
    measure: bool,
    /// Measure nothing, and estimate no speeds (also $PREHEAT_NO_ESTIMATE)
    #[arg(long)]
    no_estimate: bool,
}

impl EstimateFlags {
    /// It is `None` if nothing is to be estimated.
    pub fn gauge(&self, machine: &Machine, settings: &Settings) -> Option<Gauge> {
        let is_off_by_variable =
            std::env::var_os("PREHEAT_NO_ESTIMATE").is_some_and(|value| !value.is_empty() && value != "0");
        let is_on = self.measure || !(self.no_estimate || is_off_by_variable);
        is_on.then(|| Gauge::new(machine, settings, self.measure))
    }
}

/// An estimate, with all that it rests on.
pub struct SpeedReport {
    pub estimate: Estimate,
    speeds: Speeds,
    card_names: Vec<String>,
    /// The tokens of the profile that gives the routing, if one does.
    profile_tokens: Option<u64>,
    upgrades: Vec<Upgrade>,
}

/// A model and its plan, whose speed is to be estimated.
pub struct Subject<'a> {
    pub source: &'a Source,
    pub settings: &'a Settings,
    pub plan: &'a Plan,
    pub disk: Disk<'a>,
}

impl SpeedReport {
    /// It is `None` for a model that embeds. A measurement that fails ends all estimates, but does not end the plan.
    pub fn new(gauge: &mut Option<Gauge>, subject: Subject, with_upgrades: bool) -> Option<Self> {
        let Subject { source, settings, plan, disk } = subject;
        source.check_generates().ok()?;
        let routing = match disk {
            Disk::OfModel => Routing::of(source, &settings.profile),
            Disk::Folder(_) => Routing::Unknown,
        };
        let profile_tokens = if let Routing::Profile { tokens, .. } = routing { Some(tokens) } else { None };
        let mut estimator = Estimator { source, disk, routing, gauge: gauge.as_mut()? };
        match estimator.estimate(plan) {
            Ok((estimate, speeds)) => {
                let upgrades =
                    if with_upgrades { estimator.upgrades(settings, plan, &speeds) } else { Vec::new() };
                let card_names = plan.resources.cards.budgets.iter().map(|card| card.device_name()).collect();
                Some(Self { estimate, speeds, card_names, profile_tokens, upgrades })
            }
            Err(error) => {
                tracing::warn!(
                    "no speed is estimated, since a measurement failed: {}",
                    remedy::explain(&error)
                );
                *gauge = None;
                None
            }
        }
    }

    pub fn json(&self) -> Value {
        let Speeds { memory, cpu_kernels, disk, cards } = &self.speeds;
        let kernels = cpu_kernels.iter().map(|(kind, kernel)| {
            json!({
                "type": kind.to_string(),
                "bytes_per_second": kernel.bytes_per_second,
                "products_per_second": kernel.products_per_second,
            })
        });
        let cards = cards.iter().zip(&self.card_names).map(|(card, name)| {
            json!({
                "device": name,
                "measured": card.is_measured,
                "bytes_per_second": card.kernel.bytes_per_second,
                "products_per_second": card.kernel.products_per_second,
                "link_bytes_per_second": card.link,
            })
        });
        let upgrades = self.upgrades.iter().map(|upgrade| {
            let resource = match upgrade.resource {
                Resource::Ram => "ram",
                Resource::Vram => "vram",
                Resource::Disk => "disk",
            };
            json!({ "resource": resource, "bytes": upgrade.bytes, "estimate": estimate_json(&upgrade.estimate) })
        });
        let mut report = estimate_json(&self.estimate);
        report["profile_tokens"] = self.profile_tokens.into();
        report["speeds"] = json!({
            "memory_bytes_per_second": memory,
            "disk_bytes_per_second": disk,
            "cpu": Value::from_iter(kernels),
            "gpus": Value::from_iter(cards),
        });
        report["upgrades"] = Value::from_iter(upgrades);
        report
    }

    pub fn print(&self) -> Result<()> {
        let row = |name: &str, text: String| terminal::line(format_args!("  {name:<16}{text}"));
        let sentence = |speed: Speed| {
            format!("{} tokens a second, limited by {}", range(speed), limit_name(speed.limit))
        };
        let Estimate { decode, prefill, hit_rate, vram_hit_rate } = self.estimate;
        terminal::line("Estimated speed, for one request with a short context and no drafts")?;
        row("decode", sentence(decode))?;
        row(&format!("prefill of {PROMPT_TOKENS}"), sentence(prefill))?;
        if self.estimate.depends_on_routing() {
            let in_memory = if vram_hit_rate[1] > 0.0 { "RAM or VRAM" } else { "RAM" };
            let rates = [(hit_rate, in_memory), (vram_hit_rate, "VRAM")].into_iter();
            let rates = rates.filter(|([low, high], _)| *low < 1.0 && *high > 0.0).map(|(rates, place)| {
                let [low, high] = rates.map(terminal::percent);
                format!("{low} to {high} in {place}")
            });
            row("hit rate", format!("{}, {}", Vec::from_iter(rates).join(" and "), self.routing()))?;
        }
        row("based on", self.basis())?;
        for Upgrade { resource, bytes, estimate } in &self.upgrades {
            let step = match resource {
                Resource::Ram => format!("{} of RAM", Size(*bytes)),
                Resource::Vram => match self.card_names.first() {
                    Some(card) => format!("{} of VRAM on {card}", Size(*bytes)),
                    None => format!("an imagined card of {}", Size(*bytes)),
                },
                Resource::Disk => format!("a disk of {}/s", Size(*bytes)),
            };
            let gain =
                |new: Speed, old: Speed| format!("{} ({:.1}x)", range(new), new.expected / old.expected);
            let decode = gain(estimate.decode, decode);
            let prefill = gain(estimate.prefill, prefill);
            row("with", format!("{step}: decode {decode}, prefill {prefill}"))?;
        }
        Ok(())
    }

    /// What is assumed of the routing.
    pub fn routing(&self) -> String {
        match self.profile_tokens {
            Some(tokens) => format!("if routing is as in the profile's {tokens} tokens"),
            None => "if routing is between even and as skewed as Granite's".into(),
        }
    }

    /// The speeds that matter most.
    pub fn basis(&self) -> String {
        let per_second = |bytes: f64| format!("{}/s", Size(bytes as u64));
        let Speeds { memory, cpu_kernels, disk, cards } = &self.speeds;
        let (kind, kernel) = cpu_kernels[0];
        let mut parts = vec![
            format!("memory at {}", per_second(*memory)),
            format!(
                "{kind} at {} and {:.0} GMAC/s",
                per_second(kernel.bytes_per_second),
                kernel.products_per_second / 1e9
            ),
        ];
        parts.extend(disk.map(|speed| format!("the disk at {}", per_second(speed))));
        for (card, name) in cards.iter().zip(&self.card_names) {
            let [speed, link] = [card.kernel.bytes_per_second, card.link].map(per_second);
            let origin = if card.is_measured { "" } else { " (assumed)" };
            parts.push(format!("{name} at {speed} with a link of {link}{origin}"));
        }
        parts.join("; ") + ". If the machine was busy, run again with --measure"
    }
}

/// Adds `estimate` to a plan's JSON, if there is one.
pub fn with_estimate(mut plan: Value, speed: Option<&SpeedReport>) -> Value {
    if let Some(speed) = speed {
        plan["estimate"] = speed.json();
    }
    plan
}

fn estimate_json(Estimate { decode, prefill, hit_rate, vram_hit_rate }: &Estimate) -> Value {
    let limit = |speed: &Speed| match speed.limit {
        Limit::Memory => "memory",
        Limit::Cpu => "cpu",
        Limit::Disk => "disk",
        Limit::Gpu => "gpu",
        Limit::Link => "link",
    };
    json!({
        "decode_per_second": decode.expected,
        "decode_range": [decode.low, decode.high],
        "decode_limit": limit(decode),
        "prefill_per_second": prefill.expected,
        "prefill_range": [prefill.low, prefill.high],
        "prefill_limit": limit(prefill),
        "hit_rate_range": hit_rate,
        "vram_hit_rate_range": vram_hit_rate,
    })
}

pub fn limit_name(limit: Limit) -> &'static str {
    match limit {
        Limit::Memory => "RAM's speed",
        Limit::Cpu => "the CPU",
        Limit::Disk => "the disk",
        Limit::Gpu => "the GPU",
        Limit::Link => "the link",
    }
}

/// Each end has two significant digits, since no more are known.
pub fn range(speed: Speed) -> String {
    let [low, high] = [speed.low, speed.high].map(|value| {
        let exponent = value.log10().floor() - 1.0;
        let unit = 10f64.powf(exponent);
        format!("{:.*}", (-exponent).clamp(0.0, 6.0) as usize, (value / unit).round() * unit)
    });
    format!("{low} to {high}")
}
