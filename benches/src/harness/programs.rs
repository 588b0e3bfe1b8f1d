//! The contenders, and how each is built and started.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");
const RUST_PROGRAMS: [&str; 6] =
    ["bench-remuda", "bench-scale", "bench-admission", "bench-kube", "bench-reads", "bench-summary"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    Remuda,
    KubeRuntime,
    KubeRuntimeStripped,
    Wrangler,
    ControllerRuntime,
}

impl Contender {
    pub fn is_go(self) -> bool {
        matches!(self, Self::Wrangler | Self::ControllerRuntime)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub struct Programs {
    /// Cargo's folder for this profile.
    rust: PathBuf,
    /// `target/bench`, which holds the Go programs.
    pub work: PathBuf,
    /// Go's version, if it is installed.
    pub go: Option<String>,
}

impl Programs {
    pub fn beside_this_one() -> Result<Self> {
        let rust = std::env::current_exe()?.parent().context("this program is in no folder")?.to_owned();
        let work = rust.with_file_name("bench");
        std::fs::create_dir_all(&work).with_context(|| format!("cannot create {}", work.display()))?;
        Ok(Self { rust, work, go: output(Command::new("go").args(["env", "GOVERSION"])).ok() })
    }

    pub fn build(&self, contenders: &[Contender]) -> Result<()> {
        self.build_rust(&RUST_PROGRAMS)?;
        for name in contenders.iter().filter(|contender| contender.is_go()).map(Contender::to_string) {
            self.build_go(&["build"], &name, &name)?;
            self.build_go(&["test", "-c", "-vet=off"], &name, &format!("{name}.test"))?;
        }
        Ok(())
    }

    /// Builds in the profile of this program.
    pub fn build_rust(&self, programs: &[&str]) -> Result<()> {
        let profile = self.rust.file_name().filter(|name| *name != "debug").unwrap_or("dev".as_ref());
        let mut cargo = Command::new(env!("CARGO"));
        // What `cargo run` sets for this package would make some build scripts run again.
        for (name, _) in std::env::vars_os() {
            if name
                .to_str()
                .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
            {
                cargo.env_remove(name);
            }
        }
        cargo.current_dir(PACKAGE).args(["build", "--workspace", "--profile"]).arg(profile);
        cargo.arg("--target-dir").arg(self.work.with_file_name(""));
        finish(cargo.args(programs.iter().flat_map(|name| ["--bin", name])))
    }

    pub fn build_go(&self, verb: &[&str], package: &str, program: &str) -> Result<()> {
        ensure!(self.go.is_some(), "{package} needs Go, which is not installed");
        eprintln!("Building {program} with Go");
        finish(go().args(verb).arg("-o").arg(self.work.join(program)).arg(format!("./{package}")))
    }

    pub fn versions(&self, contenders: &[Contender]) -> Result<BTreeMap<String, String>> {
        let mut lock = include_str!("../../../Cargo.lock").lines();
        let kube = lock
            .find(|line| *line == r#"name = "kube-runtime""#)
            .and_then(|_| lock.next()?.split('"').nth(1));
        let mut versions = BTreeMap::from([
            ("remuda".into(), env!("CARGO_PKG_VERSION").into()),
            ("kube-runtime".into(), kube.context("Cargo.lock has no kube-runtime")?.into()),
        ]);
        if contenders.iter().any(|contender| contender.is_go()) {
            versions.insert("go".into(), self.go.clone().context("Go is not installed")?);
            let modules =
                ["github.com/rancher/wrangler/v3", "sigs.k8s.io/controller-runtime", "k8s.io/client-go"];
            let listed = output(go().args(["list", "-m"]).args(modules))?;
            let listed = listed.lines().filter_map(|line| line.split_once(' '));
            versions.extend(listed.map(|(module, version)| (module.into(), version.into())));
        }
        Ok(versions)
    }

    pub fn rust(&self, name: &str) -> Command {
        bare(&self.rust.join(name))
    }

    pub fn go(&self, name: &str) -> Command {
        bare(&self.work.join(name))
    }

    /// A contender, to which the arguments of a job are still to be added.
    pub fn contender(&self, contender: Contender) -> Command {
        let (mut command, variant) = match contender {
            Contender::Remuda => (self.rust("bench-remuda"), None),
            Contender::KubeRuntime => (self.rust("bench-kube"), Some("plain")),
            Contender::KubeRuntimeStripped => (self.rust("bench-kube"), Some("stripped")),
            Contender::Wrangler | Contender::ControllerRuntime => (self.go(&contender.to_string()), None),
        };
        command.args(variant);
        command
    }

    /// For the jobs that Remuda has in a program of their own.
    pub fn at_scale(&self, contender: Contender) -> Command {
        if contender == Contender::Remuda { self.rust("bench-scale") } else { self.contender(contender) }
    }
}

/// With no environment, so that nothing such as `GOGC`, `LD_PRELOAD` or a proxy changes its figures.
fn bare(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    command
}

fn go() -> Command {
    let mut command = Command::new("go");
    command.current_dir(Path::new(PACKAGE).join("go"));
    command
}

fn finish(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot start {program}"))?;
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "{program} ended with {}:\n{printed}{errors}", output.status);
    Ok(printed.trim().to_owned())
}
