//! The store against a naive model: a history of writes, of which the store hears late, out of order and in part.

mod locks;

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use proptest::{prelude::*, test_runner::RngSeed};
use remuda_rest::Key;
use serde_json::json;

use super::{intake::Listing, *};
use crate::support::Head;

const KEYS: [(&str, &str); 5] = [("a", "x"), ("a", "y"), ("a-b", "x"), ("a0", "x"), ("b", "x")];
pub(crate) const SELECTORS: [&str; 8] = ["", "n=1", "n in (0,2)", "n", "!n", "n!=1", "n>0", "all=yes,n=2"];
pub(crate) const NAMESPACES: [Option<&str>; 3] = [None, Some("a"), Some("b")];

/// One version of one object. Its `shade` decides its labels, its owner and its index values; 4 makes the indexer fail.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct State {
    pub key: usize,
    pub uid: u64,
    pub version: u64,
    pub shade: u8,
}

pub(crate) fn key(at: usize) -> Key {
    Key::namespaced(KEYS[at].0, KEYS[at].1)
}

impl State {
    fn labels(self) -> BTreeMap<String, String> {
        [("all".into(), "yes".into())]
            .into_iter()
            .chain((self.shade < 3).then(|| ("n".into(), self.shade.to_string())))
            .collect()
    }

    pub fn json(self) -> Vec<u8> {
        let (namespace, name) = KEYS[self.key];
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": (self.shade % 2).to_string()});
        let metadata = json!({
            "namespace": namespace, "name": name, "uid": self.uid.to_string(), "resourceVersion": self.version.to_string(),
            "labels": self.labels(), "ownerReferences": [owner],
        });
        json!({"metadata": metadata, "data": {"shade": self.shade.to_string()}}).to_string().into_bytes()
    }

    fn of(entry: &Entry) -> Self {
        let object = entry.decode::<ConfigMap>().unwrap();
        Self {
            key: (0..KEYS.len()).find(|at| key(*at) == *entry.key()).unwrap(),
            uid: entry.uid().parse().unwrap(),
            version: entry.version().parse().unwrap(),
            shade: object.data.as_ref().unwrap()["shade"].parse().unwrap(),
        }
    }
}

fn index_values(shade: u8) -> Option<Vec<String>> {
    (shade != 4).then(|| (0..shade).map(|value| value.to_string()).collect())
}

pub(crate) fn indexer() -> Indexer<ConfigMap> {
    Box::new(|object| {
        Ok(index_values(object.data.as_ref().ok_or("no data")?["shade"].parse()?).ok_or(object.name_any())?)
    })
}

#[derive(Debug, Clone)]
enum Step {
    /// Somebody sets the shade of a key, or with `None` deletes it. If it was us, an answer sets out.
    Write {
        key: usize,
        shade: Option<u8>,
        ours: bool,
    },
    /// One of the answers in flight arrives.
    Answer(usize),
    Event,
    /// The watch ends, and a list is asked for; the server takes its snapshot; the list is in.
    List,
    AddIndexer,
    Sweep,
}

fn step() -> impl Strategy<Value = Step> {
    let write = (0..KEYS.len(), prop::option::weighted(0.7, 0..5u8), any::<bool>());
    prop_oneof![
        6 => write.prop_map(|(key, shade, ours)| Step::Write { key, shade, ours }),
        4 => (0..4usize).prop_map(Step::Answer),
        4 => Just(Step::Event),
        3 => Just(Step::List),
        1 => Just(Step::AddIndexer),
        1 => Just(Step::Sweep),
    ]
}

/// A write: the state that it left, or the last state of what it deleted.
#[derive(Debug, Clone, Copy)]
struct Write {
    state: State,
    deleted: bool,
}

struct World {
    store: Arc<Store>,
    /// With a filter, objects of shade 3 are not cached.
    filtered: bool,
    history: Vec<Write>,
    events: VecDeque<Write>,
    answers: Vec<Write>,
    listing: Option<(Listing, Option<u64>)>,
    indexes: Vec<String>,
    /// For each key, a time that reads must not fall behind.
    floors: [u64; KEYS.len()],
    /// The store's contents, rebuilt from what its listener was told.
    told: Arc<Mutex<BTreeMap<usize, State>>>,
}

impl World {
    fn new(filtered: bool) -> Self {
        let (store, told) = (
            Arc::new(Store::new(&NamespaceScope::All, filtered, true)),
            Arc::<Mutex<BTreeMap<_, _>>>::default(),
        );
        let mirror = told.clone();
        store.listen(Arc::new(move |change| {
            let [old, new] = [&change.old, &change.new].map(|side| side.as_deref().map(State::of));
            assert!(old != new && old.zip(new).is_none_or(|(old, new)| old.uid == new.uid));
            assert_eq!(mirror.lock().remove(&old.or(new).unwrap().key), old);
            mirror.lock().extend(new.map(|new| (new.key, new)));
        }));
        let listing = Some((store.begin_listing(&Partition::ALL), None));
        let (history, events, answers, indexes, floors) = Default::default();
        Self { store, filtered, history, events, answers, listing, indexes, floors, told }
    }

