//! How the harness talks to a contender, which finds its server through `KUBECONFIG`.
//!
//! | Arguments | Prints | Answers a line of standard input with |
//! |---|---|---|
//! | `cache deployments`, `pods` or `widgets` | `ready`, once the cache is full | The [`Digest`] of the cache. The line lists the namespaces. |
//! | `operator NAMESPACE OBJECTS` | `handled`, as a [`Tally`] does | The tally's delays. |
//! | `latency NAMESPACE OBJECTS` | the same | The same. |
//! | `watches COUNT` | `ready`, once it watches Deployments in each of the [`watched`] namespaces | How many it holds. |
//! | `lead LEASE` | `leading`, when it first handles a Deployment. The Lease is in `default`. | Nothing. SIGTERM ends it. |
//! | `busy NAMESPACE OBJECTS BURDEN` | As for `latency`, of ConfigMaps, under a [`Burden`] | As for `latency`. |
//! | `tracked OBJECTS READS` | `handled`, when each Deployment's handler has read so many ConfigMaps | An empty line. |
//! | `admission FOLDER PORT` | Nothing. It serves webhooks on loopback, with the certificate in the folder. | An empty line. |
//!
//! A contender ends when its standard input does.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, PodSpec},
};
use kube::{Resource, ResourceExt, core::NamespaceResourceScope};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::widget::Widget;

/// How many keys every contender handles at once.
pub const WORKERS: u16 = 8;
/// The annotation that the harness sets to [`now`].
pub const STAMP: &str = "example.com/stamp";
/// A label whose values, `suite-0` and so on, each select ten Deployments.
pub const SUITE: &str = "app.kubernetes.io/part-of";
/// The period of [`Burden::Resync`].
pub const RESYNC: Duration = Duration::from_secs(2);
/// The validators refuse more.
pub const MOST_REPLICAS: i64 = 7;

/// The pace of the election in the swap check: the lease duration, the renew deadline and the retry period.
pub const ELECTION: [Duration; 3] =
    [Duration::from_secs(8), Duration::from_secs(6), Duration::from_millis(500)];

/// What a contender is asked to do.
pub enum Job {
    /// Cache all Deployments.
    CacheDeployments,
    /// Cache all Pods.
    CachePods,
    /// Cache all Widgets.
    CacheWidgets,
    /// Give each Widget in a namespace its children and status.
    Operator(String, Arc<Tally>),
    /// Handle the Deployments in a namespace by doing nothing.
    Latency(String, Arc<Tally>),
    /// Cache the Deployments in these namespaces, with a watch for each.
    Watches(Vec<String>),
    /// Handle the ConfigMaps in a namespace by doing nothing.
    Busy(String, Arc<Tally>, Burden),
    /// Handle all Deployments while holding this Lease.
    Lead(String),
    /// For each Deployment, read this many ConfigMaps.
    Tracked(Arc<Tally>, usize),
}

/// What else a contender does while its latency is measured.
#[derive(PartialEq)]
pub enum Burden {
    /// `idle`: nothing.
    Idle,
    /// `resync`: it handles every object again, each [`RESYNC`].
    Resync,
    /// The path of a kubeconfig: it caches that server's Deployments, which it is made to list again.
    Relist(PathBuf),
}

/// The namespaces of the `watches` job.
pub fn watched(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("watched-{number}")).collect()
}

impl Job {
    /// Reads the arguments.
    pub fn parse(args: &[String]) -> Result<Self> {
        Ok(match *args.iter().map(String::as_str).collect::<Vec<_>>() {
            ["cache", "deployments"] => Self::CacheDeployments,
            ["cache", "pods"] => Self::CachePods,
            ["cache", "widgets"] => Self::CacheWidgets,
            ["operator", namespace, objects] => {
                Self::Operator(namespace.into(), Tally::new(objects.parse()?))
            }
            ["latency", namespace, objects] => Self::Latency(namespace.into(), Tally::new(objects.parse()?)),
            ["watches", count] => Self::Watches(watched(count.parse()?)),
            ["busy", namespace, objects, burden] => {
                let burden = match burden {
                    "idle" => Burden::Idle,
                    "resync" => Burden::Resync,
                    path => Burden::Relist(path.into()),
                };
                Self::Busy(namespace.into(), Tally::new(objects.parse()?), burden)
            }
            ["lead", lease] => Self::Lead(lease.into()),
            ["tracked", objects, reads] => Self::Tracked(Tally::new(objects.parse()?), reads.parse()?),
            _ => bail!("unknown job {args:?}"),
        })
    }
}

