//! The objects of a store, by name and in key order, with the indexes on their labels and the users' own indexes.

use std::{collections::BTreeSet, hash::BuildHasher, ops::Bound, sync::Arc};

use foldhash::{HashMap, fast::RandomState};
use hashbrown::HashTable;
use remuda_rest::Key;

use super::{Entry, entry::ByKey, indexer::Placement};
use crate::{
    Selector,
    support::{Name, Requirement, Test},
};

/// After this many label keys have an index, selectors on further keys are answered by a scan.
const MOST_TAG_INDEXES: usize = 128;

#[derive(Default)]
pub(super) struct Contents {
    by_name: HashTable<Arc<Entry>>,
    hasher: RandomState,
    in_order: BTreeSet<ByKey>,
    /// An index for each label key that a selector has asked about.
    tags: HashMap<String, Postings>,
    /// Users' indexes, in the order of their indexers.
    pub indexes: Vec<Index>,
}

#[derive(Default)]
struct Postings(HashMap<Box<str>, BTreeSet<ByKey>>);

#[derive(Default)]
pub(super) struct Index {
    /// The address of this `Arc` distinguishes the index from a later one of the same name.
    name: Arc<str>,
    /// Readers see the index once it has all the objects that were there before it.
    pub is_complete: bool,
    postings: Postings,
    /// An indexer may answer differently next time, so its values are remembered in order to remove the object later.
    placements: HashMap<Key, Box<[String]>>,
    undecodable: BTreeSet<ByKey>,
}

/// An index, and a value in it that a change affected. `None` means that any value may be affected.
pub(crate) type IndexChange = (Arc<str>, Option<String>);

impl Postings {
    fn add(&mut self, value: &str, entry: &Arc<Entry>) {
        match self.0.get_mut(value) {
            Some(entries) => drop(entries.replace(ByKey(entry.clone()))),
            None => drop(self.0.insert(value.into(), [ByKey(entry.clone())].into())),
        }
    }

    fn remove(&mut self, value: &str, key: &Key) {
        if self.0.get_mut(value).is_some_and(|entries| entries.remove(key.as_str()) && entries.is_empty()) {
            self.0.remove(value);
        }
    }
}

impl Index {
    pub fn new(name: Arc<str>) -> Self {
        Self { name, ..Self::default() }
    }

    fn add(&mut self, entry: &Arc<Entry>, placement: Placement, index_changes: &mut Vec<IndexChange>) {
        match placement {
            Placement::Undecodable => {
                self.undecodable.insert(ByKey(entry.clone()));
                index_changes.push((self.name.clone(), None));
            }
            Placement::Under(values) if values.is_empty() => {}
            Placement::Under(values) => {
                values.iter().for_each(|value| self.postings.add(value, entry));
                index_changes.extend(values.iter().map(|value| (self.name.clone(), Some(value.clone()))));
                self.placements.insert(entry.key().clone(), values.into());
            }
        }
    }

    fn remove(&mut self, key: &Key, index_changes: &mut Vec<IndexChange>) {
        if self.undecodable.remove(key.as_str()) {
            index_changes.push((self.name.clone(), None));
        }
        for value in self.placements.remove(key).unwrap_or_default() {
            self.postings.remove(&value, key);
            index_changes.push((self.name.clone(), Some(value)));
        }
    }
}

impl Contents {
    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn get(&self, name: Name<'_>) -> Option<&Arc<Entry>> {
        self.by_name.find(self.hasher.hash_one(name), |entry| Name::from(entry.key()) == name)
    }

    pub fn holds(&self, entry: &Arc<Entry>) -> bool {
        self.get(entry.key().into()).is_some_and(|held| Arc::ptr_eq(held, entry))
    }

    /// Replaces what is under `key`. A new entry comes with its placement in each of the users' indexes.
    pub fn set(&mut self, key: &Key, new: Option<(&Arc<Entry>, Vec<Placement>)>) -> Vec<IndexChange> {
        let mut index_changes = Vec::new();
        let hash = self.hasher.hash_one(Name::from(key));
        if let Ok(held) = self.by_name.find_entry(hash, |entry| entry.key() == key) {
            let (old, _) = held.remove();
            self.in_order.remove(key.as_str());
            self.for_each_posting(&old, |postings, value| postings.remove(value, key));
            self.indexes.iter_mut().for_each(|index| index.remove(key, &mut index_changes));
        }
        if let Some((entry, placements)) = new {
            self.by_name
                .insert_unique(hash, entry.clone(), |entry| self.hasher.hash_one(Name::from(entry.key())));
            self.in_order.insert(ByKey(entry.clone()));
            self.for_each_posting(entry, |postings, value| postings.add(value, entry));
            for (index, placement) in self.indexes.iter_mut().zip(placements) {
                index.add(entry, placement, &mut index_changes);
            }
        }
        index_changes
    }

