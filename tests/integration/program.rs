//! An example as a process of its own.

use std::{
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::{Child, Command},
    task::JoinHandle,
};

use crate::controllers::Journal;

/// Killed when dropped.
pub struct Program {
    child: Child,
    readers: Vec<JoinHandle<()>>,
    pub stdout: Journal<String>,
    pub stderr: Journal<String>,
}

impl Program {
    /// `args` starts with the example's name.
    pub fn start(kubeconfig: &Path, args: &[&str]) -> Self {
        Self::start_at(env!("CARGO_BIN_EXE_example").as_ref(), kubeconfig, args)
    }

    /// Starts any executable.
    pub fn start_at(executable: &Path, kubeconfig: &Path, args: &[&str]) -> Self {
        Self::spawn(Command::new(executable), kubeconfig, args)
    }

    /// Starts an example whose only proxy settings are `variables`.
    pub fn start_with_proxy(kubeconfig: &Path, args: &[&str], variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
        for name in ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
            command.env_remove(name);
        }
        command.envs(variables.iter().copied());
        Self::spawn(command, kubeconfig, args)
    }

    fn spawn(mut command: Command, kubeconfig: &Path, args: &[&str]) -> Self {
        // Without these, a bad kubeconfig would fall back on the cluster that the tests themselves may run in.
        command.env("KUBECONFIG", kubeconfig).env_remove("KUBERNETES_SERVICE_HOST").env_remove("RUST_LOG");
        let piped = command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.kill_on_drop(true).spawn().unwrap();
        let (stdout, stderr) = (Journal::new(), Journal::new());
        let readers =
            vec![copy(child.stdout.take().unwrap(), &stdout), copy(child.stderr.take().unwrap(), &stderr)];
        Self { child, readers, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// Sends a signal, named as `kill` names it.
    pub async fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the exit, and for the last of the output.
    pub async fn exit(&mut self) -> ExitStatus {
        let status = tokio::time::timeout(Duration::from_secs(90), self.child.wait()).await.unwrap().unwrap();
        futures::future::join_all(self.readers.drain(..)).await;
        status
    }
}

/// What an example prints with no cluster at hand. It must succeed.
pub async fn printed(args: &str) -> String {
    let mut program = Program::start("/absent".as_ref(), &args.split_whitespace().collect::<Vec<_>>());
    assert_eq!(program.exit().await.code(), Some(0), "{:?}", program.stderr);
    program.stdout.all().join("\n") + "\n"
}

fn copy(output: impl AsyncRead + Send + Unpin + 'static, journal: &Journal<String>) -> JoinHandle<()> {
    let (mut lines, journal) = (BufReader::new(output).lines(), journal.clone());
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            journal.push(line);
        }
    })
}