/// Reads only the file that `KUBECONFIG` names.
pub async fn config() -> Result<kube::Config> {
    config_from(std::env::var("KUBECONFIG").context("set KUBECONFIG")?.as_ref()).await
}

/// Reads only this file.
pub async fn config_from(path: &Path) -> Result<kube::Config> {
    let file = kube::config::Kubeconfig::read_from(path)?;
    Ok(kube::Config::from_custom_kubeconfig(file, &Default::default()).await?)
}

/// Replies to each line of standard input, until that ends.
pub async fn answer(reply: impl Fn(&str) -> Result<String>) -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        println!("{}", reply(&line)?);
    }
    Ok(())
}

/// The time in microseconds, by the clock that all processes share.
pub fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()
}

/// A kind that is cached.
pub trait Workload:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + fmt::Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    /// The number of bytes in the names of its images, which only a cache that keeps the spec can tell.
    fn images(&self) -> usize;
}

fn images(pod: Option<&PodSpec>) -> usize {
    pod.iter().flat_map(|pod| &pod.containers).flat_map(|container| &container.image).map(String::len).sum()
}

impl Workload for Deployment {
    fn images(&self) -> usize {
        images(self.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()))
    }
}

impl Workload for Pod {
    fn images(&self) -> usize {
        images(self.spec.as_ref())
    }
}

impl Workload for ConfigMap {
    fn images(&self) -> usize {
        0
    }
}

impl Workload for Widget {
    fn images(&self) -> usize {
        self.spec.image.len()
    }
}

/// Sums up a cache, so that a missing, stale or hollow object shows.
#[derive(Debug, Default, Clone, Copy)]
pub struct Digest {
    /// The number of objects.
    pub objects: usize,
    /// The sum of their resource versions.
    pub versions: u64,
    /// The sum of [`Workload::images`].
    pub images: usize,
}

impl Digest {
    /// Counts one object.
    pub fn add(&mut self, object: &impl Workload) -> Result<()> {
        self.objects += 1;
        self.versions += object.resource_version().unwrap_or_default().parse::<u64>()?;
        self.images += object.images();
        Ok(())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.objects, self.versions, self.images)
    }
}

/// Prints `handled` when every object has been handled with the same stamp, and keeps the delay of each stamp.
/// Stamps from before the process started count as none.
pub struct Tally {
    objects: usize,
    started: u128,
    stamps: Mutex<HashMap<Option<u128>, Seen>>,
}

struct Seen {
    first: u128,
    uids: HashSet<String>,
}

impl Tally {
    fn new(objects: usize) -> Arc<Self> {
        Arc::new(Self { objects, started: now(), stamps: Mutex::default() })
    }

    /// Records that a handler for `object` begins.
    pub fn note(&self, object: &impl Resource) {
        let first = now();
        let stamp = object.annotations().get(STAMP).and_then(|stamp| stamp.parse().ok());
        let mut stamps = self.stamps.lock();
        let seen = stamps.entry(stamp.filter(|stamp| *stamp >= self.started));
        let Seen { uids, .. } = seen.or_insert_with(|| Seen { first, uids: HashSet::new() });
        if uids.insert(object.uid().unwrap_or_default()) && uids.len() == self.objects {
            println!("handled");
        }
    }

    /// The microseconds from each stamp to the first handler that saw it.
    pub fn delays(&self) -> String {
        let stamps = self.stamps.lock();
        let delays = stamps.iter().filter_map(|(stamp, seen)| Some(seen.first.saturating_sub((*stamp)?)));
        delays.map(|delay| delay.to_string()).collect::<Vec<_>>().join(" ")
    }
}
