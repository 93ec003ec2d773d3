//! Hands events and deadlines to the sliced scopes, with their enclosing instances.

use pltrace_evaluator::Time;

use super::{Scopes, select};
use crate::compile::{CompiledRule, Program, Route};
use crate::engine::host::Occurrence;
use crate::engine::run::{Context, Run};
use crate::engine::slices::{Parent, Slices};
use crate::engine::timers::Due;
use crate::model::KeySet;

impl Scopes {
    #[inline(never)]
    pub(super) fn deliver_to_slices(
        &mut self,
        route: &Route,
        accepts: impl Fn(&CompiledRule) -> bool,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let (program, Self { tables, slices, selected, .. }) = (context.program, self);
        let (Some(outer), Some(slices)) = (program.scopes[route.scope].parent, &mut slices[route.scope])
        else {
            return;
        };
        let is_in_file = outer == 0 && tables[0].rows.len() == 1;
        // Every key that the event shows is seen before any of its rules runs.
        for is_running in [false, true] {
            for rule in route.rules.iter().filter(|rule| accepts(rule)) {
                let target = &route.targets[rule.target];
                let parents = if is_in_file {
                    &[0]
                } else {
                    select(&tables[outer], &target.selector, occurrence.arguments, selected)
                };
                for &row in parents {
                    let parent = Parent::new(tables, program, outer, row);
                    match is_running {
                        false => slices.see(&parent, rule, occurrence, context),
                        true => slices.step(&parent, rule, target.shape, occurrence, context),
                    }
                }
            }
        }
        slices.publish(context);
    }

    /// Fires `first`, and every other deadline of its scope at that time, whose reports go in order of age.
    pub fn fire_slices(&mut self, first: Due, context: &mut Context) {
        let (scope, program) = (first.scope as usize, context.program);
        let (Some(outer), Some(slices)) = (program.scopes[scope].parent, &mut self.slices[scope]) else {
            return;
        };
        let mut batch = vec![first];
        batch.extend(std::iter::from_fn(|| {
            context.run.timers.pop_if(|due| (due.at, due.scope) == (first.at, first.scope))
        }));
        batch.sort_by_key(|due| due.deadline);
        for due in batch {
            let parent = slices
                .stands(&due, program)
                .then(|| slices.key_of(&due, program).on(KeySet::first(program.scopes[outer].layout.keys)));
            if let Some(row) = parent.and_then(|key| self.tables[outer].find(key)) {
                slices.fire(&Parent::new(&self.tables, program, outer, row), &due, context);
            }
        }
        slices.publish(context);
    }

    /// Whether [`Self::note_time`] has anyone to tell.
    pub fn replays_time(&self, program: &Program) -> bool {
        let mut scopes = self.slices.iter().zip(&program.scopes);
        scopes.any(|(slices, plan)| {
            slices.as_ref().is_some_and(Slices::is_replayed) && !plan.layout.deadlines.is_empty()
        })
    }

    /// Tells the slices that replay the past that every deadline before `reached` has fired.
    pub fn note_time(&mut self, reached: (Time, u32), program: &Program, run: &mut Run) {
        for (slices, plan) in self.slices.iter_mut().zip(&program.scopes) {
            if let (Some(slices), Some(outer), false) =
                (slices, plan.parent, plan.layout.deadlines.is_empty())
            {
                let parents =
                    self.tables[outer].rows.live().map(|row| Parent::new(&self.tables, program, outer, row));
                slices.note_time(parents, reached, run);
            }
        }
    }
}
