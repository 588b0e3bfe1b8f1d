//! Previews of the `website` example, on a server of their own since it watches every namespace.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, CustomResourceExt, api::DynamicObject};
use remuda_examples::website::{
    self,
    api::{APPLIED, Website, WebsiteSpec},
};
use remuda_generic::{FactoryBuilder, apply::Action, prelude::*};
use remuda_operator::{LeaderElection, Operator, Preview, PreviewOutcome};
use remuda_testenv::{AuditedRequest, TestEnv, User};
use serde_json::{Value, json};

use crate::{
    controllers::{from_json, merge, start, until},
    operator::Operating,
    program::Program,
};

const WEBSITES: usize = 1000;

/// The next release gives each server a variable. It also gives some Websites a ConfigMap, takes the Service of others, and
/// changes a selector, which is immutable.
fn change_children(children: &mut Vec<DynamicObject>) {
    let name = children[0].name_any();
    let kind = |child: &DynamicObject| child.types.as_ref().unwrap().kind.clone();
    let deployment = &mut children.iter_mut().find(|child| kind(child) == "Deployment").unwrap().data["spec"];
    deployment["template"]["spec"]["containers"][0]["env"] = json!([{"name": "SITE", "value": name}]);
    if name == "site-7" {
        deployment["selector"]["matchLabels"]["tier"] = json!("web");
        deployment["template"]["metadata"]["labels"]["tier"] = json!("web");
    }
    children.retain(|child| kind(child) != "Service" || !name.ends_with("11"));
    if name.ends_with("00") {
        children.push(from_json(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("{name}-extra")}}),
        ));
    }
}

async fn release(builder: FactoryBuilder, user: &User, is_changed: bool) -> SharedControllerFactory {
    let factory = builder.connect(user.config()).await.unwrap();
    let apply = factory.apply();
    let changed = apply.with_injector(|children| {
        change_children(children);
        Ok(())
    });
    website::register_with(&factory, if is_changed { changed } else { apply });
    factory
}

fn builder() -> FactoryBuilder {
    website::builder(Selector::everything()).unwrap()
}

async fn preview(user: &User, is_changed: bool) -> Preview {
    let factory = release(builder().for_preview(), user, is_changed).await;
    let election = LeaderElection::new("default", "website").unwrap();
    Operator::new(&factory).crds([Website::crd()]).leader_election(election).preview().await.unwrap()
}

async fn add_websites(websites: &Api<Website>, count: usize) {
    let add = async |number| {
        // A Website with no replicas has no Pods to restart.
        let spec = WebsiteSpec {
            image: "nginx".into(),
            replicas: Some(i32::from(number != 3)),
            ..Default::default()
        };
        websites.create(&Default::default(), &Website::new(&format!("site-{number}"), spec)).await.unwrap();
    };
    stream::iter(0..count).for_each_concurrent(8, add).await;
}

/// Waits until so many requests match. It fails only if their number stands still, since there may be thousands.
async fn await_requests(env: &TestEnv, user: &User, count: usize, matches: impl Fn(&AuditedRequest) -> bool) {
    let mut seen = 0;
    while seen < count {
        let before = seen;
        until("more requests", async || {
            seen = env.requests_by(user).await.unwrap().iter().filter(|request| matches(request)).count();
            seen > before
        })
        .await;
    }
}

fn is_real_write(request: &AuditedRequest) -> bool {
    request.is_write() && !request.uri.contains("dryRun=All")
}

