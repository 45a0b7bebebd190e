//! What the prompt cache on disk needs of the one in memory: to copy entries out, and to put a prefix in.

use super::{CachedSequence, Checkpoint, NodeId, PrefixMatch, PromptCache, ROOT};
use crate::backend::PAGE;
use crate::engine::batching::Runner;
use crate::error::Result;
use crate::ledger::Block;

/// A position in the tree that can be kept while the tree changes.
#[derive(Clone, Copy)]
pub struct Place {
    node: NodeId,
    serial: u64,
    /// The number of the node's tokens before it.
    count: usize,
}

impl PromptCache {
    /// The place after the first `length` tokens of a sequence, of which there must be some.
    pub fn place(&self, sequence: &CachedSequence, length: usize) -> Place {
        let node = sequence.nodes[(length - 1) / PAGE];
        Place { node, serial: self.nodes[node].serial, count: (length - 1) % PAGE + 1 }
    }

    /// Whether the place's page is still there, and with `with_state` also any state that the model needs there.
    pub fn has(&self, place: Place, with_state: bool) -> bool {
        let node = &self.nodes[place.node];
        let lacks_state = self.limits.state_bytes > 0 && !node.checkpoints.contains_key(&place.count);
        node.serial == place.serial && !(with_state && lacks_state)
    }

    pub fn state_at(&self, place: Place) -> &[u8] {
        &self.nodes[place.node].checkpoints[&place.count].state
    }

    /// Copies the page that the place is in.
    pub fn copy_out(&self, runner: &mut impl Runner, place: Place, bytes: &mut [u8]) -> Result<()> {
        self.read_page(runner, place.node, bytes)
    }

    /// Makes a path with pages for all of `tokens`, unless the pool lacks them. Its length is that of the full pages
    /// that the tree had already. It has none of the model's sequences, so it can only be filled from outside.
    pub fn begin_restore(
        &mut self,
        runner: &mut impl Runner,
        tokens: &[u32],
    ) -> Result<Option<CachedSequence>> {
        let mut nodes = Vec::new();
        for page in tokens.chunks_exact(PAGE) {
            let children = &self.nodes[nodes.last().copied().unwrap_or(ROOT)].children;
            let Some(&id) = children.iter().find(|&&id| self.nodes[id].tokens == page) else { break };
            nodes.push(id);
        }
        let length = nodes.len() * PAGE;
        let prefix = PrefixMatch { shared: length, usable: length, nodes };
        if self.pages_needed(&prefix, tokens.len()) > self.available_pages() {
            return Ok(None);
        }
        let path = CachedSequence { id: usize::MAX, length, pages: Vec::new(), nodes: prefix.nodes };
        self.take_path(runner, path, tokens.len()).map(Some)
    }

    /// Adds the path to the tree as far as `tokens`, which its pages now hold, with the state that follows them.
    pub fn end_restore(&mut self, mut path: CachedSequence, tokens: &[u32], state: Option<Block<u8>>) {
        let new_tokens = &tokens[path.length..];
        self.record(&mut path, new_tokens);
        let now = self.tick();
        if let Some(state) = state
            && let Some(position) = self.make_room_for_checkpoint(&path, now)
        {
            self.add_checkpoint(position, Checkpoint { last_used: now, state });
        }
        self.release_nodes(&path.nodes);
    }
}
