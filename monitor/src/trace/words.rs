//! Scans text eight bytes at a time. Each function gives up near the end of the text, where no word fits.

const ONES: u64 = u64::from_le_bytes([1; 8]);
const HIGH_BITS: u64 = 0x80 * ONES;

#[inline(always)]
fn word(text: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*text.get(at..)?.first_chunk()?))
}

/// The high bit of the first byte that is less than `limit` or not ASCII. Later bits mean nothing.
#[inline(always)]
fn below(word: u64, limit: u8) -> u64 {
    (word.wrapping_sub(u64::from(limit) * ONES) | word) & HIGH_BITS
}

/// Where the ASCII text from `at` on ends: at `stop`, a quote, a space or a control character.
#[inline(always)]
pub(super) fn end_of_plain(text: &[u8], mut at: usize, stop: u8) -> Option<usize> {
    loop {
        let word = word(text, at)?;
        match below(word, b'"' + 1) | below(word ^ (u64::from(stop) * ONES), 1) {
            0 => at += 8,
            ends => return Some(at + ends.trailing_zeros() as usize / 8),
        }
    }
}

/// The `length` bytes at `at`, if they are at most 16, padded with zeros.
#[inline(always)]
pub(super) fn packed(text: &[u8], at: usize, length: usize) -> Option<u128> {
    let bytes = u128::from_le_bytes(*text.get(at..)?.first_chunk()?);
    (1..=16).contains(&length).then(|| bytes & u128::MAX >> (128 - 8 * length))
}

/// The digits at `at` as a number, and where they end, if there are at most seven and no leading zero.
#[inline(always)]
pub(super) fn short_int(text: &[u8], at: usize) -> Option<(i64, usize)> {
    let digits = word(text, at)? ^ (0x30 * ONES);
    let count = ((digits.wrapping_add(0x76 * ONES) | digits) & HIGH_BITS).trailing_zeros() as usize / 8;
    if !(1..8).contains(&count) || count > 1 && digits as u8 == 0 {
        return None;
    }
    // Neighbours are combined three times over: into pairs, fours, and then all eight.
    let pairs = ((digits << (64 - 8 * count)).wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
    Some(((fours.wrapping_mul(10_000 << 32 | 1) >> 32) as i64, at + count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_ints_are_read_and_others_left_to_the_general_reader() {
        let read = |text: &str| short_int(format!("{text}        ").as_bytes(), 0);
        assert_eq!(
            [read("0,"), read("905\n"), read("9999999:")],
            [Some((0, 1)), Some((905, 3)), Some((9_999_999, 7))]
        );
        assert_eq!([read("07"), read("12345678"), read("-1"), read("/"), read("é")], [None; 5]);
    }
}
