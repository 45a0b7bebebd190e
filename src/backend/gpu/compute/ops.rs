//! Launches operations on a card: each turns its handles into addresses.

use super::Gpu;
use super::fusion::{Epilogue, Fused, Route};
use super::kernels::{
    self, AddArguments, ElementwiseArguments, FusedAdd, LAYER_NORM, LayerNormArguments, NormArguments,
    Product, RouteArguments,
};
use super::matmul::{Fusions, Input, Network};
use crate::backend::ops::{Add, FeedForward, Project, RmsNorm};
use crate::backend::{Binary, Columns, DeviceChoice, Matrix, MatrixShape, Norm, Op, RoutingRule, Rows};

impl Gpu {
    /// Launches `op`, or holds it back if the next operation might be fused with it.
    pub(super) fn submit(&mut self, op: &Op) {
        if !self.held.as_mut().is_some_and(|held| held.absorb(op)) {
            self.launch_held();
            self.held = Some(Fused::new(*op));
        }
        if self.held.as_ref().is_some_and(|held| !held.is_open()) {
            self.launch_held();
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
            self.queue().route(arguments, scores.count);
        }
    }

    pub(super) fn launch_held(&mut self) {
        let Some(Fused { norm, op, epilogue }) = self.held.take() else { return };
        let mut fusions = Fusions { norm: norm.map(|norm| self.norm_arguments(&norm)), ..Fusions::default() };
        match epilogue {
            Some(Epilogue::Add(Add { sums, scale, .. })) => {
                fusions.add = FusedAdd { sums: self.rows(sums), scale, unused: 0 };
            }
            Some(Epilogue::Route(route)) => fusions.route = self.route_arguments(&route),
            None => {}
        }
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
            Op::Add(op) => self.launch_add(&op, fusions.add),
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
            Op::Project(op) => self.launch_project(&op, &fusions),
            Op::ProjectHeads { input, matrix, heads, output } => {
                self.launch_project_heads(input, matrix, heads, output)
            }
            Op::FeedForward(op) => self.launch_feed_forward(&op, fusions.add),
            Op::Rope(_)
            | Op::TopLogits(_)
            | Op::Sequence(_)
            | Op::Sinkhorn { .. }
            | Op::GatherStreams { .. }
            | Op::ScatterStreams { .. } => unreachable!("it has launches of its own, and is never held back"),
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

    fn launch_project(&mut self, op: &Project, fusions: &Fusions) {
        let projections = op.projections();
        let products = &mut [Product::default(); kernels::MAX_PRODUCTS][..projections.len()];
        for (product, projection) in products.iter_mut().zip(projections) {
            let matrix = kernels::Matrix::new(projection.matrix.shape, self.weights[projection.matrix.id]);
            let bias = projection.bias.map_or(0, |bias| self.vector_address(bias));
            *product = Product {
                bias,
                scale: projection.scale,
                ..Product::new(matrix, self.rows(projection.output))
            };
        }
        let shapes = projections.iter().map(|projection| projection.matrix.shape);
        let input = Input::new(self.rows(op.input), op.input.count, shapes);
        let matmul = self.matmul;
        matmul.project(self.queue(), input, products, 1, fusions);
    }

    fn launch_project_heads(
        &mut self,
        input: Rows,
        Matrix { id, shape }: Matrix,
        heads: usize,
        output: Rows,
    ) {
        let head_shape = MatrixShape { rows: shape.rows / heads, ..shape };
        let matrix = kernels::Matrix::new(head_shape, self.weights[id]);
        let product = Product { stride: output.width as u32, ..Product::new(matrix, self.rows(output)) };
        let input = Input::new(self.rows(input), input.count, [shape].into_iter());
        let matmul = self.matmul;
        matmul.project(self.queue(), input, &[product], heads, &Fusions::default());
    }

    fn launch_feed_forward(&mut self, op: &FeedForward, fused_add: FusedAdd) {
        let shapes = op.matrices.map(|matrix| matrix.shape);
        let offsets = op.matrices.map(|matrix| self.weights[matrix.id]);
        let mut network = Network::new(shapes, offsets, self.rows(op.input), op.input.count);
        network.activation = op.activation;
        let output = self.rows(op.output);
        let matmul = self.matmul;
        matmul.feed_forward(self.queue(), &network, output, fused_add);
    }
}
