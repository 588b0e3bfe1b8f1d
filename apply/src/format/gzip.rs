//! Gzip, in which Go's wrangler stores a record (RFC 1951 and 1952).
//!
//! flate2 clears about 300 KB of tables for each text, which is far more work than compressing a small child.
//! So a short text is written here, as one block with the fixed codes.

use std::{cell::RefCell, io::Read};

use flate2::{Compress, Compression, Crc, FlushCompress, Status, bufread::GzDecoder};

/// Above this, codes that are fitted to the text save enough to be worth their time.
const LONGEST_SHORT: usize = 1024;
const SHORTEST_MATCH: usize = 4;
/// One below deflate's own limit, which has a code of its own.
const LONGEST_MATCH: usize = 257;
/// The magic number, the method deflate, no flags, no time, no extra flags, and an unknown system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const END_OF_BLOCK: usize = 256;

pub(super) fn pack(text: &[u8]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(text.len().min(LONGEST_SHORT));
    packed.extend(HEADER);
    match text.len() {
        ..=LONGEST_SHORT => deflate_short(text, &mut packed),
        _ => deflate_long(text, &mut packed),
    }
    packed.extend(trailer(text));
    packed
}

/// `None` if it is broken, or holds more than `most` bytes.
pub(super) fn unpack(packed: &[u8], most: usize) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(4 * packed.len());
    GzDecoder::new(packed).take(most as u64 + 1).read_to_end(&mut text).ok()?;
    (text.len() <= most).then_some(text)
}

/// The checksum and the length, with which the packed text ends.
pub(super) fn trailer(text: &[u8]) -> [u8; 8] {
    let mut crc = Crc::new();
    crc.update(text);
    (u64::from(crc.amount()) << 32 | u64::from(crc.sum())).to_le_bytes()
}

/// flate2's gzip encoder cannot be used twice, and making one costs more than a usual record does.
fn deflate_long(text: &[u8], packed: &mut Vec<u8>) {
    thread_local! {
        static DEFLATE: RefCell<Compress> = RefCell::new(Compress::new(Compression::default(), false));
    }
    DEFLATE.with_borrow_mut(|deflate| {
        deflate.reset();
        loop {
            packed.reserve(text.len() / 2 + 256);
            let rest = &text[deflate.total_in() as usize..];
            if !matches!(deflate.compress_vec(rest, packed, FlushCompress::Finish), Ok(Status::Ok)) {
                break;
            }
        }
    });
}

fn deflate_short(text: &[u8], packed: &mut Vec<u8>) {
    // For each hash of four bytes, where they were last seen.
    let mut seen = [0_u16; 1 << 10];
    let mut bits = Bits { packed, pending: 0, count: 0 };
    // The last block, with the fixed codes.
    bits.put(0b011, 3);
    let mut written = 0;
    for (at, byte) in text.iter().enumerate() {
        let rest = &text[at..];
        let slot = rest.first_chunk().map(|four| u32::from_le_bytes(*four).wrapping_mul(0x9e37_79b1) >> 22);
        let earlier = slot.map_or(at, |slot| std::mem::replace(&mut seen[slot as usize], at as u16).into());
        if at < written {
            continue;
        }
        let shared = text[earlier..].iter().zip(rest).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        if earlier < at && shared >= SHORTEST_MATCH {
            bits.copy(shared, at - earlier);
            written = at + shared;
        } else {
            bits.symbol(usize::from(*byte));
        }
    }
    bits.symbol(END_OF_BLOCK);
    bits.put(0, (8 - bits.count) % 8);
}

struct Bits<'a> {
    packed: &'a mut Vec<u8>,
    pending: usize,
    count: u32,
}

impl Bits<'_> {
    /// Numbers go with their lowest bit first.
    fn put(&mut self, number: usize, width: u32) {
        self.pending |= number << self.count;
        self.count += width;
        while self.count >= 8 {
            self.packed.push(self.pending as u8);
            self.pending >>= 8;
            self.count -= 8;
        }
    }

    /// Codes go with their highest bit first.
    fn code(&mut self, code: usize, width: u32) {
        self.put(code.reverse_bits() >> (usize::BITS - width), width);
    }

    /// A byte, the end, or the class of a length, in the codes of section 3.2.6.
    fn symbol(&mut self, symbol: usize) {
        match symbol {
            ..144 => self.code(0x30 + symbol, 8),
            144..256 => self.code(0x190 + symbol - 144, 9),
            256..280 => self.code(symbol - 256, 7),
            280.. => self.code(0xc0 + symbol - 280, 8),
        }
    }

    /// Repeats `length` bytes from `distance` back.
    fn copy(&mut self, length: usize, distance: usize) {
        let (class, rest, width) = classify(length - 3, 2);
        self.symbol(END_OF_BLOCK + 1 + class);
        self.put(rest, width);
        let (class, rest, width) = classify(distance - 1, 1);
        self.code(class, 5);
        self.put(rest, width);
    }
}

/// The tables of section 3.2.5: a class stands for a number's highest bit and the `kept` after it, and the rest follow.
fn classify(number: usize, kept: u32) -> (usize, usize, u32) {
    let width = (number | 1).ilog2().saturating_sub(kept);
    (((width as usize) << kept) + (number >> width), number & ((1 << width) - 1), width)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::diff::tests::seeded;

    fn comes_back(text: &[u8]) -> bool {
        unpack(&pack(text), text.len()).is_some_and(|unpacked| unpacked == text)
    }

    #[test]
    fn a_repeat_of_any_length_and_distance_is_read_by_flate2() {
        let noise: Vec<u8> =
            (0..32).flat_map(|n| crate::name::hex(&n.to_string(), 32).into_bytes()).collect();
        for distance in 0..LONGEST_SHORT {
            let repeat = |length| noise[..distance].iter().cycle().take(length).copied().collect::<Vec<_>>();
            assert!(comes_back(&repeat(distance + 5)) && comes_back(&repeat(LONGEST_SHORT)), "{distance}");
            assert!(comes_back(&vec![b'a'; distance]), "{distance}");
        }
        assert!(pack(&[b'a'; LONGEST_SHORT]).len() < 40);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_are_read_by_flate2(text in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..1500)) {
            prop_assert!(comes_back(&text));
        }
    }
}
