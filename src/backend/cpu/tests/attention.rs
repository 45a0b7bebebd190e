//! Dense and latent attention: neither the threads nor the other sequences of a batch may change a result.

use preheat_quant::{CacheType, CacheTypes, TensorType};

use super::{Bench, assert_close, assert_identical, make_file};
use crate::backend::{
    Attention, AttentionShape, Backend, Batch, Buffer, CacheUnit, Emit, ExpandedAttention, MatrixShape, Need,
    Op, PAGE, PagedCache, Paging, Run, SequenceOp, Window,
};

/// Attends over the same 600 tokens in batches of these sizes. The last small ones are cut into segments.
fn attend_in(bench: &mut Bench, batches: &[usize], window: usize, count: usize) -> Vec<f32> {
    let shape =
        AttentionShape { heads: 6, kv_heads: 2, key_width: 40, value_width: 24, values_in_keys: false };
    let tokens = batches.iter().sum();
    let sinks = Some(bench.vector(shape.heads));
    let [queries, keys, values, output] = [
        (Buffer::Query, shape.heads * shape.key_width),
        (Buffer::Key, shape.kv_heads * shape.key_width),
        (Buffer::Value, shape.kv_heads * shape.value_width),
        (Buffer::LayerOutput, shape.heads * shape.value_width),
    ]
    .map(|(buffer, width)| bench.scratch(buffer, tokens, width));
    let cache =
        bench.cpu.cache(&mut bench.ledger, CacheUnit::Page(shape, Default::default()), 2 * count).unwrap();
    let paging = if count * PAGE >= tokens {
        Paging::Pool { pages: count, tables: None }
    } else {
        Paging::Rings { pages: count }
    };
    bench.cpu.reserve(Need::Attention { shape, tokens });
    bench.commit(&[queries, keys, values]);
    let mut position = 0;
    for batch in batches {
        let [queries, keys, values, output] =
            [queries, keys, values, output].map(|rows| rows.slice(position..position + batch));
        let cache = PagedCache { cache, paging };
        let op = Attention {
            shape,
            scale: 0.7,
            cache,
            window: Window::sliding(window),
            appends: true,
            sinks,
            first_token: 0,
            keys,
            values,
            queries,
            output,
        };
        bench.run_at(SequenceOp::Attention(op), position, *batch);
        position += batch;
    }
    bench.read(output)
}

/// One batch of four straddles the start of a segment.
const BATCHES: [usize; 8] = [1, 253, 4, 300, 37, 1, 3, 1];

#[test]
fn attention_does_not_depend_on_the_threads() {
    assert_identical(&make_file(), "attention", |bench| attend_in(bench, &BATCHES, usize::MAX, 5));
}

#[test]
fn attention_in_segments_agrees_with_attention_in_one_batch() {
    let file = &make_file();
    let whole = |window| attend_in(&mut Bench::new(file, 1, 0), &[BATCHES.iter().sum()], window, 5);
    assert_close(&attend_in(&mut Bench::new(file, 1, 0), &BATCHES, usize::MAX, 5), &whole(usize::MAX));
    // A window needs only a ring with a page to spare.
    for window in [1, 70, 3 * PAGE] {
        let batches = [PAGE, 1, PAGE, PAGE, 83, PAGE, 3, 1];
        assert_close(
            &attend_in(&mut Bench::new(file, 1, 0), &batches, window, window.div_ceil(PAGE) + 1),
            &whole(window),
        );
    }
}

