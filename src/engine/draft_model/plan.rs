//! The plan of a model with a draft model. The draft model is planned first, with all of its experts, since it must
//! be fast to be of use. The model is then planned with that price added to each of its own.

use crate::engine::Source;
use crate::error::Result;
use crate::ledger::SharedLedger;
use crate::placement::{CONTEXT_STEP, DEFAULT_SMALLEST_CONTEXT, Plan, Resources, USUAL_CONTEXT, quietly};
use crate::settings::{GpuSettings, ProfilePath, Serving, Settings, Speculation};

/// It catches up on a prompt in batches of this size, which keeps its scratch small and other requests waiting little.
const BATCH: usize = 256;
/// Unless the settings give its number of layers on GPUs, it may take each card's budget divided by this.
const CARD_DIVISOR: u64 = 2;

/// The settings of the draft model, given those of the model.
pub fn draft_settings(settings: &Settings, context: usize) -> Settings {
    let own = settings.speculation.model.expect("the settings have a draft model");
    let gpus = GpuSettings {
        layers: own.gpu_layers,
        cpu_expert_layers: if own.has_cpu_experts { usize::MAX } else { 0 },
        overrides: Vec::new(),
        ..settings.gpus.clone()
    };
    let serving = Serving {
        sequences: settings.serving.map_or(1, |serving| serving.sequences),
        cache_bytes: Some(0),
        own_bytes: |_| 0,
        own_bytes_per_sequence: 0,
        own_bytes_per_vocabulary_token: 0,
    };
    Settings {
        rope: settings.rope,
        tier: settings.tier,
        lock: settings.lock,
        io: settings.io,
        profile: ProfilePath::Nowhere,
        gpus,
        context: Some(context),
        cache_types: own.cache_types,
        largest_batch: Some(BATCH),
        long_batch: Some(0),
        serving: Some(serving),
        speculation: Speculation { model: Some(own), ..Speculation::default() },
        instruction_set: settings.instruction_set.clone(),
        ..Settings::default()
    }
}

/// What the draft model may use of the model's resources.
fn draft_resources(resources: &Resources, gpu_layers: Option<usize>) -> Resources {
    let mut own = resources.clone();
    // The model's account has its bytes, and the model's plan has those of the GPU driver.
    own.ledger = SharedLedger::default();
    own.cards.driver_bytes = 0;
    own.budget_bytes = resources.allocatable_bytes;
    own.is_stored_in_memory = false;
    if gpu_layers == Some(0) {
        own.cards.budgets.clear();
    }
    for card in &mut own.cards.budgets {
        card.expert_cap_bytes = u64::MAX;
        if gpu_layers.is_none() {
            card.budget_bytes /= CARD_DIVISOR;
        }
    }
    own
}

impl Source {
    pub(in crate::engine) fn plan_with_draft_model(
        &self,
        draft: &Self,
        settings: &Settings,
        resources: &Resources,
    ) -> Result<Plan> {
        let plan = |settings: &Settings, draft_context: usize| {
            let own = draft_settings(settings, draft_context);
            let draft_plan = quietly(|| draft.plan_for(&own, &draft_resources(resources, own.gpus.layers)))?;
            self.plan_beside(Some(draft_plan), settings, resources)
        };
        let context = match settings.context {
            Some(0) => self.trained_context()?,
            Some(context) => context,
            None => {
                let floor = match settings.smallest_context {
                    Some(usize::MAX) => USUAL_CONTEXT,
                    floor => floor.unwrap_or(DEFAULT_SMALLEST_CONTEXT),
                };
                let context_beside =
                    |context| quietly(|| plan(settings, context)).ok().map(|plan| plan.layout.context);
                shared_context(floor.min(self.trained_context()?), context_beside)
            }
        };
        plan(&Settings { context: Some(context), ..settings.clone() }, context)
    }
}

/// A context from `floor` up that both models can have. `context_beside` gives the one that the model would choose
/// beside a draft model with the given context, if it fits at all.
fn shared_context(floor: usize, context_beside: impl Fn(usize) -> Option<usize>) -> usize {
    let mut context = context_beside(floor).unwrap_or(floor);
    while context > floor {
        let left = context_beside(context).unwrap_or(0);
        if left >= context {
            break;
        }
        context = left.max(context / 2 / CONTEXT_STEP * CONTEXT_STEP).max(floor);
    }
    context
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_models_share_the_room_for_a_context() {
        // A position of the draft model takes `quarters` quarters of one of the model, which alone could have 65,536.
        let context =
            |quarters: usize| shared_context(4096, |draft| 65_536usize.checked_sub(draft * quarters / 4));
        assert_eq!([0, 1, 4, 100].map(context), [65_536, 49_408, 30_720, 4096]);
    }
}
