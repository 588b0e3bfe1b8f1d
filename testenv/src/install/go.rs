//! Builds servers from their Go modules, for the versions and platforms that have no prebuilt package.
//!
//! A pinned `go.sum` holds the checksum of every module in the build. With `-mod=readonly`, Go refuses a module whose
//! checksum differs or is missing, whatever the user's settings say about the checksum database.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use super::cache::{REPORT_EVERY, install_once, report};
use crate::{Error, Result, cleanup::Watchdog, error::Context, process::Process};

/// Kubernetes reports the version that the linker writes into this package. Other programs lack it, and ignore the flags.
const VERSION_PACKAGE: &str = "k8s.io/component-base/version";

/// These override the user's settings. Removing a variable would not do, because Go falls back on its `go env` file.
const SETTINGS: [(&str, &str); 4] = [
    ("GOFLAGS", "-mod=readonly -buildvcs=false"),
    ("GOWORK", "off"),
    ("GO111MODULE", "on"),
    ("CGO_ENABLED", "0"),
];

/// An operating system and a processor, as Go names them.
#[derive(Clone, Copy)]
pub(super) struct Platform {
    pub os: &'static str,
    pub arch: &'static str,
}

/// A Go module that requires one release of a server.
pub(super) struct Module<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub go_mod: &'a str,
    pub go_sum: &'a str,
    /// The file name of each program, and the Go package that it is built from.
    pub programs: &'a [(&'a str, &'a str)],
}

impl Module<'_> {
    /// Returns the folder under `cache` that holds the programs, and builds them first if they are missing.
    pub fn install(&self, cache: &Path, platform: Platform, go: impl Fn() -> Command) -> Result<PathBuf> {
        let Platform { os, arch } = platform;
        let name = format!("{}-{}", self.name, self.version);
        let programs: Vec<_> = self.programs.iter().map(|(program, _)| *program).collect();
        install_once(&cache.join(format!("{os}-{arch}")), &name, &programs, |scratch, lock| {
            fs::write(scratch.join("go.mod"), self.go_mod).cannot("write go.mod")?;
            fs::write(scratch.join("go.sum"), self.go_sum).cannot("write go.sum")?;
            let go = |args: &[&str]| {
                let mut go = go();
                go.args(args).current_dir(scratch).env("GOTMPDIR", scratch);
                go.envs(SETTINGS).env("GOOS", os).env("GOARCH", arch);
                go
            };
            // Reading go.mod fails if Go is too old for it and may not fetch a newer toolchain.
            let needed = self.go_mod.lines().find_map(|line| line.strip_prefix("go ")).unwrap_or_default();
            run(go(&["list", "-m"]), "Go", scratch, lock).cannot(format!(
                "build {name} without Go {needed} or later on the PATH (install Go, or set KUBEBUILDER_ASSETS to a \
                 folder that holds etcd and kube-apiserver)"
            ))?;
            report(&format!("building {name} with Go, which takes minutes and happens only once"));
            self.programs.iter().try_for_each(|(program, package)| {
                let output = format!("bin/{program}");
                let build = go(&["build", "-v", "-ldflags", &self.linker_flags(), "-o", &output, package]);
                run(build, program, scratch, lock)
            })
        })
    }

    fn linker_flags(&self) -> String {
        let numbers = ["gitMajor", "gitMinor"].into_iter().zip(self.version.split('.'));
        let flags: String =
            numbers.map(|(name, value)| format!(" -X {VERSION_PACKAGE}.{name}={value}")).collect();
        format!("-s -w -X {VERSION_PACKAGE}.gitVersion=v{}{flags}", self.version)
    }
}

/// Runs Go to its end, and reports the progress of `subject`. Go and its compilers are killed if this process dies.
fn run(mut go: Command, subject: &str, scratch: &Path, lock: &File) -> Result<()> {
    // Go inherits the lock, so that no other installation begins until a killed Go has ended.
    go.stdin(lock.try_clone().cannot("share the installation's lock")?);
    let killer = Watchdog::killer(scratch)?;
    let mut process = Process::spawn("go", &mut go, scratch.join("go.log"), &killer)?;
    let (started, mut reports) = (Instant::now(), 1);
    // `go build -v` prints the path of each package that it compiles. Every other line has a space.
    let is_package = |line: &String| !line.contains(' ');
    let is_download = |line: &String| line.starts_with("go: downloading ");
    while process.exit_status()?.is_none() {
        std::thread::sleep(Duration::from_millis(50));
        if started.elapsed() > REPORT_EVERY * reports {
            let log = process.log_tail(usize::MAX);
            let modules = log.iter().filter(|line| is_download(line)).count();
            let packages = log.iter().filter(|line| is_package(line)).count();
            let seconds = started.elapsed().as_secs();
            report(&format!(
                "  {subject}: {modules} modules downloaded, {packages} packages compiled, {seconds} s"
            ));
            reports += 1;
        }
    }
    let Some(status) = process.exit_status()?.filter(|status| !status.success()) else { return Ok(()) };
    let mut log = process.log_tail(usize::MAX);
    log.retain(|line| !is_package(line) && !is_download(line));
    log.truncate(15);
    Err(Error::Exited { program: "go", status, log: log.join("\n") })
}
