//! Text from a target: lossless on the way in, harmless on the way out.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::{self, Write};

use crate::Text;

/// Byte `b` of text that is not UTF-8 is held as the private-use character `STRAY_BYTES + b`.
const STRAY_BYTES: u32 = 0x10_FE00;

fn stray_byte(character: char) -> Option<u8> {
    u8::try_from(u32::from(character).checked_sub(STRAY_BYTES)?).ok()
}

/// Converts any bytes to text, so that different bytes never give the same text.
#[inline]
pub fn text_from_bytes(bytes: &[u8]) -> Text {
    match core::str::from_utf8(bytes) {
        // 0xF4 starts every character that stands for a stray byte.
        Ok(text) if !bytes.contains(&0xF4) => text.into(),
        _ => escape_stray_bytes(bytes),
    }
}

/// The reverse.
pub fn bytes_from_text(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match stray_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    bytes
}

#[cold]
fn escape_stray_bytes(bytes: &[u8]) -> Text {
    let escape = |byte: u8| char::from_u32(STRAY_BYTES + u32::from(byte));
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match stray_byte(character) {
                Some(_) => text.extend(character.encode_utf8(&mut [0; 4]).bytes().filter_map(escape)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(escape));
    }
    text.into()
}

/// Shows text with everything escaped that a terminal would act on.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.chars() {
            let reorders_text = matches!(character, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
            match stray_byte(character) {
                Some(byte) => write!(f, "\\x{byte:02x}")?,
                None if character.is_control() || reorders_text => {
                    write!(f, "{}", character.escape_default())?
                }
                None => f.write_char(character)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn different_bytes_stay_different() {
        let stray = text_from_bytes(b"a\xff");
        assert_ne!(stray, text_from_bytes(b"a\xfe"));
        assert_ne!(stray, text_from_bytes(stray.as_bytes()));
        assert_eq!(&*text_from_bytes("café".as_bytes()), "café");
    }

    #[test]
    fn terminal_controls_are_escaped() {
        let text = text_from_bytes(b"\x1b[2J\n\xff");
        assert_eq!(Printable(&text).to_string(), "\\u{1b}[2J\\n\\xff");
    }
}
