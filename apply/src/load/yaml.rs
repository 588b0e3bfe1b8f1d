//! Turns YAML into the JSON that kubectl would make of it.
//!
//! serde-saphyr parses, follows aliases, enforces the limits and types the scalars. This file adds the rules of kubectl
//! that the library has no option for: how keys become strings, the order of merges, and a few spellings.

use std::{fmt, thread};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::{
    DuplicateKeyPolicy, Error, MergeKeyPolicy, MessageFormatter, NonFiniteFloatPolicy, Spanned,
    UserMessageFormatter,
};

use super::{Document, LARGEST_INPUT, LoadError};

const DEEPEST_NESTING: usize = 64;
const MOST_NODES: usize = 20_000_000;
const MOST_REPEATED_NODES: usize = 200_000;
const MOST_DOCUMENTS: usize = 1_000_000;
/// The number of characters between two entries of [`YamlText::offsets`].
const STRIDE: usize = 32;
/// The parser's stack size. It recurses, and a debug build needs more than the default for the deepest nesting.
const STACK: usize = 32 << 20;
/// Characters that kubectl treats as line breaks, and the library as text.
const OLD_LINE_BREAKS: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];
const NO_BREAK_SPACE: char = '\u{a0}';

/// Parses the documents that are not empty, and stops at the first error.
pub(super) fn documents(text: &str) -> Vec<Result<Document, LoadError>> {
    thread::scope(|scope| {
        let failed = |problem: String| vec![Err(LoadError::new(1, problem))];
        match thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || parse(text)) {
            Ok(parser) => parser.join().unwrap_or_else(|_| failed("the YAML parser panicked".to_owned())),
            Err(error) => failed(format!("cannot start a thread for the YAML parser: {error}")),
        }
    })
}

fn parse(text: &str) -> Vec<Result<Document, LoadError>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        legacy_octal_numbers: true,
        reject_unsupported_tags: true,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_REPEATED_NODES },
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST_NESTING,
            max_documents: MOST_DOCUMENTS,
            max_nodes: MOST_NODES,
            max_events: 2 * MOST_NODES,
            max_total_scalar_bytes: LARGEST_INPUT,
            enforce_alias_anchor_ratio: false,
        },
    };
    let offsets = text.char_indices().step_by(STRIDE).map(|(offset, _)| offset).collect();
    let source = YamlText { text, offsets };
    let mut documents = Vec::new();
    let mut line = 1;
    for node in serde_saphyr::read_with_options::<_, Spanned<Node>>(&mut text.as_bytes(), options) {
        let document = node.map_err(|error| source.syntax_error(&error, line)).and_then(|node| {
            line = node.referenced.line();
            Ok(Document { line, value: source.value(node)? })
        });
        documents.push(document);
        if documents.last().is_some_and(Result::is_err) {
            break;
        }
    }
    if let Some((line, _)) = (1..).zip(text.lines()).find(|(_, text)| text.contains(OLD_LINE_BREAKS)) {
        // The error replaces the document that contains the line.
        documents
            .retain(|document| document.as_ref().map_or_else(|error| error.line, |read| read.line) <= line);
        documents.pop();
        let problem =
            r"kubectl takes U+0085, U+2028 and U+2029 for line breaks; write \N, \L or \P in double quotes";
        documents.push(Err(LoadError::new(line, problem)));
    }
    documents
}

enum Node {
    Scalar(Value),
    /// Unlike a JSON number, it may be infinite.
    Float(f64),
    Sequence(Vec<Spanned<Node>>),
    Mapping(Vec<(Spanned<Node>, Spanned<Node>)>),
}

struct YamlText<'a> {
    text: &'a str,
    /// The byte offset of every [`STRIDE`]th character, since the library's positions count characters.
    offsets: Vec<usize>,
}

