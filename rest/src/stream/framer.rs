//! Cuts a list or a watch into objects as its bytes arrive, so that neither is ever held whole.

use std::ops::Range;

use super::brackets::{BLOCK, Brackets};

/// The API server accepts 3 MiB, and etcd stores half of that.
pub(super) const LARGEST_OBJECT: usize = 64 << 20;

/// Nearly all of an object is in these fields, and nothing that is read from it as it arrives.
const BULK: [&[u8]; 5] =
    [b"\"spec\":", b"\"status\":", b"\"data\":", b"\"managedFields\":", b"\"annotations\":"];

#[derive(Default)]
pub(super) struct Framer {
    /// In a list the objects are the items of the top-level array. In a watch they stand alone.
    list: bool,
    buffer: Vec<u8>,
    brackets: Brackets,
    /// How much of the buffer has been searched for brackets.
    searched: usize,
    /// Where the last block starts, and its brackets that are yet to be taken.
    block: (usize, u64),
    depth: usize,
    in_items: bool,
    /// A list's JSON with no items.
    envelope: Vec<u8>,
    /// The first byte that the envelope or the object in progress has yet to take.
    start: usize,
    in_object: bool,
    /// The inside of each bulky field, counted from the object's start.
    bulk: Vec<Range<usize>>,
    /// The depth at which the bulky field in progress ends.
    bulk_depth: Option<usize>,
    /// The last field of the object that has brackets, counted from its start.
    inner: Range<usize>,
    outline: Vec<u8>,
}

/// One object.
pub struct Frame<'a> {
    pub json: &'a [u8],
    /// The same with its bulky fields emptied, which is far quicker to parse.
    pub outline: &'a [u8],
    /// For a watch event, the object in it.
    pub inner: &'a [u8],
}

impl Framer {
    pub fn new(list: bool) -> Self {
        Self { list, in_items: !list, ..Self::default() }
    }

    /// Takes more bytes, once [`Framer::advance`] has run out. False if the object or envelope in progress has grown
    /// past the limit.
    #[must_use]
    pub fn feed(&mut self, chunk: &[u8]) -> bool {
        self.compact();
        self.buffer.extend_from_slice(chunk);
        self.searched.max(self.envelope.len()) <= LARGEST_OBJECT
    }

    fn compact(&mut self) {
        if !self.in_object {
            self.pass(self.searched);
        }
        self.buffer.drain(..self.start);
        self.searched -= std::mem::take(&mut self.start);
    }

    /// Moves on to `end`, past bytes that are in no object.
    fn pass(&mut self, end: usize) {
        if !self.in_items {
            self.envelope.extend_from_slice(&self.buffer[self.start..end]);
        }
        self.start = end;
    }

    /// Frees what a burst or a large object took, before a wait that may be long.
    pub fn relax(&mut self) {
        self.compact();
        if self.buffer.is_empty() {
            self.buffer.shrink_to(16 << 10);
        }
    }

    /// Finds the next whole object among the bytes fed so far; [`Framer::frame`] lends it.
    pub fn advance(&mut self) -> Option<Range<usize>> {
        let object_depth = if self.list { 2 } else { 0 };
        loop {
            let at = self.next_bracket()?;
            // Of the four brackets, the opening ones have this bit.
            let opens = self.buffer[at] & 2 != 0;
            self.depth = (self.depth + 2 * usize::from(opens)).saturating_sub(1);
            if self.bulk_depth.is_some_and(|end| self.depth > end) {
                continue;
            }
            if self.in_object {
                self.note_field(at - self.start, opens, object_depth);
                if self.depth == object_depth {
                    self.in_object = false;
                    return Some(std::mem::replace(&mut self.start, at + 1)..at + 1);
                }
            } else if opens && self.in_items {
                self.pass(at);
                (self.in_object, self.inner) = (true, 0..0);
                self.bulk.clear();
            } else if self.list && (self.in_items || self.depth == 2 && self.buffer[at] == b'[') {
                self.pass(at + usize::from(opens));
                self.in_items = opens;
            }
        }
    }

