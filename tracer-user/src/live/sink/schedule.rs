//! Lets events overtake one that waits for a call, where that cannot change what any rule does.

use std::collections::{BTreeSet, VecDeque};

use pltrace_monitor::{
    Answer, Call, Claims, Dependencies, Effect, Event, EventId, Input, Pending, Spec, Stamp, Time, Value,
};
use smallvec::SmallVec;

use super::Sink;
use crate::boundary::{Errand, Waiting};
use crate::clock;

const MAX_HELD: usize = 1 << 18;
/// A report lies behind the events that were raised meanwhile.
const MAX_HELD_FOR_REPORT: usize = 8 * MAX_HELD;
/// Past this, comparing an event with all that is held would take longer than holding it too.
const MAX_CLAIMS: usize = 1024;

/// An event that no thread waits for starts no call while so many are under way.
const MAX_UNAWAITED: usize = 128;

pub struct Schedule {
    dependencies: Dependencies,
    of_time: Claims,
    /// The events that can set off a call, and those of them that can set off a monitor-side block.
    calling: Vec<EventId>,
    working: Vec<EventId>,
    tasks: Vec<Task>,
    held: VecDeque<Held>,
    /// Those of the tasks, and of what is held.
    claimed: Claims,
    /// Nothing may overtake what is held.
    is_blocked: bool,
    holds_a_thread: bool,
}

struct OwnedEvent {
    id: EventId,
    arguments: SmallVec<[Value; 4]>,
    stamp: Stamp,
}

enum Held {
    Event(OwnedEvent, Option<Box<dyn Waiting>>),
    /// An event that is still to come, and the bound on its time.
    Foresight(OwnedEvent, Time),
    Other(Input<'static>),
}

/// An event that has begun, and waits for calls: first those of its actions, and then its question.
struct Task {
    event: OwnedEvent,
    /// Until its thread is ready, when it will be given up.
    deadline: Option<Time>,
    thread: Option<Box<dyn Waiting>>,
    errands: VecDeque<Errand>,
    pending: Option<Pending>,
    answers: Vec<Answer>,
}

impl OwnedEvent {
    fn of(&Event { id, arguments, stamp }: &Event) -> Self {
        Self { id, arguments: arguments.into(), stamp }
    }

    fn get(&self) -> Event<'_> {
        Event { id: self.id, arguments: &self.arguments, stamp: self.stamp }
    }
}

