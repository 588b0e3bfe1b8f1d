//! The result of an exploration, as data and as text, with the command that replays a finding. The text holds no Secret
//! value.

use std::{cell::RefCell, fmt, io::Write as _, path::Path, time::Duration};

use tokio::time::{Instant, interval_at};

use super::{Point, failure::Failure, secrets::Secrets};

pub(super) const POINT_VARIABLE: &str = "REMUDA_EXPLORE_ONLY";
pub(super) const CHANGES_VARIABLE: &str = "REMUDA_EXPLORE_CHANGES";

const MAX_LINES: usize = 8;
const LONGEST_LINE: usize = 400;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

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
    /// How many [spec changes](super::SpecChanges) the server has accepted.
    pub changes: usize,
    /// How many spec changes the server or a webhook has refused.
    pub refused_changes: usize,
    /// The fields of the spec, such as `spec.debug`, whose changes had no effect on any object or on the outside state.
    pub fields_without_effect: Vec<String>,
    /// What is worth knowing and is no failure, such as why a point was not reached.
    pub(super) remarks: Vec<String>,
}

/// A run that failed.
#[derive(Clone)]
#[non_exhaustive]
pub struct Finding {
    /// `None` if a run with no fault failed.
    pub point: Option<Point>,
    /// What went wrong, and then a line for each difference or cause.
    pub lines: Vec<String>,
    /// How to turn this check off, where that is possible.
    pub advice: Option<String>,
    /// A shell command that tries only this point, or only these spec changes.
    pub replay: Option<String>,
    /// The spec changes that fail, as a JSON patch for [`SpecChanges::replay`](super::SpecChanges::replay).
    pub changes: Option<String>,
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
    /// The spec changes cannot be made as they were asked for.
    #[error("cannot change the spec: {0}")]
    SpecChanges(String),
    /// The test environment failed.
    #[error(transparent)]
    Environment(#[from] crate::Error),
}

impl Finding {
    pub(super) fn new(name: String, failure: Failure, secrets: &Secrets) -> Self {
        // A line is shortened only after it is redacted, so that no part of a Secret's value is left.
        let shorten = |line: &String| secrets.redact(line).chars().take(LONGEST_LINE).collect();
        let mut lines: Vec<String> = failure.lines.iter().take(MAX_LINES).map(shorten).collect();
        if failure.lines.len() > MAX_LINES {
            lines.push(format!("and {} more", failure.lines.len() - MAX_LINES));
        }
        let advice = failure.advice.map(|advice| secrets.redact_name(&advice));
        Self { point: None, lines, advice, replay: None, changes: None, name }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FAILED: {}", self.name)?;
        for (index, line) in self.lines.iter().enumerate() {
            write!(f, "\n{}{line}", if index == 0 { "  " } else { "    " })?;
        }
        self.advice.iter().try_for_each(|advice| write!(f, "\n  {advice}"))?;
        self.replay.iter().try_for_each(|replay| write!(f, "\n  replay: {replay}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| writeln!(f, "{finding}\n"))?;
        self.remarks.iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        if !self.fields_without_effect.is_empty() {
            writeln!(f, "fields that change nothing: {}", self.fields_without_effect.join(", "))?;
        }
        if self.changes + self.refused_changes > 0 {
            write!(
                f,
                "{} spec changes made, and {} refused by the server; ",
                self.changes, self.refused_changes
            )?;
        }
        let (passed, failed, unreached) = (self.passed.len(), self.findings.len(), self.unreached.len());
        write!(f, "{passed} passed, {failed} failed, {unreached} not reached")?;
        if self.untried.is_empty() {
            Ok(())
        } else {
            write!(f, ", {} left out after these failures", self.untried.len())
        }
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

/// What an exploration is doing.
pub(super) struct Progress(RefCell<String>);

impl Progress {
    /// Runs an exploration and shows its progress. A report with findings becomes an error.
    pub async fn show_during(
        explore: impl AsyncFnOnce(&Self) -> Result<Report, ExploreError>,
    ) -> Result<Report, ExploreError> {
        let progress = Self(RefCell::new("running cleanly".to_owned()));
        let started = Instant::now();
        let show_progress = async {
            let mut ticks = interval_at(started + PROGRESS_EVERY, PROGRESS_EVERY);
            loop {
                ticks.tick().await;
                show(&format!("{}, {} s", progress.0.borrow(), started.elapsed().as_secs()));
            }
        };
        let report = tokio::select! {
            never = show_progress => never,
            report = explore(&progress) => report?,
        };
        if !report.findings.is_empty() {
            return Err(ExploreError::Found(Box::new(report)));
        }
        report.to_string().lines().for_each(show);
        Ok(report)
    }

    pub fn set(&self, text: String) {
        self.0.replace(text);
    }
}

/// Writes straight to standard error, because the test harness would capture `eprintln!` until the test ends.
fn show(line: &str) {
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

/// The command that runs this test or program again, with `variable` set.
pub(super) fn replay_line(variable: &str, value: &str) -> String {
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
    format!("{variable}={} {command}", quoted(value))
}

/// The value of a variable that [`replay_line`] sets.
pub(super) fn replayed(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|value| !value.trim().is_empty())
}

fn quoted(word: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./:".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
