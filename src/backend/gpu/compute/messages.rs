//! A card's side of a short pass: its inputs, messages and results, which all go through the mailbox.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::fusion::{Fused, Work};
use super::kernels::*;
use super::queue::{Mode, Queue};
use super::{Gpu, Loaded};
use crate::backend::gpu::driver::{Address, Event};
use crate::backend::gpu::mailbox::{ENTRY_WORDS, MAX_INPUTS, Mailbox, Message};
use crate::backend::{Batch, Region, Rows};
use crate::error::Result;

/// How long a kernel waits for a flag. A display's watchdog would end it after two seconds.
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_WITH_WATCHDOG: Duration = Duration::from_millis(1500);
/// A block of a copy through the mailbox takes so many words, unless there would be more blocks than the second.
const BLOCK_WORDS: usize = 4096;
const MAX_BLOCKS: usize = 16;
/// So many of a pass's inputs are fetched side by side.
const PARALLEL_INPUTS: usize = 8;

/// A card's connection to the mailbox.
pub struct Port {
    mailbox: Arc<Mailbox>,
    card: usize,
    address: Address,
    /// In the hand-off by events, these stand for its last two messages.
    sent: [Event; 2],
    /// While it collects a pass's inputs: how many there are, and where the next one's words go in the list.
    inputs: Option<(usize, usize)>,
    /// A region whose values have come with the last pass's results, and where they are.
    delivered: Option<(Region, Message)>,
}

impl Port {
    fn address_of(&self, word: usize) -> Address {
        self.address + (word * size_of::<u32>()) as u64
    }

    /// Adds an entry to the list of inputs, if that is open and has room. Returns the place for its words.
    fn add_input(&mut self, to: Address, count: usize) -> Option<&mut [u32]> {
        let (entries, start) = self.inputs?;
        // SAFETY: the list is open only between passes, when no kernel reads it.
        let list = unsafe { &mut *self.mailbox.words(self.mailbox.input_list(self.card)) };
        if entries == MAX_INPUTS || start + count > list.len() {
            return None;
        }
        let entry =
            InputEntry { low: to as u32, high: (to >> 32) as u32, start: start as u32, count: count as u32 };
        list[0] = entries as u32 + 1;
        list[(1 + entries) * ENTRY_WORDS..][..ENTRY_WORDS].copy_from_slice(bytemuck::cast_slice(&[entry]));
        self.inputs = Some((entries + 1, start + count));
        Some(&mut list[start..start + count])
    }
}

fn blocks_for(parts: &[MessagePart]) -> usize {
    let words: usize = parts.iter().map(|part| part.count as usize).sum();
    words.div_ceil(BLOCK_WORDS).clamp(1, MAX_BLOCKS)
}

impl Queue {
    pub fn receive(&mut self, arguments: &ReceiveArguments) {
        self.launch(RECEIVE, [blocks_for(&arguments.parts), 1, 1], 0, arguments);
    }
}

impl Gpu {
    /// Connects it to the mailbox, as the card with this index.
    pub fn connect(&mut self, mailbox: &Arc<Mailbox>, card: usize) -> Result<()> {
        let own = Arc::clone(&self.queue().card);
        self.port = Some(Port {
            mailbox: Arc::clone(mailbox),
            card,
            address: mailbox.address_on(&own)?,
            sent: [Event::new(&own.context)?, Event::new(&own.context)?],
            inputs: None,
            delivered: None,
        });
        Ok(())
    }

    fn port(&mut self) -> &mut Port {
        self.port.as_mut().expect("only a connected card takes part in a short pass")
    }

    /// Lets `fill` write `count` values, which are on the card at `to` for the kernels that are launched from now on.
    pub(super) fn post<T: Pod>(
        &mut self,
        to: Address,
        count: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        let words = count * size_of::<T>() / size_of::<u32>();
        if let Some(cells) = self.port.as_mut().and_then(|port| port.add_input(to, words)) {
            return fill(bytemuck::cast_slice_mut(cells));
        }
        let Loaded { queue, inbox, .. } = self.loaded();
        assert_eq!(queue.mode(), Mode::Launching, "a recording has no copies");
        inbox.post(queue.stream()?, to, count, fill)
    }

    /// From now on, what the host writes waits in the mailbox for [`fetch_inputs`](Self::fetch_inputs).
    pub fn open_inputs(&mut self) {
        let port = self.port();
        port.inputs = Some((0, (1 + MAX_INPUTS) * ENTRY_WORDS));
        // SAFETY: no pass is under way, and so no kernel reads the list.
        unsafe { (*port.mailbox.words(port.mailbox.input_list(port.card)))[0] = 0 };
    }

    /// Adds the batch's description as the last input.
    pub fn close_inputs(&mut self, batch: &Batch) {
        self.batch_view(batch);
        self.port().inputs = None;
    }

    /// The first launch of a short pass of so many tokens.
    pub fn fetch_inputs(&mut self, tokens: usize) {
        let port = self.port();
        let list = port.address_of(port.mailbox.input_list(port.card).start);
        self.queue().launch(
            FETCH_INPUTS,
            [tokens.min(MAX_BLOCKS), PARALLEL_INPUTS, 1],
            0,
            &InputsArguments { list },
        );
    }

