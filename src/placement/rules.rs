//! Where the user allows each stage and each layer's experts to go: by tensor overrides, by a limit on the layers
//! on GPUs, and by keeping experts on the CPU.

use super::cards::Cards;
use crate::backend::Device;
use crate::error::{GpuCause, Result, notice};
use crate::gguf::Gguf;
use crate::model::Stage;
use crate::residency::ExpertTable;
use crate::settings::{Override, Settings};

/// An override that matches any of these applies to the whole expert, whichever of them the file has.
const EXPERT_MATRICES: [&str; 4] = ["gate", "up", "down", "gate_up"];

pub struct Rules {
    /// By stage: where it must go, or `None` if the plan chooses.
    pub stages: Vec<Option<Device>>,
    /// By routed layer: a bit for each card that may hold its experts.
    pub expert_cards: Vec<u32>,
}

impl Rules {
    pub fn new(
        Settings { gpus: settings, speculation, .. }: &Settings,
        cards: &Cards,
        gguf: &Gguf,
        table: &ExpertTable,
        stages: &[Stage],
    ) -> Result<Self> {
        let mut targets = Vec::new();
        for Override { text, card: name, .. } in &settings.overrides {
            let card = cards.budgets.iter().position(|card| Some(card.id) == *name);
            if let Some(name) = name
                && card.is_none()
            {
                let device = name.to_string();
                return Err(GpuCause::OverrideOnUnusedCard { rule: text.clone(), device }.into());
            }
            targets.push(card.map_or(Device::Cpu, Device::Gpu));
        }
        let is_match =
            |rule: &Override, names: &[String]| names.iter().any(|name| rule.pattern.is_match(name));
        let target_of = |names: &[String]| {
            settings.overrides.iter().position(|rule| is_match(rule, names)).map(|rule| targets[rule])
        };
        let names_of =
            |block: usize| EXPERT_MATRICES.map(|matrix| format!("blk.{block}.ffn_{matrix}_exps.weight"));
        for rule in &settings.overrides {
            let matches_experts = table.layers.iter().any(|layer| is_match(rule, &names_of(layer.block)));
            if !matches_experts && !gguf.tensors().iter().any(|tensor| rule.pattern.is_match(&tensor.name)) {
                notice(GpuCause::OverrideMatchesNothing { rule: rule.text.clone() });
            }
        }

        // As in llama.cpp, the head is the first layer to go on a GPU, and then the last blocks.
        let blocks = stages
            .iter()
            .filter(|stage| !stage.is_draft)
            .filter_map(|stage| stage.block)
            .max()
            .map_or(0, |last| last + 1);
        let first_on_gpu = (blocks + 1).saturating_sub(settings.layers.unwrap_or(usize::MAX));
        let stage_rule = |stage: &Stage| {
            let layers = speculation.head.filter(|_| stage.is_draft).and_then(|head| head.gpu_layers);
            let asked = layers.map(|layers| layers > 0);
            // The MTP block is numbered after the last block, so by default it goes where the head goes.
            let may_use_gpu = asked.unwrap_or(stage.block.unwrap_or(blocks) >= first_on_gpu);
            target_of(&stage.matrices).or((!may_use_gpu).then_some(Device::Cpu))
        };
        let expert_rule = |block: usize| match target_of(&names_of(block)) {
            Some(Device::Gpu(card)) => 1 << card,
            None if block >= blocks && speculation.head.is_some_and(|head| head.has_cpu_experts) => 0,
            None if block >= settings.cpu_expert_layers => u32::MAX,
            _ => 0,
        };
        Ok(Self {
            stages: stages.iter().map(stage_rule).collect(),
            expert_cards: table.layers.iter().map(|layer| expert_rule(layer.block)).collect(),
        })
    }
}
