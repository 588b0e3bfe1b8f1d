//! The `website` operator from its install to its uninstall, by the steps in `docs/deploying.md`.
//!
//! It runs as real processes under its printed roles. The test plays the Deployment controller and kube-proxy.

mod kubectl;
mod replica;

use std::time::Duration;

use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apps::v1::Deployment,
    core::v1::{Namespace, Service},
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, api::PostParams};
use kubectl::Kubectl;
use remuda_examples::website::{api::Website, v1alpha1};
use remuda_generic::{ResourceType, apply::HASH_LABEL, prelude::*};
use remuda_testenv::{PodRule, TestEnv, User, eventually_within};
use replica::Replica;
use serde_json::{Value, json};

use crate::{
    controllers::{from_json, merge},
    program::{Program, printed},
    webhook::replicas::KubeProxy,
};

/// Longer than the group's Lease lasts, and than the time between two looks for another release's webhooks.
const PATIENCE: Duration = Duration::from_secs(120);

async fn wait_for(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually_within(PATIENCE, what, async || check().await.then_some(())).await.unwrap();
}

#[derive(Debug, Clone, Copy, Default)]
struct Release {
    number: u32,
    has_webhooks: bool,
    is_sharded: bool,
    installs_crd: bool,
    retires_old_version: bool,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Upgrade,
    RollBack,
    SwitchWebhooks,
    SwitchSharding,
    Restart,
}

struct Life {
    env: TestEnv,
    kubectl: Kubectl,
    account: User,
    service: KubeProxy,
    random: fastrand::Rng,
    /// How likely a restart is at each point of a rollout.
    restart_chance: f64,
    /// The releases so far. The last one runs.
    releases: Vec<Release>,
    replicas: Vec<Replica>,
    /// The namespace of the Websites.
    shop: String,
    checks: i32,
    _pods: PodRule,
}

impl Release {
    async fn manifests(self, service: &KubeProxy) -> Vec<Value> {
        let mode = if self.is_sharded { "--shard" } else { "--leader-elect" };
        let mut flags = format!(
            "--image example.com/website:{} --listen :8080 {mode} website-system/website",
            self.number
        );
        if self.has_webhooks {
            flags += " --webhook-listen :9443 --webhook-secret website-system/website-webhooks";
            flags +=
                &format!(" --webhook-service website-system/website-webhooks:{}", service.address.port());
        }
        if self.installs_crd {
            flags += " --install-crd";
        }
        if self.retires_old_version {
            flags += " --retire-version v1alpha1";
        }
        let yaml = printed(&format!("website --print-manifests website-system/website {flags}")).await;
        let loaded = ObjectSet::load(&yaml).unwrap();
        let mut objects: Vec<_> = loaded.objects().unwrap().iter().map(|object| json!(object)).collect();
        for service in objects.iter_mut().filter(|object| object["kind"] == "Service") {
            service["spec"] = json!({"type": "ExternalName", "externalName": "localhost"});
        }
        objects
    }
}

impl Life {
    async fn install(release: Release, seed: u64, restart_chance: f64) -> Self {
        let env = TestEnv::builder().workloads(true).start().await.unwrap();
        let service = KubeProxy::start().await;
        let manifests = release.manifests(&service).await;
        let (kubectl, account) = Kubectl::install(&env, &manifests).await;
        let start = || Replica::start(&manifests, &account, &service);
        let replicas = futures::future::join_all([start(), start()]).await;
        let shop = env.namespace().await.unwrap();
        let _pods = env.pods(&shop).keep_healthy().await.unwrap();
        let random = fastrand::Rng::with_seed(seed);
        let releases = vec![release];
        let mut life = Self {
            env,
            kubectl,
            account,
            service,
            random,
            restart_chance,
            releases,
            replicas,
            shop,
            checks: 0,
            _pods,
        };
        life.check().await;
        life
    }

    fn release(&self) -> Release {
        *self.releases.last().unwrap()
    }

