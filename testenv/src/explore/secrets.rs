//! Remembers the values of all Secrets that an exploration has seen, and removes them from its messages. Words that may
//! be digests of those values are removed too.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use serde_json::Value;

use crate::admin::{items, text};

/// A shorter value is hidden only where it is a whole word, because it occurs inside many other words.
const SHORTEST_PART: usize = 6;

#[derive(Default)]
pub(super) struct Secrets(Mutex<BTreeSet<String>>);

impl Secrets {
    /// Remembers the values in the JSON of a Secret, of a list of Secrets, or of a Secret's watch event.
    pub fn note(&self, json: &[u8]) {
        let json = serde_json::from_slice::<Value>(json).unwrap_or_default();
        items(&json["items"]).chain([&json, &json["object"]]).for_each(|secret| self.note_object(secret));
    }

    pub fn note_object(&self, secret: &Value) {
        let values =
            |field: &str| secret[field].as_object().into_iter().flatten().map(|(_, value)| text(value));
        let decoded = values("data").filter_map(|value| STANDARD.decode(value).ok());
        let mut known = self.0.lock();
        for value in decoded.chain(values("stringData").map(|value| value.as_bytes().to_vec())) {
            let plain = String::from_utf8_lossy(&value).trim().to_owned();
            let forms =
                [plain.escape_debug().to_string(), plain, STANDARD.encode(&value), hex::encode(&value)];
            known.extend(forms.into_iter().filter(|form| !form.is_empty()));
        }
    }

    pub fn exist(&self) -> bool {
        !self.0.lock().is_empty()
    }

    pub fn are_in(&self, text: &str) -> bool {
        self.0.lock().iter().any(|value| find(text, value).next().is_some())
    }

    /// Redacts a message. Values under 4 bytes stay, because a value such as `1` occurs in any message by chance.
    pub fn redact(&self, text: &str) -> String {
        self.hide(text, 4)
    }

    /// Redacts the name of a point. Values under 9 bytes stay, because a value such as a user name often names an
    /// object too.
    pub fn redact_name(&self, text: &str) -> String {
        self.hide(text, 9)
    }

    fn hide(&self, text: &str, shortest: usize) -> String {
        let known = self.0.lock();
        let mut hidden = vec![false; text.len()];
        for value in known.iter().filter(|value| value.len() >= shortest) {
            find(text, value).for_each(|at| hidden[at..at + value.len()].fill(true));
        }
        let mut at = 0;
        for word in text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()) {
            if !known.is_empty() && is_like_a_digest(word) {
                hidden[at..at + word.len()].fill(true);
            }
            at += word.len() + 1;
        }
        let mut shown = String::new();
        for (at, letter) in text.char_indices() {
            if !hidden[at] {
                shown.push(letter);
            } else if at == 0 || !hidden[at - 1] {
                shown.push_str("<hidden>");
            }
        }
        shown
    }
}

fn find<'a>(text: &'a str, value: &'a str) -> impl Iterator<Item = usize> + 'a {
    let places = text.match_indices(value).map(|(at, _)| at);
    places.filter(move |at| {
        let is_part = text[..*at].ends_with(char::is_alphanumeric)
            || text[at + value.len()..].starts_with(char::is_alphanumeric);
        value.len() >= SHORTEST_PART || !is_part
    })
}

/// Whether a word could be a digest: a long enough run of hexadecimal digits, or of letters mixed with digits.
pub(super) fn is_like_a_digest(word: &[u8]) -> bool {
    let has_digit = word.iter().any(u8::is_ascii_digit);
    let is_hex = word.iter().all(u8::is_ascii_hexdigit);
    (is_hex && word.len() >= 8) || (has_digit && word.len() >= 10) || (is_hex && has_digit && word.len() >= 6)
}
