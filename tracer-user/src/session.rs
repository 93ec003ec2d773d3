//! One run of a monitor: its inputs are recorded and checked, and its results written.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result};
use pltrace_monitor::trace::{Batch, Recorder};
use pltrace_monitor::{Ending, Input, Monitor, Observer, Options, Spec, Verdict};

use crate::cli::Shared;
use crate::report::{Reporter, files};

pub struct Session<'a> {
    pub monitor: Monitor<Reporter>,
    recording: Option<(Recorder<BufWriter<File>>, &'a Path)>,
    stops_on_violation: bool,
    /// The inputs were cut short.
    has_stopped: bool,
    failure: Option<anyhow::Error>,
}

impl<'a> Session<'a> {
    pub fn new(spec: &Spec, arguments: &'a Shared, joined_late: bool, reporter: Reporter) -> Result<Self> {
        let open = |path: &'a Path| {
            let recorder =
                Recorder::new(BufWriter::with_capacity(256 << 10, files::create(path)?), spec, joined_late)?;
            anyhow::Ok((recorder, path))
        };
        let options = Options {
            joined_late,
            max_instances: arguments.max_instances as usize,
            stop_on_violation: arguments.stop_on_violation,
            ..Options::default()
        };
        Ok(Self {
            recording: arguments.record.as_deref().map(open).transpose()?,
            monitor: Monitor::with_options(spec, options, reporter),
            stops_on_violation: arguments.stop_on_violation,
            has_stopped: false,
            failure: None,
        })
    }

    /// Returns whether it wants more.
    #[inline(always)]
    pub fn apply(&mut self, input: &Input) -> bool {
        if self.recording.is_some() {
            self.write_recording(|recorder| recorder.record(input));
        }
        let outcome = self.monitor.apply(input);
        self.wants_more(outcome.is_ok())
    }

    /// Returns whether it wants more.
    pub fn apply_batch(&mut self, batch: &Batch) -> bool {
        if self.recording.is_some() {
            // A recording ends with the last input that was taken.
            batch.warnings().for_each(|warning| self.monitor.observer_mut().warning(warning));
            return batch.inputs().all(|input| self.apply(&input));
        }
        let outcome = self.monitor.apply_batch(batch);
        self.wants_more(outcome.is_ok())
    }

    fn wants_more(&mut self, is_within_limits: bool) -> bool {
        self.has_stopped |= !is_within_limits || self.stops_on_violation && self.monitor.violations() > 0;
        !self.has_stopped
    }

    #[inline(never)]
    fn write_recording(&mut self, write: impl FnOnce(&mut Recorder<BufWriter<File>>) -> std::io::Result<()>) {
        if let Some((recorder, path)) = &mut self.recording
            && let Err(error) = write(recorder).with_context(|| format!("cannot write {}", path.display()))
        {
            (self.failure, self.has_stopped) = (Some(error), true);
        }
    }

    /// Writes out what has been found so far. Returns whether it wants more.
    pub fn flush(&mut self) -> bool {
        self.write_recording(Recorder::flush);
        self.has_stopped |= !self.monitor.observer_mut().flush();
        !self.has_stopped
    }

    /// Gives the reporter back, for the next trace.
    pub fn finish(mut self, ending: Ending, trace: Option<&Path>) -> Result<(Verdict, Reporter)> {
        let ending = if self.has_stopped { Ending::Detached } else { ending };
        let time = self.monitor.now();
        self.write_recording(|recorder| recorder.finish(ending, time));
        if self.failure.is_some() {
            self.monitor.gap(None);
        }
        let summary = self.monitor.finish(ending);
        let mut reporter = self.monitor.into_observer();
        reporter.summary(&summary, trace)?;
        self.failure.map_or(Ok((summary.verdict, reporter)), Err)
    }
}
