//! Turns RoPE and attention into launches.

use super::PageLayout;
use crate::backend::gpu::compute::Gpu;
use crate::backend::gpu::compute::kernels::{
    self, AppendArguments, AttendArguments, HadamardRows, NO_WINDOW, RopeArguments, Rotation,
};
use crate::backend::gpu::compute::watchdog::depth_of;
use crate::backend::{
    Batch, Binary, Columns, Op, PagedCache, Paging, Rope, RopeHeads, RopePairing, Rows, SequenceOp,
    SparsePattern, Vector, Window,
};

/// Dense or sparse attention. [`crate::backend::SparseAttention`] describes the fields.
#[derive(Clone, Copy)]
struct Attention {
    scale: f32,
    window: Window,
    appends: bool,
    cache: PagedCache,
    sparse: Option<(SparsePattern, PagedCache)>,
    selected: Option<Rows<u32>>,
    sinks: Option<Vector>,
    first_token: usize,
    keys: Rows,
    values: Rows,
    queries: Rows,
    output: Rows,
}

impl Attention {
    fn of(op: &Op) -> Option<Self> {
        match op {
            Op::Sequence(SequenceOp::Attention(op)) => Some(Self {
                scale: op.scale,
                window: op.window,
                appends: op.appends,
                cache: op.cache,
                sparse: None,
                selected: None,
                sinks: op.sinks,
                first_token: op.first_token,
                keys: op.keys,
                values: op.values,
                queries: op.queries,
                output: op.output,
            }),
            Op::Sequence(SequenceOp::SparseAttention(op)) => Some(Self {
                scale: op.scale,
                window: Window::ALL,
                appends: true,
                cache: op.local,
                sparse: Some((op.pattern, op.blocks)),
                selected: op.selected,
                sinks: op.sinks,
                first_token: op.first_token,
                keys: op.keys,
                values: op.values,
                queries: op.queries,
                output: op.output,
            }),
            _ => None,
        }
    }

    /// The same for up to `count` of its tokens, from `start` on.
    fn piece(self, start: usize, count: usize) -> Self {
        let tokens = start..self.keys.count.min(start.saturating_add(count));
        let first_output = self.keys.count - self.queries.count;
        let outputs = tokens.start.saturating_sub(first_output)..tokens.end.saturating_sub(first_output);
        Self {
            first_token: self.first_token + start,
            keys: self.keys.slice(tokens.clone()),
            values: self.values.slice(tokens),
            queries: self.queries.slice(outputs.clone()),
            selected: self.selected.map(|selected| selected.slice(outputs.clone())),
            output: self.output.slice(outputs),
            ..self
        }
    }
}

impl Gpu {
    /// If `ops` start with RoPE or attention, launches that with whatever it can take over from its neighbours.
    /// Returns how many operations it has dealt with.
    pub(in crate::backend::gpu::compute) fn launch_attention(
        &mut self,
        ops: &[Op],
        batch: &Batch,
    ) -> Option<usize> {
        match ops {
            // The copy only takes the queries out from between their gates.
            [Op::Binary { function: Binary::Copy, from, to }, Op::Rope(rope), rest @ ..]
                if to.rows == rope.heads[0].rows && to.width == to.rows.width && from.width == to.width =>
            {
                Some(1 + self.launch_rope(rope, Some(*from), rest.first(), batch))
            }
            [Op::Rope(rope), rest @ ..] => Some(self.launch_rope(rope, None, rest.first(), batch)),
            [Op::Sequence(SequenceOp::Bidirectional(op)), ..] => {
                let call = AttendArguments {
                    queries: self.rows(op.queries),
                    output: self.rows(op.output),
                    batch: self.batch_view(batch),
                    tokens: op.queries.count as u32,
                    scale: op.scale,
                    ..Default::default()
                };
                let keys_and_values = [op.keys, op.values].map(|rows| self.rows(rows));
                let plan = self.attention;
                plan.attend_bidirectionally(self.queue(), op.shape, keys_and_values, call);
                Some(1)
            }
            _ => {
                let op = Attention::of(&ops[0])?;
                let most_tokens = op.cache.max_tokens();
                for start in (0..op.keys.count).step_by(most_tokens) {
                    self.store_and_attend(&op.piece(start, most_tokens), batch);
                }
                Some(1)
            }
        }
    }

    /// Launches RoPE, and `next` too if that attends with these keys, which RoPE's kernel then stores. Returns how
    /// many operations that were.
    fn launch_rope(
        &mut self,
        rope: &Rope,
        query_source: Option<Columns>,
        next: Option<&Op>,
        batch: &Batch,
    ) -> usize {
        let tokens = rope.angles.count;
        let attention = next.and_then(Attention::of).filter(|op| {
            let layout = self.paged_cache(op.cache).0;
            op.appends
                && op.keys.split(layout.shape.key_width) == rope.heads[1].rows
                && !layout.is_transformed()
                && op.keys.count == tokens
                && tokens <= op.cache.max_tokens()
        });
        let mut arguments = RopeArguments {
            heads: rope.heads.map(|heads| self.rope_heads(heads, tokens)),
            rotation: self.rotation(rope.angles, rope.pairing),
            append: attention.map(|op| self.append_arguments(&op, batch)).unwrap_or_default(),
        };
        if let Some(source) = query_source {
            arguments.heads[0].source = self.columns(source);
            arguments.heads[0].source_stride = source.rows.width as u32;
        }
        self.queue().rope(&arguments, tokens);
        let Some(op) = attention else { return 1 };
        self.attend(&op, batch);
        2
    }

