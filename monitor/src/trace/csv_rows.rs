//! Splits a CSV row into cells, or in the commonest case reads it outright.

use std::ops::Range;

use super::lines::ending_length;
use super::names::Names;
use super::{Batch, cells, words};
use crate::ValueType;

/// Adds the positional row at `start` if it is a declared event with exactly its cells, all plain and valid.
/// Returns where the next row starts.
#[inline(always)]
pub(super) fn read_plain(
    text: &[u8],
    start: usize,
    (delimiter, timed): (u8, bool),
    names: &Names,
    batch: &mut Batch,
) -> Option<usize> {
    let mut at = words::end_of_plain(text, start, delimiter)?;
    let event = names.find_in(text, start, at)?;
    let next_cell = |at: usize| (text[at] == delimiter).then_some(at + 1);
    let end_of_cell = |start: usize| words::end_of_plain(text, start, delimiter).filter(|&end| end > start);
    for (place, parameter) in batch.arguments(event.parameters.len()).iter_mut().zip(&event.parameters) {
        let start = next_cell(at)?;
        match words::short_int(text, start) {
            Some((int, end))
                if (text[end] == delimiter || text[end] < b' ') && parameter.value_type.takes_ints() =>
            {
                cells::set_int(place, int);
                at = end;
            }
            _ => {
                at = end_of_cell(start)?;
                match parameter.value_type {
                    ValueType::String => *place = str::from_utf8(&text[start..at]).ok()?.into(),
                    _ => cells::read_into(place, &text[start..at], parameter, event).ok()?,
                }
            }
        }
    }
    let mut time = batch.time;
    if timed {
        let start = next_cell(at)?;
        at = end_of_cell(start)?;
        time = cells::time(&text[start..at]).ok()?;
    }
    let next = at + if text[at] == b'\n' { 1 } else { text[at..].starts_with(b"\r\n").then_some(2)? };
    batch.time = time;
    batch.push_event(event.id, event.parameters.len(), [0; 2]);
    Some(next)
}

/// Splits the first line of `text`, if it has no quotes and can have no spaces. Returns its length with its ending.
#[inline(always)]
pub(super) fn split_plain(text: &[u8], delimiter: u8, cells: &mut Vec<Range<usize>>) -> Option<usize> {
    cells.clear();
    let mut start = 0;
    for (at, &byte) in text.iter().enumerate() {
        if byte == delimiter {
            cells.push(start..at);
            start = at + 1;
        } else if byte <= b'"' || byte >= 0xC2 {
            if byte != b'\n' && byte != b'\r' {
                return None;
            }
            cells.push(start..at);
            return Some(at + ending_length(&text[at..]));
        }
    }
    None
}

/// Splits any row. A quote opens a cell even after spaces, and spaces around a cell are dropped.
pub(super) struct Splitter<'a> {
    delimiter: u8,
    text: &'a mut Vec<u8>,
    cells: &'a mut Vec<Range<usize>>,
    /// Where the open cell starts in `text`, if it is quoted.
    open: Option<usize>,
}

impl<'a> Splitter<'a> {
    pub fn new(delimiter: u8, text: &'a mut Vec<u8>, cells: &'a mut Vec<Range<usize>>) -> Self {
        text.clear();
        cells.clear();
        Self { delimiter, text, cells, open: None }
    }

    /// Returns whether the line ends inside quotes.
    pub fn add_line(&mut self, line: &[u8]) -> bool {
        // Files that were joined together have a byte order mark in the middle.
        let mut rest = Some(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line));
        while let Some(mut line) = rest {
            let start = self.open.take().inspect(|_| self.text.push(b'\n'));
            let (is_quoted, start) = (start.is_some(), start.unwrap_or(self.text.len()));
            let opening =
                line.iter().position(|&byte| byte != b' ').filter(|&at| !is_quoted && line[at] == b'"');
            if is_quoted || opening.is_some() {
                let Some(after) = self.add_quoted(&line[opening.map_or(0, |at| at + 1)..]) else {
                    self.open = Some(start);
                    return true;
                };
                line = after;
            }
            let end = memchr::memchr(self.delimiter, line);
            self.text.extend(trim(&line[..end.unwrap_or(line.len())]));
            self.cells.push(start..self.text.len());
            rest = end.map(|end| &line[end + 1..]);
        }
        false
    }

    /// Takes text up to the closing quote, and returns what follows that.
    fn add_quoted<'l>(&mut self, mut line: &'l [u8]) -> Option<&'l [u8]> {
        loop {
            let quote = memchr::memchr(b'"', line);
            self.text.extend(&line[..quote.unwrap_or(line.len())]);
            line = &line[quote? + 1..];
            let Some(after) = line.strip_prefix(b"\"") else { return Some(line) };
            self.text.push(b'"');
            line = after;
        }
    }
}

/// Drops spaces of any kind, including those that do not break.
fn trim(cell: &[u8]) -> &[u8] {
    str::from_utf8(cell).map_or(cell.trim_ascii(), |text| text.trim().as_bytes())
}
