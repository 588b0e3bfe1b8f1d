use std::{
    fs,
    io::{self, PipeWriter},
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use crate::{Result, credentials::random_hex, error::Context};

/// A shell that runs a script once every holder of its pipe has closed it or died.
///
/// The kernel closes the pipe however a process ends, so this works where `Drop` does not: for statics, aborts
/// and SIGKILL. The shell leads a process group of its own, out of reach of signals sent to ours.
pub(crate) struct Watchdog {
    shell: Child,
    pipe: Option<PipeWriter>,
}

impl Watchdog {
    /// `argument` is the script's `$1`.
    pub(crate) fn spawn(script: &str, argument: &Path) -> Result<Self> {
        let (reader, pipe) = io::pipe().cannot("open a pipe")?;
        let shell = Command::new("/bin/sh")
            .arg("-c")
            .arg(format!("trap '' HUP INT TERM; read -r line; {script}"))
            .arg("remuda-testenv-watchdog")
            .arg(argument)
            .env_clear()
            .stdin(reader)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .cannot("start /bin/sh")?;
        Ok(Self { shell, pipe: Some(pipe) })
    }

    pub(crate) fn process_group(&self) -> i32 {
        self.shell.id().cast_signed()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.pipe = None;
        let _ = self.shell.wait();
    }
}

/// A private folder that is removed once it is dropped or this process dies, and its tenants have ended.
pub(crate) struct Folder {
    path: PathBuf,
    sweeper: Watchdog,
}

impl Folder {
    pub(crate) fn create_in(parent: &Path) -> Result<Self> {
        let action = || format!("create a folder in {}", parent.display());
        let parent = std::path::absolute(parent).cannot(action())?;
        let path = parent.join(format!("remuda-testenv-{}", random_hex::<12>()?));
        // The sweeper comes first, so that there is no moment at which a kill would leave the folder.
        let sweeper = Watchdog::spawn(r#"command -p rm -rf "$1""#, &path)?;
        fs::DirBuilder::new().mode(0o700).create(&path).cannot(action())?;
        Ok(Self { path, sweeper })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, content).cannot(format!("write {}", path.display()))?;
        Ok(path)
    }

    /// A standard input for a process that writes here. The folder is not removed while it is open.
    pub(crate) fn tenancy(&self) -> io::Result<Stdio> {
        self.sweeper.pipe.as_ref().map_or(Ok(Stdio::null()), |pipe| pipe.try_clone().map(Stdio::from))
    }
}
