//! Reads the API server's `Warning` headers, such as those about deprecated APIs, and logs each warning once.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
};

use http::{HeaderMap, header};
use parking_lot::Mutex;

use crate::{
    ResourceType,
    refusal::{message, redact},
};

/// Once this many different warnings have been logged, they are forgotten, and may each be logged again.
const MOST_REMEMBERED: usize = 4096;

/// The warnings that a connection has logged.
#[derive(Default)]
pub(crate) struct WarningLog {
    hasher: RandomState,
    seen: Mutex<HashSet<u64>>,
}

impl WarningLog {
    /// Logs `text`, unless it has been logged for this kind before.
    pub fn once(&self, resource: Option<&ResourceType>, text: &str) {
        let mut seen = self.seen.lock();
        if seen.len() >= MOST_REMEMBERED {
            seen.clear();
        }
        let is_new = seen.insert(self.hasher.hash_one((resource, text)));
        drop(seen);
        if is_new {
            tracing::warn!(resource = resource.map(tracing::field::display), "the API server warns: {text}");
        }
    }
}

/// The text of each warning in `headers`.
pub(crate) fn read(headers: &HeaderMap, about_a_secret: bool) -> Vec<String> {
    let texts = headers.get_all(header::WARNING).into_iter().filter_map(|value| {
        // The form is `299 - "text"`.
        let value = String::from_utf8_lossy(value.as_bytes());
        let (text, _) = message::unquote(&value[value.find('"')?..])?;
        Some(text)
    });
    texts.map(|text| if about_a_secret { redact::secret_warning(text) } else { text }).collect()
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;

    #[test]
    fn a_warning_about_a_secret_is_quoted_only_if_it_names_an_unknown_field() {
        let mut headers = HeaderMap::new();
        for value in [r#"299 - "unknown field \"stringdata\"""#, r#"299 - "weak: hunter2""#, "299 -"] {
            headers.append(header::WARNING, HeaderValue::from_static(value));
        }
        assert_eq!(read(&headers, false), [r#"unknown field "stringdata""#, "weak: hunter2"]);
        let withheld = read(&headers, true);
        assert_eq!(withheld[0], r#"unknown field "stringdata""#);
        assert!(withheld[1].contains("withheld") && !withheld[1].contains("hunter2"));
    }
}
