//! Holds an object's JSON in memory, compressed or plain. Code outside this file sees only plain JSON.
//!
//! A small cache keeps plain bytes. A large one compresses each object on its own, against a dictionary that is
//! simply a few recent objects of the kind. When objects stop resembling the dictionary a new one is made; an old
//! one lives as long as some object needs it.

use std::{
    cell::Cell,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;
use zstd::zstd_safe::{self, CCtx, CDict, DCtx, DDict};

/// A cache is compressed from about this size.
const SMALL_CACHE: usize = 256 << 10;
const DICTIONARY_SIZE: usize = 96 << 10;
/// The most that one object adds to a dictionary.
const SAMPLE_SIZE: usize = 12 << 10;
/// Once there is a dictionary, one object in this many is a sample for the next.
const SAMPLE_EVERY: u32 = 16;
const MOST_DICTIONARIES: usize = 8;
/// A dictionary is replaced when objects come out this much larger than they did at its best.
const DRIFT: f64 = 1.25;
const LEVEL: i32 = 1;
/// A larger work buffer is freed after use.
const KEPT_BUFFER: usize = 64 << 10;

/// The start of each dictionary: zstd's entropy tables (RFC 8878, section 5). Without them, about half the time for
/// each object goes to building tables of its own. They cover every byte, so they bear only on speed and size.
///
/// These are what zstd's trainer puts before the content of an 8 KiB dictionary, at level 1, for the RBAC, flow control
/// and APIService objects of a new API server. Training on each kind would save 5% more, and takes about 10 MB.
const TABLES: &[u8] = &[
    0x37, 0xa4, 0x30, 0xec, 0x01, 0x00, 0xff, 0x7f, 0x2b, 0x10, 0xc8, 0x92, 0xa4, 0x0d, 0xff, 0xff, 0xff,
    0xff, 0xff, 0xff, 0x57, 0x61, 0xfd, 0xff, 0x7f, 0x23, 0x8d, 0x20, 0x42, 0xc8, 0x47, 0x90, 0xbc, 0xdd,
    0x5c, 0xf9, 0x86, 0xce, 0xf1, 0xc6, 0x79, 0x8b, 0xec, 0xde, 0xdc, 0x92, 0x5a, 0x23, 0x8a, 0xee, 0x2e,
    0x27, 0x43, 0x01, 0x00, 0x0c, 0x08, 0x85, 0xc7, 0xa2, 0x91, 0xf3, 0xc0, 0x70, 0x02, 0x00, 0x04, 0x40,
    0x40, 0x07, 0x15, 0x25, 0x13, 0x1a, 0x1b, 0x11, 0x14, 0x11, 0x08, 0x0a, 0x0f, 0x12, 0x05, 0x04, 0x83,
    0xd2, 0x30, 0x38, 0x0c, 0x05, 0x05, 0x66, 0x20, 0x28, 0x0c, 0x06, 0x51, 0x14, 0x4b, 0x81, 0x10, 0xc7,
    0x71, 0x3c, 0x6e, 0xd0, 0x02, 0x00, 0x00, 0x04, 0x99, 0xf2, 0x28, 0x87, 0x51, 0x14, 0x02, 0xc6, 0x00,
    0x02, 0x80, 0x01, 0x00, 0x10, 0xa0, 0x02, 0x00, 0x00, 0x00, 0x00, 0x01, 0x00, 0x00, 0x00, 0x04, 0x00,
    0x00, 0x00, 0x08, 0x00, 0x00, 0x00,
];

/// One object's JSON. A writer only ever tries the lock and never waits, so reads may nest.
pub(crate) struct Body(RwLock<Form>);

struct Form {
    bytes: Box<[u8]>,
    dictionary: Option<Arc<DDict<'static>>>,
}

thread_local! {
    static UNPACKER: Cell<Option<(DCtx<'static>, Vec<u8>)>> = const { Cell::new(None) };
}

impl Body {
    pub(super) fn plain(json: &[u8]) -> Self {
        Self(Form { bytes: json.into(), dictionary: None }.into())
    }

    /// Lends the JSON to `read`. It is empty, and so undecodable, if memory ran out.
    pub fn read<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        let form = self.0.read();
        let Some(dictionary) = &form.dictionary else { return read(&form.bytes) };
        let Some((mut context, mut json)) =
            UNPACKER.take().or_else(|| Some((DCtx::try_create()?, Vec::new())))
        else {
            return read(&[]);
        };
        json.clear();
        json.reserve(zstd_safe::get_frame_content_size(&form.bytes).ok().flatten().unwrap_or(0) as usize);
        if context.decompress_using_ddict(&mut json, &form.bytes, dictionary).is_err() {
            json.clear();
        }
        let result = read(&json);
        UNPACKER.set(Some((context, recycled(json))));
        result
    }
}

fn recycled(buffer: Vec<u8>) -> Vec<u8> {
    if buffer.capacity() > KEPT_BUFFER { Vec::new() } else { buffer }
}

/// Compresses the objects of one kind, and maintains the dictionary.
#[derive(Default)]
pub(super) struct BodyCompressor {
    current: Option<Compressor>,
    dictionaries: Vec<Weak<DDict<'static>>>,
    samples: Vec<u8>,
    packed: u32,
}

struct Compressor {
    context: CCtx<'static>,
    packing: CDict<'static>,
    unpacking: Arc<DDict<'static>>,
    buffer: Vec<u8>,
    /// Bytes in and out since the samples were last full.
    window: (usize, usize),
    best_ratio: f64,
}

impl BodyCompressor {
    /// `population` is about how many objects the cache holds.
    pub fn pack(&mut self, json: &[u8], population: usize) -> Body {
        self.compress(json, population).map_or_else(|| Body::plain(json), |packed| Body(packed.into()))
    }

    /// Compresses a plain body in place. False, with no change, if somebody is reading it.
    pub fn shrink(&mut self, body: &Body, population: usize) -> bool {
        let Some(mut form) = body.0.try_write() else { return false };
        if let Some(packed) = self.compress(&form.bytes, population) {
            *form = packed;
        }
        true
    }

    fn compress(&mut self, json: &[u8], population: usize) -> Option<Form> {
        if self.current.is_none() && population.saturating_mul(json.len()) < SMALL_CACHE {
            return None;
        }
        let packed = self.current.as_mut().and_then(|compressor| compressor.compress(json));
        self.sample(json);
        packed
    }

    fn sample(&mut self, json: &[u8]) {
        self.packed = self.packed.wrapping_add(1);
        if self.current.is_some() && !self.packed.is_multiple_of(SAMPLE_EVERY) {
            return;
        }
        self.samples.extend_from_slice(&json[..json.len().min(SAMPLE_SIZE)]);
        if self.samples.len() < DICTIONARY_SIZE {
            return;
        }
        self.dictionaries.retain(|dictionary| dictionary.strong_count() > 0);
        if self.current.as_mut().is_none_or(Compressor::has_drifted)
            && self.dictionaries.len() < MOST_DICTIONARIES
            && let Some(compressor) = Compressor::new(&self.samples)
        {
            self.dictionaries.push(Arc::downgrade(&compressor.unpacking));
            self.current = Some(compressor);
        }
        self.samples.clear();
    }
}

impl Compressor {
    fn new(samples: &[u8]) -> Option<Self> {
        let dictionary = [TABLES, samples].concat();
        Some(Self {
            context: CCtx::try_create()?,
            packing: CDict::try_create(&dictionary, LEVEL)?,
            unpacking: Arc::new(DDict::try_create(&dictionary)?),
            buffer: Vec::new(),
            window: (0, 0),
            best_ratio: f64::INFINITY,
        })
    }

    fn compress(&mut self, json: &[u8]) -> Option<Form> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        buffer.reserve(zstd_safe::compress_bound(json.len()));
        self.context.compress_using_cdict(&mut buffer, json, &self.packing).ok()?;
        self.window = (self.window.0 + json.len(), self.window.1 + buffer.len());
        let form = Form { bytes: buffer.as_slice().into(), dictionary: Some(self.unpacking.clone()) };
        self.buffer = recycled(buffer);
        Some(form)
    }

    fn has_drifted(&mut self) -> bool {
        let (plain, packed) = std::mem::take(&mut self.window);
        let ratio = packed as f64 / plain.max(1) as f64;
        self.best_ratio = self.best_ratio.min(ratio);
        ratio > self.best_ratio * DRIFT
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    impl Body {
        pub fn size(&self) -> usize {
            self.0.read().bytes.len()
        }
    }

    /// Objects of one shape share nearly all of their text, and nothing with another shape.
    pub fn object(shape: u64, number: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(shape);
        let text: String = (0..2000).map(|_| random.alphanumeric()).collect();
        format!(r#"{{"number":{number},"text":"{text}"}}"#).into_bytes()
    }

    #[test]
    fn a_small_cache_is_never_compressed() {
        let mut packer = BodyCompressor::default();
        assert!((0..1000).all(|number| packer.pack(&object(0, number), 10).0.read().dictionary.is_none()));
    }

    #[test]
    fn bytes_that_the_tables_take_to_be_rare_stay_whole() {
        let mut packer = BodyCompressor::default();
        let mut random = fastrand::Rng::with_seed(1);
        let sizes = (0..400).map(|number| number * number % 3001).chain([0, 1, 200_000]);
        for (number, size) in sizes.enumerate() {
            let mut bytes = object(0, number);
            bytes.extend(std::iter::repeat_with(|| random.u8(..)).take(size));
            let body = packer.pack(&bytes, 1000);
            assert!(body.read(|read| read == bytes), "{number}");
            assert!(!(100..400).contains(&number) || body.size() < size + 200, "{number}");
        }
    }

    #[test]
    fn bodies_stay_whole_and_small_when_the_shape_changes() {
        let mut packer = BodyCompressor::default();
        let objects: Vec<_> = (0..6000).map(|number| object(number as u64 / 3000, number)).collect();
        let bodies: Vec<_> = objects.iter().enumerate().map(|(held, json)| packer.pack(json, held)).collect();
        assert!(bodies.iter().zip(&objects).all(|(body, json)| body.read(|read| read == json)));
        assert!(bodies[2999].size() < 100 && bodies[5999].size() < 100);
    }
}
