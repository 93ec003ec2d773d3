//! Replays a recording to find what each part of a blocking event's rules has cost, and on which side it would cost least.

use std::collections::{HashMap, VecDeque};
use std::io::Read;
use std::sync::Arc;

use pltrace_evaluator::{Effect, Time, Value};

use crate::model::ScopeKind;
use crate::syntax::ast::Pattern;
use crate::trace::{Format, Trace, TraceError};
use crate::usage::Usage;
use crate::{
    Action, Answer, EventId, Input, Log, Monitor, Observer, Options, Question, Span, Spec, Summary, Violation,
};

/// A log that starts with this says that the part with the number after it has been reached.
pub(crate) const MARK: char = '\0';
/// Trying every placement of more parts than this would take too long.
const MAX_MOVABLE: usize = 16;

/// One operand of the `&&`s in a rule's condition, or all of its actions.
#[derive(Debug)]
pub(crate) struct Piece {
    pub rule: Arc<str>,
    pub event: EventId,
    pub scope: usize,
    /// Absent for the actions.
    pub span: Option<Span>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    System,
    Monitor,
    /// It needs only the event's arguments, and so runs wherever its rule has come to.
    Either,
}

#[derive(Clone, Debug)]
pub struct Part {
    pub rule: Arc<str>,
    /// Absent for the actions.
    pub span: Option<Span>,
    pub runs: u64,
    /// The processor time of its calls, in all.
    pub nanos: u64,
    pub side: Side,
    pub advised: Side,
    pub reads_state: bool,
    is_movable: bool,
    /// Wherever it is placed.
    needs_thread: bool,
    /// Its thread could run it before pltrace has said that there is an instance.
    can_lead: bool,
}

/// For all the occurrences of one event.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub round_trips: u64,
    /// With the round trips.
    pub program_nanos: u64,
    pub monitor_nanos: u64,
}

#[derive(Clone, Debug)]
pub struct EventProfile {
    pub event: EventId,
    pub count: u64,
    pub parts: Vec<Part>,
    pub cost: Cost,
    pub advised_cost: Cost,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub duration: Time,
    /// Those of the events that block.
    pub events: Vec<EventProfile>,
    /// The recording has no answer to so many questions, so it may be of another spec.
    pub unanswered: u64,
    /// So many of its answers come without a cost.
    pub untimed: u64,
    /// That of the recording under this spec, whose doubts are the profile's too.
    pub summary: Summary,
}

#[derive(Default)]
struct Tally {
    answers: VecDeque<Answer>,
    /// By a call's text: how often it was timed, and for how long in all.
    times: HashMap<String, (u64, u64)>,
    /// By piece.
    runs: HashMap<usize, u64>,
    /// By call: how often it was made, and whether it was ever given an object.
    calls: HashMap<u32, (u64, bool)>,
    unanswered: u64,
    untimed: u64,
}

impl Tally {
    fn note(&mut self, call: u32, arguments: &[Value]) {
        let (count, has_objects) = self.calls.entry(call).or_default();
        *count += 1;
        *has_objects |= arguments.iter().any(|value| matches!(value, Value::Object(_)));
    }
}

impl Observer for Tally {
    fn violation(&mut self, _: &Violation) {}

    fn log(&mut self, log: &Log) {
        let piece = log.message.strip_prefix(MARK).and_then(|number| number.parse().ok());
        piece.into_iter().for_each(|piece| *self.runs.entry(piece).or_default() += 1);
    }

    fn ask(&mut self, question: &Question) -> Option<Value> {
        self.note(question.number, question.arguments);
        let answer = Answer::take(&mut self.answers, question.call);
        self.unanswered += u64::from(answer.is_none());
        answer?.value
    }

    fn act(&mut self, action: &Action) {
        if let Effect::Call(call) = action.effect {
            self.note(call, action.arguments);
        }
    }
}

impl Profile {
    /// `round_trip` is the processor time that a thread spends on waiting for pltrace once.
    pub fn of(spec: &Spec, recording: impl Read, round_trip: Time) -> Result<Self, TraceError> {
        let spec = &spec.with_marks();
        let mut trace = Trace::new(spec, recording, &Format::JsonLines.into())?;
        if !trace.is_recording() {
            return Err(TraceError::Malformed {
                line: 1,
                message: "it is not a recording; make one with --record".into(),
            });
        }
        let options = Options { joined_late: trace.joined_late(), ..Options::default() };
        let (mut monitor, mut counts, mut start) =
            (Monitor::with_options(spec, options, Tally::default()), HashMap::new(), None);
        while let Some(batch) = trace.next_batch()? {
            for input in batch.inputs() {
                let tally = monitor.observer_mut();
                if let Input::Answer(_, answer) = input {
                    tally.untimed +=
                        u64::from(answer.value.is_some() && !(1..1 << 50).contains(&answer.cpu_nanos));
                    let (times, nanos) = tally.times.entry(answer.call.clone()).or_default();
                    (*times, *nanos) = (*times + 1, nanos.saturating_add(answer.cpu_nanos));
                    tally.answers.push_back(answer.clone());
                    continue;
                }
                // Past a limit, the profile is that of what came before it.
                _ = monitor.apply(&input);
                if let Input::Event(event) = input {
                    monitor.observer_mut().answers.clear();
                    *counts.entry(event.id).or_insert(0) += 1;
                    start.get_or_insert(event.stamp.time);
                }
            }
        }
        let (tally, model) = (monitor.observer(), &spec.model);
        let of_event = |event: EventId| {
            let pieces = model.pieces.iter().enumerate().filter(|(_, piece)| piece.event == event);
            let mut parts = Vec::from_iter(pieces.map(|(number, piece)| part(spec, (number, piece), tally)));
            let (cost, advised_cost) = advise(&mut parts, round_trip.nanos as u64);
            EventProfile {
                event,
                count: counts.get(&event).copied().unwrap_or_default(),
                parts,
                cost,
                advised_cost,
            }
        };
        Ok(Self {
            duration: Time::from_nanos(
                start.map_or(0, |start| monitor.now().nanos.saturating_sub(start.nanos)),
            ),
            events: spec.events().filter(|event| event.blocks).map(|event| of_event(event.id)).collect(),
            unanswered: tally.unanswered,
            untimed: tally.untimed,
            summary: Summary { sample: trace.spec().sample(), ..monitor.summary() },
        })
    }
}

