//! Parametric state machines built in Rust, over the user's own types.

use std::collections::HashMap;
use std::fmt::{Debug, Write};
use std::hash::Hash;

use pltrace_evaluator::Value;
use smallvec::SmallVec;

use crate::{Event, EventId, LimitExceeded, Monitor, Options, Spec, Stamp, Violation, limits};

/// A state machine with one instance for each combination of its parameters' values, as in a `foreach`.
///
/// States and events are any values that can be compared, and keys any that can be hashed.
///
/// ```
/// use pltrace_monitor::StateMachine;
///
/// #[derive(Clone, Debug, PartialEq, Eq, Hash)]
/// enum Id { List(&'static str), Cursor(u32) }
///
/// let mut misused = Vec::new();
/// let mut monitor = StateMachine::starting_in("unrelated")
///     .event("create", ["list", "cursor"])
///     .event("update", ["list"])
///     .event("next", ["cursor"])
///     .transition("unrelated", "create", "valid")
///     .transition("valid", "update", "stale")
///     .transition("stale", "next", "broken")
///     .bad("broken")
///     .monitor(|found| misused.push(found.key("list").cloned()))?;
///
/// monitor.send("create", [Id::List("orders"), Id::Cursor(1)])?;
/// monitor.send("create", [Id::List("users"), Id::Cursor(2)])?;
/// monitor.send("update", [Id::List("users")])?;
/// monitor.send("next", [Id::Cursor(1)])?;
/// monitor.send("next", [Id::Cursor(2)])?;
/// assert_eq!(misused, [Some(Id::List("users"))]);
/// # Ok::<(), pltrace_monitor::MachineError>(())
/// ```
#[derive(Clone, Debug)]
pub struct StateMachine<S, E> {
    /// The first is the start.
    states: Vec<S>,
    parameters: Vec<String>,
    /// Each with the positions of its parameters.
    events: Vec<(E, Vec<usize>)>,
    transitions: Vec<(usize, E, usize)>,
    bad: Vec<usize>,
    options: Options,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum MachineError {
    #[error("event {0} is not declared")]
    UnknownEvent(String),
    #[error("event {0} is declared twice, or names one parameter twice")]
    Duplicate(String),
    #[error("event {event} takes {expected} keys, but was given {given}")]
    WrongKeys { event: String, expected: usize, given: usize },
    #[error("no transition's event has the parameter `{0}`, so no instance could ever be complete")]
    UnusedParameter(String),
    #[error("a state machine has at most {} parameters, and must fit in a spec", limits::KEYS)]
    TooLarge,
    #[error(transparent)]
    Limit(#[from] LimitExceeded),
}

/// An instance that has entered a bad state.
#[derive(Debug)]
pub struct Match<'a, S, E, K> {
    pub state: &'a S,
    pub event: &'a E,
    /// The event's position among all that were sent, counted from 1.
    pub index: u64,
    /// Each parameter with its value.
    pub binding: Vec<(&'a str, &'a K)>,
}

impl<'a, S, E, K> Match<'a, S, E, K> {
    pub fn key(&self, parameter: &str) -> Option<&'a K> {
        self.binding.iter().find(|(name, _)| *name == parameter).map(|&(_, key)| key)
    }
}

