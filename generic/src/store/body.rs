//! How an object's JSON is kept. Nothing outside this file knows.
//!
//! A small cache keeps plain bytes. A large one compresses each object on its own, against a dictionary that is
//! simply a few recent objects of the kind. When objects stop resembling the dictionary a new one is made; an old
//! one lives as long as some object needs it.

use std::{
    cell::Cell,
    sync::{Arc, Weak},
};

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

pub(crate) struct Body {
    bytes: Box<[u8]>,
    dictionary: Option<Arc<DDict<'static>>>,
}

thread_local! {
    static UNPACKER: Cell<Option<(DCtx<'static>, Vec<u8>)>> = const { Cell::new(None) };
}

impl Body {
    /// Lends the JSON to `read`. It is empty, and so undecodable, if memory ran out.
    pub fn read<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        let Some(dictionary) = &self.dictionary else { return read(&self.bytes) };
        let Some((mut context, mut json)) =
            UNPACKER.take().or_else(|| Some((DCtx::try_create()?, Vec::new())))
        else {
            return read(&[]);
        };
        json.clear();
        json.reserve(zstd_safe::get_frame_content_size(&self.bytes).ok().flatten().unwrap_or(0) as usize);
        if context.decompress_using_ddict(&mut json, &self.bytes, dictionary).is_err() {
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

/// Makes the bodies of one kind.
#[derive(Default)]
pub(super) struct Packer {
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

impl Packer {
    /// `population` is about how many objects the cache holds.
    pub fn pack(&mut self, json: &[u8], population: usize) -> Body {
        let plain = || Body { bytes: json.into(), dictionary: None };
        if self.current.is_none() && population.saturating_mul(json.len()) < SMALL_CACHE {
            return plain();
        }
        let body =
            self.current.as_mut().and_then(|compressor| compressor.compress(json)).unwrap_or_else(plain);
        self.sample(json);
        body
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
        Some(Self {
            context: CCtx::try_create()?,
            packing: CDict::try_create(samples, LEVEL)?,
            unpacking: Arc::new(DDict::try_create(samples)?),
            buffer: Vec::new(),
            window: (0, 0),
            best_ratio: f64::INFINITY,
        })
    }

    fn compress(&mut self, json: &[u8]) -> Option<Body> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        buffer.reserve(zstd_safe::compress_bound(json.len()));
        self.context.compress_using_cdict(&mut buffer, json, &self.packing).ok()?;
        self.window = (self.window.0 + json.len(), self.window.1 + buffer.len());
        let body = Body { bytes: buffer.as_slice().into(), dictionary: Some(self.unpacking.clone()) };
        self.buffer = recycled(buffer);
        Some(body)
    }

    fn has_drifted(&mut self) -> bool {
        let (plain, packed) = std::mem::take(&mut self.window);
        let ratio = packed as f64 / plain.max(1) as f64;
        self.best_ratio = self.best_ratio.min(ratio);
        ratio > self.best_ratio * DRIFT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Objects of one shape share nearly all of their text, and nothing with another shape.
    fn object(shape: u64, number: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(shape);
        let text: String = (0..2000).map(|_| random.alphanumeric()).collect();
        format!(r#"{{"number":{number},"text":"{text}"}}"#).into_bytes()
    }

    #[test]
    fn a_small_cache_is_never_compressed() {
        let mut packer = Packer::default();
        assert!((0..1000).all(|number| packer.pack(&object(0, number), 10).dictionary.is_none()));
    }

    #[test]
    fn bodies_stay_whole_and_small_when_the_shape_changes() {
        let mut packer = Packer::default();
        let objects: Vec<_> = (0..6000).map(|number| object(number as u64 / 3000, number)).collect();
        let bodies: Vec<_> = objects.iter().enumerate().map(|(held, json)| packer.pack(json, held)).collect();
        assert!(bodies.iter().zip(&objects).all(|(body, json)| body.read(|read| read == json)));
        assert!(bodies[2999].bytes.len() < 100 && bodies[5999].bytes.len() < 100);
    }
}
