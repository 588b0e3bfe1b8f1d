//! The example operators survive every fault. `EXPLORE_ROUNDS=10` explores each of them whole, ten times.

use std::{fs, path::Path, process::Command, time::Duration};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, Node},
};
use remuda_examples::{
    copier,
    etcd_users::{
        self,
        api::{EtcdRole, EtcdUser},
        client::Etcd,
    },
    explore::{open_shop, scenario},
    node_manager::Agent,
    summary, website,
};
use remuda_node_harvesterhci_v1beta1::{self as harvester, CloudInit, Ksmtuned, NodeConfig};

use remuda_testenv::EtcdServer;

use super::*;

fn rounds() -> Option<usize> {
    std::env::var("EXPLORE_ROUNDS").ok().map(|rounds| rounds.parse().unwrap())
}

/// Explores as often as is asked for, and otherwise once, at `points`.
async fn passes<'a>(explore: impl Fn() -> Exploration<'a>, points: &[&str]) {
    for point in points.iter().filter(|_| rounds().is_none()) {
        assert_eq!(explore().only(*point).await.unwrap().passed.len(), 1, "{point}");
    }
    for _ in 0..rounds().unwrap_or(usize::from(points.is_empty())) {
        let report = explore().await.unwrap();
        assert!(report.passed.len() > report.unreached.len(), "{report}");
    }
}

