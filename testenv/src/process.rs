use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use crate::{
    Error, Result,
    error::Context,
    folder::{Folder, Watchdog},
    wait::Pause,
};

/// Generous, because a loaded machine may be starting several control planes at once.
const START_DEADLINE: Duration = Duration::from_secs(180);
const PROBE_DEADLINE: Duration = Duration::from_secs(10);
const LOG_LINES: usize = 15;

/// A folder and a process group for servers, neither of which outlives this value or this process.
pub(crate) struct Sandbox {
    // Dropped first: the folder waits for the processes that this kills.
    killer: Watchdog,
    pub(crate) folder: Folder,
}

impl Sandbox {
    pub(crate) fn create_in(parent: &Path) -> Result<Self> {
        let folder = Folder::create_in(parent)?;
        Ok(Self { killer: Watchdog::spawn("kill -s KILL 0", folder.path())?, folder })
    }

    /// Starts a server whose working directory is the folder.
    pub(crate) fn spawn(&self, name: &'static str, program: &Path, args: &[String]) -> Result<Process> {
        self.spawn_logging(name, name, program, args)
    }

    /// The same, with the output in `<log>.log`.
    pub(crate) fn spawn_logging(
        &self,
        name: &'static str,
        log: &str,
        program: &Path,
        args: &[String],
    ) -> Result<Process> {
        let log = self.folder.path().join(format!("{log}.log"));
        let spawn = || {
            let output = File::create(&log)?;
            Command::new(program)
                .args(args)
                // ETCD_*, KUBERNETES_* and proxy variables would reconfigure the servers.
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .current_dir(self.folder.path())
                .stdin(self.folder.tenancy()?)
                .stdout(output.try_clone()?)
                .stderr(output)
                .process_group(self.killer.process_group())
                .spawn()
        };
        let child = spawn().cannot(format!("start {}", program.display()))?;
        Ok(Process { name, child, log })
    }
}

/// A running server, killed on drop.
pub(crate) struct Process {
    name: &'static str,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Polls `probe` until it holds, and fails at once if the server ends.
    pub(crate) async fn ready<F: Future<Output = bool>>(mut self, probe: impl Fn() -> F) -> Result<Self> {
        let started = std::time::Instant::now();
        let mut pause = Pause::default();
        while tokio::time::timeout(PROBE_DEADLINE, probe()).await != Ok(true) {
            if let Some(status) = self.child.try_wait().cannot(format!("wait for {}", self.name))? {
                return Err(Error::Exited { program: self.name, status, log: self.log_tail() });
            }
            if started.elapsed() > START_DEADLINE {
                return Err(Error::NotReady {
                    program: self.name,
                    waited: START_DEADLINE,
                    log: self.log_tail(),
                });
            }
            pause.wait().await;
        }
        Ok(self)
    }

    /// Runs `work` while the server is suspended.
    pub(crate) fn suspended<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.signal("STOP")?;
        let result = work();
        self.signal("CONT")?;
        result
    }

    fn signal(&self, signal: &str) -> Result<()> {
        let action = format!("send SIG{signal} to {}", self.name);
        let script = format!("kill -s {signal} {}", self.child.id());
        let status = Command::new("/bin/sh").args(["-c", &script]).status().cannot(&action)?;
        if status.success() { Ok(()) } else { Err(status.to_string()).cannot(action) }
    }

    fn log_tail(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
