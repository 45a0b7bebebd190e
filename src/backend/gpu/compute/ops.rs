//! Launches operations on a card: each turns its handles into addresses.

use super::Gpu;
use super::fusion::{Epilogue, Fused, Route, Work};
use super::kernels::{
    self, AddArguments, ElementwiseArguments, FusedAdd, InputPrologue, LAYER_NORM, LayerNormArguments,
    NormArguments, Product, ROUTE, ReceiveArguments, RouteArguments,
};
use super::matmul::{NetworkCall, ProjectCall, Weights};
use crate::backend::ops::{Add, FeedForward, Project, RmsNorm};
use crate::backend::{
    Activation, Binary, Columns, DeviceChoice, Gated, Matrix, MatrixShape, Norm, Op, RoutingRule, Rows,
};

impl Gpu {
    /// Launches the first of `ops`, or holds it back if the next operation might be fused with it. Returns how many
    /// operations it has dealt with.
    pub(super) fn launch_or_hold(&mut self, ops: &[Op]) -> usize {
        let (fused, count) = Fused::gated_projection(ops).unwrap_or((Fused::new(Work::Op(ops[0])), 1));
        if count > 1 || !self.held.as_mut().is_some_and(|held| held.absorb(&ops[0])) {
            self.hold(fused);
        }
        if self.held.as_ref().is_some_and(|held| !held.is_open()) {
            self.launch_held();
        }
        count
    }

    pub(super) fn hold(&mut self, fused: Fused) {
        self.launch_held();
        if !self.is_replaying() {
            self.held = Some(fused);
        }
    }

    /// Chooses each token's experts by the router's `scores`. With `hashed` experts, the scores only weigh those.
    pub fn route(
        &mut self,
        scores: Rows,
        rule: RoutingRule,
        hashed: Option<Rows<u32>>,
        choices: Rows<DeviceChoice>,
    ) {
        let route = Route { scores, rule, hashed, choices };
        if self.held.as_mut().is_some_and(|held| held.absorb_route(&route)) {
            self.launch_held();
        } else {
            let arguments = self.route_arguments(&route);
            self.queue().launch(ROUTE, [scores.count, 1, 1], 0, &arguments);
        }
    }

    pub(super) fn launch_held(&mut self) {
        let Some(fused) = self.held.take() else { return };
        let fused_add = match fused.epilogue {
            Some(Epilogue::Add(Add { sums, scale, .. })) => {
                FusedAdd { sums: self.rows(sums), scale, unused: 0 }
            }
            _ => FusedAdd::default(),
        };
        let matmul = self.matmul;
        match fused.work {
            Work::Op(Op::Project(op)) => self.launch_project(&op, &fused, fused_add),
            Work::Op(op) => self.launch_op(op, fused_add),
            Work::Experts(call, _) => matmul.network(self.queue(), &NetworkCall { fused_add, ..call }),
            Work::AddReceived(call, _) => self.queue().receive(&ReceiveArguments { fused_add, ..call }),
        }
    }

    fn launch_op(&mut self, op: Op, fused_add: FusedAdd) {
        match op {
            Op::RmsNorm(op) => {
                let arguments = self.norm_arguments(&op);
                self.queue().rms_norm(arguments, op.output.length() / op.norm.weights.length);
            }
            Op::LayerNorm { rows, norm, bias } => {
                let arguments = LayerNormArguments {
                    values: self.rows(rows),
                    norm: self.norm(norm),
                    biases: self.vector_address(bias),
                };
                self.queue().launch(LAYER_NORM, [rows.count, 1, 1], 0, &arguments);
            }
            Op::Add(op) => self.launch_add(&op, fused_add),
            Op::Binary { function, from, to } => {
                let arguments = ElementwiseArguments {
                    from: self.columns(from),
                    from_stride: from.rows.width as u32,
                    from_step: (from.width > 1).into(),
                    function: function as u32,
                    ..self.elementwise_onto(to)
                };
                self.queue().binary(&arguments);
            }
            Op::Unary { function, rows } => {
                let (function, constant) = kernels::elementwise_function(function);
                let arguments = ElementwiseArguments {
                    from_step: 1,
                    function,
                    constant,
                    ..self.elementwise_onto(rows.whole())
                };
                self.queue().binary(&arguments);
            }
            Op::MultiplyByVector { rows, weights } => {
                let arguments = ElementwiseArguments {
                    from: self.vector_address(weights),
                    from_step: 1,
                    function: Binary::Multiply as u32,
                    ..self.elementwise_onto(rows.whole())
                };
                self.queue().binary(&arguments);
            }
            Op::ProjectHeads { input, matrix, heads, output } => {
                self.launch_project_heads(input, matrix, heads, output)
            }
            Op::FeedForward(op) => self.launch_feed_forward(&op, fused_add),
            Op::Project(_)
            | Op::Rope(_)
            | Op::TopLogits(_)
            | Op::Sequence(_)
            | Op::Sinkhorn { .. }
            | Op::WeighStreams { .. }
            | Op::GatherStreams { .. }
            | Op::ScatterStreams { .. } => unreachable!("it is launched elsewhere"),
        }
    }

