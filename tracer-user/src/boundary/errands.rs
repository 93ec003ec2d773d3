//! Has one call made, by whoever can make it, without waiting for it.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use pltrace_monitor::{Answer, Printable, Question, Stamp, Time, Value};

use super::workers::Worker;
use super::{Boundary, Outcome, Waiting};
use crate::clock;
use crate::hosts::Request;
use crate::pool::TOO_LATE;

/// A call that the monitor cannot put aside is looked at this often.
const NAP: Duration = Duration::from_micros(50);

/// A call that has once run out of time with threads behind it gets only this long the next time that happens.
const DEADLOCK_NANOS: i64 = 10_000_000;
const DEADLOCKED: &str = "it took longer than the time limit, perhaps waiting for a lock of a thread whose own event must come after it";

pub struct Errand {
    pub call: u32,
    pub arguments: Vec<Value>,
    pub stamp: Stamp,
    start: Option<Time>,
    caller: Caller,
    /// A thread waits for an event that must come after this call.
    pub holds_others_up: bool,
}

enum Caller {
    /// None was free so far.
    Wanted,
    OwnThread,
    Servant(Box<dyn Waiting>),
    Worker(Box<Worker>),
    OtherHost(Request),
}

impl Errand {
    pub fn new(call: u32, arguments: &[Value], stamp: Stamp) -> Self {
        Self {
            call,
            arguments: arguments.into(),
            stamp,
            start: None,
            caller: Caller::Wanted,
            holds_others_up: false,
        }
    }
}

impl Boundary {
    /// Takes a call as far as it goes. Once it is over, gives its result, or nothing if it has failed.
    pub fn advance(
        &mut self,
        errand: &mut Errand,
        thread: &mut Option<Box<dyn Waiting>>,
    ) -> Option<Option<Value>> {
        let taken = thread.as_mut().and_then(|thread| thread.take_answer(errand.call));
        let known = taken.or_else(|| {
            self.remote
                .as_mut()
                .filter(|_| errand.start.is_none())
                .and_then(|remote| remote.recall(errand, thread.as_deref()))
        });
        let outcome = known.or_else(|| {
            let outcome = self.attempt(errand, thread)?;
            self.remote.iter_mut().for_each(|remote| remote.remember(errand, &outcome));
            Some(outcome)
        })?;
        Some(self.admit(errand.call, outcome))
    }

    /// The same, without judging the outcome.
    pub fn attempt(&mut self, errand: &mut Errand, thread: &mut Option<Box<dyn Waiting>>) -> Option<Outcome> {
        let now = clock::now();
        let start = *errand.start.get_or_insert(now);
        let started = if let Caller::Wanted = errand.caller { self.start(errand, thread) } else { Ok(()) };
        let outcome = match (started, &mut errand.caller) {
            (Err(error), _) => Some((Err(error), 0)),
            (_, Caller::Wanted) => None,
            (_, Caller::OwnThread) => thread.as_mut().and_then(|thread| thread.poll()),
            (_, Caller::Servant(servant)) => servant.poll(),
            (_, Caller::Worker(worker)) => worker.poll(),
            (_, Caller::OtherHost(request)) => request.poll(),
        };
        let is_suspected = errand.holds_others_up && self.deadlocking.contains(&errand.call);
        let patience =
            if is_suspected { DEADLOCK_NANOS.min(self.patience.nanos) } else { self.patience.nanos };
        if outcome.is_none() && now.nanos - start.nanos < patience {
            return None;
        }
        let lateness = match (std::mem::replace(&mut errand.caller, Caller::Wanted), &outcome) {
            (Caller::Wanted, _) => "no thread of its component could make it within the time limit",
            (caller, _) => {
                match (caller, &outcome) {
                    (Caller::Servant(servant), Some(_)) => self.servants.push(servant),
                    (Caller::Servant(servant), None) => self.late_servants.push(servant),
                    (Caller::Worker(worker), Some((Ok(_), _))) => self
                        .workers
                        .iter_mut()
                        .zip([worker])
                        .for_each(|(workers, worker)| workers.take_back(*worker)),
                    _ => {}
                }
                "it took longer than the time limit"
            }
        };
        // The threads may have given up a moment before pltrace.
        let has_failed = outcome.as_ref().is_none_or(|(result, _)| result.is_err());
        if has_failed && errand.holds_others_up && now.nanos - start.nanos > patience / 2 {
            self.deadlocking.insert(errand.call);
            return Some((Err(anyhow!(DEADLOCKED)), 0));
        }
        Some(outcome.unwrap_or_else(|| (Err(anyhow!(lateness)), 0)))
    }

