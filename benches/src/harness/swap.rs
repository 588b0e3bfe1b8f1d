//! An operator on Go wrangler and its port to Remuda share one Lease and one set of children, and take turns.
//!
//! Each writes its own name and the parent's stamp into the child `turn`, which shows who is at work. The other
//! children must stay as they are.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret, Service},
};
use kube::{Api, Client, Resource, core::NamespaceResourceScope};
use remuda_benches::protocol::{ELECTION, now};
use remuda_testenv::{AuditedRequest, TestEnv, User, eventually_within};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    cluster, objects,
    process::Process,
    programs::{Contender, Programs},
};

const DEADLINE: Duration = Duration::from_secs(60);

struct Stage<'a> {
    programs: &'a Programs,
    env: TestEnv,
    client: Client,
    namespace: String,
}

struct Replica {
    contender: Contender,
    process: Process,
    user: User,
}

pub async fn check(programs: &Programs) -> Result<()> {
    let env = cluster::start().await?;
    let stage = Stage { programs, client: env.client()?, namespace: env.namespace().await?, env };
    let mut parent = objects::deployment(0);
    parent.object.1["metadata"]["name"] = "parent".into();
    cluster::create::<Deployment>(&stage.client, &parent, Some(&stage.namespace)).await?;

    let mut leader = stage.start(Contender::Wrangler).await?;
    stage.work(&mut leader).await?;
    let children = stage.children().await?;
    println!("wrangler made a Job, a Secret, a Deployment, a Service and a ConfigMap");

    for signal in ["TERM", "TERM", "KILL", "KILL"] {
        let other =
            if leader.contender == Contender::Remuda { Contender::Wrangler } else { Contender::Remuda };
        let mut standby = stage.start(other).await?;
        stage.stand_by(&leader, &standby).await?;
        let waited = stage.hand_over(&mut leader, signal).await?;
        stage.work(&mut standby).await?;

        let writes = stage.writes(&standby).await?;
        ensure!(writes.iter().all(|write| write.verb == "patch"), "{other} did more than patch: {writes:?}");
        let now = stage.children().await?;
        ensure!(now == children, "{other} changed the children from {children:#} to {now:#}");
        println!(
            "{other} stood by, led {waited:.1?} after SIG{signal} to {}, and sent {} patches",
            leader.contender,
            writes.len()
        );
        leader = standby;
    }
    println!("Nothing was deleted or rolled, and one led at a time");
    Ok(())
}

trait Namespaced: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + std::fmt::Debug {}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + std::fmt::Debug> Namespaced
    for K
{
}

impl Stage<'_> {
    fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn start(&self, contender: Contender) -> Result<Replica> {
        let mut command =
            if contender.is_go() { self.programs.go("swap") } else { self.programs.rust("bench-swap") };
        for (name, time) in ["LEASE_DURATION", "RENEW_DEADLINE", "RETRY_PERIOD"].into_iter().zip(ELECTION) {
            command.env(format!("CATTLE_ELECTION_{name}"), format!("{}ms", time.as_millis()));
        }
        let user = self.env.admin(&contender.to_string()).await?;
        Ok(Replica {
            contender,
            process: Process::start(command, &[&self.namespace], user.kubeconfig())?,
            user,
        })
    }

    /// The replica handles a change of the parent, and removes what the other wrote into `turn`.
    async fn work(&self, replica: &mut Replica) -> Result<()> {
        let (stamp, turns) = (now(), self.api::<ConfigMap>());
        cluster::stamp(&self.api::<Deployment>(), "parent", stamp).await?;
        let wanted = Some([(replica.contender.to_string(), stamp.to_string())].into());
        let done = async || (turns.get("turn").await.ok()?.data == wanted).then_some(());
        let what = format!("{} to handle the parent", replica.contender);
        eventually_within(DEADLINE, &what, done).await.with_context(|| replica.process.log_tail())?;

        // The turn is the last child, but the patches before it may make the parent run once more.
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    }

    /// For longer than the Lease lasts, the leader keeps it and neither writes anything else.
    async fn stand_by(&self, leader: &Replica, standby: &Replica) -> Result<()> {
        let (holder, writes) = (self.holder().await?, self.writes(leader).await?.len());
        let requests = async || self.env.requests_by(&standby.user).await.ok();
        let looked =
            async || requests().await?.iter().any(|request| request.resource == "leases").then_some(());
        eventually_within(DEADLINE, &format!("{} to look at the Lease", standby.contender), looked).await?;
        tokio::time::sleep(ELECTION[0] + ELECTION[2] * 4).await;

        ensure!(self.holder().await? == holder, "{} lost the Lease while it ran", leader.contender);
        ensure!(self.writes(leader).await?.len() == writes, "{} writes with nothing to do", leader.contender);
        let requests = self.env.requests_by(&standby.user).await?;
        ensure!(!requests.iter().any(AuditedRequest::is_write), "{} wrote as a standby", standby.contender);
        Ok(())
    }

    /// Ends the leader, and tells how long the standby took to lead. A released Lease is taken at once, and an
    /// abandoned one not before its holder would have stopped work.
    async fn hand_over(&self, leader: &mut Replica, signal: &str) -> Result<Duration> {
        let ((holder, transitions), start) = (self.holder().await?, Instant::now());
        let status = leader.process.end(signal).await?;
        let taken = async || self.holder().await.ok().filter(|(next, _)| !next.is_empty() && *next != holder);
        let (_, counted) = eventually_within(DEADLINE, "the standby to take the Lease", taken).await?;
        let waited = start.elapsed();
        ensure!(counted == transitions + 1, "leaseTransitions went from {transitions} to {counted}");
        ensure!(signal == "KILL" || status.success(), "{} ended with {status}", leader.contender);
        ensure!(
            (waited >= ELECTION[1]) == (signal == "KILL"),
            "the Lease was taken {waited:?} after SIG{signal}"
        );
        Ok(waited)
    }

    async fn holder(&self) -> Result<(String, i32)> {
        let lease = self.api::<Lease>().get("swap").await?.spec.unwrap_or_default();
        Ok((lease.holder_identity.unwrap_or_default(), lease.lease_transitions.unwrap_or_default()))
    }

    /// All but those to the Lease.
    async fn writes(&self, replica: &Replica) -> Result<Vec<AuditedRequest>> {
        let requests = self.env.requests_by(&replica.user).await?;
        Ok(requests
            .into_iter()
            .filter(|request| request.is_write() && request.resource != "leases")
            .collect())
    }

    async fn children(&self) -> Result<Value> {
        Ok(json!([
            self.substance::<Job>("migrate").await?,
            self.substance::<Secret>("credentials").await?,
            self.substance::<Deployment>("web").await?,
            self.substance::<Service>("web").await?,
            self.api::<ConfigMap>().get("turn").await?.metadata.uid,
        ]))
    }

    /// The object with only the UID and labels of its metadata. A Deployment's generation also counts changes of
    /// its annotations, which roll nothing.
    async fn substance<K: Namespaced + Serialize + DeserializeOwned>(&self, name: &str) -> Result<Value> {
        let object = self.api::<K>().get(name).await?;
        let mut substance = serde_json::to_value(&object)?;
        substance["metadata"] = json!({ "uid": object.meta().uid, "labels": object.meta().labels });
        Ok(substance)
    }
}
