//! Scans the start of a line many bytes at a time.

use std::ops::Range;

use pltrace_evaluator::{Text, Time, Value};
use wide::i8x16;

const ONES: u64 = u64::from_le_bytes([1; 8]);

const POWERS_OF_TEN: [i64; 10] = {
    let (mut powers, mut exponent) = ([1; 10], 1);
    while exponent < 10 {
        powers[exponent] = 10 * powers[exponent - 1];
        exponent += 1;
    }
    powers
};

/// A line of less than 256 bytes, and whatever follows it. Positions wrap around there, which saves every check of
/// bounds; nothing that scans a line gets past its line feed.
#[derive(Clone, Copy)]
pub(super) struct Window<'a>(pub &'a [u8; Window::BYTES]);

/// Up to 16 bytes to look for.
#[derive(Clone, Copy)]
pub(super) struct Literal {
    bytes: [u8; 16],
    /// A bit for each of them.
    mask: u32,
    length: u32,
}

impl Literal {
    /// A longer text is never found.
    pub const fn new(text: &[u8]) -> Self {
        let mut literal = Self { bytes: [0; 16], mask: u32::MAX, length: 0 };
        if text.len() <= 16 {
            literal.bytes.split_at_mut(text.len()).0.copy_from_slice(text);
            (literal.mask, literal.length) = ((1 << text.len()) - 1, text.len() as u32);
        }
        literal
    }
}

impl<'a> Window<'a> {
    pub const BYTES: usize = 256 + 32;

    #[inline(always)]
    fn chunk<const N: usize>(self, at: usize) -> &'a [u8; N] {
        self.0[at % 256..].first_chunk().expect("the window reaches past every position")
    }

    #[inline(always)]
    pub fn byte(self, at: usize) -> u8 {
        self.0[at % 256]
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> u64 {
        u64::from_le_bytes(*self.chunk(at))
    }

    pub fn bytes(self, cell: Range<usize>) -> Option<&'a [u8]> {
        self.0.get(cell)
    }

    /// The position after `byte`, if that is at `at`.
    #[inline(always)]
    pub fn after(self, at: usize, byte: u8) -> Option<usize> {
        (self.byte(at) == byte).then_some(at + 1)
    }

    #[inline(always)]
    pub fn after_literal(self, at: usize, literal: &Literal) -> Option<usize> {
        let equal = block(self.chunk(at)).simd_eq(block(&literal.bytes)).to_bitmask();
        (!equal & literal.mask == 0).then_some(at + literal.length as usize)
    }

    #[inline(always)]
    pub fn after_any_space(self, at: usize) -> usize {
        self.after(at, b' ').unwrap_or(at)
    }

    /// Where the first line feed is.
    #[inline(always)]
    pub fn line_feed(self) -> Option<usize> {
        let feeds = |at: usize| block(self.chunk(at)).simd_eq(i8x16::splat(b'\n' as i8)).to_bitmask();
        let mut at = 0;
        loop {
            match feeds(at) | feeds(at + 16) << 16 {
                0 if at == 256 - 32 => return None,
                0 => at += 32,
                feeds => return Some(at + feeds.trailing_zeros() as usize),
            }
        }
    }

    /// The first byte from `at` on that is less than `least`, one of `stops`, or not ASCII. A line feed must be such a byte.
    #[inline(always)]
    pub fn end_of_plain<const N: usize>(self, mut at: usize, least: u8, stops: [u8; N]) -> usize {
        let splat = |byte: u8| i8x16::splat(byte as i8);
        loop {
            let bytes = block(self.chunk(at));
            let ends = stops
                .iter()
                .fold(bytes.simd_lt(splat(least)), |ends, &stop| ends | bytes.simd_eq(splat(stop)));
            match ends.to_bitmask() {
                0 => at += 16,
                ends => return at + ends.trailing_zeros() as usize,
            }
        }
    }

    /// Reads the ASCII text in a cell into `place`.
    #[inline(always)]
    pub fn read_text(self, cell: Range<usize>, place: &mut Value) -> Option<()> {
        match Text::short_ascii(self.chunk(cell.start), cell.end - cell.start) {
            Some(text) => place.set(Value::Text(text)),
            None => *place = str::from_utf8(self.bytes(cell)?).ok()?.into(),
        }
        Some(())
    }

    /// The digits at `at` as a number, and where they end, if there are at most 15 and no leading zero.
    #[inline(always)]
    pub fn int(self, at: usize) -> Option<(i64, usize)> {
        let word = self.word(at);
        let has_leading_zero = (word as u16).swap_bytes().wrapping_sub(0x3030) < 10;
        if has_leading_zero { None } else { self.digits(at) }
    }

    /// Seconds with up to nine decimals, and where they end.
    #[inline(always)]
    pub fn time(self, at: usize) -> Option<(Time, usize)> {
        let (seconds, end) = self.int(at)?;
        let whole = Time::from_seconds(seconds)?;
        let Some(start) = self.after(end, b'.') else { return Some((whole, end)) };
        let (fraction, end) = self.digits(start)?;
        let nanos = fraction * POWERS_OF_TEN[9usize.checked_sub(end - start)?];
        Some((Time::from_nanos(whole.nanos.checked_add(nanos)?), end))
    }

    #[inline(always)]
    fn digits(self, at: usize) -> Option<(i64, usize)> {
        let (first, second) = (self.word(at), self.word(at + 8));
        match count_digits(first) {
            Some(0) => None,
            Some(count) => Some((number(first, count), at + count)),
            None => {
                let count = count_digits(second)?;
                let rest = if count == 0 { 0 } else { number(second, count) };
                Some((number(first, 8) * POWERS_OF_TEN[count] + rest, at + 8 + count))
            }
        }
    }
}