async fn pod_templates(env: &TestEnv) -> BTreeMap<String, Value> {
    let deployments = Api::<Deployment>::all(env.client().unwrap()).list(&Default::default()).await.unwrap();
    let running =
        deployments.into_iter().filter(|deployment| deployment.spec.as_ref().unwrap().replicas != Some(0));
    running.map(|deployment| (deployment.name_any(), json!(deployment.spec.unwrap().template))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_run_makes_exactly_the_changes_that_the_preview_of_1000_websites_showed() {
    let env = TestEnv::start().await.unwrap();
    let [old, previewer, new] =
        futures::future::join_all(["old", "previewer", "new"].map(|name| env.admin(name)))
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect::<Vec<_>>()
            .try_into()
            .unwrap();
    let websites = Api::<Website>::default_namespaced(env.client().unwrap());
    let factory = release(builder(), &old, false).await;
    remuda_operator::install_crds(factory.rest(), [Website::crd()]).await.unwrap();
    let running = Operating::spawn(Operator::new(&factory));
    add_websites(&websites, WEBSITES).await;
    let is_status =
        |request: &AuditedRequest| request.subresource.as_deref() == Some("status") && request.code == 200;
    await_requests(&env, &old, WEBSITES, is_status).await;
    let cache = factory.controller::<Website>().cache();
    until("the Websites", async || {
        cache.list(None, &Selector::everything()).unwrap().iter().all(|it| APPLIED.is_true(&it.status))
    })
    .await;

    // Both previews run beside the old release.
    let unchanged = preview(&previewer, false).await;
    assert_eq!(
        (unchanged.outcome(), unchanged.totals.previewed_parents),
        (PreviewOutcome::Unchanged, WEBSITES),
        "{unchanged}"
    );
    let changed = preview(&previewer, true).await;
    let totals = &changed.totals;
    assert_eq!(changed.outcome(), PreviewOutcome::Changed, "{changed}");
    assert_eq!(
        [totals.created, totals.updated, totals.replaced, totals.deleted],
        [9, 999, 1, 10],
        "{changed}"
    );
    let summary = changed.to_string();
    assert!(summary.lines().count() <= 40 && summary.contains("and 997 more  (RESTARTS PODS)"), "{summary}");
    assert_eq!(format!("{changed:#}").matches("RESTARTS PODS").count(), WEBSITES - 1);
    let requests = env.requests_by(&previewer).await.unwrap();
    assert_eq!(
        requests.iter().filter(|request| is_real_write(request)).collect::<Vec<_>>(),
        Vec::<&AuditedRequest>::new()
    );
    assert!(requests.iter().filter(|request| request.is_write()).count() >= WEBSITES);
    assert!(!requests.iter().any(|request| ["leases", "events"].contains(&&*request.resource)));
    running.stop().await.unwrap();

    let mut shown = Vec::new();
    let mut restarts = BTreeSet::new();
    for change in changed.parents.iter().flat_map(|parent| &parent.children) {
        let verbs: &[_] = match change.action {
            Action::Create => &["create"],
            Action::Update => &["patch"],
            Action::Replace => &["delete", "create"],
            _ => &["delete"],
        };
        let (plural, name) = (&change.object.resource.api().plural, change.object.key.name());
        shown.extend(verbs.iter().map(|verb| format!("{verb} {plural} {name}")));
        restarts.extend(change.restarts_pods.then(|| name.to_owned()));
    }
    let before = pod_templates(&env).await;
    let running = start(&release(builder(), &new, true).await).await;
    let is_change = |request: &AuditedRequest| {
        is_real_write(request)
            && request.code < 300
            && request.subresource.is_none()
            && request.resource != "events"
    };
    await_requests(&env, &new, shown.len(), is_change).await;
    // Nothing is left to do, so no further change can come.
    assert_eq!(preview(&previewer, true).await.outcome(), PreviewOutcome::Unchanged);
    running.stop().await.unwrap();
    let made = env.requests_by(&new).await.unwrap().into_iter().filter(is_change);
    let mut made: Vec<_> =
        made.map(|it| format!("{} {} {}", it.verb, it.resource, it.name.unwrap_or_default())).collect();
    made.sort();
    shown.sort();
    assert_eq!(made, shown);
    let after = pod_templates(&env).await;
    assert_eq!(
        after
            .into_iter()
            .filter(|(name, template)| before[name] != *template)
            .map(|(name, _)| name)
            .collect::<BTreeSet<_>>(),
        restarts
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_flag_exits_as_kubectl_diff_does() {
    let env = TestEnv::start().await.unwrap();
    // The running operator would hold this port, and the preview has its flags.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!("--listen={}", taken.local_addr().unwrap());
    let run = async |kubeconfig: &std::path::Path, flag: &str| {
        let mut program =
            Program::start(kubeconfig, &["website", flag, &listen, "--leader-elect=default/website"]);
        (program.exit().await.code().unwrap(), program.stdout.all().join("\n"))
    };
    assert_eq!(run("/absent".as_ref(), "--preview").await, (2, String::new()));
    let (code, text) = run(env.kubeconfig(), "--preview").await;
    assert!(
        code == 1 && text.contains("websites.example.com") && text.contains("Errors:   0"),
        "{code} {text}"
    );

    let factory = release(builder(), &env.admin("old").await.unwrap(), false).await;
    remuda_operator::install_crds(factory.rest(), [Website::crd()]).await.unwrap();
    let running = start(&factory).await;
    let websites = Api::<Website>::default_namespaced(env.client().unwrap());
    add_websites(&websites, 1).await;
    until("the children", async || APPLIED.is_true(&websites.get("site-0").await.unwrap().status)).await;
    running.stop().await.unwrap();
    let (code, text) = run(env.kubeconfig(), "--preview").await;
    assert!(code == 0 && text.contains("0 of 1 would change"), "{code} {text}");

    websites
        .patch("site-0", &PatchParams::default(), &merge(json!({"spec": {"image": "httpd"}})))
        .await
        .unwrap();
    let (code, text) = run(env.kubeconfig(), "--preview=json").await;
    let change = &serde_json::from_str::<Value>(&text).unwrap()["parents"][0]["children"][0];
    let expected = json!({
        "action": "update",
        "object": {"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "default", "name": "site-0"},
        "fields": [{"path": "spec.template.spec.containers[server].image", "old": "\"nginx\"", "new": "\"httpd\""}],
        "reason": null,
        "restartsPods": true,
    });
    assert_eq!((code, change), (1, &expected));

    websites
        .patch("site-0", &PatchParams::default(), &merge(json!({"spec": {"pages": {"a/b": ""}}})))
        .await
        .unwrap();
    let (code, text) = run(env.kubeconfig(), "--preview=full").await;
    assert!(code == 2 && text.contains("Website default/site-0: the handler website fails"), "{code} {text}");
}
