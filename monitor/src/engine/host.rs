//! What the evaluator sees of the engine while it runs one rule.

use std::cell::Cell;

use pltrace_evaluator::{Context, Effect, Fault, Host, Time, Trail, Value, Variable};
use regex::Regex;
use smallvec::SmallVec;

use crate::{Event, EventId, Stamp};

/// Where a rule's instance keeps its state.
pub(super) trait Store {
    /// Sets `consulted` if the value comes from the event rather than from the instance.
    fn own(&self, slot: usize, consulted: &Cell<bool>) -> &Value;
    fn own_mut(&mut self, slot: usize) -> &mut Value;
    fn outer(&self, depth: u8, slot: usize) -> &Value;
    fn outer_mut(&mut self, depth: u8, slot: usize) -> &mut Value;
}

/// One event on its way through the scopes.
#[derive(Clone, Copy)]
pub(super) struct Occurrence<'a> {
    pub id: EventId,
    pub arguments: &'a [Value],
    pub stamp: Stamp,
    /// It was emitted by a rule whose verdicts would be suspect.
    pub is_doubtful: bool,
}

impl<'a> From<&Event<'a>> for Occurrence<'a> {
    #[inline(always)]
    fn from(&Event { id, arguments, stamp }: &Event<'a>) -> Self {
        Self { id, arguments, stamp, is_doubtful: false }
    }
}

/// What rules did to one instance.
#[derive(Default)]
pub(super) struct Results {
    pub changed: bool,
    /// They read something besides the instance's own state.
    pub consulted: Cell<bool>,
    pub done: bool,
    /// The current rule has read state that may predate the monitor.
    pub doubted: bool,
    pub started_clock: bool,
    /// The less common results, in order, each with `doubted` as it stood.
    pub findings: Vec<(Finding, bool)>,
}

pub(super) enum Finding {
    Violation { site: u32, message: Value },
    Log(Value),
    Effect(Effect, Vec<Value>),
    Emit(EventId, SmallVec<[Value; 3]>),
    OuterClockStarted { depth: u8, slot: u32 },
    Notice,
    Fault(Fault),
}

impl Results {
    #[inline(always)]
    pub fn begin(&mut self, Trail { changed, consulted, done, started_clock }: Trail) {
        (self.changed, self.consulted, self.done) = (changed, Cell::new(consulted), done);
        (self.doubted, self.started_clock) = (false, started_clock);
    }

    #[inline(always)]
    pub fn trail(&self) -> Trail {
        Trail {
            changed: self.changed,
            consulted: self.consulted.get(),
            done: self.done,
            started_clock: self.started_clock,
        }
    }

    pub fn find(&mut self, finding: Finding) {
        self.consulted.set(true);
        self.findings.push((finding, self.doubted));
    }
}

pub(super) struct RuleHost<'a, S> {
    pub store: S,
    pub occurrence: &'a Occurrence<'a>,
    pub point: u64,
    pub regexes: &'a [Regex],
    pub results: &'a mut Results,
}

impl<S: Store> Host for RuleHost<'_, S> {
    #[inline(always)]
    fn argument(&self, position: u32) -> &Value {
        self.results.consulted.set(true);
        &self.occurrence.arguments[position as usize]
    }

    #[inline(always)]
    fn own(&self, slot: u32) -> &Value {
        self.store.own(slot as usize, &self.results.consulted)
    }

    #[inline(always)]
    fn own_mut(&mut self, slot: u32) -> &mut Value {
        self.store.own_mut(slot as usize)
    }

    #[inline(never)]
    fn outer(&self, depth: u8, slot: u32) -> &Value {
        self.results.consulted.set(true);
        self.store.outer(depth, slot as usize)
    }

    #[inline(never)]
    fn outer_mut(&mut self, depth: u8, slot: u32) -> &mut Value {
        self.results.consulted.set(true);
        self.store.outer_mut(depth, slot as usize)
    }

    #[inline(always)]
    fn changed(&mut self) {
        self.results.changed = true;
    }

    fn clock_started(&mut self, clock: Variable) {
        match clock {
            Variable::Outer { depth, slot } => self.results.find(Finding::OuterClockStarted { depth, slot }),
            _ => self.results.started_clock = true,
        }
    }

    fn now(&self) -> Time {
        self.results.consulted.set(true);
        self.occurrence.stamp.time
    }

    fn context(&self, name: Context) -> Value {
        self.results.consulted.set(true);
        let stamp = self.occurrence.stamp;
        match name {
            Context::Pid => stamp.pid.into(),
            Context::Tid => stamp.tid.into(),
            Context::Time => stamp.time.into(),
            Context::Point => self.point.into(),
        }
    }

    fn matches(&self, regex: u32, text: &str) -> bool {
        self.regexes[regex as usize].is_match(text)
    }

    fn doubt(&mut self) {
        self.results.doubted = true;
    }

    fn violation(&mut self, site: u32, message: Value) {
        self.results.find(Finding::Violation { site, message });
    }

    fn log(&mut self, message: Value) {
        self.results.find(Finding::Log(message));
    }

    fn notice(&mut self) {
        self.results.find(Finding::Notice);
    }

    fn emit(&mut self, event: u32, arguments: &mut Vec<Value>) {
        self.results.find(Finding::Emit(EventId(event), arguments.drain(..).collect()));
    }

    fn effect(&mut self, effect: Effect, arguments: &[Value]) {
        self.results.find(Finding::Effect(effect, arguments.to_vec()));
    }

    #[inline(always)]
    fn done(&mut self) {
        self.results.done = true;
    }
}
