//! Splits a line of JSON into its fields, without building their values.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{Deserializer as _, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Malformed;
use super::lines::ending_length;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Its text has no quotes and no escapes.
    String,
    /// A number, a boolean, null, an object or an array, as written.
    Other,
}

pub(super) struct Field {
    pub name: Range<usize>,
    pub value: Range<usize>,
    pub kind: Kind,
}

/// Splits the first line of `text` if it is flat, has no escapes and is spaced in a usual way, which is several
/// times quicker than the general parser. Returns its length with its ending.
#[inline(always)]
pub(super) fn split_plain(text: &[u8], fields: &mut Vec<Field>) -> Option<usize> {
    fields.clear();
    let expect = |at: usize, byte: u8| (text.get(at) == Some(&byte)).then_some(at + 1);
    let mut at = expect(0, b'{')?;
    loop {
        let name = string(text, expect(after_space(text, at), b'"')?)?;
        at = after_space(text, expect(name.end + 1, b':')?);
        let (value, kind) = value(text, at)?;
        at = value.end + usize::from(kind == Kind::String);
        fields.push(Field { name, value, kind });
        match text[at..] {
            [b',', ..] => at += 1,
            [b'}', b'\n' | b'\r', ..] => return Some(at + 1 + ending_length(&text[at + 1..])),
            _ => return None,
        }
    }
}

#[inline(always)]
fn after_space(text: &[u8], at: usize) -> usize {
    at + usize::from(text.get(at) == Some(&b' '))
}

/// The plain value at `at`.
#[inline(always)]
fn value(text: &[u8], at: usize) -> Option<(Range<usize>, Kind)> {
    match text.get(at)? {
        b'"' => Some((string(text, at + 1)?, Kind::String)),
        _ => Some((at..at + literal_length(&text[at..])?, Kind::Other)),
    }
}

#[inline(always)]
fn string(text: &[u8], start: usize) -> Option<Range<usize>> {
    let end = start + text.get(start..)?.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    (text[end] == b'"').then_some(start..end)
}

#[inline(always)]
fn literal_length(text: &[u8]) -> Option<usize> {
    let digits =
        |from: usize| text[from..].iter().position(|byte| !byte.is_ascii_digit()).filter(|&count| count > 0);
    match text {
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(5),
        [b'0', b'0'..=b'9', ..] => None,
        _ => {
            let whole = digits(0)?;
            if text[whole] == b'.' { Some(whole + 1 + digits(whole + 1)?) } else { Some(whole) }
        }
    }
}

/// Splits any JSON object. Names and values are copied to `text`, with escapes undone.
pub(super) fn split(line: &[u8], text: &mut Vec<u8>, fields: &mut Vec<Field>) -> Result<(), Malformed> {
    text.clear();
    fields.clear();
    let mut deserializer = serde_json::Deserializer::from_slice(line);
    let parsed =
        (&mut deserializer).deserialize_map(Collector { text, fields }).and_then(|()| deserializer.end());
    parsed.map_err(|error| match line.first() {
        Some(b'{') => {
            let reason = error.to_string();
            format!(
                "not valid JSON at column {}: {}",
                error.column(),
                reason.split(" at line ").next().unwrap_or_default()
            )
        }
        Some(b'[') => {
            "expected one JSON object on each line, but this is an array; `jq -c '.[]'` converts it".into()
        }
        _ => "expected one JSON object on each line; for another format, use --trace-format".into(),
    })
}

struct Collector<'a> {
    text: &'a mut Vec<u8>,
    fields: &'a mut Vec<Field>,
}

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for Collector<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut add = |part: &str| {
            self.text.extend(part.as_bytes());
            self.text.len() - part.len()..self.text.len()
        };
        while let Some((Text(name), raw)) = map.next_entry::<Text, &RawValue>()? {
            let (name, raw) = (add(&name), raw.get());
            self.fields.push(match raw.starts_with('"') {
                true => {
                    let Text(value) = serde_json::from_str(raw).map_err(serde::de::Error::custom)?;
                    Field { name, value: add(&value), kind: Kind::String }
                }
                false => Field { name, value: add(raw), kind: Kind::Other },
            });
        }
        Ok(())
    }
}
