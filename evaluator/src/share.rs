//! Picks the same keys in every run, process and language.

use core::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::{Value, bytes_from_text};

/// One key in so many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share(pub NonZeroU32);

impl Share {
    /// A key is some words. From this start, each is mixed in by an exclusive or, a product with the factor, and an
    /// exclusive or with that product's high half. Code that cannot call [`Self::includes`] does the same.
    pub const START: u64 = 0x2545_F491_4F6C_DD1D;
    pub const FACTOR: u64 = 0x9E37_79B9_7F4A_7C15;
    /// The key is in if the result, shifted right by this, is a multiple of the share.
    pub const SHIFT: u64 = 33;

    /// A value that could not be read is in, so that it is not hidden.
    pub fn includes(self, key: &Value) -> bool {
        Self::hash(key).is_none_or(|hash| (hash >> Self::SHIFT).is_multiple_of(self.0.get().into()))
    }

    /// Which of so many equal parts a key is in, whatever the share that includes it. An unreadable one is in none.
    pub fn part_of(self, key: &Value) -> Option<u32> {
        Self::hash(key).map(|hash| ((u64::from(hash as u32) * u64::from(self.0.get())) >> 32) as u32)
    }

    fn hash(key: &Value) -> Option<u64> {
        let word = match *key {
            Value::Text(ref text) => return Some(Self::mix(&words_of(&bytes_from_text(text)))),
            Value::Null => 0,
            Value::Boolean(flag) => flag.into(),
            Value::Int(whole) => whole as u64,
            Value::LargeInt(whole) => whole,
            Value::Object(object) => object.address,
            // It may equal an int.
            _ if let Some(real) = key.as_float() => real as i128 as u64,
            _ => return None,
        };
        Some(Self::mix(&[word]))
    }

    fn mix(words: &[u64]) -> u64 {
        let mix = |hash: u64, word: &u64| {
            let product = (hash ^ word).wrapping_mul(Self::FACTOR);
            product ^ product >> 32
        };
        words.iter().fold(Self::START, mix)
    }
}

/// A string's length, and the two words from each of its ends. Those of a short one overlap, or are filled with zeros.
fn words_of(bytes: &[u8]) -> [u64; 5] {
    let last = bytes.len().saturating_sub(8);
    let word =
        |start: usize| bytes[start..].iter().take(8).rfold(0, |word, &byte| word << 8 | u64::from(byte));
    [bytes.len() as u64, word(0), word(last.min(8)), word(last.saturating_sub(8)), word(last)]
}
