//! What each registration adds to the roles.

use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, Namespace, Node, PersistentVolumeClaim, Secret},
    rbac::v1::ClusterRole,
};
use kube::{Api, api::DynamicObject, core::GroupVersionKind};
use remuda_generic::{prelude::*, register_children_handler, register_status_handler};
use remuda_operator::{Clusters, Deploy, Operator, retire_version};
use serde_json::json;

use super::{manifests, rules};
use crate::{
    controllers::{builder, config_map, from_json, namespace, start, timeouts, until},
    operator::Operating,
    support::env,
    toys::{self, ToyStatus, Widget},
};

/// The rules of a factory that is confined to the namespace `a`.
fn derived(register: impl FnOnce(&SharedControllerFactory)) -> Vec<String> {
    let factory = builder("a").offline();
    register(&factory);
    rules(&manifests(Operator::new(&factory), "o"))
}

fn generating(
    apply: fn(&SharedControllerFactory) -> Apply,
    options: GeneratingHandlerOptions,
) -> Vec<String> {
    derived(|factory| {
        let nothing = async |_: Arc<Widget>| Ok(ObjectSet::new());
        register_children_handler(&factory.controller::<Widget>(), apply(factory), "g", nothing, options);
    })
}

fn cached(factory: &SharedControllerFactory) -> Apply {
    factory.apply().with_cache_types(&factory.controller::<ConfigMap>())
}

#[test]
fn caches_and_handlers_get_their_verbs_in_their_namespaces() {
    assert!(derived(|factory| drop(factory.controller::<Secret>())).is_empty());
    let handled = derived(|factory| {
        let widgets = factory.controller::<Widget>();
        let same = async |_: Arc<Widget>, status: ToyStatus| Ok(status);
        register_status_handler(&widgets, |widget: &mut Widget| &mut widget.status, NoCondition, "s", same);
        factory.controller::<Node>().on_remove("r", async |_, _| Ok(None)).unwrap();
        factory.recorder("o");
    });
    let expected = [
        "* nodes: list watch update",
        "a events: create patch",
        "a widgets/status: update",
        "a widgets: list watch",
        "default events: create patch",
    ];
    assert_eq!(handled, expected);

    let optional = derived(|factory| {
        factory.while_served::<Widget>(|widgets| {
            widgets.on_remove("r", async |_, _| Ok(None))?;
            Ok(())
        });
        factory.while_served_dynamic(GroupVersionKind::gvk("x.test", "v1", "Policy"), |_| Ok(()));
    });
    assert_eq!(
        optional,
        ["a events: create patch", "a policies: list watch", "a widgets: list watch update"]
    );
}

#[test]
fn a_parent_is_written_only_if_it_may_be_held_or_noted_on() {
    let children = "a configmaps: get list watch create patch delete";
    let plain = GeneratingHandlerOptions::default;
    assert_eq!(generating(cached, plain()), [children, "a widgets: get list watch"]);
    for options in [
        GeneratingHandlerOptions { allow_cross_namespace: true, ..plain() },
        GeneratingHandlerOptions { no_owner_reference: true, ..plain() },
    ] {
        assert_eq!(generating(cached, options), [children, "a widgets: get list watch update"]);
    }
    let dynamic = GeneratingHandlerOptions { dynamic_lookup: true, ..plain() };
    assert_eq!(generating(cached, dynamic), [children, "a widgets: get list watch patch"]);

    let roles = |factory: &SharedControllerFactory| factory.apply().with_kind::<ClusterRole>();
    assert_eq!(generating(roles, plain()), ["a widgets: get list watch"]);
    assert_eq!(
        generating(roles, GeneratingHandlerOptions { allow_cluster_scoped: true, ..plain() }),
        ["* clusterroles: get list watch create patch delete", "a widgets: get list watch update"]
    );
    let blocking = |factory: &SharedControllerFactory| cached(factory).with_set_owner_reference(true, true);
    let own_flags = GeneratingHandlerOptions { no_owner_reference: true, ..plain() };
    assert_eq!(
        generating(blocking, own_flags),
        [children, "a widgets/finalizers: update", "a widgets: get list watch"]
    );

    let with_teardown = derived(|factory| {
        let handler = async |_: Arc<Widget>| Ok(Generated::<()>::new(ObjectSet::new()));
        register_children_handler(&factory.controller::<Widget>(), cached(factory), "g", handler, plain());
    });
    assert_eq!(with_teardown, [children, "a widgets: get list watch update"]);
}

#[test]
fn a_kind_that_is_never_deleted_gets_delete_only_for_its_owner_references() {
    let kept = |factory: &SharedControllerFactory| factory.apply().with_kind::<Secret>().with_no_delete();
    let secrets = |no_owner_reference| {
        generating(kept, GeneratingHandlerOptions { no_owner_reference, ..Default::default() }).remove(0)
    };
    assert_eq!(secrets(true), "a secrets: get list watch create patch");
    assert_eq!(secrets(false), "a secrets: get list watch create patch delete");
}

#[test]
fn some_kinds_of_child_need_a_read_of_another_kind() {
    let rules = |apply| {
        generating(apply, GeneratingHandlerOptions { allow_cluster_scoped: true, ..Default::default() })
    };
    let has = |apply, rule: &str| rules(apply).iter().any(|found| found == rule);
    assert!(has(|factory| factory.apply().with_kind::<StatefulSet>(), "a pods: list"));
    assert!(has(|factory| factory.apply().with_kind::<PersistentVolumeClaim>(), "* storageclasses: get"));
    assert!(has(|factory| factory.apply().with_kind::<Namespace>(), "* *: list"));
    let never_pruned = |factory: &SharedControllerFactory| {
        factory.apply().with_kind::<Namespace>().with_no_delete_gvk(GroupVersionKind::gvk(
            "",
            "v1",
            "Namespace",
        ))
    };
    assert!(!has(never_pruned, "* *: list") && !has(cached, "* *: list"));
}