    fn now(&self) -> u64 {
        self.history.len() as u64
    }

    fn on_server(&self, key: usize, time: u64) -> Option<State> {
        let last = self.history[..time as usize].iter().rfind(|write| write.state.key == key)?;
        (!last.deleted).then_some(last.state)
    }

    fn cacheable(&self, key: usize, time: u64) -> Option<State> {
        self.on_server(key, time).filter(|state| !self.filtered || state.shade != 3)
    }

    fn learn(&self, at: usize, time: u64) {
        let json = self.cacheable(at, time).map(State::json);
        let head = json.as_deref().map(|json| Head::parse(json).unwrap());
        self.store.record_write(&Partition::ALL, &key(at), time, head.as_ref().zip(json.as_deref()));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Write { key, shade, ours } => self.write(key, shade, ours),
            Step::Answer(at) if at < self.answers.len() => {
                let Write { state, deleted } = self.answers.remove(at);
                if !deleted {
                    self.learn(state.key, state.version);
                } else if !self.store.record_delete(&Partition::ALL, &key(state.key), &state.uid.to_string())
                {
                    self.learn(state.key, self.now());
                }
                self.floors[state.key] = self.floors[state.key].max(state.version);
            }
            Step::Event if self.listing.is_none() => {
                if let Some(Write { state, deleted }) = self.events.pop_front() {
                    let json = state.json();
                    self.store.observe(
                        &Partition::ALL,
                        &Head::parse(&json).unwrap(),
                        (!deleted).then_some(&json),
                    );
                }
            }
            Step::List => self.list_step(),
            Step::AddIndexer => {
                self.indexes.push(self.indexes.len().to_string());
                assert!(self.store.add_indexer(self.indexes.last().unwrap(), indexer()));
                assert!(!self.store.add_indexer("0", indexer()));
            }
            Step::Sweep => self.store.sweep(),
            Step::Answer(_) | Step::Event => {}
        }
    }

    fn write(&mut self, key: usize, shade: Option<u8>, ours: bool) {
        let old = self.on_server(key, self.now());
        let was_cached = self.cacheable(key, self.now());
        let version = self.now() + 1;
        let state = match (old, shade) {
            (_, Some(shade)) => State { key, uid: old.map_or(version, |old| old.uid), version, shade },
            (Some(old), None) => State { version, ..old },
            (None, None) => return,
        };
        let write = Write { state, deleted: shade.is_none() };
        self.history.push(write);
        self.answers.extend(ours.then_some(write));
        let deleted = self.cacheable(key, version).is_none();
        self.events.extend((!deleted || was_cached.is_some()).then_some(Write { state, deleted }));
    }

    fn list_step(&mut self) {
        self.listing = match self.listing.take() {
            None => Some((self.store.begin_listing(&Partition::ALL), None)),
            Some((mut listing, None)) => {
                for json in (0..KEYS.len()).filter_map(|key| self.cacheable(key, self.now())).map(State::json)
                {
                    self.store.stage(&mut listing, &Head::parse(&json).unwrap(), &json);
                }
                self.events.clear();
                Some((listing, Some(self.now())))
            }
            Some((listing, Some(version))) => {
                self.store.commit(listing, &version.to_string());
                None
            }
        };
    }

    fn read(&self, at: usize) -> Option<State> {
        self.store.get(&key(at)).as_deref().map(State::of)
    }

    fn check(&mut self) {
        if !self.store.is_filled() {
            return assert!(self.told.lock().is_empty());
        }
        for key in 0..KEYS.len() {
            let read = self.read(key);
            let time = (self.floors[key]..=self.now()).find(|time| self.cacheable(key, *time) == read);
            self.floors[key] = time
                .unwrap_or_else(|| panic!("key {key} went back to {read:?}, behind {}", self.floors[key]));
        }
        let mut all: Vec<State> = (0..KEYS.len()).filter_map(|key| self.read(key)).collect();
        assert_eq!(self.told.lock().values().copied().collect::<Vec<_>>(), all);

        all.sort_by_key(|state| key(state.key));
        let states = |entries: &[Arc<Entry>]| {
            entries.iter().map(|entry| entry.version().parse().unwrap()).collect::<Vec<u64>>()
        };
        let those = |keep: &dyn Fn(&State) -> bool| {
            all.iter().filter(|state| keep(state)).map(|state| state.version).collect::<Vec<_>>()
        };
        for (namespace, selector) in
            NAMESPACES.into_iter().flat_map(|namespace| SELECTORS.map(|text| (namespace, text)))
        {
            let selector: Selector = selector.parse().unwrap();
            let expected = those(&|state| {
                namespace.is_none_or(|name| KEYS[state.key].0 == name) && selector.matches(&state.labels())
            });
            assert_eq!(
                states(&self.store.select(namespace, &selector)),
                expected,
                "{namespace:?} {selector}"
            );
        }
        assert_eq!(
            states(&self.store.select(None, &Selector::owned_by("1"))),
            those(&|state| state.shade % 2 == 1)
        );
        let listed = self.store.read_all(|entry| self.store.read::<ConfigMap>(entry).map(Some)).unwrap();
        assert_eq!(
            listed
                .iter()
                .map(|object| object.resource_version().unwrap().parse().unwrap())
                .collect::<Vec<u64>>(),
            those(&|_| true)
        );
        for (index, value) in
            self.indexes.iter().flat_map(|index| ["0", "2", "3"].map(|value| (index, value.to_owned())))
        {
            let expected =
                those(&|state| index_values(state.shade).is_some_and(|values| values.contains(&value)));
            assert_eq!(states(&self.store.indexed(index, &value).unwrap()[0]), expected);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn reads_never_go_back_and_indexes_agree(filtered: bool, steps in prop::collection::vec(step(), 0..60)) {
        let mut world = World::new(filtered);
        for step in steps {
            world.take(step);
            world.check();
        }
        while world.listing.is_some() || !world.events.is_empty() {
            world.take(if world.listing.is_some() { Step::List } else { Step::Event });
            world.check();
        }
        for key in 0..KEYS.len() {
            prop_assert_eq!(world.read(key), world.cacheable(key, world.now()));
        }
    }
}

pub(crate) fn relist(store: &Store, states: &[State], version: u64) {
    let mut listing = store.begin_listing(&Partition::ALL);
    for json in states.iter().map(|state| state.json()) {
        store.stage(&mut listing, &Head::parse(&json).unwrap(), &json);
    }
    store.commit(listing, &version.to_string());
}

const FIRST: State = State { key: 0, uid: 1, version: 5, shade: 0 };

#[test]
fn a_relist_shares_unchanged_objects_with_the_store() {
    let store = Store::new(&NamespaceScope::All, false, true);
    relist(&store, &[FIRST], 5);
    let before = store.get(&key(0)).unwrap();
    let mut listing = store.begin_listing(&Partition::ALL);
    let json = FIRST.json();
    store.stage(&mut listing, &Head::parse(&json).unwrap(), &json);
    assert_eq!(Arc::strong_count(&before), 4, "ours, the store's two, and the list's");
}

#[test]
fn a_restored_server_wins_even_with_a_version_that_it_used_before() {
    let store = Store::new(&NamespaceScope::All, false, true);
    relist(&store, &[FIRST], 5);
    let ahead = State { key: 1, uid: 9, version: 9, shade: 1 }.json();
    store.record_write(&Partition::ALL, &key(1), 9, Some((&Head::parse(&ahead).unwrap(), &ahead)));
    let restored = State { shade: 2, ..FIRST };
    relist(&store, &[restored], 5);
    assert_eq!(store.all().iter().map(|entry| State::of(entry)).collect::<Vec<_>>(), [restored]);
}

#[test]
fn an_object_is_kept_decoded_only_while_it_is_read_again_and_again() {
    let store = Store::new(&NamespaceScope::All, false, true);
    relist(&store, &[FIRST], 5);
    let entry = store.get(&key(0)).unwrap();
    let is_kept = || Arc::strong_count(&store.read::<ConfigMap>(&entry).unwrap()) > 1;
    assert_eq!([is_kept(), is_kept(), is_kept()], [false, false, true]);
    store.sweep();
    assert!(is_kept());
    store.sweep();
    store.sweep();
    assert!(!is_kept());
}

#[test]
fn listing_everything_keeps_it_decoded_only_while_that_is_repeated() {
    let store = Store::new(&NamespaceScope::All, false, true);
    relist(&store, &[FIRST], 5);
    let list = || store.read_all(|entry| store.read::<ConfigMap>(entry).map(Some)).unwrap().remove(0);
    assert_eq!([(); 2].map(|()| Arc::strong_count(&list())), [1, 1]);
    let kept = list();
    assert!(Arc::ptr_eq(&kept, &list()));
    store.sweep();
    store.sweep();
    assert_eq!(Arc::strong_count(&kept), 1);
}
