//! Builds object names as Go's wrangler does, so that an operator ported from Go finds its existing objects.
//!
//! Lengths are in bytes. A cut that would split a character is made before it.

use md5::{Digest, Md5};
use sha2::Sha256;

/// Joins `parts` with `-`. A result of over 63 bytes is cut to 63, and ends in a digest of the whole.
///
/// ```
/// assert_eq!(remuda_apply::name::safe_concat_name(["shop", "config"]), "shop-config");
/// ```
#[doc(alias = "SafeConcatName")]
pub fn safe_concat_name(parts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let parts: Vec<_> = parts.into_iter().collect();
    let whole = parts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join("-");
    if whole.len() <= 63 {
        return whole;
    }
    let digest = hex::encode(Sha256::digest(&whole));
    let kept = if matches!(whole.as_bytes()[56], b'a'..=b'z' | b'0'..=b'9') { 57 } else { 56 };
    format!("{}-{}", prefix(&whole, kept), &digest[..62 - kept])
}

/// The first `length` hexadecimal digits of the MD5 of `text`. There are 32.
pub fn hex(text: &str, length: usize) -> String {
    prefix(&hex::encode(Md5::digest(text)), length).to_owned()
}

/// Leaves `text` alone if it is shorter than `length`. Otherwise cuts it to `length`, ending in a digest.
pub fn limit(text: &str, length: usize) -> String {
    match length.checked_sub(6) {
        _ if text.len() < length => text.to_owned(),
        Some(kept) => format!("{}-{}", prefix(text, kept), hex(text, 5)),
        None => hex(text, length),
    }
}

/// Go's guess at a plural, oddities included: `Leaf` gives `Leafves`. Apply itself asks the server.
#[doc(alias = "GuessPluralName")]
pub fn guess_plural_name(name: &str) -> String {
    let ends_in = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
    if name.is_empty() || name.eq_ignore_ascii_case("endpoints") {
        return name.to_owned();
    }
    match name.strip_suffix('y') {
        _ if ends_in(&["s", "ch", "x", "sh"]) => format!("{name}es"),
        _ if ends_in(&["f", "fe"]) => format!("{name}ves"),
        Some(stem) if stem.len() > 1 && !stem.ends_with(['a', 'e', 'i', 'o', 'u', '[', ']']) => {
            format!("{stem}ies")
        }
        _ => format!("{name}s"),
    }
}

fn prefix(text: &str, length: usize) -> &str {
    &text[..text.floor_char_boundary(length)]
}
