//! Compresses a short text as one deflate block with the fixed Huffman codes (RFC 1951).
//!
//! flate2 clears about 300 KB of tables for each text, which is far more work than compressing a small child's record.

/// Above this length, flate2's codes, which are fitted to the text, save enough bytes to be worth their time.
pub(super) const MAX_LEN: usize = 1024;
const SHORTEST_MATCH: usize = 4;
/// One below deflate's own limit, which has a code of its own.
const LONGEST_MATCH: usize = 257;
const END_OF_BLOCK: usize = 256;

/// Appends the deflate stream of `text`, which has at most [`MAX_LEN`] bytes.
pub(super) fn deflate(text: &[u8], packed: &mut Vec<u8>) {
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

/// Appends bits to `packed`. The `count` lowest bits of `pending` do not fill a byte yet.
struct Bits<'a> {
    packed: &'a mut Vec<u8>,
    pending: usize,
    count: u32,
}

impl Bits<'_> {
    /// Writes a number, lowest bit first.
    fn put(&mut self, number: usize, width: u32) {
        self.pending |= number << self.count;
        self.count += width;
        while self.count >= 8 {
            self.packed.push(self.pending as u8);
            self.pending >>= 8;
            self.count -= 8;
        }
    }

    /// Writes a Huffman code, highest bit first.
    fn code(&mut self, code: usize, width: u32) {
        self.put(code.reverse_bits() >> (usize::BITS - width), width);
    }

    /// Writes the fixed code (section 3.2.6) of a literal byte, the end of the block, or a class of lengths.
    fn symbol(&mut self, symbol: usize) {
        match symbol {
            ..144 => self.code(0x30 + symbol, 8),
            144..256 => self.code(0x190 + symbol - 144, 9),
            256..280 => self.code(symbol - 256, 7),
            280.. => self.code(0xc0 + symbol - 280, 8),
        }
    }

    /// Tells the reader to repeat `length` bytes from `distance` back.
    fn copy(&mut self, length: usize, distance: usize) {
        let (class, rest, width) = classify(length - 3, 2);
        self.symbol(END_OF_BLOCK + 1 + class);
        self.put(rest, width);
        let (class, rest, width) = classify(distance - 1, 1);
        self.code(class, 5);
        self.put(rest, width);
    }
}

/// Splits a length or a distance into its class, its extra bits and their width, as the tables of section 3.2.5 do.
/// The class stands for the number's highest bit and the `kept` bits after it.
fn classify(number: usize, kept: u32) -> (usize, usize, u32) {
    let width = (number | 1).ilog2().saturating_sub(kept);
    (((width as usize) << kept) + (number >> width), number & ((1 << width) - 1), width)
}
