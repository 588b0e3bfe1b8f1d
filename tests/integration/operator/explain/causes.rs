//! Operators that are broken in five ways, and what no answer may quote. `--nocapture` shows the answers.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::{apps::v1::Deployment, batch::v1::Job, core::v1::ConfigMap};
use kube::Api;
use remuda_generic::{prelude::*, register_generating_handler};
use remuda_operator::Operator;
use serde_json::json;

use super::{CANARY, Operating, page, says, serve};
use crate::{
    controllers::{config_map, deployment, from_json, merge, outsider},
    support::env,
    toys::{self, READY, ToyStatus, Widget, widget},
};

/// An operator whose Widget `shop` has the children that `wanted` returns.
struct Shop {
    namespace: String,
    address: SocketAddr,
    operating: Operating,
}

impl Shop {
    async fn open(
        namespace: &str,
        config: kube::Config,
        wanted: impl Fn(&str, &mut ToyStatus) -> ObjectSet + Clone + Send + Sync + 'static,
    ) -> Self {
        let factory = toys::factory_on(config, namespace).await;
        let widgets = factory.controller::<Widget>();
        let maps = factory.controller::<ConfigMap>();
        let apply = factory.apply().with_cache_types(&maps).with_cache_types(&factory.controller::<Job>());
        let cache = maps.cache();
        let home = namespace.to_owned();
        register_generating_handler(
            &widgets,
            |widget: &mut Widget| &mut widget.status,
            apply,
            READY,
            "app",
            async move |_, mut status: ToyStatus| {
                cache.get(&home, "defaults")?;
                let children = wanted(&home, &mut status);
                Ok::<_, StatusError<ToyStatus>>((children, status))
            },
            GeneratingHandlerOptions::default(),
        );
        widgets.on_remove("dns", async |_, _| Ok(None)).unwrap();
        let (address, operating) = serve(Operator::new(&factory));
        outsider().await.controller::<Widget>().create(&widget(namespace, "shop", 1)).await.unwrap();
        Self { namespace: namespace.to_owned(), address, operating }
    }

    async fn says(&self, parts: &[&str]) -> String {
        says(self.address, &page(&self.namespace, "shop"), parts).await
    }

    /// Both the list and the key's page must name `cause`.
    async fn names_cause(self, urgency: &str, cause: &str, details: &[&str]) {
        let path = page(&self.namespace, "shop");
        let list = says(self.address, "/explain", &[&format!("{urgency}: {path}"), cause]).await;
        let page = self.says(&[&[cause][..], details].concat()).await;
        println!("$ curl localhost:8080/explain\n{list}\n$ curl localhost:8080{path}\n{page}");
        self.operating.stop().await.unwrap();
    }
}

fn settings(namespace: &str, _: &mut ToyStatus) -> ObjectSet {
    ObjectSet::new().with(&config_map(namespace, "settings", CANARY))
}

