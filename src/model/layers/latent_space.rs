//! Latent MoE: the routed experts work in a narrower space than the residual stream. The router and the shared expert
//! keep the full width.

use super::{DenseFfn, FfnConfig, Graph, Layer, Step};
use crate::backend::{Buffer, Emit, Norm, Projection, Rows};
use crate::error::{Result, fail};
use crate::model::Loader;

pub struct LatentSpace {
    down: Projection,
    /// The sum of the experts' outputs, and any norm of it.
    sums: Rows,
    norm: Option<Norm>,
    up: Projection,
    /// The shared expert, with room for its output.
    shared: Option<(DenseFfn, Rows)>,
}

impl LatentSpace {
    /// Returns `None` if the block's experts have the width of the stream.
    pub fn load(loader: &mut Loader, block: usize, config: FfnConfig) -> Result<Option<Self>> {
        // The tensors say the same as these keys.
        for key in ["moe_latent_size", "expert_latent_length"] {
            loader.keys.optional::<usize>(key)?;
        }
        // Nemotron has the first name, and Kimi the second.
        let prefixes = ["latent", "routed"].map(|word| format!("blk.{block}.ffn_{word}"));
        let Some(prefix) = prefixes.iter().find(|prefix| loader.has(&format!("{prefix}_down.weight"))) else {
            return Ok(None);
        };
        let [down, up, norm] = ["down", "up", "norm"].map(|part| format!("{prefix}_{part}"));
        let width = loader.width;
        let latent_width = loader.rows_of(&down, width)?;
        if latent_width > width {
            fail!(
                Model,
                "{down} has {latent_width} rows, but the model is only {width} wide; convert it again"
            );
        }
        let input = loader.scratch_everywhere(Buffer::LatentInput, latent_width);
        let has_norm = loader.has(&format!("{norm}.weight"));
        let shared = DenseFfn::load_shared(loader, block, config)?;
        Ok(Some(Self {
            down: loader.projection_onto(&down, width, input)?,
            sums: loader.scratch_everywhere(Buffer::LatentOutput, latent_width),
            norm: has_norm.then(|| loader.norm(&norm, latent_width)).transpose()?,
            up: loader.output_projection(&up, latent_width)?,
            shared: shared.map(|shared| (shared, loader.scratch(Buffer::Context, width))),
        }))
    }

    pub fn width(&self) -> usize {
        self.sums.width
    }

    /// Records the whole layer. `apply_experts` gets the experts' input and output.
    pub fn record(&self, graph: &mut Graph, step: Step, apply_experts: impl FnOnce(&mut Graph, Rows, Rows)) {
        let tokens = step.input.count;
        let down = self.down.take(tokens);
        let sums = self.sums.take(tokens);
        graph.project(step.input, &[down]);
        apply_experts(graph, down.output, sums);
        if let Some(norm) = self.norm {
            graph.rms_norm(sums, norm, sums);
        }
        graph.project(sums, &[Projection { output: step.output, ..self.up }]);
        if let Some((shared, room)) = &self.shared {
            let output = room.take(tokens);
            shared.record(graph, Step { output, ..step });
            graph.add_scaled(step.output, output, 1.0);
        }
    }
}
