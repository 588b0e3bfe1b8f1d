//! What a process that stops working leaves for the next, so that the next knows how far its caches must come.
//!
//! As text it is a list of words, which Leases hold and every later release must read:
//!
//! | Word | Says that |
//! |---|---|
//! | `expired` | A process stopped without a word, and its Lease has run out since. |
//! | `released` | A process stopped just now. Of a source that is not listed, it may have written anything. |
//! | `SOURCE:CHANGED:LISTED` | It had come this far in a source, which is named by the hash of its query in hexadecimal. |

use std::{collections::BTreeMap, fmt};

use crate::cache::RequiredVersions;

/// More sources would crowd the annotations of a Lease. The server is asked about the rest.
const MOST_WATCHES: usize = 2000;

/// What earlier owners of some work may have written. The default says that there was none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Handover {
    pub(super) has_expired: bool,
    /// `None` if nobody has released anything.
    pub(super) released: Option<BTreeMap<u64, RequiredVersions>>,
}

impl Handover {
    /// From a process that may have written anything until now.
    pub fn unknown() -> Self {
        Self::of([])
    }

    /// From a process whose Lease has run out, and that has thus written nothing for a while.
    pub fn expired() -> Self {
        Self { has_expired: true, released: None }
    }

    /// From a process that has stopped with its watches at these versions, by watch id.
    pub fn of(partitions: impl IntoIterator<Item = (u64, RequiredVersions)>) -> Self {
        Self { has_expired: false, released: Some(partitions.into_iter().take(MOST_WATCHES).collect()) }
    }

    /// Reads what `to_string` wrote. Any other text stands for [`unknown`](Self::unknown).
    pub fn parse(text: &str) -> Self {
        let mut handover = Self::default();
        for word in text.split_whitespace() {
            match (word, &mut handover.released, parse_watch(word)) {
                ("expired", ..) => handover.has_expired = true,
                ("released", released @ None, _) => *released = Some(BTreeMap::new()),
                (_, Some(partitions), Some(partition)) => partitions.extend([partition]),
                _ => return Self::unknown(),
            }
        }
        handover
    }

    /// Also covers what `other` does.
    pub fn merge(&mut self, other: &Self) {
        self.has_expired |= other.has_expired;
        let Some(theirs) = &other.released else { return };
        // What either leaves unknown stays so.
        self.released.get_or_insert_with(|| theirs.clone()).retain(|partition, ours| {
            let Some(theirs) = theirs.get(partition) else { return false };
            ours.changed = ours.changed.max(theirs.changed);
            ours.listed = ours.listed.max(theirs.listed);
            true
        });
    }
}

fn parse_watch(word: &str) -> Option<(u64, RequiredVersions)> {
    let (partition, versions) = word.split_once(':')?;
    let (changed, listed) = versions.split_once(':')?;
    let required = RequiredVersions { changed: changed.parse().ok()?, listed: listed.parse().ok()? };
    Some((u64::from_str_radix(partition, 16).ok()?, required))
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::new();
        words.extend(self.has_expired.then(|| "expired".to_owned()));
        if let Some(partitions) = &self.released {
            words.push("released".to_owned());
            for (partition, RequiredVersions { changed, listed }) in partitions {
                words.push(format!("{partition:x}:{changed}:{listed}"));
            }
        }
        f.write_str(&words.join(" "))
    }
}