async fn summarize(cluster: &Cluster) -> Outcome {
    let mut web = crate::controllers::deployment(cluster.namespace(), "web");
    web.labels_mut().insert(summary::LABEL.into(), "true".into());
    cluster.create(&web).await?;
    cluster.update("web", |web: &mut Deployment| web.spec.as_mut().unwrap().replicas = Some(3)).await?;
    cluster.update("web", |web: &mut Deployment| drop(web.labels_mut().remove(summary::LABEL))).await?;
    cluster
        .update("web", |web: &mut Deployment| {
            drop(web.labels_mut().insert(summary::LABEL.into(), "true".into()))
        })
        .await?;
    cluster.delete::<Deployment>("web").await
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_survives() {
    let env = env().await;
    let build = async |client: kube::Client, _: &Cluster| {
        let factory = summary::builder()?.build(client);
        summary::register(&factory);
        Ok(factory)
    };
    passes(|| env.explore_with(build, summarize), &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_survives_as_a_program_that_leads_by_a_lease() {
    let command = |_: &Path, cluster: &Cluster| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
        command.args(["summary", "--leader-elect", &format!("{}/summary", cluster.namespace())]);
        command
    };
    // The step waits for the result, so that a slow machine cannot pass for a quiet program.
    let scenario = async |cluster: &Cluster| {
        let mut web = crate::controllers::deployment(cluster.namespace(), "web");
        web.labels_mut().insert(summary::LABEL.into(), "true".into());
        let create = async {
            cluster.create(&web).await?;
            crate::support::eventually("the summary", async || {
                cluster.get::<ConfigMap>("web-summary").await.unwrap()
            })
            .await;
            Ok(())
        };
        cluster.step("create", create).await
    };
    let exploration = env().await.explore_program(command, scenario).quiet_period(Duration::from_millis(300));
    let report =
        exploration.parallel(2).only("crash before create configmaps web-summary #1 in step 1").await;
    assert_eq!(report.unwrap().passed.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn website_survives() {
    let env = crate::support::workloads_env().await;
    env.install_crds([website::api::Website::crd()]).await.unwrap();
    passes(
        || env.explore(website::register, scenario),
        &["crash after create jobs.batch shop-teardown #1 in step 4"],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn website_follows_spec_changes() {
    let env = crate::support::workloads_env().await;
    env.install_crds([website::api::Website::crd()]).await.unwrap();
    let count = if rounds().is_some() { 50 } else { 5 };
    for seed in 0..rounds().unwrap_or(1) {
        let changes = env.explore(website::register, open_shop).change_spec::<website::api::Website>("shop");
        assert_eq!(changes.changes(count).seed(seed as u64).await.unwrap().changes, count);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn etcd_users_survives_with_the_right_users_and_roles() {
    let (env, server) = (env().await, EtcdServer::start().await.unwrap());
    env.install_crds([EtcdRole::crd(), EtcdUser::crd()]).await.unwrap();
    let connect =
        || Etcd::new(format!("http://{}", server.address()).parse().unwrap(), server.root_password());
    let register = |factory: &SharedControllerFactory| -> Outcome {
        Ok(etcd_users::register(factory, &connect()?, Duration::from_secs(60))?)
    };
    let scenario = async |cluster: &Cluster| {
        let spec = json!({"prefix": "orders/", "access": "Read"});
        cluster.create(&EtcdRole::new("orders", from_json(spec))).await?;
        cluster.create(&EtcdUser::new("shop", from_json(json!({"roles": ["orders"]})))).await?;
        cluster.delete::<EtcdUser>("shop").await
    };
    let etcd = connect().unwrap();
    let root = etcd.root().await.unwrap();
    let list = async |cluster: &Cluster| {
        let mut entries = Vec::new();
        for (kind, field) in [("user", "name"), ("role", "role")] {
            let all = root.call(&format!("auth/{kind}/list"), json!({})).await?;
            let names =
                all[format!("{kind}s")].as_array().into_iter().flatten().filter_map(|name| name.as_str());
            for name in names.filter(|name| name.starts_with(cluster.namespace())) {
                let mut entry = root.call(&format!("auth/{kind}/get"), json!({field: name})).await?;
                entry["header"].take();
                entries.push((format!("{kind}.{name}"), entry));
            }
        }
        Ok(entries)
    };
    let explore = || env.explore(register, scenario).outside("Etcd", list).parallel(4);
    passes(explore, &["lost answer to call etcd create #1 in step 2"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_prints_the_planted_bug_and_exits_with_1() {
    let point = "crash after create secrets shop-admin-* #1 in step 2";
    let mut example = tokio::process::Command::new(env!("CARGO_BIN_EXE_example"));
    let output =
        example.args(["explore", "--broken"]).env("REMUDA_EXPLORE_ONLY", point).output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        printed.starts_with(&format!("FAILED: {point}\n")) && printed.contains("0 passed, 1 failed"),
        "{output:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn node_manager_survives_with_the_right_files() {
    let env = env().await;
    let build = async |client: kube::Client, cluster: &Cluster| {
        let agent = Agent {
            node: "one".into(),
            root: cluster.folder().into(),
            namespace: cluster.namespace().into(),
            repair_seconds: 3600,
        };
        let factory = agent.builder().build(client);
        agent.register(&*harvester::new(&factory), &*remuda_core_v1::new(&factory))?;
        Ok(factory)
    };
    let scenario = async |cluster: &Cluster| {
        let named = |spec| json!({"metadata": {"name": "one", "labels": {"rack": "a"}}, "spec": spec});
        cluster.create(&from_json::<Node>(named(json!({})))).await?;
        let spec = json!({"matchSelector": {"rack": "a"}, "filename": "a.yaml", "contents": "text"});
        cluster.create(&from_json::<CloudInit>(named(spec))).await?;
        cluster
            .update("one", |cloud_init: &mut CloudInit| cloud_init.spec.filename = "b.yaml".into())
            .await?;
        cluster.create(&from_json::<Ksmtuned>(named(json!({"run": "run"})))).await?;
        cluster.create(&from_json::<NodeConfig>(named(json!({"ntpConfigs": {"ntpServers": "a b"}})))).await?;
        cluster.delete::<Ksmtuned>("one").await?;
        cluster.update("one", |node: &mut Node| node.labels_mut().clear()).await?;
        cluster.delete::<CloudInit>("one").await
    };
    let check = async |cluster: &Cluster| {
        let folders = ["oem", "owners", "settings"]
            .into_iter()
            .flat_map(|name| fs::read_dir(cluster.folder().join(name)));
        let files: Vec<_> = folders.flatten().map(|file| file.unwrap().file_name()).collect();
        assert_eq!(files, ["timesyncd.conf"]);
        Ok(())
    };
    passes(|| env.explore_with(build, scenario).check(check), &["down across steps 2 and 3"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a program is only quiet, never done, so this needs an idle machine and some minutes"]
async fn copier_survives_with_the_right_copies_in_another_cluster() {
    let (env, target) = (env().await, TestEnv::start().await.unwrap());
    let (remote, kubeconfig) = (
        SharedControllerFactory::new(target.client().unwrap()),
        fs::read_to_string(target.kubeconfig()).unwrap(),
    );
    let command = |_: &Path, cluster: &Cluster| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
        command.args(["copier", "--secrets-namespace", cluster.namespace()]);
        command
    };
    let scenario = async |cluster: &Cluster| {
        let namespace = from_json(json!({"metadata": {"name": cluster.namespace()}}));
        remote.controller::<Namespace>().create(&namespace).await?;
        let labelled = |label: &str| json!({"name": "one", "labels": {label: "true"}});
        let secret =
            json!({"metadata": labelled(copier::CLUSTER_LABEL), "stringData": {"kubeconfig": kubeconfig}});
        cluster.create(&from_json::<Secret>(secret)).await?;
        cluster
            .create(&from_json::<ConfigMap>(json!({"metadata": labelled(copier::LABEL), "data": {"a": "1"}})))
            .await?;
        cluster
            .update("one", |source: &mut ConfigMap| source.data = Some([("b".into(), "2".into())].into()))
            .await?;
        cluster.delete::<ConfigMap>("one").await
    };
    let copies = async |cluster: &Cluster| {
        let all = kube::Api::<ConfigMap>::namespaced(target.client()?, cluster.namespace())
            .list(&Default::default())
            .await?;
        Ok(all.into_iter().map(|copy| (copy.name_any(), copy.data)))
    };
    passes(|| env.explore_program(command, scenario).outside("Copy", copies).parallel(8), &[]).await;
}
