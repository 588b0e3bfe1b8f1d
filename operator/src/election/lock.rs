//! The requests about the Lease, and what is written into it.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, ObjectList, ObjectMeta, PostParams, Preconditions, WatchParams},
};
use remuda_generic::{__private::Handover, FieldSelector};
use remuda_rest::{
    __private::{EventType, WatchEvents, retry_on_conflict},
    DecodeError, Error as ClientError, ErrorKind, Key, RawObject, Representation, ResourceType, Rest, Result,
};
use serde::de::IgnoredAny;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::{LeaderElection, Timings};

/// The annotation that holds a [`Handover`], after the Lease's `acquireTime` in microseconds.
pub(crate) const HANDOVER: &str = "remuda/handover";

const WATCH_SECONDS: u32 = 50;

pub(crate) struct Lock {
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

pub(crate) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

pub(crate) fn unique_identity() -> String {
    let suffix = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
    format!("{}_{suffix:016x}", gethostname::gethostname().to_string_lossy())
}

/// Changes with each new holder and each release, also where those keep annotations that they do not know.
fn stamp(lease: &Lease) -> Option<String> {
    Some(lease.spec.as_ref()?.acquire_time.as_ref()?.0.as_microsecond().to_string())
}

/// What the Lease's last release, or the claim after it, has recorded.
pub(crate) fn handover_in(lease: &Lease) -> Handover {
    let recorded = lease.annotations().get(HANDOVER).and_then(|text| text.split_once(' '));
    let current = recorded.filter(|(written_at, _)| Some(*written_at) == stamp(lease).as_deref());
    current.map_or_else(Handover::unknown, |(_, text)| Handover::parse(text))
}

impl Lock {
    pub fn new(rest: &Rest, election: LeaderElection, identity: String) -> Result<Self> {
        let LeaderElection { lease: key, timings } = election;
        // Half the deadline, so that a dead connection leaves time to try another.
        let rest = rest.independent()?.with_timeout(timings.renew_deadline / 2);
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

    /// The Leases beside this one that `labels` selects, as they all were at one moment after this call.
    pub async fn list(&self, labels: &str) -> Result<Vec<Lease>> {
        let params = ListParams::default().labels(labels);
        // A slow etcd makes a list wait for the watch cache and then for etcd. The renewals go on meanwhile.
        let patient = self.rest.clone().with_timeout(self.timings.renew_deadline);
        let answer = patient.list(&self.resource, self.key.namespace(), &params).await?;
        let list: ObjectList<Lease> = answer.decode().map_err(|error| self.undecodable(error))?;
        self.version.send_replace(list.metadata.resource_version.unwrap_or_default());
        Ok(list.items)
    }

    /// Takes or renews the Lease, provided that it is still as `seen`.
    pub async fn claim(&self, seen: Option<&Lease>) -> Result<Lease> {
        self.write(&self.claimed(seen)).await
    }

    /// The Lease as a claim or a renewal leaves it.
    pub fn claimed(&self, seen: Option<&Lease>) -> Lease {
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
        if !ours {
            lease.annotations_mut().remove(HANDOVER);
        }
        lease
    }

    /// Writes `handover` into the Lease, where it holds until the next holder comes.
    pub fn record(lease: &mut Lease, handover: &Handover) {
        let text = format!("{} {handover}", stamp(lease).unwrap_or_default());
        lease.annotations_mut().insert(HANDOVER.to_owned(), text);
    }

    /// Frees the Lease if it is ours.
    pub async fn release(&self, handover: &Handover) -> Result<()> {
        // A conflict means that a renewal that we stopped waiting for has landed.
        retry_on_conflict(|| async {
            match self.read().await? {
                Some(seen) => self.release_if_unchanged(seen, handover).await,
                None => Ok(()),
            }
        })
        .await
    }

    /// Frees the Lease if it is ours, provided that it is still as `lease`.
    pub async fn release_if_unchanged(&self, mut lease: Lease, handover: &Handover) -> Result<()> {
        if !self.is_ours(&lease) {
            return Ok(());
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(String::new());
        spec.lease_duration_seconds = Some(1);
        spec.acquire_time = now.clone();
        spec.renew_time = now;
        Self::record(&mut lease, handover);
        self.write(&lease).await.map(|_| tracing::info!(lease = %self.key, "released the Lease"))
    }

    /// An update also creates a Lease, and RBAC can limit that to one name, as it cannot a POST. The server refuses
    /// an update without a resourceVersion if the Lease exists, so this overwrites nothing unseen.
    pub async fn write(&self, lease: &Lease) -> Result<Lease> {
        let key = self.key_of(lease);
        self.decode(&self.rest.update(&self.resource, &key, None, lease, &PostParams::default()).await?)
    }

    /// Deletes a Lease beside this one, provided that it is still as `seen`.
    pub async fn delete(&self, seen: &Lease) -> Result<()> {
        let unchanged = Preconditions { resource_version: seen.resource_version(), uid: seen.uid() };
        let params = DeleteParams::default().preconditions(unchanged);
        self.rest.delete(&self.resource, &self.key_of(seen), &params).await.map(drop)
    }

    fn key_of(&self, lease: &Lease) -> Key {
        Key::new(self.key.namespace(), &lease.name_any())
    }

    fn decode(&self, answer: &RawObject) -> Result<Lease> {
        let lease: Lease = answer.decode().map_err(|error| self.undecodable(error))?;
        self.version.send_replace(lease.metadata.resource_version.clone().unwrap_or_default());
        Ok(lease)
    }

    fn undecodable(&self, error: DecodeError) -> ClientError {
        ClientError::new(format_args!("read the Lease {}", self.key), ErrorKind::Decode(error))
    }

    /// The watch only makes the election prompt. No decision rests on it, and without it the Lease is polled.
    pub async fn watch(&self) -> Infallible {
        let params =
            WatchParams::default().fields(&FieldSelector::everything().named(self.key.name()).to_string());
        self.watch_for(params, |lease, is_deleted| is_deleted || !self.is_ours(lease)).await
    }

    /// Notifies [`changed`](Self::changed) of each change to the selected Leases that is news. `is_news` is also told
    /// whether the Lease was deleted.
    pub async fn watch_for(
        &self,
        params: WatchParams,
        mut is_news: impl FnMut(&Lease, bool) -> bool,
    ) -> Infallible {
        let params = params.timeout(WATCH_SECONDS);
        let mut warned = false;
        loop {
            let pause = match self.watch_once(&params, &mut is_news).await {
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

    async fn watch_once(
        &self,
        params: &WatchParams,
        is_news: &mut impl FnMut(&Lease, bool) -> bool,
    ) -> Result<()> {
        drop(self.version.subscribe().wait_for(|version| !version.is_empty()).await);
        let version = self.version.borrow().clone();
        let mut body = self
            .rest
            .open_watch(&self.resource, self.key.namespace(), params, &version, Representation::Whole)
            .await?;
        body.allow(Duration::from_secs((WATCH_SECONDS + 5).into()));
        let mut events = WatchEvents::new(body);
        while let Some(event) = events.next::<IgnoredAny>().await? {
            let is_deleted = event.r#type == EventType::Deleted;
            if event.r#type != EventType::Bookmark
                && remuda_rest::decode_object(event.json).ok().is_none_or(|lease| is_news(&lease, is_deleted))
            {
                self.changed.notify_one();
            }
        }
        Ok(())
    }
}
