//! A child process that writes to a log file and is killed when it is dropped: a server, Go, or an explored operator.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    time::{Duration, Instant},
};

use crate::{
    Error, Result,
    cleanup::{TempFolder, Watchdog},
    error::Context,
    wait::Backoff,
};

/// Generous, because a loaded machine may be starting several control planes at once.
const START_DEADLINE: Duration = Duration::from_secs(180);
const PROBE_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Process {
    name: &'static str,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command` in the process group of a watchdog, which kills it and its children if this process dies.
    pub fn spawn(name: &'static str, command: &mut Command, log: PathBuf, group: &Watchdog) -> Result<Self> {
        let child = File::create(&log).and_then(|output| {
            command.stdout(output.try_clone()?).stderr(output).process_group(group.process_group()).spawn()
        });
        Ok(Self { name, child: child.cannot(format!("start {}", command.get_program().display()))?, log })
    }

    /// Starts a server in `folder`, with its output in `<name><suffix>.log`.
    pub fn server(
        name: &'static str,
        suffix: &str,
        program: &Path,
        args: &[String],
        folder: &TempFolder,
        group: &Watchdog,
    ) -> Result<Self> {
        let mut command = Command::new(program);
        // ETCD_*, KUBERNETES_* and proxy variables would reconfigure the servers.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.args(args).current_dir(&folder.path).stdin(folder.keep_alive()?);
        Self::spawn(name, &mut command, folder.path.join(format!("{name}{suffix}.log")), group)
    }

    /// `None` while the process runs.
    pub(crate) fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        self.child.try_wait().cannot(format!("wait for {}", self.name))
    }

    /// Polls `probe` until it returns true. Fails at once if the process exits.
    pub(crate) async fn ready<F: Future<Output = bool>>(mut self, probe: impl Fn() -> F) -> Result<Self> {
        let (program, started, mut backoff) = (self.name, Instant::now(), Backoff::default());
        let log = |process: &Self| process.log_tail(15).join("\n");
        while tokio::time::timeout(PROBE_DEADLINE, probe()).await != Ok(true) {
            if let Some(status) = self.exit_status()? {
                return Err(Error::Exited { program, status, log: log(&self) });
            }
            if started.elapsed() > START_DEADLINE {
                return Err(Error::NotReady { program, waited: START_DEADLINE, log: log(&self) });
            }
            backoff.wait().await;
        }
        Ok(self)
    }

    /// Sends a signal such as `STOP`.
    pub(crate) fn signal(&self, signal: &str) -> Result<()> {
        let action = format!("send SIG{signal} to {}", self.name);
        let script = format!("kill -s {signal} {}", self.child.id());
        let status = Command::new("/bin/sh").args(["-c", &script]).status().cannot(&action)?;
        if status.success() { Ok(()) } else { Err(status.to_string()).cannot(action) }
    }

    /// The last `count` lines of the process's output.
    pub(crate) fn log_tail(&self, count: usize) -> Vec<String> {
        let log = fs::read(&self.log).unwrap_or_default();
        let mut lines: Vec<_> = String::from_utf8_lossy(&log).lines().map(str::to_owned).collect();
        lines.split_off(lines.len().saturating_sub(count))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
