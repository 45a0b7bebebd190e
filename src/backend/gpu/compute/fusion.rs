//! Which neighbouring operations become one launch. In decode, the number of launches sets the speed.
//!
//! The rules look only at the operations' handles, so they give the same answer for every replay of a graph.

use super::kernels::{self, InputPrologue, MAX_SHARED_BYTES, ReceiveArguments, WARP};
use super::matmul::NetworkCall;
use crate::backend::ops::{Add, Project, RmsNorm};
use crate::backend::{Binary, Buffer, Columns, DeviceChoice, Op, RoutingRule, Rows};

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

/// What a card can hold back, to see whether the next operation joins it.
#[derive(Clone, Copy)]
pub enum Work {
    Op(Op),
    /// This and the next leave their result in these rows.
    Experts(NetworkCall, Rows),
    AddReceived(ReceiveArguments, Rows),
}

/// Values whose sigmoid or SiLU multiplies a projection's input.
#[derive(Clone, Copy)]
pub struct Gate {
    pub values: Columns,
    pub is_silu: bool,
}

/// Some work, with the neighbours that its kernels take over.
#[derive(Clone, Copy)]
pub struct Fused {
    /// The norm and the gate that make a projection's input.
    pub norm: Option<RmsNorm>,
    pub gate: Option<Gate>,
    pub work: Work,
    pub epilogue: Option<Epilogue>,
}

impl Fused {
    pub fn new(work: Work) -> Self {
        Self { norm: None, gate: None, work, epilogue: None }
    }

    /// If `ops` start with a gate on the heads' outputs, perhaps after a norm of each, and then project those: that
    /// as one, and the number of its operations. The gated values may never be stored, and nothing else reads them.
    pub fn gated_projection(ops: &[Op]) -> Option<(Self, usize)> {
        let (norm, rest) = match ops {
            [Op::RmsNorm(norm), rest @ ..] => (Some(*norm), rest),
            _ => (None, ops),
        };
        let [Op::Binary { function, from, to }, next @ Op::Project(project), ..] = rest else { return None };
        let input = project.input;
        let gates_input = matches!(function, Binary::Sigmoid | Binary::Silu)
            && input.buffer == Buffer::Context
            && to.rows.region() == input.region()
            && to.width == to.rows.width
            && from.width == to.width;
        let gates_are_aligned = [from.width, from.start, from.rows.width].iter().all(|count| count % 4 == 0);
        // A thread has four values, and some lanes of a warp share a head.
        let norm_fits = norm.is_none_or(|RmsNorm { input: source, norm, output }| {
            let length = norm.weights.length;
            [source, output] == [input; 2] && length.is_power_of_two() && (4..=4 * WARP).contains(&length)
        });
        let gate = Some(Gate { values: *from, is_silu: *function == Binary::Silu });
        let fused = Self { norm, gate, work: Work::Op(*next), epilogue: None };
        let fits = gates_input && gates_are_aligned && norm_fits && has_room_for_prologue(project);
        fits.then_some((fused, 2 + usize::from(norm.is_some())))
    }

    /// Whether a later operation might still join it.
    pub fn is_open(&self) -> bool {
        let work_is_open = match &self.work {
            Work::Op(op) => matches!(op, Op::RmsNorm(_) | Op::Add(_) | Op::Project(_) | Op::FeedForward(_)),
            Work::Experts(..) | Work::AddReceived(..) => true,
        };
        work_is_open && self.epilogue.is_none()
    }

    /// Takes over `next`, which directly follows it, if its kernels can do both.
    pub fn absorb(&mut self, next: &Op) -> bool {
        match (&self.work, next) {
            _ if !self.is_open() => return false,
            (Work::Op(Op::RmsNorm(norm)), Op::Project(project)) if can_fuse_norm(norm, project) => {
                self.norm = Some(*norm);
                self.work = Work::Op(*next);
            }
            (_, Op::Add(add)) if self.can_add(add) => self.epilogue = Some(Epilogue::Add(*add)),
            _ => return false,
        }
        true
    }

    /// Takes over the routing of one token, if this is the projection that makes its scores.
    pub fn absorb_route(&mut self, route: &Route) -> bool {
        let Work::Op(Op::Project(project)) = &self.work else { return false };
        let fits =
            self.is_open() && route.scores.count == 1 && project.projections()[0].output == route.scores;
        if fits {
            self.epilogue = Some(Epilogue::Route(*route));
        }
        fits
    }

    /// Whether `add` adds this work's whole result to rows that its kernel no longer reads.
    fn can_add(&self, add: &Add) -> bool {
        // Some thread blocks may still be reading the input while another stores its part of the result.
        let (result, input) = match &self.work {
            Work::Op(Op::Project(project)) => {
                let [projection] = project.projections() else { return false };
                (projection.output, Some(self.norm.map_or(project.input, |norm| norm.input)))
            }
            // The last launch of a network reads only the hidden values.
            Work::Op(Op::FeedForward(network)) => (network.output, None),
            Work::Experts(_, output) | Work::AddReceived(_, output) => (*output, None),
            Work::Op(Op::Add(earlier)) => (earlier.sums, Some(earlier.values)),
            Work::Op(_) => return false,
        };
        let overwrites_input = input.is_some_and(|input| input.buffer == add.sums.buffer);
        result == add.values && add.sums.count == result.count && !overwrites_input
    }
}

/// With one token, every thread block normalizes the input for itself, so nothing may overwrite that meanwhile.
fn can_fuse_norm(norm: &RmsNorm, project: &Project) -> bool {
    let Project { input, .. } = *project;
    let makes_input = norm.output == input && norm.norm.weights.length == input.width;
    let mut outputs = project.projections().iter().map(|projection| projection.output).chain([norm.output]);
    let keeps_source = outputs.all(|output| output.buffer != norm.input.buffer);
    makes_input && keeps_source && has_room_for_prologue(project)
}

/// With one token, the changed input must fit in shared memory.
fn has_room_for_prologue(project: &Project) -> bool {
    let shapes = project.projections().iter().map(|projection| projection.matrix.shape);
    let norm = kernels::Norm { length: project.input.width as u32, ..Default::default() };
    project.input.count > 1
        || InputPrologue { norm, ..InputPrologue::new(0, shapes) }.shared_bytes() <= MAX_SHARED_BYTES
}

#[cfg(test)]
mod tests {
    use preheat_quant::TensorType;

    use super::*;
    use crate::backend::{Matrix, MatrixShape, Norm, Projection, Vector};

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
                groups.push(Fused::new(Work::Op(*op)));
            }
        }
        groups.len()
    }

    #[test]
    fn neighbours_are_fused_only_where_no_input_is_overwritten() {
        let buffers = [Buffer::Residual, Buffer::LayerInput, Buffer::LayerOutput, Buffer::Context];
        let [residual, input, output, other] = buffers.map(|buffer| Rows::new(buffer, 1, WIDTH));
        let many = buffers.map(|buffer| Rows::new(buffer, 100, WIDTH));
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
            ("prefill", &[norm(many[0], many[1]), project(many[1], many[2]), add(many[3], many[2])], 1),
        ] {
            assert_eq!(launches(ops), expected, "{case}");
        }
    }
}
