//! [`Key`], the namespace and name by which requests, caches and queues identify an object.

use std::{fmt, str::FromStr, sync::Arc};

use kube::Resource;

/// Names an object within its kind. Displays as `namespace/name`, or `name` without a namespace.
///
/// The two parts are kept apart, so a name that contains a slash never turns into a namespace.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    text: Arc<str>,
    name_start: usize,
}

impl Key {
    /// A key in `namespace`. `None` and the empty string mean no namespace.
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        match namespace {
            None | Some("") => Self { text: name.into(), name_start: 0 },
            Some(namespace) => {
                Self { text: [namespace, "/", name].concat().into(), name_start: namespace.len() + 1 }
            }
        }
    }

    /// The key of a namespaced object.
    pub fn namespaced(namespace: &str, name: &str) -> Self {
        Self::new(Some(namespace), name)
    }

    /// The key of a cluster-scoped object.
    pub fn cluster(name: &str) -> Self {
        Self::new(None, name)
    }

    /// The key of `object`. The name is empty if the object has none yet.
    pub fn of(object: &impl Resource) -> Self {
        let meta = object.meta();
        Self::new(meta.namespace.as_deref(), meta.name.as_deref().unwrap_or_default())
    }

    /// The namespace, if there is one.
    #[inline]
    pub fn namespace(&self) -> Option<&str> {
        self.name_start.checked_sub(1).map(|end| &self.text[..end])
    }

    /// The name.
    #[inline]
    pub fn name(&self) -> &str {
        &self.text[self.name_start..]
    }

    /// The key as it displays.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({:?})", self.text)
    }
}

/// Text that is not a [`Key`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a key; write \"namespace/name\" or \"name\"")]
pub struct ParseKeyError(String);

impl FromStr for Key {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            None if !text.is_empty() => Ok(Self::cluster(text)),
            Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() && !name.contains('/') => {
                Ok(Self::namespaced(namespace, name))
            }
            _ => Err(ParseKeyError(text.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_what_it_displays() {
        for key in [Key::namespaced("a", "b"), Key::cluster("b")] {
            assert_eq!(key.to_string().parse(), Ok(key));
        }
        for bad in ["", "/", "a/", "/b", "a/b/c"] {
            assert!(bad.parse::<Key>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_slash_in_a_name_makes_no_namespace() {
        let key = Key::cluster("a/b");
        assert_eq!((key.namespace(), key.name()), (None, "a/b"));
        assert_ne!(key, Key::namespaced("a", "b"));
    }
}
