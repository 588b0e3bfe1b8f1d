//! Which partitions a store has, and which of them can be read. A partition is one namespace, or all, with its own
//! watch.
//!
//! Partitions are added and removed under the writer lock. A partition leaves the table before its objects are removed.
//! So a reader that still finds its partition after a read has seen all of its objects.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use super::{Entry, Origin, Store, indexer::Placements};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PartitionState {
    /// The listeners have heard of none of its objects.
    Unlisted,
    Readable,
    /// Its objects stay, but are not to be trusted until it is listed again.
    Suspended,
}

#[derive(Default)]
pub(super) struct PartitionTable {
    /// By namespace. The partition of all namespaces has the empty name.
    states: BTreeMap<Box<str>, (Partition, PartitionState)>,
    /// False until a store with dynamic namespaces has been given its first ones.
    is_known: bool,
}

fn name_of(partition: &Partition) -> &str {
    partition.namespace().unwrap_or_default()
}

impl PartitionTable {
    /// Adds partitions that are not listed yet.
    pub fn add(&mut self, partitions: &[Partition]) {
        self.is_known = true;
        for partition in partitions {
            self.states.insert(name_of(partition).into(), (partition.clone(), PartitionState::Unlisted));
        }
    }
}

fn find<'a>(fixed: &'a [Partition], namespace: Option<&str>) -> Option<&'a Partition> {
    match fixed {
        [all] if all.namespace().is_none() => Some(all),
        _ => fixed.get(fixed.binary_search_by_key(&namespace, Partition::namespace).ok()?),
    }
}

impl Store {
    pub fn partitions(&self) -> Vec<Partition> {
        self.partition_table.read().states.values().map(|(partition, _)| partition.clone()).collect()
    }

    pub fn partition_count(&self) -> usize {
        self.partition_table.read().states.len()
    }

    /// The partition that covers `namespace`, if any does.
    pub fn partition_of(&self, namespace: Option<&str>) -> Option<Partition> {
        match &self.fixed_partitions {
            Some(fixed) => find(fixed, namespace).cloned(),
            None => Some(self.partition_table.read().states.get(namespace?)?.0.clone()),
        }
    }

    /// Whether a partition covers `namespace`.
    pub fn covers(&self, namespace: &str) -> bool {
        match &self.fixed_partitions {
            Some(fixed) => find(fixed, Some(namespace)).is_some(),
            None => self.partition_table.read().states.contains_key(namespace),
        }
    }

    /// Whether namespaces can enter and leave while the store runs.
    pub fn has_dynamic_namespaces(&self) -> bool {
        self.fixed_partitions.is_none()
    }

    /// Whether one namespace can be readable while another is not.
    pub fn has_separate_namespaces(&self) -> bool {
        self.fixed_partitions.as_ref().is_none_or(|fixed| fixed.len() > 1)
    }

    /// Whether a read must check its own namespace. A fixed list of namespaces that is filled stays filled, so it needs
    /// no check.
    pub fn may_be_partly_filled(&self) -> bool {
        self.has_dynamic_namespaces() || self.has_separate_namespaces() && !self.is_filled()
    }

    pub fn knows_its_partitions(&self) -> bool {
        self.partition_table.read().is_known
    }

    fn state_of(&self, partition: &Partition) -> Option<PartitionState> {
        let table = self.partition_table.read();
        table.states.get(name_of(partition)).filter(|(held, _)| held == partition).map(|(_, state)| *state)
    }

    pub fn has_partition(&self, partition: &Partition) -> bool {
        self.state_of(partition).is_some()
    }

    pub fn is_readable(&self, partition: &Partition) -> bool {
        self.state_of(partition) == Some(PartitionState::Readable)
    }

    pub fn unreadable_count(&self) -> usize {
        let table = self.partition_table.read();
        table.states.values().filter(|(_, state)| *state != PartitionState::Readable).count()
    }

    /// The objects of which the listeners have heard.
    pub(super) fn visible_to_listeners(&self) -> Vec<Arc<Entry>> {
        let mut all = self.all();
        if !self.is_filled() {
            let is_listed = |partition: Partition| {
                self.state_of(&partition).is_some_and(|state| state != PartitionState::Unlisted)
            };
            all.retain(|entry| self.partition_of(entry.key().namespace()).is_some_and(is_listed));
        }
        all
    }

    /// Call with the writer lock held.
    fn edit_partitions(&self, edit: impl FnOnce(&mut PartitionTable)) {
        let mut table = self.partition_table.write();
        edit(&mut table);
        let is_filled =
            table.is_known && table.states.values().all(|(_, state)| *state == PartitionState::Readable);
        self.filled.store(is_filled, Ordering::Release);
    }

    /// Call with the writer lock held.
    pub(super) fn set_state(&self, partition: &Partition, new: PartitionState) {
        self.edit_partitions(|table| {
            if let Some((_, state)) =
                table.states.get_mut(name_of(partition)).filter(|(held, _)| held == partition)
            {
                *state = new;
            }
        });
    }

    /// Makes a partition unreadable until its next list.
    pub fn suspend(&self, partition: &Partition) {
        let _writer = self.writer.lock();
        self.set_state(partition, PartitionState::Suspended);
    }

    /// Adds partitions, which are unreadable until they are listed. After the first call, the store knows its
    /// partitions.
    pub fn add_partitions(&self, partitions: &[Partition]) {
        let mut writer = self.writer.lock();
        partitions.iter().for_each(|partition| writer.versions.add(partition));
        self.edit_partitions(|table| table.add(partitions));
    }

    /// Removes a partition with its objects. The listeners are told, with `origin`, at the next
    /// [`deliver`](Self::deliver).
    pub fn remove_partition(&self, partition: &Partition, origin: Origin) {
        let mut writer = self.writer.lock();
        let origin = writer.versions.has_listed(partition).then_some(origin);
        writer.versions.remove(partition);
        self.edit_partitions(|table| drop(table.states.remove(name_of(partition))));
        let contents = self.contents.read();
        let steps = contents.within(partition.namespace()).map(|entry| (entry.key().clone(), None)).collect();
        drop(contents);
        self.apply(&writer, steps, Placements::default(), origin);
    }

    /// Tells the listeners what is queued for them. Call with no lock held.
    pub fn deliver(&self) {
        self.notifier.deliver();
    }
}

/// One namespace, or all namespaces.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Partition {
    namespace: Option<Arc<str>>,
    /// A namespace that leaves the scope and returns gets a new epoch, so late events from its earlier watch are
    /// ignored.
    pub epoch: u64,
}

impl Partition {
    pub const ALL: Self = Self { namespace: None, epoch: 0 };

    pub fn of(namespace: &str, epoch: u64) -> Self {
        Self { namespace: Some(namespace.into()), epoch }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}
