//! Measures the CPU and each card's link, from which prefill decides what to upload, and caches the figures.

use crate::backend::{BreakEven, Devices};
use crate::error::Result;
use crate::settings::Settings;
use crate::storage::cached_speed;

pub fn find(
    devices: &mut Devices,
    settings: &Settings,
    threads: usize,
    page_locked: bool,
) -> Result<BreakEven> {
    let Devices { cpu, gpus, .. } = devices;
    if settings.gpus.upload_tokens.is_some() || !gpus.iter().any(|gpu| gpu.can_stream()) {
        return Ok(BreakEven::Tokens(settings.gpus.upload_tokens.unwrap_or(usize::MAX)));
    }
    let mut link_bytes_per_second = vec![0.0; gpus.len()];
    for (gpu, speed) in gpus.iter_mut().zip(&mut link_bytes_per_second).filter(|(gpu, _)| gpu.can_stream()) {
        if gpu.reads_in_place() {
            *speed = f64::INFINITY;
            continue;
        }
        let facts = &gpu.card().expect("a card that streams is loaded").facts;
        let memory = if page_locked { "page-locked" } else { "pageable" };
        let subject = format!(
            "bytes to {} on bus {}, {} at a time from {memory} memory",
            facts.listing.name,
            facts.listing.pci_address.map_or(0, |[_, bus, _]| bus),
            gpu.stream_bytes()
        );
        *speed = cached_speed(subject, || gpu.measure_link(page_locked))?;
    }
    let subject = format!("products on {threads} threads with {}", cpu.instruction_set());
    Ok(BreakEven::Speeds {
        link_bytes_per_second,
        cpu_products_per_second: cached_speed(subject, || Ok(cpu.measure_speed()))?,
    })
}