/// Adds `item` to `list` unless it is there.
fn position_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl<S: PartialEq, E: PartialEq + Debug> StateMachine<S, E> {
    pub fn starting_in(state: S) -> Self {
        let options = Options::default();
        Self {
            states: vec![state],
            parameters: vec![],
            events: vec![],
            transitions: vec![],
            bad: vec![],
            options,
        }
    }

    /// Declares an event, and the parameters that its keys are values of.
    pub fn event<'a>(mut self, event: E, parameters: impl IntoIterator<Item = &'a str>) -> Self {
        let positions =
            parameters.into_iter().map(|name| position_in(&mut self.parameters, name.into())).collect();
        self.events.push((event, positions));
        self
    }

    /// The first transition that matches is taken. With none, the state stays.
    pub fn transition(mut self, from: S, event: E, to: S) -> Self {
        let (from, to) = (position_in(&mut self.states, from), position_in(&mut self.states, to));
        self.transitions.push((from, event, to));
        self
    }

    /// Each transition into this state is a match.
    pub fn bad(mut self, state: S) -> Self {
        self.bad.push(position_in(&mut self.states, state));
        self
    }

    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub fn monitor<K, F>(self, on_match: F) -> Result<MachineMonitor<S, E, K, F>, MachineError>
    where
        K: Clone + Eq + Hash,
        F: FnMut(Match<S, E, K>),
    {
        let spec = Spec::parse(&self.spec_text()?).map_err(|_| MachineError::TooLarge)?;
        let (ids, monitor) = (
            spec.events().map(|event| event.id).collect(),
            Monitor::with_options(&spec, self.options, Vec::new()),
        );
        Ok(MachineMonitor {
            machine: self,
            ids,
            monitor,
            keys: Vec::new(),
            numbers: HashMap::default(),
            on_match,
        })
    }

    fn position_of(&self, event: &E) -> Result<usize, MachineError> {
        self.events
            .iter()
            .position(|(known, _)| known == event)
            .ok_or_else(|| MachineError::UnknownEvent(format!("{event:?}")))
    }

    /// The machine as a spec, so that the one engine runs it. Everything is named by its position.
    fn spec_text(&self) -> Result<String, MachineError> {
        let keys = |positions: &mut dyn Iterator<Item = usize>| {
            positions.map(|position| format!("k{position}")).collect::<Vec<_>>().join(", ")
        };
        let mut text = String::from("events {");
        for (number, (event, positions)) in self.events.iter().enumerate() {
            if self.position_of(event)? != number
                || (1..positions.len()).any(|end| positions[..end].contains(&positions[end]))
            {
                return Err(MachineError::Duplicate(format!("{event:?}")));
            }
            _ = writeln!(text, "e{number}({});", keys(&mut positions.iter().copied()));
        }
        _ = writeln!(
            text,
            "}} foreach ({}) {{ automaton machine {{ start s0;",
            keys(&mut (0..self.parameters.len()))
        );
        let mut unused: Vec<_> = (0..self.parameters.len()).collect();
        for (from, event, to) in &self.transitions {
            let event = self.position_of(event)?;
            unused.retain(|parameter| !self.events[event].1.contains(parameter));
            let action = if self.bad.contains(to) { format!(r"\ \ violation({to})") } else { String::new() };
            _ = writeln!(text, "s{from} -> s{to} [e{event} {action}];");
        }
        unused.first().map_or(Ok(text + "} }"), |&parameter| {
            Err(MachineError::UnusedParameter(self.parameters[parameter].clone()))
        })
    }
}

/// A running [`StateMachine`]. It keeps every key that it has been sent.
pub struct MachineMonitor<S, E, K, F> {
    machine: StateMachine<S, E>,
    ids: Vec<EventId>,
    monitor: Monitor<Vec<Violation>>,
    /// The monitor knows a key by its position here.
    keys: Vec<K>,
    numbers: HashMap<K, usize, foldhash::fast::RandomState>,
    on_match: F,
}

impl<S: PartialEq, E: PartialEq + Debug, K: Clone + Eq + Hash, F: FnMut(Match<S, E, K>)>
    MachineMonitor<S, E, K, F>
{
    /// Delivers an event with one key for each of its parameters. Its matches are reported before this returns.
    pub fn send(&mut self, event: E, keys: impl IntoIterator<Item = K>) -> Result<(), MachineError> {
        let position = self.machine.position_of(&event)?;
        let arguments: SmallVec<[Value; 4]> = keys.into_iter().map(|key| self.number(key).into()).collect();
        let expected = self.machine.events[position].1.len();
        if arguments.len() != expected {
            return Err(MachineError::WrongKeys {
                event: format!("{event:?}"),
                expected,
                given: arguments.len(),
            });
        }
        let fed = self.monitor.feed(&Event {
            id: self.ids[position],
            arguments: &arguments,
            stamp: Stamp::default(),
        });
        for Violation { message, instance, index, .. } in self.monitor.observer_mut().drain(..) {
            let keys = instance.iter().filter_map(|(_, number)| self.keys.get(number.as_int()? as usize));
            let binding = self.machine.parameters.iter().map(String::as_str).zip(keys).collect();
            let state =
                &self.machine.states[message.parse::<usize>().expect("the message is the state's number")];
            (self.on_match)(Match { state, event: &event, index, binding });
        }
        Ok(fed?)
    }

    fn number(&mut self, key: K) -> usize {
        *self.numbers.entry(key).or_insert_with_key(|key| {
            self.keys.push(key.clone());
            self.keys.len() - 1
        })
    }
}
