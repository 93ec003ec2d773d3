//! Splits a stream into lines, whichever way they end, and counts them.

use std::io::{self, Read};

use super::batch::PlainEvent;
use super::window::Window;
use super::{Batch, Malformed, TraceError};
use crate::limits;

const READ_BYTES: usize = 128 << 10;

pub(super) struct Lines<R> {
    reader: R,
    buffer: Vec<u8>,
    /// The buffer holds whole lines from `start` to `whole`, and then part of one up to `filled`.
    start: usize,
    whole: usize,
    filled: usize,
    /// The number of the last line taken.
    number: u64,
    is_exhausted: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> Result<Self, TraceError> {
        let mut lines = Self {
            reader,
            buffer: vec![0; READ_BYTES],
            start: 0,
            whole: 0,
            filled: 0,
            number: 0,
            is_exhausted: false,
        };
        lines.read_more()?;
        match lines.buffer[..lines.filled] {
            [0xEF, 0xBB, 0xBF, ..] => lines.start = 3,
            [0x1F, 0x8B, ..] => {
                return Err(io::Error::other("it is compressed; pipe it through `zcat`").into());
            }
            ref start if start.iter().take(4).any(|&byte| byte == 0) || start.starts_with(b"PK\x03\x04") => {
                return Err(io::Error::other("it is not UTF-8 text; save it as UTF-8").into());
            }
            _ => {}
        }
        Ok(lines)
    }

    /// Reads until there is at least one more whole line. Returns false, once, after the last has been read.
    pub fn read_more(&mut self) -> Result<bool, TraceError> {
        if self.is_exhausted {
            return Ok(false);
        }
        self.buffer.copy_within(self.start..self.filled, 0);
        (self.whole, self.filled, self.start) = (self.whole - self.start, self.filled - self.start, 0);
        loop {
            if self.filled > limits::LINE_BYTES {
                self.number += 1;
                return Err(self.malformed(format!("it is longer than {} MiB", limits::LINE_BYTES >> 20)));
            }
            self.buffer.resize(self.buffer.len().max(self.filled + READ_BYTES / 2), 0);
            // Every line must have a whole window.
            let room = self.buffer.len() - Window::BYTES;
            let searched = self.filled.saturating_sub(1).max(self.whole);
            match self.reader.read(&mut self.buffer[self.filled..room]) {
                Ok(0) => {
                    self.is_exhausted = true;
                    self.buffer[self.filled] = b'\n';
                    self.filled += 1;
                }
                Ok(length) => self.filled += length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error.into()),
            }
            // A carriage return at the very end may be half of a line ending.
            let fresh = &self.buffer[searched..self.filled];
            if let Some(end) = memchr::memrchr2(b'\n', b'\r', fresh.strip_suffix(b"\r").unwrap_or(fresh)) {
                self.whole = searched + end + 1;
                return Ok(true);
            }
        }
    }
}

impl<R> Lines<R> {
    /// The whole lines that have been read and not taken. It ends with a line ending.
    #[inline(always)]
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.whole]
    }

    /// Whether [`Self::unread`] holds all that is left.
    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }

    /// Takes `lines` lines that fill `bytes` bytes with their endings.
    #[inline(always)]
    pub fn skip(&mut self, bytes: usize, lines: u64) {
        self.start += bytes;
        self.number += lines;
    }

    /// Takes lines into `batch` for as long as `read` can, which returns how far it has read. Returns whether it took any.
    #[inline(never)]
    pub fn take_each(
        &mut self,
        batch: &mut Batch,
        read: impl Fn(Window, PlainEvent) -> Option<usize>,
    ) -> bool {
        let mut rest = &self.buffer[self.start..self.whole + Window::BYTES - 1];
        let lines = batch.extend_plainly(|event| {
            // Finding the line's end on its own lets the processor start on the next line before it has read this.
            let window = Window(rest.first_chunk()?);
            let feed = window.line_feed()?;
            let end = read(window, event)?;
            if feed.wrapping_sub(end) > usize::from(window.byte(end) == b'\r') {
                return None;
            }
            rest = &rest[feed + 1..];
            Some(())
        });
        self.skip(self.whole + Window::BYTES - 1 - rest.len() - self.start, lines as u64);
        lines > 0
    }

    /// The next whole line, without its ending.
    #[inline(always)]
    pub fn next(&mut self) -> Option<&[u8]> {
        let length = memchr::memchr2(b'\n', b'\r', self.unread())?;
        Some(self.take(length, 1))
    }

    /// The next record, which goes on for as many lines as `is_open` says: it is given each line in turn.
    /// Afterwards, errors carry the number of its last line.
    pub fn next_record(
        &mut self,
        mut is_open: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<&[u8]>, Malformed> {
        let (unread, mut start, mut lines) = (self.unread(), 0, 0);
        while let Some(end) = memchr::memchr2(b'\n', b'\r', &unread[start..]).map(|length| start + length) {
            lines += 1;
            if !is_open(&unread[start..end]) {
                return Ok(Some(self.take(end, lines)));
            }
            start = end + ending_length(&unread[end..]);
        }
        if self.is_exhausted && lines > 0 {
            self.number += 1;
            return Err("a quote or a bracket that opens here is never closed".into());
        }
        Ok(None)
    }

    #[inline(always)]
    fn take(&mut self, length: usize, lines: u64) -> &[u8] {
        let start = self.start;
        self.skip(length + ending_length(&self.unread()[length..]), lines);
        &self.buffer[start..start + length]
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn malformed(&self, message: Malformed) -> TraceError {
        TraceError::Malformed { line: self.number, message }
    }
}

/// The length of the line ending that `bytes` starts with.
#[inline(always)]
pub(super) fn ending_length(bytes: &[u8]) -> usize {
    1 + usize::from(bytes.starts_with(b"\r\n"))
}