    /// A part that is not wanted gets no address.
    fn parts(&self, regions: &[Region], is_wanted: impl Fn(usize) -> bool) -> [MessagePart; MESSAGE_PARTS] {
        let mut parts = [MessagePart::default(); MESSAGE_PARTS];
        for (index, &region) in regions.iter().enumerate().filter(|(_, region)| region.words > 0) {
            let words = if is_wanted(index) { self.region(region) } else { 0 };
            parts[index] = MessagePart { words, count: region.words as u32, unused: 0 };
        }
        parts
    }

    /// Has the card fill its message with these regions, one after another, and then raise its flag.
    pub fn send_message(&mut self, message: Message, regions: &[Region]) {
        let parts = self.parts(regions, |_| true);
        let counter = self.address(0);
        let port = self.port();
        let arguments = SendArguments {
            parts,
            contents: port.address_of(message.start),
            flag: port.address_of(port.mailbox.flag_word(message.sender)),
            counter,
            number: message.number,
            unused: 0,
        };
        self.queue().launch(SEND, [blocks_for(&parts), 1, 1], 0, &arguments);
    }

    fn receive_arguments(
        &mut self,
        message: Message,
        parts: [MessagePart; MESSAGE_PARTS],
        awaits_flag: bool,
    ) -> ReceiveArguments {
        let has_watchdog = self.card().is_some_and(|card| card.facts.has_watchdog);
        let port = self.port();
        ReceiveArguments {
            parts,
            contents: port.address_of(message.start),
            flag: if awaits_flag { port.address_of(port.mailbox.flag_word(message.sender)) } else { 0 },
            failure: port.address_of(Mailbox::FAILURE_WORD),
            patience_nanoseconds: if has_watchdog { PATIENCE_WITH_WATCHDOG } else { PATIENCE }.as_nanos()
                as u64,
            number: message.number,
            ..Default::default()
        }
    }

    /// Copies a message into the regions that it was sent from, all but the one with the index `skipped`.
    pub fn receive_message(
        &mut self,
        message: Message,
        regions: &[Region],
        skipped: Option<usize>,
        awaits_flag: bool,
    ) {
        let parts = self.parts(regions, |index| Some(index) != skipped);
        let arguments = self.receive_arguments(message, parts, awaits_flag);
        self.queue().receive(&arguments);
    }

    /// Adds a message of floats to `sums`.
    pub fn add_message(&mut self, message: Message, sums: Rows, awaits_flag: bool) {
        let parts = self.parts(&[sums.region()], |_| true);
        let arguments = ReceiveArguments { adds: 1, ..self.receive_arguments(message, parts, awaits_flag) };
        self.hold(Fused::new(Work::AddReceived(arguments, sums)));
    }

    fn event_of(&self, message: Message) -> &Event {
        &self.port.as_ref().expect("only a connected card sends").sent[message.number as usize % 2]
    }

    /// Makes an event stand for its message, whose kernel has just been submitted.
    pub fn mark_sent(&self, message: Message) -> Result<()> {
        self.stream()?.record(self.event_of(message))
    }

    /// Makes the host wait for that event.
    pub fn wait_until_sent(&self, message: Message) -> Result<()> {
        self.event_of(message).wait()
    }

    /// Holds later work back until `sender` has sent its message.
    pub fn follow_message(&self, sender: &Self, message: Message) -> Result<()> {
        self.stream()?.follow(sender.event_of(message))
    }

    /// Fails if any of its work has failed. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.stream()?.check()
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.queue().set_mode(mode);
    }

    pub(super) fn is_replaying(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| matches!(loaded.queue.mode(), Mode::Replaying(_)))
    }

    /// Makes sure that its work so far is in the stream. A replay must submit where its recording did.
    pub fn submit(&mut self) -> Result<()> {
        self.queue().submit()
    }

    /// Notes that its results, which have come, end with the values of `region`.
    pub fn note_delivered(&mut self, region: Region, results: Message) {
        let start = results.start + results.words - region.words;
        self.port().delivered = Some((region, Message { start, words: region.words, ..results }));
    }

    pub(super) fn forget_delivered(&mut self) {
        if let Some(port) = &mut self.port {
            port.delivered = None;
        }
    }

    /// The values of `region`, if they have come with the last pass's results.
    pub(super) fn delivered(&self, region: Region) -> Option<&[u32]> {
        let port = self.port.as_ref()?;
        let (_, message) = port.delivered.filter(|&(delivered, _)| delivered == region)?;
        // SAFETY: the results have come, and only a later pass overwrites them, for which `self` must be mutable.
        Some(unsafe { &*port.mailbox.contents(message) })
    }

    /// Forgets what a pass that has failed has left half done, and waits for the kernels that it has started.
    pub fn abandon_pass(&mut self) {
        if self.loaded.is_none() {
            return;
        }
        self.held = None;
        self.set_mode(Mode::Launching);
        self.batch.forget();
        if let Some(port) = &mut self.port {
            port.inputs = None;
            port.delivered = None;
        }
        self.abandon_streamed();
        _ = self.drain();
    }
}
