//! The experts of many tokens, whose rows are grouped by expert.

use std::ops::Range;

use super::{ExpertCall, Offsets};
use crate::backend::gpu::compute::kernels::*;
use crate::backend::gpu::compute::{FEW_TOKENS, Gpu, Loaded};
use crate::backend::{Group, Routing, Rows, Site};
use crate::error::Result;

impl Gpu {
    /// Starts the work of `card`, which is this one, on the experts that it holds. Its input must be there.
    pub fn begin_experts(&mut self, call: &ExpertCall, routing: &Routing, card: usize) -> Result<()> {
        let few = call.input.count <= FEW_TOKENS;
        let all = routing.choices();
        let choices = self.rows(call.choices);
        let input_rows = self.address(self.experts.offsets.input_rows);
        let network = self.network(call);
        let matmul = self.matmul;
        let Loaded { queue, inbox, .. } = self.loaded();
        inbox.post(queue.stream()?, choices, all.len(), |cells: &mut [Choice]| {
            for (cell, choice) in cells.iter_mut().zip(all) {
                let row = if routing.site_of(choice).card() == Some(card) { choice.row } else { ELSEWHERE };
                *cell = Choice { index: if few { choice.expert } else { row }, weight: choice.weight };
            }
            Ok(())
        })?;
        if few {
            self.run_chosen(call, routing.choices_of(0).len());
            return self.flush();
        }
        inbox.post(queue.stream()?, input_rows, all.len(), |cells| {
            cells.copy_from_slice(routing.tokens());
            Ok(())
        })?;
        matmul.prepare(queue, network.input);
        let slots = self.experts.offsets.slots;
        let held = routing.groups().iter().filter_map(|group| match group.site {
            Site::Resident { card: holder, slot } if holder == card => Some((slots + slot, group)),
            _ => None,
        });
        self.run_groups(call, held)
    }

    /// Multiplies experts, each given by its offset in the slab, with their rows of the routing.
    pub(super) fn run_groups<'a>(
        &mut self,
        call: &ExpertCall,
        groups: impl Iterator<Item = (u64, &'a Group)> + Clone,
    ) -> Result<()> {
        let tasks = groups.flat_map(|(offset, group)| {
            let Range { start, end } = group.rows;
            let task = move |first: usize| Task {
                offset,
                first_row: first as u32,
                count: TILE_TOKENS.min(end - first) as u16,
                expert: group.expert as u16,
            };
            (start..end).step_by(TILE_TOKENS).map(task)
        });
        let count = tasks.clone().count();
        let Offsets { input_rows, tasks: list, outputs, .. } = self.experts.offsets;
        let [input_rows, list, outputs] = [input_rows, list, outputs].map(|offset| self.address(offset));
        let network = self.network(call);
        let matmul = self.matmul;
        let Loaded { queue, inbox, .. } = self.loaded();
        if count > 0 {
            inbox.post(queue.stream()?, list, count, |cells: &mut [Task]| {
                cells.iter_mut().zip(tasks).for_each(|(cell, task)| *cell = task);
                Ok(())
            })?;
            matmul.run_tasks(
                queue,
                &network,
                (Tasks { list, ..Default::default() }, count),
                input_rows,
                outputs,
            );
        }
        Ok(())
    }

    /// After all of a layer's experts, leaves the card's weighted sum in the call's output.
    pub fn finish_experts(&mut self, call: &ExpertCall, routing: &Routing) {
        let Rows { count, width, .. } = call.output;
        if count > FEW_TOKENS {
            let arguments = CombineArguments {
                choices: self.rows(call.choices),
                rows: self.address(self.experts.offsets.outputs),
                output: self.rows(call.output),
                width: width as u32,
                per_token: routing.choices_of(0).len() as u32,
            };
            self.loaded().queue.launch(COMBINE, [count, width.div_ceil(COMBINE.threads), 1], 0, &arguments);
        }
    }
}
