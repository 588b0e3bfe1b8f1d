//! The `etcd_users` example, as a process under its printed roles, against a real etcd.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::Secret;
use remuda_examples::etcd_users::{
    api::{EtcdRole, EtcdUser},
    client::Etcd,
};
use remuda_external::SYNCED;
use remuda_generic::prelude::*;
use remuda_testenv::EtcdServer;
use serde_json::json;

use crate::{
    controllers::{merge, namespace, outsider, until},
    program::{Program, printed},
    support::{env, eventually},
};

const SAMPLE: &str = include_str!("../../../examples/manifests/etcd_users/sample.yaml");

#[tokio::test(flavor = "multi_thread")]
async fn the_example_manages_the_users_and_roles_of_a_real_etcd() {
    let (server, namespace, cluster) =
        (EtcdServer::start().await.unwrap(), namespace().await, outsider().await);
    let (url, file) = (format!("http://{}", server.address()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, format!("{}\r\n", server.root_password())).unwrap();
    let command = format!("etcd_users --etcd {url} --root-password-file {} --poll 1", file.path().display());
    let manifests = printed(&format!("{command} --print-manifests {namespace}/etcd-users")).await;
    let deployed = env().await.deploy(manifests).await.unwrap();
    let start = || Program::start(deployed.kubeconfig(), &Vec::from_iter(command.split(' ')));
    let operator = start();
    let apply = cluster.apply().with_set_id(&namespace).with_default_namespace(&namespace);
    let apply = apply.with_kind::<EtcdRole>().with_kind::<EtcdUser>();
    apply.apply(&ObjectSet::load(SAMPLE).unwrap()).await.unwrap();

    let etcd = Etcd::new(url.parse().unwrap(), server.root_password()).unwrap();
    let as_root = async |method: &str, body| etcd.root().await.unwrap().call(method, body).await.unwrap();
    let (secrets, users, name) =
        (cluster.controller::<Secret>(), cluster.controller::<EtcdUser>(), format!("{namespace}.shop"));
    let password = async || {
        let mut data = secrets.get(&namespace, "shop-etcd").await.ok()?.data?;
        assert_eq!(data.remove("username")?.0, name.as_bytes());
        String::from_utf8(data.remove("password")?.0).ok()
    };
    let may_write = async |password: &str, key: &str| {
        let put = json!({"key": STANDARD.encode(format!("/{namespace}/{key}"))});
        let Ok(Some(session)) = etcd.log_in(&name, password).await else { return false };
        session.call("kv/put", put).await.is_ok()
    };
    let first = eventually("the Secret", async || password().await).await;
    until("access", async || may_write(&first, "orders/1").await).await;
    assert!(!may_write(&first, "invoices/1").await);

    let change = merge(json!({"spec": {"prefix": "invoices/"}}));
    cluster
        .controller::<EtcdRole>()
        .patch(&namespace, "orders", &change, &PatchParams::default())
        .await
        .unwrap();
    until("the new prefix", async || {
        may_write(&first, "invoices/1").await && !may_write(&first, "orders/1").await
    })
    .await;

    as_root("auth/user/changepw", json!({"name": name, "password": "drifted"})).await;
    until("the repair", async || may_write(&first, "invoices/1").await).await;

    let logs = operator.stderr.clone();
    drop(operator);
    secrets.delete(&namespace, "shop-etcd", &DeleteParams::default()).await.unwrap();
    let operator = start();
    let second = eventually("a new password", async || password().await).await;
    until("the rotation", async || may_write(&second, "invoices/1").await).await;
    assert!(!may_write(&first, "invoices/1").await);

    let mut intruder = EtcdUser::new("intruder", Default::default());
    intruder.metadata.namespace = Some(namespace.clone());
    intruder.annotations_mut().insert("remuda-external/etcd-user.adopt".into(), "root".into());
    users.create(&intruder).await.unwrap();
    until("the refusal", async || {
        let status = users.get(&namespace, "intruder").await.unwrap().status;
        SYNCED.get_message(&status).is_some_and(|message| message.contains("must start with"))
    })
    .await;

    apply.apply(&ObjectSet::new()).await.unwrap();
    until("the user to go", async || users.get(&namespace, "shop").await.is_err()).await;
    assert_eq!(as_root("auth/user/list", json!({})).await["users"], json!(["root"]));
    until("the role to go", async || as_root("auth/role/list", json!({})).await["roles"].is_null()).await;
    assert_eq!(deployed.review().unwrap().refused, []);
    let logs = [logs.all(), operator.stderr.all()].concat().join("\n");
    assert!([&first, &second, server.root_password()].iter().all(|secret| !logs.contains(secret)), "{logs}");
}
