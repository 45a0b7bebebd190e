//! Collects the spans of all threads, and writes them in the JSON of Chrome's trace events.

use std::cell::Cell;
use std::io::{self, Write};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use serde_json::json;

/// The spans that may wait to be written. They take 2 MiB.
const QUEUE_SPANS: usize = 1 << 15;
/// The writer sleeps so long whenever the queue is empty, so that no thread has to wake it.
const WRITER_PAUSE: Duration = Duration::from_millis(10);
/// A trace ends at about 400 MB, which Perfetto still opens in a browser.
const MAX_SPANS: u64 = 5_000_000;
/// The version of what the spans' names and numbers mean.
const FORMAT: &str = "preheat-timeline 1";

static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static QUEUE: OnceLock<Sender<Record>> = OnceLock::new();
static LOST_SPANS: AtomicU64 = AtomicU64::new(0);
/// Each thread that has recorded a span, by its number in the trace.
static THREADS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());

struct Record {
    name: &'static str,
    number: Option<u32>,
    thread: u32,
    start: Instant,
    nanoseconds: u64,
}

pub(super) fn is_recording() -> bool {
    IS_RECORDING.load(Relaxed)
}

/// Records a span of the calling thread that ends now.
pub(super) fn add(name: &'static str, number: Option<usize>, start: Instant) {
    let Some(queue) = QUEUE.get().filter(|_| is_recording()) else { return };
    let nanoseconds = start.elapsed().as_nanos() as u64;
    let number = number.map(|number| number as u32);
    if queue.try_send(Record { name, number, thread: thread_number(), start, nanoseconds }).is_err() {
        LOST_SPANS.fetch_add(1, Relaxed);
    }
}

fn thread_number() -> u32 {
    thread_local!(static NUMBER: Cell<u32> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        threads.push(std::thread::current());
        NUMBER.set(threads.len() as u32);
    }
    NUMBER.get()
}

/// The one trace of a process.
pub struct Recording {
    start: Instant,
    records: Receiver<Record>,
}

impl Recording {
    pub fn start() -> Self {
        let (queue, records) = bounded(QUEUE_SPANS);
        assert!(QUEUE.set(queue).is_ok(), "a process records one trace");
        let start = Instant::now();
        IS_RECORDING.store(true, Relaxed);
        Self { start, records }
    }

    /// Lets [`Self::write`] finish.
    pub fn stop() {
        IS_RECORDING.store(false, Release);
    }

    /// Writes spans as they come, until the recording is stopped. Returns how many had to be left out.
    pub fn write(self, out: &mut dyn Write) -> io::Result<u64> {
        writeln!(out, r#"{{"otherData":{{"format":"{FORMAT}"}},"traceEvents":["#)?;
        let mut count = 0;
        loop {
            let has_stopped = !IS_RECORDING.load(Acquire);
            for record in self.records.try_iter() {
                count += 1;
                if count <= MAX_SPANS {
                    self.write_record(out, &record)?;
                }
            }
            if has_stopped {
                break;
            }
            std::thread::sleep(WRITER_PAUSE);
        }
        for (number, thread) in (1..).zip(THREADS.lock().unwrap_or_else(PoisonError::into_inner).iter()) {
            let name = json!({"name": thread.name().unwrap_or("thread")});
            writeln!(out, r#"{{"ph":"M","name":"thread_name","pid":1,"tid":{number},"args":{name}}},"#)?;
        }
        writeln!(out, r#"{{"ph":"M","name":"process_name","pid":1,"args":{{"name":"preheat"}}}}]}}"#)?;
        Ok(LOST_SPANS.load(Relaxed) + count.saturating_sub(MAX_SPANS))
    }

    fn write_record(&self, out: &mut dyn Write, record: &Record) -> io::Result<()> {
        let &Record { name, number, thread, start, nanoseconds } = record;
        let start = start.saturating_duration_since(self.start).as_nanos() as u64;
        write!(out, r#"{{"ph":"X","name":"{name}","pid":1,"tid":{thread}"#)?;
        // The format counts in microseconds.
        for (key, time) in [("ts", start), ("dur", nanoseconds)] {
            write!(out, r#","{key}":{}.{:03}"#, time / 1000, time % 1000)?;
        }
        if let Some(number) = number {
            write!(out, r#","args":{{"n":{number}}}"#)?;
        }
        out.write_all(b"},\n")
    }
}
