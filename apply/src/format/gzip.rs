//! Compresses and decompresses the last-applied record with gzip (RFC 1952), as Go's wrangler does.

use std::{cell::RefCell, io::Read};

use flate2::{Compress, Compression, Crc, FlushCompress, Status, bufread::GzDecoder};

use super::short_deflate;

/// The magic number, the method deflate, no flags, no time, no extra flags, and an unknown system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// Writes the header and trailer itself, because flate2's gzip encoder allocates 300 KB of tables and cannot be reused.
pub(super) fn pack(text: &[u8]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(text.len().min(short_deflate::MAX_LEN));
    packed.extend(HEADER);
    match text.len() {
        ..=short_deflate::MAX_LEN => short_deflate::deflate(text, &mut packed),
        _ => deflate(text, &mut packed),
    }
    packed.extend(trailer(text));
    packed
}

fn deflate(text: &[u8], packed: &mut Vec<u8>) {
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

/// `None` if `packed` is not valid gzip, or decompresses to more than `max_len` bytes.
pub(super) fn unpack(packed: &[u8], max_len: usize) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(4 * packed.len());
    GzDecoder::new(packed).take(max_len as u64 + 1).read_to_end(&mut text).ok()?;
    (text.len() <= max_len).then_some(text)
}

/// The last eight bytes of any gzip stream of `text`: its checksum and its length.
pub(super) fn trailer(text: &[u8]) -> [u8; 8] {
    let mut crc = Crc::new();
    crc.update(text);
    (u64::from(crc.amount()) << 32 | u64::from(crc.sum())).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::diff::tests::seeded;

    const LENGTH: usize = short_deflate::MAX_LEN;

    fn comes_back(text: &[u8]) -> bool {
        unpack(&pack(text), text.len()).is_some_and(|unpacked| unpacked == text)
    }

    #[test]
    fn a_repeat_of_any_length_and_distance_comes_back() {
        let noise: Vec<u8> =
            (0..32).flat_map(|n| crate::name::hex(&n.to_string(), 32).into_bytes()).collect();
        for distance in 0..LENGTH {
            let repeat = |length| noise[..distance].iter().cycle().take(length).copied().collect::<Vec<_>>();
            assert!(comes_back(&repeat(distance + 5)) && comes_back(&repeat(LENGTH)), "{distance}");
            assert!(comes_back(&vec![b'a'; distance]), "{distance}");
        }
        assert!(pack(&[b'a'; LENGTH]).len() < 40);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_come_back(text in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..1500)) {
            prop_assert!(comes_back(&text));
        }
    }
}
