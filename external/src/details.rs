//! [`Details`], the entries of a connection Secret as the calls to a provider get them.

use std::{collections::BTreeMap, fmt};

use remuda_generic::HandlerError;

pub(crate) const PASSWORD: &str = "password";
/// A shorter value, such as a port, would match innocent parts of a message.
const SHORTEST_HIDDEN: usize = 6;

/// The entries of a connection Secret. `Debug` shows only their keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Details(pub(crate) BTreeMap<String, String>);

impl Details {
    /// The value of an entry.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// The entry `password`, which is always there with [`generate_password`](crate::ExternalHandler::generate_password).
    pub fn password(&self) -> Result<&str, HandlerError> {
        let advice = "the connection Secret has no password; register the handler with generate_password";
        self.get(PASSWORD).ok_or_else(|| HandlerError::terminal(advice))
    }

    /// Takes the values out of a provider's text, which may quote a request.
    pub(crate) fn hide_in(&self, text: String) -> String {
        let hidden = self.0.iter().filter(|(key, value)| value.len() >= SHORTEST_HIDDEN || *key == PASSWORD);
        let mut values: Vec<_> = hidden.map(|(_, value)| value).filter(|value| !value.is_empty()).collect();
        // A URL may contain the password, and would no longer match once that is replaced.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        values.into_iter().fold(text, |text, value| text.replace(value, "(hidden)"))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Details {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl fmt::Debug for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
