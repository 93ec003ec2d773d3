//! Frees the instances that the death of an object leaves unable to report.

use std::collections::HashSet;

use pltrace_evaluator::Value;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::Scopes;
use crate::compile::{Afterlife, Program, Remains};
use crate::engine::rows::{Key, Row, Rows};
use crate::engine::run::Run;
use crate::model::KeySet;

const FEWEST_BETWEEN_REVIEWS: usize = 64;

/// The dead objects that are still keys.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Lingering {
    objects: HashSet<Value, foldhash::fast::RandomState>,
    /// When there are this many, all are looked at again: their instances may have changed, or ended.
    next_review: usize,
}

impl Scopes {
    pub fn bury(&mut self, object: Value, program: &Program, run: &mut Run) {
        if self.free_instances(&object, program, run) {
            return;
        }
        self.lingering.objects.insert(object);
        if self.lingering.objects.len() >= self.lingering.next_review {
            for object in Vec::from_iter(self.lingering.objects.iter().cloned()) {
                if self.free_instances(&object, program, run) {
                    self.lingering.objects.remove(&object);
                }
            }
            self.lingering.next_review = 2 * self.lingering.objects.len() + FEWEST_BETWEEN_REVIEWS;
        }
    }

    /// Returns whether none is left that could be freed later.
    fn free_instances(&mut self, object: &Value, program: &Program, run: &mut Run) -> bool {
        let (mut is_gone, mut rows) = (true, std::mem::take(&mut self.selected));
        // Inner instances go first, since they keep the one around them.
        for (scope, plan) in program.scopes.iter().enumerate().rev() {
            let values: SmallVec<[Value; 4]> = smallvec![object.clone(); plan.layout.keys];
            for (position, &afterlife) in plan.afterlives.iter().enumerate() {
                let key = Key::in_order(KeySet::only(position), &values);
                let can_matter = |lingering: &Lingering, rows: &Rows, row: Row| {
                    let is_dead = |&other: &usize| {
                        let value = &rows.values(row)[other];
                        value == object || lingering.objects.contains(value)
                    };
                    let dead = || {
                        rows.bound(row).iter().filter(is_dead).map(KeySet::only).fold(key.bound, KeySet::with)
                    };
                    afterlife != Afterlife::Silent
                        && Remains { model: &program.model, scope, layout: &plan.layout, dead: dead() }
                            .can_matter(Some(rows.values(row)))
                };
                if let Some(slices) = &mut self.slices[scope] {
                    if afterlife != Afterlife::Endless && position >= program.model.scopes[scope].outer_keys {
                        is_gone &=
                            slices.drop_unless(key, |rows, row| can_matter(&self.lingering, rows, row), run);
                    }
                    continue;
                }
                rows.clear();
                self.tables[scope].select_any(key, plan.layout.keys, &mut rows);
                for &row in &rows {
                    if can_matter(&self.lingering, &self.tables[scope].rows, row)
                        || self.has_inner(scope, row, program)
                    {
                        is_gone = false;
                    } else {
                        self.end(scope, row, program, run);
                    }
                }
            }
        }
        self.selected = rows;
        is_gone
    }

    fn has_inner(&self, scope: usize, row: Row, program: &Program) -> bool {
        let (key, mut inner) = (self.tables[scope].rows.key(row), Vec::new());
        program.scopes[scope].children.iter().any(|&(child, lookup)| {
            self.tables[child].select(lookup, key, &mut inner);
            !inner.is_empty()
        })
    }
}
