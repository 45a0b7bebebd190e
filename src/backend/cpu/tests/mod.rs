//! Whole operations of the back end: how they are cut into tasks must change no bit of a result.

mod attention;

use std::sync::Arc;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Cpu, Threads};
use crate::backend::{
    Activation, Backend, Batch, Buffer, CacheUnit, DeltaNet, DeltaShape, Emit, ExpertBatch, ExpertShape,
    ExpertVectors, ExpertWork, Gated, HostAccess, MAX_WAVE, MatrixShape, Need, Norm, Op, Projection, Rope,
    RopeHeads, RopePairing, Routing, RoutingRule, Rows, Run, SequenceOp, Stage, Unary, Vector,
};
use crate::gguf::{Extent, Metadata, TensorSpec};
use crate::ledger::Ledger;
use crate::settings::Tier;
use crate::storage::simulated::TestFile;
use crate::storage::{DenseWeights, Granularity, Mapping};
use preheat_quant::{TensorType, samples};

const WIDTH: usize = 256;
/// The weights in the file of each type. Matrices are cut from them.
const POOL_WEIGHTS: usize = 512 * WIDTH;
/// One token, a count that every type tiles, and more than one task takes.
const TOKENS: [usize; 3] = [1, 4, 131];

fn make_file() -> TestFile {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let pool = |kind: TensorType| {
        let spec = TensorSpec { name: kind.to_string(), kind, shape: vec![POOL_WEIGHTS as u64] };
        (spec, samples::weights(kind, POOL_WEIGHTS, random))
    };
    TestFile::new(&Metadata::default(), samples::types().map(pool).collect())
}

/// A back end that is being set up, or is committed.
struct Bench<'a> {
    file: &'a TestFile,
    cpu: Cpu,
    ledger: Ledger,
    threads: usize,
    random: ChaCha8Rng,
}

impl<'a> Bench<'a> {
    fn new(file: &'a TestFile, threads: usize, nodes: usize) -> Self {
        let mapping = Arc::new(Mapping::new(&file.files, Granularity::Exact).unwrap());
        let pool = Threads {
            count: threads,
            batch_count: threads,
            nodes: vec![Vec::new(); nodes],
            instruction_set: None,
        };
        let cpu = Cpu::new(DenseWeights::new(Tier::PageCache, Some(mapping)), pool).unwrap();
        Self { file, cpu, ledger: Ledger::real(false), threads, random: ChaCha8Rng::seed_from_u64(1) }
    }

    /// Weights of this shape. Each `variant` has others.
    fn extent(&self, MatrixShape { kind, width, rows }: MatrixShape, variant: usize) -> Extent {
        assert!(variant * WIDTH + width * rows <= POOL_WEIGHTS);
        let pool = self.file.files.gguf.tensor(&kind.to_string()).unwrap().extent;
        pool.part(kind.bytes_for(variant * WIDTH) as u64, kind.bytes_for(width * rows) as u64)
    }

    fn scratch(&mut self, buffer: Buffer, count: usize, width: usize) -> Rows {
        let rows = Rows::new(buffer, count, width);
        self.cpu.scratch(rows.region());
        rows
    }

    /// Runs `op` on consecutive tokens of the second sequence.
    fn run_at(&mut self, op: SequenceOp, position: usize, tokens: usize) {
        let runs = [Run { sequence: 1, position, tokens, pages: &[] }];
        self.cpu.run(&[Op::Sequence(op)], &Batch { runs: &runs, ..Batch::default() });
    }

    fn vector(&mut self, length: usize) -> Vector {
        self.cpu.vector(&mut self.ledger, length, samples::floats(length, &mut self.random))
    }

    /// Commits, and fills `inputs` with the same numbers every time.
    fn commit(&mut self, inputs: &[Rows]) {
        self.cpu.commit(&mut self.ledger).unwrap();
        for &rows in inputs {
            let floats = samples::floats(rows.count * rows.width, &mut self.random);
            self.cpu.set(rows, &floats).unwrap();
        }
    }

    fn read(&mut self, rows: Rows) -> Vec<f32> {
        self.cpu.read(rows).unwrap().to_vec()
    }
}

/// Runs `operation` with each number of threads, and with rows split over NUMA nodes.
#[track_caller]
fn assert_identical(file: &TestFile, case: &str, operation: impl Fn(&mut Bench) -> Vec<f32>) {
    let alone = operation(&mut Bench::new(file, 1, 0));
    // Scratch starts as zeros, so a zero is an output that no task wrote.
    let unwritten = alone.iter().filter(|&&value| value == 0.0).count();
    assert!(alone.iter().all(|value| value.is_finite()) && unwritten == 0 && !alone.is_empty(), "{case}");
    for (threads, nodes) in [(2, 0), (3, 0), (7, 0), (3, 2), (7, 4)] {
        let tokens_per_task = operation(&mut Bench::new(file, threads, nodes));
        let is_same =
            tokens_per_task.iter().map(|value| value.to_bits()).eq(alone.iter().map(|value| value.to_bits()));
        assert!(is_same, "{case} differs with {threads} threads on {nodes} nodes");
    }
}

