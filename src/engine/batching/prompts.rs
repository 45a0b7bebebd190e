//! All that has been computed and not yet forgotten: a tree with a node for each page of tokens.
//!
//! A node's page is in the pool, or saved in host memory. Requests share the full pages of a common prefix, and copy
//! the page in which they part. A model with a state can resume only at a *checkpoint*: a saved state, or the one
//! that an idle sequence was left with. The least recently used goes first, and a node always before its parent.

use std::collections::{BTreeMap, BTreeSet};

use super::{Limits, Runner, shared_length};
use crate::backend::{Exchange, PAGE};
use crate::error::Result;
use crate::ledger::{Block, Item, Ledger, PAGE_BYTES};
use crate::model::Part;

type NodeId = usize;
/// It has no page, and is never evicted.
const ROOT: NodeId = 0;

#[derive(Default)]
struct Node {
    parent: NodeId,
    children: Vec<NodeId>,
    tokens: Vec<u32>,
    /// In the pool, or else `saved`.
    page: Option<u32>,
    saved: Block<u8>,
    users: usize,
    /// When its last user left.
    stamp: u64,
    /// By the count of this node's tokens that they have seen, each with its own stamp.
    checkpoints: BTreeMap<usize, (u64, Block<u8>)>,
}

/// A count of a node's tokens.
type Place = (NodeId, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sequence {
    Busy,
    /// With where its state stands.
    Idle(Option<Place>),
}

/// What a running request holds.
pub struct Path {
    pub sequence: usize,
    /// The tokens that have been computed.
    pub length: usize,
    pub pages: Vec<u32>,
    nodes: Vec<NodeId>,
}

/// What is known of a prompt.
#[derive(Default)]
pub struct Found {
    /// Its tokens that have been computed before, and those from which it can resume.
    pub shared: usize,
    pub usable: usize,
    /// Of the usable ones.
    nodes: Vec<NodeId>,
}

pub struct Prompts {
    limits: Limits,
    nodes: Vec<Node>,
    unused_nodes: Vec<NodeId>,
    free_pages: Vec<u32>,
    sequences: Vec<Sequence>,
    /// By stamp: the nodes without users that are in the pool, and what is saved. A place of 0 is the node's page.
    evictable: BTreeSet<(u64, NodeId)>,
    saved: BTreeSet<(u64, Place)>,
    saved_bytes: u64,
    clock: u64,
}

/// What saving so many bytes costs, with the node.
pub fn cost(bytes: usize) -> u64 {
    (bytes as u64).next_multiple_of(PAGE_BYTES) + PAGE_BYTES
}

fn save(runner: &mut impl Runner, part: Part, bytes: usize) -> Result<Block<u8>> {
    let mut block = Ledger::real(true).allocate(Item::PromptCache, bytes)?;
    runner.exchange(part, Exchange::Save(&mut block)).map(|()| block)
}

impl Prompts {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            nodes: vec![Node::default()],
            unused_nodes: Vec::new(),
            free_pages: (0..limits.pages as u32).rev().collect(),
            sequences: vec![Sequence::Idle(None); limits.sequences],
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

    /// Whether the model has a state, and the cache room for `count` of them.
    pub fn saves_states(&self, count: u64) -> bool {
        self.limits.state_bytes > 0 && count * cost(self.limits.state_bytes) <= self.limits.cache_bytes
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn find(&self, tokens: &[u32]) -> Found {
        let (mut found, mut best, mut open) = (Found::default(), ROOT, vec![(ROOT, 0)]);
        while let Some((parent, start)) = open.pop() {
            for &id in &self.nodes[parent].children {
                let shared = shared_length(&self.nodes[id].tokens, &tokens[start..]);
                let resting = self.sequences.iter().filter_map(|&sequence| match sequence {
                    Sequence::Idle(Some((node, count))) if node == id && count <= shared => Some(count),
                    _ => None,
                });
                let checkpoint =
                    self.nodes[id].checkpoints.range(..=shared).next_back().map(|(&count, _)| count);
                let usable = if self.limits.state_bytes == 0 {
                    shared
                } else {
                    resting.chain(checkpoint).max().unwrap_or(0)
                };
                if usable > 0 && start + usable > found.usable {
                    (found.usable, best) = (start + usable, id);
                }
                found.shared = found.shared.max(start + shared);
                open.extend((shared == PAGE).then_some((id, start + PAGE)));
            }
        }
        let ancestors = std::iter::successors(Some(best), |&id| Some(self.nodes[id].parent));
        found.nodes = ancestors.take_while(|&id| id != ROOT).collect();
        found.nodes.reverse();
        found
    }

    /// How many of the available pages [`adopt`](Self::adopt) will take for a request of `length` tokens.
    pub fn pages_needed(&self, found: &Found, length: usize) -> usize {
        length.div_ceil(PAGE)
            - found.nodes[..found.usable / PAGE].iter().filter(|&&id| self.nodes[id].users > 0).count()
    }

    /// Starts an idle sequence from what was found, with pages for `length` tokens.
    pub fn adopt(
        &mut self,
        runner: &mut impl Runner,
        Found { usable, mut nodes, .. }: Found,
        length: usize,
    ) -> Result<Path> {
        let place = nodes.last().map(|&id| (id, (usable - 1) % PAGE + 1));
        let sequence = self.resume_state(runner, place)?;
        // A last page that is not full will be written to, which only its sole owner may do, and only at its end.
        let mut copy = None;
        if let Some((id, count @ ..PAGE)) = place
            && let node = &self.nodes[id]
            && (node.users > 0 || node.tokens.len() > count)
        {
            let mut bytes = vec![0; self.limits.page_bytes];
            match node.page {
                Some(page) => runner.exchange(Part::Page(page), Exchange::Save(&mut bytes))?,
                None => bytes.copy_from_slice(&node.saved),
            }
            copy = Some((node.tokens[..count].to_vec(), bytes));
            nodes.pop();
        }
        for &id in &nodes {
            let node = &mut self.nodes[id];
            node.users += 1;
            self.evictable.remove(&(node.stamp, id));
            self.saved.remove(&(node.stamp, (id, 0)));
        }
        let mut path = Path { sequence, length: usable, pages: Vec::new(), nodes };
        for &id in &path.nodes {
            if self.nodes[id].page.is_none() {
                let page = self.take_page(runner)?.expect("the pages were counted");
                runner.exchange(
                    Part::Page(page),
                    Exchange::Restore(&std::mem::take(&mut self.nodes[id].saved)),
                )?;
                self.saved_bytes -= cost(self.limits.page_bytes);
                self.nodes[id].page = Some(page);
            }
            path.pages.extend(self.nodes[id].page);
        }
        assert!(self.extend(runner, &mut path, length)?, "the pages were counted");
        if let Some((tokens, bytes)) = copy {
            runner.exchange(Part::Page(path.pages[usable / PAGE]), Exchange::Restore(&bytes))?;
            self.nodes[path.nodes[usable / PAGE]].tokens = tokens;
        }
        Ok(path)
    }

    /// Takes an idle sequence, with its state at `place`.
    fn resume_state(&mut self, runner: &mut impl Runner, place: Option<Place>) -> Result<usize> {
        let idle = (0..self.sequences.len()).filter(|&index| self.sequences[index] != Sequence::Busy);
        // One that is there already, or else the one with the stalest state.
        let sequence = idle.min_by_key(|&index| match self.sequences[index] {
            Sequence::Idle(rest) if rest == place => 0,
            Sequence::Idle(Some((id, _))) => 2 + self.nodes[id].stamp,
            _ => 1,
        });
        let sequence = sequence.expect("a sequence is idle");
        let was_there =
            std::mem::replace(&mut self.sequences[sequence], Sequence::Busy) == Sequence::Idle(place);
        let now = self.tick();
        if let Some(place @ (id, count)) = place
            && let Some((stamp, state)) = self.nodes[id].checkpoints.get_mut(&count)
        {
            self.saved.remove(&(std::mem::replace(stamp, now), place));
            self.saved.insert((now, place));
            if !was_there {
                runner.exchange(Part::State(sequence), Exchange::Restore(state))?;
            }
        }
        Ok(sequence)
    }

    /// Adds pages until there are enough for `length` tokens, and says whether there were.
    pub fn extend(&mut self, runner: &mut impl Runner, path: &mut Path, length: usize) -> Result<bool> {
        while path.pages.len() * PAGE < length {
            let Some(page) = self.take_page(runner)? else { return Ok(false) };
            let (parent, id) = (
                path.nodes.last().copied().unwrap_or(ROOT),
                self.unused_nodes.pop().unwrap_or(self.nodes.len()),
            );
            self.nodes.resize_with(self.nodes.len().max(id + 1), Node::default);
            let tokens = Vec::with_capacity(PAGE);
            self.nodes[id] = Node { parent, tokens, page: Some(page), users: 1, ..Node::default() };
            self.nodes[parent].children.push(id);
            path.nodes.push(id);
            path.pages.push(page);
        }
        Ok(true)
    }

    fn take_page(&mut self, runner: &mut impl Runner) -> Result<Option<u32>> {
        if self.free_pages.is_empty()
            && let Some((stamp, id)) = self.evictable.pop_first()
        {
            let (page, bytes) =
                (self.nodes[id].page.take().expect("it is in the pool"), self.limits.page_bytes);
            // While it is in neither place, its cost is held for it.
            let has_room = self.make_room(cost(bytes), stamp);
            self.saved_bytes += cost(bytes);
            if has_room {
                self.nodes[id].saved = save(runner, Part::Page(page), bytes)?;
                self.saved.insert((stamp, (id, 0)));
            } else {
                self.forget(id);
            }
            self.free_pages.push(page);
        }
        Ok(self.free_pages.pop())
    }

    /// Forgets what was saved and last used before `stamp`, until `bytes` more fit. Says whether they do.
    fn make_room(&mut self, bytes: u64, stamp: u64) -> bool {
        while bytes <= self.limits.cache_bytes
            && self.saved_bytes + bytes > self.limits.cache_bytes
            && let Some(&(used, (id, count))) = self.saved.first().filter(|oldest| oldest.0 < stamp)
        {
            if count == 0 {
                self.forget(id);
            } else {
                self.saved.remove(&(used, (id, count)));
                self.nodes[id].checkpoints.remove(&count);
                self.saved_bytes -= cost(self.limits.state_bytes);
            }
        }
        self.saved_bytes + bytes <= self.limits.cache_bytes
    }

    /// Removes a node that has no users, with all that follows it.
    fn forget(&mut self, first: NodeId) {
        let parent = self.nodes[first].parent;
        self.nodes[parent].children.retain(|&child| child != first);
        let mut open = vec![first];
        while let Some(id) = open.pop() {
            let Node { children, page, stamp, checkpoints, .. } = std::mem::take(&mut self.nodes[id]);
            open.extend(children);
            self.unused_nodes.push(id);
            self.evictable.remove(&(stamp, id));
            self.saved.remove(&(stamp, (id, 0)));
            match page {
                Some(page) => self.free_pages.push(page),
                None => self.saved_bytes -= cost(self.limits.page_bytes),
            }
            for (count, (stamp, _)) in checkpoints {
                self.saved.remove(&(stamp, (id, count)));
                self.saved_bytes -= cost(self.limits.state_bytes);
            }
            for sequence in &mut self.sequences {
                if matches!(*sequence, Sequence::Idle(Some((node, _))) if node == id) {
                    *sequence = Sequence::Idle(None);
                }
            }
        }
    }

    /// Notes that these tokens have been computed.
    pub fn record(&mut self, path: &mut Path, tokens: &[u32]) {
        for &token in tokens {
            self.nodes[path.nodes[path.length / PAGE]].tokens.push(token);
            path.length += 1;
        }
    }

    /// Saves the sequence's state, unless it has none or that is larger than the cache.
    pub fn checkpoint(&mut self, runner: &mut impl Runner, path: &Path) -> Result<()> {
        let (now, bytes) = (self.tick(), self.limits.state_bytes);
        if let Some(place @ (id, count)) = path.place().filter(|_| self.saves_states(1))
            && !self.nodes[id].checkpoints.contains_key(&count)
            && self.make_room(cost(bytes), now)
        {
            self.nodes[id].checkpoints.insert(count, (now, save(runner, Part::State(path.sequence), bytes)?));
            self.saved.insert((now, place));
            self.saved_bytes += cost(bytes);
        }
        Ok(())
    }

    pub fn release(&mut self, path: Path) {
        self.sequences[path.sequence] = Sequence::Idle(path.place());
        for &id in path.nodes.iter().rev() {
            let now = self.tick();
            let node = &mut self.nodes[id];
            (node.users, node.stamp) = (node.users - 1, now);
            if node.tokens.is_empty() {
                self.forget(id);
            } else if node.users == 0 {
                self.evictable.insert((now, id));
            }
        }
    }
}

impl Path {
    fn place(&self) -> Option<Place> {
        self.length.checked_sub(1).map(|last| (self.nodes[last / PAGE], last % PAGE + 1))
    }
}