    fn api<K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.env.client().unwrap(), &self.shop)
    }

    async fn take(&mut self, step: Step) {
        let old = self.release();
        let next = Release {
            number: old.number + 1,
            installs_crd: self.random.bool(),
            retires_old_version: false,
            ..old
        };
        match step {
            Step::Restart => self.restart().await,
            Step::Upgrade => self.upgrade(next).await,
            Step::SwitchWebhooks => {
                self.upgrade(Release {
                    has_webhooks: !old.has_webhooks,
                    retires_old_version: old.has_webhooks,
                    ..next
                })
                .await
            }
            Step::SwitchSharding => self.upgrade(Release { is_sharded: !old.is_sharded, ..next }).await,
            Step::RollBack => {
                let earlier = self.releases[self.releases.len().saturating_sub(2)];
                // The CRD stays, unless the two releases differ in their conversion webhook.
                let except = if earlier.has_webhooks == old.has_webhooks { &["crd"][..] } else { &[] };
                self.roll_out(earlier, except).await;
                if old.has_webhooks && !earlier.has_webhooks && !earlier.retires_old_version {
                    self.annotate_all().await;
                }
            }
        }
        self.check().await;
    }

    async fn upgrade(&mut self, release: Release) {
        self.roll_out(release, &[]).await;
    }

    /// The four steps of an upgrade, without the components in `except`.
    async fn roll_out(&mut self, release: Release, except: &[&str]) {
        println!("rolling out {release:?}");
        self.releases.push(release);
        let manifests = release.manifests(&self.service).await;
        self.kubectl.reconcile_roles(&self.env, &manifests).await;
        self.restart_by_chance().await;
        self.kubectl.apply(&manifests, &[except, &["rbac"]].concat()).await;
        let mut terminating = Vec::new();
        for _ in 0..self.replicas.len() {
            self.replicas.push(Replica::start(&manifests, &self.account, &self.service).await);
            self.restart_by_chance().await;
            let old = self.replicas.remove(0);
            old.stop("TERM", &self.service).await;
            terminating.push(old.ends_cleanly());
        }
        futures::future::join_all(terminating).await;
        self.kubectl.apply(&manifests, except).await;
    }

    /// `kubectl annotate --all`, until the webhooks no longer refuse it.
    async fn annotate_all(&self) {
        let websites = self.api::<Website>();
        let mark = merge(json!({"metadata": {"annotations": {"rolled-back": self.checks.to_string()}}}));
        for name in websites.list(&Default::default()).await.unwrap().iter().map(Website::name_any) {
            wait_for("an annotation", async || {
                websites.patch(&name, &PatchParams::default(), &mark).await.is_ok()
            })
            .await;
        }
    }

    async fn restart_by_chance(&mut self) {
        if self.random.f64() < self.restart_chance {
            self.restart().await;
        }
    }

    async fn restart(&mut self) {
        let at = self.random.usize(..self.replicas.len());
        let signal = if self.random.bool() { "KILL" } else { "TERM" };
        println!("restarting replica {at} by SIG{signal}");
        let mut old = self.replicas.remove(at);
        let manifests = old.manifests.clone();
        old.stop(signal, &self.service).await;
        if signal == "KILL" {
            old.program.exit().await;
        } else {
            old.ends_cleanly().await;
        }
        self.replicas.insert(at, Replica::start(&manifests, &self.account, &self.service).await);
    }

    /// Creates, changes and deletes Websites, and waits for the operator's part in each.
    async fn check(&mut self) {
        self.checks += 1;
        let count = self.checks;
        let websites = self.api::<Website>();
        let site = |name: &str, spec: Value| -> Website {
            from_json(
                json!({"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": name}, "spec": spec}),
            )
        };
        let apply = async |name: &str| {
            let desired =
                site(name, json!({"image": "i", "secretName": format!("s{count}"), "teardown": ["true"]}));
            websites.patch(name, &PatchParams::apply("test").force(), &Patch::Apply(json!(desired))).await
        };
        // The API server learns of a change to the webhooks a moment later. A withdrawal waits for objections, and the leader
        // then takes the old version out of managedFields.
        let mut refusal = None;
        let is_written = async || apply("lasting").await.map_err(|error| refusal = Some(error)).ok();
        let written = eventually_within(PATIENCE, "the kind to be written", is_written).await;
        assert!(written.is_ok(), "{refusal:?}\n{:#?}", self.replicas[0].program.stderr);
        let has_webhooks = self.release().has_webhooks;
        let bad = site("bad", json!({"image": "i", "pages": {"no/file": ""}}));
        let dry_run = PostParams { dry_run: true, field_manager: None };
        wait_for("the webhooks to match the release", async || match websites.create(&dry_run, &bad).await {
            Ok(_) => !has_webhooks,
            Err(error) => has_webhooks && error.to_string().contains("a valid config key"),
        })
        .await;

        apply(&format!("site-{count}")).await.unwrap();
        let params = PatchParams::default();
        let size = count % 2 + 1;
        if has_webhooks {
            let resize = merge(json!({"spec": {"size": size}}));
            let old_clients = self.api::<v1alpha1::Website>();
            wait_for("the old version", async || {
                old_clients.patch("lasting", &params, &resize).await.is_ok()
            })
            .await;
            // No other client takes this field over, so managedFields go on naming the old version.
            let page = merge(json!({"spec": {"pages": {"index.html": count.to_string()}}}));
            old_clients.patch("lasting", &params, &page).await.unwrap();
        } else {
            websites.patch("lasting", &params, &merge(json!({"spec": {"replicas": size}}))).await.unwrap();
        }
        let previous = format!("site-{}", count - 1);
        if count > 1 {
            websites.delete(&previous, &DeleteParams::default()).await.unwrap();
        }
        let deployments = self.api::<Deployment>();
        let replicas = async |name: &str| deployments.get_opt(name).await.unwrap()?.spec?.replicas;
        wait_for("the operator's work", async || {
            for replica in &mut self.replicas {
                assert!(!replica.program.has_exited(), "{:#?}", replica.program.stderr);
            }
            replicas("lasting").await == Some(size)
                && replicas(&format!("site-{count}")).await.is_some()
                && websites.get_opt(&previous).await.unwrap().is_none()
        })
        .await;
        assert_eq!(websites.get("lasting").await.unwrap().spec.secret_name, Some(format!("s{count}")));
        let requests = self.env.requests_by(&self.account).await.unwrap();
        assert_eq!(requests.iter().find(|request| request.lacked_permission), None);
    }

    async fn uninstall(mut self) {
        let websites = ResourceType::of::<Website>();
        self.kubectl.delete_selected(&websites, "").await;
        self.restart_by_chance().await;
        wait_for("the Websites to go", async || self.kubectl.list(&websites, "").await.is_empty()).await;
        self.delete_manifests().await;
        self.leaves_nothing().await;
    }

    /// The last two steps of an uninstall.
    async fn delete_manifests(&mut self) {
        self.kubectl.delete(&self.replicas[0].manifests).await;
        for replica in &self.replicas {
            replica.stop("TERM", &self.service).await;
        }
        for mut replica in self.replicas.drain(..) {
            replica.program.exit().await;
        }
        for resource in [
            ResourceType::of::<ClusterRole>(),
            ResourceType::of::<ClusterRoleBinding>(),
            ResourceType::of::<Role>(),
            ResourceType::of::<RoleBinding>(),
            ResourceType::of::<Service>(),
        ] {
            self.kubectl.delete_selected(&resource, "remuda/operator=website-system.website").await;
        }
    }

    /// No object of any kind is the operator's or a Website's, and the Websites' namespace can be deleted.
    async fn leaves_nothing(&self) {
        let mut left = Vec::new();
        let is_clean = async || {
            left.clear();
            let (kinds, _) = self.kubectl.rest.watchable_kinds().await.unwrap();
            for resource in kinds.iter().filter(|resource| resource.api().kind != "Event") {
                for object in self.kubectl.list(resource, "").await {
                    let key = Key::of(&object);
                    if key.as_str().contains("website")
                        || key.namespace() == Some(&self.shop)
                        || object.labels().contains_key(HASH_LABEL)
                    {
                        left.push(format!("{resource} {key}"));
                    }
                }
            }
            left.is_empty().then_some(())
        };
        let outcome = eventually_within(PATIENCE, "nothing to be left", is_clean).await;
        assert!(outcome.is_ok(), "{left:#?}");
        let namespaces = Api::<Namespace>::all(self.env.client().unwrap());
        namespaces.delete(&self.shop, &DeleteParams::default()).await.unwrap();
        wait_for("the namespace to go", async || namespaces.get_opt(&self.shop).await.unwrap().is_none())
            .await;
    }

    async fn webhook_configurations(&self) -> usize {
        let mutating = self.kubectl.list(&ResourceType::of::<MutatingWebhookConfiguration>(), "").await;
        mutating.len()
            + self.kubectl.list(&ResourceType::of::<ValidatingWebhookConfiguration>(), "").await.len()
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Takes each step `LIFE_ROUNDS` times, and each switch in both directions, in an order that `LIFE_SEED` chooses.
#[tokio::test(flavor = "multi_thread")]
async fn website_is_safe_from_its_install_to_its_uninstall() {
    use Step::*;
    let mut life = Life::install(Release::default(), setting("LIFE_SEED", 1), 0.15).await;
    let round = [SwitchWebhooks, SwitchWebhooks, SwitchSharding, SwitchSharding, Restart];
    let mut steps = round.map(|step| vec![step]).to_vec();
    steps.push(vec![Upgrade, RollBack]);
    for number in 0..setting("LIFE_ROUNDS", 1) {
        life.random.shuffle(&mut steps);
        for step in steps.concat() {
            println!("round {number}: {step:?}");
            life.take(step).await;
        }
        // From the second round on, a rollback can undo a switch too.
        steps.extend((number == 0).then(|| vec![RollBack]));
    }
    life.uninstall().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_webhooks_go_with_the_manifests_and_one_command_frees_what_was_left_behind() {
    let mut life = Life::install(Release { has_webhooks: true, ..Release::default() }, 0, 0.0).await;
    assert_eq!(life.webhook_configurations().await, 2);
    // The operator is gone before the Websites are deleted, so their finalizers hold up the CRD.
    for replica in &life.replicas {
        replica.stop("KILL", &life.service).await;
    }
    life.kubectl.delete(&life.replicas[0].manifests).await;
    wait_for("the configurations to go", async || life.webhook_configurations().await == 0).await;
    life.replicas.clear();

    let mut command = Program::start(life.env.kubeconfig(), &["website", "--remove-finalizers"]);
    assert_eq!(command.exit().await.code(), Some(0), "{:?}", command.stderr);
    assert_eq!(command.stdout.all(), ["removed the finalizers of 2 objects"]);
    life.leaves_nothing().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn webhooks_of_a_rollout_that_was_undone_are_withdrawn_by_the_replicas_that_stayed() {
    let mut life = Life::install(Release::default(), 0, 0.0).await;
    let manifests = Release { has_webhooks: true, ..Release::default() }.manifests(&life.service).await;
    life.kubectl.reconcile_roles(&life.env, &manifests).await;
    life.kubectl.apply(&manifests, &["rbac"]).await;
    let newcomer = Replica::start(&manifests, &life.account, &life.service).await;
    newcomer.stop("KILL", &life.service).await;
    assert_eq!(life.webhook_configurations().await, 2);

    life.kubectl.apply(&life.replicas[0].manifests, &[]).await;
    life.check().await;
    assert_eq!(life.webhook_configurations().await, 0);
    life.uninstall().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_that_restarts_while_its_crd_is_being_deleted_finishes_the_teardowns() {
    let release = Release { has_webhooks: true, installs_crd: true, ..Release::default() };
    let mut life = Life::install(release, 0, 0.0).await;
    let manifests = life.replicas[0].manifests.clone();
    for replica in &life.replicas {
        replica.stop("TERM", &life.service).await;
    }
    futures::future::join_all(life.replicas.drain(..).map(Replica::ends_cleanly)).await;
    life.kubectl.delete_selected(&ResourceType::of::<CustomResourceDefinition>(), "").await;
    let websites = ResourceType::of::<Website>();
    let are_deleting = async || {
        let all = life.kubectl.list(&websites, "").await;
        all.iter().filter(|website| website.metadata.deletion_timestamp.is_some()).count() == 2
    };
    wait_for("both Websites to wait for their teardown", are_deleting).await;

    life.replicas.push(Replica::start(&manifests, &life.account, &life.service).await);
    wait_for("the Websites to go", async || life.kubectl.list(&websites, "").await.is_empty()).await;
    let requests = life.env.requests_by(&life.account).await.unwrap();
    let teardowns = requests.iter().filter(|request| request.resource == "jobs" && request.code == 201);
    assert_eq!(teardowns.count(), 2);
}
