//! The monitor: events go in, violations and a verdict come out.

use std::fmt;

use pltrace_evaluator::{Time, Value};
use smol_str::SmolStr;

use crate::engine::Engine;
use crate::trace::Batch;
use crate::{
    Event, EventId, Input, Observer, Spec, Stamp, ValueType, limits, near_names, plural, quoted_list,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub indexing: Indexing,
    /// The program was running before the first event, so state that no event has written is unknown.
    pub joined_late: bool,
    pub max_instances: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { indexing: Indexing::Fast, joined_late: false, max_instances: limits::INSTANCES }
    }
}

/// How a monitor finds the instances that an event concerns. Both give the same verdicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexing {
    /// Hash indexes, and slices that share state.
    Fast,
    /// The language's definition, followed to the letter: look at every instance, and keep every combination.
    Plain,
}

/// The monitor has stopped, and its verdict can be no better than inconclusive.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LimitExceeded {
    #[error("more than {0} instances are live; end them with `Done`, or raise the limit")]
    Instances(usize),
    #[error(
        "more than {limit} emitted or clock events followed one input, the last of them `{event}`; the spec may loop"
    )]
    Cascade { event: SmolStr, limit: u64 },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SendError {
    #[error("the spec has no event `{name}`{}", hint(near))]
    UnknownEvent { name: String, near: Vec<String> },
    #[error("`{event}` takes ({parameters}), but was given {given}")]
    WrongArguments { event: SmolStr, parameters: String, given: String },
    #[error(transparent)]
    Limit(#[from] LimitExceeded),
}

fn hint(near: &[String]) -> String {
    if near.is_empty() { String::new() } else { format!("; did you mean {}?", quoted_list(near, "or")) }
}

/// Why the events stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The trace ended, or every target exited. `$end` is raised.
    Complete,
    /// The program goes on unobserved.
    Detached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Holds,
    Violated,
    Inconclusive,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Holds => "holds",
            Self::Violated => "violated",
            Self::Inconclusive => "inconclusive",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Summary {
    pub verdict: Verdict,
    /// All input events, declared or not.
    pub events: u64,
    /// Input events that the spec does not declare.
    pub skipped: u64,
    pub violations: u64,
    pub suspects: u64,
    pub lost: u64,
    pub counts: Vec<(SmolStr, u64)>,
    /// What keeps the verdict from being sure, if anything.
    pub doubts: Vec<String>,
}

/// Checks one stream of events against a spec. It holds all of its state, and reads no clock of its own.
pub struct Monitor<O> {
    engine: Engine,
    observer: O,
    counts: Vec<u64>,
    lost: u64,
    has_uncounted_gap: bool,
    stopped: Option<LimitExceeded>,
}

impl<O: Observer> Monitor<O> {
    pub fn new(spec: &Spec, observer: O) -> Self {
        Self::with_options(spec, Options::default(), observer)
    }

    pub fn with_options(spec: &Spec, options: Options, mut observer: O) -> Self {
        let (engine, counts) = (Engine::new(spec, &options, &mut observer), vec![0; spec.model.events.len()]);
        Self { engine, observer, counts, lost: 0, has_uncounted_gap: false, stopped: None }
    }

    /// Delivers an event by name, at the time of the last one or of [`Self::advance_to`].
    pub fn send(&mut self, name: &str, arguments: &[Value]) -> Result<(), SendError> {
        let spec = self.engine.spec();
        let Some(event) = spec.event(name) else {
            let near = near_names(name, spec.events().map(|event| &*event.name));
            return Err(SendError::UnknownEvent {
                name: name.into(),
                near: near.into_iter().map(String::from).collect(),
            });
        };
        let fitted = event
            .parameters
            .iter()
            .zip(arguments)
            .map(|(parameter, value)| parameter.value_type.admit(value.clone()));
        let fitted: Option<smallvec::SmallVec<[Value; 4]>> = fitted.collect();
        let Some(arguments) = fitted.filter(|_| arguments.len() == event.parameters.len()) else {
            let described = event.parameters.iter().map(|parameter| match parameter.value_type {
                ValueType::Any => parameter.name.to_string(),
                other => format!("{}: {}", parameter.name, other.described()),
            });
            let given =
                format!("({})", arguments.iter().map(Value::type_name).collect::<Vec<_>>().join(", "));
            return Err(SendError::WrongArguments {
                event: event.name.clone(),
                parameters: described.collect::<Vec<_>>().join(", "),
                given,
            });
        };
        let stamp = Stamp { time: self.now(), ..Stamp::default() };
        Ok(self.feed(&Event { id: event.id, arguments: &arguments, stamp })?)
    }

    /// Delivers an event whose arguments already have their parameters' types.
    ///
    /// # Panics
    /// If it has the wrong number of arguments.
    #[inline(always)]
    pub fn feed(&mut self, event: &Event) -> Result<(), LimitExceeded> {
        assert_eq!(event.arguments.len(), self.engine.spec().event_type(event.id).parameters.len());
        self.count(event.stamp.time)?;
        self.counts[event.id.index()] += 1;
        let outcome = self.engine.deliver(event, &mut self.observer);
        self.note(outcome)
    }

    /// Takes the next item of a trace.
    #[inline(always)]
    pub fn apply(&mut self, input: &Input) -> Result<(), LimitExceeded> {
        match *input {
            Input::Event(ref event) => self.feed(event),
            Input::Undeclared(time) => self.count(time),
            Input::Time(time) => self.advance_to(time),
            Input::Point(time, point) => self.advance_to(time).map(|()| self.engine.run.point = point),
            Input::Gap(time, lost) => self.advance_to(time).map(|()| self.gap(lost)),
        }
    }

    #[inline(always)]
    fn count(&mut self, time: Time) -> Result<(), LimitExceeded> {
        self.advance_to(time)?;
        self.engine.run.index += 1;
        Ok(())
    }

    /// Moves time on without an event, and fires the clocks that were due before `time`.
    #[inline(always)]
    pub fn advance_to(&mut self, time: Time) -> Result<(), LimitExceeded> {
        if let Some(limit) = &self.stopped {
            return Err(limit.clone());
        }
        self.engine.run.now = time;
        let outcome = self.engine.advance(time, &mut self.observer);
        self.note(outcome)
    }

    #[inline(always)]
    fn note(&mut self, outcome: Result<(), LimitExceeded>) -> Result<(), LimitExceeded> {
        outcome.inspect_err(|limit| self.stop(limit))
    }

    #[cold]
    fn stop(&mut self, limit: &LimitExceeded) {
        self.observer.warning(&format!("stopped at event {}: {limit}", self.engine.run.index));
        self.stopped = Some(limit.clone());
    }

    /// Says that events are missing here, and how many, if that is known.
    pub fn gap(&mut self, lost: Option<u64>) {
        self.lost = self.lost.saturating_add(lost.unwrap_or_default());
        self.has_uncounted_gap |= lost.is_none();
        self.engine.run.mark_gap();
    }

    /// Fires the clocks that are due by now, raises `$end` if the run is complete, and gives the verdict.
    /// Call it once, last.
    pub fn finish(&mut self, ending: Ending) -> Summary {
        let now = self.now();
        if now == Time::default() && self.events() > 1 && self.next_deadline().is_some() {
            self.observer.warning("time never moved, so no clock could fire; if the trace has times, see --timed and --time-field");
        }
        if self.advance_to(Time::from_nanos(now.nanos.saturating_add(1))).is_ok()
            && ending == Ending::Complete
        {
            let end =
                Event { id: EventId::END, arguments: &[], stamp: Stamp { time: now, ..Stamp::default() } };
            let outcome = self.engine.deliver(&end, &mut self.observer);
            _ = self.note(outcome);
        }
        self.engine.run.now = now;
        self.summary()
    }

    /// The verdict so far.
    pub fn summary(&self) -> Summary {
        let run = &self.engine.run;
        let counts: Vec<_> =
            self.spec().events().map(|event| (event.name.clone(), self.counts[event.id.index()])).collect();
        let doubts = [
            (self.lost > 0, format!("{} lost", plural(self.lost, "event"))),
            (self.has_uncounted_gap, "some events could not be seen".into()),
            (run.suspects > 0, plural(run.suspects, "suspect violation")),
            (run.faults > 0, format!("a rule stopped short {}", plural(run.faults, "time"))),
            (self.stopped.is_some(), "a limit was reached".into()),
            (counts.iter().all(|&(_, count)| count == 0), "no declared event was seen".into()),
        ];
        let doubts: Vec<_> =
            doubts.into_iter().filter_map(|(applies, doubt)| applies.then_some(doubt)).collect();
        let verdict = match run.violations {
            0 if doubts.is_empty() => Verdict::Holds,
            0 => Verdict::Inconclusive,
            _ => Verdict::Violated,
        };
        let skipped = run.index - self.counts.iter().sum::<u64>();
        Summary {
            verdict,
            events: run.index,
            skipped,
            violations: run.violations,
            suspects: run.suspects,
            lost: self.lost,
            counts,
            doubts,
        }
    }

    pub fn spec(&self) -> &Spec {
        self.engine.spec()
    }

    pub fn now(&self) -> Time {
        self.engine.run.now
    }

    /// No clock fires before this. A live user calls [`Self::advance_to`] once it has passed.
    pub fn next_deadline(&self) -> Option<Time> {
        self.engine.next_deadline()
    }

    pub fn events(&self) -> u64 {
        self.engine.run.index
    }

    pub fn violations(&self) -> u64 {
        self.engine.run.violations
    }

    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// What the monitor keeps: instances, and for a sliced scope its slices and the keys seen.
    pub fn live_instances(&self) -> usize {
        self.engine.run.instances.saturating_sub(1)
    }

    pub fn observer(&self) -> &O {
        &self.observer
    }

    pub fn observer_mut(&mut self) -> &mut O {
        &mut self.observer
    }

    pub fn into_observer(self) -> O {
        self.observer
    }

    /// Prepares for inputs that will be applied next. It changes nothing but the processor's caches.
    pub fn expect(&self, batch: &Batch) {
        if self.engine.is_large() {
            self.engine.warm(
                batch
                    .inputs()
                    .filter_map(|input| if let Input::Event(event) = input { Some(event) } else { None }),
            );
        }
    }
}
