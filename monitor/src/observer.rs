//! What a monitor tells its user.

use std::sync::Arc;

use pltrace_evaluator::{Effect, Time, Value};
use smol_str::SmolStr;

use crate::{EventType, Span, Stamp};

/// Receives a monitor's results as they arise. A closure on [`Violation`] is one, and so is a `Vec` of them.
pub trait Observer {
    /// Suspect violations come here too.
    fn violation(&mut self, violation: &Violation);

    fn log(&mut self, _log: &Log) {}

    /// Says why the verdict may be inconclusive.
    fn warning(&mut self, _message: &str) {}

    /// Evaluates a system-side expression. Without an answer the rule stops, and the run is inconclusive.
    fn ask(&mut self, _question: &Question) -> Option<Value> {
        None
    }

    /// Performs `deny`, `exec`, a system-side statement or the like. A suspect rule never gets here.
    fn act(&mut self, _action: &Action) {}
}

impl<F: FnMut(&Violation)> Observer for F {
    fn violation(&mut self, violation: &Violation) {
        self(violation);
    }
}

impl Observer for Vec<Violation> {
    fn violation(&mut self, violation: &Violation) {
        self.push(violation.clone());
    }
}

#[derive(Clone, Debug)]
pub struct Violation {
    /// The name of the rule or automaton, or else its `file:line`.
    pub rule: Arc<str>,
    /// The action or transition that reported it.
    pub span: Span,
    pub message: String,
    /// The instance's keys and their values, outermost first.
    pub instance: Vec<(SmolStr, Value)>,
    pub event: SmolStr,
    /// The position in the input of the last event from outside, counted from 1.
    pub index: u64,
    pub time: Time,
    /// Events that the monitor did not see could explain it.
    pub is_suspect: bool,
    /// The instance's last events, oldest first. The last is the one that caused it.
    pub history: Vec<PastEvent>,
}

impl Violation {
    /// The value of one of the instance's keys.
    pub fn key(&self, name: &str) -> Option<&Value> {
        self.instance.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PastEvent {
    pub name: SmolStr,
    pub arguments: Vec<(SmolStr, Value)>,
    pub index: u64,
    pub stamp: Stamp,
}

impl PastEvent {
    pub(crate) fn new(event: &EventType, arguments: &[Value], index: u64, stamp: Stamp) -> Self {
        let names = event.parameters.iter().map(|parameter| parameter.name.clone());
        Self {
            name: event.name.clone(),
            arguments: names.zip(arguments.iter().cloned()).collect(),
            index,
            stamp,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Log {
    pub message: String,
    pub index: u64,
    pub time: Time,
}

/// A system-side expression that a rule is waiting for.
#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    /// See [`Spec::call`](crate::Spec::call).
    pub number: u32,
    /// The expression as the spec has it.
    pub call: &'a str,
    /// The values in it that the monitor knows, from left to right.
    pub arguments: &'a [Value],
    pub stamp: Stamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Action<'a> {
    pub effect: Effect,
    /// A system-side statement, as the spec has it.
    pub call: Option<&'a str>,
    pub arguments: &'a [Value],
    pub stamp: Stamp,
}
