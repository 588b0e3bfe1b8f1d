//! The fixed buckets that keys fall into, and sets of them.
//!
//! Replicas of different releases must agree on a key's bucket, so neither the count nor the hash may ever change.

use std::fmt;

use remuda_rest::Key;

use crate::support::stable_hash;

const WORDS: usize = Buckets::COUNT / 64;

/// A set of the buckets that keys fall into. A key's bucket depends on its namespace and name, and not on its kind.
#[derive(Clone, PartialEq, Eq)]
pub struct Buckets(Box<[u64; WORDS]>);

impl Buckets {
    /// How many there are. They are numbered from 0.
    pub const COUNT: usize = 1 << 15;

    /// The bucket of `key`.
    pub fn of(key: &Key) -> usize {
        (stable_hash(key.as_str()) % Self::COUNT as u64) as usize
    }

    /// Every bucket.
    pub fn all() -> Self {
        Self(Box::new([u64::MAX; WORDS]))
    }

    /// Whether `bucket` is in the set.
    pub fn contains(&self, bucket: usize) -> bool {
        self.0.get(bucket / 64).is_some_and(|word| word >> (bucket % 64) & 1 == 1)
    }

    /// How many are in the set.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    /// Those in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    /// Those in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }

    /// Those that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    fn combine(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self(Box::new(std::array::from_fn(|at| combine(self.0[at], other.0[at]))))
    }

    /// One bit for each bucket, the lowest bit of the first byte first.
    pub fn to_bitmap(&self) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// Reads what [`to_bitmap`](Self::to_bitmap) wrote. `None` if it has another length.
    pub fn from_bitmap(bitmap: &[u8]) -> Option<Self> {
        let (words, _) = bitmap.as_chunks();
        let read = || Self(Box::new(std::array::from_fn(|at| u64::from_le_bytes(words[at]))));
        (bitmap.len() == WORDS * 8).then(read)
    }
}

impl Default for Buckets {
    fn default() -> Self {
        Self(Box::new([0; WORDS]))
    }
}

/// Numbers from [`COUNT`](Self::COUNT) on are left out.
impl FromIterator<usize> for Buckets {
    fn from_iter<I: IntoIterator<Item = usize>>(buckets: I) -> Self {
        let mut set = Self::default();
        for bucket in buckets.into_iter().filter(|bucket| *bucket < Self::COUNT) {
            set.0[bucket / 64] |= 1 << (bucket % 64);
        }
        set
    }
}

impl fmt::Debug for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} buckets", self.len(), Self::COUNT)
    }
}