    pub(super) fn norm(&self, Norm { weights, epsilon }: Norm) -> kernels::Norm {
        kernels::Norm { weights: self.vector_address(weights), epsilon, length: weights.length as u32 }
    }

    fn norm_arguments(&self, &RmsNorm { input, norm, output }: &RmsNorm) -> NormArguments {
        NormArguments { input: self.rows(input), output: self.rows(output), norm: self.norm(norm) }
    }

    fn route_arguments(&self, &Route { scores, rule, hashed, choices }: &Route) -> RouteArguments {
        let rule = rule.map(|vector| self.vector_address(vector));
        RouteArguments {
            hashed: hashed.map_or(0, |hashed| self.rows(hashed)),
            ..RouteArguments::new(self.rows(scores), scores.width, rule, self.rows(choices))
        }
    }

    /// The address of the first value.
    pub(super) fn columns(&self, columns: Columns) -> u64 {
        self.rows(columns.rows) + (columns.start * size_of::<f32>()) as u64
    }

    fn elementwise_onto(&self, to: Columns) -> ElementwiseArguments {
        ElementwiseArguments {
            to: self.columns(to),
            to_stride: to.rows.width as u32,
            rows: to.rows.count as u32,
            width: to.width as u32,
            ..Default::default()
        }
    }

    fn launch_add(&mut self, &Add { sums, values, scale }: &Add, fused_add: FusedAdd) {
        let arguments = AddArguments {
            sums: self.rows(sums),
            values: self.rows(values),
            fused_add,
            length: sums.length() as u64,
            scale,
            parts: (values.count / sums.count) as u32,
        };
        self.queue().add(arguments);
    }

    fn launch_project(&mut self, op: &Project, fused: &Fused, fused_add: FusedAdd) {
        let projections = op.projections();
        let products = &mut [Product::default(); kernels::MAX_PRODUCTS][..projections.len()];
        for (product, projection) in products.iter_mut().zip(projections) {
            let matrix =
                kernels::Matrix::new(projection.matrix.shape, self.matrix_offset(projection.matrix.id));
            let bias = projection.bias.map_or(0, |bias| self.vector_address(bias));
            *product = Product {
                bias,
                scale: projection.scale,
                ..Product::new(matrix, self.rows(projection.output))
            };
        }
        let shapes = projections.iter().map(|projection| projection.matrix.shape);
        let mut prologue = InputPrologue::new(self.rows(op.input), shapes);
        if let Some(norm) = fused.norm {
            prologue.result = prologue.input;
            prologue.input = self.rows(norm.input);
            prologue.norm = self.norm(norm.norm);
        }
        if let Some(gate) = fused.gate {
            prologue.result = if prologue.needs_floats == 0 { 0 } else { prologue.input };
            prologue.gates = self.columns(gate.values);
            prologue.gate_width = gate.values.width as u32;
            prologue.gate_stride = gate.values.rows.width as u32;
            prologue.gate_is_silu = gate.is_silu.into();
        }
        let route = match &fused.epilogue {
            Some(Epilogue::Route(route)) => self.route_arguments(route),
            _ => RouteArguments::default(),
        };
        let matmul = self.matmul;
        matmul.project(
            self.queue(),
            ProjectCall { prologue, tokens: op.input.count, heads: 1, products, fused_add, route },
        );
    }

    fn launch_project_heads(
        &mut self,
        input: Rows,
        Matrix { id, shape }: Matrix,
        heads: usize,
        output: Rows,
    ) {
        let head_shape = MatrixShape { rows: shape.rows / heads, ..shape };
        let matrix = kernels::Matrix::new(head_shape, self.matrix_offset(id));
        let product = Product { stride: output.width as u32, ..Product::new(matrix, self.rows(output)) };
        let call = ProjectCall {
            prologue: InputPrologue::new(self.rows(input), [shape]),
            tokens: input.count / heads,
            heads,
            products: &[product],
            ..Default::default()
        };
        let matmul = self.matmul;
        matmul.project(self.queue(), call);
    }

    pub(super) fn dense_weights(&self, matrices: Gated<Matrix>, activation: Activation) -> Weights {
        let offsets = matrices.map(|matrix| self.matrix_offset(matrix.id));
        Weights { shapes: matrices.map(|matrix| matrix.shape), offsets, activation }
    }

    fn launch_feed_forward(&mut self, op: &FeedForward, fused_add: FusedAdd) {
        let call = NetworkCall {
            input: self.rows(op.input),
            tokens: op.input.count,
            dense: Some(self.dense_weights(op.matrices, op.activation)),
            dense_biases: op.biases.map(|bias| bias.map_or(0, |bias| self.vector_address(bias))),
            output: self.rows(op.output),
            fused_add,
            ..Default::default()
        };
        let matmul = self.matmul;
        matmul.network(self.queue(), &call);
    }
}
