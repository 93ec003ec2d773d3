//! The language's strings. Short ones, which most keys are, are copied, compared and hashed as three words.

use alloc::string::String;
use alloc::sync::Arc;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::Deref;

use serde::{Deserialize, Serialize};

const SHORT_BYTES: usize = 22;

/// A string that is cheap to clone. It dereferences to `str`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Text(Storage);

#[derive(Clone, PartialEq, Eq)]
enum Storage {
    /// The text, zeros, and in the last byte its length.
    Short([u8; SHORT_BYTES + 1]),
    Long(Arc<str>),
}

impl Text {
    /// The first `length` bytes of `padded`, if they are few enough and all ASCII.
    #[inline(always)]
    pub fn short_ascii(padded: &[u8; 24], length: usize) -> Option<Self> {
        const MASKS: &[u8] = [[0xFF; 24], [0; 24]].as_flattened();
        let mask: &[u8; 24] = MASKS[2 + SHORT_BYTES.checked_sub(length)?..].first_chunk()?;
        let words = [0, 8, 16].map(|at| word(padded, at) & word(mask, at));
        if (words[0] | words[1] | words[2]) & u64::from_le_bytes([0x80; 8]) != 0 {
            return None;
        }
        let bytes = [words[0], words[1], words[2] | (length as u64) << 48].map(u64::to_le_bytes);
        Some(Self(Storage::Short(*bytes.as_flattened().first_chunk()?)))
    }

    #[inline(always)]
    pub(crate) fn owns_memory(&self) -> bool {
        matches!(self.0, Storage::Long(_))
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u64 {
    bytes[at..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        match &self.0 {
            Storage::Short(bytes) => {
                str::from_utf8(&bytes[..bytes[SHORT_BYTES].into()]).expect("a text is made only from UTF-8")
            }
            Storage::Long(text) => text,
        }
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        if text.len() > SHORT_BYTES {
            return Self(Storage::Long(text.into()));
        }
        let mut bytes = [0; SHORT_BYTES + 1];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        bytes[SHORT_BYTES] = text.len() as u8;
        Self(Storage::Short(bytes))
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<Text> for String {
    fn from(text: Text) -> Self {
        Self::from(&*text)
    }
}

impl Hash for Text {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.0 {
            Storage::Short(bytes) => {
                state.write_u64(word(bytes, 0));
                state.write_u64(word(bytes, 8));
                state.write_u64(word(bytes, 15));
            }
            Storage::Long(text) => state.write(text.as_bytes()),
        }
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_the_same_however_it_was_made() {
        let padded = b"abcdefghijklmnopqrstuvwx";
        for length in 0..=padded.len() {
            let text = Text::from(str::from_utf8(&padded[..length]).unwrap());
            assert_eq!(text.as_bytes(), &padded[..length]);
            assert_eq!(Text::short_ascii(padded, length), (length <= SHORT_BYTES).then_some(text));
        }
        assert_eq!(Text::short_ascii(&[0xFF; 24], 1), None);
        assert_ne!(Text::from("a"), Text::from("a\0"));
    }
}
