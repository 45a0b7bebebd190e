//! The CPU and the cards together, and how rows pass between them.

use super::cpu::Cpu;
use super::gpu::{FEW_TOKENS, Gpu};
use super::{Backend, Gated, MatrixShape, Rows};
use crate::error::Result;
use crate::ledger::{Item, Ledger};

/// The most tokens that an expert must have for an upload to be thought worth it.
const MOST_UPLOAD_TOKENS: f64 = 256.0;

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

/// When prefill uploads an expert that a card does not hold, and does not leave it to the CPU.
#[derive(Clone, Debug)]
pub enum BreakEven {
    Tokens(usize),
    /// When the upload takes less time than the CPU would.
    Speeds {
        link_bytes_per_second: Vec<f64>,
        cpu_products_per_second: f64,
    },
}

impl BreakEven {
    pub fn tokens(&self, card: usize, matrices: Gated<MatrixShape>) -> usize {
        match self {
            Self::Tokens(tokens) => *tokens,
            Self::Speeds { link_bytes_per_second, cpu_products_per_second } => {
                let sum = |size: fn(MatrixShape) -> f64| matrices.into_array().map(size).iter().sum::<f64>();
                let upload_seconds = sum(|matrix| matrix.bytes() as f64) / link_bytes_per_second[card];
                let token_seconds =
                    sum(|matrix| (matrix.width * matrix.rows) as f64) / cpu_products_per_second;
                ((upload_seconds / token_seconds).min(MOST_UPLOAD_TOKENS) as usize).max(FEW_TOKENS + 1)
            }
        }
    }
}

pub struct Devices {
    pub cpu: Cpu,
    /// Those that were left out keep their place, and get no work.
    pub gpus: Vec<Gpu>,
    pub break_even: BreakEven,
    /// Bytes that move from one line of a device's account to another, once it has counted them.
    transfers: Vec<(Device, [Item; 2], u64)>,
}

impl Devices {
    pub fn new(cpu: Cpu, gpus: Vec<Gpu>) -> Self {
        Self { cpu, gpus, break_even: BreakEven::Tokens(usize::MAX), transfers: Vec::new() }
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

    /// Scratch rows on each of `users`, under one handle.
    pub fn scratch(&mut self, users: &[Device], name: &'static str, count: usize, width: usize) -> Rows {
        // A handle is a buffer's place in a list, so every device lists every buffer, if only as an empty one.
        let count_on = |device| if users.contains(&device) { count } else { 0 };
        for (card, gpu) in self.gpus.iter_mut().enumerate() {
            gpu.scratch(name, count_on(Device::Gpu(card)), width);
        }
        Rows { count, ..self.cpu.scratch(name, count_on(Device::Cpu), width) }
    }

    /// Has the plan list some of a device's bytes of the first item under the second.
    pub fn relabel(&mut self, device: Device, items: [Item; 2], bytes: u64) {
        self.transfers.push((device, items, bytes));
    }

    pub fn commit(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.all().try_for_each(|device| self.backend(device).commit(ledger))?;
        for (device, [from, to], bytes) in self.transfers.drain(..) {
            device.card().map_or(&mut *ledger, |card| self.gpus[card].ledger_mut()).transfer(from, to, bytes);
        }
        Ok(())
    }

    /// Starts taking `rows` off a device. [`deliver`](Self::deliver) must follow before it sends anything else.
    pub fn dispatch(&mut self, from: Device, rows: Rows) -> Result<()> {
        from.card().map_or(Ok(()), |card| self.gpus[card].send([rows]))
    }

    /// Puts dispatched `rows` into `into` on another device. The host waits only if that is the CPU.
    pub fn deliver(&mut self, from: Device, rows: Rows, to: Device, into: Rows) -> Result<()> {
        match (from, to) {
            (Device::Cpu, Device::Cpu) => unreachable!("rows go to another device"),
            (Device::Cpu, Device::Gpu(card)) => self.gpus[card].set(into, self.cpu.read(rows)?),
            (Device::Gpu(card), Device::Cpu) => self.cpu.set(into, self.gpus[card].receive()?),
            (Device::Gpu(source), Device::Gpu(target)) => {
                let [source, target] = self.two_cards(source, target);
                target.fetch(source, into)
            }
        }
    }

    /// Makes `rows` on one device what they are on another.
    pub fn copy(&mut self, rows: Rows, from: Device, to: Device) -> Result<()> {
        if from == to {
            Ok(())
        } else {
            self.dispatch(from, rows).and_then(|()| self.deliver(from, rows, to, rows))
        }
    }

    pub fn two_cards(&mut self, first: usize, second: usize) -> [&mut Gpu; 2] {
        self.gpus.get_disjoint_mut([first, second]).expect("they are two of the cards")
    }

    /// Launches what the cards hold back, and fails if any has failed.
    pub fn flush(&mut self) -> Result<()> {
        self.gpus.iter_mut().try_for_each(Gpu::flush)
    }

    pub fn drain(&mut self) -> Result<()> {
        self.gpus.iter_mut().map(Gpu::drain).fold(Ok(()), Result::and)
    }
}

impl Drop for Devices {
    /// A card may still be reading another's outbox.
    fn drop(&mut self) {
        _ = self.drain();
    }
}
