//! A model of the API server: Leases with optimistic concurrency, and a few objects with the history of their changes.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, core::Status};
use remuda_generic::{
    __private::{CatchUpAnswer, ReflectorEvent, Snapshot},
    ClientError,
};
use remuda_rest::{__private::EventType, ErrorKind};

use super::{
    cache::{CacheInput, WatchEvent},
    network::{Call, Input, Message, Network, ReplicaId, Reply},
};
use crate::lease::{
    fields::holder,
    machine::{Request, Response},
};

/// The name of the Lease in the operator's settings.
pub const LEASE: &str = "lock";
/// How many objects there are. Each is known by its index.
pub const KEYS: usize = 6;

/// The resourceVersion of each object, or `None` if it does not exist.
pub type Objects = [Option<u64>; KEYS];

pub struct Change {
    pub version: u64,
    pub key: usize,
    kind: EventType,
    /// The replica whose handler made the change. `None` for a user.
    pub author: Option<ReplicaId>,
    /// All objects after the change.
    pub objects: Objects,
}

/// A cache's request about the objects. The number in a request of a catch-up comes back with the answer.
pub enum CacheCall {
    List,
    CheckForRestore,
    OpenWatch {
        watch: u32,
        after: u64,
        lifetime: Duration,
    },
    /// The server sends this to itself.
    EndWatch {
        watch: u32,
        error: Option<ClientError>,
    },
    ReadVersion(u32),
    Snapshot(u32),
}

struct Watch {
    replica: ReplicaId,
    number: u32,
    /// How late every event comes, because the watch cache or the connection lags.
    lag: Duration,
}

impl Watch {
    fn send(&self, event: WatchEvent, network: &mut Network) {
        network.deliver(self.lag, self.replica, Input::Cache(CacheInput::Watch(self.number, event)));
    }

    fn report(&self, change: &Change, network: &mut Network) {
        self.send(WatchEvent::Received(change.kind, change.version, Some(change.key)), network);
    }
}

#[derive(Default)]
pub struct Server {
    /// The revision of etcd, which Leases and objects share.
    pub version: u64,
    leases: BTreeMap<String, Lease>,
    pub history: Vec<Change>,
    watches: BTreeMap<ReplicaId, Watch>,
}

impl Server {
    pub fn objects(&self) -> Objects {
        self.history.last().map_or([None; KEYS], |change| change.objects)
    }

    /// Creates, updates or deletes an object, and returns the resourceVersion of that change.
    pub fn change(
        &mut self,
        key: usize,
        author: Option<ReplicaId>,
        may_delete: bool,
        network: &mut Network,
    ) -> u64 {
        let mut objects = self.objects();
        let kind = match objects[key] {
            None => EventType::Added,
            Some(_) if may_delete => EventType::Deleted,
            Some(_) => EventType::Modified,
        };
        self.version += 1;
        objects[key] = (kind != EventType::Deleted).then_some(self.version);
        network.trace(None, || {
            let author = author.map_or("a user".to_owned(), |id| format!("r{id}"));
            format!("{author} writes key {key}: {kind:?} at version {}", self.version)
        });
        let change = Change { version: self.version, key, kind, author, objects };
        self.watches.values().for_each(|watch| watch.report(&change, network));
        self.history.push(change);
        self.version
    }

