//! The result of an exploration, as data and as text, with the command that replays a finding. The text holds no Secret
//! value.

use std::{fmt, io::Write as _, path::Path};

use super::Point;

pub(super) const REPLAY_VARIABLE: &str = "REMUDA_EXPLORE_ONLY";

/// The result of an exploration.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// The points whose fault was injected and did no harm.
    pub passed: Vec<Point>,
    /// The runs that failed.
    pub findings: Vec<Finding>,
    /// The points whose fault was never injected, as when a write happens only in some runs.
    pub unreached: Vec<Point>,
    /// The points that were skipped because there were already enough findings.
    pub untried: Vec<Point>,
    /// The name of each unreached point, with the reason.
    pub(super) remarks: Vec<String>,
}

/// A run that failed.
#[derive(Clone)]
#[non_exhaustive]
pub struct Finding {
    /// `None` if a clean run failed.
    pub point: Option<Point>,
    /// What went wrong, and then a line for each difference or cause.
    pub lines: Vec<String>,
    /// A shell command that tries only this point.
    pub replay: Option<String>,
    pub(super) name: String,
}

/// Why an exploration did not pass. `Debug` prints the same text as `Display`, so that `?` and `unwrap` stay readable.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ExploreError {
    /// Some run failed.
    #[error("{0}")]
    Found(Box<Report>),
    /// The scenario has no point with the requested name.
    #[error("there is no point named `{wanted}`; the points are:\n  {}", known.join("\n  "))]
    UnknownPoint {
        /// The name that was given.
        wanted: String,
        /// The names of the scenario's points.
        known: Vec<String>,
    },
    /// The test environment failed.
    #[error(transparent)]
    Environment(#[from] crate::Error),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FAILED: {}", self.name)?;
        for (index, line) in self.lines.iter().enumerate() {
            write!(f, "\n{}{line}", if index == 0 { "  " } else { "    " })?;
        }
        self.replay.iter().try_for_each(|replay| write!(f, "\n  replay: {replay}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| writeln!(f, "{finding}\n"))?;
        self.remarks.iter().try_for_each(|remark| writeln!(f, "not reached: {remark}"))?;
        let (passed, failed, unreached) = (self.passed.len(), self.findings.len(), self.unreached.len());
        write!(f, "{passed} passed, {failed} failed, {unreached} not reached")?;
        if self.untried.is_empty() { Ok(()) } else { write!(f, ", {} not tried", self.untried.len()) }
    }
}

macro_rules! debug_as_display {
    ($($name:ty),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}
debug_as_display!(Report, Finding, ExploreError);

/// Writes straight to standard error, because the test harness would capture `eprintln!` until the test ends.
pub(super) fn show(line: &str) {
    let test = test_name().map(|name| format!(" {name}")).unwrap_or_default();
    let _ = std::io::stderr().write_all(format!("explore{test}: {line}\n").as_bytes());
}

/// The running test's name, which the test harness gives to the test's thread.
fn test_name() -> Option<String> {
    std::thread::current()
        .name()
        .filter(|name| *name != "main" && !name.starts_with("tokio-"))
        .map(str::to_owned)
}

/// The command that runs this test or program again, for one point.
pub(super) fn replay_line(point: &str) -> String {
    let mut args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let program = args.next().unwrap_or_default();
    let path = Path::new(&program);
    let folder = path.parent().and_then(Path::file_name).and_then(|name| name.to_str());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let args: String = args.map(|arg| format!(" {}", quoted(&arg))).collect();
    let command = match (folder, test_name()) {
        (Some("deps"), Some(test)) => format!("cargo test -- --exact {}", quoted(&test)),
        (Some("examples"), None) => format!("cargo run --example {} --{args}", quoted(&name)),
        _ => format!("{}{args}", quoted(&program)),
    };
    format!("{REPLAY_VARIABLE}={} {command}", quoted(point))
}

fn quoted(word: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./:".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
