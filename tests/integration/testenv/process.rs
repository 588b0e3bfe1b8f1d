//! What depends on the process: its environment variables, and how it ends.
//!
//! Each test runs itself again in a child process, where `CHILD` makes it start an environment instead.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use remuda_testenv::{Builder, KubernetesVersion, TestEnv};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::support::{env, eventually};

const CHILD: &str = "REMUDA_TESTENV_CHILD";
const VERSION: &str = "REMUDA_TESTENV_KUBERNETES";
const REPORT: &str = "outcome: ";

/// In the child: starts an environment, reports, and ends without dropping it once standard input closes.
async fn act_as_child() {
    act_as_child_with(TestEnv::builder(), async |_| "started".into()).await;
}

async fn act_as_child_with(builder: Builder, describe: impl AsyncFnOnce(&TestEnv) -> String) {
    if std::env::var_os(CHILD).is_some() {
        let env = builder.start().await;
        let report = match &env {
            Ok(env) => describe(env).await,
            Err(error) => error.to_string(),
        };
        println!("\n{REPORT}{report}");
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(0);
    }
}

/// Runs the current test as a child, with `temporary` as its temporary folder.
fn command(temporary: &Path) -> Command {
    let mut command = captured_command(temporary);
    command.arg("--nocapture");
    command
}

/// The same, with the child's test harness capturing what the test prints.
fn captured_command(temporary: &Path) -> Command {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([&test, "--exact"])
        .env_remove("RUST_TEST_NOCAPTURE")
        .env(CHILD, "1")
        .env("TMPDIR", temporary);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    command
}

/// Starts the child and waits for its report.
async fn spawn(temporary: &Path, variables: &[(&str, &Path)]) -> (Child, String) {
    let mut child = command(temporary).envs(variables.iter().copied()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        if let Some(report) = lines.next_line().await.unwrap().expect("a report").strip_prefix(REPORT) {
            return (child, report.to_owned());
        }
    }
}

/// The servers that run in a folder under `parent`, and the watchdogs that name one.
pub(super) fn processes_in(parent: &Path) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let command = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        let runs_there = fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd.starts_with(parent));
        (runs_there || command.contains(parent.to_str()?)).then_some(command)
    });
    processes.collect()
}

async fn nothing_is_left_in(parent: &Path) {
    eventually("the processes to end", async || processes_in(parent).is_empty().then_some(())).await;
    assert_eq!(fs::read_dir(parent).unwrap().count(), 0);
}

