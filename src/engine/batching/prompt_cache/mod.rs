//! The prompt cache: a prefix tree of everything that has been computed, with one node for each page of the KV cache.
//!
//! A node's page is either in the pool that the model reads, or saved in host memory. Requests share the full pages of
//! a common prefix, and copy the page in which they diverge. A model with a recurrent or sliding-window state can only
//! resume where that state is known: at a *checkpoint*, or where an idle sequence stopped. Eviction takes the least
//! recently used first, and always takes a node before its parent.

mod transfer;

use std::collections::{BTreeMap, BTreeSet};

pub use transfer::Place;

use super::{Limits, Runner, shared_length};
use crate::backend::{Exchange, PAGE};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger};
use crate::model::Part;
use crate::os;

type NodeId = usize;
/// The root has no page, and is never evicted.
const ROOT: NodeId = 0;

/// A saved state.
struct Checkpoint {
    last_used: u64,
    state: Block<u8>,
}

#[derive(Default)]
struct Node {
    /// It tells the node from others that have had its id. That of an unused node is 0.
    serial: u64,
    parent: NodeId,
    children: Vec<NodeId>,
    tokens: Vec<u32>,
    /// The node's page in the pool. Without one, the page's contents are in `saved`.
    page: Option<u32>,
    saved: Block<u8>,
    /// How many running requests have this node in their sequence.
    users: usize,
    /// The tick of the cache's clock at which a request last released it.
    last_used: u64,
    /// The key is the number of this node's tokens that the state has seen.
    checkpoints: BTreeMap<usize, Checkpoint>,
}

