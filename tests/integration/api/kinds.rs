//! Every kind of every group crate.

use std::sync::Arc;

use futures::future::{FutureExt, LocalBoxFuture, join_all};
use kube::api::PostParams;
use remuda_generic::{
    CreateClient, Kind, UpdateClient,
    prelude::*,
    write::{Deleter, Getter},
};
use serde_json::{Value, json};

use super::{factory_on, quiet_env, subresources::signing_request_spec};
use crate::controllers::{Journal, from_json, start, until};

/// Registers a handler. The future creates the object, sees it in the cache and the handler, and deletes it.
fn lifecycle<K: Kind, C, ViaCache, ViaClient>(
    controller: Arc<C>,
    cache: Arc<impl Getter<K, ViaCache> + ?Sized + 'static>,
    namespace: &str,
    mut fields: Value,
) -> LocalBoxFuture<'static, ()>
where
    C: ControllerMeta<K> + CreateClient<K> + UpdateClient<K> + Deleter<K, ViaClient> + ?Sized + 'static,
{
    let resource = controller.resource_type();
    let name = fields["metadata"]["name"].as_str().unwrap_or(namespace).to_owned();
    let key = Key::new(resource.is_namespaced().then_some(namespace), &name);
    fields["metadata"] = json!({"name": name, "namespace": key.namespace()});
    let (seen, object) = (Journal::new(), from_json::<K>(fields));
    let journal = seen.clone();
    controller.on_change("note", async move |key, object| {
        journal.push((key, object.and_then(|object| object.uid())));
        Ok(None)
    });

    async move {
        let created = controller.create(&object).await.unwrap();
        seen.has((key.clone(), created.uid())).await;
        assert_eq!(cache.find(&key).await.unwrap().unwrap().uid(), created.uid(), "{resource}");

        // This server has none of the controllers that would take the built-in finalizers off.
        let params = DeleteParams::background();
        controller.delete_key(&key, &params).await.unwrap();
        until(&format!("{resource} to go"), async || {
            let Some(held) = cache.find(&key).await.unwrap() else { return true };
            let mut held = serde_json::to_value(&*held).unwrap();
            held["metadata"]["finalizers"] = Value::Null;
            let subresource = resource.is_core("Namespace").then(|| {
                held["spec"] = json!({});
                "finalize"
            });
            let outsider = factory_on(quiet_env().await);
            drop(outsider.rest().update(&resource, &key, subresource, &held, &PostParams::default()).await);
            false
        })
        .await;
        seen.has((key, None)).await;
    }
    .boxed_local()
}

