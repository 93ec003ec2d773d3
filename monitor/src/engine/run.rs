//! The state of a run that all scopes share, and what leaves the engine.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;

use pltrace_evaluator::{Code, Effect, Evaluator, Fault, Outcome, Progress, Time, Unreadable, Value};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::disorder::Disorder;
use super::history::Entry;
use super::host::{Finding, Occurrence, Results, RuleHost, Store};
use super::timers::Timers;
use crate::compile::{CompiledRule, Program};
use crate::{Action, Answer, EventId, Log, Observer, PastEvent, Question, Spec, Stamp, Violation};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Run {
    pub now: Time,
    pub index: u64,
    pub point: u64,
    /// The input events, by their id.
    pub counts: Vec<u64>,
    pub violations: u64,
    pub suspects: u64,
    pub lost: u64,
    pub has_uncounted_gap: bool,
    /// How often a rule stopped short, or an event could not be routed.
    pub faults: u64,
    /// Rows of every kind, including the file's own.
    pub instances: usize,
    #[serde(skip)]
    pub(super) max_instances: usize,
    /// There are, or one event reached, more instances than allowed.
    pub(super) is_overrun: bool,
    /// Since this was cleared, a rule has emitted or reported, or the run has become overrun.
    pub(super) has_news: bool,
    pub(super) last_serial: u64,
    /// Instances up to this serial may have missed an event.
    pub(super) unsure_serial: u64,
    pub(super) disorder: Disorder,
    #[serde(skip)]
    pub(super) emitted: VecDeque<Emitted>,
    /// The indexes of the events that have been put aside.
    #[serde(skip)]
    pub(super) pending: BTreeSet<u64>,
    /// While one of those goes on, the index of the latest event.
    pub(super) overtaken_by: u64,
    /// From a recording, for the next questions.
    #[serde(skip)]
    pub(super) answers: VecDeque<Answer>,
    /// The index when they were recorded. They are for the event after that.
    answered_at: u64,
    pub(super) timers: Timers,
    #[serde(skip)]
    pub(super) results: Results,
    #[serde(skip)]
    pub(super) evaluator: Evaluator,
    #[serde(skip)]
    warned: HashSet<(Arc<str>, Fault)>,
}

pub(super) struct Emitted {
    pub id: EventId,
    pub arguments: SmallVec<[Value; 3]>,
    pub is_doubtful: bool,
}

/// Something to tell the observer.
pub(super) enum Report {
    Violation(Violation),
    Log(Log),
    Action(Effect, Vec<Value>),
}

/// The instance that a report is about.
pub(super) struct Subject<'a> {
    pub scope: usize,
    pub keys: &'a [Value],
    pub may_have_missed_events: bool,
    pub history: &'a dyn Fn() -> Vec<PastEvent>,
}

/// Everything but the instances, for the length of one call into the engine.
pub(super) struct Context<'a> {
    pub spec: &'a Spec,
    pub program: &'a Program,
    pub run: &'a mut Run,
    pub observer: &'a mut dyn Observer,
}

impl Run {
    pub(super) fn new_serial(&mut self) -> u64 {
        if self.instances > self.max_instances {
            self.overrun();
        }
        self.instances += 1;
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn overrun(&mut self) {
        (self.is_overrun, self.has_news) = (true, true);
    }

    #[inline(always)]
    pub(super) fn count(&mut self, event: EventId) {
        self.index += 1;
        self.counts[event.index()] += 1;
    }

    pub(super) fn hear(&mut self, answer: &Answer) {
        if std::mem::replace(&mut self.answered_at, self.index) != self.index {
            self.answers.clear();
        }
        self.answers.push_back(answer.clone());
    }

    /// Notes that events are missing here, and how many, if that is known.
    pub fn lose(&mut self, lost: Option<u64>) {
        self.lost = self.lost.saturating_add(lost.unwrap_or_default());
        self.has_uncounted_gap |= lost.is_none();
        self.mark_gap();
    }

    /// From here on, no instance that already exists is sure to have seen all of its events.
    pub(super) fn mark_gap(&mut self) {
        self.unsure_serial = self.last_serial;
    }

    /// No event has been missed, and none may have been out of order.
    pub(super) fn is_sure(&self) -> bool {
        self.unsure_serial == 0 && self.disorder.is_empty()
    }

    /// The serial up to which an instance with these keys may have missed an event, or had two in the wrong order.
    pub(super) fn unsure_serial_of(&self, scope: usize, keys: &[Value]) -> u64 {
        self.unsure_serial.max(self.disorder.unsure_serial(scope, keys))
    }

    #[inline(always)]
    pub(super) fn entry(&self, occurrence: &Occurrence, shape: u32) -> Entry {
        Entry { index: self.index, stamp: occurrence.stamp, shape }
    }
}

impl Context<'_> {
    /// Runs the rest of one rule, and leaves what it did in the run's results.
    #[inline(always)]
    pub fn evaluate(&mut self, code: &Code, progress: Progress, occurrence: &Occurrence, store: impl Store) {
        let Run { results, evaluator, point, answers, answered_at, index, .. } = self.run;
        results.begin(progress.trail);
        let mut host =
            RuleHost { store, occurrence, point: *point, regexes: &self.program.model.regexes, results };
        match evaluator.run(code, progress.next as usize, &mut host) {
            Outcome::Finished => {}
            interrupted => {
                (*index > *answered_at + 1).then(|| answers.clear());
                see_through(interrupted, code, evaluator, host, self.spec, (answers, self.observer))
            }
        }
    }

