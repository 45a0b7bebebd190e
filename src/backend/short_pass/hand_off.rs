//! The *hand-off*: how a message gets from one device to another in a short pass. It has two forms.
//!
//! With flags, whoever needs a message waits for its sender's flag in the mailbox, a kernel as well as the host. The
//! driver is not called. With events, no kernel waits: a card's graph is cut wherever it sends or receives, and each
//! part is launched when the walk reaches its end.

use std::time::{Duration, Instant};

use crate::backend::gpu::Message;
use crate::backend::{Backend, Device, Devices, HostAccess, Region, Rows};
use crate::error::Result;
use crate::timeline::{self, Resource};

/// A card that has failed raises no flag, so the host asks the driver about the cards this often while it waits.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this long, the host lets other threads run between its looks at a flag.
const SPIN_TIME: Duration = Duration::from_micros(200);

impl Devices {
    /// Sends up to three regions, one after another, as one message.
    pub fn send(&mut self, from: Device, regions: &[Region]) -> Result<Message> {
        let number = self.short_passes.next_number(from);
        let words = regions.iter().map(|region| region.words).sum();
        let message = self.short_passes.mailbox().message(from, number, words);
        if let Device::Gpu(card) = from {
            self.send_from_card(card, message, regions)?;
        } else if self.host_works() {
            let mailbox = self.short_passes.mailbox();
            // SAFETY: the receivers of the message that last had this place are done with it, as the mailbox explains.
            let mut rest = unsafe { &mut *mailbox.contents(message) };
            for &region in regions.iter().filter(|region| region.words > 0) {
                let (part, later) = rest.split_at_mut(region.words);
                part.copy_from_slice(self.cpu.read_region(region)?);
                rest = later;
            }
            mailbox.post(message);
        }
        Ok(message)
    }

    pub(super) fn send_from_card(&mut self, card: usize, message: Message, regions: &[Region]) -> Result<()> {
        self.gpus[card].send_message(message, regions);
        self.submit(card)?;
        if self.uses_events() { self.gpus[card].mark_sent(message) } else { Ok(()) }
    }

    /// Makes sure that a card gets on with its work so far, before the host turns to its own.
    pub fn submit(&mut self, card: usize) -> Result<()> {
        if self.short_passes.awaits_flags() { Ok(()) } else { self.gpus[card].submit() }
    }

    /// Whether events are to be recorded and waited for now.
    fn uses_events(&self) -> bool {
        self.host_works() && !self.short_passes.awaits_flags()
    }

    /// Orders a card's next kernel after a message. Returns whether that kernel must wait for the flag itself.
    fn expect(&mut self, card: usize, message: Message) -> Result<bool> {
        // The host has written its own messages before it launches what reads them.
        if let Device::Gpu(sender) = message.sender {
            self.submit(card)?;
            if self.uses_events() {
                self.gpus[card].follow_message(&self.gpus[sender], message)?;
            }
        }
        Ok(self.short_passes.awaits_flags())
    }

    /// Has a card copy a message's parts into these regions, all but the one with the index `skipped`.
    pub fn receive_on(
        &mut self,
        card: usize,
        message: Message,
        regions: &[Region],
        skipped: Option<usize>,
    ) -> Result<()> {
        let awaits_flag = self.expect(card, message)?;
        self.gpus[card].receive_message(message, regions, skipped, awaits_flag);
        Ok(())
    }

    /// Waits for a card's message, and gives it to `read` together with the CPU. The host must be working.
    pub fn read_message(
        &mut self,
        message: Message,
        read: impl FnOnce(&[u32], &mut dyn Backend) -> Result<()>,
    ) -> Result<()> {
        self.wait_for(message)?;
        // SAFETY: the message has come, and its place is not used again before the host has gone on.
        read(unsafe { &*self.short_passes.mailbox().contents(message) }, &mut self.cpu)
    }

    /// Adds a message of floats to `sums` on another device.
    pub fn add_message(&mut self, message: Message, to: Device, sums: Rows) -> Result<()> {
        if let Device::Gpu(card) = to {
            let awaits_flag = self.expect(card, message)?;
            self.gpus[card].add_message(message, sums, awaits_flag);
        } else if self.host_works() {
            self.read_message(message, |words, cpu| {
                cpu.write(sums, |sums| {
                    for (sum, &word) in sums.iter_mut().zip(words) {
                        *sum += f32::from_bits(word);
                    }
                    Ok(())
                })
            })?;
        }
        Ok(())
    }

    /// Copies a region on one device to the same region on another.
    pub fn hand_off(&mut self, region: Region, from: Device, to: Device) -> Result<()> {
        let message = self.send(from, &[region])?;
        match to {
            Device::Gpu(card) => self.receive_on(card, message, &[region], None),
            Device::Cpu if self.host_works() => self.read_message(message, |words, cpu| {
                cpu.write_region(region, &mut |cells| {
                    cells.copy_from_slice(words);
                    Ok(())
                })
            }),
            Device::Cpu => Ok(()),
        }
    }

    /// Has the host `fill` rows on any device.
    pub fn write_in_pass(
        &mut self,
        to: Device,
        rows: Rows,
        mut fill: impl FnMut(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let Device::Gpu(card) = to else {
            return if self.host_works() { self.cpu.write(rows, fill) } else { Ok(()) };
        };
        // The host needs nothing of the card for this. It still waits to be asked, so that it never gets so far
        // ahead that it overwrites an earlier message.
        let request = self.send(to, &[])?;
        let number = self.short_passes.next_number(Device::Cpu);
        let message = self.short_passes.mailbox().message(Device::Cpu, number, rows.length());
        if self.host_works() {
            self.wait_for(request)?;
            let mailbox = self.short_passes.mailbox();
            // SAFETY: the card has got here, and so all earlier messages have been received.
            fill(bytemuck::cast_slice_mut(unsafe { &mut *mailbox.contents(message) }))?;
            mailbox.post(message);
        }
        self.receive_on(card, message, &[rows.region()], None)
    }

    /// Makes the host wait for a card's message.
    pub(super) fn wait_for(&self, message: Message) -> Result<()> {
        let Device::Gpu(sender) = message.sender else { unreachable!("the host does not wait for itself") };
        if !self.short_passes.awaits_flags() {
            return self.gpus[sender].wait_until_sent(message);
        }
        let _wait = timeline::wait_for(Resource::Card);
        let start = Instant::now();
        let mut next_check = CHECK_INTERVAL;
        while !self.short_passes.mailbox().has_come(message) {
            let waited = start.elapsed();
            if waited > next_check {
                next_check = waited + CHECK_INTERVAL;
                self.short_passes.cards.iter().try_for_each(|&card| self.gpus[card].check())?;
            }
            if waited < SPIN_TIME { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        self.check_hand_off()
    }
}
