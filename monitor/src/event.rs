//! Events: what a spec declares, and what a monitor is fed.

pub use pltrace_evaluator::ValueType;
use std::collections::VecDeque;

use pltrace_evaluator::shortcut::Shortcut;
use pltrace_evaluator::{Object, Share, Time, Value};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::syntax::ast::{Expression, Source};
use crate::{Extraction, Span};

/// One of a spec's events. Find it with [`Spec::event`](crate::Spec::event).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventId(pub(crate) u32);

impl EventId {
    pub(crate) const END: Self = Self(0);
    /// `$exit(pid)`.
    pub const EXIT: Self = Self(1);

    /// See [`Spec::input`](crate::Spec::input).
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub struct EventType {
    pub id: EventId,
    pub name: SmolStr,
    pub span: Span,
    pub component: Option<SmolStr>,
    /// The declared parameters, then the fields that rules read from them.
    pub parameters: Vec<Parameter>,
    pub sources: Vec<Source>,
    /// By source, for those whose `where` and `when` are in the language of rules.
    pub extractions: Vec<Option<Extraction>>,
    /// False for `$end`, `$exit` and clock events.
    pub is_declared: bool,
    /// Some rule emits it.
    pub is_emitted: bool,
    /// Its thread must wait until its rules are done.
    pub blocks: bool,
    /// With `deny` or `throw`.
    pub may_be_denied: bool,
    /// It can set off a system-side call.
    pub has_calls: bool,
    /// If it blocks, what its thread can do by itself.
    pub shortcut: Option<Shortcut>,
    /// It is to be dropped unless the argument at this position is in the share.
    pub sample: Option<(usize, Share)>,
    /// See [`Spec::for_components`](crate::Spec::for_components).
    pub is_elsewhere: bool,
}

impl EventType {
    /// Whether [sampling](Self::sample) drops an event with these arguments.
    #[inline(always)]
    pub fn leaves_out(&self, arguments: &[Value]) -> bool {
        self.sample.is_some_and(|(key, share)| !share.includes(&arguments[key]))
    }
}

#[derive(Clone, Debug)]
pub struct Parameter {
    /// For a field, its path, such as `card.number`.
    pub name: SmolStr,
    pub value_type: ValueType,
    /// For a field, how to reach it from a declared parameter.
    pub field: Option<Expression>,
}

/// When and where an event happened. A pid or tid of zero is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub time: Time,
    pub pid: u32,
    pub tid: u32,
}

/// One occurrence of an event.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    pub id: EventId,
    /// One for each of the event type's parameters.
    pub arguments: &'a [Value],
    pub stamp: Stamp,
}

/// One item of a trace or of a live run.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    Event(Event<'a>),
    /// An event that the spec does not declare. It takes an index, and moves time on.
    Undeclared(Time),
    /// Time has moved on without an event.
    Time(Time),
    /// A time point begins: the next events have this `$point`.
    Point(Time, u64),
    /// Events are missing here: this many, if that is known.
    Gap(Time, Option<u64>),
    /// No later input names this object, so the instances that then cannot report are freed.
    Death(Time, Object),
    /// What the program said to a question of the inputs that follow.
    Answer(Time, &'a Answer),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The expression as the spec has it, or the name of a block.
    pub call: String,
    /// Absent if the call failed.
    pub value: Option<Value>,
    /// It is an action's, and is there only for its cost.
    pub is_action: bool,
    /// The processor time that the call took, if that is known.
    pub cpu_nanos: u64,
}

impl Answer {
    /// Another spec than the recorded one may ask less, so those before it are passed over.
    pub(crate) fn take(recorded: &mut VecDeque<Self>, question: &str) -> Option<Self> {
        std::iter::from_fn(|| recorded.pop_front())
            .find(|answer| !answer.is_action && answer.call == question)
    }
}

impl Input<'_> {
    #[inline(always)]
    pub(crate) fn time(&self) -> Time {
        match *self {
            Self::Event(event) => event.stamp.time,
            Self::Undeclared(time)
            | Self::Time(time)
            | Self::Point(time, _)
            | Self::Gap(time, _)
            | Self::Answer(time, _)
            | Self::Death(time, _) => time,
        }
    }
}
