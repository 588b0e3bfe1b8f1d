//! Captures what one test logs, at every level.
//!
//! Each `#[tokio::test]` runs its tasks on its own thread, so a buffer for each thread tells the tests apart.

use std::{cell::RefCell, io, sync::Once};

use tracing_subscriber::{Layer, filter::dynamic_filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use crate::controllers::until;

thread_local! {
    static CAPTURED: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
}

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        CAPTURED.with_borrow_mut(|captured| captured.iter_mut().for_each(|text| text.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Logs(());

impl Logs {
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let capturing =
                dynamic_filter_fn(|_, _| CAPTURED.try_with(|text| text.borrow().is_some()).unwrap_or(false));
            let layer = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(|| Sink);
            tracing_subscriber::registry().with(layer.with_filter(capturing)).init();
        });
        CAPTURED.set(Some(Vec::new()));
        Self(())
    }

    pub fn text(&self) -> String {
        CAPTURED.with_borrow(|text| String::from_utf8_lossy(text.as_deref().unwrap_or_default()).into_owned())
    }

    /// The lines that hold all of `parts`.
    pub fn lines(&self, parts: &[&str]) -> Vec<String> {
        self.text()
            .lines()
            .filter(|line| parts.iter().all(|part| line.contains(part)))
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
        CAPTURED.set(None);
    }
}