/// A position in the tree: a node, and a number of its tokens.
type Position = (NodeId, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
enum SequenceUse {
    Busy,
    /// No request has the sequence. Its state is still that of this position, if the position is in the tree.
    Idle(Option<Position>),
}

/// The sequence of a running request: a path from the root of the tree.
pub struct CachedSequence {
    /// Which of the model's sequences it is.
    pub id: usize,
    /// How many tokens have been computed.
    pub length: usize,
    pub pages: Vec<u32>,
    nodes: Vec<NodeId>,
}

impl CachedSequence {
    /// The position after the last computed token.
    fn end(&self) -> Option<Position> {
        self.length.checked_sub(1).map(|last| (self.nodes[last / PAGE], last % PAGE + 1))
    }
}

/// How much of a prompt is in the cache.
#[derive(Default)]
pub struct PrefixMatch {
    /// The length of the longest prefix that has been computed before.
    pub shared: usize,
    /// The length of the longest prefix from which the model can resume. It is shorter if a checkpoint is missing.
    pub usable: usize,
    /// The nodes of the usable prefix.
    nodes: Vec<NodeId>,
}

/// The start of a page, on its way to a new node.
struct PageCopy {
    tokens: Vec<u32>,
    bytes: Vec<u8>,
    /// The checkpoint after those tokens. It moves with the copy, since the original may be evicted to make room.
    checkpoint: Option<Checkpoint>,
}

pub struct PromptCache {
    limits: Limits,
    nodes: Vec<Node>,
    unused_nodes: Vec<NodeId>,
    free_pages: Vec<u32>,
    sequences: Vec<SequenceUse>,
    /// The nodes that have a page in the pool and no users, ordered by their last use.
    evictable: BTreeSet<(u64, NodeId)>,
    /// What is in host memory, ordered by its last use. A position with 0 tokens stands for the node's page, and any
    /// other for a checkpoint.
    saved: BTreeSet<(u64, Position)>,
    saved_bytes: u64,
    clock: u64,
}

/// The host memory that saving a page or a state of this size takes, with an allowance for its node.
pub fn saving_cost(bytes: usize) -> u64 {
    (bytes as u64).next_multiple_of(os::page_bytes()) + os::page_bytes()
}

fn save(runner: &mut impl Runner, part: Part, bytes: usize) -> Result<Block<u8>> {
    let mut block = Ledger::real(true).allocate(Item::PromptCache, bytes)?;
    runner.exchange(part, Exchange::Save(&mut block))?;
    Ok(block)
}

impl PromptCache {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            nodes: vec![Node::default()],
            unused_nodes: Vec::new(),
            free_pages: (0..limits.pages as u32).rev().collect(),
            sequences: vec![SequenceUse::Idle(None); limits.sequences],
            evictable: BTreeSet::new(),
            saved: BTreeSet::new(),
            saved_bytes: 0,
            clock: 0,
        }
    }

    pub fn available_pages(&self) -> usize {
        self.free_pages.len() + self.evictable.len()
    }

    pub fn saved_bytes(&self) -> u64 {
        self.saved_bytes
    }

    /// Whether the model has a state, and the cache has room for `count` checkpoints of it.
    pub fn holds_checkpoints(&self, count: u64) -> bool {
        self.limits.state_bytes > 0 && count * saving_cost(self.limits.state_bytes) <= self.limits.cache_bytes
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn find(&self, tokens: &[u32]) -> PrefixMatch {
        let mut prefix = PrefixMatch::default();
        let mut best = ROOT;
        let mut to_visit = vec![(ROOT, 0)];
        while let Some((parent, start)) = to_visit.pop() {
            for &id in &self.nodes[parent].children {
                let shared = shared_length(&self.nodes[id].tokens, &tokens[start..]);
                let usable = self.resumable_tokens(id, shared);
                if usable > 0 && start + usable > prefix.usable {
                    prefix.usable = start + usable;
                    best = id;
                }
                prefix.shared = prefix.shared.max(start + shared);
                if shared == PAGE {
                    to_visit.push((id, start + PAGE));
                }
            }
        }
        while best != ROOT {
            prefix.nodes.push(best);
            best = self.nodes[best].parent;
        }
        prefix.nodes.reverse();
        prefix
    }

    /// The most tokens of a node, up to `shared`, after which the model can resume.
    fn resumable_tokens(&self, id: NodeId, shared: usize) -> usize {
        if self.limits.state_bytes == 0 {
            return shared;
        }
        let idle_states = self.sequences.iter().filter_map(|&sequence| match sequence {
            SequenceUse::Idle(Some((node, count))) if node == id && count <= shared => Some(count),
            _ => None,
        });
        let checkpoint = self.nodes[id].checkpoints.range(..=shared).next_back().map(|(&count, _)| count);
        idle_states.chain(checkpoint).max().unwrap_or(0)
    }

    /// How many of the available pages [`resume`](Self::resume) will take for a request of `length` tokens.
    pub fn pages_needed(&self, prefix: &PrefixMatch, length: usize) -> usize {
        let full_pages = &prefix.nodes[..prefix.usable / PAGE];
        length.div_ceil(PAGE) - full_pages.iter().filter(|&&id| self.nodes[id].users > 0).count()
    }

    /// Starts an idle sequence at the end of the usable prefix, with pages for `length` tokens.
    pub fn resume(
        &mut self,
        runner: &mut impl Runner,
        prefix: PrefixMatch,
        length: usize,
    ) -> Result<CachedSequence> {
        let PrefixMatch { usable, mut nodes, .. } = prefix;
        let position = nodes.last().map(|&id| (id, (usable - 1) % PAGE + 1));
        let sequence_id = self.resume_state(runner, position)?;
        // The request will write to a last page that is not full. It may do that in place only if no other request
        // has the page and nothing would be overwritten.
        let mut copy = None;
        if let Some((id, count @ ..PAGE)) = position
            && (self.nodes[id].users > 0 || self.nodes[id].tokens.len() > count)
        {
            copy = Some(self.copy_page(runner, id, count)?);
            nodes.pop();
        }
        let path = CachedSequence { id: sequence_id, length: usable, pages: Vec::new(), nodes };
        let sequence = self.take_path(runner, path, length)?;
        if let Some(PageCopy { tokens, bytes, checkpoint }) = copy {
            let id = sequence.nodes[usable / PAGE];
            runner.exchange(Part::Page(sequence.pages[usable / PAGE]), Exchange::Restore(&bytes))?;
            if let Some(checkpoint) = checkpoint {
                self.insert_checkpoint((id, tokens.len()), checkpoint);
            }
            self.nodes[id].tokens.extend(tokens);
        }
        Ok(sequence)
    }

    /// Becomes a user of the path's nodes, brings their pages into the pool, and adds pages for `length` tokens.
    fn take_path(
        &mut self,
        runner: &mut impl Runner,
        mut path: CachedSequence,
        length: usize,
    ) -> Result<CachedSequence> {
        for &id in &path.nodes {
            let node = &mut self.nodes[id];
            node.users += 1;
            self.evictable.remove(&(node.last_used, id));
            self.saved.remove(&(node.last_used, (id, 0)));
        }
        for &id in &path.nodes {
            path.pages.push(self.page_in_pool(runner, id)?);
        }
        let has_pages = self.extend(runner, &mut path, length)?;
        assert!(has_pages, "the caller has checked that there are enough pages");
        Ok(path)
    }

    fn read_page(&self, runner: &mut impl Runner, id: NodeId, bytes: &mut [u8]) -> Result<()> {
        match self.nodes[id].page {
            Some(page) => runner.exchange(Part::Page(page), Exchange::Save(bytes))?,
            None => bytes.copy_from_slice(&self.nodes[id].saved),
        }
        Ok(())
    }

    fn copy_page(&mut self, runner: &mut impl Runner, id: NodeId, count: usize) -> Result<PageCopy> {
        let mut bytes = vec![0; self.limits.page_bytes];
        self.read_page(runner, id, &mut bytes)?;
        let tokens = self.nodes[id].tokens[..count].to_vec();
        Ok(PageCopy { tokens, bytes, checkpoint: self.take_checkpoint((id, count)) })
    }

    /// Returns a node's page, after restoring it from host memory if it is there.
    fn page_in_pool(&mut self, runner: &mut impl Runner, id: NodeId) -> Result<u32> {
        if let Some(page) = self.nodes[id].page {
            return Ok(page);
        }
        let page = self.take_page(runner)?.expect("the scheduler has checked that there are enough pages");
        let saved = std::mem::take(&mut self.nodes[id].saved);
        runner.exchange(Part::Page(page), Exchange::Restore(&saved))?;
        self.saved_bytes -= saving_cost(self.limits.page_bytes);
        self.nodes[id].page = Some(page);
        Ok(page)
    }

    /// Takes an idle sequence, and brings its state to `position`.
    fn resume_state(&mut self, runner: &mut impl Runner, position: Option<Position>) -> Result<usize> {
        let idle = (0..self.sequences.len()).filter(|&index| self.sequences[index] != SequenceUse::Busy);
        // The best is one whose state is there already, then one with no useful state, then the least recently used.
        let sequence = idle.min_by_key(|&index| match self.sequences[index] {
            SequenceUse::Idle(end) if end == position => 0,
            SequenceUse::Idle(Some((id, _))) => 2 + self.nodes[id].last_used,
            _ => 1,
        });
        let sequence = sequence.expect("the scheduler has a free slot");
        let is_there = self.sequences[sequence] == SequenceUse::Idle(position);
        self.sequences[sequence] = SequenceUse::Busy;
        let now = self.tick();
        if let Some(position) = position
            && let Some(Checkpoint { state, .. }) = self.take_checkpoint(position)
        {
            if !is_there {
                runner.exchange(Part::State(sequence), Exchange::Restore(&state))?;
            }
            self.insert_checkpoint(position, Checkpoint { last_used: now, state });
        }
        Ok(sequence)
    }

    /// Takes a checkpoint out of the tree. Its bytes stay counted in `saved_bytes`.
    fn take_checkpoint(&mut self, (id, count): Position) -> Option<Checkpoint> {
        let checkpoint = self.nodes[id].checkpoints.remove(&count)?;
        self.saved.remove(&(checkpoint.last_used, (id, count)));
        Some(checkpoint)
    }

    fn insert_checkpoint(&mut self, (id, count): Position, checkpoint: Checkpoint) {
        self.saved.insert((checkpoint.last_used, (id, count)));
        self.nodes[id].checkpoints.insert(count, checkpoint);
    }

    /// Adds pages until the sequence has enough for `length` tokens. Returns false if the pool runs out first.
    pub fn extend(
        &mut self,
        runner: &mut impl Runner,
        sequence: &mut CachedSequence,
        length: usize,
    ) -> Result<bool> {
        while sequence.pages.len() * PAGE < length {
            let Some(page) = self.take_page(runner)? else { return Ok(false) };
            let parent = sequence.nodes.last().copied().unwrap_or(ROOT);
            let id = self.unused_nodes.pop().unwrap_or_else(|| {
                self.nodes.push(Node::default());
                self.nodes.len() - 1
            });
            let tokens = Vec::with_capacity(PAGE);
            let serial = self.tick();
            self.nodes[id] = Node { serial, parent, tokens, page: Some(page), users: 1, ..Node::default() };
            self.nodes[parent].children.push(id);
            sequence.nodes.push(id);
            sequence.pages.push(page);
        }
        Ok(true)
    }

    /// Takes a free page of the pool, or else evicts the least recently used node, to host memory if there is room.
    fn take_page(&mut self, runner: &mut impl Runner) -> Result<Option<u32>> {
        if let Some(page) = self.free_pages.pop() {
            return Ok(Some(page));
        }
        let Some((last_used, id)) = self.evictable.pop_first() else { return Ok(None) };
        let page = self.nodes[id].page.take().expect("an evictable node has a page in the pool");
        let cost = saving_cost(self.limits.page_bytes);
        let has_room = self.make_room(cost, last_used);
        // The node now counts as saved even if there is no room, because `remove_subtree` subtracts its cost.
        self.saved_bytes += cost;
        if has_room {
            self.nodes[id].saved = save(runner, Part::Page(page), self.limits.page_bytes)?;
            self.saved.insert((last_used, (id, 0)));
        } else {
            self.remove_subtree(id);
        }
        Ok(Some(page))
    }

    /// Evicts from host memory what was last used before `tick`, until `bytes` more fit. Returns whether they do.
    fn make_room(&mut self, bytes: u64, tick: u64) -> bool {
        while bytes <= self.limits.cache_bytes
            && self.saved_bytes + bytes > self.limits.cache_bytes
            && let Some(&(last_used, (id, count))) = self.saved.first()
            && last_used < tick
        {
            if count == 0 {
                self.remove_subtree(id);
            } else {
                self.take_checkpoint((id, count));
                self.saved_bytes -= saving_cost(self.limits.state_bytes);
            }
        }
        self.saved_bytes + bytes <= self.limits.cache_bytes
    }

    /// Removes a node that has no users, with all of its descendants.
    fn remove_subtree(&mut self, root: NodeId) {
        let parent = self.nodes[root].parent;
        self.nodes[parent].children.retain(|&child| child != root);
        let mut to_remove = vec![root];
        while let Some(id) = to_remove.pop() {
            let node = std::mem::take(&mut self.nodes[id]);
            to_remove.extend(node.children);
            self.unused_nodes.push(id);
            self.evictable.remove(&(node.last_used, id));
            self.saved.remove(&(node.last_used, (id, 0)));
            match node.page {
                Some(page) => self.free_pages.push(page),
                None => self.saved_bytes -= saving_cost(self.limits.page_bytes),
            }
            for (count, checkpoint) in node.checkpoints {
                self.saved.remove(&(checkpoint.last_used, (id, count)));
                self.saved_bytes -= saving_cost(self.limits.state_bytes);
            }
            for sequence in &mut self.sequences {
                if matches!(*sequence, SequenceUse::Idle(Some((end, _))) if end == id) {
                    *sequence = SequenceUse::Idle(None);
                }
            }
        }
    }

    /// Appends tokens that have been computed to the sequence.
    pub fn record(&mut self, sequence: &mut CachedSequence, tokens: &[u32]) {
        for &token in tokens {
            self.nodes[sequence.nodes[sequence.length / PAGE]].tokens.push(token);
            sequence.length += 1;
        }
    }

    /// Saves the sequence's state, unless the model has none or it is larger than the cache.
    pub fn checkpoint(&mut self, runner: &mut impl Runner, sequence: &CachedSequence) -> Result<()> {
        let now = self.tick();
        if self.holds_checkpoints(1)
            && let Some(position) = self.make_room_for_checkpoint(sequence, now)
        {
            let state = save(runner, Part::State(sequence.id), self.limits.state_bytes)?;
            self.add_checkpoint(position, Checkpoint { last_used: now, state });
        }
        Ok(())
    }

    /// Returns the sequence's end, if that has no checkpoint yet and there is now room for one.
    fn make_room_for_checkpoint(&mut self, sequence: &CachedSequence, now: u64) -> Option<Position> {
        let (id, count) = sequence.end()?;
        let is_new = !self.nodes[id].checkpoints.contains_key(&count);
        (is_new && self.make_room(saving_cost(self.limits.state_bytes), now)).then_some((id, count))
    }

    /// Inserts a checkpoint whose bytes have not been counted yet.
    fn add_checkpoint(&mut self, position: Position, checkpoint: Checkpoint) {
        self.insert_checkpoint(position, checkpoint);
        self.saved_bytes += saving_cost(self.limits.state_bytes);
    }

    /// Ends a request's use of its sequence. The nodes stay in the tree until they are evicted. Without
    /// `has_state`, the sequence's recurrent and sliding-window state does not match its tokens, and is dropped.
    pub fn release(&mut self, sequence: CachedSequence, has_state: bool) {
        self.sequences[sequence.id] = SequenceUse::Idle(sequence.end().filter(|_| has_state));
        self.release_nodes(&sequence.nodes);
    }

    fn release_nodes(&mut self, path: &[NodeId]) {
        // Going backwards makes a parent more recently used than its children, so it is evicted after them.
        for &id in path.iter().rev() {
            let now = self.tick();
            let node = &mut self.nodes[id];
            node.users -= 1;
            node.last_used = now;
            if node.tokens.is_empty() {
                self.remove_subtree(id);
            } else if node.users == 0 {
                self.evictable.insert((now, id));
            }
        }
    }
}
