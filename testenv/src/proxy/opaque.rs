//! Makes resource versions opaque for the fault proxy's clients, to show that they neither parse nor compare them.
//! `120` becomes `v-acb`: its digits are reversed and spelt as letters.
//!
//! Bodies are edited as text, because clients depend on the order of the server's fields.

use bytes::Bytes;
use regex::bytes::{Captures, Regex};

pub(super) struct OpaqueVersions {
    numeric: Regex,
    disguised: Regex,
}

impl OpaqueVersions {
    pub(super) fn new() -> Result<Self, regex::Error> {
        const FIELD: &str = r#""resourceVersion"\s*:\s*""#;
        const JSON_PATCH: &str = r#"/resourceVersion"\s*,\s*"value"\s*:\s*""#;
        const PARAMETER: &str = "[?&]resourceVersion=";
        Ok(Self {
            numeric: Regex::new(&format!(r#"(?-u)({FIELD})([1-9][0-9]*)""#))?,
            disguised: Regex::new(&format!(r"(?-u)({FIELD}|{JSON_PATCH}|{PARAMETER})v-([a-j]+)\b"))?,
        })
    }

    /// Makes the versions in a response opaque.
    pub(super) fn hide(&self, body: &[u8]) -> Bytes {
        let hidden = self.numeric.replace_all(body, |found: &Captures<'_>| {
            let letters: Vec<_> = found[2].iter().rev().map(|digit| digit - b'0' + b'a').collect();
            [&found[1], b"v-", &letters, b"\""].concat()
        });
        hidden.into_owned().into()
    }

    /// Restores the versions in a request's URL or body.
    pub(super) fn reveal(&self, text: &[u8]) -> Bytes {
        let revealed = self.disguised.replace_all(text, |found: &Captures<'_>| {
            let digits: Vec<_> = found[2].iter().rev().map(|letter| letter - b'a' + b'0').collect();
            [&found[1], &digits].concat()
        });
        revealed.into_owned().into()
    }
}
