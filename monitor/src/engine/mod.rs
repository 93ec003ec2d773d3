//! Runs a [`Program`]: takes each event through the scopes, then what it emitted, and fires the clocks.

mod disorder;
mod group;
mod guess;
mod hashing;
mod history;
mod host;
mod index;
mod instances;
mod lane;
mod pending;
mod rows;
mod run;
mod slices;
mod slots;
mod table;
mod timers;

use std::sync::{Arc, OnceLock};

use pltrace_evaluator::{Time, Unreadable, Value};
use smallvec::SmallVec;

use self::host::Occurrence;
use self::instances::Scopes;
use self::lane::Stretch;
pub use self::pending::Pending;
use self::rows::NO_ROW;
pub(crate) use self::run::Run;
use self::run::{Context, Emitted};
use self::timers::Due;
use crate::compile::Program;
use crate::trace::Batch;
use crate::{Event, EventId, Input, LimitExceeded, Observer, Options, Spec, Stamp, limits};

pub(crate) struct Engine {
    spec: Spec,
    program: Program,
    scopes: Scopes,
    /// Emitted and clock events since the last input.
    cascade: u64,
    cascade_limit: u64,
    pub is_next_unordered: bool,
    reach: OnceLock<Arc<disorder::Reach>>,
    pub run: Run,
}

/// What [`Engine::state`] gave.
#[derive(serde::Deserialize)]
pub(crate) struct State(Scopes, Run);