/// Gives 20 sequences contexts of different lengths, and then up to three more tokens each, in batches of so many sequences.
fn attend_for_sequences(bench: &mut Bench, at_once: usize) -> Vec<f32> {
    const SEQUENCES: usize = 20;
    const RING_PAGES: usize = 8;
    let shape =
        AttentionShape { heads: 6, kv_heads: 2, key_width: 40, value_width: 24, values_in_keys: false };
    let context_of = |sequence: usize| 1 + sequence * 263 % 800;
    let [queries, keys, values, output] = [
        (Buffer::Query, 6 * 40),
        (Buffer::Key, 2 * 40),
        (Buffer::Value, 2 * 24),
        (Buffer::LayerOutput, 6 * 24),
    ]
    .map(|(buffer, width)| bench.scratch(buffer, 900, width));
    let unit = CacheUnit::Page(shape, CacheTypes::default());
    let cache = bench.cpu.cache(&mut bench.ledger, unit, SEQUENCES * RING_PAGES).unwrap();
    let cache = PagedCache { cache, paging: Paging::Rings { pages: RING_PAGES } };
    bench.cpu.reserve(Need::Attention { shape, tokens: PAGE });
    bench.commit(&[queries, keys, values]);
    let mut attend = |runs: &[Run], first_row: usize, has_outputs: bool| {
        let rows = first_row..first_row + runs.iter().map(|run| run.tokens).sum::<usize>();
        let [keys, values] = [keys, values].map(|all| all.slice(rows.clone()));
        let [queries, output] =
            [queries, output].map(|all| all.slice(if has_outputs { rows.clone() } else { 0..0 }));
        let op = Attention {
            shape,
            scale: 0.7,
            cache,
            window: Window::sliding(850),
            appends: true,
            sinks: None,
            first_token: 0,
            keys,
            values,
            queries,
            output,
        };
        bench.cpu.run(&[Op::Sequence(SequenceOp::Attention(op))], &Batch { runs, ..Batch::default() });
        rows.end
    };
    for sequence in 0..SEQUENCES {
        attend(&[Run { sequence, position: 0, tokens: context_of(sequence), pages: &[] }], sequence, false);
    }
    let next_run =
        |sequence| Run { sequence, position: context_of(sequence), tokens: 1 + sequence % 3, pages: &[] };
    let runs: Vec<_> = (0..SEQUENCES).map(next_run).collect();
    let rows = runs.chunks(at_once).fold(0, |first_row, runs| attend(runs, first_row, true));
    bench.read(output.take(rows))
}

#[test]
fn sequences_that_attend_together_get_what_each_gets_alone_with_fewer_barriers() {
    let file = &make_file();
    assert_identical(file, "sequences", |bench| attend_for_sequences(bench, bench.threads.pow(2)));
    let [alone, together] = [1, 20].map(|at_once| {
        let bench = &mut Bench::new(file, 2, 0);
        attend_for_sequences(bench, at_once);
        bench.cpu.totals().pool.barriers
    });
    assert!(together + 10 < alone, "{together} barriers, against {alone}");
}

/// Latent attention over 700 tokens in two batches, the second of which crosses the end of a segment.
fn attend_to_latents(bench: &mut Bench, cache_type: CacheType, expands: bool) -> Vec<f32> {
    const TOKENS: usize = 700;
    const HEADS: usize = 5;
    const LATENT: usize = 96;
    const NOPE: usize = 32;
    const ROPE: usize = 8;
    const VALUE: usize = 20;
    let shape = AttentionShape::multi_query(HEADS, LATENT + ROPE, LATENT);
    let shapes = [(NOPE, LATENT), (LATENT, VALUE)].map(|(width, rows)| MatrixShape {
        kind: TensorType::F16,
        width,
        rows: HEADS * rows,
    });
    let matrices = shapes.map(|matrix| {
        bench.cpu.reserve(Need::Projection { matrix, tokens: TOKENS * HEADS });
        bench.cpu.matrix(matrix, bench.extent(matrix, 0))
    });
    let [queries, keys, output, nope, absorbed, latent_output] = [
        (Buffer::Query, HEADS * (NOPE + ROPE)),
        (Buffer::Key, LATENT + ROPE),
        (Buffer::Context, HEADS * VALUE),
        (Buffer::QueryNope, HEADS * NOPE),
        (Buffer::AbsorbedQuery, HEADS * (LATENT + ROPE)),
        (Buffer::LatentContext, HEADS * LATENT),
    ]
    .map(|(buffer, width)| bench.scratch(buffer, TOKENS, width));
    let pages = TOKENS.div_ceil(PAGE);
    let unit = CacheUnit::Page(shape, CacheTypes { keys: cache_type, values: cache_type });
    let cache = PagedCache {
        cache: bench.cpu.cache(&mut bench.ledger, unit, pages).unwrap(),
        paging: Paging::Pool { pages, tables: None },
    };
    bench.cpu.reserve(Need::Attention { shape, tokens: TOKENS });
    bench.cpu.reserve(Need::ExpandedAttention { shape, matrices: shapes, tokens: TOKENS });
    bench.commit(&[queries, keys]);

    let plain = queries.split(NOPE + ROPE);
    bench.cpu.copy(plain.columns(0..NOPE), nope.split(NOPE).whole());
    bench
        .cpu
        .copy(plain.columns(NOPE..NOPE + ROPE), absorbed.split(LATENT + ROPE).columns(LATENT..LATENT + ROPE));
    bench.cpu.project_heads(nope.split(NOPE), matrices[0], HEADS, absorbed.split(LATENT + ROPE));
    let scale = 0.05;
    for batch in [0..333, 333..TOKENS] {
        let [queries, keys, output, absorbed, latent_output] =
            [queries, keys, output, absorbed, latent_output].map(|rows| rows.slice(batch.clone()));
        let op = match expands {
            true => SequenceOp::ExpandedAttention(ExpandedAttention {
                scale,
                cache,
                matrices,
                keys,
                queries,
                output,
            }),
            false => SequenceOp::Attention(Attention {
                shape,
                scale,
                cache,
                window: Window::ALL,
                appends: true,
                sinks: None,
                first_token: 0,
                keys,
                values: keys,
                queries: absorbed,
                output: latent_output,
            }),
        };
        bench.run_at(op, batch.start, batch.len());
    }
    if !expands {
        bench.cpu.project_heads(latent_output.split(LATENT), matrices[1], HEADS, output.split(VALUE));
    }
    bench.read(output)
}

