//! One run of a monitor: its inputs are recorded and checked, and its results written.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result};
use pltrace_monitor::trace::{Batch, Recorder};
use pltrace_monitor::{
    Action, Answer, Ending, Input, Log, Monitor, Observer, Options, Question, Spec, Time, Value, Verdict,
    Violation,
};

use crate::boundary::Boundary;
use crate::cli::Shared;
use crate::report::{Reporter, files};

pub struct Session<'a> {
    pub monitor: Monitor<Outlet>,
    recording: Option<(Recorder<BufWriter<File>>, &'a Path)>,
    stops_on_violation: bool,
    /// The inputs were cut short.
    has_stopped: bool,
    failure: Option<anyhow::Error>,
}

/// Where what the monitor finds, and what it does, go.
pub struct Outlet {
    pub reporter: Reporter,
    /// Only a live run has one.
    pub boundary: Option<Boundary>,
}

impl Outlet {
    /// What the program has said since the last input was recorded.
    pub fn answers(&mut self) -> Option<&mut Vec<Answer>> {
        self.boundary.as_mut()?.answers.as_mut()
    }
}

impl Observer for Outlet {
    fn violation(&mut self, violation: &Violation) {
        self.reporter.violation(violation);
    }

    fn log(&mut self, log: &Log) {
        self.reporter.log(log);
    }

    fn warning(&mut self, message: &str) {
        self.reporter.warning(message);
    }

    fn ask(&mut self, question: &Question) -> Option<Value> {
        self.boundary.as_mut()?.ask(Some(question))
    }

    fn act(&mut self, action: &Action) {
        self.boundary.iter_mut().for_each(|boundary| boundary.act(action));
    }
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
            monitor: Monitor::with_options(spec, options, Outlet { reporter, boundary: None }),
            stops_on_violation: arguments.stop_on_violation,
            has_stopped: false,
            failure: None,
        })
    }

    pub fn reporter(&mut self) -> &mut Reporter {
        &mut self.monitor.observer_mut().reporter
    }

    /// Returns whether it wants more.
    #[inline(always)]
    pub fn apply(&mut self, input: &Input) -> bool {
        if self.has_stopped {
            return false;
        }
        let outcome = self.monitor.apply(input);
        self.record(input);
        self.wants_more(outcome.is_ok())
    }

    /// An input comes after the answers that it needed.
    #[inline(always)]
    pub fn record(&mut self, input: &Input) {
        if self.recording.is_some() {
            let answers = self.monitor.observer_mut().answers().map(std::mem::take).unwrap_or_default();
            let mut inputs =
                answers.iter().map(|answer| Input::Answer(Time::default(), answer)).chain([*input]);
            self.write_recording(|recorder| inputs.try_for_each(|input| recorder.record(&input)));
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Returns whether it wants more.
    pub fn apply_batch(&mut self, batch: &Batch) -> bool {
        if self.recording.is_some() || self.has_stopped {
            // A recording ends with the last input that was taken.
            batch.warnings().for_each(|warning| self.reporter().warning(warning));
            return batch.inputs().all(|input| self.apply(&input));
        }
        let outcome = self.monitor.apply_batch(batch);

        self.wants_more(outcome.is_ok())
    }

    pub fn wants_more(&mut self, is_within_limits: bool) -> bool {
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
        self.has_stopped |= !self.reporter().flush();
        !self.has_stopped
    }

    /// Gives the reporter back, for the next trace.
    pub fn finish(self, ending: Ending, trace: Option<&Path>) -> Result<(Verdict, Reporter)> {
        self.finish_with(ending, trace, |_| false)
    }

    /// `last` comes between the rules of `$end` and the summary, and returns whether anything went wrong.
    pub fn finish_with(
        mut self,
        ending: Ending,
        trace: Option<&Path>,
        last: impl FnOnce(&mut Outlet) -> bool,
    ) -> Result<(Verdict, Reporter)> {
        let ending = if self.has_stopped { Ending::Detached } else { ending };
        let time = self.monitor.now();
        self.monitor.finish(ending);
        let has_failed = last(self.monitor.observer_mut());
        self.record(&if has_failed { Input::Gap(time, None) } else { Input::Time(time) });
        self.write_recording(|recorder| recorder.finish(ending, time));
        if self.failure.is_some() || has_failed {
            self.monitor.gap(None);
        }
        let summary = self.monitor.summary();
        let mut reporter = self.monitor.into_observer().reporter;
        reporter.summary(&summary, trace)?;
        self.failure.map_or(Ok((summary.verdict, reporter)), Err)
    }
}
