//! MonPoly logs: `@12 pay(ann, 7) (bob, 9)`.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::lines::Lines;
use super::names::Names;
use super::{Batch, Malformed, cells};
use crate::Input;

#[derive(Default)]
pub(super) struct Parser {
    point: u64,
    /// The predicate that the next tuples belong to, which may have been named on an earlier line.
    predicate: Vec<u8>,
}

impl Parser {
    pub fn parse<R>(
        &mut self,
        lines: &mut Lines<R>,
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<(), Malformed> {
        while batch.has_room() {
            let mut nesting = Nesting::default();
            let Some(record) = lines.next_record(|line| nesting.is_open_after(line))? else { break };
            self.record(record, names, batch)?;
        }
        Ok(())
    }

    fn record(&mut self, mut rest: &[u8], names: &mut Names, batch: &mut Batch) -> Result<(), Malformed> {
        loop {
            rest = rest.strip_prefix("\u{feff}".as_bytes()).unwrap_or(rest).trim_ascii_start();
            match rest {
                [] => return Ok(()),
                [b'#', comment @ ..] => {
                    rest = &comment[memchr::memchr2(b'\n', b'\r', comment).unwrap_or(comment.len())..]
                }
                [b';', after @ ..] => rest = after,
                [b'@', after @ ..] => {
                    rest = after.trim_ascii_start();
                    batch.time = cells::time(take_word(&mut rest))?;
                    self.point += 1;
                    self.predicate.clear();
                    batch.push(Input::Point(batch.time, self.point));
                }
                _ if self.point == 0 => {
                    return Err("a MonPoly log starts with a time such as `@12`; for another format, use --trace-format".into());
                }
                [b'(', after @ ..] if !self.predicate.is_empty() => rest = self.tuple(after, names, batch)?,
                _ => {
                    let name = take_word(&mut rest);
                    if name.is_empty() || !matches!(rest.trim_ascii_start(), [] | [b'(', ..]) {
                        return Err(format!(
                            "expected an event such as `pay(ann, 7)`, but found {}",
                            cells::excerpt(&[name, rest].concat())
                        ));
                    }
                    name.clone_into(&mut self.predicate);
                }
            }
        }
    }

    /// Adds the event whose values start `rest`, and returns what follows its closing bracket.
    fn tuple<'a>(
        &self,
        mut rest: &'a [u8],
        names: &mut Names,
        batch: &mut Batch,
    ) -> Result<&'a [u8], Malformed> {
        let mut values = SmallVec::<[Cow<[u8]>; 4]>::new();
        let mut is_closed =
            rest.trim_ascii_start().strip_prefix(b")").inspect(|after| rest = after).is_some();
        while !is_closed {
            values.push(take_value(&mut rest));
            (is_closed, rest) = match rest.trim_ascii_start() {
                [separator @ (b',' | b')'), after @ ..] => (*separator == b')', after),
                other => return Err(format!("expected `,` or `)`, but found {}", cells::excerpt(other))),
            };
        }
        let Some(event) = names.find(&self.predicate) else {
            names.skip(&self.predicate, batch);
            return Ok(rest);
        };
        let mut values = values.iter();
        for (place, parameter) in batch.arguments(event.parameters.len()).iter_mut().zip(&event.parameters) {
            cells::read_into(
                place,
                values.next().ok_or_else(|| cells::missing(parameter, event))?,
                parameter,
                event,
            )?;
        }
        batch.push_event(event.id, event.parameters.len(), [0; 2]);
        Ok(rest)
    }
}

fn take_word<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let length = rest.iter().position(|byte| byte.is_ascii_whitespace() || b"(),;#@\"".contains(byte));
    rest.split_off(..length.unwrap_or(rest.len())).unwrap_or_default()
}

/// A quoted value runs to its closing quote, with `\` as the escape; another runs to the next `,` or `)`.
fn take_value<'a>(rest: &mut &'a [u8]) -> Cow<'a, [u8]> {
    let Some(quoted) = rest.trim_ascii_start().strip_prefix(b"\"") else {
        let length = rest.iter().position(|&byte| byte == b',' || byte == b')');
        return rest.split_off(..length.unwrap_or(rest.len())).unwrap_or_default().trim_ascii().into();
    };
    let (mut value, mut bytes) = (Vec::new(), quoted.iter());
    while let Some(&byte) = bytes.next().filter(|&&byte| byte != b'"') {
        value.extend(if byte == b'\\' { bytes.next() } else { Some(&byte) });
    }
    *rest = bytes.as_slice();
    value.into()
}

/// Tells whether a tuple goes on past the end of a line.
#[derive(Default)]
struct Nesting {
    in_tuple: bool,
    in_quotes: bool,
}

impl Nesting {
    fn is_open_after(&mut self, line: &[u8]) -> bool {
        let mut bytes = line.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' if self.in_quotes => _ = bytes.next(),
                b'"' if self.in_tuple => self.in_quotes = !self.in_quotes,
                b'(' | b')' if !self.in_quotes => self.in_tuple = *byte == b'(',
                b'#' if !self.in_tuple => break,
                _ => {}
            }
        }
        self.in_tuple
    }
}
