//! A routed layer during warmup: it runs the experts that it is told to, and finds any that give NaN.

use std::sync::atomic::Ordering;

use super::{MoeLayer, MoeOp, RouterMode, Runtime, Schedule};
use crate::backend::gpu::ExpertCall;
use crate::backend::{Backend, Buffer, Device, HostAccess, Rows};
use crate::error::{Result, fail};

impl MoeLayer {
    pub(super) fn run_forced(&self, op: &MoeOp, runtime: &mut Runtime) -> Result<()> {
        let Runtime { devices, pager, routings: [routing, _], mode } = runtime;
        let RouterMode::Forced { experts, meter, faults } = mode else {
            unreachable!("the pass is a warmup")
        };
        let experts = experts[self.index];
        let home = self.experts.home;
        let call = self.experts.call(op.input, op.output);

        // The router's choice is not used, but its weights and kernels are warmed too.
        let scores =
            self.router.score(devices.backend(home), op, home.card().and(self.experts.shared_gate(1)));
        if let Device::Gpu(card) = home {
            devices.gpus[card].route(scores, self.router.rule, None, call.choices);
        }
        meter.fetch_add(experts.len() as u64, Ordering::Relaxed);

        // Runs these experts, and says whether the layer's output is finite.
        let mut gives_numbers = |experts: &[u32]| {
            routing.force(experts);
            pager.locate(self.index, routing);
            pager.request(self.index, routing, None)?;
            let call = ExpertCall { choices: Rows::new(Buffer::ExpertChoices, 1, experts.len()), ..call };
            devices.backend(home).write(call.choices, |cells| {
                routing.export(cells);
                Ok(())
            })?;
            Schedule::new(&self.experts, routing, &call).run(devices, pager)?;
            is_finite(devices.backend(home), op.output)
        };
        if gives_numbers(experts)? {
            return Ok(());
        }
        for &expert in experts {
            if !gives_numbers(&[expert])? {
                faults.push(self.grid.id(self.index, expert));
            }
        }
        // The pass goes on without any of these experts, so that later layers are not blamed for them.
        if !gives_numbers(&[])? || !is_finite(devices.backend(home), op.input)? {
            let layer = self.index;
            fail!(Model, "the dense weights up to routed layer {layer} give NaN; download the model again");
        }
        Ok(())
    }
}

fn is_finite(backend: &mut dyn Backend, rows: Rows) -> Result<bool> {
    Ok(backend.read(rows)?.iter().all(|value| value.is_finite()))
}