    /// Notes a failure, which a result of the wrong type is too.
    fn admit(&mut self, number: u32, (outcome, cpu_nanos): Outcome) -> Option<Value> {
        let call = self.spec.call(number);
        let admit = |value: Value| {
            let (wanted, found) = (call.result.unwrap_or(pltrace_monitor::ValueType::Any), value.type_name());
            match value {
                Value::Unreadable(reason) if call.result.is_some() => {
                    Err(anyhow!("its result could not be read: {reason}"))
                }
                value => wanted
                    .admit(value)
                    .ok_or_else(|| anyhow!("it gave a {found} where the spec needs {}", wanted.described())),
            }
        };

        let describe = |error| {
            format!("{}: the call failed: {}", self.spec.locate(call.span), Printable(&format!("{error:#}")))
        };
        let value = outcome.and_then(admit).map_err(|error| self.failures.push(describe(error))).ok();
        if let Some(answers) = &mut self.answers {
            answers.push(Answer {
                call: self.spec.call_text(number).into(),
                value: value.clone(),
                is_action: call.result.is_none(),
                cpu_nanos,
            });
        }
        value
    }

    fn start(&mut self, errand: &mut Errand, thread: &mut Option<Box<dyn Waiting>>) -> Result<()> {
        let (call, arguments) = (errand.call, &errand.arguments[..]);
        let Some(side) = &self.spec.call(call).side else {
            let worker = self.workers.as_mut().map(|workers| workers.start(call, arguments)).transpose()?;
            errand.caller = worker.flatten().map_or(Caller::Wanted, |worker| Caller::Worker(worker.into()));
            return Ok(());
        };
        if let Some(thread) = thread.as_mut().filter(|thread| thread.can_make(call)) {
            errand.caller = Caller::OwnThread;
            return thread.start(call, arguments);
        }
        // A question is about the moment of its event, which is over once the thread has left.
        let has_left = thread.as_ref().is_some_and(|thread| thread.is_gone());
        ensure!(!has_left || self.spec.call(call).result.is_none(), TOO_LATE);
        if let Some(remote) = &self.remote {
            errand.caller = Caller::OtherHost(remote.call(errand)?);
            return Ok(());
        }
        self.servants.extend(self.late_servants.extract_if(.., |servant| servant.poll().is_some()));
        for gone in Vec::from_iter(self.servants.extract_if(.., |servant| servant.is_gone())) {
            let calls =
                self.spec.interventions().iter().filter_map(|intervention| intervention.effect.call());
            self.orphaned.extend(calls.filter(|&call| gone.can_make(call)));
        }
        // An object has a meaning only in its own process.
        let of_object = arguments.iter().find_map(|value| {
            if let Value::Object(object) = value { Some(object.process.pid) } else { None }
        });
        let required =
            of_object.or(Some(errand.stamp.pid).filter(|&pid| pid != 0 && side.component.is_none()));
        let able =
            self.servants.iter().enumerate().filter(|(_, servant)| {
                servant.can_make(call) && required.is_none_or(|pid| servant.pid() == pid)
            });
        let Some((position, _)) = able.max_by_key(|(_, servant)| servant.pid() == errand.stamp.pid) else {
            ensure!(!self.orphaned.contains(&call), "its component has ended");
            return Ok(());
        };
        self.orphaned.remove(&call);
        let mut servant = self.servants.remove(position);
        let outcome = servant.start(call, arguments);
        errand.caller = Caller::Servant(servant);
        outcome
    }

    /// Makes the calls that have been ordered, and then this one, while everything else waits.
    pub fn ask(&mut self, question: Option<&Question>) -> Option<Value> {
        if let Some((question, thread)) =
            question.zip(self.waiting.as_mut()).filter(|_| self.errands.is_empty())
            && let Some(outcome) = thread.take_answer(question.number)
        {
            return self.admit(question.number, outcome);
        }
        self.errands.extend(
            question.map(|question| Errand::new(question.number, question.arguments, question.stamp)),
        );
        let (mut thread, mut answer) = (self.waiting.take(), None);
        while let Some(mut errand) = self.errands.pop_front() {
            let start = std::time::Instant::now();
            answer = loop {
                match self.advance(&mut errand, &mut thread) {
                    Some(answer) => break answer,
                    None if start.elapsed() < NAP => std::hint::spin_loop(),
                    None => std::thread::sleep(NAP),
                }
            };
        }
        self.waiting = thread;
        answer
    }
}
