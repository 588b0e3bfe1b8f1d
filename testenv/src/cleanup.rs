//! Kills child processes and removes temporary folders, however this process ends.

use std::{
    fs,
    os::{
        fd::AsFd,
        unix::{fs::DirBuilderExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use crate::{Result, error::Context, support::random_hex};

/// A shell that runs a script once every process that holds its pipe has closed the pipe or died.
///
/// The kernel closes the pipe however a process ends, so this works where `Drop` does not: for statics, aborts and
/// SIGKILL. The shell leads its own process group, so signals to this process's group do not reach it.
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// A watchdog that kills its own process group. `folder` only labels the shell in a list of processes.
    pub(crate) fn killer(folder: &Path) -> Result<Self> {
        Self::spawn("kill -s KILL 0", folder)
    }

    /// `argument` becomes the script's `$1`.
    fn spawn(script: &str, argument: &Path) -> Result<Self> {
        Command::new("/bin/sh")
            .arg("-c")
            .arg(format!("trap '' HUP INT TERM; read -r line; {script}"))
            .arg("remuda-testenv-watchdog")
            .arg(argument)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
            .cannot("start /bin/sh")
    }

    pub(crate) fn process_group(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // `wait` first closes the pipe, which is the shell's standard input.
        let _ = self.0.wait();
    }
}

/// A private folder. It is removed when it is dropped or this process dies, once the servers in it have ended.
pub(crate) struct TempFolder {
    pub(crate) path: PathBuf,
    remover: Watchdog,
}

impl TempFolder {
    pub(crate) fn create_in(parent: &Path) -> Result<Self> {
        let action = || format!("create a folder in {}", parent.display());
        let parent = std::path::absolute(parent).cannot(action())?;
        let path = parent.join(format!("remuda-testenv-{}", random_hex::<12>()?));
        // The watchdog starts first, so that there is no moment at which a kill would leave the folder behind.
        let remover = Watchdog::spawn(r#"command -p rm -rf "$1""#, &path)?;
        fs::DirBuilder::new().mode(0o700).create(&path).cannot(action())?;
        Ok(Self { path, remover })
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, content).cannot(format!("write {}", path.display()))?;
        Ok(path)
    }

    /// A standard input for a child process that writes here. The folder is not removed while the child holds it open.
    pub(crate) fn keep_alive(&self) -> Result<Stdio> {
        let pipe = self.remover.0.stdin.as_ref().map(|pipe| pipe.as_fd().try_clone_to_owned());
        Ok(pipe.transpose().cannot("copy a pipe")?.map_or_else(Stdio::null, Stdio::from))
    }
}
