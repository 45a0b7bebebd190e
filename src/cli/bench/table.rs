//! The results of `bench` as a Markdown table.

use super::measure::Measurement;
use crate::cli::terminal;
use crate::error::Result;
use crate::size::Size;

const COLUMNS: [&str; 8] =
    ["test", "threads", "experts", "tokens/s", "p50 ms", "p99 ms", "max ms", "hit rate"];
/// The columns that follow those, without cards and with them.
const CPU_COLUMNS: [&str; 1] = ["of the limit"];
const GPU_COLUMNS: [&str; 5] = ["VRAM hits", "of VRAM's speed", "CPU wait", "link wait", "disk wait"];

fn cells(measurement: &Measurement) -> [String; COLUMNS.len()] {
    let mut speed = String::new();
    if measurement.avg_ts > 0.0 {
        speed = format!("{:.2} ± {:.2}", measurement.avg_ts, measurement.stddev_ts);
    }
    [
        measurement.test.clone(),
        measurement.n_threads.to_string(),
        Size(measurement.expert_bytes).to_string(),
        speed,
        format!("{:.2}", measurement.p50_ms),
        format!("{:.2}", measurement.p99_ms),
        format!("{:.2}", measurement.max_ms),
        measurement.hit_rate.map(terminal::percent).unwrap_or_default(),
    ]
}

fn cpu_cells(measurement: &Measurement) -> [String; CPU_COLUMNS.len()] {
    let Measurement { limit: Some(name), limit_per_second: Some(peak), share_of_limit: Some(share), .. } =
        *measurement
    else {
        return Default::default();
    };
    let unit = if name == "int8" { "GMAC" } else { "GB" };
    [format!("{} of {name} at {:.1} {unit}/s", terminal::percent(share), peak / 1e9)]
}

fn gpu_cells(measurement: &Measurement) -> [String; GPU_COLUMNS.len()] {
    let Some(gpu) = &measurement.gpu else { return Default::default() };
    let [cpu, link, disk] =
        [gpu.cpu_seconds, gpu.link_seconds, gpu.disk_seconds].map(|part| Some(part / gpu.seconds));
    [gpu.vram_hit_rate, gpu.share_of_bandwidth, cpu, link, disk]
        .map(|share| share.map(terminal::percent).unwrap_or_default())
}

/// Prints a Markdown table, with the first column aligned left and the others right.
pub fn print(measurements: &[Measurement]) -> Result<()> {
    let has_cards = measurements.iter().any(|measurement| measurement.gpu.is_some());
    let further_columns: &[&str] = if has_cards { &GPU_COLUMNS } else { &CPU_COLUMNS };
    let mut rows: Vec<Vec<String>> =
        vec![COLUMNS.iter().chain(further_columns).map(ToString::to_string).collect()];
    for measurement in measurements {
        let further =
            if has_cards { gpu_cells(measurement).to_vec() } else { cpu_cells(measurement).to_vec() };
        rows.push(cells(measurement).into_iter().chain(further).collect());
    }
    let width_of = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width_of).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    for row in rows {
        let rest: String =
            row.iter().zip(&widths).skip(1).map(|(cell, width)| format!(" {cell:>width$} |")).collect();
        terminal::line(format_args!("| {:<1$} |{rest}", row[0], widths[0]))?;
    }
    Ok(())
}
