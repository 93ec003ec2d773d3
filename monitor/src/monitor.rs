//! The monitor: events go in, violations and a verdict come out.

use std::fmt;

use pltrace_evaluator::{Object, Share, Time, Value};
use smol_str::SmolStr;

use crate::engine::{Engine, Pending, Run};
use crate::trace::Batch;
use crate::{
    CheckpointError, Event, EventId, Input, Observer, Spec, Stamp, ValueType, checkpoint, limits, near_names,
    plural, quoted_list,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub indexing: Indexing,
    /// The program was running before the first event, so state that no event has written is unknown.
    pub joined_late: bool,
    pub max_instances: usize,
    /// [`Monitor::apply_batch`] takes no more inputs after the first violation.
    pub stop_on_violation: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            indexing: Indexing::Fast,
            joined_late: false,
            max_instances: limits::INSTANCES,
            stop_on_violation: false,
        }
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
    /// The share of the instances that the verdict covers, unless that is all of them.
    pub sample: Option<Share>,
}

/// Checks one stream of events against a spec. It holds all of its state, and reads no clock of its own.
pub struct Monitor<O> {
    engine: Engine,
    observer: O,
    options: Options,
    stopped: Option<LimitExceeded>,
    /// A clock was started, but no input had a time.
    is_timeless: bool,
}

impl<O: Observer> Monitor<O> {
    pub fn new(spec: &Spec, observer: O) -> Self {
        Self::with_options(spec, Options::default(), observer)
    }

    pub fn with_options(spec: &Spec, options: Options, mut observer: O) -> Self {
        let engine = Engine::new(spec, &options, &mut observer);
        Self { engine, observer, options, stopped: None, is_timeless: false }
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
    #[inline]
    pub fn feed(&mut self, event: &Event) -> Result<(), LimitExceeded> {
        self.apply(&Input::Event(*event))
    }

    /// Takes the next item of a trace or of a live run.
    #[inline]
    pub fn apply(&mut self, input: &Input) -> Result<(), LimitExceeded> {
        if let Input::Event(event) = input {
            assert_eq!(event.arguments.len(), self.spec().event_type(event.id).parameters.len());
        }
        self.unless_stopped(|engine, observer| engine.apply(input, observer))
    }

    /// Like [`Self::feed`], but where a rule asks the program, the event is put aside and returned.
    ///
    /// Until it is finished, the monitor may be given only events whose [`Claims`](crate::Claims) do not conflict with its own.
    /// In a sliced scope, and for a clock, [`Observer::ask`] is still called.
    pub fn begin(&mut self, event: &Event) -> Result<Option<Pending>, LimitExceeded> {
        self.unless_stopped(|engine, observer| engine.begin(event, observer))
    }

    /// Without an answer the rule stops, and the run is inconclusive.
    pub fn resume(
        &mut self,
        pending: Pending,
        answer: Option<Value>,
    ) -> Result<Option<Pending>, LimitExceeded> {
        self.unless_stopped(|engine, observer| engine.resume(pending, answer, observer))
    }

    /// The objects that are stored in variables, as opposed to being keys.
    pub fn stored_objects(&self) -> Vec<Object> {
        fn collect(value: &Value, objects: &mut Vec<Object>) {
            match value {
                Value::Object(object) => objects.push(*object),
                Value::Tuple(items) => items.iter().for_each(|item| collect(item, objects)),
                Value::Map(map) => map
                    .entries()
                    .into_iter()
                    .flat_map(|(key, value)| [key, value])
                    .for_each(|item| collect(item, objects)),
                _ => {}
            }
        }
        let mut objects = Vec::new();
        self.engine.visit_state(&mut |value| collect(value, &mut objects));
        objects
    }

    /// Takes a batch of a trace of the same spec, faster than [`Self::apply`] would take each input.
    pub fn apply_batch(&mut self, batch: &Batch) -> Result<(), LimitExceeded> {
        batch.warnings().for_each(|warning| self.observer.warning(warning));
        let is_enough: fn(&Run) -> bool =
            if self.options.stop_on_violation { |run| run.violations > 0 } else { |_| false };
        self.unless_stopped(|engine, observer| engine.apply_batch(batch, is_enough, observer))
    }

    /// Moves time on without an event, and fires the clocks that were due before `time`.
    pub fn advance_to(&mut self, time: Time) -> Result<(), LimitExceeded> {
        self.apply(&Input::Time(time))
    }

    #[inline(always)]
    fn unless_stopped<T>(
        &mut self,
        work: impl FnOnce(&mut Engine, &mut O) -> Result<T, LimitExceeded>,
    ) -> Result<T, LimitExceeded> {
        match &self.stopped {
            Some(limit) => Err(limit.clone()),
            None => work(&mut self.engine, &mut self.observer).inspect_err(|limit| self.stop(limit)),
        }
    }

    #[cold]
    fn stop(&mut self, limit: &LimitExceeded) {
        self.observer.warning(&format!("stopped at event {}: {limit}", self.engine.run.index));
        self.stopped = Some(limit.clone());
    }

    /// Says that events are missing here, and how many, if that is known.
    pub fn gap(&mut self, lost: Option<u64>) {
        self.engine.run.lose(lost);
    }

    /// Says that the next event given to [`Self::apply`] or [`Self::begin`] may be out of order, as [`Closeness`](crate::Closeness)
    /// tells. Its violations are suspect, and so are the later ones of the instances that it can change.
    pub fn doubt_order(&mut self) {
        self.engine.is_next_unordered = true;
    }

    /// Says that an event is coming whose time is known only within `bound`. The instances that it concerns become suspect
    /// if they have a clock due that near to it.
    pub fn doubt_clocks_near(&mut self, event: &Event, bound: Time) {
        self.engine.doubt_clocks_near(event, bound);
    }

    /// All of its state, for [`Self::restore`]. No event may be [put aside](Self::begin).
    pub fn checkpoint(&self) -> Vec<u8> {
        checkpoint::seal(self.identity(), &self.engine.state())
    }

    /// Goes on from a checkpoint of a monitor with the same spec and options. After an error it is as it was.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<(), CheckpointError> {
        self.engine.set_state(checkpoint::open(self.identity(), bytes)?);
        self.stopped = None;
        Ok(())
    }

