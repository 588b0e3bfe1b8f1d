//! Sends the Lease driver's requests to the API server, and watches Leases for changes.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, ObjectList, PostParams, Preconditions, WatchParams},
};
use remuda_rest::{
    __private::{EventType, WatchEvents},
    DecodeError, Error as ClientError, ErrorKind, Key, Representation, ResourceType, Rest, Result,
};
use serde::de::IgnoredAny;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::{
    Timings,
    machine::{Request, Response},
};

const WATCH_SECONDS: u32 = 50;

pub(crate) struct LeaseClient {
    /// The Lease that the operator's settings name. All other Leases are in its namespace.
    key: Key,
    timings: Timings,
    /// Is notified of each change that the machine should look at soon.
    pub changed: Notify,
    /// The resourceVersion of the last response, or empty. A watch from that version needs no list, and no streamed list,
    /// which older etcd releases cannot serve.
    version: watch::Sender<String>,
    rest: Rest,
    resource: ResourceType,
}

impl LeaseClient {
    pub fn new(rest: &Rest, key: Key, timings: Timings) -> Result<Self> {
        // A request gets half of the renew deadline. If its connection is dead, the other half is left for a new one.
        let rest = rest.independent()?.with_timeout(timings.renew_deadline / 2);
        let resource = ResourceType::of::<Lease>();
        Ok(Self { key, timings, changed: Notify::new(), version: watch::Sender::default(), rest, resource })
    }

    pub async fn send(&self, request: Request) -> Response {
        let Self { rest, resource, .. } = self;
        let key_of = |lease: &Lease| Key::new(self.key.namespace(), &lease.name_any());
        let object = match request {
            Request::Get => rest.get_opt(resource, &self.key).await?,
            Request::List(selector) => return self.list(&selector).await,
            // An update also creates a Lease, and unlike a POST, RBAC can limit it to one name. The server refuses an update
            // without a resourceVersion if the Lease exists, so this overwrites nothing unseen.
            Request::Write(lease) => {
                Some(rest.update(resource, &key_of(&lease), None, &*lease, &PostParams::default()).await?)
            }
            Request::Delete(lease) => {
                let unchanged =
                    Preconditions { resource_version: lease.resource_version(), uid: lease.uid() };
                rest.delete(resource, &key_of(&lease), &DeleteParams::default().preconditions(unchanged))
                    .await?;
                None
            }
        };
        let Some(object) = object else { return Ok(Vec::new()) };
        let lease: Lease = object.decode().map_err(|error| self.undecodable(error))?;
        self.version.send_replace(lease.resource_version().unwrap_or_default());
        Ok(vec![lease])
    }

    async fn list(&self, selector: &str) -> Response {
        // Under a slow etcd, a list waits for the watch cache and then for etcd. The heartbeat renews meanwhile.
        let rest = self.rest.clone().with_timeout(self.timings.renew_deadline);
        let answer =
            rest.list(&self.resource, self.key.namespace(), &ListParams::default().labels(selector)).await?;
        let list: ObjectList<Lease> = answer.decode().map_err(|error| self.undecodable(error))?;
        self.version.send_replace(list.metadata.resource_version.unwrap_or_default());
        Ok(list.items)
    }

    fn undecodable(&self, error: DecodeError) -> ClientError {
        ClientError::new(format_args!("read the Lease {}", self.key), ErrorKind::Decode(error))
    }

    /// Notifies [`changed`](Self::changed) of each event that `matters`, which gets the Lease and whether it was deleted.
    ///
    /// The watch only lets the state machine react sooner. No decision rests on it, and without it the Leases are polled.
    pub async fn watch(
        &self,
        params: WatchParams,
        mut matters: impl FnMut(&Lease, bool) -> bool,
    ) -> Infallible {
        let params = params.timeout(WATCH_SECONDS);
        let mut has_warned = false;
        loop {
            let pause = match self.watch_once(&params, &mut matters).await {
                Err(error) if error.is_forbidden() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(
                            "{error}; without that permission this replica polls, so it takes over up to one retry period later"
                        );
                    }
                    Duration::from_secs(WATCH_SECONDS.into())
                }
                Err(error) => {
                    tracing::debug!(%error, "restarting the watch of Leases");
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
        matters: &mut impl FnMut(&Lease, bool) -> bool,
    ) -> Result<()> {
        drop(self.version.subscribe().wait_for(|version| !version.is_empty()).await);
        let version = self.version.borrow().clone();
        let namespace = self.key.namespace();
        let mut body =
            self.rest.open_watch(&self.resource, namespace, params, &version, Representation::Whole).await?;
        body.allow(Duration::from_secs((WATCH_SECONDS + 5).into()));
        let mut events = WatchEvents::new(body);
        while let Some(event) = events.next::<IgnoredAny>().await? {
            let is_deleted = event.r#type == EventType::Deleted;
            if event.r#type != EventType::Bookmark
                && remuda_rest::decode_object(event.json).ok().is_none_or(|lease| matters(&lease, is_deleted))
            {
                self.changed.notify_one();
            }
        }
        Ok(())
    }
}