impl Schedule {
    pub fn new(spec: &Spec) -> Self {
        let causing = |is_meant: fn(&Call) -> bool| {
            let calls = spec.interventions().iter().filter(
                |intervention| matches!(intervention.effect, Effect::Call(call) if is_meant(spec.call(call))),
            );
            Vec::from_iter(BTreeSet::from_iter(calls.flat_map(|call| call.causes.clone())))
        };
        let dependencies = Dependencies::of(spec);
        let (tasks, held, claimed) = Default::default();
        Self {
            of_time: dependencies.of_time(),
            dependencies,
            calling: causing(|_| true),
            working: causing(|call| call.side.is_none()),
            tasks,
            held,
            claimed,
            is_blocked: false,
            holds_a_thread: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.held.len() > MAX_HELD && (self.held.len() > MAX_HELD_FOR_REPORT || !self.awaits_report())
    }

    fn awaits_report(&self) -> bool {
        self.tasks.iter().any(|task| task.deadline.is_some())
    }

    pub fn holds_a_thread(&self) -> bool {
        self.holds_a_thread
    }

    pub fn oldest(&self) -> Option<Time> {
        self.tasks.iter().map(|task| task.event.stamp.time).min()
    }

    pub fn admit(&mut self, input: &Input, thread: Option<Box<dyn Waiting>>, sink: &mut Sink) {
        if self.is_idle() {
            return self.run(input, thread, sink);
        }
        // Any input moves time on, and so fires the clocks that are due.
        let is_due =
            |time: Time| sink.session.monitor.next_deadline().is_some_and(|deadline| deadline < time);
        let can_pass_time = |time| !(self.is_blocked || is_due(time) && self.claimed.conflict(&self.of_time));
        let held = match *input {
            Input::Event(event) => {
                let (claims, time) = (self.dependencies.of_event(&event), event.stamp.time);
                let is_one_too_many =
                    thread.is_none() && self.tasks.len() >= MAX_UNAWAITED && self.calling.contains(&event.id);
                if can_pass_time(time) && !is_one_too_many && !self.claimed.conflict(&claims) {
                    return self.run(input, thread, sink);
                }
                self.holds_a_thread |= thread.is_some();
                self.is_blocked |= self.claimed.len() > MAX_CLAIMS;
                (!self.is_blocked).then(|| self.claimed.add(&claims));
                Held::Event(OwnedEvent::of(&event), thread)
            }
            Input::Time(time) if can_pass_time(time) => return self.run(input, None, sink),
            Input::Death(time, _)
                if can_pass_time(time) && self.oldest().is_some_and(|oldest| oldest > time) =>
            {
                return self.run(input, None, sink);
            }
            Input::Death(time, object) => Held::Other(Input::Death(time, object)),
            Input::Gap(time, lost) => {
                self.is_blocked = true;
                Held::Other(Input::Gap(time, lost))
            }
            // Time will be told again.
            _ => return,
        };
        self.held.push_back(held);
    }

    /// An event that waits may yet start the clock that this one is near to.
    pub fn hold_foresight(&mut self, event: &Event, bound: Time) {
        if !self.is_idle() && (self.is_blocked || self.claimed.conflict(&self.dependencies.of_event(event))) {
            self.held.push_back(Held::Foresight(OwnedEvent::of(event), bound));
        }
    }

    fn run(&mut self, input: &Input, mut thread: Option<Box<dyn Waiting>>, sink: &mut Sink) {
        let is_ready = thread.as_mut().is_none_or(|thread| thread.is_ready());
        let slow = if thread.as_ref().is_some_and(|thread| thread.has_gone_on()) {
            &self.working
        } else {
            &self.calling
        };
        let event = match input {
            Input::Event(event) if (!is_ready || slow.contains(&event.id)) && !sink.session.has_stopped() => {
                event
            }
            _ => return sink.apply(input, thread),
        };
        // The clocks' own calls are not this event's.
        sink.apply(&Input::Time(event.stamp.time), None);
        // Another host gives up by itself, and says so.
        let patience = if sink.spans_hosts { i64::MAX } else { sink.boundary().patience.nanos };
        let task = Task {
            event: OwnedEvent::of(event),
            deadline: Some(Time::from_nanos(event.stamp.time.nanos.saturating_add(patience))),
            thread,
            errands: VecDeque::new(),
            pending: None,
            answers: Vec::new(),
        };
        if let Some(task) = task.advance(sink) {
            self.claimed.add(&self.dependencies.of_event(event));
            self.tasks.push(task);
        }
    }

    pub fn poll(&mut self, sink: &mut Sink) {
        let before = self.tasks.len();
        for task in self.tasks.iter_mut().filter(|_| self.holds_a_thread) {
            task.errands.iter_mut().take(1).for_each(|errand| errand.holds_others_up = true);
        }
        self.tasks =
            std::mem::take(&mut self.tasks).into_iter().filter_map(|task| task.advance(sink)).collect();
        if self.tasks.len() == before {
            return;
        }
        (self.claimed, self.is_blocked, self.holds_a_thread) = Default::default();
        self.tasks.iter().for_each(|task| self.claimed.add(&self.dependencies.of_event(&task.event.get())));
        let mut held = std::mem::take(&mut self.held);
        // Where each waits for the one before it, looking at all of them each time would take quadratic time.
        while self.held.len() < MAX_CLAIMS
            && !self.is_blocked
            && let Some(next) = held.pop_front()
        {
            match next {
                Held::Event(event, thread) => self.admit(&Input::Event(event.get()), thread, sink),
                Held::Foresight(event, bound) => {
                    sink.session.monitor.doubt_clocks_near(&event.get(), bound);
                    self.hold_foresight(&event.get(), bound);
                }
                Held::Other(input) => self.admit(&input, None, sink),
            }
        }
        self.is_blocked |= !held.is_empty();
        self.held.drain(..).rev().for_each(|earlier| held.push_front(earlier));
        self.held = held;
    }
}

impl Task {
    /// Runs its rules up to their next question. `answer` is to the last.
    fn enter(&mut self, sink: &mut Sink, answer: Option<Option<Value>>) {
        sink.boundary().waiting = self.thread.take();
        self.pending.is_none().then(|| sink.announce(self.event.stamp));
        let monitor = &mut sink.session.monitor;
        let outcome = match self.pending.take().zip(answer) {
            Some((pending, value)) => monitor.resume(pending, value),
            None => monitor.begin(&self.event.get()),
        };
        self.collect_answers(sink);
        sink.session.wants_more(outcome.is_ok());
        (self.thread, self.errands, self.pending) = (
            sink.boundary().waiting.take(),
            std::mem::take(&mut sink.boundary().errands),
            outcome.ok().flatten(),
        );
        match self.pending.as_ref().map(|pending| pending.question(sink.session.monitor.spec())) {
            Some(question) => {
                self.errands.push_back(Errand::new(question.number, question.arguments, question.stamp))
            }
            None => {
                sink.session
                    .monitor
                    .observer_mut()
                    .answers()
                    .into_iter()
                    .for_each(|answers| answers.append(&mut self.answers));
                sink.session.record(&Input::Event(self.event.get()));
            }
        }
        sink.pace.has_answered = true;
    }

    /// They must stay together with their event, whichever others overtake it.
    fn collect_answers(&mut self, sink: &mut Sink) {
        sink.session
            .monitor
            .observer_mut()
            .answers()
            .into_iter()
            .for_each(|answers| self.answers.append(answers));
    }

    /// Gives it back if it is not yet done.
    fn advance(mut self, sink: &mut Sink) -> Option<Self> {
        if let Some(deadline) = self.deadline {
            if !self.thread.as_mut().is_none_or(|thread| thread.is_ready()) && clock::now() < deadline {
                return Some(self);
            }
            self.deadline = None;
            self.enter(sink, None);
        }
        while let Some(errand) = self.errands.front_mut() {
            let Some(answer) = sink.boundary().advance(errand, &mut self.thread) else { return Some(self) };
            self.errands.pop_front();
            // Those of its last actions come after it in the recording.
            self.pending.is_some().then(|| self.collect_answers(sink));
            sink.pace.has_answered = true;
            if self.errands.is_empty() && self.pending.is_some() {
                self.enter(sink, Some(answer));
            }
        }
        self.thread.into_iter().for_each(|thread| sink.release(&self.event.get(), thread));
        None
    }
}
