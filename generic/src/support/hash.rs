//! The hash that assigns keys to shards, and that identifies each watch whose position a leader records for its successor.
//! Leases store its results, so it must never change.

/// 64-bit FNV-1a, then [`scramble`]. It is the same in every release and on every machine.
pub fn stable_hash(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    scramble(text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

/// The finalizer of SplitMix64, in which each bit of the input affects each bit of the output.
#[inline]
pub fn scramble(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