/// Networks in which each type is gate, up and down once, with a hidden width that is as uneven as it can be.
fn network_shapes() -> Vec<Gated<MatrixShape>> {
    let kinds: Vec<_> = samples::types().collect();
    let network = |index: usize| {
        let [gate, up, down] = [0, 1, 3].map(|step| kinds[(index + step) % kinds.len()]);
        let hidden = 75usize.next_multiple_of(down.block().0);
        let [gate, up] = [gate, up].map(|kind| MatrixShape { kind, width: WIDTH, rows: hidden });
        Gated { gate, up, down: MatrixShape { kind: down, width: hidden, rows: WIDTH } }
    };
    (0..kinds.len()).map(network).collect()
}

#[test]
fn projections_do_not_depend_on_the_threads() {
    let file = &make_file();
    for (kind, tokens) in samples::types().flat_map(|kind| TOKENS.map(|tokens| (kind, tokens))) {
        assert_identical(file, &format!("{kind}, {tokens} tokens"), |bench| {
            let input = bench.scratch(Buffer::LayerInput, tokens, WIDTH);
            let projections = [(Buffer::Query, kind, 229), (Buffer::Key, TensorType::Q8_0, 5)].map(
                |(buffer, kind, rows)| {
                    let shape = MatrixShape { kind, width: WIDTH, rows };
                    let extent = bench.extent(shape, 0);
                    let bias = Some(bench.vector(rows));
                    bench.cpu.reserve(Need::Projection { matrix: shape, tokens });
                    let matrix = bench.cpu.matrix(shape, extent);
                    let output = bench.scratch(buffer, tokens, rows);
                    Projection { matrix, scale: 0.5, bias, output }
                },
            );
            bench.commit(&[input]);
            bench.cpu.project(input, &projections);
            projections.map(|projection| bench.read(projection.output)).concat()
        });
    }
}

#[test]
fn dense_networks_do_not_depend_on_the_threads() {
    let file = &make_file();
    for (shapes, tokens) in
        network_shapes().into_iter().flat_map(|shapes| TOKENS.map(|tokens| (shapes, tokens)))
    {
        assert_identical(file, &format!("{shapes:?}, {tokens} tokens"), |bench| {
            let [input, output] =
                [Buffer::LayerInput, Buffer::LayerOutput].map(|buffer| bench.scratch(buffer, tokens, WIDTH));
            let matrices = shapes.map(|shape| {
                let extent = bench.extent(shape, 0);
                bench.cpu.matrix(shape, extent)
            });
            bench.cpu.reserve(Need::FeedForward { matrices: shapes, tokens });
            bench.commit(&[input]);
            bench.cpu.feed_forward(input, matrices, Activation::GELU, output);
            bench.read(output)
        });
    }
}

#[test]
fn experts_depend_neither_on_the_threads_nor_on_their_order_waves_and_stages() {
    const EXPERTS: usize = 40;
    const RULE: RoutingRule<&[f32]> = RoutingRule::plain(3);
    let file = &make_file();
    for (matrices, tokens) in network_shapes().into_iter().flat_map(|shapes| [(shapes, 1), (shapes, 45)]) {
        assert_identical(file, &format!("{matrices:?}, {tokens} tokens"), |bench| {
            let [input, output] =
                [Buffer::LayerInput, Buffer::LayerOutput].map(|buffer| bench.scratch(buffer, tokens, WIDTH));
            let scores = bench.scratch(Buffer::Scores, tokens, EXPERTS);
            let outputs = bench.scratch(Buffer::ExpertOutputs, tokens * RULE.top_k, WIDTH);
            bench.cpu.reserve(Need::FeedForward { matrices, tokens });
            let biases = Some(matrices.map(|matrix| bench.vector(EXPERTS * matrix.rows)));
            let shape = ExpertShape {
                matrices,
                activation: Activation::SILU,
                weighs_input: false,
                vectors: ExpertVectors { biases, scales: None },
            };
            bench.commit(&[input, scores]);
            let mut routing = Routing::default();
            routing.choose(&bench.read(scores), EXPERTS, RULE, None);

            let work_of = |group: usize| {
                let expert = routing.groups()[group].expert as usize;
                let bytes = matrices.map(|shape| file.bytes(bench.extent(shape, expert)));
                ExpertWork { group, bytes, stage: Stage::Whole }
            };
            let mut work: Vec<_> = (0..routing.groups().len()).map(work_of).collect();
            work.rotate_left((bench.threads - 1) % RULE.top_k);
            let batch = ExpertBatch { shape, routing: &routing, input, outputs };
            bench.cpu.begin_experts(&batch);
            for wave in work.chunks((MAX_WAVE >> (bench.threads - 1)).max(1)) {
                let &[work] = wave else {
                    bench.cpu.run_experts(&batch, wave);
                    continue;
                };
                let bytes = Gated { down: &[][..], ..work.bytes };
                bench.cpu.run_experts(&batch, &[ExpertWork { bytes, stage: Stage::GateAndUp, ..work }]);
                bench.cpu.run_experts(&batch, &[ExpertWork { stage: Stage::Down, ..work }]);
            }
            bench.cpu.combine_experts(&batch, output, false);
            bench.read(output)
        });
    }
}

