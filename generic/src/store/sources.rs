//! Which sources a store has, and which of them can be read.
//!
//! Sources come and go under the writer lock. One leaves the table before its objects go, so a reader that finds its
//! source still there after a read has seen all of it.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::RwLock;

use super::{Entry, Origin, Source, Store};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// The listeners have heard of none of its objects.
    Unlisted,
    Readable,
    /// Its objects stay, but are not to be trusted until it is listed again.
    Suspended,
}

pub(super) struct Sources {
    /// In order, if they never change. These are found with no lock.
    fixed: Option<Box<[Source]>>,
    /// No other lock is taken under it.
    table: RwLock<Table>,
}

struct Table {
    /// By namespace. The source of all namespaces has the empty name.
    states: BTreeMap<Box<str>, (Source, State)>,
    /// False until a store whose sources change has been given its first ones.
    is_known: bool,
}

fn name_of(source: &Source) -> &str {
    source.namespace().unwrap_or_default()
}

impl Sources {
    /// With `None` they change.
    pub fn new(fixed: Option<&[Source]>) -> Self {
        let unlisted = |source: &Source| (name_of(source).into(), (source.clone(), State::Unlisted));
        let states = fixed.into_iter().flatten().map(unlisted).collect();
        Self { fixed: fixed.map(Into::into), table: RwLock::new(Table { states, is_known: fixed.is_some() }) }
    }
}

fn find<'a>(fixed: &'a [Source], namespace: Option<&str>) -> Option<&'a Source> {
    match fixed {
        [all] if all.namespace().is_none() => Some(all),
        _ => fixed.get(fixed.binary_search_by_key(&namespace, Source::namespace).ok()?),
    }
}

impl Store {
    pub fn sources(&self) -> Vec<Source> {
        self.sources.table.read().states.values().map(|(source, _)| source.clone()).collect()
    }

    pub fn source_count(&self) -> usize {
        self.sources.table.read().states.len()
    }

    /// The source that covers `namespace`, if any does.
    pub fn source_of(&self, namespace: Option<&str>) -> Option<Source> {
        match &self.sources.fixed {
            Some(fixed) => find(fixed, namespace).cloned(),
            None => Some(self.sources.table.read().states.get(namespace?)?.0.clone()),
        }
    }

    /// Whether a source covers `namespace`.
    pub fn covers(&self, namespace: &str) -> bool {
        match &self.sources.fixed {
            Some(fixed) => find(fixed, Some(namespace)).is_some(),
            None => self.sources.table.read().states.contains_key(namespace),
        }
    }

    /// Whether its sources come and go.
    pub fn is_changing(&self) -> bool {
        self.sources.fixed.is_none()
    }

    /// Whether one namespace can be readable while another is not.
    pub fn is_split(&self) -> bool {
        self.sources.fixed.as_ref().is_none_or(|fixed| fixed.len() > 1)
    }

    /// Whether a read has to ask about its own namespace. A fixed list that is filled stays so, and takes no lock.
    pub fn may_be_partial(&self) -> bool {
        self.is_changing() || self.is_split() && !self.is_filled()
    }

    pub fn knows_its_sources(&self) -> bool {
        self.sources.table.read().is_known
    }

    fn state_of(&self, source: &Source) -> Option<State> {
        let table = self.sources.table.read();
        table.states.get(name_of(source)).filter(|(held, _)| held == source).map(|(_, state)| *state)
    }

    pub fn has_source(&self, source: &Source) -> bool {
        self.state_of(source).is_some()
    }

    pub fn is_readable(&self, source: &Source) -> bool {
        self.state_of(source) == Some(State::Readable)
    }

    pub fn unreadable_count(&self) -> usize {
        self.sources.table.read().states.values().filter(|(_, state)| *state != State::Readable).count()
    }

    /// The objects of which the listeners have heard.
    pub(super) fn announced(&self) -> Vec<Arc<Entry>> {
        let mut all = self.all();
        if !self.is_filled() {
            let is_listed =
                |source: Source| self.state_of(&source).is_some_and(|state| state != State::Unlisted);
            all.retain(|entry| self.source_of(entry.key().namespace()).is_some_and(is_listed));
        }
        all
    }

    /// Call with the writer lock held.
    fn edit_sources(&self, edit: impl FnOnce(&mut Table)) {
        let mut table = self.sources.table.write();
        edit(&mut table);
        let is_filled = table.is_known && table.states.values().all(|(_, state)| *state == State::Readable);
        self.filled.store(is_filled, Ordering::Release);
    }

    /// Call with the writer lock held.
    pub(super) fn set_state(&self, source: &Source, new: State) {
        self.edit_sources(|table| {
            if let Some((_, state)) = table.states.get_mut(name_of(source)).filter(|(held, _)| held == source)
            {
                *state = new;
            }
        });
    }

    /// Makes a source that has been listed unreadable until its next list.
    pub fn suspend(&self, source: &Source) {
        let _writer = self.writer.lock();
        self.set_state(source, State::Suspended);
    }

    /// Adds sources, which are unreadable until they are listed. From the first call on, the store knows its sources.
    pub fn add_sources(&self, sources: &[Source]) {
        let mut writer = self.writer.lock();
        sources.iter().for_each(|source| writer.versions.add(source));
        self.edit_sources(|table| {
            table.is_known = true;
            for source in sources {
                table.states.insert(name_of(source).into(), (source.clone(), State::Unlisted));
            }
        });
    }

    /// Takes a source out with its objects. The listeners hear of them, as `origin`, at the next [`deliver`](Self::deliver).
    pub fn remove_source(&self, source: &Source, origin: Origin) {
        let (mut writer, placements) = self.lock_to_insert(&[]);
        let origin = writer.versions.has_listed(source).then_some(origin);
        writer.versions.remove(source);
        self.edit_sources(|table| drop(table.states.remove(name_of(source))));
        let contents = self.contents.read();
        let steps = contents.within(source.namespace()).map(|entry| (entry.key().clone(), None)).collect();
        drop(contents);
        self.apply(&writer, steps, placements, origin);
    }

    /// Tells the listeners what is queued for them. Call with no lock held.
    pub fn deliver(&self) {
        self.notifier.deliver();
    }
}