#[test]
fn expanded_latents_give_what_absorbed_matrices_do() {
    let file = &make_file();
    assert_identical(file, "expanded attention", |bench| attend_to_latents(bench, CacheType::F16, true));
    for cache_type in CacheType::ALL {
        let [expanded, absorbed] =
            [true, false].map(|expands| attend_to_latents(&mut Bench::new(file, 2, 0), cache_type, expands));
        // The expanded keys and values are rounded to f16.
        let tolerance = 2e-3 * absorbed.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
        for (index, (found, expected)) in expanded.iter().zip(&absorbed).enumerate() {
            assert!((found - expected).abs() < tolerance, "output {index} is {found}, not {expected}");
        }
    }
}

#[test]
fn latents_are_expanded_only_for_enough_tokens() {
    let fewest = |latent, head| {
        let matrix = |width, rows| MatrixShape { kind: TensorType::F16, width, rows };
        let shape = AttentionShape::multi_query(16, latent + 64, latent);
        ExpandedAttention::fewest_tokens(shape, [matrix(head, 16 * latent), matrix(latent, 16 * head)])
    };
    assert_eq!([fewest(512, 128), fewest(128, 128), fewest(64, 128)], [Some(256), None, None]);
}

#[test]
fn one_token_of_deepseek_v3_has_work_for_128_threads_at_any_length() {
    let file = &make_file();
    let shape = AttentionShape::multi_query(128, 576, 512);
    let bench = &mut Bench::new(file, 128, 0);
    let [queries, keys, output] =
        [(Buffer::Query, 128 * 576), (Buffer::Key, 576), (Buffer::Context, 128 * 512)]
            .map(|(buffer, width)| bench.scratch(buffer, 1, width));
    let cache =
        bench.cpu.cache(&mut bench.ledger, CacheUnit::Page(shape, CacheTypes::default()), 16).unwrap();
    let cache = PagedCache { cache, paging: Paging::Pool { pages: 16, tables: None } };
    bench.cpu.reserve(Need::Attention { shape, tokens: 1 });
    bench.commit(&[queries, keys]);
    for position in [0, 100, 500, 2000] {
        let op = Attention {
            shape,
            scale: 0.1,
            cache,
            window: Window::ALL,
            appends: true,
            sinks: None,
            first_token: 0,
            keys,
            values: keys,
            queries,
            output,
        };
        bench.run_at(SequenceOp::Attention(op), position, 1);
    }
    let totals = bench.cpu.totals().pool;
    assert!(totals.barriers >= 4 && totals.short_barriers == 0, "{totals:?}");
}