    /// Takes a bracket inside an object, `at` bytes from its start.
    fn note_field(&mut self, at: usize, opens: bool, object_depth: usize) {
        if opens {
            if self.depth == object_depth + 2 {
                self.inner = at..at;
            }
            if BULK.iter().any(|field| self.buffer[..self.start + at].ends_with(field)) {
                self.bulk.push(at + 1..at + 1);
                self.bulk_depth = Some(self.depth - 1);
            }
            return;
        }
        if self.depth == object_depth + 1 {
            self.inner.end = at + 1;
        }
        if let Some((_, inside)) = self.bulk_depth.take().zip(self.bulk.last_mut()) {
            inside.end = at;
        }
    }

    fn next_bracket(&mut self) -> Option<usize> {
        while self.block.1 == 0 {
            let rest = &self.buffer[self.searched..];
            let bytes = Some(&rest[..rest.len().min(BLOCK)]).filter(|bytes| !bytes.is_empty())?;
            self.block = (self.searched, self.brackets.find(bytes));
            self.searched += bytes.len();
        }
        let (start, found) = self.block;
        self.block.1 &= found - 1;
        Some(start + found.trailing_zeros() as usize)
    }

    pub fn frame(&mut self, range: Range<usize>) -> Frame<'_> {
        let json = &self.buffer[range];
        let mut kept = 0;
        self.outline.clear();
        for inside in &self.bulk {
            self.outline.extend_from_slice(&json[kept..inside.start]);
            kept = inside.end;
        }
        self.outline.extend_from_slice(&json[kept..]);
        Frame { json, outline: &self.outline, inner: &json[self.inner.clone()] }
    }

    pub fn is_between_values(&self) -> bool {
        self.depth == 0 && !self.brackets.in_string
    }

    pub fn envelope(&mut self) -> &[u8] {
        self.compact();
        &self.envelope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The objects and the envelope, which must be the same however the text is cut.
    fn frame(list: bool, text: &str) -> (Vec<String>, String, bool) {
        let results = (1..=text.len()).map(|size| {
            let mut framer = Framer::new(list);
            let mut objects = Vec::new();
            for chunk in text.as_bytes().chunks(size) {
                assert!(framer.feed(chunk));
                while let Some(range) = framer.advance() {
                    objects.push(String::from_utf8(framer.frame(range).json.to_vec()).unwrap());
                }
            }
            (objects, String::from_utf8(framer.envelope().to_vec()).unwrap(), framer.is_between_values())
        });
        results.reduce(|a, b| if a == b { a } else { panic!("{a:?} != {b:?}") }).unwrap()
    }

    #[test]
    fn a_list_gives_its_items_and_its_envelope() {
        let item = r#"{"a":"}]\"\\","b":[{"c":"a string that is long enough to go on in the next block \" of the search"}]}"#;
        let text = format!(r#"{{"kind":"[","items":[{item}, {{}}],"metadata":{{"x":{{"y":[{{}}]}}}}}}"#);
        let envelope = r#"{"kind":"[","items":[],"metadata":{"x":{"y":[{}]}}}"#;
        assert_eq!(frame(true, &text), (vec![item.into(), "{}".into()], envelope.into(), true));
    }

    #[test]
    fn a_watch_gives_whole_events_and_shows_a_cut() {
        assert_eq!(
            frame(false, "{\"a\":[1]}\n{}\n{\"b\":"),
            (vec![r#"{"a":[1]}"#.into(), "{}".into()], String::new(), false)
        );
    }

    #[test]
    fn an_outline_lacks_the_bulk_and_an_event_shows_its_object() {
        let object = r#"{"metadata":{"labels":{"spec":"a"},"managedFields":[{"spec":{}}],"uid":"u"},"spec":{"a":[{}]}}"#;
        let mut framer = Framer::new(false);
        assert!(framer.feed(format!(r#" {{"object":{object},"type":"ADDED"}}"#).as_bytes()));
        let range = framer.advance().unwrap();
        let frame = framer.frame(range);
        let outline = r#"{"object":{"metadata":{"labels":{"spec":"a"},"managedFields":[],"uid":"u"},"spec":{}},"type":"ADDED"}"#;
        assert_eq!((frame.inner, frame.outline), (object.as_bytes(), outline.as_bytes()));
    }

    #[test]
    fn an_endless_object_is_refused() {
        let (mut framer, chunk) = (Framer::new(false), vec![b'a'; 1 << 20]);
        assert!(framer.feed(b"{\""));
        let accepted = (0..100).take_while(|_| framer.advance().is_none() && framer.feed(&chunk)).count();
        assert_eq!(accepted, LARGEST_OBJECT >> 20);
    }
}
