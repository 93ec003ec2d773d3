//! An event whose rules wait for the program, while other events go on.

use std::collections::VecDeque;

use pltrace_evaluator::{Paused, Unreadable, Value};

use super::Engine;
use super::host::Occurrence;
use super::instances::Delivery;
use super::run::{Context, Emitted};
use crate::{Event, LimitExceeded, Observer, Question, Spec, Stamp};

/// See [`Monitor::begin`](crate::Monitor::begin).
pub struct Pending {
    paused: Paused,
    rest: Rest,
}

struct Rest {
    /// The event at hand, which may be an emitted one.
    event: Emitted,
    delivery: Delivery,
    emitted: VecDeque<Emitted>,
    stamp: Stamp,
    index: u64,
    cascade: (u64, u64),
    /// The first event, if it may be out of order.
    unordered: Option<Box<Emitted>>,
    is_first: bool,
}

impl Pending {
    pub fn question<'a>(&'a self, spec: &'a Spec) -> Question<'a> {
        let Paused { call: number, ref arguments, .. } = self.paused;
        Question { number, call: spec.call_text(number), arguments, stamp: self.rest.stamp }
    }
}

impl Engine {
    pub fn begin(
        &mut self,
        event: &Event,
        observer: &mut dyn Observer,
    ) -> Result<Option<Pending>, LimitExceeded> {
        self.advance(event.stamp.time, observer)?;
        self.run.count(event.id);
        let is_doubtful = std::mem::take(&mut self.is_next_unordered);
        let first = || Emitted { id: event.id, arguments: event.arguments.into(), is_doubtful };
        let (delivery, emitted) = Default::default();
        self.go_on(
            Rest {
                event: first(),
                unordered: is_doubtful.then(|| first().into()),
                is_first: true,
                delivery,
                emitted,
                stamp: event.stamp,
                index: self.run.index,
                cascade: (0, 0),
            },
            None,
            observer,
        )
    }

    pub fn resume(
        &mut self,
        Pending { paused, rest }: Pending,
        answer: Option<Value>,
        observer: &mut dyn Observer,
    ) -> Result<Option<Pending>, LimitExceeded> {
        self.run.pending.remove(&rest.index);
        self.run.overtaken_by = std::mem::replace(&mut self.run.index, rest.index);
        let outcome = self.go_on(
            rest,
            Some((paused, answer.unwrap_or(Value::Unreadable(Unreadable::NoAnswer)))),
            observer,
        );
        self.run.index = self.run.overtaken_by;
        outcome
    }

    fn go_on(
        &mut self,
        mut rest: Rest,
        mut answer: Option<(Paused, Value)>,
        observer: &mut dyn Observer,
    ) -> Result<Option<Pending>, LimitExceeded> {
        ((self.cascade, self.cascade_limit), self.run.emitted) =
            (rest.cascade, std::mem::take(&mut rest.emitted));
        loop {
            let Emitted { id, ref arguments, is_doubtful } = rest.event;
            let mut context =
                Context { spec: &self.spec, program: &self.program, run: &mut self.run, observer };
            let occurrence = Occurrence { id, arguments, stamp: rest.stamp, is_doubtful };
            if let Some(paused) =
                self.scopes.proceed(&mut rest.delivery, answer.take(), &occurrence, &mut context)
            {
                (rest.cascade, rest.emitted) =
                    ((self.cascade, self.cascade_limit), std::mem::take(&mut self.run.emitted));
                self.run.pending.insert(rest.index);
                return Ok(Some(Pending { paused, rest }));
            }
            let Some(next) = self.next_emitted(!std::mem::take(&mut rest.is_first) && is_doubtful)? else {
                rest.unordered.into_iter().for_each(|first| self.doubt_changes(first.id, &first.arguments));
                return Ok(None);
            };
            (rest.event, rest.delivery) = (next, Delivery::default());
        }
    }
}
