//! Captures what one test logs, at every level.
//!
//! Each test has a runtime of its own, so a buffer for each runtime tells the tests apart. It gets the lines of the
//! test's body, of its tasks, and of every thread that has entered the runtime.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, LazyLock, Once},
};

use parking_lot::{Mutex, RwLock};
use tokio::runtime::{self, Handle};
use tracing_subscriber::{Layer, filter::dynamic_filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use crate::controllers::until;

type Buffer = Arc<Mutex<Vec<u8>>>;

static BUFFERS: LazyLock<RwLock<HashMap<runtime::Id, Buffer>>> = LazyLock::new(RwLock::default);

/// The buffer of the runtime that this thread works for, if its test captures.
fn current_buffer() -> Option<Buffer> {
    let runtime = Handle::try_current().ok()?.id();
    BUFFERS.read().get(&runtime).cloned()
}

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // An event comes in one write, so the lines of two threads never mix.
        if let Some(buffer) = current_buffer() {
            buffer.lock().extend(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Logs {
    runtime: runtime::Id,
    buffer: Buffer,
}

impl Logs {
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let capturing = dynamic_filter_fn(|_, _| current_buffer().is_some());
            let layer = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(|| Sink);
            tracing_subscriber::registry().with(layer.with_filter(capturing)).init();
        });
        let logs = Self { runtime: Handle::current().id(), buffer: Buffer::default() };
        let earlier = BUFFERS.write().insert(logs.runtime, logs.buffer.clone());
        assert!(earlier.is_none(), "this test captures its logs already");
        logs
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.buffer.lock()).into_owned()
    }

    /// The lines that hold all of `parts`. `ERROR` stands for the level, and not for HTTP/2's `NO_ERROR`.
    pub fn lines(&self, parts: &[&str]) -> Vec<String> {
        self.text()
            .lines()
            .filter(|line| {
                parts.iter().all(|part| line.contains(if *part == "ERROR" { " ERROR " } else { part }))
            })
            .map(str::to_owned)
            .collect()
    }

    /// Waits for a line that holds all of `parts`.
    pub async fn has(&self, parts: &[&str]) {
        until(&format!("a log line with {parts:?}"), async || !self.lines(parts).is_empty()).await;
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        if std::thread::panicking() {
            ["WARN", "ERROR"]
                .iter()
                .flat_map(|level| self.lines(&[level]))
                .take(20)
                .for_each(|line| println!("{line}"));
        }
        BUFFERS.write().remove(&self.runtime);
    }
}

#[test]
fn a_capture_has_the_lines_of_every_thread_of_its_runtime_and_of_no_other() {
    let runtimes = ["first", "second"].map(|name| (name, runtime::Runtime::new().unwrap()));
    let captures =
        runtimes.each_ref().map(|(name, runtime)| (name, runtime.block_on(async { Logs::capture() })));
    for &(name, ref runtime) in &runtimes {
        runtime.block_on(async {
            tracing::trace!("marker {name} body");
            tokio::spawn(async move { tracing::trace!("marker {name} task") }).await.unwrap();
            tokio::task::spawn_blocking(move || tracing::trace!("marker {name} blocking")).await.unwrap();
        });
    }
    tracing::trace!("marker outside");
    for (name, logs) in captures {
        let lines = logs.lines(&["marker"]);
        let said: Vec<_> = lines.iter().map(|line| line.split_once("marker ").unwrap().1).collect();
        assert_eq!(said, ["body", "task", "blocking"].map(|place| format!("{name} {place}")));
    }
}