    /// Turns a finding into a report. Faults are counted, and warned of once for each rule.
    pub fn report(
        &mut self,
        finding: Finding,
        is_suspect: bool,
        rule: &CompiledRule,
        occurrence: &Occurrence,
        subject: &Subject,
    ) -> Option<Report> {
        let (model, index, time) = (&self.program.model, self.run.index, occurrence.stamp.time);
        self.run.has_news = true;
        let event = &model.events[occurrence.id.index()].name;
        let instance =
            || model.scopes[subject.scope].keys.iter().cloned().zip(subject.keys.iter().cloned()).collect();
        let is_suspect = is_suspect || occurrence.is_doubtful || subject.may_have_missed_events;
        match finding {
            Finding::Violation { site, message } => Some(Report::Violation(Violation {
                rule: model.sites[site as usize].rule.clone(),
                span: model.sites[site as usize].span,
                message: message.to_string(),
                instance: instance(),
                event: event.clone(),
                index,
                time,
                is_suspect,
                history: (subject.history)(),
            })),
            Finding::Log(message) => Some(Report::Log(Log { message: message.to_string(), index, time })),
            Finding::Effect(effect, arguments) => (!is_suspect).then_some(Report::Action(effect, arguments)),
            Finding::Fault(fault) => {
                self.fault(&rule.name, fault, rule.has_consequences, occurrence);
                None
            }
            Finding::Emit(id, arguments) => {
                self.run.emitted.push_back(Emitted { id, arguments, is_doubtful: is_suspect });
                None
            }
            Finding::OuterClockStarted { .. } | Finding::Notice => None,
        }
    }

    pub fn fault(&mut self, rule: &Arc<str>, fault: Fault, has_consequences: bool, occurrence: &Occurrence) {
        self.run.faults += 1;
        // What the rule would have done with the value is as unknown as a lost event.
        if has_consequences && matches!(fault, Fault::Unreadable(_)) {
            self.run.mark_gap();
        }
        if self.run.warned.insert((rule.clone(), fault)) {
            let event = &self.program.model.events[occurrence.id.index()].name;
            self.observer
                .warning(&format!("rule {rule} stopped at event {} ({event}): {fault}", self.run.index));
        }
    }

    pub fn publish(&mut self, report: Report, stamp: Stamp) {
        match report {
            Report::Violation(violation) => {
                *(if violation.is_suspect { &mut self.run.suspects } else { &mut self.run.violations }) += 1;
                self.observer.violation(&violation);
            }
            Report::Log(log) => self.observer.log(&log),
            Report::Action(effect, arguments) => {
                let call = effect.call().map(|call| self.spec.call_text(call));
                self.observer.act(&Action { effect, call, arguments: &arguments, stamp });
            }
        }
    }
}

/// Answers a paused rule's questions until it ends.
#[cold]
fn see_through<S: Store>(
    mut outcome: Outcome,
    code: &Code,
    evaluator: &mut Evaluator,
    mut host: RuleHost<S>,
    spec: &Spec,
    (answers, observer): (&mut VecDeque<Answer>, &mut dyn Observer),
) {
    loop {
        match outcome {
            Outcome::Finished => return,
            Outcome::Stopped(fault) => return host.results.find(Finding::Fault(fault)),
            Outcome::Paused(paused) => {
                host.results.consulted.set(true);
                let question = Question {
                    number: paused.call,
                    call: spec.call_text(paused.call),
                    arguments: &paused.arguments,
                    stamp: host.occurrence.stamp,
                };
                let recorded = Answer::take(answers, question.call);
                let answer = recorded.map_or_else(|| observer.ask(&question), |answer| answer.value);
                let answer = answer.unwrap_or(Value::Unreadable(Unreadable::NoAnswer));
                outcome = evaluator.resume(code, *paused, answer, &mut host);
            }
        }
    }
}