    fn identity(&self) -> checkpoint::Identity {
        (self.spec().fingerprint(), self.options.joined_late, self.options.indexing == Indexing::Plain)
    }

    /// Fires the clocks that are due by now, raises `$end` if the run is complete, and gives the verdict.
    /// Call it once, last.
    pub fn finish(&mut self, ending: Ending) -> Summary {
        let now = self.now();
        self.is_timeless = now == Time::default() && self.events() > 1 && self.next_deadline().is_some();
        if self.is_timeless {
            self.observer.warning("time never moved, so no clock could fire; if the trace has times, see --timed and --time-field");
        }
        if self.advance_to(Time::from_nanos(now.nanos.saturating_add(1))).is_ok()
            && ending == Ending::Complete
        {
            let end =
                Event { id: EventId::END, arguments: &[], stamp: Stamp { time: now, ..Stamp::default() } };
            _ = self.unless_stopped(|engine, observer| engine.deliver(&end, observer));
        }
        self.engine.run.now = now;
        self.summary()
    }

    /// The verdict so far.
    pub fn summary(&self) -> Summary {
        let run = &self.engine.run;
        let counts: Vec<_> =
            self.spec().events().map(|event| (event.name.clone(), run.counts[event.id.index()])).collect();
        let doubts = [
            (run.lost > 0, format!("{} lost", plural(run.lost, "event"))),
            (run.has_uncounted_gap, "some events could not be seen or acted on".into()),
            (run.suspects > 0, plural(run.suspects, "suspect violation")),
            (run.faults > 0, format!("a rule stopped short {}", plural(run.faults, "time"))),
            (self.is_timeless, "time never moved".into()),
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
        let skipped = run.index - run.counts.iter().sum::<u64>();
        Summary {
            verdict,
            events: run.index,
            skipped,
            violations: run.violations,
            suspects: run.suspects,
            lost: run.lost,
            counts,
            doubts,
            sample: self.spec().sample(),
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
        self.engine.run.lost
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
}
