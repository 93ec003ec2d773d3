//! Gives what leaves the window to the monitor, each blocking event with a stand-in for its thread.

use std::rc::Rc;

use pltrace_monitor::{Event, Input, Observer, Time};

use super::courier::{Courier, outcome_of};
use super::merge::Merge;
use super::roster::Origin;
use super::window::Outlet;
use crate::boundary::shortcut::{Promise, Report};
use crate::live::{Destination, Sink};
use crate::order::Released;

pub struct Feeder<'a> {
    pub sink: Sink<'a>,
    pub courier: Rc<Courier>,
    max_skew: Time,
    has_clocks: bool,
    /// The threads on a shortcut whose report has yet to come, each with its event's origin, time and ticket.
    promises: Vec<(Promise, Origin, Time, u64)>,
}

impl<'a> Feeder<'a> {
    pub fn new(sink: Sink<'a>, courier: Rc<Courier>, max_skew: Time) -> Self {
        Self { sink, has_clocks: courier.spec.has_clocks(), courier, max_skew, promises: Vec::new() }
    }

    pub fn awaits_report(&self) -> bool {
        !self.promises.is_empty()
    }

    pub fn keep_promises(&mut self, merge: &mut Merge) {
        std::mem::take(&mut self.promises).into_iter().for_each(|promise| self.keep(promise, merge));
    }

    fn keep(&mut self, (promise, origin, time, ticket): (Promise, Origin, Time, u64), merge: &mut Merge) {
        let Some(report) = merge.take_report(origin.host, ticket) else {
            return self.promises.push((promise, origin, time, ticket));
        };
        let answers = report.answers.into_iter().map(|(call, reply)| (call, outcome_of(reply, origin.host)));
        promise.keep(Report {
            answers: answers.map(|(call, (result, nanos))| (call, result, nanos)).collect(),
            has_enforced: report.has_enforced,
            thread: report.waits.then(|| self.courier.thread(origin, time, ticket)),
        });
    }
}

impl Outlet for Feeder<'_> {
    #[inline(always)]
    fn foresee(&mut self, event: &Event) {
        self.has_clocks.then(|| self.sink.foresee(event, self.max_skew));
    }

    #[inline(always)]
    fn event(&mut self, event: Event, ticket: Option<u64>, merge: &mut Merge) -> bool {
        let (origin, plain) = (Origin::of(event.stamp), Released::Input(Input::Event(event)));
        let wants_more = match ticket {
            // The next look ahead must find the clocks that this one starts.
            None if origin.is_unordered || self.has_clocks => self.sink.take_at_once(plain),
            None => self.sink.take(plain),
            Some(ticket) if self.courier.spec.event_type(event.id).shortcut.is_none() => self
                .sink
                .take(Released::Blocking(event, self.courier.thread(origin, event.stamp.time, ticket))),
            Some(ticket) => {
                let (promise, thread) = Promise::new(origin.pid);
                merge.drop_reports_before(origin.host, ticket);
                self.keep((promise, origin, event.stamp.time, ticket), merge);
                self.sink.take(Released::Blocking(event, thread))
            }
        };
        wants_more && !self.sink.is_full()
    }

    fn other(&mut self, input: Input) {
        self.sink.take(Released::Input(input));
    }

    fn warning(&mut self, warning: &str) {
        self.sink.session.reporter().warning(warning);
    }

    fn next_deadline(&self) -> Option<Time> {
        self.sink.next_deadline()
    }
}
