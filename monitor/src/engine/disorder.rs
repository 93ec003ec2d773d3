//! The instances whose events may have come in the wrong order. Each is as unsure as it would be after a gap.

use std::collections::HashMap;

use pltrace_evaluator::{Time, Value};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Engine;
use super::rows::Key;
use crate::claims::{Resource, Touch};
use crate::model::{KeyPattern, KeySet, Model, ScopeKind};
use crate::usage::Usage;
use crate::{Event, EventId};

const FEWEST_BETWEEN_REVIEWS: usize = 1024;
/// Past this, all instances become unsure instead.
const MAX_MARKS: usize = 1 << 20;

/// A scope, some of its keys, and their values in order.
type Selection = (usize, KeySet, SmallVec<[Value; 2]>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Disorder {
    /// The selected instances are unsure up to this serial.
    marks: HashMap<Selection, u64, foldhash::fast::RandomState>,
    /// The scopes and keys that any mark has had.
    shapes: Vec<(usize, KeySet)>,
    next_review: usize,
}

/// By event, the scopes and keys of some instances.
pub(super) struct Reach {
    changed: Vec<Vec<(usize, KeyPattern)>>,
    timed: Vec<Vec<(usize, KeyPattern)>>,
    /// By scope, the outer ones that its rules or its inner ones' write to.
    spills: Vec<Vec<usize>>,
}

impl Disorder {
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    /// The serial up to which an instance with these keys is unsure.
    pub fn unsure_serial(&self, scope: usize, keys: &[Value]) -> u64 {
        let shapes = self.shapes.iter().filter(|&&(marked, _)| marked == scope);
        let marks =
            shapes.filter_map(|&(_, bound)| self.marks.get(&select(scope, Key::in_order(bound, keys))));
        marks.copied().max().unwrap_or_default()
    }

    fn mark(&mut self, scope: usize, key: Key, serial: u64) {
        add(&mut self.shapes, (scope, key.bound));
        self.marks.insert(select(scope, key), serial);
    }
}

fn select(scope: usize, key: Key) -> Selection {
    (scope, key.bound, key.bound.iter().map(|slot| key.get(slot).clone()).collect())
}

impl Reach {
    fn new(model: &Model) -> Self {
        let mut spills = vec![Vec::new(); model.scopes.len()];
        for (id, scope) in model.scopes.iter().enumerate() {
            for (variable, _) in scope.rules.iter().flat_map(|rule| Usage::of(&rule.body).writes) {
                model
                    .enclosing_scopes(id)
                    .take_while(|&inner| inner != variable.scope)
                    .for_each(|inner| add(&mut spills[inner], variable.scope));
            }
        }
        let (mut changed, mut timed) =
            (vec![Vec::new(); model.events.len()], vec![Vec::new(); model.events.len()]);
        for (event, touches) in Touch::all(model).into_iter().enumerate() {
            for Touch { resource, keys, writes } in touches {
                writes.then(|| add(&mut changed[event], (resource.scope(), keys)));
                // Ending an instance stops the clocks of those inside it.
                let ends = writes && matches!(resource, Resource::Instances(_));
                let is_reached = |&scope: &usize| {
                    model
                        .enclosing_scopes(scope)
                        .take(if ends { usize::MAX } else { 1 })
                        .any(|outer| outer == resource.scope())
                };
                model
                    .timers
                    .iter()
                    .map(|timer| timer.clock.scope)
                    .filter(is_reached)
                    .for_each(|scope| add(&mut timed[event], (scope, keys)));
            }
        }
        Self { changed, timed, spills }
    }
}

fn add<T: PartialEq>(items: &mut Vec<T>, item: T) {
    items.extend(Some(item).filter(|item| !items.contains(item)));
}

impl Engine {
    /// Follows an event that may have been out of order.
    pub(super) fn doubt_changes(&mut self, event: EventId, arguments: &[Value]) {
        let reach = self.reach.get_or_init(|| Reach::new(&self.program.model).into()).clone();
        for (scope, keys) in &reach.changed[event.index()] {
            self.doubt(&reach, *scope, Key::in_arguments(keys, arguments));
        }
    }

    pub fn doubt_clocks_near(&mut self, event: &Event, bound: Time) {
        let time = event.stamp.time.nanos;
        if self.next_deadline().is_none_or(|due| due.nanos > time.saturating_add(bound.nanos)) {
            return;
        }
        let reach = self.reach.get_or_init(|| Reach::new(&self.program.model).into()).clone();
        let is_near = |value: &Value| matches!(value, Value::Time(due) if due.nanos.abs_diff(time) <= bound.nanos as u64);
        for &(scope, ref keys) in &reach.timed[event.id.index()] {
            let (key, plan, mut rows) =
                (Key::in_arguments(keys, event.arguments), &self.program.scopes[scope], Vec::new());
            if plan.slicing.is_some() {
                self.doubt(&reach, scope, key);
                continue;
            }
            let table = self.scopes.instances_mut(scope);
            table.select_any(key, plan.layout.keys, &mut rows);
            let instances = rows.into_iter().map(|row| table.rows.values(row));
            let due = instances.filter(|values| {
                plan.layout.deadlines.iter().any(|deadline| is_near(&values[deadline.slot]))
            });
            for keys in Vec::from_iter(due.map(|values| values[..plan.layout.keys].to_vec())) {
                self.doubt(&reach, scope, Key::in_order(KeySet::first(keys.len()), &keys));
            }
        }
    }

    fn doubt(&mut self, reach: &Reach, scope: usize, key: Key) {
        let (run, scopes) = (&mut self.run, &self.program.model.scopes);
        for &scope in [&scope].into_iter().chain(&reach.spills[scope]) {
            run.disorder.mark(scope, key.on(scopes[scope].all_keys()), run.last_serial);
        }
        if run.disorder.marks.len() < run.disorder.next_review {
            return;
        }
        // Only an `upon` starts afresh with a key that it has had before.
        run.disorder.marks.retain(|&(scope, bound, ref keys), _| {
            let is_exact =
                matches!(scopes[scope].kind, ScopeKind::Upon(_)) && bound == scopes[scope].all_keys();
            !is_exact || self.scopes.instances_mut(scope).find(Key::in_order(bound, keys)).is_some()
        });
        if run.disorder.marks.len() > MAX_MARKS {
            run.disorder = Disorder::default();
            run.mark_gap();
        }
        run.disorder.next_review = 2 * run.disorder.marks.len() + FEWEST_BETWEEN_REVIEWS;
    }
}
