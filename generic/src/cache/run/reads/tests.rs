//! Wake-ups against asking every question again after each change.

use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{
    cache::{
        NamespaceScope, Store,
        store::tests::{NAMESPACES, SELECTORS, State, indexer, key, relist},
    },
    run::Trigger,
};

fn reader(key: Key) -> Arc<Reader> {
    struct Nobody;
    impl KeyRunner for Nobody {
        fn run_in_background(self: Arc<Self>, _: Key, _: futures::future::BoxFuture<'static, ()>) {}
        fn wake(self: Arc<Self>, _: Key, _: &Trigger) {}
        fn wake_from_outside(&self, _: Key, _: Trigger) {}
        fn cached(&self, _: &Key) -> Option<Arc<Entry>> {
            None
        }
    }
    Arc::new(Reader { controller: Weak::<Nobody>::new(), key })
}

fn topic() -> impl Strategy<Value = CacheQuery> {
    let list = (prop::sample::select(&NAMESPACES[..]), prop::sample::select(&SELECTORS[..]));
    prop_oneof![
        (0..5usize).prop_map(|at| CacheQuery::Object(key(at))),
        list.prop_map(|(namespace, selector)| CacheQuery::List(
            namespace.map(str::to_owned),
            selector.parse().unwrap()
        )),
        (0..2u8).prop_map(|uid| CacheQuery::List(None, Selector::owned_by(&uid.to_string()))),
        (0..4u8).prop_map(|value| CacheQuery::Index("index".into(), value.to_string())),
    ]
}

fn answer(store: &Store, topic: &CacheQuery) -> Vec<String> {
    let entries = match topic {
        CacheQuery::Object(key) => store.get(key).into_iter().collect(),
        CacheQuery::List(namespace, selector) => store.select(namespace.as_deref(), selector),
        CacheQuery::Index(index, value) => store.indexed(index, value).unwrap().concat(),
    };
    entries.iter().map(|entry| entry.version().to_owned()).collect()
}

#[derive(Debug, Clone)]
enum Step {
    Run { reader: usize, reads: Vec<CacheQuery> },
    Set { key: usize, shade: Option<u8>, recreate: bool },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (0..4usize, prop::collection::vec(topic(), 0..3))
            .prop_map(|(reader, reads)| Step::Run { reader, reads }),
        (0..5usize, prop::option::of(0..5u8), any::<bool>()).prop_map(|(key, shade, recreate)| Step::Set {
            key,
            shade,
            recreate
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn exactly_the_keys_whose_answers_changed_are_woken(steps in prop::collection::vec(step(), 0..50)) {
        let store = Store::new(&NamespaceScope::All, false, true);
        let read_tracker = Arc::<ReadTracker>::default();
        let woken = Arc::<Mutex<BTreeSet<Key>>>::default();
        let listening = read_tracker.clone();
        let seen = woken.clone();
        store.listen(Arc::new(move |change| seen.lock().extend(listening.woken_by(change).into_iter().map(|(_, key)| key))));
        store.add_indexer("index", indexer());
        relist(&store, &[], 0);

        let (mut readers, mut server) = (<[Vec<(CacheQuery, Subscription)>; 4]>::default(), [None::<State>; 5]);
        for (step, version) in steps.into_iter().zip(1..) {
            match step {
                Step::Run { reader: at, reads } => {
                    readers[at] = reads.iter().map(|topic| (topic.clone(), read_tracker.subscribe(topic, &reader(key(at))))).collect();
                }
                Step::Set { key: at, shade, recreate } => {
                    let answers = || readers.each_ref().map(|reads| reads.iter().map(|(topic, _)| answer(&store, topic)).collect::<Vec<_>>());
                    let before = answers();
                    let uid = server[at].filter(|_| !recreate).map_or(version, |old| old.uid);
                    server[at] = shade.map(|shade| State { key: at, uid, version, shade });
                    relist(&store, &server.into_iter().flatten().collect::<Vec<_>>(), version);
                    let after = answers();
                    let expected: BTreeSet<_> = (0..4).filter(|reader| before[*reader] != after[*reader]).map(key).collect();
                    prop_assert_eq!(std::mem::take(&mut *woken.lock()), expected);
                }
            }
        }
        drop(readers);
        prop_assert!(read_tracker.is_empty() && read_tracker.subscribed.lock().selectors.is_empty());
    }
}

#[test]
fn selectors_that_share_a_label_are_filed_under_the_one_that_differs() {
    let read_tracker = Arc::<ReadTracker>::default();
    let subscribe = |number: usize| {
        let topic = CacheQuery::List(None, format!("app=shop,instance=i{number}").parse().unwrap());
        read_tracker.subscribe(&topic, &reader(Key::cluster(&number.to_string())))
    };
    let _subscriptions: Vec<_> = (0..500).chain(0..500).map(subscribe).collect();
    let subscribed = read_tracker.subscribed.lock();
    assert_eq!(subscribed.selectors.len(), 500);
    assert_eq!(
        subscribed.reads.keys().map(|(lookup_key, ..)| subscribed.groups(*lookup_key).count()).max(),
        Some(1)
    );
}
