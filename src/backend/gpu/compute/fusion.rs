//! Which neighbouring operations become one launch. In decode, the number of launches sets the speed.
//!
//! The rules look only at the operations' handles, so they give the same answer for every replay of a graph.

use super::FEW_TOKENS;
use super::kernels::MAX_SHARED_BYTES;
use super::matmul::Input;
use crate::backend::ops::{Add, Project, RmsNorm};
use crate::backend::{DeviceChoice, Op, RoutingRule, Rows};

/// Chooses each token's experts by the router's `scores`.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub scores: Rows,
    pub rule: RoutingRule,
    /// With hash routing, these are each token's experts, and the scores only weigh them.
    pub hashed: Option<Rows<u32>>,
    pub choices: Rows<DeviceChoice>,
}

/// What a kernel does with its result beside storing it.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    Add(Add),
    Route(Route),
}

/// An operation, with the neighbours that its kernel takes over.
#[derive(Clone, Copy, Debug)]
pub struct Fused {
    /// The norm that makes a projection's input.
    pub norm: Option<RmsNorm>,
    pub op: Op,
    pub epilogue: Option<Epilogue>,
}

impl Fused {
    pub fn new(op: Op) -> Self {
        Self { norm: None, op, epilogue: None }
    }

    /// Whether a later operation might still join it.
    pub fn is_open(&self) -> bool {
        let op_is_open = match &self.op {
            Op::RmsNorm(_) | Op::Add(_) => true,
            Op::Project(project) => project.input.count <= FEW_TOKENS,
            Op::FeedForward(network) => network.input.count <= FEW_TOKENS,
            _ => false,
        };
        op_is_open && self.epilogue.is_none()
    }

    /// Takes over `next`, which directly follows it, if one launch can do both.
    pub fn absorb(&mut self, next: &Op) -> bool {
        match (&self.op, next) {
            _ if !self.is_open() => return false,
            (Op::RmsNorm(norm), Op::Project(project)) if can_fuse_norm(norm, project) => {
                self.norm = Some(*norm);
                self.op = *next;
            }
            (_, Op::Add(add)) if self.can_add(add) => self.epilogue = Some(Epilogue::Add(*add)),
            _ => return false,
        }
        true
    }

    /// Takes over the routing of one token, if this is the projection that makes its scores.
    pub fn absorb_route(&mut self, route: &Route) -> bool {
        let Op::Project(project) = &self.op else { return false };
        let fits =
            self.is_open() && route.scores.count == 1 && project.projections()[0].output == route.scores;
        if fits {
            self.epilogue = Some(Epilogue::Route(*route));
        }
        fits
    }

    /// Whether `add` adds this operation's whole result to rows that its kernel no longer reads.
    fn can_add(&self, add: &Add) -> bool {
        // Some thread blocks may still be reading the input while another stores its part of the result.
        let (result, input) = match &self.op {
            Op::Project(project) => {
                let [projection] = project.projections() else { return false };
                (projection.output, Some(self.norm.map_or(project.input, |norm| norm.input)))
            }
            // Its last launch reads only the hidden values.
            Op::FeedForward(network) => (network.output, None),
            Op::Add(earlier) => (earlier.sums, Some(earlier.values)),
            _ => return false,
        };
        let overwrites_input = input.is_some_and(|input| input.buffer == add.sums.buffer);
        result == add.values && add.sums.count == result.count && !overwrites_input
    }
}

/// Every thread block of a projection normalizes the input for itself, so nothing may overwrite that meanwhile.
fn can_fuse_norm(norm: &RmsNorm, project: &Project) -> bool {
    let Project { input, .. } = *project;
    let makes_input = norm.output == input && norm.norm.weights.length == input.width;
    let mut outputs = project.projections().iter().map(|projection| projection.output).chain([norm.output]);
    let keeps_source = outputs.all(|output| output.buffer != norm.input.buffer);
    let shapes = project.projections().iter().map(|projection| projection.matrix.shape);
    let fits = Input::new(0, input.count, shapes).shared_bytes_with_norm() <= MAX_SHARED_BYTES;
    input.count <= FEW_TOKENS && makes_input && keeps_source && fits
}

#[cfg(test)]
mod tests {
    use preheat_quant::TensorType;

    use super::*;
    use crate::backend::{Buffer, Matrix, MatrixShape, Norm, Projection, Vector};

    const WIDTH: usize = 256;

    fn norm(input: Rows, output: Rows) -> Op {
        let weights = Vector { id: 0, length: WIDTH };
        Op::RmsNorm(RmsNorm { input, norm: Norm { weights, epsilon: 1e-6 }, output })
    }

    fn project(input: Rows, output: Rows) -> Op {
        let matrix =
            Matrix { id: 1, shape: MatrixShape { kind: TensorType::Q4_K, width: WIDTH, rows: WIDTH } };
        Op::Project(Project::new(input, &[Projection { matrix, scale: 1.0, bias: None, output }]))
    }

    fn add(sums: Rows, values: Rows) -> Op {
        Op::Add(Add { sums, values, scale: 1.0 })
    }

    fn launches(ops: &[Op]) -> usize {
        let mut groups: Vec<Fused> = Vec::new();
        for op in ops {
            if !groups.last_mut().is_some_and(|last| last.absorb(op)) {
                groups.push(Fused::new(*op));
            }
        }
        groups.len()
    }

    #[test]
    fn neighbours_are_fused_only_where_no_input_is_overwritten() {
        let buffers = [Buffer::Residual, Buffer::LayerInput, Buffer::LayerOutput, Buffer::Context];
        let [residual, input, output, other] = buffers.map(|buffer| Rows::new(buffer, 1, WIDTH));
        let many = buffers.map(|buffer| Rows::new(buffer, FEW_TOKENS + 1, WIDTH));
        for (case, ops, expected) in [
            (
                "norm, project and add",
                &[norm(residual, input), project(input, output), add(other, output)][..],
                1,
            ),
            (
                "an add to the norm's source",
                &[norm(residual, input), project(input, output), add(residual, output)],
                2,
            ),
            ("a norm in place", &[norm(input, input), project(input, output)], 2),
            ("a projection onto the norm's source", &[norm(residual, input), project(input, residual)], 2),
            ("a projection of other rows", &[norm(residual, input), project(other, output)], 2),
            ("an add of other rows", &[project(input, output), add(residual, other)], 2),
            ("three adds", &[add(output, other), add(residual, output), add(input, residual)], 2),
            ("prefill", &[norm(many[0], many[1]), project(many[1], many[2]), add(many[3], many[2])], 3),
        ] {
            assert_eq!(launches(ops), expected, "{case}");
        }
    }
}