#[inline(always)]
fn block(bytes: &[u8; 16]) -> i8x16 {
    bytemuck::cast(*bytes)
}

/// How many digits a word of text starts with, unless it has nothing else.
#[inline(always)]
fn count_digits(word: u64) -> Option<usize> {
    let others = ((word ^ (0x30 * ONES)).wrapping_add(0x76 * ONES) | word) & (0x80 * ONES);
    (others != 0).then_some(others.trailing_zeros() as usize / 8)
}

/// Neighbouring digits are combined three times over: into pairs, fours, and then all eight.
#[inline(always)]
fn number(word: u64, digits: usize) -> i64 {
    let aligned = (word ^ (0x30 * ONES)) << (64 - 8 * digits);
    let pairs = (aligned.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
    (fours.wrapping_mul(10_000 << 32 | 1) >> 32) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T>(text: &str, read: impl Fn(Window) -> T) -> T {
        read(Window(format!("{text:<400}").as_bytes().first_chunk().unwrap()))
    }

    #[test]
    fn plain_ints_are_read_and_others_left_to_the_general_reader() {
        for int in [0, 7, 10, 905, 9_999_999, 10_000_000, 123_456_789, 999_999_999_999_999] {
            let text = int.to_string();
            assert_eq!(read(&text, |window| window.int(0)), Some((int, text.len())));
        }
        for text in ["07", "00", "0123456789", "1234567890123456", "-1", "/", ":", "é"] {
            assert_eq!(read(text, |window| window.int(0)), None, "{text}");
        }
    }

    #[test]
    fn plain_times_are_read_and_others_left_to_the_general_reader() {
        for text in ["0", "12", "0.5", "3.000001", "1798891234.123456789", "1.00000000"] {
            let time = Time::parse(text.as_bytes()).unwrap();
            assert_eq!(read(text, |window| window.time(0)), Some((time, text.len())));
        }
        for text in ["1.", ".5", "1.1234567891", "1798891234123", "9223372036.9"] {
            assert_eq!(read(text, |window| window.time(0)), None, "{text}");
        }
    }
}
