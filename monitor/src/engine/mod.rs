//! Runs a [`Program`]: takes each event through the scopes, then what it emitted, and fires the clocks.

mod hashing;
mod history;
mod host;
mod index;
mod instances;
mod rows;
mod run;
mod slices;
mod slots;
mod table;
mod timers;

use pltrace_evaluator::{Time, Unreadable, Value};
use smallvec::SmallVec;

use self::host::Occurrence;
use self::instances::Scopes;
use self::run::{Context, Run};
use self::timers::Due;
use crate::compile::Program;
use crate::{Event, EventId, LimitExceeded, Observer, Options, Spec, Stamp, limits};

pub(crate) struct Engine {
    spec: Spec,
    program: Program,
    scopes: Scopes,
    /// Emitted and clock events since the last input.
    cascade: u64,
    cascade_limit: u64,
    pub run: Run,
}

impl Engine {
    pub fn new(spec: &Spec, options: &Options, observer: &mut dyn Observer) -> Self {
        let program = Program::new(spec.model.clone(), options.joined_late);
        let mut run = Run::default();
        run.max_instances = options.max_instances;
        let scopes =
            Scopes::new(&mut Context { spec, program: &program, run: &mut run, observer }, options.indexing);
        Self { spec: spec.clone(), program, scopes, cascade: 0, cascade_limit: 0, run }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Delivers an event from outside, and then everything that it sets off.
    #[inline(always)]
    pub fn deliver(&mut self, event: &Event, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        self.cascade = 0;
        self.deliver_with_cascade(
            &Occurrence { id: event.id, arguments: event.arguments, stamp: event.stamp, is_doubtful: false },
            observer,
        )
    }

    #[inline(always)]
    fn deliver_with_cascade(
        &mut self,
        occurrence: &Occurrence,
        observer: &mut dyn Observer,
    ) -> Result<(), LimitExceeded> {
        self.deliver_one(occurrence, observer)?;
        if self.run.emitted.is_empty() { Ok(()) } else { self.deliver_emitted(occurrence.stamp, observer) }
    }

    #[inline(always)]
    fn deliver_one(
        &mut self,
        occurrence: &Occurrence,
        observer: &mut dyn Observer,
    ) -> Result<(), LimitExceeded> {
        let mut context = Context { spec: &self.spec, program: &self.program, run: &mut self.run, observer };
        self.scopes.deliver(occurrence, &mut context);
        self.check_instances()
    }

    #[inline(always)]
    fn check_instances(&self) -> Result<(), LimitExceeded> {
        if self.run.is_overrun { Err(LimitExceeded::Instances(self.run.max_instances)) } else { Ok(()) }
    }

    #[inline(never)]
    fn deliver_emitted(&mut self, stamp: Stamp, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        while let Some(mut emitted) = self.run.emitted.pop_front() {
            self.count_cascade(emitted.id)?;
            // Fields are captured from a program, so an emitted event has none.
            let parameters = self.program.model.events[emitted.id.index()].parameters.len();
            emitted.arguments.resize(parameters, Value::Unreadable(Unreadable::NoAnswer));
            let occurrence = Occurrence {
                id: emitted.id,
                arguments: &emitted.arguments,
                stamp,
                is_doubtful: emitted.is_doubtful,
            };
            self.deliver_one(&occurrence, observer)?;
        }
        Ok(())
    }

    fn count_cascade(&mut self, event: EventId) -> Result<(), LimitExceeded> {
        self.cascade += 1;
        // Instances that the cascade itself starts or ends do not count, or it could raise its own limit.
        if self.cascade == 1 {
            self.cascade_limit = limits::CASCADE + limits::CASCADE_PER_INSTANCE * self.run.instances as u64;
        }
        if self.cascade + self.run.emitted.len() as u64 > self.cascade_limit {
            return Err(LimitExceeded::Cascade {
                event: self.program.model.events[event.index()].name.clone(),
                limit: self.cascade_limit,
            });
        }
        Ok(())
    }

    /// Fires the clocks that are due before `time`.
    #[inline(always)]
    pub fn advance(&mut self, time: Time, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        if self.program.model.timers.is_empty() { Ok(()) } else { self.fire_timers(time, observer) }
    }

    #[inline(never)]
    fn fire_timers(&mut self, before: Time, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        self.cascade = 0;
        while let Some(due) = self.run.timers.pop_if(|due| due.at < before) {
            if self.scopes.stands(&due, &self.program) {
                self.fire(due, observer)?;
            }
        }
        self.scopes.note_time((before, 0), &self.program, &mut self.run);
        self.run.timers.prune(|due| self.scopes.stands(due, &self.program));
        Ok(())
    }

    fn fire(&mut self, due: Due, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        let plan = &self.program.scopes[due.scope as usize];
        let deadline = plan.layout.deadlines[due.deadline as usize];
        let (id, is_sliced) = (self.program.model.timers[deadline.timer].event, plan.slicing.is_some());
        self.count_cascade(id)?;
        if is_sliced {
            self.scopes.fire_slices(
                due,
                &mut Context { spec: &self.spec, program: &self.program, run: &mut self.run, observer },
            );
            return self.check_instances();
        }
        self.scopes.note_time((due.at, due.scope), &self.program, &mut self.run);
        let keys: SmallVec<[Value; 3]> = self.scopes.expire(&due, &self.program);
        let stamp = Stamp { time: due.at, ..Stamp::default() };
        self.deliver_with_cascade(&Occurrence { id, arguments: &keys, stamp, is_doubtful: false }, observer)
    }

    /// The earliest time at which a clock may fire.
    pub fn next_deadline(&self) -> Option<Time> {
        self.run.timers.next().map(|due| due.at)
    }

    /// Whether lookups miss the processor's caches often enough for [`Self::warm`] to pay.
    pub fn is_large(&self) -> bool {
        self.run.instances > 30_000
    }

    /// Starts fetching the instances that events will need, so that the cache misses overlap.
    pub fn warm<'a>(&self, events: impl Iterator<Item = Event<'a>>) {
        let routes = |event: &Event| &self.program.routes[event.id.index()];
        self.scopes
            .warm(events.flat_map(|event| routes(&event).iter().map(move |route| (route, event.arguments))));
    }
}

#[inline(always)]
fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
}
