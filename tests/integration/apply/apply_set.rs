//! The `apply_set` example, as a process.

use std::process::{Output, Stdio};

use remuda_testenv::Match;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{Bench, config_map, job, secret, with, wrangler::portable};

pub(super) fn spawn(bench: &Bench, flags: &str, manifest: &str) -> (Child, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, manifest).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
    command.arg("apply_set").args(flags.split_whitespace()).arg(file.path());
    command.env_clear().env("KUBECONFIG", bench.proxy.kubeconfig()).kill_on_drop(true);
    (command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(), file)
}

/// The exit code, the output and the errors, without the test's namespace.
pub(super) async fn run(bench: &Bench, flags: &str, manifest: &str) -> (i32, String, String) {
    let (process, _file) = spawn(bench, flags, manifest);
    let Output { status, stdout, stderr } = process.wait_with_output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().replace(&format!("{}/", bench.namespace), "");
    (status.code().unwrap(), text(stdout), text(stderr))
}

fn flags(bench: &Bench, more: &str) -> String {
    format!("--set-id {0} --namespace {0} {more}", bench.namespace)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_prints_each_change_and_follows_its_flags() {
    let bench = Bench::new().await;
    bench.owner().await;
    let (a, b) = (config_map("a"), secret("b"));
    let owner = format!("--owner ConfigMap.v1./{}/owner --owner-reference --controller", bench.namespace);
    let prints = async |more: &str, manifest: Value, expected: &str| {
        let outcome = run(&bench, &flags(&bench, &format!("{owner} {more}")), &manifest.to_string()).await;
        assert_eq!(outcome, (0, expected.to_owned(), String::new()));
    };
    prints("--dry-run", json!([a, b]), "create ConfigMap a\ncreate Secret b\n").await;
    assert_eq!(bench.writes(), 0);
    prints("", json!([a, b]), "create ConfigMap a\ncreate Secret b\n").await;
    prints("", json!([a, b]), "").await;
    prints("--block-owner-deletion --no-delete", json!([a]), "update ConfigMap a\n").await;
    let reference = &bench.get(&a).await["metadata"]["ownerReferences"][0];
    assert_eq!([&reference["controller"], &reference["blockOwnerDeletion"]], [true, true]);
    prints("", json!([]), "delete ConfigMap a\ndelete Secret b\n").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_fails_with_the_cause_and_still_prints_what_it_did() {
    let bench = Bench::new().await;
    bench.create(&config_map("theirs")).await;
    let manifest = json!([config_map("ours"), config_map("theirs")]).to_string();
    let (code, output, errors) = run(&bench, &flags(&bench, ""), &manifest).await;
    assert!(
        code == 1 && output == "create ConfigMap ours\n" && errors.contains("--adopt"),
        "{output}{errors}"
    );
    assert_eq!(run(&bench, &flags(&bench, "--adopt"), &manifest).await.1, "adopt ConfigMap theirs\n");

    let writes = bench.writes();
    let faults = [
        ("--prune-kind ConfigMap.v1.", "a: 1\n b: [", "document 1, line 2"),
        ("--prune-kind ConfigMap", "", "Kind.version.group"),
        ("--prune-kind Configmaps.v1.", "[]", "Configmaps"),
        ("--owner ConfigMap.v1./absent", &manifest, "does not exist"),
        ("--prune-kind ConfigMap.v1.", "# The template made nothing\n", "write []"),
        ("--controller", "", "--owner-reference"),
    ];
    for (more, manifest, cause) in faults {
        let (code, _, errors) = run(&bench, &flags(&bench, more), manifest).await;
        assert!(code != 0 && errors.contains(cause), "{more}: {errors}");
    }
    assert_eq!(bench.writes(), writes);
}

/// Moves a set from one state to another, killing the process `kills` times on the way, and returns the result.
async fn converge(kills: usize) -> Vec<Option<String>> {
    let bench = Bench::new().await;
    bench.owner().await;
    let flags = flags(&bench, "--owner ConfigMap.v1./owner");
    let named = |object: Value, n: usize| with(&object, json!({"metadata": {"name": format!("child-{n}")}}));
    let state = |from: usize, value: &str, leaving: usize| -> Vec<Value> {
        let maps = (from..from + 30).map(|n| named(with(&config_map(""), json!({"data": {"a": value}})), n));
        let jobs = (0..8).map(|n| named(job(value), n));
        maps.chain(jobs).chain((0..leaving).map(|n| named(secret(""), n))).collect()
    };
    let (old, new) = (state(0, "old", 8), state(15, "new", 0));
    assert_eq!(run(&bench, &flags, &json!(old).to_string()).await.0, 0);

    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..kills {
        // The write that is under way when the process dies may or may not be carried out.
        let limit = bench.proxy.count(Match::writes()) + random.usize(1..16);
        let (mut process, _file) = spawn(&bench, &flags, &json!(new).to_string());
        while bench.proxy.count(Match::writes()) < limit && process.try_wait().unwrap().is_none() {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        process.kill().await.unwrap();
    }
    let (code, _, errors) = run(&bench, &flags, &json!(new).to_string()).await;
    assert_eq!(code, 0, "{errors}");

    let mut state = Vec::new();
    for object in old.iter().chain(&new) {
        state.push(bench.find(object).await.map(|live| {
            // The namespace is part of the hash, and so of the record.
            let marks =
                json!({"annotations": null, "labels": {remuda_apply::HASH_LABEL: null}, "namespace": null});
            with(&portable(live), json!({"metadata": marks})).to_string()
        }));
    }
    assert_eq!(run(&bench, &flags, &json!(new).to_string()).await.1, "");
    state
}

#[tokio::test(flavor = "multi_thread")]
async fn a_convergence_that_is_killed_again_and_again_ends_like_an_undisturbed_one() {
    let (killed, undisturbed) = tokio::join!(converge(8), converge(0));
    assert_eq!(killed, undisturbed);
    assert_eq!(killed.iter().filter(|object| object.is_none()).count(), 23);
}
