//! The requests about the Lease, and what is written into it.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::api::{ObjectMeta, PostParams, WatchEvent, WatchParams};
use remuda_generic::FieldSelector;
use remuda_rest::{
    Error as ClientError, ErrorKind, Key, RawObject, Representation, ResourceType, Rest, Result,
    retry_on_conflict,
};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::{LeaderElection, Timings};

const WATCH_SECONDS: u32 = 50;
/// Twice the most that the server stores in one object.
const LONGEST_EVENT: usize = 6 << 20;

pub(super) struct Lock {
    pub key: Key,
    pub timings: Timings,
    pub identity: String,
    /// Notified when somebody else has changed the Lease, for as long as [`watch`](Self::watch) is polled.
    pub changed: Notify,
    /// The version in the last answer, or empty. Watching from it needs no list, and no streamed list, which older
    /// etcd releases cannot serve.
    version: watch::Sender<String>,
    rest: Rest,
    resource: ResourceType,
}

pub(super) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

impl Lock {
    pub fn new(rest: &Rest, LeaderElection { lease: key, timings }: LeaderElection) -> Result<Self> {
        // Half the deadline, so that a dead connection leaves time to try another.
        let rest = rest.independent()?.with_timeout(timings.renew_deadline / 2);
        let suffix = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
        let identity = format!("{}_{suffix:016x}", gethostname::gethostname().to_string_lossy());
        Ok(Self {
            key,
            timings,
            identity,
            changed: Notify::new(),
            version: watch::Sender::default(),
            rest,
            resource: ResourceType::of::<Lease>(),
        })
    }

    pub fn is_ours(&self, lease: &Lease) -> bool {
        holder(lease) == Some(&self.identity)
    }

    pub async fn read(&self) -> Result<Option<Lease>> {
        self.rest.get_opt(&self.resource, &self.key).await?.map(|answer| self.decode(&answer)).transpose()
    }

    /// Takes or renews the Lease, provided that it is still as `seen`.
    pub async fn claim(&self, seen: Option<&Lease>) -> Result<Lease> {
        let mut lease = seen.cloned().unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(self.key.name().to_owned()), ..ObjectMeta::default() },
            spec: None,
        });
        let ours = self.is_ours(&lease);
        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if !ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions =
                Some(spec.lease_transitions.unwrap_or(0).saturating_add(seen.is_some().into()));
        }
        spec.lease_duration_seconds = self.timings.lease_duration.as_secs().try_into().ok();
        spec.renew_time = now;
        self.write(&lease).await
    }

    /// Frees the Lease if it is ours.
    pub async fn release(&self) -> Result<()> {
        // A conflict means that a renewal that we stopped waiting for has landed.
        retry_on_conflict(|| self.try_release()).await
    }

    async fn try_release(&self) -> Result<()> {
        let Some(mut lease) = self.read().await?.filter(|lease| self.is_ours(lease)) else { return Ok(()) };
        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(String::new());
        spec.lease_duration_seconds = Some(1);
        spec.acquire_time = now.clone();
        spec.renew_time = now;
        self.write(&lease).await.map(|_| tracing::info!(lease = %self.key, "released the Lease"))
    }

    /// An update also creates a Lease, and RBAC can limit that to one name, as it cannot a POST. The server refuses
    /// an update without a resourceVersion if the Lease exists, so this overwrites nothing unseen.
    async fn write(&self, lease: &Lease) -> Result<Lease> {
        self.decode(&self.rest.update(&self.resource, &self.key, None, lease, &PostParams::default()).await?)
    }

    fn decode(&self, answer: &RawObject) -> Result<Lease> {
        let undecodable =
            |error| ClientError::new(format_args!("read the Lease {}", self.key), ErrorKind::Decode(error));
        let lease: Lease = answer.decode().map_err(undecodable)?;
        self.version.send_replace(lease.metadata.resource_version.clone().unwrap_or_default());
        Ok(lease)
    }

    /// The watch only makes the election prompt. No decision rests on it, and without it the Lease is polled.
    pub async fn watch(&self) -> Infallible {
        let mut warned = false;
        loop {
            let pause = match self.watch_once().await {
                Err(error) if error.is_forbidden() => {
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!("{error}; until then a handover can take one retry period");
                    }
                    Duration::from_secs(WATCH_SECONDS.into())
                }
                Err(error) => {
                    tracing::debug!(%error, "starting the Lease's watch again");
                    self.timings.retry_period
                }
                Ok(()) => Duration::from_millis(100),
            };
            sleep(pause).await;
        }
    }

    async fn watch_once(&self) -> Result<()> {
        drop(self.version.subscribe().wait_for(|version| !version.is_empty()).await);
        let version = self.version.borrow().clone();
        let params = WatchParams::default()
            .fields(&FieldSelector::everything().named(self.key.name()).to_string())
            .timeout(WATCH_SECONDS);
        let mut body = self
            .rest
            .open_watch(&self.resource, self.key.namespace(), &params, &version, Representation::Whole)
            .await?;
        body.allow(Duration::from_secs((WATCH_SECONDS + 5).into()));
        let mut unread = Vec::new();
        while let Some(chunk) = body.chunk().await?.filter(|_| unread.len() < LONGEST_EVENT) {
            unread.extend_from_slice(&chunk);
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                match remuda_rest::decode(&unread[..end]) {
                    Ok(WatchEvent::Added(lease) | WatchEvent::Modified(lease)) if self.is_ours(&lease) => {}
                    Ok(WatchEvent::Bookmark(_)) => {}
                    Ok(WatchEvent::Error(status)) => {
                        return Err(body.fail(ErrorKind::Refused(status)));
                    }
                    _ => self.changed.notify_one(),
                }
                unread.drain(..=end);
            }
        }
        Ok(())
    }
}