#[test]
fn passes_over_rows_do_not_depend_on_the_threads() {
    // Enough for every thread to get a task.
    const ROWS: usize = 601;
    assert_identical(&make_file(), "rows", |bench| {
        let [input, output] =
            [Buffer::LayerInput, Buffer::LayerOutput].map(|buffer| bench.scratch(buffer, ROWS, WIDTH));
        let angles = bench.scratch(Buffer::Angles, ROWS, 48);
        let row_weights = bench.vector(WIDTH);
        let head_weights = bench.vector(64);
        bench.commit(&[input, angles]);
        let [row_norm, head_norm] =
            [row_weights, head_weights].map(|weights| Norm { weights, epsilon: 1e-5 });
        bench.cpu.rms_norm(input, row_norm, output);
        bench.cpu.rms_norm(output, head_norm, output);
        let heads = [(output, Some(head_norm), 0), (input, None, 16)].map(|(rows, norm, offset)| RopeHeads {
            rows: rows.split(64),
            norm,
            offset,
        });
        bench.cpu.emit(Op::Rope(Rope { heads, angles, pairing: RopePairing::Halves }));
        bench.cpu.emit(Op::Rope(Rope { heads, angles, pairing: RopePairing::Adjacent }));
        bench.cpu.add_scaled(input, output, 0.3);
        [bench.read(input), bench.read(output)].concat()
    });
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(expected.iter().any(|&value| value != 0.0), "nothing was written");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() < 2e-6, "output {index} is {found}, not {expected}");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    DecayByHead,
    DecayByRow,
    Mamba,
}

/// Runs the same 53 tokens through a delta net in batches of these sizes.
fn recur_in(bench: &mut Bench, batches: &[usize], rule: Rule) -> Vec<f32> {
    let by_row = rule == Rule::DecayByRow;
    let shape = DeltaShape { key_heads: 2, value_heads: 6, key_width: 21, value_width: 37, taps: 4 };
    let tokens = batches.iter().sum();
    let heads = shape.value_heads;
    let channels = shape.channels();
    let rows = [
        (Buffer::Query, channels),
        (Buffer::Key, if by_row { heads * shape.key_width } else { heads }),
        (Buffer::Value, heads),
        (Buffer::Convolved, channels),
        (Buffer::LayerOutput, 6 * 37),
    ]
    .map(|(buffer, width)| bench.scratch(buffer, tokens, width));
    let taps = bench.vector(shape.taps * channels);
    let step_biases = bench.vector(heads);
    let mamba_weights = (rule == Rule::Mamba).then(|| [channels, heads].map(|length| bench.vector(length)));
    let rates = bench.cpu.vector(&mut bench.ledger, heads, vec![-0.001, -0.03, -0.3, -1.0, -9.0, -200.0]);
    let cache = bench.cpu.cache(&mut bench.ledger, CacheUnit::State(shape), 2).unwrap();
    bench.cpu.reserve(Need::DeltaNet(shape));
    bench.commit(&rows[..3]);
    if by_row {
        bench.cpu.unary(Unary::Sigmoid(1.0), rows[1]);
    }
    let mut position = 0;
    for batch in batches {
        let [inputs, alphas, betas, convolved, output] =
            rows.map(|rows| rows.slice(position..position + batch));
        let op = DeltaNet {
            shape,
            state: cache,
            checkpoint: None,
            conv_weights: taps,
            decay_weights: (!by_row).then_some([rates, step_biases]),
            mamba_weights,
            is_grouped: rule == Rule::Mamba,
            epsilon: 1e-6,
            inputs,
            alphas,
            betas,
            convolved,
            output,
        };
        bench.run_at(SequenceOp::DeltaNet(op), position, *batch);
        position += batch;
    }
    bench.read(rows[4])
}

#[test]
fn a_delta_net_in_chunks_agrees_with_one_token_at_a_time_on_any_threads() {
    let file = &make_file();
    let batches = [2, 33, 1, 17];
    // Mamba-2 has no norms, so its outputs are larger, and so is their rounding.
    for (rule, scale) in [(Rule::DecayByHead, 1.0), (Rule::DecayByRow, 1.0), (Rule::Mamba, 0.02)] {
        assert_identical(file, "a delta net", |bench| recur_in(bench, &batches, rule));
        let [chunked, stepped] = [&batches[..], &[1; 53]].map(|batches| -> Vec<_> {
            recur_in(&mut Bench::new(file, 1, 0), batches, rule).iter().map(|value| value * scale).collect()
        });
        assert_close(&chunked, &stepped);
    }
}
