//! What may happen while a user's code runs.

use futures::FutureExt;

use super::*;

#[test]
fn no_lock_is_held_while_an_indexer_a_listener_or_a_decoder_runs() {
    let store = Arc::new(Store::new(&NamespaceScope::All, false, true));
    let free = Arc::new(Mutex::new(Vec::new()));
    let probe = {
        let store = Arc::downgrade(&store);
        let free = free.clone();
        move || {
            let store = store.upgrade().unwrap();
            free.lock().push(!store.writer.is_locked() && !store.contents.is_locked());
        }
    };
    let indexer = || -> Indexer<ConfigMap> {
        let probe = probe.clone();
        Box::new(move |_| {
            probe();
            Ok(Vec::new())
        })
    };
    store.add_indexer("early", indexer());
    relist(&store, &[FIRST], 5);
    store.add_indexer("late", indexer());
    let listening = probe.clone();
    store.listen(Arc::new(move |_| listening()));
    let json = State { version: 6, ..FIRST }.json();
    store.observe(&Partition::ALL, &Head::parse(&json).unwrap(), Some(&json));
    assert_eq!(*free.lock(), [true; 6], "two indexers and a listener, for two states");

    // A list within a list would never end if decoding held the list cache.
    let inner = || store.read_all(|_| Ok::<_, ()>(None::<Arc<u8>>));
    for _ in 0..5 {
        assert_eq!(store.read_all(|_| inner().map(|_| None::<Arc<u8>>)), Ok(Vec::new()));
    }
}

#[test]
fn an_object_that_changes_while_an_index_is_built_is_indexed_as_it_ends() {
    let store = Arc::new(Store::new(&NamespaceScope::All, false, true));
    relist(&store, &[State { shade: 1, ..FIRST }], 5);
    let writer = Arc::downgrade(&store);
    let by_version: Indexer<ConfigMap> = Box::new(move |object| {
        let version = object.resource_version().unwrap();
        if version == "5" {
            let store = writer.upgrade().unwrap();
            assert!(store.indexed("version", "5").is_none());
            relist(&store, &[State { version: 6, ..FIRST }], 6);
        }
        Ok(vec![version])
    });
    assert!(store.add_indexer("version", by_version));
    assert_eq!(["5", "6"].map(|version| store.indexed("version", version).unwrap()[0].len()), [0, 1]);
    assert!(store.remove_indexer("version") && !store.remove_indexer("version"));
    assert!(store.indexed("version", "6").is_none());
}

#[tokio::test]
async fn a_change_made_during_a_delivery_is_visible_at_once_and_heard_in_order() {
    let store = Arc::new(Store::new(&NamespaceScope::All, false, true));
    relist(&store, &[], 1);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    let (tell, mut heard) = tokio::sync::mpsc::unbounded_channel();
    store.listen(Arc::new(move |change| {
        tell.send(change.latest().unwrap().version().to_owned()).unwrap();
        _ = released.lock().recv();
    }));
    let watched = store.clone();
    let watch = std::thread::spawn(move || relist(&watched, &[FIRST], 5));
    assert_eq!(heard.recv().await.unwrap(), "5");

    let json = State { version: 6, ..FIRST }.json();
    store.record_write(&Partition::ALL, &key(0), 6, Some((&Head::parse(&json).unwrap(), &json)));
    assert_eq!(store.get(&key(0)).unwrap().version(), "6");
    assert!(heard.is_empty() && store.delivered().now_or_never().is_none());
    assert!(store.between_changes(&key(0), || ()).now_or_never().is_none());
    assert!(store.between_changes(&key(1), || ()).now_or_never().is_some());
    drop(release);
    store.delivered().await;
    assert_eq!(heard.try_recv().unwrap(), "6");
    watch.join().unwrap();
}
