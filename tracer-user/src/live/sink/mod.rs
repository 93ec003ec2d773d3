//! Takes a live run's events, once they are in order, to the monitor, and lets their threads go on.

mod schedule;

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use pltrace_monitor::trace::Batch;
use pltrace_monitor::{Effect, Ending, Event, EventId, Input, Object, Observer, Stamp, Time, Verdict};

use self::schedule::Schedule;
use super::{Destination, Pace};
use crate::boundary::{Boundary, Waiting};
use crate::hosts::Origin;
use crate::order::Released;
use crate::service::Waits;
use crate::session::{Outlet, Session};

pub struct Sink<'a> {
    pub session: Session<'a>,
    pace: Pace,
    /// How long threads have waited, if that is wanted.
    pub waits: Option<Waits>,
    spans_hosts: bool,
    /// Present if the spec has calls or shortcuts.
    schedule: Option<Box<Schedule>>,
    uses_exits: bool,
    is_sampled: bool,
    /// Events gather here, since the monitor takes many faster than one. Any other input, such as time, empties it.
    batch: Batch,
    /// Those that do not: the ones that can act on the program.
    unusual: Vec<EventId>,
    warned: HashSet<String>,
}

impl<'a> Sink<'a> {
    pub fn new(mut session: Session<'a>, boundary: Boundary) -> Self {
        let spans_hosts = boundary.remote.is_some();
        session.monitor.observer_mut().boundary = Some(boundary);
        let spec = session.monitor.spec();
        let may_put_aside =
            spec.interventions().iter().any(|intervention| matches!(intervention.effect, Effect::Call(_)))
                || spec.events().any(|event| event.shortcut.is_some());
        let (schedule, uses_exits) =
            (may_put_aside.then(|| Schedule::new(spec).into()), spec.uses(EventId::EXIT));
        let unusual = spec
            .interventions()
            .iter()
            .flat_map(|intervention| intervention.causes.clone())
            .chain([EventId::EXIT]);
        let unusual = BTreeSet::from_iter(unusual).into_iter().collect();
        let is_sampled =
            spec.events().chain([spec.event_type(EventId::EXIT)]).any(|event| event.sample.is_some());
        Self {
            is_sampled,
            session,
            pace: Pace::default(),
            waits: None,
            spans_hosts,
            schedule,
            uses_exits,
            batch: Batch::default(),
            unusual,
            warned: HashSet::new(),
        }
    }

    pub fn boundary(&mut self) -> &mut Boundary {
        self.session.monitor.observer_mut().boundary.as_mut().expect("a live run has a boundary")
    }

    /// [`Self::take`] without gathering.
    #[inline(always)]
    pub fn take_at_once(&mut self, released: Released) -> bool {
        (self.batch.is_empty() || self.apply_batch()) && self.take_singly(released)
    }

    #[inline(never)]
    fn is_left_out(&self, event: &Event) -> bool {
        self.session.monitor.spec().event_type(event.id).leaves_out(event.arguments)
    }

    #[inline(never)]
    fn apply_batch(&mut self) -> bool {
        self.session.apply_batch(&self.batch);
        self.batch.clear();
        self.finish_errands();
        self.admit_failures();
        !self.session.has_stopped()
    }

    /// Those that rules have ordered, while everything else waits.
    fn finish_errands(&mut self) {
        if !self.boundary().errands.is_empty() {
            self.boundary().ask(None);
        }
    }

    #[inline(never)]
    fn take_singly(&mut self, released: Released) -> bool {
        let (input, thread) = match released {
            Released::Input(Input::Event(event)) if event.id == EventId::EXIT && !self.uses_exits => {
                return true;
            }
            Released::Input(input) => (input, None),
            Released::Blocking(event, thread) => {
                (Input::Event(event), Some(thread).filter(|_| !self.pace.is_leaving))
            }
            Released::Servant(servant) => {
                self.boundary().servants.push(servant);
                return true;
            }
            Released::Warning(warning) => {
                self.warn_once(warning);
                return true;
            }
        };
        if let Input::Gap(_, Some(1..)) = input
            && !self.spans_hosts
        {
            self.warn_once(
                "events were lost; if pltrace fell behind, filter them with `when`, or raise --buffer",
            );
        }
        match self.schedule.take() {
            Some(mut schedule) => {
                schedule.admit(&input, thread, self);
                self.schedule = Some(schedule);
            }
            None => self.apply(&input, thread),
        }
        self.admit_failures();
        !self.session.has_stopped()
    }

