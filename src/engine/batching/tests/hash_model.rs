//! A model whose one logit is a hash of all that it can see, so that any wrong page or state shows.

use super::*;

pub const LONG_BATCH_STEPS: usize = 4;

pub fn hash(state: u32, token: u32) -> u32 {
    (state.wrapping_mul(1_000_003) ^ token).wrapping_add(7) % (1 << 23)
}

pub fn answer(seen: u32) -> u32 {
    seen / 7 % VOCABULARY
}

/// What a drafter predicts. It is wrong about once in 11 times.
pub fn drafted_token(seen: u32) -> u32 {
    (answer(seen) + u32::from(seen.is_multiple_of(11))) % VOCABULARY
}

pub struct HashModel {
    pub limits: Limits,
    pub pool: Vec<[u32; PAGE]>,
    pub states: Vec<u32>,
    /// For each sequence that may be rolled back, its state after each token of its run.
    pub held: Vec<Option<Vec<u32>>>,
    /// The same for its last such run.
    pub checkpoints: Vec<Vec<u32>>,
    pub draft_model: Option<Box<HashModel>>,
    pub is_draft_model: bool,
    /// The logit after each token of the last batch, if it is among the outputs.
    pub outputs: Vec<Option<u32>>,
    pub logits: Vec<f32>,
    pub best: Vec<Candidate>,
    pub batches: Vec<Vec<usize>>,
    /// The steps that the long batch has done, its sequence, and that sequence's state before it.
    pub long_batch: Option<(usize, usize, u32)>,
    pub fails: bool,
}

impl Runner for HashModel {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn thread_pool(&self) -> ThreadPool {
        static POOL: std::sync::LazyLock<ThreadPool> =
            std::sync::LazyLock::new(|| ThreadPool::new(2, &[]).unwrap());
        POOL.clone()
    }

    fn run(&mut self, runs: &[Run], tokens: &[u32], outputs: usize) -> Result<()> {
        if let Some((_, sequence, state)) = self.long_batch.take_if(|(steps, ..)| *steps == LONG_BATCH_STEPS)
        {
            assert!(runs.len() == 1 && runs[0].sequence == sequence && outputs <= 1);
            self.states[sequence] = state;
        } else {
            assert!(tokens.len() <= self.limits.batch);
        }
        self.batches.push(runs.iter().map(|run| run.tokens).collect());
        self.outputs = vec![None; tokens.len()];
        let steps =
            runs.iter().flat_map(|run| (run.position..run.position + run.tokens).map(move |at| (run, at)));
        for (row, ((run, at), &token)) in steps.zip(tokens).enumerate() {
            self.pool[run.pages[at / PAGE] as usize][at % PAGE] = token;
            self.states[run.sequence] = hash(if at == 0 { 0 } else { self.states[run.sequence] }, token);
            if let Some(states) = &mut self.held[run.sequence] {
                states.push(self.states[run.sequence]);
            }
            if row >= tokens.len() - outputs {
                let seen =
                    run.pages.iter().flat_map(|&page| self.pool[page as usize]).take(at + 1).fold(0, hash);
                assert!(self.limits.state_bytes == 0 || self.states[run.sequence] == seen);
                self.outputs[row] = Some(seen);
            }
        }
        if self.fails { Err(Error::Gpu("it fell off the bus".into())) } else { Ok(()) }
    }

    fn run_to_logits(&mut self, runs: &[Run], tokens: &[u32], head: Head) -> Result<Logits<'_>> {
        self.run(runs, tokens, head.rows)?;
        self.logits_at(&Vec::from_iter(tokens.len() - head.rows..tokens.len()), head.detail)
    }

    /// The state is wrong from the first step until the batch is run.
    fn advance_long_batch(&mut self, run: Run, tokens: &[u32], step: usize) -> Result<bool> {
        assert!(tokens.len() <= self.limits.long_batch);
        let state = std::mem::replace(&mut self.states[run.sequence], 1);
        let (steps, sequence, _) = self.long_batch.get_or_insert((0, run.sequence, state));
        assert_eq!((*steps, *sequence), (step, run.sequence));
        *steps += 1;
        if self.fails {
            Err(Error::Gpu("it fell off the bus".into()))
        } else {
            Ok(*steps == LONG_BATCH_STEPS)
        }
    }

    fn abandon_long_batch(&mut self) {
        self.long_batch = None;
    }

    fn finish_promotions(&mut self) -> Result<()> {
        Ok(())
    }

    fn logits_at(&mut self, indices: &[usize], detail: Detail) -> Result<Logits<'_>> {
        assert!((1..=self.limits.logit_rows).contains(&indices.len()));
        if self.is_draft_model {
            let best = |&index: &usize| {
                let mut row = [Candidate { logit: f32::NEG_INFINITY, token: 0 }; TOP_LOGITS];
                row[0] = Candidate { logit: 1.0, token: drafted_token(self.outputs[index].unwrap()) };
                row
            };
            self.best = indices.iter().flat_map(best).collect();
            return Ok(Logits::Top(&self.best));
        }
        let row = |&index: &usize| [self.outputs[index].unwrap() as f32; VOCABULARY as usize];
        self.logits = indices.iter().flat_map(row).collect();
        let best = |row: &[f32]| [Candidate { logit: row[0], token: 0 }; TOP_LOGITS];
        self.best = self.logits.chunks(VOCABULARY as usize).flat_map(best).collect();
        Ok(if detail == Detail::Top { Logits::Top(&self.best) } else { Logits::All(&self.logits) })
    }

    fn exchange(&mut self, part: Part, bytes: Exchange) -> Result<()> {
        let own: &mut [u8] = match part {
            Part::Page(page) => bytemuck::cast_slice_mut(&mut self.pool[page as usize]),
            Part::State(sequence) => bytemuck::bytes_of_mut(&mut self.states[sequence]),
        };
        match bytes {
            Exchange::Save(bytes) => bytes.copy_from_slice(own),
            Exchange::Restore(bytes) => own.copy_from_slice(bytes),
        }
        Ok(())
    }

    /// The head sees the tokens that it has drafted.
    fn draft(
        &mut self,
        runs: &[Run],
        tokens: &[u32],
        _: Detail,
        visit: impl FnOnce(Logits) -> Result<()>,
    ) -> Result<()> {
        self.logits.clear();
        for (Run { position, pages, .. }, &token) in runs.iter().zip(tokens) {
            self.pool[pages[position / PAGE] as usize][position % PAGE] = token;
            let seen =
                pages.iter().flat_map(|&page| self.pool[page as usize]).take(position + 1).fold(0, hash);
            let drafted = drafted_token(seen);
            self.logits
                .extend((0..VOCABULARY).map(|token| f32::from(token == drafted) * (1 + seen % 5) as f32));
        }
        visit(Logits::All(&self.logits))
    }

    fn hold(&mut self, sequence: usize) {
        assert!(self.held[sequence].replace(Vec::new()).is_none());
    }

    fn keep(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let states = self.held[sequence].take().unwrap();
        assert!(states.len() <= self.limits.speculation.most_tokens() + 1);
        self.states[sequence] = states[tokens - 1];
        self.checkpoints[sequence] = states;
        Ok(())
    }

    fn draft_model(&mut self) -> &mut Self {
        self.draft_model.as_mut().unwrap()
    }

    fn rewind(&mut self, kept: Run) -> Result<()> {
        let states = &self.checkpoints[kept.sequence];
        assert!(states.len() > 1);
        self.states[kept.sequence] = states[kept.tokens - 1];
        Ok(())
    }
}