impl Engine {
    pub fn new(spec: &Spec, options: &Options, observer: &mut dyn Observer) -> Self {
        let program = Program::new(spec.model.clone(), options);
        let mut run = Run::default();
        run.counts = vec![0; spec.model.events.len()];
        run.max_instances = options.max_instances;
        let scopes =
            Scopes::new(&mut Context { spec, program: &program, run: &mut run, observer }, options.indexing);
        Self {
            spec: spec.clone(),
            program,
            scopes,
            cascade: 0,
            cascade_limit: 0,
            is_next_unordered: false,
            reach: OnceLock::new(),
            run,
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Takes one input, and then everything that it sets off.
    pub fn apply(&mut self, input: &Input, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        // A clock that is due may need the answer.
        if !matches!(input, Input::Answer(..)) {
            self.advance(input.time(), observer)?;
        }
        match *input {
            Input::Event(event) => {
                self.run.count(event.id);
                return match self.is_next_unordered {
                    true => self.deliver_unordered(&event, observer),
                    false => self.deliver(&event, observer),
                };
            }
            Input::Undeclared(_) => self.run.index += 1,
            Input::Time(_) => {}
            Input::Answer(_, answer) => self.run.hear(answer),
            Input::Point(_, point) => self.run.point = point,
            Input::Gap(_, lost) => self.run.lose(lost),
            Input::Death(_, object) => self.scopes.bury(object.into(), &self.program, &mut self.run),
        }
        Ok(())
    }

    /// [`Self::apply`] for each input, until `is_enough`, which is asked after anything has been reported.
    pub fn apply_batch(
        &mut self,
        batch: &Batch,
        is_enough: fn(&Run) -> bool,
        observer: &mut dyn Observer,
    ) -> Result<(), LimitExceeded> {
        let mut guesses = [NO_ROW; Batch::CAPACITY];
        self.scopes.guess_rows(batch, &self.program, &mut guesses);
        let mut next = 0;
        while next < batch.entries().len() && !is_enough(&self.run) {
            let mut stretch = Stretch { batch, lanes: &self.program.lanes, guesses: &guesses, next };
            let interruption = self.scopes.run_stretch(&mut stretch, &self.program, &mut self.run);
            if stretch.next == next {
                self.apply(&batch.input(next), observer)?;
                next += 1;
                continue;
            }
            next = stretch.next;
            self.run.now = batch.entries()[next - 1].stamp.time;
            if let (Some(interruption), Input::Event(event)) = (interruption, batch.input(next - 1)) {
                let mut context =
                    Context { spec: &self.spec, program: &self.program, run: &mut self.run, observer };
                self.scopes.finish_event(interruption, &(&event).into(), &mut context);
                self.cascade = 0;
                self.follow_up(event.stamp, observer)?;
            }
        }
        Ok(())
    }

    /// Delivers an event without counting it.
    pub fn deliver(&mut self, event: &Event, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        self.cascade = 0;
        self.deliver_one(&event.into(), observer);
        self.follow_up(event.stamp, observer)
    }

    #[cold]
    fn deliver_unordered(&mut self, event: &Event, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        (self.cascade, self.is_next_unordered) = (0, false);
        self.deliver_one(&Occurrence { is_doubtful: true, ..event.into() }, observer);
        self.follow_up(event.stamp, observer).map(|()| self.doubt_changes(event.id, event.arguments))
    }

    #[inline(never)]
    fn deliver_one(&mut self, occurrence: &Occurrence, observer: &mut dyn Observer) {
        let mut context = Context { spec: &self.spec, program: &self.program, run: &mut self.run, observer };
        self.scopes.deliver(occurrence, &mut context);
    }

    /// Delivers what the last event emitted.
    #[inline(always)]
    fn follow_up(&mut self, stamp: Stamp, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        if self.run.has_news { self.deliver_emitted(stamp, observer) } else { Ok(()) }
    }

    #[inline(always)]
    fn check_instances(&self) -> Result<(), LimitExceeded> {
        if self.run.is_overrun { Err(LimitExceeded::Instances(self.run.max_instances)) } else { Ok(()) }
    }

    #[inline(never)]
    fn deliver_emitted(&mut self, stamp: Stamp, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        let mut was_doubtful = false;
        while let Some(Emitted { id, arguments, is_doubtful }) = self.next_emitted(was_doubtful)? {
            self.deliver_one(&Occurrence { id, arguments: &arguments, stamp, is_doubtful }, observer);
            was_doubtful = is_doubtful;
        }
        Ok(())
    }

    /// Follows each event of a cascade.
    #[inline(always)]
    fn next_emitted(&mut self, was_doubtful: bool) -> Result<Option<Emitted>, LimitExceeded> {
        // Had nothing been lost, whatever that event started or changed might not have happened.
        if was_doubtful && !self.run.is_sure() {
            self.run.mark_gap();
        }
        self.check_instances()?;
        let Some(mut emitted) = self.run.emitted.pop_front() else {
            self.run.has_news = false;
            return Ok(None);
        };
        self.count_cascade(emitted.id)?;
        // Fields are captured from a program, so an emitted event has none.
        let parameters = self.program.model.events[emitted.id.index()].parameters.len();
        emitted.arguments.resize(parameters, Value::Unreadable(Unreadable::NoAnswer));
        Ok(Some(emitted))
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
    fn advance(&mut self, time: Time, observer: &mut dyn Observer) -> Result<(), LimitExceeded> {
        self.run.now = time;
        if self.run.timers.is_quiet_until(time) { Ok(()) } else { self.fire_timers(time, observer) }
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
        self.run.timers.settle(self.scopes.replays_time(&self.program));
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
            return self.follow_up(Stamp::default(), observer);
        }
        self.scopes.note_time((due.at, due.scope), &self.program, &mut self.run);
        let keys: SmallVec<[Value; 3]> = self.scopes.expire(&due, &self.program);
        let stamp = Stamp { time: due.at, ..Stamp::default() };
        self.deliver_one(&Occurrence { id, arguments: &keys, stamp, is_doubtful: false }, observer);
        self.follow_up(stamp, observer)
    }

    pub fn state(&self) -> impl serde::Serialize {
        (&self.scopes, &self.run)
    }

    pub fn set_state(&mut self, state: State) {
        let max_instances = self.run.max_instances;
        State(self.scopes, self.run) = state;
        self.run.max_instances = max_instances;
        self.scopes.reindex();
    }

    pub fn visit_state(&self, visit: &mut dyn FnMut(&Value)) {
        self.scopes.visit_state(&self.program, visit);
    }

    /// The earliest time at which a clock may fire.
    pub fn next_deadline(&self) -> Option<Time> {
        self.run.timers.next().map(|due| due.at)
    }
}