    /// Everything else waits for any calls that this needs.
    fn apply(&mut self, input: &Input, thread: Option<Box<dyn Waiting>>) {
        self.boundary().waiting = thread;
        if let Input::Event(event) = input {
            self.announce(event.stamp);
        }
        self.session.apply(input);
        self.finish_errands();
        if let (Input::Event(event), Some(thread)) = (input, self.boundary().waiting.take()) {
            self.release(event, thread);
        }
    }

    /// See [`Monitor::doubt_clocks_near`](pltrace_monitor::Monitor::doubt_clocks_near).
    pub fn foresee(&mut self, event: &Event, bound: Time) {
        self.session.monitor.doubt_clocks_near(event, bound);
        self.schedule.iter_mut().for_each(|schedule| schedule.hold_foresight(event, bound));
    }

    /// Comes just before an event goes to the monitor.
    #[inline(always)]
    fn announce(&mut self, stamp: Stamp) {
        if self.spans_hosts && Origin::of(stamp).is_unordered {
            self.session.monitor.doubt_order();
        }
    }

    fn release(&mut self, event: &Event, thread: Box<dyn Waiting>) {
        self.pace.has_answered |= !thread.has_gone_on();
        if let Some(waits) = self.waits.as_mut().filter(|_| !thread.has_gone_on()) {
            waits.add(event.stamp.time);
        }
        if let Err(error) = thread.release() {
            let failure = format!(
                "`{}` was not answered: {error:#}",
                self.session.monitor.spec().event_type(event.id).name
            );
            self.boundary().failures.push(failure);
        }
    }

    /// The program has not done what the rules take it to have done, which is as bad as an event that was missed.
    #[inline(always)]
    fn admit_failures(&mut self) {
        if !self.boundary().failures.is_empty() {
            std::mem::take(&mut self.boundary().failures).iter().for_each(|failure| self.warn_once(failure));
            self.take(Released::Input(Input::Gap(self.session.monitor.now(), None)));
        }
    }

    /// The programs of `exec` get the time limit to end.
    pub fn finish(self, ending: Ending) -> Result<Verdict> {
        let see_out = |Outlet { reporter, boundary, .. }: &mut Outlet| {
            let (start, Some(boundary)) = (Instant::now(), boundary) else { return false };
            boundary.ask(None);
            while !boundary.commands.is_idle()
                && (start.elapsed().as_nanos() as i64) < boundary.patience.nanos
            {
                std::thread::sleep(Duration::from_millis(2));
                boundary.commands.tend().iter().for_each(|complaint| reporter.warning(complaint));
            }
            boundary.failures.dedup();
            boundary.failures.iter().for_each(|failure| reporter.warning(failure));
            !boundary.failures.is_empty()
        };
        Ok(self.session.finish_with(ending, None, see_out)?.0)
    }

    /// A target can make each message differ, so only so many are kept.
    pub fn warn_once(&mut self, warning: &str) {
        const MAX_WARNINGS: usize = 1000;
        if !self.warned.contains(warning) && self.warned.len() < MAX_WARNINGS {
            self.warned.insert(warning.into());
            self.session.reporter().warning(warning);
        }
    }
}

impl Destination for Sink<'_> {
    #[inline(always)]
    fn take(&mut self, released: Released) -> bool {
        match released {
            // Its source could not tell.
            Released::Input(Input::Event(event)) | Released::Blocking(event, _)
                if self.is_sampled && self.is_left_out(&event) =>
            {
                true
            }
            Released::Input(Input::Event(event)) if !self.unusual.contains(&event.id) && self.is_idle() => {
                self.batch.add(&event);
                self.batch.has_room() || self.apply_batch()
            }
            other => self.take_at_once(other),
        }
    }

    fn poll(&mut self) {
        if let Some(mut schedule) = self.schedule.take_if(|schedule| !schedule.is_idle()) {
            schedule.poll(self);
            self.schedule = Some(schedule);
            self.admit_failures();
        }
    }

    fn tend(&mut self) -> bool {
        self.boundary().commands.tend().iter().for_each(|complaint| self.warn_once(complaint));
        self.session.flush()
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.schedule.as_ref().is_none_or(|schedule| schedule.is_idle())
    }

    fn is_full(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.is_full())
    }

    /// It is behind an event that may end by its shortcut's report, or by running out of time.
    fn holds_a_thread(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.holds_a_thread())
    }

    fn pace(&mut self) -> &mut Pace {
        &mut self.pace
    }

    fn events(&self) -> u64 {
        self.session.monitor.events()
    }

    fn next_deadline(&self) -> Option<Time> {
        self.session.monitor.next_deadline()
    }

    fn needed_objects(&self) -> (Time, Vec<Object>) {
        let oldest = self.schedule.as_ref().and_then(|schedule| schedule.oldest());
        (oldest.unwrap_or(self.session.monitor.now()), self.session.monitor.stored_objects())
    }
}
