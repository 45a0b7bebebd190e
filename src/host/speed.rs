//! Measures how fast the memory can be read.

use std::time::{Duration, Instant};

use super::Machine;
use crate::size::{MIB, Size};

/// For each thread, and far beyond its share of any cache.
const BUFFER_BYTES: u64 = 256 * MIB;
const DURATION: Duration = Duration::from_millis(300);

/// Bytes a second, with the default number of threads each summing a buffer of its own.
pub fn measure_memory_speed() -> Size {
    let machine = Machine::detect();
    let threads = machine.cpus.default_threads();
    let bytes = BUFFER_BYTES.min(machine.memory.available_bytes / 4 / threads as u64);
    let filled = std::sync::Barrier::new(threads);
    let measure = || {
        let buffer = vec![1u64; bytes as usize / size_of::<u64>()];
        filled.wait();
        let (start, mut rounds) = (Instant::now(), 0);
        while start.elapsed() < DURATION {
            std::hint::black_box(std::hint::black_box(&buffer).iter().fold(0, |sum, word| sum ^ word));
            rounds += 1;
        }
        (rounds * bytes) as f64 / start.elapsed().as_secs_f64()
    };
    std::thread::scope(|scope| {
        let readers: Vec<_> = (0..threads).map(|_| scope.spawn(measure)).collect();
        Size(readers.into_iter().filter_map(|reader| reader.join().ok()).sum::<f64>() as u64)
    })
}
