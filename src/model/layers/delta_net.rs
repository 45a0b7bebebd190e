//! The gated delta net: linear attention whose state has a fixed size, and decays by head.

use super::{Graph, Layer, Recurrence, Step};
use crate::backend::{Binary, Buffer, DeltaShape, Emit, Norm, Op, Projection, Rows};
use crate::error::Result;
use crate::model::{Caches, Loader};

pub struct GatedDeltaNet {
    /// The projections of the queries, keys, values and output gates, and those of the betas and alphas.
    sources: [Source; 2],
    gates: Rows,
    recurrence: Recurrence,
    norm: Norm,
    /// How the gates act on the output.
    gating: Binary,
    output: Projection,
}

/// What fills two of the layer's sets of rows.
#[derive(Clone, Copy)]
enum Source {
    Separate([Projection; 2]),
    /// One matrix has the rows of both, with all that belongs to a key head together, as Qwen3-Next does.
    ByKeyHead(Projection),
}

impl Source {
    /// Loads the matrix `fused` if the block has it, and otherwise one matrix for each of `parts`.
    fn load(
        loader: &mut Loader,
        block: usize,
        fused: (&str, Buffer),
        parts: [(&str, Rows); 2],
    ) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let (fused, buffer) = fused;
        if loader.has(&format!("{}.weight", name(fused))) {
            let rows = parts.iter().map(|(_, rows)| rows.width).sum();
            return loader.projection(&name(fused), loader.width, rows, buffer).map(Self::ByKeyHead);
        }
        let [first, second] =
            parts.map(|(part, rows)| loader.projection_onto(&name(part), loader.width, rows));
        Ok(Self::Separate([first?, second?]))
    }

    fn projections(&self) -> &[Projection] {
        match self {
            Self::Separate(pair) => pair,
            Self::ByKeyHead(fused) => std::slice::from_ref(fused),
        }
    }
}

impl GatedDeltaNet {
    pub fn read_shape(loader: &Loader) -> Result<DeltaShape> {
        Recurrence::read_shape(loader)
    }

    pub fn load(loader: &mut Loader, block: usize, shape: DeltaShape, gating: Binary) -> Result<Self> {
        let name = |part: &str| format!("blk.{block}.{part}");
        let heads = shape.value_heads;
        let inner = heads * shape.value_width;
        let conv_weights = loader.floats(&name("ssm_conv1d.weight"), &[shape.taps, shape.channels()])?;
        let mut recurrence = Recurrence::new(loader, shape, &conv_weights, heads)?;
        // The converter has already turned `A_log` into `-exp(A_log)`.
        let a = loader.vector(&name("ssm_a"), &[heads])?;
        let dt_bias = loader.vector(&name("ssm_dt.bias"), &[heads])?;
        recurrence.decay_weights = Some([a, dt_bias]);

        // A fused projection is taken apart at once, so it can borrow a buffer that is written only later.
        let gates = loader.scratch(Buffer::Gate, inner);
        // The queries and keys of `ssm_in` pass through the gates' buffer too.
        loader.scratch::<f32>(Buffer::Gate, shape.key_heads * shape.key_width);
        let wide = [("attn_qkv", recurrence.inputs), ("attn_gate", gates)];
        let narrow = [("ssm_beta", recurrence.betas), ("ssm_alpha", recurrence.alphas)];
        let sources = [
            Source::load(loader, block, ("ssm_in", Buffer::Convolved), wide)?,
            Source::load(loader, block, ("ssm_ba", Buffer::DecayLowRank), narrow)?,
        ];
        // A converter that splits `ssm_ba` also reorders the value heads, so that they take the key heads in turn.
        // Ollama notes whether it has.
        let is_fused = matches!(sources[1], Source::ByKeyHead(_));
        recurrence.is_grouped = !loader.keys.optional("ssm.v_head_reordered")?.unwrap_or(!is_fused);
        Ok(Self {
            sources,
            gates,
            recurrence,
            norm: loader.norm(&name("ssm_norm"), shape.value_width)?,
            gating,
            output: loader.output_projection(&name("ssm_out"), inner)?,
        })
    }

    /// Fills the recurrence's inputs and the gates.
    fn record_projections(&self, graph: &mut Graph, input: Rows) {
        let tokens = input.count;
        let mut projections = [self.output; 4];
        let mut count = 0;
        for projection in self.sources.iter().flat_map(Source::projections) {
            projections[count] = projection.take(tokens);
            count += 1;
        }
        graph.project(input, &projections[..count]);

        let Recurrence { shape, inputs, betas, alphas, .. } = self.recurrence;
        // Copies each key head's next columns of a fused projection, which start at `start`, to rows of their own.
        let extract = |graph: &mut Graph, fused: Rows, start: &mut usize, to: Rows| {
            let [from, to] = [fused, to].map(|rows| rows.take(tokens).split(rows.width / shape.key_heads));
            graph.copy(from.columns(*start..*start + to.width), to.whole());
            *start += to.width;
        };
        if let Source::ByKeyHead(Projection { output: fused, .. }) = self.sources[0] {
            let keys = shape.key_heads * shape.key_width;
            let mut start = 0;
            for columns in [0..keys, keys..2 * keys, 2 * keys..inputs.width] {
                let part = Rows::new(Buffer::Gate, tokens, columns.len());
                extract(graph, fused, &mut start, part);
                graph.copy(part.whole(), inputs.take(tokens).columns(columns));
            }
            extract(graph, fused, &mut start, self.gates);
        }
        if let Source::ByKeyHead(Projection { output: fused, .. }) = self.sources[1] {
            let mut start = 0;
            for part in [betas, alphas] {
                extract(graph, fused, &mut start, part);
            }
        }
    }
}

impl Layer for GatedDeltaNet {
    fn record(&self, graph: &mut Graph, step: Step) {
        let tokens = step.input.count;
        let outputs = step.output.count;
        self.record_projections(graph, step.input);
        let context = self.recurrence.record(graph, step.caches, tokens).last(outputs);
        let gates = self.gates.take(tokens).last(outputs);
        graph.rms_norm(context, self.norm, context);
        graph.binary(self.gating, gates.whole(), context.whole());
        graph.project(context, &[Projection { output: step.output, ..self.output }]);
    }

    fn roll_back(&self, caches: &Caches) -> Option<Op> {
        Some(self.recurrence.roll_back(caches))
    }
}