#[test]
fn a_set_of_clusters_reads_its_secrets_and_holds_its_parents() {
    let clusters = Clusters::new("set", async |_| Ok(())).secrets("fleet", Selector::everything());
    let operator = Operator::new(&builder("a").offline()).clusters(clusters.parents::<ConfigMap>());
    let expected = [
        "* namespaces=kube-system: get",
        "a configmaps: get list watch update patch",
        "a events: create patch",
        "fleet secrets: list watch",
    ];
    assert_eq!(rules(&manifests(operator, "o")), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_factory_that_cannot_tell_its_needs_is_refused() {
    let deploy: Deploy = "a/b".parse().unwrap();
    let said = |factory| Operator::new(&factory).manifests(&deploy).unwrap_err().to_string();
    assert!(said(SharedControllerFactory::new(env().await.client().unwrap())).contains("offline"));
    let factory = builder("a").offline();
    factory.while_served::<Widget>(|_| Err("no licence".into()));
    factory.needs(Permission::on_resource("apps/v1", "deployments", [Verb::Get]));
    let said = said(factory);
    assert!(said.contains("no licence") && said.contains("no API group"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn children_elsewhere_and_a_cache_of_one_name_work_under_the_roles() {
    let env = env().await;
    let home = toys::namespace().await;
    let away = namespace().await;
    let builder = || {
        builder(&home)
            .kind::<ConfigMap>(KindOptions::new().namespace(&away))
            .kind::<Deployment>(KindOptions::new().fields(FieldSelector::everything().named("only")))
    };
    let register = |factory: &SharedControllerFactory| {
        // The second is in no cache, so its place is noted on the parent.
        let children =
            ObjectSet::new().with(&config_map(&away, "far", "")).with(&config_map(&home, "near", ""));
        let handler = async move |_: Arc<Widget>| Ok(children);
        let options = GeneratingHandlerOptions { allow_cross_namespace: true, ..Default::default() };
        register_children_handler(&factory.controller::<Widget>(), cached(factory), "g", handler, options);
        factory.controller::<Deployment>().cache();
    };
    let offline = builder().offline();
    register(&offline);
    let yaml = manifests(Operator::new(&offline), &home);
    assert!(rules(&yaml).contains(&format!("{home} deployments=only: list watch")), "{yaml}");
    let deployed = env.deploy(yaml).await.unwrap();
    let factory = builder().connect(deployed.config()).await.unwrap();
    register(&factory);
    let _running = start(&factory).await;

    let widgets = Api::<Widget>::namespaced(env.client().unwrap(), &home);
    let exists = async |ns: &str, name: &str| {
        Api::<ConfigMap>::namespaced(env.client().unwrap(), ns).get_opt(name).await.unwrap().is_some()
    };
    widgets.create(&Default::default(), &toys::widget(&home, "w", 1)).await.unwrap();
    until("the children", async || exists(&away, "far").await && exists(&home, "near").await).await;
    widgets.delete("w", &DeleteParams::default()).await.unwrap();
    until("the parent to go", async || widgets.get_opt("w").await.unwrap().is_none()).await;
    assert!(!exists(&away, "far").await);
    assert_eq!(deployed.review().unwrap().refused, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crd_is_installed_and_its_version_retired_under_the_roles() {
    let env = env().await;
    let ns = namespace().await;
    let group = format!("{ns}.remuda.test");
    let name = format!("relics.{group}");
    let crd = |storage: &str| {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let versions = ["v1", "v2"]
            .map(|version| json!({"name": version, "served": true, "storage": version == storage, "schema": schema}));
        let names = json!({"kind": "Relic", "plural": "relics"});
        let spec = json!({"group": group, "scope": "Namespaced", "names": names, "versions": versions});
        from_json(json!({"metadata": {"name": name}, "spec": spec}))
    };
    env.install_crds([crd("v1")]).await.unwrap();
    let admin = SharedControllerFactory::new(env.client().unwrap());
    let relics = admin.discover_controller(&GroupVersionKind::gvk(&group, "v1", "Relic")).await.unwrap();
    let relic = json!({"apiVersion": format!("{group}/v1"), "kind": "Relic", "metadata": {"name": "r", "namespace": ns}});
    relics.create(&from_json::<DynamicObject>(relic)).await.unwrap();

    let builder = || SharedControllerFactory::builder().timeouts(timeouts());
    let offline = builder().offline();
    retire_version(&offline, &name, "v1");
    let deployed = env.deploy(manifests(Operator::new(&offline).crds([crd("v2")]), &ns)).await.unwrap();
    let factory = builder().connect(deployed.config()).await.unwrap();
    let retirement = retire_version(&factory, &name, "v1");
    let _operating = Operating::spawn(Operator::new(&factory).crds([crd("v2")]));
    let finished = tokio::time::timeout(std::time::Duration::from_secs(180), retirement.finished()).await;
    assert_eq!(deployed.review().unwrap().refused, []);
    finished.unwrap().unwrap();
}

#[test]
fn growing_claims_adds_their_verbs() {
    let plain = generating(|factory| factory.apply().with_kind::<StatefulSet>(), Default::default());
    let mut added = generating(
        |factory| factory.apply().with_kind::<StatefulSet>().with_claim_expansion(),
        Default::default(),
    );
    added.retain(|rule| !plain.contains(rule));
    assert_eq!(added, ["a persistentvolumeclaims: list patch"]);
}