fn part(spec: &Spec, (number, piece): (usize, &Piece), tally: &Tally) -> Part {
    let (model, usage) = (&spec.model, &piece.usage);
    let calls = Vec::from_iter(usage.effects.iter().filter_map(|effect| effect.call()));
    let made = |call: &u32| tally.calls.get(call).copied().unwrap_or_default();
    let nanos = |call: &u32| {
        let (times, nanos) = tally.times.get(spec.call_text(*call)).copied().unwrap_or_default();
        (u128::from(nanos) * u128::from(made(call).0)).checked_div(times.into()).unwrap_or_default() as u64
    };
    let is_system_side = |call: &u32| spec.call(*call).side.is_some();
    let (has_system_calls, reads_state) = (calls.iter().any(is_system_side), !usage.reads.is_empty());
    let is_in_upon =
        model.enclosing_scopes(piece.scope).any(|id| matches!(model.scopes[id].kind, ScopeKind::Upon(_)));
    let side = match piece.span {
        _ if reads_state || !calls.iter().all(is_system_side) => Side::Monitor,
        None if is_in_upon || !usage.emits.is_empty() => Side::Monitor,
        _ if has_system_calls => Side::System,
        _ => Side::Either,
    };
    // What is given an object, or nothing at all, can only be reading the program's own state.
    let is_bound =
        |call: &u32| is_system_side(call) && (made(call).1 || spec.call(*call).supplied.is_empty());
    let is_mixed = side == Side::Monitor && has_system_calls;
    let is_java = spec
        .event_type(piece.event)
        .sources
        .iter()
        .all(|source| matches!(source.pattern, Pattern::Method(_)));
    Part {
        rule: piece.rule.clone(),
        span: piece.span,
        runs: tally.runs.get(&number).copied().unwrap_or_default(),
        nanos: calls.iter().map(nanos).fold(0, u64::saturating_add),
        side,
        advised: side,
        reads_state,
        is_movable: piece.span.is_some() && side != Side::Either && !is_mixed && !calls.iter().any(is_bound),
        needs_thread: is_mixed || !usage.emits.is_empty() || usage.effects.len() > calls.len(),
        can_lead: is_java || !is_in_upon,
    }
}

/// Gives the cost as it is, and as advised. Of equal placements, that which moves least wins.
fn advise(parts: &mut [Part], round_trip: u64) -> (Cost, Cost) {
    let movable = Vec::from_iter((0..parts.len()).filter(|&part| parts[part].is_movable).take(MAX_MOVABLE));
    let mut place = |moved: u32| {
        for (bit, &part) in movable.iter().enumerate() {
            let is_system_side = (parts[part].side == Side::System) != (moved >> bit & 1 == 1);
            parts[part].advised = if is_system_side { Side::System } else { Side::Monitor };
        }
        cost(parts, round_trip)
    };
    let best =
        (0..1u32 << movable.len()).min_by_key(|&moved| (place(moved).program_nanos, moved.count_ones()));
    (place(0), place(best.unwrap_or_default()))
}

/// With each part where it is advised.
fn cost(parts: &[Part], round_trip: u64) -> Cost {
    let (mut cost, mut waits) = (Cost::default(), 0);
    // The actions end a rule.
    for rule in parts.split_inclusive(|part| part.span.is_none()) {
        let is_remote =
            |part: &Part| part.advised == Side::Monitor || part.advised == Side::System && !part.can_lead;
        let rest = &rule[rule.iter().position(is_remote).unwrap_or(rule.len())..];
        if rest.iter().any(|part| part.needs_thread || part.advised == Side::System) {
            waits = waits.max(rest[0].runs);
        }
        cost.round_trips +=
            rest.iter().filter(|part| part.advised == Side::System).map(|part| part.runs).sum::<u64>();
        for part in rule {
            let is_programs = part.advised == Side::System || part.needs_thread;
            let total = if is_programs { &mut cost.program_nanos } else { &mut cost.monitor_nanos };
            *total = total.saturating_add(part.nanos);
        }
    }
    cost.round_trips += waits;
    cost.program_nanos = cost.program_nanos.saturating_add(cost.round_trips.saturating_mul(round_trip));
    cost
}
