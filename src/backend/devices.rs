//! The CPU and the cards together, and how rows pass between them.

use super::cpu::Cpu;
use super::gpu::{FEW_TOKENS, Gpu};
use super::short_pass::ShortPasses;
use super::{Backend, Buffer, Emit, Gated, MatrixShape, Region, Rows};
use crate::error::Result;
use crate::ledger::{Item, Ledger};

/// An expert with this many tokens is uploaded, however slow the link was measured to be.
const MAX_BREAK_EVEN_TOKENS: f64 = 256.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Cpu,
    /// An index into [`Devices::gpus`].
    Gpu(usize),
}

impl Device {
    pub fn card(self) -> Option<usize> {
        if let Self::Gpu(card) = self { Some(card) } else { None }
    }
}

/// Decides whether prefill uploads an expert that no card holds, or leaves it to the CPU.
#[derive(Clone, Debug)]
pub enum BreakEven {
    /// It is uploaded if it has at least so many tokens.
    Tokens(usize),
    /// It is uploaded if that takes less time than the CPU would.
    Speeds { link_bytes_per_second: Vec<f64>, cpu_products_per_second: f64 },
}

impl BreakEven {
    /// The fewest tokens for which an expert of this shape is uploaded to `card`.
    pub fn tokens(&self, card: usize, matrices: Gated<MatrixShape>) -> usize {
        match self {
            Self::Tokens(tokens) => *tokens,
            Self::Speeds { link_bytes_per_second, cpu_products_per_second } => {
                let matrices = matrices.into_array();
                let bytes: f64 = matrices.iter().map(|matrix| matrix.bytes() as f64).sum();
                let products: f64 = matrices.iter().map(|matrix| (matrix.width * matrix.rows) as f64).sum();
                let upload_seconds = bytes / link_bytes_per_second[card];
                let token_seconds = products / cpu_products_per_second;
                let tokens = (upload_seconds / token_seconds).min(MAX_BREAK_EVEN_TOKENS) as usize;
                tokens.max(FEW_TOKENS + 1)
            }
        }
    }
}

pub struct Devices {
    pub cpu: Cpu,
    /// A card that the plan left out keeps its index, and gets no work.
    pub gpus: Vec<Gpu>,
    pub break_even: BreakEven,
    pub(super) short_passes: ShortPasses,
    /// Bytes that move from one line of a device's plan to another, once the device has counted them.
    relabelled: Vec<(Device, [Item; 2], u64)>,
}

impl Devices {
    pub fn new(cpu: Cpu, gpus: Vec<Gpu>) -> Self {
        Self {
            cpu,
            gpus,
            break_even: BreakEven::Tokens(usize::MAX),
            short_passes: ShortPasses::default(),
            relabelled: Vec::new(),
        }
    }

    pub fn backend(&mut self, device: Device) -> &mut dyn Backend {
        match device {
            Device::Cpu => &mut self.cpu,
            Device::Gpu(card) => &mut self.gpus[card],
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Device> + use<> {
        [Device::Cpu].into_iter().chain((0..self.gpus.len()).map(Device::Gpu))
    }

    /// Declares scratch rows on each of `users`, and returns the handle that they share.
    pub fn scratch<T: Copy>(
        &mut self,
        users: &[Device],
        buffer: Buffer,
        count: usize,
        width: usize,
    ) -> Rows<T> {
        let rows = Rows::new(buffer, count, width);
        for &device in users {
            self.backend(device).scratch(rows.region());
        }
        rows
    }

    /// Has the plan list some of a device's bytes of the first item under the second.
    pub fn relabel(&mut self, device: Device, items: [Item; 2], bytes: u64) {
        self.relabelled.push((device, items, bytes));
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        for device in self.all() {
            self.backend(device).commit(ledger)?;
        }
        for (device, [from, to], bytes) in self.relabelled.drain(..) {
            match device {
                Device::Cpu => ledger.transfer(from, to, bytes),
                Device::Gpu(card) => self.gpus[card].ledger_mut().transfer(from, to, bytes),
            }
        }
        self.open_mailbox(ledger)
    }

    /// Starts copying a region off a device. [`Self::finish_copy`] must follow before that device sends another.
    pub fn start_copy(&mut self, from: Device, region: Region) -> Result<()> {
        match from {
            Device::Cpu => Ok(()),
            Device::Gpu(card) => self.gpus[card].send([region]),
        }
    }

    /// Ends the copy of `region` by putting it `into` one on another device. The host waits only if that is the CPU.
    pub fn finish_copy(&mut self, from: Device, region: Region, to: Device, into: Region) -> Result<()> {
        fn fill(backend: &mut dyn Backend, into: Region, values: &[u32]) -> Result<()> {
            backend.write_region(into, &mut |words| {
                words.copy_from_slice(values);
                Ok(())
            })
        }
        match (from, to) {
            (Device::Cpu, Device::Cpu) => unreachable!("rows go to another device"),
            (Device::Cpu, Device::Gpu(card)) => {
                fill(&mut self.gpus[card], into, self.cpu.read_region(region)?)
            }
            (Device::Gpu(card), Device::Cpu) => fill(&mut self.cpu, into, self.gpus[card].receive()?),
            (Device::Gpu(source), Device::Gpu(target)) => {
                let [source, target] = self.two_cards(source, target);
                target.fetch(source, into)
            }
        }
    }

    /// Copies a region on one device to the same region on another.
    pub fn copy(&mut self, region: Region, from: Device, to: Device) -> Result<()> {
        if from == to {
            return Ok(());
        }
        self.start_copy(from, region)?;
        self.finish_copy(from, region, to, region)
    }

    /// Copies rows to others of the same shape, which may be on the same device.
    pub fn copy_rows<T: Copy>(
        &mut self,
        (from, rows): (Device, Rows<T>),
        (to, into): (Device, Rows<T>),
    ) -> Result<()> {
        if from == to {
            self.backend(to).copy(rows.as_floats().whole(), into.as_floats().whole());
            return Ok(());
        }
        self.start_copy(from, rows.region())?;
        self.finish_copy(from, rows.region(), to, into.region())
    }

    pub fn two_cards(&mut self, first: usize, second: usize) -> [&mut Gpu; 2] {
        self.gpus.get_disjoint_mut([first, second]).expect("they are two of the cards")
    }

    /// Launches the operations that the cards hold back for fusion, and fails if any card has failed.
    pub fn flush(&mut self) -> Result<()> {
        self.gpus.iter_mut().try_for_each(Gpu::flush)
    }
}
