//! Splits a CSV row into cells.

use std::ops::Range;

use super::lines::ending_length;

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
    /// A cell of several lines has text after its closing quote, which was more likely meant to open another.
    pub has_stray_quote: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(delimiter: u8, text: &'a mut Vec<u8>, cells: &'a mut Vec<Range<usize>>) -> Self {
        text.clear();
        cells.clear();
        Self { delimiter, text, cells, open: None, has_stray_quote: false }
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
            let unquoted = trim(&line[..end.unwrap_or(line.len())]);
            self.has_stray_quote |= is_quoted && !unquoted.is_empty();
            self.text.extend(unquoted);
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
