//! Who the server takes us for: credentials that are revoked, and the program's name.

use std::{fs, path::PathBuf, time::Duration};

use futures::future::join_all;
use http::{HeaderValue, header::USER_AGENT};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{Api, Config};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator, Timings};
use remuda_testenv::{FaultProxy, Match, User};
use serde_json::json;
use tempfile::TempDir;

use super::status;
use crate::{
    controllers::{builder, config_map, from_json, namespace, outsider, start, until},
    operator::Operating,
    support::{env, eventually},
};

/// A token in a file, which a plugin prints too.
struct Token(TempDir);

impl Token {
    fn of(config: &Config) -> Self {
        let token = Self(tempfile::tempdir().unwrap());
        token.set(config);
        token
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn set(&self, config: &Config) {
        let user = serde_json::to_value(&config.auth_info).unwrap();
        fs::write(self.path("next"), format!("{}\n", user["token"].as_str().unwrap())).unwrap();
        fs::rename(self.path("next"), self.path("token")).unwrap();
    }

    fn by_file(&self, mut config: Config) -> Config {
        config.auth_info = from_json(json!({"tokenFile": self.path("token")}));
        config
    }

    /// The plugin gives no expiry.
    fn by_plugin(&self, mut config: Config) -> Config {
        let script = r#"cd "$0"; echo >> runs; token=$(cat token) || { echo hunter2; exit 3; }
            printf '{"status": {"token": "%s"}}' "$token""#;
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
            "command": "sh", "args": ["-c", script, self.0.path()],
        });
        config.auth_info = from_json(json!({"exec": exec}));
        config
    }

    fn runs(&self) -> usize {
        fs::read(self.path("runs")).unwrap().len()
    }
}

async fn account(ns: &str, name: &str) -> User {
    let account = from_json(json!({"metadata": {"namespace": ns, "name": name}}));
    outsider().await.controller::<ServiceAccount>().create(&account).await.unwrap();
    let user = env().await.service_account(ns, name).await.unwrap();
    let rule = json!({"apiGroups": ["", "coordination.k8s.io"], "resources": ["configmaps", "leases"], "verbs": ["*"]});
    user.grant(vec![from_json(rule)]).await.unwrap();
    user
}

async fn revoke(ns: &str, name: &str, user: &User) {
    outsider().await.controller::<ServiceAccount>().delete(ns, name, &DeleteParams::default()).await.unwrap();
    let client = user.client().unwrap();
    let is_refused = |error| matches!(error, kube::Error::Api(status) if status.code == 401);
    until("the token to be refused", async || client.apiserver_version().await.is_err_and(is_refused)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_token_is_replaced_from_the_plugin_or_the_file() {
    let ns = namespace().await;
    let old = account(&ns, "old").await;
    let new = account(&ns, "new").await;
    let token = Token::of(&old.config());
    let by_plugin = builder(&ns).connect(token.by_plugin(old.config())).await.unwrap();
    let runs_for_one_client = token.runs();
    let by_file = builder(&ns).connect(token.by_file(old.config())).await.unwrap();
    let underneath = by_plugin.rest().client().clone();
    token.set(&new.config());
    revoke(&ns, "old", &old).await;

    for (prefix, factory) in [("plugin", &by_plugin), ("file", &by_file)] {
        let config_maps = factory.controller::<ConfigMap>();
        let objects: Vec<_> =
            (0..10).map(|number| config_map(&ns, &format!("{prefix}{number}"), "")).collect();
        for created in join_all(objects.iter().map(|object| config_maps.create(object))).await {
            created.unwrap();
        }
    }
    assert_eq!(token.runs(), 2 * runs_for_one_client, "the writes shared one renewal");
    Api::<ConfigMap>::namespaced(underneath, &ns).get("plugin0").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_keeps_its_lease_and_its_cache_when_its_token_is_revoked() {
    let ns = namespace().await;
    let old = account(&ns, "old").await;
    let new = account(&ns, "new").await;
    let token = Token::of(&old.config());
    let timeouts = Timeouts { watch: Duration::from_secs(2), ..Timeouts::default() };
    let factory = builder(&ns).timeouts(timeouts).connect(token.by_plugin(old.config())).await.unwrap();
    let _cache = factory.controller::<ConfigMap>().cache();
    let timings = Timings { retry_period: Duration::from_millis(200), ..Timings::default() };
    let election = LeaderElection::new(&ns, "lock").unwrap().timings(timings).unwrap();
    let leader = Operating::spawn(Operator::new(&factory).leader_election(election));
    let leases = outsider().await.controller::<Lease>();
    eventually("the Lease", async || leases.get(&ns, "lock").await.ok()).await;

    token.set(&new.config());
    revoke(&ns, "old", &old).await;
    for (verb, resource) in [("update", "leases"), ("watch", "configmaps")] {
        until(verb, async || {
            let requests = env().await.requests_by(&new).await.unwrap();
            requests
                .iter()
                .any(|request| request.verb == verb && request.resource == resource && request.code == 200)
        })
        .await;
    }
    leader.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_401_that_stays_is_tried_twice_and_a_failing_plugin_is_named() {
    let ns = namespace().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let token = Token::of(&proxy.config());
    let renewable =
        builder(&ns).connect(token.by_plugin(proxy.config())).await.unwrap().controller::<ConfigMap>();
    let fixed = builder(&ns).connect(proxy.config()).await.unwrap().controller::<ConfigMap>();
    let refused = proxy.inject(Match::any(), status(401));
    let object = config_map(&ns, "a", "");
    assert_eq!(fixed.create(&object).await.unwrap_err().status().unwrap().code, 401);
    assert_eq!(refused.hits(), 1);
    assert_eq!(renewable.create(&object).await.unwrap_err().status().unwrap().code, 401);
    assert_eq!(refused.hits(), 3);

    fs::remove_file(token.path("token")).unwrap();
    let said = renewable.create(&object).await.unwrap_err().to_string();
    assert!(said.contains("the credential plugin failed") && !said.contains("hunter2"), "{said}");
    refused.remove();
    renewable.create(&object).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_and_managed_fields_name_the_program() {
    let ns = namespace().await;
    let path = std::env::current_exe().unwrap();
    let program = path.file_name().unwrap().to_str().unwrap();
    for (way, manager) in [("config", program), ("client", program), ("named", "shop")] {
        let proxy = FaultProxy::start(env().await.config()).await.unwrap();
        let mut config = proxy.config();
        config.headers.extend((way == "named").then_some((USER_AGENT, HeaderValue::from_static("shop/1"))));
        let factory = match way {
            "client" => builder(&ns).build(proxy.client().unwrap()),
            _ => builder(&ns).connect(config).await.unwrap(),
        };
        let config_maps = factory.controller::<ConfigMap>();
        let _cache = config_maps.cache();
        let _running = start(&factory).await;
        let created = config_maps.create(&config_map(&ns, way, "")).await.unwrap();
        assert_eq!(created.managed_fields()[0].manager.as_deref(), Some(manager));
        let ending = if way == "named" { "shop/1" } else { concat!(" remuda/", env!("CARGO_PKG_VERSION")) };
        for agent in proxy.requests().into_iter().map(|request| request.user_agent.unwrap()) {
            assert!(agent.starts_with(&format!("{manager}/")) && agent.ends_with(ending), "{agent}");
        }
    }
}