async fn api<K>(namespace: &str) -> Api<K>
where
    K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
{
    Api::namespaced(env().await.client().unwrap(), namespace)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_right_is_named() {
    let namespace = toys::namespace().await;
    let rules = json!([
        {"apiGroups": ["toys.remuda.test"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": ["", "batch"], "resources": ["configmaps", "jobs"], "verbs": ["get", "list", "watch"]},
    ]);
    let user = env().await.user("shop", Some(&namespace), from_json(rules)).await.unwrap();
    let shop = Shop::open(&namespace, user.config(), settings).await;
    let cause = format!("cannot create v1 configmaps {namespace}/settings: 403 Forbidden; no role grants");
    let write = format!("write: create configmaps {namespace}/settings: 403");
    shop.names_cause("failing", &cause, &["backing off until", &write, "settings: does not exist"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_foreign_finalizer_is_named() {
    let namespace = toys::namespace().await;
    let shop = Shop::open(&namespace, env().await.config(), settings).await;
    shop.says(&["wrangler.cattle.io/dns, which handler dns owns", "settings: ready", "State:  idle"]).await;
    let widgets = api::<Widget>(&namespace).await;
    let finalizers = json!({"metadata": {"finalizers": ["wrangler.cattle.io/dns", "example.com/archive"]}});
    widgets.patch("shop", &PatchParams::default(), &merge(finalizers)).await.unwrap();
    widgets.delete("shop", &DeleteParams::default()).await.unwrap();
    let cause = "its deletion is held by the finalizer example.com/archive, which no handler here owns";
    shop.names_cause("stuck", cause, &["waiting for its finalizers", "being deleted since"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fight_is_named_with_its_field_and_its_rival() {
    let namespace = toys::namespace().await;
    let shop = Shop::open(&namespace, env().await.config(), settings).await;
    let maps = api::<ConfigMap>(&namespace).await;
    let rival = tokio::spawn(async move {
        let params = PatchParams { field_manager: Some("tuner".into()), ..PatchParams::default() };
        let patch = merge(json!({"data": {"value": format!("other-{CANARY}")}}));
        loop {
            drop(maps.patch("settings", &params, &patch).await);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    let cause = format!("manager \"tuner\" keeps changing data.value of ConfigMap {namespace}/settings");
    shop.names_cause("failing", &cause, &[&format!("cause: ConfigMap {namespace}/settings changed")]).await;
    rival.abort();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_stage_is_named_with_what_it_holds_back() {
    let namespace = toys::namespace().await;
    let stages = |namespace: &str, _: &mut ToyStatus| {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "job", "image": CANARY}]});
        let job: Job =
            from_json(json!({"metadata": {"name": "migrate"}, "spec": {"template": {"spec": pod}}}));
        ObjectSet::new().with(&job).then().with(&config_map(namespace, "settings", CANARY))
    };
    let shop = Shop::open(&namespace, env().await.config(), stages).await;
    shop.says(&["migrate: not ready (0 of 1 completed)", "waiting for a change in a child"]).await;
    let failure = json!({"type": "FailureTarget", "status": "True", "reason": "BackoffLimitExceeded", "message": CANARY});
    let status = merge(json!({"status": {"conditions": [failure]}}));
    api::<Job>(&namespace).await.patch_status("migrate", &PatchParams::default(), &status).await.unwrap();
    let cause = format!(
        "Job.batch {namespace}/migrate: failed (BackoffLimitExceeded); children of later stages that wait for it: 1"
    );
    shop.names_cause("stuck", &cause, &["settings: held back", "waiting for a change in a child"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_loop_is_named_with_the_field_that_changes() {
    let namespace = toys::namespace().await;
    let runs = Arc::new(AtomicU64::new(0));
    let counting = move |namespace: &str, status: &mut ToyStatus| {
        status.note = format!("{CANARY} {}", runs.fetch_add(1, Ordering::Relaxed));
        settings(namespace, status)
    };
    let shop = Shop::open(&namespace, env().await.config(), counting).await;
    let cause = "each run writes another status, which wakes it again; what changes: status.note";
    let write = format!("write: update widgets.toys.remuda.test/status {namespace}/shop: 200");
    shop.names_cause("hot", cause, &["held until", "(by this key's own write)", &write]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_error_selector_or_refusal_is_quoted() {
    let (namespace, factory, outsider) = toys::setup().await;
    let widgets = factory.controller::<Widget>();
    let maps = factory.controller::<ConfigMap>().cache();
    maps.add_indexer("by-value", |_: &ConfigMap| Ok(Vec::new())).unwrap();
    let home = namespace.clone();
    widgets.on_change("own", async move |_, _| {
        maps.list(Some(&home), &Selector::everything().equal("app", CANARY)?)?;
        maps.get_by_index("by-value", CANARY)?;
        Err(HandlerError::from(format!("bad password {CANARY}")).with_reason(CANARY))
    });
    widgets.on_change("panics", async |_, found| {
        assert!(found.is_none(), "{CANARY}");
        Ok(None)
    });
    let deployments = factory.controller::<Deployment>();
    let mut invalid = deployment(&namespace, "web");
    invalid.spec.as_mut().unwrap().template.spec.as_mut().unwrap().restart_policy = Some(CANARY.into());
    let refusal = deployments.create(&invalid).await.unwrap_err();
    assert!(refusal.to_string().contains(CANARY), "{refusal}");
    for (name, hides) in [("invalid", false), ("hides", true)] {
        let deployments = deployments.clone();
        let invalid = invalid.clone();
        widgets.on_change(name, async move |_, _| match deployments.create(&invalid).await {
            Err(error) if hides => Err(error.to_string().into()),
            created => created.map(|_| None).map_err(Into::into),
        });
    }
    let (address, operating) = serve(Operator::new(&factory));
    outsider.controller::<Widget>().create(&widget(&namespace, "shop", 1)).await.unwrap();

    let refused = format!("was refused: create deployments.apps {namespace}/web: 422");
    let concerns = [
        "handler own: an error of its own",
        "handler panics: it panicked",
        "422 Invalid; spec.template.spec.restartPolicy: FieldValueNotSupported",
        &refused,
    ];
    says(address, "/explain", &concerns).await;
    let reads = ["read: a selection of cached configmaps", "read: cached configmaps by index by-value"];
    says(address, &page(&namespace, "shop"), &[&concerns[..], &reads[..]].concat()).await;
    operating.stop().await.unwrap();
}
