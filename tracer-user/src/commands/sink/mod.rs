//! Takes a live run's events, once they are in order, to the monitor, and lets their threads go on.

mod schedule;

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use pltrace_monitor::trace::Batch;
use pltrace_monitor::{Effect, Ending, Event, EventId, Input, Observer, Time, Verdict};

use self::schedule::Schedule;
use crate::boundary::{Boundary, Waiting};
use crate::order::Released;
use crate::session::{Outlet, Session};

pub struct Sink<'a> {
    pub session: Session<'a>,
    /// It has given a thread an order since this was cleared.
    pub has_answered: bool,
    /// The threads have all been let go.
    pub is_leaving: bool,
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
            has_answered: false,
            is_leaving: false,
            schedule,
            uses_exits,
            batch: Batch::default(),
            unusual,
            warned: HashSet::new(),
        }
    }

    fn boundary(&mut self) -> &mut Boundary {
        self.session.monitor.observer_mut().boundary.as_mut().expect("a live run has a boundary")
    }

    /// Returns whether it wants more.
    #[inline(always)]
    pub fn take(&mut self, released: Released) -> bool {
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
            other => (self.batch.is_empty() || self.apply_batch()) && self.take_singly(other),
        }
    }

    #[inline(never)]
    fn is_left_out(&self, event: &Event) -> bool {
        let sample = self.session.monitor.spec().event_type(event.id).sample;
        sample.is_some_and(|(key, share)| !share.includes(&event.arguments[key]))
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
                (Input::Event(event), Some(thread).filter(|_| !self.is_leaving))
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
        if let Input::Gap(_, Some(_)) = input {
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
        self.session.apply(input);
        self.finish_errands();
        if let (Input::Event(event), Some(thread)) = (input, self.boundary().waiting.take()) {
            self.release(event, thread);
        }
    }

    fn release(&mut self, event: &Event, thread: Box<dyn Waiting>) {
        self.has_answered |= !thread.has_gone_on();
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

    /// Goes on with the events whose calls have returned.
    pub fn poll(&mut self) {
        if let Some(mut schedule) = self.schedule.take_if(|schedule| !schedule.is_idle()) {
            schedule.poll(self);
            self.schedule = Some(schedule);
            self.admit_failures();
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.schedule.as_ref().is_none_or(|schedule| schedule.is_idle())
    }

    /// Whether so many events wait for calls that further ones should stay where they are.
    pub fn is_full(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.is_full())
    }

    /// Whether a thread waits behind an event that may end without a ring: by its shortcut's report, or by running out of time.
    pub fn holds_a_thread(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.holds_a_thread())
    }

    /// Every event before this time has been seen to.
    pub fn settled_until(&self) -> Time {
        self.schedule.as_ref().and_then(|schedule| schedule.oldest()).unwrap_or(self.session.monitor.now())
    }

    pub fn tend(&mut self) {
        self.boundary().commands.tend().iter().for_each(|complaint| self.warn_once(complaint));
    }

    /// The programs of `exec` get this long to end.
    pub fn finish(self, ending: Ending, patience: Time) -> Result<Verdict> {
        let see_out = |Outlet { reporter, boundary, .. }: &mut Outlet| {
            let (start, Some(boundary)) = (Instant::now(), boundary) else { return false };
            boundary.ask(None);
            while !boundary.commands.is_idle() && (start.elapsed().as_nanos() as i64) < patience.nanos {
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
    fn warn_once(&mut self, warning: &str) {
        const MAX_WARNINGS: usize = 1000;
        if !self.warned.contains(warning) && self.warned.len() < MAX_WARNINGS {
            self.warned.insert(warning.into());
            self.session.reporter().warning(warning);
        }
    }
}
