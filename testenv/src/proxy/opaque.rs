//! Makes resource versions opaque for the fault proxy's clients, to show that they neither parse nor compare them.
//! `120` becomes `v-acb`: its digits are reversed and spelt as letters.
//!
//! Bodies are edited as text, because clients depend on the order of the server's fields.

use bytes::Bytes;
use regex::bytes::{Captures, regex};

/// Makes the versions in a response opaque.
pub(super) fn hide(body: &[u8]) -> Bytes {
    let numeric = regex!(r#"(?-u)("resourceVersion"\s*:\s*")([1-9][0-9]*)""#);
    let hidden = numeric.replace_all(body, |found: &Captures<'_>| {
        let letters: Vec<_> = found[2].iter().rev().map(|digit| digit - b'0' + b'a').collect();
        [&found[1], b"v-", &letters, b"\""].concat()
    });
    hidden.into_owned().into()
}

/// Restores the versions in a request's URL or body: in a field, a JSON patch or a query parameter.
pub(super) fn reveal(text: &[u8]) -> Bytes {
    let disguised = regex!(
        r#"(?-u)("resourceVersion"\s*:\s*"|/resourceVersion"\s*,\s*"value"\s*:\s*"|[?&]resourceVersion=)v-([a-j]+)\b"#
    );
    let revealed = disguised.replace_all(text, |found: &Captures<'_>| {
        let digits: Vec<_> = found[2].iter().rev().map(|letter| letter - b'a' + b'0').collect();
        [&found[1], &digits].concat()
    });
    revealed.into_owned().into()
}
