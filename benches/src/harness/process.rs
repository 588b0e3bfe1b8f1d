//! A running contender, and what the kernel says that it has used.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Read, Seek},
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::{sleep, timeout},
};

use crate::programs::output;

/// How long any one step may take.
pub const PATIENCE: Duration = Duration::from_secs(600);
/// A process is idle once it uses less than [`IDLE_CPU`] seconds in this long.
const QUIET: Duration = Duration::from_millis(500);
const IDLE_CPU: f64 = 0.002;

#[derive(Clone, Copy)]
pub struct Usage {
    /// User and system seconds, of all threads.
    pub cpu: f64,
    /// In megabytes.
    pub peak_rss: f64,
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    id: u32,
    lines: Lines<BufReader<ChildStdout>>,
    log: File,
}

impl Process {
    pub fn start(mut command: Command, args: &[&str], kubeconfig: &Path) -> Result<Self> {
        let (log, program) = (tempfile::tempfile()?, command.get_program().display().to_string());
        command.args(args).env("KUBECONFIG", kubeconfig);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot start {program}"))?;
        let lines = BufReader::new(child.stdout.take().context("no standard output")?).lines();
        Ok(Self { id: child.id().context("it ended at once")?, child, lines, log })
    }

    async fn line(&mut self) -> Result<String> {
        let problem = match timeout(PATIENCE, self.lines.next_line()).await {
            Ok(Ok(Some(line))) => return Ok(line),
            Ok(_) => "it ended",
            Err(_) => "it fell silent",
        };
        Err(anyhow!("{problem}. {}", self.log_tail()))
    }

    pub fn log_tail(&mut self) -> String {
        let mut log = String::new();
        drop(self.log.rewind().and_then(|()| self.log.read_to_string(&mut log)));
        let lines: Vec<_> = log.lines().collect();
        format!("Its log ends:\n{}", lines[lines.len().saturating_sub(10)..].join("\n"))
    }

    pub async fn expect(&mut self, wanted: &str) -> Result<()> {
        let line = self.line().await?;
        ensure!(line == wanted, "it printed {line:?}, not {wanted:?}");
        Ok(())
    }

    pub async fn ask(&mut self, question: &str) -> Result<String> {
        let input = self.child.stdin.as_mut().context("no standard input")?;
        input.write_all(format!("{question}\n").as_bytes()).await?;
        self.line().await
    }

    /// Sends a signal, such as `TERM`, and waits for the end.
    pub async fn end(&mut self, signal: &str) -> Result<ExitStatus> {
        ensure!(self.child.try_wait()?.is_none(), "it has ended already. {}", self.log_tail());
        output(Command::new("/bin/sh").arg("-c").arg(format!("kill -s {signal} {}", self.id)))?;
        Ok(timeout(PATIENCE, self.child.wait()).await.context("it does not end")??)
    }

    /// Waits until it is idle, and tells what it has used since it began.
    pub async fn idle(&mut self) -> Result<Usage> {
        let settled = timeout(PATIENCE, async {
            let mut before = self.usage()?;
            loop {
                sleep(QUIET).await;
                let usage = self.usage()?;
                if usage.cpu - before.cpu < IDLE_CPU {
                    return anyhow::Ok(usage);
                }
                before = usage;
            }
        });
        let settled = settled.await.context("it never became idle").flatten();
        settled.with_context(|| self.log_tail())
    }

    /// How many TCP connections it has open.
    pub fn connections(&self) -> Result<usize> {
        let table = fs::read_to_string(format!("/proc/{}/net/tcp", self.id))?;
        let inodes = table.lines().filter_map(|line| line.split_whitespace().nth(9));
        let sockets: HashSet<PathBuf> = inodes.map(|inode| format!("socket:[{inode}]").into()).collect();
        let open = fs::read_dir(format!("/proc/{}/fd", self.id))?.flatten();
        Ok(open
            .filter(|file| fs::read_link(file.path()).is_ok_and(|target| sockets.contains(&target)))
            .count())
    }

    fn usage(&self) -> Result<Usage> {
        let folder = Path::new("/proc").join(self.id.to_string());
        let status = fs::read_to_string(folder.join("status"))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("it ended")?;
        let number = |text: &str, field| text.split_whitespace().nth(field)?.parse::<f64>().ok();

        // Each count is a lower bound: `stat` has hundredths only, and `schedstat` lacks the threads that have ended.
        let stat = fs::read_to_string(folder.join("stat"))?;
        let fields = stat.rsplit(')').next().unwrap_or_default();
        let (user, system) =
            number(fields, 11).zip(number(fields, 12)).context("cannot read its CPU time")?;
        let threads = fs::read_dir(folder.join("task"))?.flatten();
        let nanoseconds: f64 = threads
            .filter_map(|thread| number(&fs::read_to_string(thread.path().join("schedstat")).ok()?, 0))
            .sum();
        Ok(Usage {
            cpu: (nanoseconds / 1e9).max((user + system) / 100.0),
            peak_rss: number(peak, 0).context("cannot read its RSS")? * 1024.0 / 1e6,
        })
    }
}