/// A folder of links to the shared server's programs.
async fn assets(programs: &[&str]) -> tempfile::TempDir {
    let home = env().await.kubeconfig().parent().unwrap();
    let running: Vec<PathBuf> = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter(|entry| fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd == home))
        .filter_map(|entry| fs::read_link(entry.path().join("exe")).ok())
        .collect();
    let assets = tempfile::tempdir().unwrap();
    for program in programs {
        let original = running.iter().find(|path| path.ends_with(program)).unwrap();
        std::os::unix::fs::symlink(original, assets.path().join(program)).unwrap();
    }
    assets
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_process_group_leaves_nothing() {
    act_as_child().await;
    let temporary = tempfile::tempdir().unwrap();
    let (mut child, report) = spawn(temporary.path(), &[]).await;
    assert_eq!(report, "started");
    assert_eq!(processes_in(temporary.path()).len(), 4, "two servers and two watchdogs");

    let kill = format!("kill -s KILL -- -{}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    assert_eq!(child.wait().await.unwrap().code(), None);
    nothing_is_left_in(temporary.path()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kubebuilder_assets_replace_the_download_and_an_exit_without_drop_leaves_nothing() {
    act_as_child().await;
    let assets = assets(&["etcd", "kube-apiserver"]).await;
    let (temporary, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let variables = [("KUBEBUILDER_ASSETS", assets.path()), ("XDG_CACHE_HOME", cache.path())];
    let (mut child, report) = spawn(temporary.path(), &variables).await;
    assert_eq!(report, "started");
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);

    assert!(child.wait().await.unwrap().success());
    nothing_is_left_in(temporary.path()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_process_killed_while_its_servers_start_leaves_nothing() {
    act_as_child().await;
    env().await;
    let temporary = tempfile::tempdir().unwrap();
    let mut child = command(temporary.path()).spawn().unwrap();
    let has_apiserver =
        || processes_in(temporary.path()).iter().any(|command| command.contains("kube-apiserver"));
    eventually("the API server's process", async || has_apiserver().then_some(())).await;
    child.kill().await.unwrap();
    nothing_is_left_in(temporary.path()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_missing_from_kubebuilder_assets_is_named() {
    act_as_child().await;
    let (assets, temporary) = (assets(&["etcd"]).await, tempfile::tempdir().unwrap());
    let (mut child, report) = spawn(temporary.path(), &[("KUBEBUILDER_ASSETS", assets.path())]).await;
    child.wait().await.unwrap();
    assert!(report.contains("kube-apiserver") && report.contains("KUBEBUILDER_ASSETS"), "{report}");
}

#[cfg(target_arch = "x86_64")]
#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_that_serves_something_else_is_refused() {
    act_as_child().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mirror = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(async || "not a package")).into_future());

    let (temporary, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let variables = [
        ("KUBEBUILDER_ASSETS", Path::new("")),
        (VERSION, Path::new("1.34")),
        ("REMUDA_TESTENV_CHANNEL", Path::new(&mirror)),
        ("NO_PROXY", Path::new("127.0.0.1")),
        ("XDG_CACHE_HOME", cache.path()),
    ];
    let (mut child, report) = spawn(temporary.path(), &variables).await;
    child.wait().await.unwrap();
    assert!(report.contains("etcd") && report.contains("checksum"), "{report}");
    let kept = fs::read_dir(cache.path().join("remuda/testenv/linux-64")).unwrap();
    assert_eq!(kept.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["lock"]);
}

/// The variables with which a child builds 1.37 into `cache`, and finds only the programs in `path`.
fn building<'a>(cache: &'a Path, path: &'a Path) -> [(&'static str, &'a Path); 4] {
    [
        (VERSION, Path::new("1.37")),
        ("KUBEBUILDER_ASSETS", Path::new("")),
        ("XDG_CACHE_HOME", cache),
        ("PATH", path),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_version_without_a_package_asks_for_go() {
    act_as_child().await;
    let [temporary, cache, path] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let (mut child, report) = spawn(temporary.path(), &building(cache.path(), path.path())).await;
    child.wait().await.unwrap();
    assert!(report.contains("without Go 1.26") && report.contains("KUBEBUILDER_ASSETS"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_build_shows_progress_despite_output_capture_and_dies_with_its_process() {
    act_as_child().await;
    let [temporary, cache, path] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let go = path.path().join("go");
    let script = "#!/bin/sh\n[ $1 = list ] || { echo example.com/package; command -p sleep 600; }\n";
    // Written by a child, because a file that is open for writing in this process may be busy when it is run.
    let write = Command::new("sh").args(["-c", r#"printf %s "$1" >"$0""#]).arg(&go).arg(script).status();
    assert!(write.await.unwrap().success());
    fs::set_permissions(&go, fs::Permissions::from_mode(0o755)).unwrap();

    // The second attempt gets as far as the first, so the first has left no lock and nothing that counts as installed.
    for _ in 0..2 {
        let mut command = captured_command(temporary.path());
        let mut child =
            command.envs(building(cache.path(), path.path())).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let progress = "etcd: 0 modules downloaded, 1 packages compiled";
        while !lines.next_line().await.unwrap().expect("a line of progress").contains(progress) {}
        assert!(processes_in(cache.path()).iter().any(|command| command.contains("sleep")));
        child.kill().await.unwrap();
        eventually("the build to end", async || processes_in(cache.path()).is_empty().then_some(())).await;
    }
}

async fn version_of(env: &TestEnv) -> String {
    env.client().unwrap().apiserver_version().await.unwrap().git_version
}

/// What a child reports that has `version` in the variable, and `assets` in `KUBEBUILDER_ASSETS`.
async fn report_with(version: &str, assets: &Path) -> String {
    let temporary = tempfile::tempdir().unwrap();
    let variables = [(VERSION, Path::new(version)), ("KUBEBUILDER_ASSETS", assets)];
    let (mut child, report) = spawn(temporary.path(), &variables).await;
    child.wait().await.unwrap();
    nothing_is_left_in(temporary.path()).await;
    report
}

#[cfg(target_arch = "x86_64")]
#[tokio::test(flavor = "multi_thread")]
async fn the_variable_chooses_the_version() {
    act_as_child_with(TestEnv::builder(), version_of).await;
    assert_eq!(report_with("1.33", Path::new("")).await, "v1.33.4");
    assert_eq!(report_with("", Path::new("")).await, "v1.34.3");
}

#[cfg(target_arch = "x86_64")]
#[tokio::test(flavor = "multi_thread")]
async fn the_builders_version_overrides_the_variable() {
    act_as_child_with(TestEnv::builder().kubernetes(KubernetesVersion::V1_33), version_of).await;
    assert_eq!(report_with("1.34", Path::new("")).await, "v1.33.4");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_version_is_refused_with_the_choices() {
    act_as_child().await;
    let report = report_with("1.3", Path::new("")).await;
    assert!([VERSION, "\"1.3\"", "1.33, 1.34, 1.37"].iter().all(|part| report.contains(part)), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn kubebuilder_assets_of_another_version_than_the_chosen_one_are_refused() {
    act_as_child().await;
    let assets = assets(&["etcd", "kube-apiserver"]).await;
    let actual = version_of(env().await).await;
    let other = if actual.starts_with("v1.33.") { "1.34" } else { "1.33" };
    let report = report_with(other, assets.path()).await;
    assert!([other, &actual, "KUBEBUILDER_ASSETS"].iter().all(|part| report.contains(part)), "{report}");
}
