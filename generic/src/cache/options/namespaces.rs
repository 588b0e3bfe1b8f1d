//! Which namespaces a cache watches, and a list of them that can change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{RwLock, RwLockWriteGuard};
use remuda_rest::__private::is_dns_label;

use crate::{InvalidNamespace, Registration, Selector, support::next_number};

/// How long the list remembers that a namespace left it. A handler that was running at the time must not prune in that
/// namespace, so this has to be longer than any call of a handler.
const DEPARTURES_KEPT: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Default)]
pub(crate) enum NamespaceScope {
    #[default]
    All,
    /// In order, each once.
    Fixed(Vec<String>),
    Listed(Namespaces),
    Labelled(Selector),
}

impl NamespaceScope {
    /// The names, if they never change. `None` means that any namespace may be in the scope.
    pub fn fixed_names(&self) -> Option<&[String]> {
        if let Self::Fixed(names) = self { Some(names) } else { None }
    }

    /// These namespaces, in order and each once.
    pub fn fixed(namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let namespaces: BTreeSet<String> = namespaces.into_iter().map(Into::into).collect();
        Self::Fixed(namespaces.into_iter().collect())
    }
}

/// A list of namespaces that the program changes while caches [follow it](crate::KindOptions::namespace_list).
///
/// Clones share it. The empty list is no namespace. Once a call that takes a namespace out has returned, no further
/// handler starts there, and reads there fail.
#[derive(Clone)]
pub struct Namespaces(Arc<RwLock<State>>);

/// Tells a cache that the list has changed.
type Follower = Arc<dyn Fn() + Send + Sync>;

/// No follower is called or dropped while this state is locked.
#[derive(Default)]
struct State {
    /// Each name with its *epoch*, a number that changes when the namespace leaves and returns. `None` until a
    /// selector's first result.
    names: Option<BTreeMap<String, u64>>,
    /// When each namespace left. `None` while the followers are still being told.
    departures: BTreeMap<String, Option<Instant>>,
    followers: BTreeMap<u64, Follower>,
}

fn checked(name: impl Into<String>) -> Result<String, InvalidNamespace> {
    let name = name.into();
    if is_dns_label(&name) { Ok(name) } else { Err(InvalidNamespace(name)) }
}

impl Namespaces {
    /// An empty list.
    pub fn new() -> Self {
        Self(Arc::new(RwLock::new(State { names: Some(BTreeMap::new()), ..State::default() })))
    }

    /// Replaces the list. Namespaces that stay keep their watches. If a name is not valid, nothing changes.
    pub fn set(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<(), InvalidNamespace> {
        self.replace(names.into_iter().map(checked).collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Adds a namespace, which need not exist yet.
    pub fn insert(&self, name: impl Into<String>) -> Result<(), InvalidNamespace> {
        let name = checked(name)?;
        self.0.write().names.get_or_insert_default().entry(name).or_insert_with(next_number);
        self.tell_followers();
        Ok(())
    }

    /// Takes a namespace out, if it is there.
    pub fn remove(&self, name: &str) {
        let mut state = self.0.write();
        let left = state.names.get_or_insert_default().remove_entry(name);
        self.announce(state, left.into_iter().map(|(name, _)| name).collect());
    }

    /// Whether the list has this namespace.
    pub fn contains(&self, name: &str) -> bool {
        self.epoch_of(name).is_some()
    }

    /// The namespaces, in order.
    pub fn to_vec(&self) -> Vec<String> {
        self.0.read().names.iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    /// A list whose first namespaces are not known yet.
    pub(crate) fn unknown() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn replace(&self, names: Vec<String>) {
        let mut state = self.0.write();
        let with_epoch = |name: String| {
            let epoch = state.names.as_ref().and_then(|names| names.get(&name).copied());
            (name, epoch.unwrap_or_else(next_number))
        };
        let names: BTreeMap<_, _> = names.into_iter().map(with_epoch).collect();
        if state.names.as_ref() != Some(&names) {
            let old = state.names.take().into_iter().flat_map(BTreeMap::into_keys);
            let left = old.filter(|name| !names.contains_key(name)).collect();
            state.names = Some(names);
            self.announce(state, left);
        }
    }

    /// Finishes a change: records that these namespaces `left`, and tells the followers.
    fn announce(&self, mut state: RwLockWriteGuard<'_, State>, left: Vec<String>) {
        state.departures.retain(|_, time| time.is_none_or(|time| time.elapsed() < DEPARTURES_KEPT));
        state.departures.extend(left.iter().map(|name| (name.clone(), None)));
        drop(state);
        self.tell_followers();
        self.0.write().departures.extend(left.into_iter().map(|name| (name, Some(Instant::now()))));
    }

    /// Whether some cache may have had the namespace at `moment` or later, before it left.
    pub(crate) fn has_left_since(&self, name: &str, moment: Instant) -> bool {
        self.0.read().departures.get(name).is_some_and(|time| time.is_none_or(|time| time >= moment))
    }

    pub(crate) fn epoch_of(&self, name: &str) -> Option<u64> {
        self.0.read().names.as_ref()?.get(name).copied()
    }

    pub(crate) fn epochs(&self) -> Option<BTreeMap<String, u64>> {
        self.0.read().names.clone()
    }

    /// Calls `follower` after each change, on the thread that made it.
    pub(crate) fn follow(&self, follower: impl Fn() + Send + Sync + 'static) -> Registration {
        let number = next_number();
        self.0.write().followers.insert(number, Arc::new(follower));
        let list = self.clone();
        Registration::new(move || {
            let _dropped = list.0.write().followers.remove(&number);
        })
    }

    pub(crate) fn tell_followers(&self) {
        let followers: Vec<_> = self.0.read().followers.values().cloned().collect();
        followers.iter().for_each(|follower| follower());
    }
}

impl Default for Namespaces {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Namespaces").field(&self.to_vec()).finish()
    }
}