    fn for_each_posting(&mut self, entry: &Entry, mut change: impl FnMut(&mut Postings, &str)) {
        if self.tags.is_empty() {
            return;
        }
        for (key, value) in entry.tags() {
            self.tags.get_mut(key).into_iter().for_each(|postings| change(postings, value));
        }
    }

    /// The objects of one namespace or of all, in key order.
    pub fn within(&self, namespace: Option<&str>) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        in_namespace(&self.in_order, namespace)
    }

    fn indexable(selector: &Selector) -> impl Iterator<Item = &Requirement> {
        selector.0.iter().filter(|wanted| !wanted.test.passes(None))
    }

    pub fn lacks_index_for(&self, selector: &Selector) -> bool {
        self.tags.len() < MOST_TAG_INDEXES
            && Self::indexable(selector).any(|wanted| !self.tags.contains_key(&wanted.key))
    }

    pub fn index_for(&mut self, selector: &Selector) {
        for Requirement { key, .. } in Self::indexable(selector) {
            if self.tags.len() < MOST_TAG_INDEXES && !self.tags.contains_key(key) {
                let mut postings = Postings::default();
                for entry in self.within(None) {
                    entry.tag(key).for_each(|value| postings.add(value, entry));
                }
                self.tags.insert(key.clone(), postings);
            }
        }
    }

    /// The selected objects in key order, found through the index that leaves the fewest to check.
    pub fn select(&self, namespace: Option<&str>, selector: &Selector) -> Vec<Arc<Entry>> {
        let candidates = Self::indexable(selector).filter_map(|wanted| {
            let postings = &self.tags.get(&wanted.key)?.0;
            let sets: Vec<_> = match &wanted.test {
                Test::In(values) => values.iter().filter_map(|value| postings.get(&**value)).collect(),
                test => postings
                    .iter()
                    .filter_map(|(value, set)| test.passes(Some(value)).then_some(set))
                    .collect(),
            };
            Some(sets)
        });
        let narrowest = candidates.min_by_key(|sets| sets.iter().map(|set| set.len()).sum::<usize>());
        // The index has already answered a lone requirement.
        let settled = selector.0.len() == usize::from(narrowest.is_some());
        let sets = narrowest.unwrap_or_else(|| vec![&self.in_order]);
        let found = sets.iter().flat_map(|set| in_namespace(set, namespace));
        let mut found: Vec<_> =
            found.filter(|entry| settled || entry.is_selected(None, selector)).cloned().collect();
        if sets.len() > 1 {
            found.sort_unstable_by(|a, b| a.key().cmp(b.key()));
        }
        found
    }

    pub fn index_mut(&mut self, name: &Arc<str>) -> Option<&mut Index> {
        self.indexes.iter_mut().find(|index| Arc::ptr_eq(&index.name, name))
    }

    /// Puts an object into a new index, unless it has been replaced meanwhile.
    pub fn backfill(&mut self, name: &Arc<str>, entry: &Arc<Entry>, placement: Placement) {
        if self.holds(entry)
            && let Some(index) = self.index_mut(name)
        {
            index.remove(entry.key(), &mut Vec::new());
            index.add(entry, placement, &mut Vec::new());
        }
    }

    /// The objects under `value`, and those that could not be decoded for the indexer. `None` if there is no such
    /// index.
    pub fn indexed(&self, name: &str, value: &str) -> Option<[Vec<Arc<Entry>>; 2]> {
        let index = self.indexes.iter().find(|index| index.is_complete && *index.name == *name)?;
        let entries =
            |set: Option<&BTreeSet<ByKey>>| set.into_iter().flatten().map(|found| found.0.clone()).collect();
        Some([entries(index.postings.0.get(value)), entries(Some(&index.undecodable))])
    }
}

fn in_namespace<'a>(
    set: &'a BTreeSet<ByKey>,
    namespace: Option<&str>,
) -> impl Iterator<Item = &'a Arc<Entry>> + use<'a> {
    // '0' follows '/', so these enclose every key that starts with `namespace/`.
    let ends = namespace.map(|namespace| (format!("{namespace}/"), format!("{namespace}0")));
    let bounds = ends.as_ref().map_or((Bound::Unbounded, Bound::Unbounded), |(from, to)| {
        (Bound::Included(from.as_str()), Bound::Excluded(to.as_str()))
    });
    set.range::<str, _>(bounds).map(|found| &found.0)
}
