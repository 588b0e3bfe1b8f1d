//! Keeps reasons and messages within what the server accepts of a `metav1.Condition`.

use std::borrow::Cow;

use crate::{Shape, Status};

const MESSAGE_LIMIT: usize = 32_768;
const REASON_LIMIT: usize = 1024;

pub(crate) fn message(text: &str) -> Cow<'_, str> {
    const MARK: &str = "...";
    if text.len() <= MESSAGE_LIMIT {
        return text.into();
    }
    format!("{}{MARK}", &text[..text.floor_char_boundary(MESSAGE_LIMIT - MARK.len())]).into()
}

/// What to store as the reason of `condition`, whose status is already set.
pub(crate) fn reason<'a>(condition: &impl Shape, text: &'a str) -> Cow<'a, str> {
    if !condition.requires_reason() || is_reason(text) {
        return text.into();
    }
    let words = camel_case(text);
    if words.is_empty() { stand_in(condition).into() } else { fit(words).into() }
}

/// The reason of a condition that needs one and was given none.
pub(crate) fn stand_in(condition: &impl Shape) -> String {
    let name = camel_case(condition.type_().rsplit('/').next().unwrap_or_default());
    fit(match Status::parse(condition.status()) {
        Some(Status::True) => name,
        Some(Status::False) => format!("Not{name}"),
        _ => format!("{name}Unknown"),
    })
}

/// The server's pattern is `^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$`.
fn is_reason(text: &str) -> bool {
    text.len() <= REASON_LIMIT
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.ends_with([',', ':'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | ',' | ':'))
}

fn camel_case(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter_map(|word| word.split_at_checked(1));
    words.map(|(initial, rest)| initial.to_ascii_uppercase() + rest).collect()
}

fn fit(mut alphanumeric: String) -> String {
    if !alphanumeric.starts_with(|c: char| c.is_ascii_alphabetic()) {
        alphanumeric.insert_str(0, "Reason");
    }
    alphanumeric.truncate(REASON_LIMIT);
    alphanumeric
}
