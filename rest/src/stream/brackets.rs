//! Finds the brackets of a JSON text that stand outside strings, 64 bytes at a time.

pub(super) const BLOCK: usize = 64;

#[derive(Default)]
pub(super) struct Brackets {
    pub in_string: bool,
    /// Whether the last block ended with a backslash that escapes the next byte.
    escaping: bool,
}

impl Brackets {
    /// A bit for each bracket in the next bytes, of which there are 1 to 64.
    pub fn find(&mut self, bytes: &[u8]) -> u64 {
        let mut block = [b' '; BLOCK];
        match bytes.first_chunk() {
            Some(whole) => block = *whole,
            None => block[..bytes.len()].copy_from_slice(bytes),
        }
        let mut quotes = bits(&block, |byte| byte == b'"');
        if self.escaping || block.iter().fold(false, |found, byte| found | (*byte == b'\\')) {
            quotes &= !self.escaped(bits(&block, |byte| byte == b'\\'), bytes.len());
        }
        // Each bit becomes the parity of the quotes up to it.
        let parity = [1, 2, 4, 8, 16, 32].into_iter().fold(quotes, |bits, shift| bits ^ (bits << shift));
        let strings = if self.in_string { !parity } else { parity };
        self.in_string = strings >> 63 == 1;
        // Square brackets differ from curly ones in one bit.
        bits(&block, |byte| (byte | 0x20 == b'{') | (byte | 0x20 == b'}')) & !strings
    }

    fn escaped(&mut self, mut backslashes: u64, length: usize) -> u64 {
        let mut escaped = u64::from(std::mem::take(&mut self.escaping));
        backslashes &= !escaped;
        while backslashes != 0 {
            let first = backslashes & backslashes.wrapping_neg();
            self.escaping = first.trailing_zeros() as usize == length - 1;
            escaped |= first << 1;
            backslashes &= !(first | first << 1);
        }
        escaped
    }
}

/// A bit for each byte that passes `test`. It is written so that the compiler tests many bytes at once.
#[inline(always)]
fn bits(block: &[u8; BLOCK], test: impl Fn(u8) -> bool) -> u64 {
    let passed = block.map(|byte| u8::from(test(byte)));
    // The product gathers the lowest bit of each of eight bytes into its top byte.
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    passed
        .as_chunks()
        .0
        .iter()
        .zip((0..).step_by(8))
        .fold(0, |bits, (eight, shift)| bits | gather(eight) << shift)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_reading_one_byte_at_a_time(text in r#"[]\[{}"\\\\a;=]{0,300}"#, size in 1..=BLOCK) {
            let mut in_string = false;
            let mut escaped = false;
            let mut expected = Vec::new();
            for (at, byte) in text.bytes().enumerate() {
                in_string ^= byte == b'"' && !escaped;
                escaped = byte == b'\\' && !escaped;
                expected.extend((b"[]{}".contains(&byte) && !in_string).then_some(at));
            }
            for size in [size, BLOCK] {
                let mut brackets = Brackets::default();
                let mut found = Vec::new();
                for (block, start) in text.as_bytes().chunks(size).zip((0..).step_by(size)) {
                    let bits = brackets.find(block);
                    found.extend((0..BLOCK).filter(|bit| bits >> bit & 1 == 1).map(|bit| start + bit));
                }
                prop_assert_eq!(&found, &expected);
            }
        }
    }
}