impl<'a> YamlText<'a> {
    /// A scalar as it is written, with its quotes.
    fn spelling(&self, node: &Spanned<Node>) -> &'a str {
        let offset = |character: u64| {
            let character = usize::try_from(character).ok()?;
            let near = *self.offsets.get(character / STRIDE)?;
            Some(near + self.text[near..].char_indices().nth(character % STRIDE)?.0)
        };
        let span = node.defined.span();
        let start = offset(span.offset()).unwrap_or(self.text.len());
        let end = offset(span.offset() + span.len()).unwrap_or(self.text.len());
        &self.text[start..end]
    }

    fn value(&self, node: Spanned<Node>) -> Result<Value, LoadError> {
        let line = node.defined.line();
        let spelling = self.spelling(&node);
        // No block scalar starts a line, and a plain one that does may run on into the next.
        let starts_line = node.defined.column() == 1;
        match node.value {
            Node::Sequence(items) => items.into_iter().map(|item| self.value(item)).collect(),
            Node::Mapping(entries) => self.mapping(entries).map(Value::Object),
            Node::Float(number) if number.is_finite() => Ok(number.into()),
            // The number overflows, as a commit hash such as 12e45678 may. kubectl then keeps it as a string.
            Node::Float(_) if spelling.contains(|c: char| c.is_ascii_digit()) => Ok(spelling.into()),
            Node::Float(_) => {
                Err(LoadError::new(line, "JSON has no infinity and no NaN; put the text in quotes"))
            }
            Node::Scalar(Value::Bool(_) | Value::Null) if has_mixed_case(spelling) => Ok(spelling.into()),
            Node::Scalar(Value::String(text)) if text == spelling || starts_line => {
                ambiguity(spelling).map_or(Ok(text.into()), |problem| Err(LoadError::new(line, problem)))
            }
            Node::Scalar(scalar) => Ok(scalar),
        }
    }

    /// Entries take effect in order, so a merge overrides the keys above it, and not those below.
    fn mapping(&self, entries: Vec<(Spanned<Node>, Spanned<Node>)>) -> Result<Map<String, Value>, LoadError> {
        let mut mapping = Map::new();
        let mut written = foldhash::HashSet::default();
        for (key, value) in entries {
            let line = key.referenced.line();
            let error = |problem| LoadError::new(line, problem);
            if self.spelling(&key) == "<<" {
                let sources = match self.value(value)? {
                    Value::Array(sources) => sources,
                    source => vec![source],
                };
                // Within one merge, the first source wins.
                for source in sources.into_iter().rev() {
                    let Value::Object(source) = source else {
                        return Err(error("<< takes a mapping or a list of mappings"));
                    };
                    mapping.extend(source);
                }
                continue;
            }
            let key = json_key(self.value(key)?)
                .ok_or_else(|| error("this key is not a string; put it in quotes"))?;
            if !written.insert(key.clone()) {
                return Err(error("duplicate key; remove one of the two, or add a missing ---"));
            }
            mapping.insert(key, self.value(value)?);
        }
        Ok(mapping)
    }

    fn syntax_error(&self, error: &Error, fallback_line: u64) -> LoadError {
        let line = error.location().map_or(fallback_line, |at| at.line());
        let problem = match error {
            // The library would quote the tag, which may be a password that starts with "!".
            Error::UnsupportedTag { .. } => "unknown tag; put text that starts with ! in quotes".into(),
            _ => UserMessageFormatter.format_message(error),
        };
        // The parser reports a no-break space only on the next line, and an editor shows it as a normal space.
        let mut near = (1..=line).zip(self.text.lines()).skip_while(|(number, _)| number + 1 < line);
        let found = near.find(|(_, text)| text.contains(NO_BREAK_SPACE));
        let hint = found.map(|(number, _)| format!("; line {number} has a no-break space"));
        LoadError::new(line, format!("{problem}{}", hint.unwrap_or_default()))
    }
}

/// kubectl knows `yes`, `Yes` and `YES`, and takes `yEs` for a string.
fn has_mixed_case(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphabetic())
        && word.bytes().skip(1).any(|byte| byte.is_ascii_uppercase())
        && word.bytes().any(|byte| byte.is_ascii_lowercase())
}

/// Why an unquoted string is refused, if kubectl or the author would take it for something else.
fn ambiguity(plain: &str) -> Option<&'static str> {
    if plain.split_once(NO_BREAK_SPACE).is_some_and(|(word, _)| word.ends_with(':') && !word.contains(' ')) {
        return Some("a no-break space follows the colon; write a plain space, or put the text in quotes");
    }
    if !plain.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '+' | '-' | '.')) {
        return None;
    }
    // kubectl ignores every underscore in a number, and the case of its prefix.
    let bare = plain.replace('_', "");
    let unsigned = bare.strip_prefix(['+', '-']).unwrap_or(&bare).to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().any(|(prefix, radix)| {
        unsigned.strip_prefix(prefix).is_some_and(|digits| u64::from_str_radix(digits, radix).is_ok())
    });
    let is_number = prefixed || bare.parse().is_ok_and(f64::is_finite);
    let is_unusual = plain.contains(['_', 'X', 'O', 'B']);
    (is_number && is_unusual)
        .then_some("kubectl reads this as a number; write it plainly, or put it in quotes")
}

/// kubectl prints the key's value, not its spelling: `on` gives "true", and `1.10` gives "1.1".
fn json_key(key: Value) -> Option<String> {
    match key {
        Value::String(text) => Some(text),
        Value::Bool(flag) => Some(flag.to_string()),
        Value::Number(number) if number.is_i64() => Some(number.to_string()),
        Value::Number(number) => {
            // Outside this range kubectl prints an exponent in Go's own format, so such a key is refused.
            let single = number.as_f64()? as f32;
            (single == 0.0 || (1e-4..1e6).contains(&single.abs())).then(|| single.to_string())
        }
        _ => None,
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Node, E> {
        Ok(Node::Scalar(flag.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node, E> {
        Ok(Node::Scalar(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node, E> {
        Ok(Node::Scalar(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        Ok(Node::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Scalar(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::Sequence)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Mapping)
    }
}
