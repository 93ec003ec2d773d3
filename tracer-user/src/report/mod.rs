//! Writes a run's results, as text or as JSON.

pub mod console;
pub mod files;
mod flood;
mod json;
mod rotated;
mod service;
mod status;
mod text;

use std::io::{self, Write};
use std::path::Path;

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pltrace_monitor::{Log, Observer, Spec, Summary, Violation, plural};

pub use self::service::ServiceLog;
pub use self::status::Status;
use crate::cli::{OutputFormat, Shared};
use crate::target::Target;

/// Results are written at the next flush, or once there are this many bytes of them.
const BUFFER_BYTES: usize = 64 << 10;

pub struct Reporter {
    spec: Spec,
    format: OutputFormat,
    palette: text::Palette,
    destination: Box<dyn Write>,
    pending: Vec<u8>,
    failure: Option<io::Error>,
    /// The status line or progress bar, which steps aside whenever something is written.
    footer: ProgressBar,
    /// The service writes through this, and not to the destination.
    pub service: Option<Box<ServiceLog>>,
}

impl Reporter {
    pub fn new(spec: &Spec, arguments: &Shared) -> Result<Self> {
        let (destination, is_coloured): (Box<dyn Write>, _) =
            match arguments.output.as_deref().filter(|&path| path != "-") {
                Some(path) => (Box::new(files::create(path)?), false),
                None => (Box::new(io::stdout()), AutoStream::choice(&io::stdout()) != ColorChoice::Never),
            };
        let (palette, footer) = (text::Palette::new(is_coloured), ProgressBar::hidden());
        Ok(Self {
            spec: spec.clone(),
            format: arguments.format,
            palette,
            destination,
            pending: Vec::new(),
            failure: None,
            footer,
            service: None,
        })
    }

    /// A bar for reading a trace of `length` bytes. It shows on a terminal, if that takes a while.
    pub fn show_progress(&mut self, length: Option<u64>) -> ProgressBar {
        self.footer = status::progress_bar(length);
        self.footer.clone()
    }

    pub fn ready(&mut self, targets: &[Target]) {
        if self.format == OutputFormat::Json {
            return self.write(|out, _| json::ready(out));
        }
        let names: Vec<_> = targets.iter().map(Target::to_string).collect();
        let events = self.spec.events().filter(|event| !event.sources.is_empty()).count();
        console::note(&format!("watching {} in {}", plural(events, "event"), names.join(", ")));
    }

    pub fn spec_is_valid(&mut self) -> Result<()> {
        match self.format {
            OutputFormat::Text => self.write(|out, reporter| text::valid(out, &reporter.spec)),
            OutputFormat::Json => self.write(|out, _| json::valid(out)),
        }
        self.finish()
    }

    /// `trace` tells the summaries of several traces apart.
    pub fn summary(&mut self, summary: &Summary, trace: Option<&Path>) -> Result<()> {
        match self.format {
            _ if let Some(service) = &mut self.service => service.summary(summary),
            OutputFormat::Text => {
                self.write(|out, reporter| text::summary(out, summary, trace, &reporter.palette))
            }
            OutputFormat::Json => self.write(|out, _| json::summary(out, summary, trace)),
        }
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        self.footer.finish_and_clear();
        self.flush();
        self.failure.take().map_or(Ok(()), Err).context("cannot write the results")
    }

    fn write(&mut self, write: impl FnOnce(&mut Vec<u8>, &Self) -> io::Result<()>) {
        let mut pending = std::mem::take(&mut self.pending);
        write(&mut pending, self).expect("writing to memory cannot fail");
        self.pending = pending;
        if self.pending.len() >= BUFFER_BYTES {
            self.flush();
        }
    }

    /// Returns false once the results cannot be written.
    pub fn flush(&mut self) -> bool {
        self.service.iter_mut().for_each(|service| service.flush());
        if !self.pending.is_empty() && self.failure.is_none() {
            let write = || self.destination.write_all(&self.pending).and_then(|()| self.destination.flush());
            self.failure = self.footer.suspend(write).err();
        }
        self.pending.clear();
        self.failure.is_none()
    }
}

/// Whatever was found before an error is still written.
impl Drop for Reporter {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

impl Observer for Reporter {
    fn violation(&mut self, violation: &Violation) {
        match self.format {
            _ if let Some(service) = &mut self.service => service.violation(violation, &self.spec),
            OutputFormat::Text => {
                self.write(|out, reporter| text::violation(out, violation, &reporter.spec, &reporter.palette))
            }
            OutputFormat::Json => {
                self.write(|out, reporter| json::violation(out, violation, &reporter.spec, None))
            }
        }
    }

    fn log(&mut self, log: &Log) {
        match self.format {
            _ if let Some(service) = &mut self.service => service.log(log),
            OutputFormat::Text => self.write(|out, reporter| text::log(out, log, &reporter.palette)),
            OutputFormat::Json => self.write(|out, _| json::log(out, log)),
        }
    }

    fn warning(&mut self, message: &str) {
        match self.format {
            _ if let Some(service) = &mut self.service => service.warning(message),
            OutputFormat::Text => self.write(|out, reporter| text::warning(out, message, &reporter.palette)),
            OutputFormat::Json => self.write(|out, _| json::warning(out, message)),
        }
    }
}
