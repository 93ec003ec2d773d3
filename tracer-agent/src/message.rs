//! A Java event as the body of a record: four words, and the bytes of a string record for whatever does not fit.
//!
//! The first word has the pattern's number and a kind for each value. The others have the first values.

use alloc::vec::Vec;

use pltrace_common::plan::{MAX_STRING_BYTES, MAX_VALUES};
use pltrace_common::record::FEW_VALUES;
use pltrace_evaluator::{Object, Process, Unreadable, Value, text_from_bytes};

pub const MAX_PATTERNS: usize = 1 << PATTERN_BITS;
pub const MAX_TEXT_BYTES: usize = MAX_STRING_BYTES as usize - 8 * MAX_VALUES;

const PATTERN_BITS: usize = 15;
const KIND_BITS: usize = 3;
/// The bytes end with the number of a virtual thread.
const IS_VIRTUAL: u64 = 1 << 63;

const REASONS: [Unreadable; 4] =
    [Unreadable::Memory, Unreadable::TooLong, Unreadable::NoField, Unreadable::Lambda];

/// Zero follows the last value.
#[derive(Clone, Copy)]
pub enum Kind {
    Null = 1,
    Boolean,
    Int,
    Float,
    /// The word is its length. Its bytes come before the word, if that is among the bytes too.
    Text,
    Object,
    Unreadable,
}

#[derive(Default)]
pub struct Message {
    pub words: [u64; FEW_VALUES],
    pub bytes: Vec<u8>,
    values: usize,
}

impl Message {
    #[inline(always)]
    pub fn begin(&mut self, pattern: u16) {
        (self.words[0], self.values) = (pattern.into(), 0);
        self.bytes.clear();
    }

    #[inline(always)]
    pub fn push(&mut self, kind: Kind, word: u64) {
        self.words[0] |= (kind as u64) << (PATTERN_BITS + KIND_BITS * self.values);
        self.values += 1;
        match self.words.get_mut(self.values) {
            Some(place) => *place = word,
            None => self.bytes.extend(word.to_le_bytes()),
        }
    }

    pub fn push_unreadable(&mut self, reason: Unreadable) {
        self.push(
            Kind::Unreadable,
            REASONS.iter().position(|&known| known == reason).unwrap_or_default() as u64,
        );
    }

    /// A lone surrogate is encoded as if it were a character, so that different strings stay different.
    pub fn push_text(&mut self, units: &[u16]) {
        let start = self.bytes.len();
        if units.iter().fold(0, |all, unit| all | unit) < 0x80 {
            self.bytes.extend(units.iter().map(|&unit| unit as u8));
        } else {
            for character in char::decode_utf16(units.iter().copied()) {
                match character.map_err(|error| error.unpaired_surrogate()) {
                    Ok(character) => self.bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                    Err(unit) => {
                        self.bytes.extend([0xED, 0x80 | (unit >> 6) as u8 & 0x3F, 0x80 | unit as u8 & 0x3F])
                    }
                }
            }
        }
        if self.bytes.len() > MAX_TEXT_BYTES {
            self.bytes.truncate(start);
            return self.push_unreadable(Unreadable::TooLong);
        }
        self.push(Kind::Text, (self.bytes.len() - start) as u64);
    }

    /// This comes after the values.
    pub fn set_virtual_thread(&mut self, number: u32) {
        self.words[0] |= IS_VIRTUAL;
        self.bytes.extend(number.to_le_bytes());
    }
}

/// The words and bytes of a message whose one value is null.
pub fn null() -> ([u64; FEW_VALUES], Vec<u8>) {
    let mut message = Message::default();
    message.push(Kind::Null, 0);
    (message.words, message.bytes)
}

/// Appends to `values`, and returns the pattern's number and any virtual thread's. Fails if the parts do not fit.
#[inline(always)]
pub fn decode(
    words: &[u64; FEW_VALUES],
    mut bytes: &[u8],
    process: Process,
    values: &mut Vec<Value>,
) -> Option<(u16, Option<u32>)> {
    let thread = match words[0] & IS_VIRTUAL {
        0 => None,
        _ => Some(u32::from_le_bytes(take_last(&mut bytes, 4)?.try_into().ok()?)),
    };
    let kinds = (words[0] & !IS_VIRTUAL) >> PATTERN_BITS;
    let start = values.len();
    values.extend((0..(64 - kinds.leading_zeros() as usize).div_ceil(KIND_BITS)).map(|_| Value::Null));
    for (position, value) in values[start..].iter_mut().enumerate().rev() {
        let word = match words.get(1 + position) {
            Some(&word) => word,
            None => u64::from_le_bytes(take_last(&mut bytes, 8)?.try_into().ok()?),
        };
        const KINDS: [Kind; 7] =
            [Kind::Null, Kind::Boolean, Kind::Int, Kind::Float, Kind::Text, Kind::Object, Kind::Unreadable];
        value.set(match KINDS.get(((kinds >> (KIND_BITS * position)) as usize % 8).checked_sub(1)?)? {
            Kind::Null => Value::Null,
            Kind::Boolean => Value::Boolean(word != 0),
            Kind::Int => Value::Int(word as i64),
            Kind::Float => f64::from_bits(word).into(),
            Kind::Text => Value::Text(text_from_bytes(take_last(&mut bytes, word as usize)?)),
            Kind::Object => Object { address: word, process }.into(),
            Kind::Unreadable => Value::Unreadable(*REASONS.get(word as usize)?),
        });
    }
    bytes.is_empty().then_some((words[0] as u16 % MAX_PATTERNS as u16, thread))
}

#[inline(always)]
fn take_last<'a>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    bytes.split_off(bytes.len().checked_sub(count)?..)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_values_come_back_and_cut_bytes_do_not() {
        let (mut message, mut values, mut expected) = (Message::default(), Vec::new(), Vec::new());
        message.begin(77);
        for round in 0..4 {
            message.push(Kind::Int, (-round) as u64);
            message.push_text(&"né𝄞".encode_utf16().collect::<Vec<_>>());
            message.push(Kind::Null, 0);
            message.push_text(&[0x78; 20_000]);
            expected.extend([
                Value::Int(-round),
                "né𝄞".into(),
                Value::Null,
                Value::Unreadable(Unreadable::TooLong),
            ]);
        }
        message.set_virtual_thread(9);
        assert_eq!(
            decode(&message.words, &message.bytes, Process::default(), &mut values),
            Some((77, Some(9)))
        );
        assert_eq!(values, expected);
        assert_eq!(decode(&message.words, &message.bytes[1..], Process::default(), &mut values), None);
    }
}
