//! Reads and edits JSON as text. Reviews can be large, and a `serde_json::Value` of many small maps takes 100 times the
//! size of its text.
//!
//! Every input must be valid JSON. A field's name is given as it stands between the quotes, escapes included.

use std::{array, borrow::Cow, iter};

use serde_json::{Deserializer, Value, value::RawValue};

const MOST_LEVELS: usize = 128;
/// The most memory that [`trees`] may take.
const LARGEST_TREES: usize = 2 << 20;

pub(crate) fn is_object(json: &str) -> bool {
    json.starts_with('{')
}

/// The items of a list, or the names and values of an object, alternating.
fn parts(json: &str, opening: char) -> impl Iterator<Item = &str> {
    let mut rest = json.strip_prefix(opening).unwrap_or_default();
    iter::from_fn(move || {
        let mut values = Deserializer::from_str(rest).into_iter::<&RawValue>();
        let part = values.next()?.ok()?.get();
        rest = rest.get(values.byte_offset()..)?.trim_start().get(1..)?;
        Some(part)
    })
}

/// The items of a list. Any other value has none.
pub(crate) fn items(json: &str) -> impl Iterator<Item = &str> {
    parts(json, '[')
}

/// The names and values of an object's fields. Any other value has none.
pub(crate) fn fields(json: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut parts = parts(json, '{');
    iter::from_fn(move || Some((parts.next()?.strip_prefix('"')?.strip_suffix('"')?, parts.next()?)))
}

/// The value of a field, which is `null` if the field is absent.
pub(crate) fn get<'a>(json: &'a str, name: &str) -> &'a str {
    fields(json).find(|(found, _)| *found == name).map_or("null", |(_, value)| value)
}

/// Decodes a JSON string. Any other value gives the empty string.
pub(crate) fn text(json: &str) -> String {
    serde_json::from_str(json).unwrap_or_default()
}

pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub(crate) fn escaped(name: &str) -> String {
    let quoted = quoted(name);
    quoted[1..quoted.len() - 1].to_owned()
}

pub(crate) fn unescaped(name: &str) -> String {
    text(&format!("\"{name}\""))
}

/// Appends a field to an object.
pub(crate) fn push(object: &mut String, name: &str, value: &str) {
    object.pop();
    object.extend([separator(object), "\"", name, "\":", value, "}"]);
}

/// The comma, if one is needed before another field or item is appended to `unfinished`.
pub(crate) fn separator(unfinished: &str) -> &'static str {
    if unfinished.ends_with(['{', '[']) { "" } else { "," }
}

pub(crate) fn object<'a>(fields: impl Iterator<Item = (&'a str, impl AsRef<str>)>) -> String {
    let mut object = "{}".to_owned();
    fields.for_each(|(name, value)| push(&mut object, name, value.as_ref()));
    object
}

pub(crate) fn without(json: &str, names: &[&str]) -> String {
    object(fields(json).filter(|(name, _)| !names.contains(name)))
}

/// The fields, sorted by their canonical names. Of two with the same name, the later one wins.
pub(crate) fn sorted_fields(json: &str) -> Vec<(Cow<'_, str>, &str)> {
    let canonical =
        |name| if str::contains(name, '\\') { escaped(&unescaped(name)).into() } else { Cow::from(name) };
    let mut all: Vec<_> = fields(json).map(|(name, value)| (canonical(name), value)).collect();
    all.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.as_ptr().cmp(&a.1.as_ptr())));
    all.dedup_by(|a, b| a.0 == b.0);
    all
}

/// The value of one of the [`sorted_fields`].
pub(crate) fn lookup<'a>(sorted: &[(Cow<'_, str>, &'a str)], name: &str) -> Option<&'a str> {
    sorted.binary_search_by(|(found, _)| str::cmp(found, name)).ok().map(|at| sorted[at].1)
}

/// The canonical form, in which equal values have equal text: sorted fields, no spaces and no needless escapes.
pub(crate) fn canonical(json: &str) -> Result<String, String> {
    let mut out = String::with_capacity(json.len());
    write(&mut out, json, true, MOST_LEVELS).map(|()| out)
}

/// Like [`canonical`], without the fields that are null.
pub(crate) fn without_nulls(json: &str) -> Result<String, String> {
    let mut out = String::new();
    write(&mut out, json, false, MOST_LEVELS).map(|()| out)
}

fn write(out: &mut String, json: &str, keeps_nulls: bool, levels: usize) -> Result<(), String> {
    match json.bytes().next() {
        Some(b'{' | b'[') if levels == 0 => {
            return Err(format!("the object has over {MOST_LEVELS} levels of nesting"));
        }
        Some(b'{') => {
            out.push('{');
            for (name, value) in
                sorted_fields(json).iter().filter(|(_, value)| keeps_nulls || *value != "null")
            {
                out.extend([separator(out), "\"", name, "\":"]);
                write(out, value, keeps_nulls, levels - 1)?;
            }
            out.push('}');
        }
        Some(b'[') => {
            out.push('[');
            for item in items(json) {
                out.push_str(separator(out));
                write(out, item, keeps_nulls, levels - 1)?;
            }
            out.push(']');
        }
        Some(b'"') if !json.contains('\\') => out.push_str(json),
        _ => {
            out.push_str(&serde_json::from_str::<Value>(json).map_err(|error| error.to_string())?.to_string())
        }
    }
    Ok(())
}

/// Walks canonical objects side by side. Yields each field name that any of them has, with its value in each.
pub(crate) fn zip<const N: usize>(objects: [&str; N]) -> impl Iterator<Item = (&str, [Option<&str>; N])> {
    let mut all = objects.map(|object| fields(object).peekable());
    iter::from_fn(move || {
        let name = all.iter_mut().filter_map(|fields| Some(fields.peek()?.0)).min()?;
        Some((
            name,
            array::from_fn(|at| all[at].next_if(|(found, _)| *found == name).map(|(_, value)| value)),
        ))
    })
}

/// Merges two canonical objects recursively. Where they disagree, `over` wins.
pub(crate) fn join(under: &str, over: &str) -> String {
    if !is_object(under) || !is_object(over) {
        return over.to_owned();
    }
    object(zip([under, over]).map(|(name, values)| match values {
        [Some(under), Some(over)] => (name, Cow::from(join(under, over))),
        [under, over] => (name, over.or(under).unwrap_or_default().into()),
    }))
}

/// Parses the values into `Value` trees, unless those would take too much memory.
pub(crate) fn trees(values: [&str; 3]) -> Option<[Value; 3]> {
    // A map allocates room for eleven fields, and a list for four items.
    let cost = |byte| match byte {
        b'{' => 700,
        b',' | b'[' => 130,
        _ => 1,
    };
    let mut bytes = values.iter().flat_map(|json| json.bytes());
    bytes.try_fold(LARGEST_TREES, |left, byte| left.checked_sub(cost(byte)))?;
    let [a, b, c] = values.map(|json| serde_json::from_str(json).ok());
    Some([a?, b?, c?])
}
