//! [`Impersonation`], and the `Impersonate-*` headers with which a request acts as another user.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::{Error, ErrorKind, Result};

/// The identity that requests act as. The real identity needs the `impersonate` verb for each field that is set.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[doc(alias = "ImpersonationConfig")]
pub struct Impersonation {
    /// The user name. Required.
    pub user: String,
    /// The user's UID.
    pub uid: Option<String>,
    /// The user's groups.
    pub groups: Vec<String>,
    /// Extra attributes, such as scopes.
    pub extra: BTreeMap<String, Vec<String>>,
}

impl Impersonation {
    /// Acts as `user`, with no groups.
    pub fn user(user: impl Into<String>) -> Self {
        Self { user: user.into(), ..Self::default() }
    }

    pub(crate) fn headers(&self) -> Result<HeaderMap> {
        let invalid =
            |why: String| Error::new(format_args!("impersonate {:?}", self.user), ErrorKind::Invalid(why));
        let named = [("impersonate-user".to_owned(), &self.user)]
            .into_iter()
            .chain(self.uid.iter().map(|uid| ("impersonate-uid".to_owned(), uid)))
            .chain(self.groups.iter().map(|group| ("impersonate-group".to_owned(), group)))
            .chain(
                self.extra
                    .iter()
                    .flat_map(|(key, values)| values.iter().map(|value| (extra_header(key), value))),
            );
        let mut headers = HeaderMap::new();
        for (name, text) in named {
            // The server trims values and ignores an empty user, which would leave the real identity in force.
            let value = HeaderValue::from_bytes(text.as_bytes())
                .ok()
                .filter(|_| !text.is_empty() && text.trim() == text);
            let value = value
                .ok_or_else(|| invalid(format!("{text:?} is empty, padded or holds a control character")))?;
            let name = HeaderName::try_from(name).map_err(|error| invalid(error.to_string()))?;
            headers.try_append(name, value).map_err(|error| invalid(error.to_string()))?;
        }
        Ok(headers)
    }
}

/// Header names are case-insensitive, so everything but lower-case letters and digits is percent-encoded.
fn extra_header(key: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    format!("impersonate-extra-{}", key.bytes().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_would_not_arrive_as_written_is_refused() {
        for user in ["", " admin", "a\r\nImpersonate-Group: system:masters"] {
            assert!(Impersonation::user(user).headers().is_err(), "{user:?}");
        }
    }

    #[test]
    fn extra_keys_are_escaped() {
        assert_eq!(extra_header("a.io/B"), "impersonate-extra-a%2eio%2f%42");
    }
}