    /// Serves a cache's request. The response takes `delay`.
    pub fn serve_cache(&mut self, from: ReplicaId, call: CacheCall, delay: Duration, network: &mut Network) {
        let (version, objects) = (self.version, self.objects());
        let response = match call {
            CacheCall::List => CacheInput::Listed(version, objects),
            CacheCall::CheckForRestore => {
                CacheInput::Reflector(ReflectorEvent::RestoreChecked { was_restored: false })
            }
            CacheCall::ReadVersion(number) => {
                CacheInput::CatchUp(number, Some(CatchUpAnswer::Version(Some(version))))
            }
            CacheCall::Snapshot(number) => {
                let newest = objects.into_iter().flatten().max().unwrap_or(0);
                let snapshot = Snapshot { version, newest, count: objects.iter().flatten().count() as i64 };
                CacheInput::CatchUp(number, Some(CatchUpAnswer::Snapshot(Some(snapshot))))
            }
            CacheCall::OpenWatch { watch, after, lifetime } => {
                let lag = delay + if network.one_in(2) { network.millis(0..30_000) } else { Duration::ZERO };
                self.open_watch(Watch { replica: from, number: watch, lag }, after, lifetime, network);
                CacheInput::Reflector(ReflectorEvent::WatchOpened { is_held: false, is_awaited: true })
            }
            CacheCall::EndWatch { watch, error } => {
                let Some((_, watch)) =
                    self.watches.extract_if(from..=from, |_, open| open.number == watch).next()
                else {
                    return;
                };
                // An older server has no bookmark beyond the kind's last change.
                if error.is_none() && network.one_in(2) {
                    watch.send(WatchEvent::Received(EventType::Bookmark, version, None), network);
                }
                return watch.send(WatchEvent::Ended(error), network);
            }
        };
        network.deliver(delay, from, Input::Cache(response));
    }

    fn open_watch(&mut self, watch: Watch, after: u64, lifetime: Duration, network: &mut Network) {
        self.history
            .iter()
            .filter(|change| change.version > after)
            .for_each(|change| watch.report(change, network));
        let failure = match network.random.u8(..10) {
            0 => Some(ErrorKind::Connection("reset".to_owned())),
            1 => Some(ErrorKind::Refused(
                Status::failure("too old resource version", "Expired").with_code(410).boxed(),
            )),
            _ => None,
        };
        let lifetime = if failure.is_some() { network.millis(0..30_000).min(lifetime) } else { lifetime };
        let end = CacheCall::EndWatch {
            watch: watch.number,
            error: failure.map(|kind| ClientError::new("watch", kind)),
        };
        network.send(lifetime, Message::ToServer(watch.replica, Call::Cache(end, Duration::ZERO)));
        self.watches.insert(watch.replica, watch);
    }

    /// Serves a request about Leases. Returns whether it changed more than a renewal does, which the watches report.
    pub fn serve_lease(
        &mut self,
        from: ReplicaId,
        request: Request,
        reply: Option<Reply>,
        network: &mut Network,
    ) -> bool {
        let (response, is_news) = match request {
            Request::Get => (Ok(Vec::from_iter(self.leases.get(LEASE).cloned())), false),
            Request::List(_) => (
                Ok(self.leases.values().filter(|lease| !lease.labels().is_empty()).cloned().collect()),
                false,
            ),
            Request::Write(lease) => self.replace(*lease, false, from, network),
            Request::Delete(lease) => self.replace(*lease, true, from, network),
        };
        if let Some(Reply { delay, event, after_stop }) = reply {
            network.deliver(delay, from, Input::Answer { event: event(response), after_stop });
        }
        is_news
    }

    fn replace(
        &mut self,
        mut lease: Lease,
        is_delete: bool,
        from: ReplicaId,
        network: &Network,
    ) -> (Response, bool) {
        let name = lease.name_any();
        let stored = self.leases.get(&name);
        if stored.and_then(ResourceExt::resource_version) != lease.resource_version() {
            network.trace(None, || format!("refuses r{from}'s write of the Lease {name}: conflict"));
            return (Err(ClientError::conflict(&name)), false);
        }
        self.version += 1;
        if is_delete {
            network.trace(None, || format!("r{from} deletes the Lease {name}"));
            self.leases.remove(&name);
            return (Ok(Vec::new()), true);
        }
        let is_news = stored.is_none_or(|stored| {
            holder(stored) != holder(&lease) || stored.annotations() != lease.annotations()
        });
        network.trace(None, || {
            let notes: Vec<_> =
                lease.annotations().iter().filter(|(name, _)| *name != "remuda/buckets").collect();
            format!(
                "r{from} writes the Lease {name}: holder {:?} {notes:?}",
                holder(&lease).unwrap_or_default()
            )
        });
        lease.metadata.resource_version = Some(self.version.to_string());
        self.leases.insert(name, lease.clone());
        (Ok(vec![lease]), is_news)
    }
}
