//! Reads traces in any of the three formats, and writes recordings.
//!
//! ```
//! use pltrace_monitor::trace::{Format, Trace};
//! use pltrace_monitor::{Spec, Verdict};
//!
//! let spec = Spec::parse(
//!     r#"events { pay(int cents); }
//!        rules { pay(cents) \ cents < 0 -> violation("paid {cents}"); }"#,
//! )?;
//! let trace = Trace::new(&spec, "pay,250\npay,-1\n".as_bytes(), &Format::Csv.into())?;
//! let (summary, violations) = trace.check(Vec::new())?;
//! assert_eq!(summary.verdict, Verdict::Violated);
//! assert_eq!((violations[0].index, &*violations[0].message), (2, "paid -1"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod cells;
mod csv;
mod csv_plain;
mod csv_rows;
mod forms;
mod json;
mod json_fields;
mod json_plain;
mod lines;
mod monpoly;
mod names;
mod recording;
mod window;

use std::io::{self, Read};
use std::path::Path;

pub use self::batch::Batch;
pub(crate) use self::batch::Entry;
use self::lines::Lines;
use self::names::Names;
pub use self::recording::{Json, RECORDING_VERSION, Recorder};
use crate::{Ending, Monitor, Observer, Options, Spec, Summary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    JsonLines,
    Csv,
    MonPoly,
}

impl Format {
    /// The format that a file's extension stands for.
    pub fn of(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_ascii_lowercase() {
            "jsonl" | "ndjson" | "json" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Csv),
            "log" => Some(Self::MonPoly),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct TraceOptions {
    pub format: Format,
    /// The JSON field or CSV column that names the event.
    pub event_field: String,
    /// The one that holds its time. Unless this is given, it is `time`, and may be absent.
    pub time_field: Option<String>,
    /// In CSV without a header, the last cell is the time.
    pub timed: bool,
}

impl From<Format> for TraceOptions {
    fn from(format: Format) -> Self {
        Self { format, event_field: "event".into(), time_field: None, timed: false }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("line {line}: {message}")]
    Malformed { line: u64, message: String },
}

/// What is wrong with a line.
type Malformed = String;

/// A trace being read. Its memory does not grow with the trace.
pub struct Trace<R> {
    lines: Lines<R>,
    names: Names,
    parser: Parser,
    batch: Batch,
    /// It is reported once the lines before it have been taken.
    failure: Option<TraceError>,
}

enum Parser {
    Json(json::Parser),
    Csv(csv::Parser),
    MonPoly(monpoly::Parser),
}

impl<R: Read> Trace<R> {
    pub fn new(spec: &Spec, reader: R, options: &TraceOptions) -> Result<Self, TraceError> {
        let (mut lines, spec) = (Lines::new(reader)?, &mut spec.clone());
        let parser = match options.format {
            Format::JsonLines => Parser::Json(json::Parser::new(spec, options, &mut lines)?),
            Format::Csv => Parser::Csv(csv::Parser::new(options)),
            Format::MonPoly => Parser::MonPoly(monpoly::Parser::default()),
        };
        Ok(Self { lines, names: Names::new(spec), parser, batch: Batch::default(), failure: None })
    }

    /// The spec to check it with, which is sampled if a recording was.
    pub fn spec(&self) -> &Spec {
        &self.names.spec
    }

    pub(crate) fn is_recording(&self) -> bool {
        matches!(&self.parser, Parser::Json(parser) if parser.is_recording())
    }

    /// Whether this is a recording of a program that was already running. See [`Options::joined_late`].
    pub fn joined_late(&self) -> bool {
        matches!(&self.parser, Parser::Json(parser) if parser.joined_late())
    }

    /// How the trace ended, once it has been read to its end.
    pub fn ending(&self) -> Ending {
        if let Parser::Json(parser) = &self.parser { parser.ending() } else { Ending::Complete }
    }

    /// The next inputs. It waits for more only if it has none, so a pipe is checked as it arrives.
    pub fn next_batch(&mut self) -> Result<Option<&Batch>, TraceError> {
        self.batch.clear();
        while self.batch.is_empty() {
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            let (lines, names, batch) = (&mut self.lines, &mut self.names, &mut self.batch);
            let parsed = match &mut self.parser {
                Parser::Json(parser) => parser.parse(lines, names, batch),
                Parser::Csv(parser) => parser.parse(lines, names, batch),
                Parser::MonPoly(parser) => parser.parse(lines, names, batch),
            };
            self.failure = parsed.err().map(|message| self.lines.malformed(message));
            if self.failure.is_none() && self.batch.is_empty() && !self.lines.read_more()? {
                break;
            }
        }
        Ok((!self.batch.is_empty()).then_some(&self.batch))
    }

    /// Checks the whole trace with a new monitor, and gives the observer back.
    pub fn check<O: Observer>(mut self, observer: O) -> Result<(Summary, O), TraceError> {
        let options = Options { joined_late: self.joined_late(), ..Options::default() };
        let mut monitor = Monitor::with_options(&self.names.spec, options, observer);
        while let Some(batch) = self.next_batch()? {
            if monitor.apply_batch(batch).is_err() {
                break;
            }
        }
        Ok((monitor.finish(self.ending()), monitor.into_observer()))
    }
}