    pub(in crate::backend::gpu::compute) fn rope_heads(
        &self,
        heads: RopeHeads,
        tokens: usize,
    ) -> kernels::RopeHeads {
        let RopeHeads { rows, norm, offset } = heads;
        kernels::RopeHeads {
            source: self.rows(rows),
            values: self.rows(rows),
            norm: norm.map(|norm| self.norm(norm)).unwrap_or_default(),
            count: (rows.count / tokens) as u32,
            width: rows.width as u32,
            offset: offset as u32,
            source_stride: rows.width as u32,
        }
    }

    pub(in crate::backend::gpu::compute) fn rotation(&self, angles: Rows, pairing: RopePairing) -> Rotation {
        let adjacent = (pairing == RopePairing::Adjacent).into();
        Rotation { angles: self.rows(angles), pairs: angles.width as u32 / 2, adjacent }
    }

    /// How kernels find the pages of any sequence in `cache`.
    pub(in crate::backend::gpu::compute) fn paged_cache(
        &self,
        PagedCache { cache, paging }: PagedCache,
    ) -> (PageLayout, kernels::PagedCache) {
        let (offset, Some(layout)) = self.caches[cache.id] else {
            unreachable!("attention has a cache of pages")
        };
        let start = self.address(offset);
        let pages = match paging {
            Paging::Rings { pages } => kernels::PagedCache { has_rings: 1, ..layout.pool(start, pages) },
            Paging::Pool { pages, tables } => kernels::PagedCache {
                tables: tables.map_or(0, |tables| self.rows(tables)),
                table_length: tables.map_or(0, |tables| tables.width as u32),
                ..layout.pool(start, pages)
            },
        };
        (layout, kernels::PagedCache { page_bytes: self.unit_stride(cache) as u32, ..pages })
    }

    fn append_arguments(&mut self, op: &Attention, batch: &Batch) -> AppendArguments {
        let (layout, cache) = self.paged_cache(op.cache);
        layout.for_append(AppendArguments {
            keys: self.rows(op.keys),
            values: self.rows(op.values),
            batch: self.batch_view(batch),
            cache,
            first_token: op.first_token as u32,
            is_sparse: op.sparse.is_some().into(),
            ..Default::default()
        })
    }

    /// A Hadamard transform is made in place. It is its own inverse, so the launch that brings the outputs back also
    /// restores the keys and the values. The queries are not restored.
    fn store_and_attend(&mut self, op: &Attention, batch: &Batch) {
        let layout = self.paged_cache(op.cache).0;
        let [keys, values, queries, output] = [
            (op.keys, layout.keys),
            (op.values, layout.values),
            (op.queries, layout.keys),
            (op.output, layout.values),
        ]
        .map(|(rows, cache)| HadamardRows {
            values: self.rows(rows),
            floats: (rows.count * rows.width) as u32,
            order: cache.hadamard_order,
        });
        let [keys, values] = if op.appends { [keys, values] } else { Default::default() };
        self.queue().hadamard([keys, values, queries]);
        if op.appends {
            let arguments = self.append_arguments(op, batch);
            self.queue().append(&arguments, op.keys.count);
        }
        self.attend(op, batch);
        self.queue().hadamard([keys, values, output]);
    }

    /// The keys and values must have been stored.
    fn attend(&mut self, op: &Attention, batch: &Batch) {
        if op.queries.count == 0 {
            return;
        }
        let (layout, cache) = self.paged_cache(op.cache);
        let mut arguments = layout.for_attention(AttendArguments {
            queries: self.rows(op.queries),
            sinks: op.sinks.map_or(0, |sinks| self.vector_address(sinks)),
            output: self.rows(op.output),
            batch: self.batch_view(batch),
            cache,
            selected: op.selected.map_or(0, |selected| self.rows(selected)),
            window: op.window.length.min(NO_WINDOW as usize) as u32,
            is_chunked: op.window.is_chunked.into(),
            first_token: (op.first_token + op.keys.count - op.queries.count) as u32,
            tokens: op.queries.count as u32,
            scale: op.scale,
            ..Default::default()
        });
        let mut positions = depth_of(batch).min(op.window.length);
        if let Some((pattern, blocks)) = op.sparse {
            positions = positions.min(pattern.entries(positions));
            arguments.is_sparse = 1;
            arguments.pattern = pattern.into();
            arguments.blocks = self.paged_cache(blocks).1;
        }
        let plan = self.attention;
        plan.attend_in_parts(self.queue(), arguments, positions);
    }
}
