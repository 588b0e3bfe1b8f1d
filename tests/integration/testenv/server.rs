//! What the shared server offers.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, ServiceAccount},
    rbac::v1::PolicyRule,
};
use kube::{
    Api, CustomResource, CustomResourceExt, Resource,
    config::{AuthInfo, KubeConfigOptions, Kubeconfig},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{code, config_map, create, exists, process::processes_in};
use crate::support::{env, eventually};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "testenv.example.com", version = "v1", kind = "Paddock", namespaced)]
struct PaddockSpec {}

fn may(verb: &str) -> Vec<PolicyRule> {
    vec![PolicyRule {
        api_groups: Some(vec![String::new()]),
        resources: Some(vec!["configmaps".into()]),
        verbs: vec![verb.into()],
        ..Default::default()
    }]
}

#[tokio::test(flavor = "multi_thread")]
async fn kubeconfig_files_carry_their_identity() {
    let env = env().await;
    let namespace = env.namespace().await.unwrap();
    let nobody = env.user("nobody", None, vec![]).await.unwrap();
    let proxy = remuda_testenv::FaultProxy::start(env.config()).await.unwrap();
    for (path, allowed) in
        [(env.kubeconfig(), true), (nobody.kubeconfig(), false), (proxy.kubeconfig(), true)]
    {
        let file = Kubeconfig::read_from(path).unwrap();
        let mut config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        config.proxy_url = None;
        let listed = Api::<ConfigMap>::namespaced(config.try_into().unwrap(), &namespace)
            .list(&Default::default())
            .await;
        if allowed { assert!(listed.unwrap().items.is_empty()) } else { assert_eq!(code(listed), Some(403)) }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_namespace_goes_with_its_content() {
    let env = env().await;
    let (client, namespace) = (env.client().unwrap(), env.namespace().await.unwrap());
    let config_maps = Api::namespaced(client.clone(), &namespace);
    create(&config_maps, "content").await.unwrap();
    let namespaces = Api::<Namespace>::all(client);
    namespaces.delete(&namespace, &Default::default()).await.unwrap();
    // The namespace controller empties one kind after another, and other tests add many kinds.
    let is_gone = async || namespaces.get_opt(&namespace).await.unwrap().is_none().then_some(());
    remuda_testenv::eventually_within(std::time::Duration::from_secs(180), "the namespace to go", is_gone)
        .await
        .unwrap();
    assert!(!exists(&config_maps, "content").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_installed_crd_is_served_and_its_dependents_are_collected() {
    let env = env().await;
    let (first, second) =
        tokio::join!(env.install_crds([Paddock::crd()]), env.install_crds([Paddock::crd()]));
    first.and(second).unwrap();
    let (client, namespace) = (env.client().unwrap(), env.namespace().await.unwrap());
    let paddocks = Api::<Paddock>::namespaced(client.clone(), &namespace);
    let owner = paddocks.create(&Default::default(), &Paddock::new("owner", PaddockSpec {})).await.unwrap();
    env.install_crds([Paddock::crd()]).await.unwrap();

    let config_maps = Api::namespaced(client, &namespace);
    let mut dependent = config_map("dependent");
    dependent.metadata.owner_references = owner.owner_ref(&()).map(|owner| vec![owner]);
    config_maps.create(&Default::default(), &dependent).await.unwrap();
    paddocks.delete("owner", &Default::default()).await.unwrap();
    eventually("the dependent to go", async || (!exists(&config_maps, "dependent").await).then_some(()))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_invalid_crd_is_refused_with_the_servers_reason() {
    let mut crd = Paddock::crd();
    crd.metadata.name = Some("misnamed.testenv.example.com".into());
    let error = env().await.install_crds([crd]).await.unwrap_err().to_string();
    assert!(error.contains("misnamed.testenv.example.com") && error.contains("spec.names.plural"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_may_do_only_what_was_granted_and_only_there() {
    let env = env().await;
    let namespace = env.namespace().await.unwrap();
    let user = env.user("limited", Some(&namespace), may("list")).await.unwrap();
    let here = Api::<ConfigMap>::default_namespaced(user.client().unwrap());
    here.list(&Default::default()).await.unwrap();
    assert_eq!(code(create(&here, "a").await), Some(403));
    assert_eq!(
        code(Api::<ConfigMap>::all(user.client().unwrap()).list(&Default::default()).await),
        Some(403)
    );

    user.grant(may("create")).await.unwrap();
    assert_eq!(create(&here, "a").await.unwrap().metadata.namespace, Some(namespace));

    let namesake = env.user("limited", None, may("list")).await.unwrap();
    assert_ne!(namesake.name(), user.name());
    Api::<ConfigMap>::all(namesake.client().unwrap()).list(&Default::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_account_acts_under_its_own_name() {
    let env = env().await;
    let namespace = env.namespace().await.unwrap();
    let error = env.service_account(&namespace, "robot").await.unwrap_err().to_string();
    assert!(error.contains("robot") && error.contains("not found"), "{error}");

    let account = ServiceAccount { metadata: config_map("robot").metadata, ..Default::default() };
    Api::namespaced(env.client().unwrap(), &namespace).create(&Default::default(), &account).await.unwrap();
    let robot = env.service_account(&namespace, "robot").await.unwrap();
    assert_eq!(robot.name(), format!("system:serviceaccount:{namespace}:robot"));
    let config_maps = Api::namespaced(robot.client().unwrap(), &namespace);
    assert_eq!(code(create(&config_maps, "a").await), Some(403));
    robot.grant(may("create")).await.unwrap();
    create(&config_maps, "a").await.unwrap();
    let codes: Vec<_> = env.requests_by(&robot).await.unwrap().iter().map(|request| request.code).collect();
    assert_eq!(codes, [403, 201]);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_answered_request_is_recorded_once_and_at_once() {
    let env = env().await;
    let (user, namespace) = (env.admin("counted").await.unwrap(), env.namespace().await.unwrap());
    let config_maps = Api::<ConfigMap>::namespaced(user.client().unwrap(), &namespace);
    let watch = config_maps.watch(&Default::default(), "0").await.unwrap();
    drop(watch);
    for count in 1..=30 {
        create(&config_maps, &format!("c{count}")).await.unwrap();
        let requests = env.requests_by(&user).await.unwrap();
        assert_eq!(requests.iter().filter(|request| request.is_write()).count(), count);
    }
    Api::<Namespace>::all(user.client().unwrap()).get_status(&namespace).await.unwrap();

    let requests = env.requests_by(&user).await.unwrap();
    assert_eq!(requests.len(), 32);
    assert_eq!(requests.iter().filter(|request| request.verb == "watch").count(), 1);
    let created = requests.iter().find(|request| request.is_write()).unwrap();
    assert_eq!((&*created.verb, &*created.resource, created.code), ("create", "configmaps", 201));
    assert_eq!((created.namespace.as_ref(), created.name.as_deref()), (Some(&namespace), Some("c1")));
    assert_eq!(requests[31].subresource.as_deref(), Some("status"));
}

#[test]
fn the_environment_outlives_the_runtime_and_thread_that_used_it() {
    let names: Vec<_> = (0..2)
        .map(|_| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            std::thread::spawn(move || runtime.block_on(async { env().await.namespace().await.unwrap() }))
        })
        .map(|thread| thread.join().unwrap())
        .collect();
    assert_ne!(names[0], names[1]);
}

#[tokio::test(flavor = "current_thread", start_paused = true)]
async fn a_wait_ends_at_its_deadline_even_if_a_check_hangs() {
    let error =
        remuda_testenv::eventually("the moon", async || std::future::pending::<Option<()>>().await).await;
    assert_eq!(error.unwrap_err().to_string(), "gave up after 30s waiting for: the moon");
}

#[tokio::test(flavor = "multi_thread")]
async fn etcd_refuses_everyone_without_its_own_certificate_on_both_ports() {
    let env = env().await;
    let folder = env.kubeconfig().parent().unwrap();
    let commands = processes_in(folder).join("\0");
    let admin = env.admin("stranger").await.unwrap().config().auth_info;
    let read = |name: &str| STANDARD.encode(std::fs::read(folder.join(name)).unwrap());
    let mut own = admin.clone();
    own.client_certificate_data = Some(read("etcd.crt"));
    own.client_key_data = Some(read("etcd.key").into());

    for flag in ["--listen-client-urls=https://", "--listen-peer-urls=https://"] {
        let address = commands.split('\0').find_map(|argument| argument.strip_prefix(flag)).unwrap();
        let answers = async |scheme: &str, auth_info: &AuthInfo| {
            let mut config = kube::Config::new(format!("{scheme}://{address}").parse().unwrap());
            config.accept_invalid_certs = true;
            config.auth_info = auth_info.clone();
            let request = http::Request::get("/version").body(Vec::new()).unwrap();
            kube::Client::try_from(config).unwrap().request_text(request).await.is_ok()
        };
        assert!(answers("https", &own).await, "{flag}");
        assert!(!answers("https", &admin).await, "{flag}");
        assert!(!answers("https", &AuthInfo::default()).await, "{flag}");
        assert!(!answers("http", &AuthInfo::default()).await, "{flag}");
    }
}