/// The accessors that a group crate's source declares.
fn declared(source: &str) -> Vec<&str> {
    let entries = source.lines().skip_while(|line| !line.ends_with("api_group! {")).skip(1);
    entries.map_while(|line| Some(line.trim().split_once(':')?.0)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_is_created_cached_handled_and_deleted() {
    let env = quiet_env().await;
    let (factory, namespace) = (factory_on(env), env.namespace().await.unwrap());
    let containers = json!([{"name": "c", "image": "c:1"}]);
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": containers}});
    let workload = json!({"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    let job = json!({"spec": {"template": {"spec": {"containers": containers, "restartPolicy": "Never"}}}});
    let binding =
        json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "none"}});
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let nothing = json!({"apiGroups": ["example.com"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["none"]});

    let mut lifecycles = Vec::new();
    macro_rules! table {
        ($($group:ident in $folder:literal { $($kind:ident: $fields:tt,)+ })+) => {$(
            let source = include_str!(concat!("../../../", $folder, "/src/lib.rs"));
            assert_eq!(declared(source), [$(stringify!($kind)),+], "the table lacks a kind");
            $(
                let controller = $group::Interface::$kind(&*$group::new(&factory));
                lifecycles.push(lifecycle(controller.clone(), controller.cache(), &namespace, json!($fields)));
            )+
        )+};
    }
    table! {
        remuda_admissionregistration_v1 in "admissionregistration-v1" {
            mutating_webhook_configuration: {},
            validating_admission_policy: {"spec": {"matchConstraints": {"resourceRules": [nothing]}, "validations": [{"expression": "true"}]}},
            validating_admission_policy_binding: {"spec": {"policyName": "none", "validationActions": ["Warn"]}},
            validating_webhook_configuration: {},
        }
        remuda_apiextensions_v1 in "apiextensions-v1" {
            custom_resource_definition: {
                "metadata": {"name": "kinds.groups.example.com"},
                "spec": {
                    "group": "groups.example.com", "scope": "Cluster", "names": {"kind": "Kind", "plural": "kinds"},
                    "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]
                }
            },
        }
        remuda_autoscaling_v2 in "autoscaling-v2" {
            horizontal_pod_autoscaler: {"spec": {"maxReplicas": 2, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "none"}}},
        }
        remuda_certificates_v1 in "certificates-v1" {
            certificate_signing_request: {"spec": signing_request_spec()},
        }
        remuda_coordination_v1 in "coordination-v1" {
            lease: {},
        }
        remuda_discovery_v1 in "discovery-v1" {
            endpoint_slice: {"addressType": "IPv4", "endpoints": []},
        }
        remuda_networking_v1 in "networking-v1" {
            ingress: {"spec": {"defaultBackend": {"service": {"name": "none", "port": {"number": 80}}}}},
            ingress_class: {"spec": {"controller": "example.com/none"}},
            ip_address: {"metadata": {"name": "192.0.2.1"}, "spec": {"parentRef": {"group": "example.com", "resource": "kinds", "name": "none"}}},
            network_policy: {"spec": {"podSelector": {}}},
            service_cidr: {"spec": {"cidrs": ["192.0.2.0/24"]}},
        }
        remuda_policy_v1 in "policy-v1" {
            pod_disruption_budget: {"spec": {"minAvailable": 1}},
        }
        remuda_scheduling_v1 in "scheduling-v1" {
            priority_class: {"value": 1},
        }
        remuda_apiregistration_v1 in "apiregistration-v1" {
            api_service: {
                "metadata": {"name": "v1.kinds.example.com"},
                "spec": {"group": "kinds.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
            },
        }
        remuda_apps_v1 in "apps-v1" {
            daemon_set: workload,
            deployment: workload,
            replica_set: workload,
            stateful_set: workload,
        }
        remuda_batch_v1 in "batch-v1" {
            cron_job: {"spec": {"schedule": "0 0 * * *", "jobTemplate": job}},
            job: job,
        }
        remuda_core_v1 in "core-v1" {
            config_map: {},
            endpoints: {"metadata": {"name": "no-service"}},
            event: {"involvedObject": {"namespace": namespace}},
            limit_range: {"spec": {"limits": []}},
            namespace: {"metadata": {"name": format!("{namespace}-more")}},
            node: {},
            persistent_volume: {"spec": {"accessModes": modes, "capacity": size, "hostPath": {"path": "/none"}}},
            persistent_volume_claim: {"spec": {"accessModes": modes, "resources": {"requests": size}}},
            pod: {"spec": {"containers": containers}},
            replication_controller: {"spec": {"template": template}},
            resource_quota: {},
            secret: {},
            service: {"spec": {"ports": [{"port": 80}]}},
            service_account: {},
        }
        remuda_node_harvesterhci_v1beta1 in "node-harvesterhci-v1beta1" {
            cloud_init: {"spec": {"matchSelector": {"no": "node"}}},
            hugepage: {"spec": {}},
            ksmtuned: {"spec": {}},
            node_config: {"spec": {}},
        }
        remuda_rbac_v1 in "rbac-v1" {
            cluster_role: {},
            cluster_role_binding: binding,
            role: {},
            role_binding: binding,
        }
        remuda_storage_v1 in "storage-v1" {
            csi_driver: {"spec": {}},
            csi_node: {"spec": {"drivers": []}},
            storage_class: {"provisioner": "example.com/none"},
            volume_attachment: {"spec": {"attacher": "none", "nodeName": "none", "source": {"persistentVolumeName": "none"}}},
        }
    }
    let running = start(&factory).await;
    join_all(lifecycles).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_api_service_gets_a_status_and_children() {
    use remuda_apiregistration_v1 as apiregistration;
    use remuda_core_v1::ConfigMap;

    let env = quiet_env().await;
    let (user, namespace) = (factory_on(env), env.namespace().await.unwrap());
    let name = format!("v1.{namespace}.example.com");
    let only_ours = KindOptions::new().fields(FieldSelector::everything().named(&name));
    let factory = SharedControllerFactory::builder().kind::<apiregistration::APIService>(only_ours);
    let factory = factory.build(env.client().unwrap());
    let (services, config_maps) =
        (apiregistration::new(&factory).api_service(), user.controller::<ConfigMap>());
    let [checked, noted] = ["Checked", "Noted"].map(Cond::new);
    let refuse = async |_, _| Err("not today".into());
    apiregistration::register_api_service_status_handler(&services, checked.clone(), "check", refuse);
    let child = crate::controllers::config_map(&namespace, "note", "1");
    apiregistration::register_api_service_generating_handler(
        &services,
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        noted.clone(),
        "note",
        async move |_, status| Ok((ObjectSet::new().with(&child), status)),
        GeneratingHandlerOptions::default(),
    );
    let running = start(&factory).await;

    let spec = json!({"group": &name[3..], "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1});
    let created =
        services.create(&from_json(json!({"metadata": {"name": name}, "spec": spec}))).await.unwrap();
    until("both conditions", async || {
        let status = services.get(&name).await.unwrap().status;
        noted.is_true(&status) && checked.get_message(&status) == Some("not today")
    })
    .await;
    let child = config_maps.get(&namespace, "note").await.unwrap();
    assert_eq!(Some(child.owner_references()[0].uid.clone()), created.uid());
    services.delete(&name, &DeleteParams::default()).await.unwrap();
    until("the child to go", async || config_maps.get(&namespace, "note").await.is_err()).await;
    running.stop().await.unwrap();
}
