//! Cuts a list or a watch into objects as its bytes arrive, so that neither is ever held whole.

/// The API server accepts 3 MiB, and etcd stores half of that.
pub(super) const LARGEST_OBJECT: usize = 64 << 20;

pub(super) struct Framer {
    /// In a list the objects are the items of the top-level array. In a watch they stand alone.
    list: bool,
    buffer: Vec<u8>,
    scanned: usize,
    /// Where the unfinished object starts.
    start: Option<usize>,
    depth: usize,
    in_string: bool,
    in_items: bool,
    /// A list's JSON with no items.
    envelope: Vec<u8>,
}

impl Framer {
    pub fn new(list: bool) -> Self {
        let (buffer, envelope) = Default::default();
        Self { list, buffer, scanned: 0, start: None, depth: 0, in_string: false, in_items: !list, envelope }
    }

    /// Takes more bytes. False if the object or envelope in progress has grown past the limit.
    #[must_use]
    pub fn feed(&mut self, chunk: &[u8]) -> bool {
        self.compact();
        self.buffer.extend_from_slice(chunk);
        self.scanned.max(self.envelope.len()) <= LARGEST_OBJECT
    }

    fn compact(&mut self) {
        let done = self.start.unwrap_or(self.scanned);
        self.buffer.drain(..done);
        self.scanned -= done;
        self.start = self.start.map(|_| 0);
    }

    /// Frees what a burst or a large object took, before a wait that may be long.
    pub fn relax(&mut self) {
        self.compact();
        if self.buffer.is_empty() {
            self.buffer.shrink_to(16 << 10);
        }
    }

    /// Finds the next whole object among the bytes fed so far; [`Framer::object`] lends it.
    pub fn advance(&mut self) -> Option<std::ops::Range<usize>> {
        let object_depth = if self.list { 2 } else { 0 };
        loop {
            let from = self.scanned;
            let outside_before = !self.in_items;
            let byte = self.scan();
            if let Some(b'{' | b'[') = byte {
                if self.in_items && self.depth == object_depth {
                    self.start = Some(self.scanned - 1);
                }
                self.in_items |= self.list && self.depth == 1 && byte == Some(b'[');
                self.depth += 1;
            } else if byte.is_some() {
                self.depth = self.depth.saturating_sub(1);
                self.in_items &= self.depth >= object_depth;
            }
            if outside_before {
                self.envelope.extend_from_slice(&self.buffer[from..self.scanned]);
            } else if !self.in_items {
                self.envelope.push(b']');
            }
            byte?;
            if let Some(start) = self.start.take_if(|_| self.depth == object_depth) {
                return Some(start..self.scanned);
            }
        }
    }

    /// Moves past the next bracket outside a string, and returns it. `None` when the bytes run out.
    fn scan(&mut self) -> Option<u8> {
        let (bytes, mut at, mut in_string) = (&self.buffer[..], self.scanned, self.in_string);
        let bracket = loop {
            if in_string {
                // Most strings are too short to repay a vector search.
                let rest = &bytes[at..];
                let near = rest.iter().take(24).position(|byte| matches!(byte, b'"' | b'\\'));
                let Some(offset) = near.or_else(|| memchr::memchr2(b'"', b'\\', rest)) else {
                    at = bytes.len();
                    break None;
                };
                at += offset;
                match bytes[at] {
                    b'"' => (at, in_string) = (at + 1, false),
                    _ if at + 1 < bytes.len() => at += 2,
                    _ => break None,
                }
                continue;
            }
            let Some(&byte) = bytes.get(at) else { break None };
            at += 1;
            match byte {
                b'"' => in_string = true,
                b'{' | b'[' | b'}' | b']' => break Some(byte),
                _ => {}
            }
        };
        (self.scanned, self.in_string) = (at, in_string);
        bracket
    }

    pub fn object(&self, range: std::ops::Range<usize>) -> &[u8] {
        &self.buffer[range]
    }

    pub fn is_between_values(&self) -> bool {
        self.depth == 0 && !self.in_string
    }

    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The objects and the envelope, which must be the same however the text is cut.
    fn frame(list: bool, text: &str) -> (Vec<String>, String, bool) {
        let results = (1..=text.len()).map(|size| {
            let (mut framer, mut objects) = (Framer::new(list), Vec::new());
            for chunk in text.as_bytes().chunks(size) {
                assert!(framer.feed(chunk));
                while let Some(range) = framer.advance() {
                    objects.push(String::from_utf8(framer.object(range).to_vec()).unwrap());
                }
            }
            (objects, String::from_utf8(framer.envelope().to_vec()).unwrap(), framer.is_between_values())
        });
        results.reduce(|a, b| if a == b { a } else { panic!("{a:?} != {b:?}") }).unwrap()
    }

    #[test]
    fn a_list_gives_its_items_and_its_envelope() {
        let item = r#"{"a":"}]\"\\","b":[{"c":"a string that is long enough for the vector search \" to be used"}]}"#;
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
    fn an_endless_object_is_refused() {
        let (mut framer, chunk) = (Framer::new(false), vec![b'a'; 1 << 20]);
        assert!(framer.feed(b"{\""));
        let accepted = (0..100).take_while(|_| framer.advance().is_none() && framer.feed(&chunk)).count();
        assert_eq!(accepted, LARGEST_OBJECT >> 20);
    }
}
